"""`keepstep ls` on a folder of runs."""

import shutil
import uuid

import numpy as np
import pytest

import keepstep
from keepstep.cli import ls_runs
from keepstep.policies import Best
from tests.support.command import as_json, keepstep_command
from tests.support.processes import ROOT
from tests.support.warns import warns


def train(folder, scores=(0.5, 0.9, 0.1, 0.3), **options):
    ckpt = keepstep.Checkpoint(w=np.zeros(2))
    with keepstep.CheckpointManager(ckpt, folder, **options) as manager:
        for step, score in enumerate(scores, 1):
            ckpt.w += 1
            manager.save(step, metrics={"loss": score})
    return manager


def rows(*arguments, **options):
    return {row["name"]: row for row in as_json("ls", *arguments, **options)["run_folders"]}


def best(row):
    return [(one["metric"], one["mode"], one["value"], one["step"]) for one in row["best"]]


@pytest.mark.parametrize("in_bucket", [False, True])
def test_each_run_has_a_row_with_the_best_by_its_own_policy(tmp_path, in_bucket):
    top = f"memory://{uuid.uuid4().hex}/runs" if in_bucket else tmp_path
    run_id = train(f"{top}/a", max_to_keep=1, keep=Best("loss", "max")).run_id
    train(f"{top}/sweep-1/seed-1", keep=Best("loss"))
    train(f"{top}/sweep-1/2", [0.7])
    found = rows(top)
    assert {name: (row["step"], best(row)) for name, row in found.items()} == {
        "a": (4, [("loss", "max", 0.9, 2)]),
        "sweep-1/2": (1, []),
        "sweep-1/seed-1": (4, [("loss", "min", 0.1, 3)]),
    }
    assert (found["a"]["run"], found["a"]["latest"]) == (run_id, f"{top}/a/ckpt-4")
    _, first, second, _ = keepstep_command("ls", top).output.splitlines()
    assert first.endswith("max loss 0.9 at step 2")
    assert second.endswith("last loss 0.7")


def test_one_run_has_the_same_best_as_its_row(tmp_path):
    manager = train(tmp_path, keep=Best("loss", "max"))
    for options in [(), ("--best", "loss")]:
        assert as_json("ls", tmp_path, *options)["best"] == manager.best_checkpoint
    assert manager.best_checkpoint == str(tmp_path / "ckpt-2")
    assert as_json("ls", tmp_path, "--mode", "min")["best"] == str(tmp_path / "ckpt-3")


def test_a_metric_without_a_policy_needs_a_mode(tmp_path):
    train(tmp_path / "a")
    assert "--mode" in as_json("ls", tmp_path, "--best", "loss", status=2)["error"]
    assert best(rows(tmp_path, "--best", "loss", "--mode", "max")["a"]) == [("loss", "max", 0.9, 2)]


def test_damaged_and_unreadable_runs_do_not_hide_the_others(tmp_path):
    for name in ("good", "fallen-back", "ruined", "unreadable"):
        train(tmp_path / "sweep" / name, [1, 2])
    for path in ("fallen-back/ckpt-2", "ruined/ckpt-1", "ruined/ckpt-2"):
        for file in (tmp_path / "sweep" / path).glob("*.json"):
            file.write_text("garbage")
    (tmp_path / "sweep/unreadable/ckpt-3").symlink_to(tmp_path / "unmounted")
    found = rows(tmp_path, status=1)
    assert {name: (row["state"], row["step"]) for name, row in found.items()} == {
        "sweep/good": ("ok", 2),
        "sweep/fallen-back": ("damaged", 1),
        "sweep/ruined": ("damaged", None),
        "sweep/unreadable": ("unreadable", None),
    }
    assert "ruined is damaged" in keepstep_command("ls", tmp_path, status=1).output


def test_other_things_in_the_folder(tmp_path):
    train(tmp_path / "a\x1b[2J")
    with warns("not-resumed"):
        train(tmp_path / "a\x1b[2J", [1])
    shutil.copytree(ROOT / "tests/format/stored/release-0.1.0/incremental", tmp_path / "old")
    keepstep.save(tmp_path / "final", {"w": np.ones(1)})
    (tmp_path / "empty-1").mkdir()
    (tmp_path / "notes.txt").touch()
    listed = as_json("ls", tmp_path)
    assert [row["name"] for row in listed["run_folders"]] == ["a\x1b[2J", "a\x1b[2J", "old"]
    assert [row["name"] for row in listed["checkpoints"]] == ["final"]
    text = keepstep_command("ls", tmp_path).output
    assert "\x1b" not in text
    assert all(row["run"] in text for row in listed["run_folders"][:2])


def test_the_search_is_bounded(tmp_path, monkeypatch):
    for name in ("a", "b/b/b/b", "c/c/c/c/c"):
        train(tmp_path / name, [1])
    (tmp_path / "b/b/b/loop").symlink_to(tmp_path)
    assert list(rows(tmp_path)) == ["a", "b/b/b/b"]
    monkeypatch.setattr(ls_runs, "_MOST_FOLDERS", 2)
    assert as_json("ls", tmp_path)["complete"] is False
