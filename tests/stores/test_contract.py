"""What `Store` promises, and what the library makes of it, in every kind of store."""

import dataclasses
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import keepstep
from keepstep.formats.native import commit
from keepstep.storage.locate import locate
from keepstep.storage.store import read_range, write_out, write_whole
from tests.support import runs
from tests.support.compare import assert_same
from tests.support.files import names
from tests.support.warns import warns

NO_OPTIONS = keepstep.CheckpointOptions()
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


def replace(store, path, data):
    file = store.replacement(path, path + ".hidden")
    write_out(file.create(len(data)), data)
    file.publish()
    file.discard()


def folders(store, path):
    """Some servers go on listing a folder for a while after its last file has gone."""
    names = set(store.names(path)) - {".keepstep"}
    return sorted(name for name in names if store.exists(store.join(path, name)))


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


def test_a_small_file_is_put_and_overwritten(store):
    put(store, "other")
    path = store.join(store.join(store.top, "new"), "file")
    for data in (b"first", b"first and second", b"short"):
        store.put(path, data)
        assert contents(store, path) == data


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
    old = put(store, "old", data=b"old")
    linked = store.join(store.top, ODD)
    assert store.link(old, linked)
    replace(store, old, b"new")
    assert (contents(store, old), contents(store, linked), store.exists(old + ".hidden")) == (
        b"new",
        b"old",
        False,
    )
    for path in (old, old, linked):
        store.delete(path)
    store.remove_folder(store.top)
    assert not store.exists(store.top)


@pytest.mark.parametrize("size", [5, 9 << 20])
def test_a_replacement_is_out_of_sight_until_it_is_published(store, size):
    path, new = put(store, "file", data=b"old"), random.randbytes(size)
    for is_published in (False, True):
        file = store.replacement(path, path + ".hidden")
        write_out(file.create(size), new)
        assert contents(store, path) == b"old"
        if is_published:
            file.publish()
        file.discard()
        assert store.names(store.top) == ["file"]
    assert contents(store, path) == new


def test_an_open_file_never_gives_the_bytes_of_its_successor(store):
    path = put(store, "file", data=bytes(200_000))
    with closing(store.open(path)) as file:
        replace(store, path, b"\1" * 200_000)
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
    replace(store, f"{run}/ckpt-4/{name}", damaged)
    second = manager(0)
    with warns("damaged-checkpoint", "ckpt-3"):
        second.restore_or_initialize()
    assert_same((second.checkpoint.base[-1], second.checkpoint.head), (np.int64(1), np.full(3, 4)))


def test_an_unfinished_save_is_swept_once_its_writer_is_known_to_be_gone(place, store, monkeypatch):
    unfinished = commit.Commit(store, store.join(store.top, "ckpt-1"))
    write_whole(
        store, unfinished.file(f"data-{unfinished.save_id}-00000.safetensors"), os.urandom(9)
    )
    manager = keepstep.CheckpointManager(keepstep.Checkpoint(step=0), place[0], options=place[1])
    manager.save(2)
    assert sorted(store.names(store.top)) == [".keepstep", "ckpt-1", "ckpt-2"]
    unfinished._marker.release()
    monkeypatch.setattr("keepstep.formats.leases.LEASE_SECONDS", 0)
    monkeypatch.setattr("keepstep.formats.leases._LEASE_MARGIN", -60)
    manager.save(3)
    assert folders(store, store.top) == ["ckpt-2", "ckpt-3"]
    assert names([manager.save(1), manager.latest_checkpoint]) == ["ckpt-1"] * 2


def test_it_is_a_mirror_that_a_run_comes_back_from(place, tmp_path):
    mirror = keepstep.Mirror(place[0], 2, options=place[1])
    size = 1_200_000  # Which is uploaded in parts.
    with runs.manager_for(tmp_path / "a", size=size, mirror=mirror, incremental=True) as manager:
        for step in range(1, 5):
            runs.save(manager, step, step)
            manager.wait_for_mirror()
    assert names(keepstep.list_checkpoints(place[0], options=place[1])) == ["ckpt-3", "ckpt-4"]
    with runs.manager_for(tmp_path / "b", size=size, mirror=mirror) as manager:
        assert manager.restore_or_initialize() == f"{place[0]}/ckpt-4"
        assert runs.version_of(vars(manager.checkpoint)) == 4


@pytest.mark.parametrize("format", ["safetensors", "tensorflow", "torch"])
def test_other_formats_are_written_and_replaced(format, place):
    path, options = f"{place[0]}/model", dataclasses.replace(place[1] or NO_OPTIONS, format=format)
    for value in (1, 2):
        keepstep.save(path, tree := {"w": np.full(1_200_000, value)}, options=options)
        assert_same(keepstep.load(path, options=options), tree)


def test_many_files_are_deleted_though_some_are_already_gone(place):
    store, top = locate(*place)
    store.make_folder(top)
    paths = [store.join(top, f"file {number}") for number in range(6)]
    for path in paths[1::2]:
        write_whole(store, path, b"x")
    store.delete_all([])
    store.delete_all(paths[:-1])
    assert store.names(top) == ["file 5"]
