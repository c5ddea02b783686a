"""`keepstep check`, on real processes. `tests/stacks` runs it on real training scripts."""

import json
import os
import subprocess
import sys
import tempfile

import pytest

from tests.support import processes
from tests.support.command import keepstep_command

pytestmark = pytest.mark.slow

SCRIPT = """
import os, sys, time
import numpy as np
import keepstep

np.random.seed(0)
data, noise, factor = np.random.rand(50, 40), np.random.default_rng(0), 1
ckpt = keepstep.Checkpoint(weights=np.ones(40), noise=noise, step=0)
manager = keepstep.CheckpointManager(ckpt, "runs/a", when=keepstep.policies.EverySteps(1000))
manager.restore_or_initialize()
while ckpt.step < 50:
    ckpt.weights += data[ckpt.step] * noise.random(40) * factor
    ckpt.step += 1
    manager.save(ckpt.step)
"""


@pytest.fixture
def check(tmp_path):
    def check(*edits, options=(), status):
        script = SCRIPT
        for old, new in edits:
            assert old in script
            script = script.replace(old, new)
        (tmp_path / "train.py").write_text(script)
        python = processes.python_command(processes.KEEPSTEP)
        arguments = "check", "--json", *options, "--", *python, "train.py"
        return json.loads(keepstep_command(*arguments, status=status, cwd=tmp_path).stdout)

    return check


def test_the_real_command_says_exact_and_leaves_nothing_behind(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "temp").mkdir()
    done = subprocess.run(
        [sys.executable, "-m", "keepstep", "check", "--", sys.executable, "train.py"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path / "temp")},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout[:5]) == (0, "exact"), done.stderr
    assert "SIGKILL" in done.stderr
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["temp", "train.py"]


def test_the_real_run_its_mirror_and_its_exports_are_not_touched(check, tmp_path):
    edits = [
        ("when=keepstep.policies.EverySteps(1000)", "mirror=keepstep.Mirror('mirror')"),
        ("    manager.save(ckpt.step)", "    manager.save(ckpt.step)\n    ckpt.write('best')"),
    ]
    check(*edits, status=0)
    assert os.listdir(tmp_path) == ["train.py"]
    processes.run("train.py", cwd=tmp_path)

    def contents():
        return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in files()}

    def files():
        return (path for path in tmp_path.rglob("*") if path.name != "train.py")

    before = contents()
    assert check(*edits, status=0)["step"] == 8
    assert contents() == before


def test_a_run_in_a_bucket_is_checked_without_reaching_it(check):
    options = "keepstep.CheckpointOptions(storage={'endpoint': 'http://127.0.0.1:9'})"
    assert check(('"runs/a"', f'"s3://bucket/a", options={options}'), status=0)


def test_at_and_steps_choose_the_steps(check):
    assert check(options=("--at", 7, "--steps", 2), status=0)["step"] == 9


def test_the_default_save_is_at_a_step_that_divides_the_scripts_interval(check):
    assert check(status=0)["step"] == 10 + 5


def test_a_short_script_is_saved_earlier(check):
    assert check(("< 50", "< 3"), status=0)["step"] == 3


def test_a_lost_object_is_named_with_its_file_and_the_line_to_add(check):
    result = check((", noise=noise", ""), status=1)
    assert (result["step"], result["paths"]) == (11, ["weights"])
    assert all(text in result["reason"] for text in ("train.py", "noise=noise"))


def test_a_difference_of_one_bit_in_one_value_is_found(check):
    line = "    ckpt.weights[17] += factor * 1e-13\n    factor += 1\n    ckpt.step += 1"
    result = check((" * factor", ""), ("    ckpt.step += 1", line), status=1)
    assert "factor=factor" in result["reason"]


def test_data_that_is_drawn_anew_is_recognised(check):
    result = check(("np.random.seed(0)", "np.random.seed()"), status=1)
    assert all(text in result["reason"] for text in ("data (", "drawn anew"))


def test_unseeded_weights_alone_still_resume_exactly(check):
    result = check(("np.ones(40)", "np.random.default_rng().random(40)"), status=0)
    assert (result["verdict"], len(result["notes"])) == ("exact", 1)


def test_a_script_that_is_not_reproducible_is_not_blamed_for_losing_state(check):
    result = check(("noise.random(40)", "np.random.default_rng().random(40)"), status=2)
    assert "not reproducible" in result["reason"]


def test_rounding_noise_passes_and_does_not_hide_lost_state(check):
    noisy = " * factor", " * (1 + 1e-6 * np.random.default_rng().random(40))"
    assert check(noisy, status=0)["verdict"] == "rounding"
    assert "noise=noise" in check(noisy, (", noise=noise", ""), status=1)["reason"]


def test_a_tracked_time_is_no_difference(check):
    edits = ("step=0", "step=0, now=0.0"), ("+= 1", "+= 1; ckpt.now = time.time()")
    assert check(*edits, status=0)["verdict"] == "exact"


@pytest.mark.parametrize(
    ("old", "new", "status", "reason"),
    [
        ("manager.restore_or_initialize()", "", 1, "restore_or_initialize"),
        ('"runs/a"', 'f"runs/{time.time()}"', 1, "same folder"),
        ("manager.save(ckpt.step)", "pass", 2, "without ever saving"),
        ("ckpt.step += 1", "ckpt.step += 1; 1 / (ckpt.step - 4)", 2, "ZeroDivisionError"),
        (
            "manager.restore_or_initialize()",
            "assert not manager.restore_or_initialize()",
            2,
            "resume",
        ),
        ("ckpt.step += 1", "os.kill(os.getpid(), 9)", 2, "signal 9"),
        ("ckpt.weights +=", "_ =", 2, "No tracked weight"),
        ("step=0", "step=0, file=sys.stdout", 2, "Cannot track"),
        ("< 50", "< 1", 2, "--at"),
        ("import os", "print('\\x1b[2Jhello'); exit(3); import os", 2, "status 3"),
    ],
)
def test_what_goes_wrong_is_explained(check, old, new, status, reason):
    assert reason in check((old, new), status=status)["reason"]


def test_a_restore_by_path_finds_the_scratch_folder(check):
    restore = (
        "manager.restore_or_initialize()",
        "ckpt.restore(keepstep.latest_checkpoint('runs/a'))",
    )
    assert check(restore, status=0)["verdict"] == "exact"


def test_a_second_manager_does_not_confuse_the_check(check, tmp_path):
    best = "manager.restore", "best = keepstep.CheckpointManager(ckpt, 'best')\nmanager.restore"
    assert check(best, ("    manager.save", "    best.save(ckpt.step)\n    manager.save"), status=0)
    assert os.listdir(tmp_path) == ["train.py"]


def test_the_time_limit_ends_the_script_and_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    pid = tmp_path / "pid"
    command = "sh", "-c", f"sleep 600 & echo $! > {pid}; wait"
    done = keepstep_command("check", "--timeout", 1, "--", *command, status=2)
    assert "--timeout" in done.stdout
    assert processes.has_ended(int(pid.read_text()))
    assert os.listdir(tmp_path) == ["pid"]


def test_the_scripts_output_stays_text():
    command = sys.executable, "-c", "print('\\x1b[2Jhello'); exit(3)"
    assert "\\x1b[2Jhello" in keepstep_command("check", "--", *command, status=2).stdout


def test_a_command_that_does_not_exist_is_explained():
    assert "train.py" in keepstep_command("check", "--", "train.py", status=2).stdout
