"""A tiny run whose every value tells which save it came from, and checks on its folder."""

import os
import time
import warnings
from pathlib import Path

import numpy as np

import keepstep
from tests.support import codes, files


def manager_for(run, max_to_keep=1, size=8, **settings):
    ckpt = keepstep.Checkpoint(version=0, moving=np.zeros(size), still=np.arange(size))
    # These runs save arbitrary steps and values, so a resumed one differs from the one before it.
    settings = {"harmless": "resume-differs"} | settings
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


def resume_after_crash(run):
    """As `resume`. If the crash has left only an unfinished first save, a warning names that."""
    with warnings.catch_warnings():
        codes.ignore("unrecognized-checkpoints")
        return resume(run)


def resumed_manager(run, *args, **settings):
    """A manager that has restored what there is, and so may prune all of it."""
    manager = manager_for(run, *args, **settings)
    with warnings.catch_warnings():
        codes.ignore("unrecognized-checkpoints")
        manager.restore_or_initialize()
    return manager


def assert_no_litter(run):
    for folder in (Path(run, name) for name in files.entries(run)):
        named = [file["name"] for file in files.manifest(folder)["body"]["table"]["files"]]
        assert sorted(os.listdir(folder)) == sorted(["manifest.json", *named])


def month(run):
    """Fill a folder with a run that has come far."""
    manager = manager_for(run, 3)
    for step in (98, 99, 100):
        save(manager, step, step)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
