"""A PyTorch module around any function, and ways through a snapshot."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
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


def poll_while_publishing(folder, filled):
    """Load over and over while `filled(value)`, a dense layer of that one value, is published."""
    x, networks, seen = np.ones((1, 4), "float32"), {"net": filled(0.0)}, set()
    snapshotter = keepstep.Snapshotter(networks, directory=folder, example_inputs=(x,))
    snapshotter.save()

    def poll():
        while len(seen) < 10:
            loaded = keepstep.load_snapshot(folder / "net")
            (value,) = np.unique(np.concatenate([np.ravel(v) for v in loaded.variables]))
            assert np.unique(loaded(x)) == 5 * value
            seen.add(value)

    with ThreadPoolExecutor(1) as pool:
        reader, count = pool.submit(poll), 0.0
        while not reader.done():
            networks["net"] = filled(count := count + 1)
            snapshotter.save(force=True)
        reader.result()
