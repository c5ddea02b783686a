"""A save that replaces a checkpoint keeps its permissions."""

import contextlib
import errno
import os
import stat
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import keepstep
from keepstep import Checkpoint, CheckpointManager, CheckpointOptions, Mirror
from tests.support.command import keepstep_command
from tests.support.ranks import on_ranks

ACL = "system.posix_acl_access"
NOBODY = 65534
as_root = pytest.mark.skipif(os.getuid() != 0, reason="needs to change owners")


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@contextlib.contextmanager
def not_as_root():
    os.seteuid(os.getuid() or NOBODY)
    try:
        yield
    finally:
        os.seteuid(os.getuid())


def state(value=0):
    return {"frozen": np.ones(1 << 18), "head": np.full(3, value)}


def files(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return sorted(path for path in found if ".keepstep" not in path.parts)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def modes(folder):
    return set(map(mode, files(folder)))


def chmod(folder, new):
    for path in files(folder):
        path.chmod(new)


def in_format(format):
    return lambda folder, n: keepstep.save(
        folder / "a", state(n), options=CheckpointOptions(format)
    )


def in_background(folder, n):
    (ckpt := Checkpoint(**state(n))).write(folder / "a", blocking=False)
    ckpt.sync()


def as_model(folder, n):
    import transformers

    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2))
    options = CheckpointOptions("huggingface", max_shard_bytes=10**6 if n else 10**9)
    keepstep.save(folder / "a", model, options=options)


def same_step(folder, n, **keywords):
    with CheckpointManager(ckpt := Checkpoint(**state()), folder, **keywords) as manager:
        manager.restore_or_initialize()
        ckpt.head[:] = n
        manager.save(1, force=True)


def by_command(command, name):
    def write(folder, n):
        source = keepstep.save(folder.with_name("source"), state(n))
        keepstep_command(command, source, folder / name, "--force")

    return write


WAYS = {
    **{name: in_format(name) for name in ("keepstep", "tensorflow", "safetensors", "torch")},
    "huggingface": as_model,
    "background": in_background,
    "manager": same_step,
    "incremental": lambda folder, n: same_step(folder, n, incremental=True),
    "mirror": lambda folder, n: same_step(folder.with_name("scratch"), n, mirror=Mirror(folder)),
    "copy": by_command("copy", "a"),
    "convert": by_command("convert", "a.safetensors"),
    "snapshot": lambda folder, _: keepstep.save_snapshot(
        folder / "a", torch.nn.Linear(2, 2), (torch.ones(3, 2),)
    ),
}


@pytest.mark.parametrize("kept", [0o600, 0o664])
@pytest.mark.parametrize("way", WAYS)
def test_new_files_have_the_old_mode_and_never_allow_more(run, monkeypatch, way, kept):
    WAYS[way](run, 0)
    assert modes(run) == {0o644}
    chmod(run, kept)
    created, real = [], os.open

    def noting(path, flags, *args, **keywords):
        fd = real(path, flags, *args, **keywords)
        if flags & os.O_CREAT and run in Path(path).parents and "/.keepstep/" not in str(path):
            created.append(mode(fd))
        return fd

    monkeypatch.setattr(os, "open", noting)
    WAYS[way](run, 1)
    assert modes(run) == {kept}
    assert created
    assert [oct(one) for one in created if one & ~kept] == []


@pytest.mark.parametrize(
    ("format", "index"), [("keepstep", "a/manifest.json"), ("tensorflow", "a.index")]
)
def test_data_and_index_each_keep_their_own(run, format, index):
    WAYS[format](run, 0)
    chmod(run, 0o600)
    (run / index).chmod(0o640)
    WAYS[format](run, 1)
    assert mode(run / index) == 0o640
    assert {mode(path) for path in files(run) if path != run / index} == {0o600}


def test_a_model_is_not_written_outside_its_private_folder(run, monkeypatch):
    as_model(run, 0)
    (run / "a").chmod(0o700)
    moved, real = [], os.replace
    monkeypatch.setattr(os, "replace", lambda old, new: moved.append(old) or real(old, new))
    as_model(run, 1)
    assert ({Path(old).parent for old in moved}, mode(run / "a")) == ({run / "a"}, 0o700)


def test_a_file_with_another_mode_is_not_linked(run):
    manager = CheckpointManager(Checkpoint(**state()), run, incremental=True)
    manager.save(1)
    manager.save(2)
    assert max(path.stat().st_nlink for path in files(run / "ckpt-2")) == 2
    manager.save(3)
    for path in files(run / "ckpt-1"):  # Files of its own, so that the others keep their mode.
        data = path.read_bytes()
        path.unlink()
        path.write_bytes(data)
    chmod(run / "ckpt-1", 0o600)
    manager.save(1, force=True)
    assert [modes(run / f"ckpt-{step}") for step in (1, 2, 3)] == [{0o600}, {0o644}, {0o644}]


def test_a_damaged_copy_that_is_replaced_keeps_its_permissions(path, run):
    keepstep_command("copy", keepstep.save(path, state()), run)
    chmod(run, 0o600)
    run.chmod(0o700)
    (run / "manifest.json").unlink()
    keepstep_command("copy", path, run, "--force")
    assert (modes(run), mode(run)) == ({0o600}, 0o700)


def saves_twice(rank, path, io_device):
    ckpt = Checkpoint(own=keepstep.PerRank({f"w{rank}": np.full(9, rank)}))
    options = CheckpointOptions(io_device=io_device)
    ckpt.write(path, options)
    if rank == 0:
        chmod(path, 0o600)
    torch.distributed.barrier()
    ckpt.write(path, options)


@pytest.mark.parametrize("io_device", [None, "/job:localhost"])
def test_all_ranks_keep_the_mode(path, io_device):
    on_ranks(2, saves_twice, path, io_device)
    assert modes(path) == {0o600}
    assert len(files(path)) >= 5


@as_root
@pytest.mark.parametrize("way", ["keepstep", "tensorflow", "safetensors"])
@pytest.mark.parametrize(
    ("refused", "expected"),
    [
        ((), (0o664, NOBODY, NOBODY)),
        (("chown",), (0o644, 0, 0)),
        (("chown", "chmod"), (0o644, 0, 0)),
    ],
)
def test_owner_and_group_stay_or_else_the_group_gains_nothing(
    run, monkeypatch, way, refused, expected
):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    WAYS[way](run, 0)
    chmod(run, 0o664)
    for path in files(run):
        os.chown(path, NOBODY, NOBODY)
    for name in refused:
        monkeypatch.setattr(os, name, refuse)
    WAYS[way](run, 1)
    assert {(mode(p), p.stat().st_uid, p.stat().st_gid) for p in files(run)} == {expected}


def test_an_acl_stays(run):
    # One other user may read. The mode shows that as if the group could.
    entries = [(1, 6, -1), (2, 4, NOBODY), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    WAYS["keepstep"](run, 0)
    try:
        for path in files(run):
            os.setxattr(path, ACL, acl)
    except OSError:
        pytest.skip("The file system has no ACLs")
    WAYS["keepstep"](run, 1)
    assert {os.getxattr(path, ACL) for path in files(run)} == {acl}


@pytest.mark.parametrize("way", WAYS)
def test_its_owner_can_save_over_a_read_only_checkpoint(tmp_path, way):
    for version in (0, 1):  # Another user may not be allowed to import what this needs.
        WAYS[way](tmp_path / "run", version)
    with not_as_root(), tempfile.TemporaryDirectory() as home:
        WAYS[way](run := Path(home, "run"), 0)
        old = list(map(Path.read_bytes, files(run)))
        folders = [path for path in run.iterdir() if path.is_dir() and path.name != ".keepstep"]
        chmod(run, 0o400)
        for folder in folders:
            folder.chmod(0o500)
        WAYS[way](run, 1)
        assert list(map(Path.read_bytes, files(run))) != old
        assert modes(run) == {0o400}
        assert [mode(folder) for folder in folders] == [0o500] * len(folders)
