"""What a save looks at beside its own path, and the order that it takes from there."""

import itertools
import os
import time
import uuid
from dataclasses import replace

import numpy as np
import pytest

import keepstep
from keepstep import Checkpoint, CheckpointManager, CheckpointOptions
from keepstep.storage.locate import locate
from keepstep.storage.store import names_beginning, write_whole

FORMATS = ["keepstep", "tensorflow", "safetensors", "torch"]
STATE = {"w": np.ones(3)}
CROWDS = {
    "files": lambda folder, number: (folder / f"other-{number}.jpg").touch(),
    "random-files": lambda folder, _: (folder / f"other{uuid.uuid4().hex}").touch(),
    "folders": lambda folder, number: (folder / f"other-{number}").mkdir(),
    "random-folders": lambda folder, _: (folder / f"other{uuid.uuid4().hex}").mkdir(),
    "links": lambda folder, number: (folder / f"other-{number}.jpg").symlink_to("/dev/null"),
    "indexes": lambda folder, number: (folder / f"other-{number}.index").touch(),
}


def crowd(folder, kind):
    for number in range(200):
        CROWDS[kind](folder, number)


def save_with_clock_ahead(monkeypatch, paths, options=None):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda real=time.time: real() + 3600)
        for path in paths:
            keepstep.save(path, STATE, options=options)


def put(folder, options, names):
    store, folder = locate(folder, options)
    store.make_folder(folder)
    for name in names:
        write_whole(store, store.join(folder, name), b"x")
    return store, folder


@pytest.mark.parametrize(
    ("kind", "way"),
    # In a run folder, any `.index` may be a checkpoint of the run.
    [
        *itertools.product(CROWDS, FORMATS),
        *((kind, "manager") for kind in CROWDS if kind != "indexes"),
    ],
)
def test_a_save_looks_at_few_unrelated_entries(tmp_path, monkeypatch, kind, way):
    crowd(tmp_path, kind)
    seen, manager = set(), CheckpointManager(Checkpoint(**STATE), tmp_path)
    if way == "manager":
        manager.save(1)  # A run's first save looks everywhere for another run.

    def noting(real):
        return lambda path, *args, **more: seen.add(str(path)) or real(path, *args, **more)

    for name in ("open", "stat", "lstat", "listdir", "scandir"):
        monkeypatch.setattr(os, name, noting(getattr(os, name)))
    if way == "manager":
        manager.save(2)
    else:
        keepstep.save(tmp_path / "model", STATE, options=CheckpointOptions(way))
    assert str(tmp_path) in seen
    looked_at = {part for path in seen for part in path.split("/") if part.startswith("other")}
    assert len(looked_at) <= (0 if "files" in kind else 3)


@pytest.mark.parametrize("format", FORMATS[:2])
@pytest.mark.parametrize(
    ("kind", "earlier", "name"),
    [
        ("random-files", ["apple"], "pear"),
        ("folders", ["apple"], "pear"),
        ("files", [f"net-{number}" for number in range(40)], "pear"),
        ("random-folders", ["net-9"], "net-10"),
        ("random-folders", ["ckpt-9"], "pear"),
        ("random-folders", ["best"], "pear"),
    ],
)
def test_a_save_comes_after_one_whose_clock_was_ahead(
    tmp_path, monkeypatch, kind, earlier, name, format
):
    crowd(tmp_path, kind)
    options = CheckpointOptions(format)
    save_with_clock_ahead(monkeypatch, [tmp_path / one for one in earlier], options)
    saved = keepstep.save(tmp_path / name, STATE, options=options)
    assert keepstep.latest_checkpoint(tmp_path) == saved


@pytest.mark.parametrize("format", FORMATS)
def test_requests_do_not_grow_with_the_objects_beside_a_save(faulty, monkeypatch, format):
    monkeypatch.setattr("keepstep.storage.object_survey._PAGE", 10)
    options, counts = replace(faulty.options, format=format), []
    for count in (60, 180):
        folder = f"{faulty.url}/{count}"
        put(folder, options, [f"{'ax'[n % 2]}{n}{'/y' * (n % 3 == 0)}" for n in range(count)])
        faulty.faults.page, faulty.faults.requests = 10, []
        keepstep.save(f"{folder}/model", STATE, options=options)
        counts.append(len(faulty.faults.requests))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(("earlier", "name"), [("net-9", "net-10"), ("ckpt-9", "a"), ("x", "x")])
def test_a_save_finds_the_highest_order_in_a_crowded_folder(place, monkeypatch, earlier, name):
    monkeypatch.setattr("keepstep.storage.object_survey._PAGE", 4)
    folder, options = place
    put(folder, options, [f"{letter}{number}.jpg" for letter in "Ady" for number in range(6)])
    start = time.time()
    save_with_clock_ahead(monkeypatch, [f"{folder}/{earlier}"], options)
    saved = keepstep.save(f"{folder}/{name}", STATE, options=options)
    with keepstep.load_checkpoint(saved, options=options) as reader:
        assert reader._stored.head.order > 1000 * (start + 3000)


@pytest.mark.parametrize("prefix", ["m", ".keepstep-", "é#1 *", "n#1", ""])
def test_names_are_found_by_their_beginning(place, monkeypatch, prefix):
    monkeypatch.setattr("keepstep.storage.object_survey._PAGE", 4)
    wanted = [f"{prefix}{number}" for number in range(6)]
    others = [f"{letter}{number}" for letter in "+z" for number in range(6)] if prefix else []
    store, folder = put(*place, [*wanted, *others])
    assert sorted(names_beginning(store, folder, prefix)) == wanted
