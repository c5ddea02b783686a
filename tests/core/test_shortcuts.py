"""The quick ways through a save and a load give what the plain ways do."""

import os

import numpy as np
import pytest

import keepstep
from keepstep import Checkpoint, CheckpointManager, CheckpointOptions, CorruptError
from keepstep.formats.native.format import FORMAT
from keepstep.storage import syscalls
from tests.support.compare import assert_same


@pytest.fixture
def direct_reads(monkeypatch):
    """The counts of bytes that have been read past the page cache."""
    counts, read = [], syscalls.read_directly

    def counting(*arguments):
        counts.append(read(*arguments))
        return counts[-1]

    monkeypatch.setattr(syscalls, "read_directly", counting)
    return counts


def odd_sizes():
    chance = np.random.default_rng(0)
    return {str(size): chance.integers(0, 255, size, "u1") for size in (3, 9_000_001, 17_000_003)}


@pytest.fixture
def cold(monkeypatch):
    """Some file systems have no cache to drop files from."""
    monkeypatch.setattr(syscalls, "is_cached", lambda *_: False)


@pytest.mark.usefixtures("cold")
@pytest.mark.parametrize("direct_io", [True, False])
def test_a_cold_load_reads_directly_unless_that_is_turned_off(direct_io, path, direct_reads):
    keepstep.save(path, tree := odd_sizes())
    assert_same(keepstep.load(path, options=CheckpointOptions(direct_io=direct_io)), tree)
    assert bool(direct_reads) == direct_io
    assert sum(direct_reads) < 1.01 * sum(map(len, tree.values()))


def test_files_in_the_cache_are_read_from_there(path, direct_reads):
    keepstep.save(path, tree := odd_sizes())
    for file in path.iterdir():
        file.read_bytes()
    assert_same(keepstep.load(path), tree)
    assert direct_reads == []


@pytest.mark.usefixtures("cold")
def test_a_direct_read_that_is_refused_is_made_in_the_usual_way(path, monkeypatch):
    keepstep.save(path, tree := odd_sizes())
    monkeypatch.setattr(syscalls, "read_directly", lambda *_: 0)
    assert_same(keepstep.load(path), tree)


@pytest.mark.usefixtures("cold")
def test_a_direct_read_finds_damage(path, direct_reads):
    keepstep.save(path, odd_sizes())
    file = max(path.iterdir(), key=os.path.getsize)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(CorruptError, match=file.name):
        keepstep.load(path)
    assert direct_reads


CHANGES = {
    "values": lambda tree: tree["a"].fill(7),
    "a plain value": lambda tree: tree.update(step=2),
    "a shape": lambda tree: tree.update(a=np.ones((3, 2), "f4")),
    "a dtype": lambda tree: tree.update(a=np.ones((2, 3), "i4")),
    "a name": lambda tree: tree.update(c=tree.pop("b")),
    "a tie": lambda tree: tree.update(b=tree["a"]),
    "one more": lambda tree: tree.update(c=np.ones(1)),
}


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_plan_is_kept_only_while_it_fits(change, blocking, run, monkeypatch):
    plans, plan = [], type(FORMAT).plan
    monkeypatch.setattr(type(FORMAT), "plan", lambda *given: plans.append(1) or plan(*given))
    tree = {"a": np.ones((2, 3), "f4"), "b": np.zeros((2, 3), "f4"), "step": 1}
    with CheckpointManager(Checkpoint(tree=tree), run, blocking=blocking) as manager:
        manager.save(1)
        CHANGES[change](tree)
        manager.save(2)
    assert_same(keepstep.load(run, select="tree"), tree)
    assert len(plans) == (1 if "value" in change else 2)
