"""The large workload held as JAX arrays and as TensorFlow variables."""

import keepstep
from benchmarks import workloads
from benchmarks.compare import measure
from benchmarks.contenders import Keepstep, Orbax, TensorFlow
from benchmarks.tables import table, verdicts

COLUMNS = ("durable save", "warm restore", "cold restore")


class KeepstepJax(Orbax):
    name, durable, start = "keepstep, JAX arrays", True, None

    def save(self, path):
        keepstep.save(path, self.state)

    def restore(self, path):
        self.state = self.jax.block_until_ready(keepstep.load(path, like=self.state))


class KeepstepTensorFlow(TensorFlow):
    name, durable = "keepstep, TensorFlow variables", True

    def __init__(self, state):
        super().__init__(state)
        self.ckpt = keepstep.Checkpoint(self.state)

    def restore(self, path):
        self.ckpt.restore(path)


def _report(name, classes, targets, folder, rounds):
    state = workloads.large()
    contenders = [cls(state) for cls in classes]
    for contender in contenders:
        if not isinstance(contender, Orbax):
            contender.start = None
    rows = measure(contenders, folder, rounds)
    print(table([name, *COLUMNS], [[who, *map(row.get, COLUMNS)] for who, row in rows.items()]))
    ours = rows[classes[0].name]
    ratios = [
        (f"{column}, to {other.name}", ours[column] / rows[other.name][column], most)
        for column, other, most in targets
    ]
    print(verdicts(name, ratios))


def jax(_, folder, rounds):
    targets = [("durable save", Keepstep, 1.15), ("warm restore", Orbax, 0.3)]
    _report("jax", [KeepstepJax, Keepstep, Orbax], targets, folder, rounds)


def tensorflow(_, folder, rounds):
    targets = [("durable save", TensorFlow, 0.8), ("warm restore", TensorFlow, 0.8)]
    _report("tensorflow", [KeepstepTensorFlow, TensorFlow], targets, folder, rounds)
