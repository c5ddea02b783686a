"""Incremental saves of replay buffers on several ranks."""

import pytest
import torch

import keepstep
from keepstep import Checkpoint, CheckpointManager, Mirror
from tests.support import buffers
from tests.support.buffers import Meter
from tests.support.compare import assert_same
from tests.support.files import data_files
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow


def ring_of(rank, layout, saves=0):
    ring = buffers.one_array(seed=0 if layout == "replicated" else rank)
    for _ in range(saves):
        ring.advance()
    return ring


def job(rank, top, layout, done, disks="aa"):
    """Resume after `done` saves, and save three times more."""
    ring, expected = ring_of(rank, layout), ring_of(rank, layout, done)
    tracked, (rows, width) = torch.from_numpy(ring.state), ring.state.shape
    if layout == "rows":
        keepstep.mark_shard(tracked, (2 * rows, width), (rank * rows, 0))
    elif layout == "columns":
        keepstep.mark_shard(tracked, (rows, 2 * width), (0, rank * width))
    elif layout == "own":
        tracked = keepstep.PerRank(tracked)
    ckpt, mirror = Checkpoint(buffer=tracked), Mirror(top / "safe", 9)
    with CheckpointManager(ckpt, top / disks[rank], 9, incremental=True, mirror=mirror) as manager:
        manager.restore_or_initialize()
        assert_same(ring.state, expected.state)
        ring.at = expected.at
        for _ in range(3):
            ring.advance()
            manager.save()
            manager.wait_for_mirror()


@pytest.mark.parametrize(
    ("layout", "disks"),
    [("own", "aa"), ("own", "ab"), ("replicated", "aa"), ("rows", "aa"), ("columns", "aa")],
)
def test_each_rank_writes_only_its_changed_stripes(layout, disks, tmp_path):
    for done in (0, 3):
        on_ranks(2, job, tmp_path, layout, done, disks)
    for folder in {*disks, "safe"}:
        meter = Meter()
        sizes = [meter.added(tmp_path / folder / f"ckpt-{step}") for step in range(1, 7)]
        assert max(sizes[1:]) < 0.05 * sizes[0]
    assert len(data_files(tmp_path / "safe" / "ckpt-6")) <= 2 * 57
    if layout in ("rows", "columns"):
        shards = [torch.from_numpy(ring_of(rank, layout, 6).state) for rank in range(2)]
        whole = keepstep.load(tmp_path / "safe", framework="torch")["buffer"]
        assert torch.equal(whole, torch.cat(shards, int(layout == "columns")))
