"""`ls`, `show`, `verify` and `diff`."""

import os
import pty
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import keepstep
from tests.support import files
from tests.support.command import as_json, keepstep_command
from tests.support.files import FORMATS


@pytest.fixture
def history(run):
    manager = keepstep.CheckpointManager(keepstep.Checkpoint(w=np.ones(300)), run, None)
    for step, loss in ((10, 2.0), (20, 0.25), (30, float("nan")), (40, 1.0), (50, 0.5)):
        manager.save(step, metrics={"loss": loss, "gain": step})
    return run


def test_ls_marks_the_latest_the_best_the_incomplete_and_the_damaged(history):
    assert keepstep_command("ls", history).stdout.splitlines()[-2:] == [
        "loss  █▁ ▄▂  2 to 0.5",
        "gain  ▁▃▅▆█  10 to 50",
    ]
    os.truncate(files.data_files(history / "ckpt-50")[0], 9)
    for name in ("ckpt-60", "logs"):
        (history / name).mkdir()
    lines = keepstep_command("ls", history, status=1).stdout.splitlines()
    assert lines[0].split() == ["name", "step", "age", "size", "loss", "gain"]
    assert lines[2].split()[4:] == ["2.3", "KiB", "0.25", "20", "best", "(min", "loss)"]
    assert [line.split()[-1] for line in lines[4:7]] == ["latest", "damaged", "incomplete"]
    found = as_json("ls", history, "--best", "gain", "--mode", "max", status=1)
    assert found["latest"] == found["best"] == str(history / "ckpt-40")
    assert found["checkpoints"][2]["metrics"] == {"loss": "nan", "gain": 30}
    assert [row["step"] for row in found["checkpoints"]] == [10, 20, 30, 40, 50, 60]


def test_verify_reads_a_whole_run_and_names_what_is_damaged(history):
    keepstep_command("verify", history)
    files.flip(files.data_files(history / "ckpt-20")[0], -1)
    before = files.snapshot(history)
    rows = as_json("verify", history, status=1)["checkpoints"]
    assert [row["state"] for row in rows] == ["ok", "damaged", "ok", "ok", "ok"]
    assert "the array 'w'" in keepstep_command("verify", history / "ckpt-20", status=1).stdout
    assert files.snapshot(history) == before


@pytest.mark.parametrize("format", FORMATS)
def test_each_command_reads_each_format(format, tmp_path):
    tree = {"net": {"w": np.array([[1, np.nan], [np.inf, -3]], "f4"), "n": np.array([2**62 + 1])}}
    native = keepstep.save(tmp_path / "native", tree)
    path = keepstep.save(tmp_path / "other", tree, options=keepstep.CheckpointOptions(format))
    assert as_json("ls", path)["checkpoints"][0]["format"] == format
    assert ("no checksums" in keepstep_command("verify", path).stdout) == (format == "safetensors")
    assert as_json("diff", native, path)["same"] == 2
    shown = {row["path"]: row["stats"] for row in as_json("show", path, "--stats")["items"]}
    assert shown["net/w"] == {"min": -3, "max": 1, "mean": -1, "nan": 1, "inf": 1}
    assert shown["net/n"]["max"] == 2**62 + 1


def test_show_draws_the_tree_and_filters_it(path):
    weight = np.zeros((4, 300), "f4")
    keepstep.save(
        path, {"model": {"fc": {"w": weight, "b": np.zeros(4)}, "head": weight}, "step": 7}
    )
    assert keepstep_command("show", path).stdout.splitlines() == [
        f"{path}: keepstep, 2 arrays, 1,204 elements, 4.7 KiB",
        "model/                   4.7 KiB",
        "  fc/                    4.7 KiB",
        "    w   float32[4, 300]  4.7 KiB",
        "    b   float64[4]          32 B",
        "  head  same as model/fc/w",
        "step    = 7",
    ]
    assert "model/  2 arrays" in keepstep_command("show", path, "--depth", 1).stdout
    for patterns, expected in (
        (["fc.b"], ["model/fc/b"]),
        (["m*/w", "step"], ["model/fc/w", "step"]),
    ):
        found = as_json("show", path, *(f"--filter={pattern}" for pattern in patterns))
        assert [row["path"] for row in found["items"]] == expected


def test_statistics_and_differences_span_chunks_and_dtypes(tmp_path):
    old = np.random.default_rng(0).normal(1, 1, (3, 1_500_000)).astype("f4")
    new = old.astype(ml_dtypes.bfloat16)
    a, b = keepstep.save(tmp_path / "a", [old]), keepstep.save(tmp_path / "b", [new])
    stats = as_json("show", a, "--stats")["items"][0]["stats"]
    assert (stats["min"], stats["max"]) == (old.min(), old.max())
    assert stats["mean"] == pytest.approx(old.mean(dtype=float), rel=1e-12)
    (change,), gap = as_json("diff", a, b, status=1)["changed"], new.astype(float) - old
    assert (change["elements"], change["largest"]) == (np.count_nonzero(gap), np.abs(gap).max())
    assert change["relative"] == pytest.approx(
        np.linalg.norm(gap) / np.linalg.norm(old.astype(float))
    )
    keepstep_command("diff", a, b, "--tolerance", np.abs(gap).max())


def test_diff_lists_what_was_added_removed_and_changed(tmp_path):
    same = {"nan": np.array([np.nan]), "text": np.array(["a"]), "loss": float("nan")}
    old = {
        "gone": np.ones(2),
        "grown": np.ones(2),
        "w": np.array([3.0, 4.0]),
        "x": np.zeros(1),
        "step": 1,
    }
    new = {
        "grown": np.ones(3),
        "w": np.array([3.0, 4.5]),
        "x": np.array([np.nan]),
        "step": 2,
        "note": "hi",
    }
    paths = [keepstep.save(tmp_path / name, tree | same) for name, tree in (("a", old), ("b", new))]
    assert [
        " ".join(line.split())
        for line in keepstep_command("diff", *paths, status=1).stdout.splitlines()
    ] == [
        "- gone float64[2]",
        "+ note 'hi'",
        "~ grown float64[2] -> float64[3]",
        "~ w float64[2] 1 differs, by at most 0.5, relative 0.1",
        "~ x float64[1] 1 differs, by at most inf",
        "~ step 1 -> 2",
        "4 changed, 1 added, 1 removed, 3 the same",
    ]


def test_diff_lines_up_dotted_names_ties_and_selected_parts(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3))
    model[1].weight = model[0].weight
    run = keepstep.save(tmp_path / "run", {"model": model, "step": 3})
    flat = keepstep.save(tmp_path / "flat", model.state_dict())
    single = keepstep.save(
        tmp_path / "one", model, options=keepstep.CheckpointOptions("safetensors")
    )
    assert "--select-a" in keepstep_command("diff", run, single, status=1).stdout
    for other in (flat, single):
        assert as_json("diff", run, other, "--select-a", "model")["same"] == 2


def test_a_damaged_copy_is_not_the_same_as_its_original(history):
    files.flip(files.data_files(history / "ckpt-20")[0], -1)
    assert (
        as_json("diff", history / "ckpt-10", history / "ckpt-20", status=1)["type"]
        == "CorruptError"
    )


def test_a_wrong_call_or_an_unreadable_path_gives_2_and_one_line(history, tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    calls = [
        *(
            [command, tmp_path / name]
            for command in ("ls", "show", "verify")
            for name in ("no", "notes.txt")
        ),
        *(["show", history, "-k", "nothing"], ["ls", history, "--best", "los"], ["show", ""]),
        ["diff", history, history, "--select", "v"],
    ]
    for call in calls:
        done = keepstep_command(*call, status=2)
        assert (done.stdout, done.stderr[:7], done.stderr.count("\n")) == ("", "error: ", 1)
    assert "Missing argument" in keepstep_command("diff", history, status=2).stderr


def test_text_from_a_file_stays_text(run):
    hostile = "[red]\x1b]0;x\x07\n"
    manager = keepstep.CheckpointManager(
        keepstep.Checkpoint({hostile: np.ones(1), "v": hostile}), run
    )
    manager.save(1, metrics={hostile: 1.0}, metadata={hostile: hostile})
    other = keepstep.save(run.parent / "other", {})
    for call, status in (
        (["ls", run], 0),
        (["show", run], 0),
        (["diff", run, other], 1),
        (["show", run, "-k", hostile * 2], 2),
    ):
        output = keepstep_command(*call, status=status).output
        assert "[red]\\x1b]0;x\\x07" in output
        assert output.replace("\n", "").isprintable()


@pytest.mark.slow
def test_the_real_command_colours_only_a_terminal_and_minds_a_closed_pipe(history):
    command = [sys.executable, "-m", "keepstep", "ls", history]
    environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm"}
    piped = subprocess.run(
        command, capture_output=True, env=environment | {"PYTHONIOENCODING": "ascii"}
    )
    assert (piped.returncode, b"\x1b" in piped.stdout) == (0, False)
    assert b"loss  #_ ~.  2 to 0.5" in piped.stdout
    ours, theirs = pty.openpty()
    subprocess.run(command, stdout=theirs, env=environment, check=True)
    assert b"\x1b[32mlatest" in os.read(ours, 1 << 16)
    reading, writing = os.pipe()
    os.close(reading)
    closed = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    assert (closed.returncode, closed.stderr) == (141, b"")
    for descriptor in (ours, theirs, writing):
        os.close(descriptor)
