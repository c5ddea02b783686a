"""The manifest's index, with which a rank reads only the metadata that it needs."""

import itertools
import os
import shutil
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import Shard as Rows
from torch.distributed.tensor import distribute_tensor, init_device_mesh

import keepstep
from keepstep import job
from keepstep.formats.native import reader
from keepstep.formats.native.format import FORMAT
from keepstep.formats.write_plan import ArrayData, WriteJob
from keepstep.manifest import boxes, codec
from keepstep.manifest.payload import Shard, Sharded
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Body, Box, ChunkTable, Head, Node, NodeRef
from keepstep.match.rules import Rules
from keepstep.restoring import opening
from keepstep.storage.local import LocalStore
from keepstep.storage.progress_bar import ProgressListener
from tests.ranks.test_rendezvous import on_threads  # noqa: F401
from tests.support.files import edit_manifest, flip, manifest
from tests.support.ranks import on_ranks
from tests.support.warns import ignoring, warns

pytestmark = pytest.mark.usefixtures("opened")
VALUES = np.arange(24.0).reshape(4, 6)
COLUMNS = [[Box((0, 2 * rank), (4, 2))] for rank in range(3)]


@pytest.fixture
def threads(on_threads):  # noqa: F811
    return on_threads


def count_opens(patch):
    names, open_file = [], LocalStore.open
    patch.setattr(
        LocalStore, "open", lambda s, at: names.append(os.path.basename(at)) or open_file(s, at)
    )
    return names


@pytest.fixture
def opened(monkeypatch):
    return count_opens(monkeypatch)


def tables_in(names):
    return sorted(int(n[:-5].rpartition("-")[2]) for n in names if n.startswith("chunks-"))


def save_shards(threads, path, layouts, values=VALUES):
    """Save `values` under each key of `layouts`, which gives the boxes that each rank holds."""

    def save(rank):
        arrays = [ArrayInfo(key, "float64", values.shape, "numpy") for key in layouts]
        root = Node("dict", list(map(ArrayRef, range(len(arrays)))), list(layouts))
        payloads = [
            Sharded(
                "float64",
                [Shard(box, memoryview(values[boxes.slices(box)].tobytes())) for box in held[rank]],
            )
            for held in layouts.values()
        ]
        with job.new_rendezvous(None) as rendezvous:
            body = Body(NodeRef(0), [root], arrays, ChunkTable([], []))
            plan = FORMAT.plan(body, payloads, rendezvous, "a")
            head = Head(1, "", 0, 0, None, 0, {}, 0)
            writing = WriteJob(LocalStore(), str(path), head, rendezvous, ProgressListener())
            with closing(plan.writer(writing)) as writer:
                writer.write(ArrayData(plan.select(payloads)))
                writer.commit()

    threads(len(next(iter(layouts.values()))), save)


@st.composite
def layouts_on_four_ranks(draw):
    """Cuts an array at random, and gives each piece to any rank."""
    held, left = [[] for _ in range(4)], [boxes.whole(VALUES.shape)]
    while left:
        box, axis = left.pop(), draw(st.integers(0, 1))
        if at := draw(st.integers(0, box.shape[axis] - 1)):
            step = np.eye(2, dtype=int)[axis]
            near = np.where(step, at, box.shape)
            left.append(Box(box.start, tuple(near.tolist())))
            far = (box.start + at * step).tolist(), (box.shape - at * step).tolist()
            left.append(Box(*map(tuple, far)))
        else:
            held[draw(st.integers(0, 3))].append(box)
    return held


@settings(max_examples=25)
@given(st.lists(layouts_on_four_ranks(), min_size=1, max_size=3), layouts_on_four_ranks())
def test_a_box_of_any_layout_needs_only_the_tables_that_overlap_it(
    threads, path, opened, drawn, wanted
):
    layouts = dict(zip("abcd", [*drawn, drawn[0]], strict=False))
    save_shards(threads, path, layouts)
    writers = [rank for rank in range(4) if rank == 0 or any(held[rank] for held in drawn)]
    assert len(manifest(path)["body"]["more_tables"]) == len(writers)
    for (array, held), box in itertools.product(enumerate(layouts.values()), wanted[0][:3]):
        opened.clear()
        with closing(reader.open_checkpoint(LocalStore(), str(path))) as stored:
            found = stored.read_array(stored.window(array, box))
        assert np.array_equal(found, VALUES[boxes.slices(box)])
        needed = [rank for rank in range(4) if any(boxes.overlap(box, b) for b in held[rank])]
        assert tables_in(opened) == (needed if sum(map(len, held)) > 1 else [])
    assert all(np.array_equal(found, VALUES) for found in keepstep.load(path).values())
    with keepstep.load_checkpoint(path) as whole:
        whole.verify()


def test_arrays_that_are_sharded_alike_share_one_entry(threads, path):
    save_shards(threads, path, {"a": COLUMNS, "b": COLUMNS[::-1], "c": COLUMNS})
    index = manifest(path)["body"]["index"]
    assert [layout["arrays"] for layout in index["layouts"]] == [[0, 2], [1]]
    assert index["layouts"][0]["boxes"] == [0, 0, 0, 4, 2, 1, 0, 2, 4, 2, 2, 0, 4, 4, 2]


def restore_rows(rank, size, path, is_saving):
    mesh, whole = init_device_mesh("cpu", (size,)), torch.arange(24.0).view(12, 2)
    rows = distribute_tensor(whole * is_saving, mesh, [Rows(0)])
    ckpt = keepstep.Checkpoint(rows=rows, same=[np.full(2, n * is_saving) for n in range(8)])
    if is_saving:
        ckpt.write(path)
    names = count_opens(pytest.MonkeyPatch())
    ckpt.restore(path).assert_consumed()
    assert torch.equal(rows.full_tensor(), whole)
    assert np.array_equal(ckpt.same, [[n, n] for n in range(8)])
    return tables_in(names)


def test_ranks_read_the_tables_of_their_shards_and_share_out_the_rest(path):
    assert on_ranks(4, restore_rows, 4, path, True) == [[0], [1], [2], [3]]
    assert on_ranks(2, restore_rows, 2, path, False) == [[0, 1, 2], [1, 2, 3]]


def resume_with_frozen_rows(rank, run):
    def start():
        rows = distribute_tensor(torch.arange(8.0), init_device_mesh("cpu", (2,)), [Rows(0)])
        ckpt = keepstep.Checkpoint(rows=rows, step=0)
        return ckpt, keepstep.CheckpointManager(ckpt, run)

    ckpt, manager = start()
    ckpt.step = 1
    manager.save(1)
    if rank == 1:
        os.remove(next(run.glob("ckpt-1/data-*-100000.safetensors")))
    torch.distributed.barrier()
    ckpt, manager = start()
    with warns("damaged-shared-file"):
        manager.restore_or_initialize()
    return ckpt.step, ckpt.rows.full_tensor().tolist()


def test_a_lost_shard_is_taken_from_the_rank_that_already_holds_its_values(run):
    assert on_ranks(2, resume_with_frozen_rows, run) == [(1, list(range(8)))] * 2


@pytest.mark.parametrize("damage", [os.remove, lambda file: flip(file, 20)])
def test_damage_to_a_table_that_no_rank_needs_is_found_before_anything_changes(
    threads, path, damage
):
    threads(4, lambda _: keepstep.save(path, {"x": [np.full(1 << 15, n) for n in range(8)]}))
    damage(next(path.glob("chunks-*-3.json")))

    def restore(_):
        live = [np.full(1 << 15, -1) for _ in range(8)]
        with pytest.raises(keepstep.CorruptError, match="chunk table"):
            keepstep.Checkpoint(x=live).restore(path)
        return np.max(live)

    assert threads(2, restore) == [-1, -1]


def test_pending_shards_outlive_their_checkpoint(threads, path):
    save_shards(threads, path, {"late": COLUMNS})
    ckpts = [keepstep.Checkpoint() for _ in range(2)]
    statuses = threads(2, lambda rank: ckpts[rank].restore(path))
    with keepstep.load_checkpoint(path) as held:
        shutil.rmtree(path)
        assert np.array_equal(held.get_tensor("late"), VALUES)
    for ckpt, status in zip(ckpts, statuses, strict=True):
        ckpt.late = np.zeros((4, 6))
        status.assert_consumed()
        assert np.array_equal(ckpt.late, VALUES)


def test_a_table_that_was_pruned_is_not_called_damaged(threads, path, monkeypatch):
    save_shards(threads, path, {"a": COLUMNS})
    monkeypatch.setattr(reader, "_MOST_OPEN", 0)
    with closing(opening.open_stored(path)) as stored:
        shutil.rmtree(path)
        with pytest.raises(keepstep.NotFoundError, match="pruned or replaced"):
            stored.read_array(0)


def test_an_incremental_save_reads_only_its_own_earlier_table(threads, run, opened):
    def train(rank):
        ckpt = keepstep.Checkpoint(own=np.full(4, rank), x=[np.full(2, n) for n in range(8)])
        manager = keepstep.CheckpointManager(ckpt, run, incremental=True, harmless="*")
        for step in (1, 2, 3):
            manager.save(step)
        manager.close()
        return manager.last_save.bytes_written

    assert threads(4, train) == [0] * 4
    # A rank opens its table once to read it, and once more as one of the files that it may link.
    assert set(Counter(name for name in opened if name.startswith("chunks-")).values()) == {2}


@pytest.mark.parametrize(
    "change",
    [
        lambda index: index["files"].pop(),
        lambda index: index["files"][0][0].update(name="../data-0-0.safetensors"),
        lambda index: index["files"].reverse(),
        lambda index: index["layouts"].clear(),
        lambda index: index["layouts"].append(index["layouts"][0]),
        lambda index: index["layouts"][0].update(arrays=[7]),
        lambda index: index["layouts"][0]["boxes"].pop(),
        lambda index: index["chunks"].append([0, 0, 4096, 64, "", [[0, 0], [4, 2]]]),
        *(
            lambda index, at=at, n=n: index["layouts"][0]["boxes"].__setitem__(at, n)
            for at, n in [(0, 1), (0, 3), (2, 1), (2, -1), (3, 0), (4, 7), (4, 1 << 63)]
        ),
    ],
)
def test_an_index_that_is_wrong_is_damage(threads, path, change):
    save_shards(threads, path, {"a": COLUMNS})
    edit_manifest(path, lambda _, body: change(body["index"]))
    with pytest.raises(keepstep.CorruptError):
        keepstep.load(path)


def test_each_table_has_the_size_limit_and_not_their_sum(threads, path, tmp_path, monkeypatch):
    layouts = {"a": [[Box((r, c), (1, 1)) for c in range(60)] for r in range(4)]}
    values = np.arange(240.0).reshape(4, 60)
    save_shards(threads, path, layouts, values)
    largest = max(file.stat().st_size for file in path.glob("chunks-*"))
    assert largest < (path / "manifest.json").stat().st_size
    monkeypatch.setattr(codec, "MAX_MANIFEST_BYTES", largest)
    save_shards(threads, tmp_path / "fits", layouts, values)
    assert "index" not in manifest(tmp_path / "fits")["body"]
    assert np.array_equal(keepstep.load(tmp_path / "fits")["a"], values)
    monkeypatch.setattr(codec, "MAX_MANIFEST_BYTES", largest - 1)
    with pytest.raises(keepstep.UnsupportedError, match="the limit is"):
        save_shards(threads, tmp_path / "large", layouts, values)
    assert not (tmp_path / "large").exists()


def test_a_graph_that_the_reader_would_refuse_is_not_saved(threads, path, monkeypatch):
    monkeypatch.setattr(codec, "MAX_MANIFEST_BYTES", 3000)
    with pytest.raises(keepstep.UnsupportedError, match="the limit is 3,000"):
        threads(2, lambda rank: keepstep.save(path, list(range(2000 * rank))))
    assert not path.exists()


def test_shards_that_overlap_are_not_saved_though_their_sizes_add_up(threads, path):
    with pytest.raises(keepstep.UnsupportedError, match="make up"):
        save_shards(threads, path, {"a": [COLUMNS[0], [Box((0, 1), (4, 2))], COLUMNS[2]]})
    assert not path.exists()


@pytest.mark.parametrize("shape", [(1,) * 65, (0, 1 << 61)])
def test_a_shape_that_the_reader_would_refuse_is_not_saved(path, shape):
    with pytest.raises(keepstep.UnsupportedError, match="'x'"):
        keepstep.save(path, {"x": torch.empty(shape)})
    assert not path.exists()


@ignoring("world-size-changed")
def test_on_another_world_size_few_graphs_give_the_view_that_all_would(threads, path, opened):
    def state(rank):
        own = {"seed": rank, "rng": np.full(2, rank), "rare": rank == 13, "same": 1}
        return own | ({"stage": {"w": np.ones(2), "n": rank == 19}} if rank > 15 else {})

    def view(_):
        with opening.opened(path, Rules(), None) as fetch, closing(fetch):
            return fetch.stored.rank_view

    def view_from_all(rank):
        with closing(reader.open_checkpoint(LocalStore(), str(path))) as stored:
            stored.view_as_rank(rank, size)
            return stored.rank_view

    threads(20, lambda rank: keepstep.save(path, state(rank)))
    for size in (6, 22):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(reader, "_MOST_OPEN", 0)
            opened.clear()
            views = threads(size, view)
        assert sum(name.startswith("graph-") for name in opened) <= 20 + 6 * size
        assert views == list(map(view_from_all, range(size)))
        assert set(views[0].differing) == {"seed", "rng", "rare", "stage/n"}
