"""Have the real libraries write the small files in `specimens/`, which the fuzzer edits."""

import argparse
import collections
import os
import shutil
from pathlib import Path

import h5py
import jax.numpy as jnp
import keras
import numpy as np
import orbax.checkpoint as ocp
import torch
import torch.distributed.checkpoint as dcp
from flax import serialization


def main():
    folder = Path(__file__).with_name("specimens")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.chdir(folder)  # Some formats record the path that they are given.
    grid, norm = torch.arange(6.0).view(2, 3), torch.nn.BatchNorm1d(2)
    tree = {
        "model": norm.state_dict(),
        "views": [
            grid.T,
            grid[1],
            grid.to_sparse(),
            torch.quantize_per_tensor(grid, 1, 0, torch.qint8),
        ],
        "plain": [
            np.float32(1),
            np.ones(2),
            argparse.Namespace(a={1}),
            collections.Counter("a"),
        ],
    }
    torch.save(tree, "zipped.pt", pickle_protocol=5)
    torch.save(tree, "old.pt", _use_new_zipfile_serialization=False)
    dcp.save({"model": {"a.w": grid.T}, "more": [{"step": 1}]}, checkpoint_id="dcp", no_dist=True)
    state = {"w": jnp.ones((2, 3)), "more": [1, "text", None, {}]}
    Path("flax.msgpack").write_bytes(serialization.to_bytes(state))
    for name, is_new in (("zarr", False), ("ocdbt", True)):
        with ocp.Checkpointer(
            ocp.PyTreeCheckpointHandler(use_ocdbt=is_new, use_zarr3=is_new)
        ) as orbax:
            orbax.save(folder.resolve() / name, state)
        Path(name, "commit_success.txt").unlink(missing_ok=True)  # It has the absolute path.
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.save("model.keras")
    model.save("old.h5")
    with h5py.File("packed.weights.h5", "w") as file:
        file.create_dataset("vars/0", data=np.ones((2, 2), ">f4"), compression="gzip")


if __name__ == "__main__":
    main()
