"""File systems that are full, or that lack something."""

import errno
import fcntl
import os
import stat
import time
from types import SimpleNamespace

import numpy as np
import pytest

import keepstep
from keepstep.formats import leases
from keepstep.formats.foreign.temp_files import TempFiles
from keepstep.formats.native import commit
from keepstep.storage import buffers, syscalls
from keepstep.storage.local import LocalStore
from tests.support import files, runs
from tests.support.files import entries
from tests.support.warns import ignoring, warns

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
    assert (entries(run), files.held_under(run)) == (["ckpt-3"], [])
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
        with warns("cleanup-failed", "ckpt-1"):
            runs.save(manager, 2, 2)
    runs.save(manager, 3, 3)
    assert entries(run) == ["ckpt-3"]


def pass_time(monkeypatch, seconds, real=time.time):
    monkeypatch.setattr(time, "time", lambda: real() + seconds)


def test_without_locks_an_unfinished_save_is_swept_only_after_its_lease(run, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOSYS))
    commit.Commit(LocalStore(), str(run / "ckpt-1"))
    runs.save(runs.manager_for(run), 2, 2)
    assert entries(run) == ["ckpt-1", "ckpt-2"]
    pass_time(monkeypatch, leases.LEASE_SECONDS + 1)
    with pytest.raises(OSError, match="outlasted its lease"):
        runs.save(runs.manager_for(run), 3, 3)
    assert entries(run) == ["ckpt-2"]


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
    assert (entries(run), runs.resume(run)) == (["ckpt-1"], 1)


@pytest.mark.parametrize("host", ["this", "another"])
@pytest.mark.parametrize("format", ["keepstep", "safetensors"])
def test_a_free_lock_proves_nothing_of_a_writer_on_another_host(run, monkeypatch, host, format):
    with monkeypatch.context() as patch:
        if host == "another":
            patch.setattr("socket.gethostname", lambda: "elsewhere")
        if format == "keepstep":
            commit.Commit(LocalStore(), str(run / "ckpt-1")).abandon()
        else:
            (temp_files := TempFiles(LocalStore(), str(run))).begin()
            temp_files._marker.release()

    def entries_after_a_save():
        if format == "keepstep":
            runs.resumed_manager(run).save(2)
        else:
            keepstep.save(run / "a", {}, options=keepstep.CheckpointOptions(format))
        return len(entries(run))

    assert entries_after_a_save() == (2 if host == "another" else 1)
    pass_time(monkeypatch, leases.LEASE_SECONDS + 1)
    assert entries_after_a_save() == 1


def test_a_marker_has_been_closed_once_before_others_look_for_it(path, monkeypatch):
    closed, close = [], os.close
    monkeypatch.setattr(
        os, "close", lambda fd: closed.append(os.readlink(f"/proc/self/fd/{fd}")) or close(fd)
    )
    writer = commit.Commit(LocalStore(), str(path))
    assert str(path / f"unfinished-{writer.save_id}") in closed
    assert LocalStore().seize(str(path / f"unfinished-{writer.save_id}")) is None
    writer.finish()


@pytest.mark.parametrize(("call", "code"), [("replace", errno.ENOSYS), ("pwrite", errno.EINVAL)])
def test_a_mounted_bucket_that_refuses_points_to_the_buckets_url(path, monkeypatch, call, code):
    monkeypatch.setattr(os, call, refusing(code))
    with pytest.raises(OSError, match="mountpoint-s3.*s3://"):
        keepstep.save(path, {"x": 1})


def test_macos_falls_back_to_fsync_where_the_full_one_is_no_such_call(path, monkeypatch):
    synced = []
    monkeypatch.setattr(syscalls, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", refusing(errno.ENOTTY))
    monkeypatch.setattr(os, "fsync", synced.append)
    assert keepstep.load(keepstep.save(path, {"x": 1})) == {"x": 1}
    assert synced


def test_on_windows_a_file_that_is_open_is_named_as_the_cause(run, monkeypatch):
    manager = runs.manager_for(run)
    manager.save(1)
    monkeypatch.setattr(syscalls, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(os, "unlink", refusing(errno.EACCES))
    with warns("cleanup-failed", "Windows"):
        manager.save(2)


@pytest.mark.parametrize("deleted", [True, False])
def test_a_stale_handle_is_a_deletion_only_if_the_file_is_gone(path, monkeypatch, deleted):
    with keepstep.load_checkpoint(keepstep.save(path, {"x": np.ones(2)})) as reader:
        if deleted:
            keepstep.delete(path)
        monkeypatch.setattr(os, "preadv", refusing(errno.ESTALE))
        with pytest.raises(OSError, match="has been deleted" if deleted else "Stale") as caught:
            reader.get_tensor("x")
    assert isinstance(caught.value, keepstep.NotFoundError) == deleted


@pytest.mark.parametrize(
    ("line", "limit"),
    [
        ("0::/slurm/job_1/step_0", "slurm/job_1/memory.max"),
        ("4:memory:/slurm/job_1/step_0", "memory/slurm/job_1/memory.limit_in_bytes"),
    ],
)
def test_the_memory_limit_of_a_group_above_the_process_counts(tmp_path, monkeypatch, line, limit):
    (tmp_path / "own").write_text(f"1:cpu:/other\n{line}\n")
    (tmp_path / limit).parent.mkdir(parents=True)
    (tmp_path / limit).write_text("4000\n")
    (tmp_path / "memory.max").write_text("max\n")
    monkeypatch.setattr(buffers, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(buffers, "_GROUPS", tmp_path)
    assert buffers.cache_budget() == 1000


@ignoring("cleanup-failed")
def test_a_disk_that_turns_read_only_at_the_commit_fails_the_save(path, monkeypatch):
    def sync(fd):
        if (path / "manifest.json").exists():
            raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(syscalls, "sync", sync)
    with pytest.raises(OSError, match="Read-only"):
        keepstep.save(path, {"step": 1})
