"""Reading and listing other libraries' files, beside each library's own loader."""

import os
from functools import partial
from pathlib import Path
from statistics import median

import torch

import keepstep
from benchmarks import timing, workloads
from benchmarks.tables import table

# Each saves some weights to a path, and returns that with keepstep's way and its own to read it.


def _torch_save(weights, path):
    torch.save(weights, path)
    return path, partial(keepstep.load, path, framework="torch"), partial(torch.load, path)


def _dcp(weights, path):
    import torch.distributed.checkpoint as dcp

    def theirs():
        new = {key: torch.empty_like(tensor) for key, tensor in weights.items()}
        dcp.load(new, checkpoint_id=path, no_dist=True)

    dcp.save(weights, checkpoint_id=path, no_dist=True)
    return path, partial(keepstep.load, path, framework="torch"), theirs


def _orbax(weights, path):
    import orbax.checkpoint as ocp

    orbax = ocp.Checkpointer(ocp.PyTreeCheckpointHandler())
    orbax.save(path, {key: tensor.numpy() for key, tensor in weights.items()})
    return path, partial(keepstep.load, path), partial(orbax.restore, path)


def _flax(weights, path):
    from flax import serialization

    file = Path(path)
    file.write_bytes(serialization.to_bytes({key: t.numpy() for key, t in weights.items()}))
    return (
        path,
        partial(keepstep.load, path),
        lambda: serialization.msgpack_restore(file.read_bytes()),
    )


def _keras(ending, weights, path):
    import keras

    model, path = keras.Model(), path + ending
    for tensor in weights.values():
        model.add_weight(tuple(tensor.shape), "zeros").assign(tensor.numpy())
    model.built = True
    model.save(path) if ending == ".keras" else model.save_weights(path)
    return (
        path,
        partial(keepstep.Checkpoint(model).restore, path),
        partial(model.load_weights, path),
    )


FORMATS = {
    "`torch.save`": _torch_save,
    "torch.distributed.checkpoint": _dcp,
    "Orbax": _orbax,
    "Flax's msgpack": _flax,
    "`.keras`": partial(_keras, ".keras"),
    "`.weights.h5`": partial(_keras, ".weights.h5"),
}


def _list(path):
    with keepstep.load_checkpoint(path) as reader:
        reader.get_variable_to_shape_map()


def reading(_peers, folder, rounds):
    weights, rows = {key: torch.rand(shape) for key, shape in workloads.gpt2_shapes().items()}, []
    for name, save in FORMATS.items():
        timing.empty(folder)
        path, ours, theirs = save(weights, os.path.join(folder, "saved"))
        os.sync()
        times = {action: [] for action in (theirs, ours, partial(_list, path))}
        for number in range(rounds + 3):
            for action in list(times)[:: -1 if number % 2 else 1]:
                timing.warm(folder)
                times[action].append(timing.seconds(action))
        own, read, listed = (median(taken[1:]) for taken in times.values())
        rows.append([name, own, read, f"{read / own:.2f}x", listed, f"{listed / own:.2f}x"])
    print(table(["", "its loader", "read", "target 1x", "list", "target 0.2x"], rows))
