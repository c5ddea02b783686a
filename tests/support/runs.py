"""A tiny run whose every value tells which save it came from, and checks on its folder."""

import os
from pathlib import Path

import numpy as np

import keepstep
from tests.support import files


def manager_for(run, max_to_keep=1, size=8, **settings):
    ckpt = keepstep.Checkpoint(version=0, moving=np.zeros(size), still=np.arange(size))
    return keepstep.CheckpointManager(ckpt, run, max_to_keep, **settings)


def save(manager, step, version):
    manager.checkpoint.version = version
    manager.checkpoint.moving[:] = version
    return manager.save(step)


def version_of(state):
    """Which save a state is from. It must be wholly from one."""
    assert (state["moving"] == state["version"]).all()
    assert (state["still"] == np.arange(len(state["still"]))).all()
    return state["version"]


def resume(run, size=8):
    """The version that a new process would resume from, or `None`."""
    manager = manager_for(run, size=size)
    manager.checkpoint.moving[:] = manager.checkpoint.still[:] = -1
    return manager.restore_or_initialize() and version_of(vars(manager.checkpoint))


def assert_no_litter(run):
    for folder in Path(run).iterdir():
        named = [file["name"] for file in files.manifest(folder)["body"]["table"]["files"]]
        assert sorted(os.listdir(folder)) == sorted(["manifest.json", *named])
