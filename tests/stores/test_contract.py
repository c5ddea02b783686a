"""What `Store` promises, and what the library makes of it, in every kind of store."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import keepstep
from keepstep.formats.native import commit
from keepstep.storage.locate import locate
from keepstep.storage.store import read_range, write_whole
from tests.support.compare import assert_same
from tests.support.files import names

ODD = "lr=[1,2] *?%20#é+"


@pytest.fixture
def store(place):
    store, top = locate(*place)
    store.top = top
    return store


def put(store, *parts, data=b"data"):
    folder = store.top
    for part in parts[:-1]:
        folder = store.join(folder, part)
    store.make_folder(folder)
    write_whole(store, path := store.join(folder, parts[-1]), data)
    return path


def folders(store, path):
    """Some servers go on listing a folder for a while after its last file has gone."""
    return sorted(name for name in store.names(path) if store.exists(store.join(path, name)))


def contents(store, path):
    with closing(store.open(path)) as file:
        return read_range(file, 0, file.size)


def test_folders_list_their_own_entries_and_tell_absence_from_a_file(store):
    with pytest.raises(FileNotFoundError):
        store.names(store.top)
    assert not store.exists(store.top)
    file, _, _ = put(store, "a"), put(store, "ab", "c", "d"), put(store, ODD, ODD)
    assert sorted(store.names(store.top)) == ["a", "ab", ODD]
    assert store.names(store.join(store.top, ODD)) == [ODD]
    assert store.split(file) == (store.top, "a")
    assert [store.exists(store.join(store.top, name)) for name in ("a", "ab", "abc")] == [
        True,
        True,
        False,
    ]
    with pytest.raises(NotADirectoryError):
        store.names(file)
    with pytest.raises(FileNotFoundError):
        store.open(store.join(store.top, "b"))


@pytest.mark.parametrize("size", [0, 1, 70_000, (20 << 20) + 5])
def test_a_file_is_written_in_any_order_by_any_thread_and_read_by_ranges(store, size):
    data, step = random.randbytes(size), 1 << 20
    store.make_folder(store.top)
    offsets = random.sample(range(0, size, step), -(-size // step))
    with (
        closing(store.create(path := store.join(store.top, "file"), size)) as file,
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(lambda at: file.write(at, memoryview(data)[at : at + step]), offsets))
        file.finish()
    assert contents(store, path) == data
    with closing(store.open(path)) as file:
        first, second = bytearray(size // 3), bytearray(size // 2)
        file.read_into(size // 7, [memoryview(first), memoryview(second)])
        assert first + second == data[size // 7 :][: len(first) + len(second)]
        assert file.unchanged()
        with pytest.raises(EOFError):
            read_range(file, size, 1)


def test_files_are_replaced_linked_and_deleted(store):
    old, new = put(store, "old", data=b"old"), put(store, "new", data=b"new")
    linked = store.join(store.top, ODD)
    assert store.link(old, linked)
    store.replace(new, old)
    assert (contents(store, old), contents(store, linked), store.exists(new)) == (
        b"new",
        b"old",
        False,
    )
    for path in (old, old, linked):
        store.delete(path)
    store.remove_folder(store.top)
    assert not store.exists(store.top)


def test_an_open_file_never_gives_the_bytes_of_its_successor(store):
    path = put(store, "file", data=bytes(200_000))
    with closing(store.open(path)) as file:
        store.replace(put(store, "next", data=b"\1" * 200_000), path)
        try:
            assert read_range(file, 100_000, 5) == bytes(5)
        except FileNotFoundError:
            assert "://" in path


def test_a_marker_is_made_once_and_is_locked_or_else_a_lease(store):
    store.make_folder(store.top)
    marker = store.mark(path := store.join(store.top, "marker"))
    with pytest.raises(FileExistsError):
        store.mark(path)
    assert (store.seize(path) is None) == marker.locked
    marker.release()
    store.seize(path).release()
    store.delete(path)
    with pytest.raises(FileNotFoundError):
        store.seize(path)


def test_a_manager_saves_prunes_links_and_falls_back(place, store):
    run, options = f"{place[0]}/{ODD}", place[1]

    def manager(value, **more):
        ckpt = keepstep.Checkpoint(base=np.full(1 << 18, value), head=np.full(3, value), step=0)
        return keepstep.CheckpointManager(ckpt, run, 2, options=options, **more)

    with manager(1, incremental=True, blocking=False) as first:
        assert first.restore_or_initialize() is None
        for step in range(1, 5):
            first.checkpoint.head += 1
            first.save(step)
    assert (
        folders(store, run)
        == names(keepstep.list_checkpoints(run, options=options))
        == ["ckpt-3", "ckpt-4"]
    )
    name = max(name for name in store.names(f"{run}/ckpt-4") if name.startswith("data-"))
    damaged = contents(store, f"{run}/ckpt-4/{name}")[:-1] + b"\1"
    store.replace(put(store, "spare", data=damaged), f"{run}/ckpt-4/{name}")
    second = manager(0)
    with pytest.warns(keepstep.KeepstepWarning, match="Resuming from .*ckpt-3"):
        second.restore_or_initialize()
    assert_same((second.checkpoint.base[-1], second.checkpoint.head), (np.int64(1), np.full(3, 4)))


def test_an_unfinished_save_is_swept_once_its_writer_is_known_to_be_gone(place, store, monkeypatch):
    unfinished = commit.Commit(store, store.join(store.top, "ckpt-1"))
    write_whole(
        store, unfinished.file(f"data-{unfinished.save_id}-00000.safetensors"), os.urandom(9)
    )
    manager = keepstep.CheckpointManager(keepstep.Checkpoint(step=0), place[0], options=place[1])
    manager.save(2)
    assert sorted(store.names(store.top)) == ["ckpt-1", "ckpt-2"]
    unfinished._marker.release()
    monkeypatch.setattr("keepstep.formats.leases.LEASE_SECONDS", 0)
    monkeypatch.setattr("keepstep.formats.leases._LEASE_MARGIN", -60)
    manager.save(3)
    assert folders(store, store.top) == ["ckpt-2", "ckpt-3"]
    assert names([manager.save(1), manager.latest_checkpoint]) == ["ckpt-1"] * 2
