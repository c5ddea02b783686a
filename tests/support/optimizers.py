"""Optimizers whose state holds objects, as those of GaLore and Shampoo do."""

import enum

import numpy as np
import torch


class Side(enum.Enum):
    LEFT = 1
    RIGHT = 2


class Blocks:
    __slots__ = ("sizes", "statistics")

    def __init__(self, gradient):
        self.sizes = np.array([gradient.numel()])
        self.statistics = [torch.ones_like(gradient)]


class Projector:
    def __init__(self, param, group):
        self.param, self.group, self.side = param, group, Side.LEFT
        self.direction, self.uses = None, 0
        self.blocks = Blocks(param.grad)

    def update(self):
        gradient = self.param.grad
        if self.uses % 3 == 0:
            self.direction = gradient.sign()
        self.uses += 1
        self.blocks.statistics[0] += gradient.square() / int(self.blocks.sizes.tolist()[0])
        scale = self.group["lr"] * self.side.value
        return scale * (gradient + self.direction) / self.blocks.statistics[0].sqrt()


class LowRank(torch.optim.Optimizer):
    """It makes a helper for each parameter at its first step."""

    helper = Projector

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        if closure is not None:
            with torch.enable_grad():
                closure()
        for group in self.param_groups:
            for param in group["params"]:
                if "projector" not in self.state[param]:
                    self.state[param]["projector"] = self.helper(param, group)
                param -= self.state[param]["projector"].update()


class SharedCount(torch.optim.Optimizer):
    """All its parameters share one count, which each of them raises."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        count, seen = torch.zeros(()), []
        for group in self.param_groups:
            for param in group["params"]:
                state = self.state[param]
                count, seen = state.setdefault("count", count), state.setdefault("seen", seen)
                count += 1
                seen.append(float(count))
                state["scale"] = state.get("scale", np.ones(1)) + 1
                param -= group["lr"] * param.grad / (count + len(seen) + state["scale"].tolist()[0])
