"""Small models, and steps that are a pure function of their number."""

import copy

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, order=("a", "b")):
        super().__init__()
        for name in order:
            self.add_module(name, nn.Linear(4, 4))

    def forward(self, x):
        for name in sorted(self._modules):
            x = torch.tanh(self._modules[name](x))
        return x


def batch(number=0):
    return torch.randn(5, 4, generator=torch.Generator().manual_seed(number), device="cpu")


def train(model, optimizer, steps=1, first=0):
    for number in range(first, first + steps):

        def closure(number=number):
            optimizer.zero_grad()
            loss = model(batch(number).to(next(model.parameters()))).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)


def trained(steps=2, model=None):
    model = Net() if model is None else model
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    train(model, optimizer, steps)
    return model, optimizer


def weights(model):
    return {key: copy.deepcopy(value) for key, value in sorted(model.state_dict().items())}


def slots(model, optimizer):
    """An optimizer's state, by the name of each parameter."""
    return {
        name: copy.deepcopy(dict(sorted(optimizer.state.get(param, {}).items())))
        for name, param in sorted(model.named_parameters())
    }


def scramble(model):
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.add_(7)
    return model
