"""File systems that are full, or that lack something."""

import errno
import fcntl
import os
import stat
import time

import numpy as np
import pytest

import keepstep
from keepstep.formats import leases
from keepstep.formats.native import commit
from keepstep.storage.local import LocalStore
from tests.support import files, runs

SIZE = 700_001  # Enough for direct I/O and several blocks, and no multiple of a page.


def refusing(code, real=None, when=None):
    def call(*args, **keywords):
        if when is None or when(*args):
            raise OSError(code, os.strerror(code))
        return real(*args, **keywords)

    return call


def is_direct(fd, *_):
    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT


def short_reads(fd, buffers, offset, real=os.preadv):
    return real(fd, [buffers[0][:100_003]], offset)


def short_writes(fd, data, offset, real=os.pwrite):
    return real(fd, data[: 102_400 if is_direct(fd) else 100_003], offset)


LACKS = {
    "direct-flag": {
        "fcntl.fcntl": refusing(errno.EINVAL, fcntl.fcntl, lambda _, c, *a: c == fcntl.F_SETFL)
    },
    "direct-writes": {"os.pwrite": refusing(errno.EINVAL, os.pwrite, is_direct)},
    "links": {"os.link": refusing(errno.EOPNOTSUPP)},
    "locks": {"fcntl.flock": refusing(errno.ENOLCK)},
    "folder-sync": {
        "os.fsync": refusing(errno.EINVAL, os.fsync, lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode))
    },
    "mapping": {"keepstep.storage.syscalls._MADV_POPULATE_READ": 9999},
    "whole-transfers": {"os.preadv": short_reads, "os.pwrite": short_writes},
    "positional-io": {"keepstep.storage.syscalls.positional": lambda: False},
}
LACKS["everything"] = {k: v for lack in LACKS.values() for k, v in lack.items()}


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("lack", LACKS)
def test_all_works_without(run, monkeypatch, lack, blocking):
    for target, replacement in LACKS[lack].items():
        monkeypatch.setattr(target, replacement)
    with runs.manager_for(run, size=SIZE, incremental=True, blocking=blocking) as manager:
        for version, step in enumerate((1, 2, 3, 3), 1):
            runs.save(manager, step, version)
    assert runs.resume(run, SIZE) == 4
    assert (os.listdir(run), files.held_under(run)) == (["ckpt-3"], [])
    runs.assert_no_litter(run)


@pytest.mark.parametrize("direct_io", [True, False])
def test_direct_io_is_used_unless_it_is_turned_off(path, monkeypatch, direct_io):
    flags, write = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *args: flags.append(is_direct(*args)) or write(*args))
    keepstep.save(path, np.ones(SIZE), options=keepstep.CheckpointOptions(direct_io=direct_io))
    assert any(flags) == direct_io


@pytest.mark.parametrize("step", [1, 2], ids=["overwrite", "new"])
def test_a_full_disk_says_so_and_costs_only_that_save(run, monkeypatch, step):
    manager = runs.manager_for(run, size=SIZE)
    runs.save(manager, 1, 1)
    before = files.snapshot(run)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", refusing(errno.ENOSPC, os.pwrite, lambda fd, data, at: at > 0))
        with pytest.raises(OSError, match=f"No space left on device: '{run}/ckpt-{step}/data-"):
            runs.save(manager, step, 2)
    assert (files.snapshot(run), files.held_under(run), runs.resume(run, SIZE)) == (before, [], 1)
    runs.save(manager, step, 3)
    assert runs.resume(run, SIZE) == 3


def test_a_failure_to_prune_is_a_warning_and_is_made_up_for(run, monkeypatch):
    manager = runs.manager_for(run)
    runs.save(manager, 1, 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", refusing(errno.EACCES, os.unlink, lambda p: "ckpt-1/data" in p))
        with pytest.warns(keepstep.KeepstepWarning, match="Could not remove old files in .*ckpt-1"):
            runs.save(manager, 2, 2)
    runs.save(manager, 3, 3)
    assert os.listdir(run) == ["ckpt-3"]


def pass_time(monkeypatch, seconds, real=time.time):
    monkeypatch.setattr(time, "time", lambda: real() + seconds)


def test_without_locks_an_unfinished_save_is_swept_only_after_its_lease(run, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOSYS))
    commit.Commit(LocalStore(), str(run / "ckpt-1"))
    runs.save(runs.manager_for(run), 2, 2)
    assert sorted(os.listdir(run)) == ["ckpt-1", "ckpt-2"]
    pass_time(monkeypatch, leases.LEASE_SECONDS + 1)
    with pytest.raises(OSError, match="outlasted its lease"):
        runs.save(runs.manager_for(run), 3, 3)
    assert os.listdir(run) == ["ckpt-2"]


@pytest.mark.parametrize("pattern", ["unfinished-*", "data-*"])
def test_a_save_whose_files_were_taken_away_is_not_published(run, monkeypatch, pattern):
    runs.save(runs.manager_for(run), 1, 1)
    publish = commit.Commit.publish

    def robbed(self, *args):
        next((run / "ckpt-2").glob(pattern)).unlink()
        publish(self, *args)

    monkeypatch.setattr(commit.Commit, "publish", robbed)
    with pytest.raises(OSError, match="another process removed its files"):
        runs.save(runs.manager_for(run), 2, 2)
    assert (os.listdir(run), runs.resume(run)) == (["ckpt-1"], 1)
