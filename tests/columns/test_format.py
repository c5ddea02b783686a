"""Columns as they are stored: a specimen, damage, and manifests that were written wrongly."""

import sys
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import keepstep
from keepstep import Checkpoint
from keepstep.graph.columns.splitting import Split
from tests.columns.buffers import (
    Phase,
    Step,
    assert_alike,
    columns_from,
    described,
    transitions,
    write,
)
from tests.support import files
from tests.support.command import keepstep_command

SPECIMEN = Path(__file__).parents[1] / "format" / "stored" / "version-2"


def specimen():
    """What the stored checkpoint holds, which has every form of column."""
    states, data = [np.full(2, at, "f4") for at in range(1001)], np.arange(1000, dtype="i2")
    replay = deque(maxlen=2000)
    for at in range(1000):
        info = {"why": f"é{at % 2}", "path": [Phase.EXPLORE] * (at % 3), "row": data[at : at + 1]}
        done = at % 10 == 9
        action, reward = torch.tensor(at % 4, dtype=torch.int8), at if done else np.float16(at)
        after = None if done and at < 999 else states[at + 1]
        replay.append(Step(states[at], action, reward, after, done, info if done else {}))
    return {"replay": replay, "obs": states[-1]}


def test_the_stored_specimen_opens_whole():
    ckpt = Checkpoint(replay=deque(maxlen=2000), obs=None)
    ckpt.restore(SPECIMEN).assert_consumed()
    assert_alike({"replay": ckpt.replay, "obs": ckpt.obs}, specimen())


def test_equal_buffers_are_stored_as_equal_bytes(tmp_path):
    def buffer(order):
        episodes = {at: np.full((10, 2), float(at)) for at in order}
        return [(row, 0) for at in sorted(episodes) for row in episodes[at]]

    orders = range(120), range(119, -1, -1)
    paths = [write(tmp_path / str(at), it=buffer(order)) for at, order in enumerate(orders)]
    first, second = (files.data_files(path)[0].read_bytes() for path in paths)
    assert first == second


def assert_refused(path, match=None):
    live = transitions(30, 1)
    before, ckpt = described(live), Checkpoint(it=live, step=0)
    with pytest.raises(keepstep.CorruptError, match=match):
        ckpt.restore(path)
    assert (described(live), ckpt.step) == (before, 0)
    with pytest.raises(keepstep.CorruptError, match=match):
        keepstep.load(path)
    keepstep_command("verify", path, status=1)


def test_damage_to_any_column_changes_nothing(path):
    write(path, it=transitions(), step=5)
    [file] = files.data_files(path)
    for _, _, offset, *_ in files.manifest(path)["body"]["table"]["chunks"]:
        files.flip(file, offset)
        assert_refused(path)
        files.flip(file, offset)


def node(body, **info):
    return next(n for n in body["nodes"] if info.items() <= (n.get("info") or {}).items())


def array(body, key):
    return next(one for one in body["arrays"] if one[0] == key)


def use_twice(body):
    fields = node(body, of="namedtuple")["values"]
    fields[1] = fields[0]


def contain_itself(body):
    record = node(body, of="namedtuple")
    record["values"][0] = ["node", body["nodes"].index(record)]


EDITS = {
    "length": lambda body: node(body, of="list")["info"].update(length=2**60),
    "shape": lambda body: array(body, "it/*/obs").__setitem__(2, [2**50, 4]),
    "row count": lambda body: array(body, "it/*/obs").__setitem__(2, [2400, 2]),
    "no rows": lambda body: node(body, of="namedtuple")["values"].__setitem__(0, 5),
    "sequence kind": lambda body: node(body, of="list")["info"].update(of="module"),
    "record kind": lambda body: node(body, of="namedtuple")["info"].update(of="object"),
    "form": lambda body: node(body, form="mixed")["info"].update(form="pickle"),
    "origin": lambda body: array(body, "it/*/action").__setitem__(3, "column.pickle"),
    "dtype": lambda body: array(body, "it/*/reward/which").__setitem__(1, "int8"),
    "used twice": use_twice,
    "cycle": contain_itself,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_invalid_manifest_is_refused(path, edit):
    files.edit_manifest(write(path, it=transitions(), step=5), lambda _, body: EDITS[edit](body))
    assert_refused(path)


@pytest.mark.parametrize("form", ["shared", "mixed", "lookup", "ragged", "text"])
@pytest.mark.parametrize("number", [10**6, 2**63])
def test_an_index_out_of_range_is_refused(path, monkeypatch, form, number):
    def stack_wrongly(split, stack=Split.stack):
        stack(split)
        column = next(one for one in split.top.walk() if one.form == form)
        column.data = np.full(column.count, number, np.uint64)

    monkeypatch.setattr(Split, "stack", stack_wrongly)
    assert_refused(write(path, it=transitions(), step=5), "out of range")


def test_stored_names_import_nothing(path):
    def rename(_, body):
        node(body, of="namedtuple")["info"]["class"] = "antigravity.Step"
        array(body, "it/*/obs")[3] = "column.rows.antigravity"

    saved = [Step(np.ones(2), *range(5)) for _ in range(1000)]
    files.edit_manifest(write(path, it=saved), rename)
    with pytest.warns(keepstep.KeepstepWarning, match="restored-as-data"):
        Checkpoint(it=(live := [])).restore(path)
    assert_alike(live, [one._asdict() for one in saved])
    assert "antigravity" not in sys.modules


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.filterwarnings("ignore::keepstep.KeepstepWarning")
def test_any_edit_of_the_graph_is_read_or_refused_clearly(path):
    with columns_from(20):
        write(path, it=list(specimen()["replay"])[:100])
    original = (path / "manifest.json").read_bytes()
    words = "list tuple deque dict dataclass namedtuple column columns records ragged mixed lookup"
    words += " text views column.shared column.none column.numbers column.rows.torch uint8 bool U1"
    references = st.tuples(st.sampled_from(["node", "array"]), st.integers(0, 12)).map(list)
    values = st.sampled_from([*words.split(), None, -1, 0, 1, 2**62, [], {}]) | references

    @settings(max_examples=300)
    @given(st.randoms(use_true_random=False), values)
    def check(rng, value):
        def edit(_, body):
            holder, key = rng.choice([*places(body["nodes"]), *places(body["arrays"])])
            holder[key] = value

        (path / "manifest.json").write_bytes(original)
        files.edit_manifest(path, edit)
        live = Checkpoint(it=list(specimen()["replay"])[:20])
        for read in (lambda: keepstep.load(path), lambda: live.restore(path).close()):
            try:
                read()
            except keepstep.KeepstepError as error:
                assert not isinstance(error, keepstep.PartialRestoreError)  # noqa: PT017

    check()
