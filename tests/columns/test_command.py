"""The command's view of columns."""

import numpy as np
import pytest

import keepstep
from tests.columns.buffers import LENGTH, assert_alike, has_columns, transitions, write
from tests.support.command import as_json, keepstep_command
from tests.support.compare import assert_same


def test_show_lists_each_field_once(path):
    rows = {row["path"]: row for row in as_json("show", write(path, it=transitions()))["items"]}
    assert rows["it/*/obs"]["shape"] == [LENGTH, 4]
    assert len(rows) < 30
    keepstep_command("show", path, "--stats")
    keepstep_command("verify", path)


def test_diff_compares_items_and_not_how_they_are_stored(tmp_path):
    first = write(tmp_path / "a", it=transitions(array=lambda row: row))
    changed = transitions()
    assert as_json("diff", first, write(tmp_path / "b", it=changed))["same"] == LENGTH
    changed[700].obs[0] += 0.5
    changed[6].info["why"] = "another"
    found = as_json("diff", first, write(tmp_path / "b", it=changed), status=1)
    assert [row["path"] for row in found["changed"]] == ["it/6/info/why", "it/700/obs"]
    found = as_json("diff", first, tmp_path / "b", "--tolerance", 0.6, status=1)
    assert [row["path"] for row in found["changed"]] == ["it/6/info/why"]


def test_diff_tells_none_from_zero(tmp_path):
    paths = [
        write(tmp_path / str(one), it=[(at, one) for at in range(LENGTH)]) for one in (None, 0)
    ]
    keepstep_command("diff", *paths, status=1)


def test_diff_counts_what_is_too_much_to_list(tmp_path):
    first = write(tmp_path / "a", it=transitions())
    second = write(tmp_path / "b", it=transitions(LENGTH + 100, 1))
    lines = keepstep_command("diff", first, second, status=1).stdout.splitlines()
    assert len(lines) < 60
    assert lines[-2].split(None, 2)[2].split("  ")[0] == "1,200 items -> 1,300 items"
    assert lines[-2].endswith("1,290 more differ")


def test_convert_selects_renames_and_casts_without_expanding(tmp_path, path):
    write(path, agent={"it": (saved := transitions())}, step=1)
    changes = "--select", "agent", "--rename", "it=replay", "--cast", "float16"
    keepstep_command("convert", path, tmp_path / "new", *changes)
    assert has_columns(tmp_path / "new")
    expected = transitions(array=lambda row: row.astype("f2"))
    assert_alike(keepstep.load(tmp_path / "new", like={"replay": []}), {"replay": expected})
    keepstep_command("convert", path, tmp_path / "one", "--select", "agent/it/6")
    assert not has_columns(tmp_path / "one")
    assert_alike(keepstep.load(tmp_path / "one"), saved[6]._asdict())


@pytest.mark.parametrize("name", ["new.safetensors", "new.pt"])
def test_another_format_gets_each_item(tmp_path, path, name):
    saved = [(np.full(2, at), np.ones(1)) for at in range(LENGTH)]
    keepstep_command("convert", write(path, it=saved), tmp_path / name)
    keepstep_command("diff", path, tmp_path / name)
    with keepstep.load_checkpoint(tmp_path / name) as reader:
        assert len(reader.keys()) == 2 * LENGTH


def test_an_average_leaves_pythons_numbers_alone(tmp_path):
    paths = [write(tmp_path / str(n), it=[(np.full(2, n), n)] * LENGTH) for n in (1.0, 3.0)]
    keepstep_command("average", *paths, "-o", tmp_path / "mean")
    assert_same(keepstep.load(tmp_path / "mean", select="it/5"), (np.full(2, 2.0), 3.0))
