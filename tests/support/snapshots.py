"""A PyTorch module around any function, and a way through a snapshot."""

from torch import nn

import keepstep


class Lambda(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function, self.fc = function, nn.Linear(4, 4)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args):
        return self.function(self, *args)


def reloaded(path, *args, **kwargs):
    return keepstep.load_snapshot(keepstep.save_snapshot(path, *args, **kwargs))
