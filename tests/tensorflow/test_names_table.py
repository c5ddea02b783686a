"""The table of `tf.train`'s names in the manual holds for the TensorFlow that is installed."""

import functools
import inspect
import re

import pytest
import tensorflow as tf

import keepstep
from tests.support.processes import ROOT

PAGE = (ROOT / "docs/tensorflow.md").read_text()
ROWS = re.findall(r"^\| (`.+?`) \| (Same|Different|Absent) \| ?(.*?) ?\|$", PAGE, re.MULTILINE)
TABLE = {name: (mark, note) for names, mark, note in ROWS for name in re.findall("`(.+?)`", names)}
WITH_MEMBERS = ("Checkpoint", "CheckpointManager")


def find(library, name):
    return functools.reduce(lambda at, part: getattr(at, part, None), name.split("."), library)


def their_names():
    """All in `tf.train` that TensorFlow's checkpoint packages define."""
    packages = re.compile(r"\.(checkpoint|trackable)\.|checkpoint_utils")
    for prefix, module in (("", tf.train), ("experimental.", tf.train.experimental)):
        for name, value in inspect.getmembers(module, callable):
            if packages.search(value.__module__):
                yield prefix + name
    for name in WITH_MEMBERS:
        yield from (f"{name}.{m}" for m in vars(find(tf.train, name)) if not m.startswith("_"))


def unaccepted(theirs, ours):
    """TensorFlow's arguments that ours lacks, or takes in another position."""
    own, aliases = inspect.signature(ours).parameters, getattr(ours, "tensorflow_keywords", {})
    positional = [name for name, one in own.items() if one.kind is one.POSITIONAL_OR_KEYWORD]
    lacking, moved = [], []
    for position, (name, one) in enumerate(inspect.signature(theirs).parameters.items()):
        if one.kind is one.VAR_KEYWORD:
            continue
        if aliases.get(name, name) not in own:
            lacking.append(name)
        elif positional[position : position + 1] != [aliases.get(name, name)]:
            moved.append(name)
    return lacking, moved


def test_the_table_has_every_name_and_no_other():
    assert sorted(TABLE) == sorted(their_names())


@pytest.mark.parametrize("name", TABLE)
def test_the_row_is_true(name):
    (mark, note), theirs = TABLE[name], find(tf.train, name)
    manager = keepstep.CheckpointManager(keepstep.Checkpoint(), "unused")
    is_attribute = name.startswith("CheckpointManager.") and isinstance(theirs, property)
    assert mark == "Same" or note
    if is_attribute:
        assert hasattr(manager, name.partition(".")[2]) == (mark != "Absent")
    elif mark == "Absent":
        assert find(keepstep, name) is None
    elif not callable(theirs):
        assert find(keepstep, name) is not None
    else:
        lacking, moved = unaccepted(theirs, find(keepstep, name))
        assert [argument for argument in lacking if f"no `{argument}`" not in note] == []
        assert bool(moved) == ("by keyword" in note)
        assert mark == "Different" or not (lacking or moved)
