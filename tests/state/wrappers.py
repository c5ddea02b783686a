"""Ways in which people wrap an optimizer."""

from torch import optim


class Sharing(optim.Optimizer):
    """Shares its groups with an inner optimizer, which its state dict leaves out."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self):
        self.inner.step()


class Delegating:
    """Is no `Optimizer`, and passes the state dict through."""

    def __init__(self, inner):
        self.inner = inner

    def step(self):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Nesting(Delegating):
    """Holds a list of optimizers, and a count of its own."""

    def __init__(self, inner):
        self.all, self.steps = [inner], 0

    def step(self):
        self.steps += 1
        self.all[0].step()

    def state_dict(self):
        return {"steps": self.steps, "all": [each.state_dict() for each in self.all]}

    def load_state_dict(self, state):
        self.steps = state["steps"]
        self.all[0].load_state_dict(state["all"][0])


class Hiding(Delegating):
    """Keeps its optimizer where no attribute shows it."""

    def __init__(self, inner):
        self.step, self.state_dict = lambda: inner.step(), lambda: inner.state_dict()
        self.load_state_dict = lambda state: inner.load_state_dict(state)
