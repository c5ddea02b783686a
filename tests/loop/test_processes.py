"""A `Run` in real processes: kills, signals, torchrun and `keepstep check`."""

import os
import signal
import subprocess
import sys

import pytest

import keepstep
from keepstep.graph.digest import digest
from tests.support import processes
from tests.support.command import keepstep_command
from tests.support.processes import ROOT, TORCH
from tests.support.ranks import free_port
from tests.test_docs import blocks

pytestmark = pytest.mark.slow

README = blocks(ROOT / "README.md", "python")[0]

# Runs train.py, and sends itself a signal as that file's nth line is about to run.
SIGNAL_AT_LINE = """
import os, runpy, sys

left, number = int(sys.argv[1]), int(sys.argv[2])

def trace(frame, event, _):
    global left
    if frame.f_code.co_filename != "train.py":
        return None
    left -= event == "line"
    if event == "line" and not left:
        os.kill(os.getpid(), number)
    return trace

sys.settrace(trace)
runpy.run_path("train.py", run_name="__main__")
"""

# It needs no framework, so that hundreds of starts are quick.
EVERY_KIND_OF_LINE = """
import numpy as np
import keepstep
np.random.seed(0)
data = np.random.rand(3, 2)
saving = {"when": keepstep.policies.EverySteps(1), "blocking": False}
run = keepstep.Run("runs/a", checkpointing=saving, weights=np.ones(2), sums=np.zeros(2), rate=1.0)
noise = np.random.rand(2)
for epoch in run.epochs(2):
    run.rate /= 2
    for index, batch in enumerate(run.batches(data[np.random.permutation(3)])):
        run.sums += batch * np.random.rand() + noise
        if index != 0:
            run.weights -= run.rate * run.sums
            run.sums *= 0
    run.weights *= batch + np.random.rand()
"""


def run_script(folder, script, line=0, number=0, status=0, preload=TORCH):
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(script)
    done = processes.run_python(
        SIGNAL_AT_LINE, line, int(number), cwd=folder, status=status, preload=preload
    )
    assert "Warning" not in done.stderr
    return done


def saved_bits(folder):
    saved = keepstep.load(folder / "runs/a")
    return digest(saved | {"loop": saved["loop"]["step"]})


def test_a_kill_at_any_line_ends_on_the_same_bits(tmp_path):
    options = {"preload": processes.KEEPSTEP}
    run_script(tmp_path / "unbroken", EVERY_KIND_OF_LINE, **options)
    for line in range(6, 43):
        folder = tmp_path / str(line)
        run_script(folder, EVERY_KIND_OF_LINE, line, signal.SIGKILL, -signal.SIGKILL, **options)
        run_script(folder, EVERY_KIND_OF_LINE, **options)
        assert saved_bits(folder) == saved_bits(tmp_path / "unbroken"), line
    run_script(tmp_path / "past the end", EVERY_KIND_OF_LINE, 43, signal.SIGKILL, **options)


def test_the_readmes_example_is_killed_and_ends_on_the_same_bits(tmp_path):
    run_script(tmp_path / "unbroken", README)
    folder = tmp_path / "killed"
    stopped = run_script(folder, README, 82, signal.SIGINT, 1)
    assert "KeyboardInterrupt: the run is saved" in stopped.stderr
    assert keepstep.latest_checkpoint(folder / "runs/a").endswith("ckpt-12")
    run_script(folder, README, 82, signal.SIGTERM, 128 + signal.SIGTERM)
    assert keepstep.latest_checkpoint(folder / "runs/a").endswith("ckpt-24")
    for line in (150, 9, 203):
        run_script(folder, README, line, signal.SIGKILL, -signal.SIGKILL)
    run_script(folder, README)
    assert saved_bits(folder) == saved_bits(tmp_path / "unbroken")


def test_keepstep_check_finds_the_readmes_example_exact_and_a_lost_optimizer(tmp_path):
    command = ["--", *processes.python_command(TORCH), "train.py"]
    (tmp_path / "train.py").write_text(README)
    for at in (3, 8):
        keepstep_command("check", "--at", at, "--steps", 10, *command, cwd=tmp_path)
    (tmp_path / "train.py").write_text(README.replace(", optimizer=optimizer", ""))
    found = keepstep_command("check", *command, cwd=tmp_path, status=1)
    assert "Add optimizer=optimizer to the Run" in found.output


SLOW_STEP = """
import select, torch, keepstep
run = keepstep.Run("runs/a", halves=0)
loader = torch.utils.data.DataLoader(range(100), num_workers=1)
for batch in run.batches(loader):
    run.halves += 1
    if run.step == 3:
        run.manager.wait()
        print("in a step", flush=True)
        while not select.select([0], [], [], 0.01)[0]:
            pass
    run.halves += 1
"""


@pytest.mark.parametrize("times", [1, 2])
def test_ctrl_c_finishes_the_step_and_a_second_one_stops_at_once(tmp_path, times):
    options = {"stderr": subprocess.PIPE, "process_group": 0, "preload": TORCH}
    with processes.start_python(SLOW_STEP, cwd=tmp_path, **options) as job:
        assert job.stdout.readline() == "in a step\n"
        os.killpg(job.pid, signal.SIGINT)
        assert "Ctrl-C again" in job.stderr.readline()
        if times == 2:
            os.killpg(job.pid, signal.SIGINT)
            job.wait(60)
        assert "KeyboardInterrupt" in job.communicate("\n", 60)[1]
    assert keepstep.load(tmp_path / "runs/a")["halves"] == (8 if times == 1 else 2)


def test_steps_that_a_break_leaves_unsaved_are_reported_at_exit(tmp_path):
    script = """
import keepstep
run = keepstep.Run("runs/a")
for epoch in run.epochs(2):
    kept = enumerate(run.batches("abcdefgh"))
    for index, _ in kept:
        stops = index == 5
        if stops:
            break
        print(index)
    break
"""
    [line] = run_script(tmp_path, script, preload=()).stderr.splitlines()
    assert "call run.save()" in line
    assert not run_script(tmp_path, script + "run.save()", preload=()).stderr


def test_saved_values_without_an_object_warn_only_in_training(tmp_path):
    run_script(tmp_path, README)
    without_optimizer = README.replace(", optimizer=optimizer", "")
    assert not run_script(tmp_path, without_optimizer).stderr
    (tmp_path / "train.py").write_text(without_optimizer.replace("epochs(10)", "epochs(11)"))
    assert "[unclaimed-values]" in processes.run("train.py", cwd=tmp_path, preload=TORCH).stderr


def test_keepstep_check_finds_a_resumed_run_that_goes_on_for_too_long(tmp_path):
    (tmp_path / "train.py").write_text(
        "import keepstep, numpy as np\n"
        "run, left = keepstep.Run('a', weights=np.ones(2)), 6\n"
        "for step in run.steps(99):\n"
        "    run.weights, left = run.weights / 2, left - 1\n"
        "    if not left: break\n"
    )
    found = keepstep_command("check", "--", sys.executable, "train.py", cwd=tmp_path, status=1)
    assert "went on" in found.output
    assert "left" in found.output


def test_a_save_that_fails_at_a_break_fails_the_process(tmp_path):
    script = """
        import keepstep
        run = keepstep.Run("a")
        for epoch in run.epochs(9):
            list(run.batches("ab"))
            run.thing = object()
            break
    """
    assert "thing" in processes.run_python(script, cwd=tmp_path, status=1).stderr


@pytest.mark.parametrize("loop", ["epochs", "steps"])
def test_a_sigterm_just_before_a_break_ends_the_process(tmp_path, loop):
    script = f"""
        import os, keepstep
        run = keepstep.Run("a")
        for number in run.{loop}(9):
            list(run.batches("ab"))
            os.kill(os.getpid(), 15)
            break
        print("still running")
    """
    assert not processes.run_python(script, cwd=tmp_path, status=-signal.SIGTERM).stdout
    # Python has no source for this script, so the step may be half finished.
    assert len(keepstep.list_checkpoints(tmp_path / "a")) == (2 if loop == "epochs" else 0)


ON_RANKS = """
import os, signal, sys, torch, keepstep
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
rank, (at, number) = dist.get_rank(), map(int, sys.argv[1:])
torch.manual_seed(0)
data = torch.randn(56, 3)
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(data, 4, sampler=DistributedSampler(data))
torch.manual_seed(rank)

keep = {"keep": keepstep.policies.Best("score")}
run = keepstep.Run("runs/a", checkpointing=keep, model=model, optimizer=optimizer)
for epoch in run.epochs(4):
    optimizer.param_groups[0]["lr"] *= 0.5
    noise = torch.randn(3)
    for index, batch in enumerate(run.batches(loader)):
        if index % 3 == 0:
            model(batch + noise).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        else:
            with model.no_sync():
                model(batch + noise).sum().backward()
        if run.step == at and rank == 1:
            run.manager.wait()
            os.kill(os.getpid(), number)
    if rank == 0:
        run.log(score=abs(epoch - 2))
dist.destroy_process_group()
"""


def test_under_torchrun_the_ranks_stop_and_resume_together(tmp_path):
    def torchrun(folder, ranks=2, at=-1, number=0, status=0):
        folder.mkdir(exist_ok=True)
        (folder / "train.py").write_text(ON_RANKS)
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--no-python"]
        meeting = [
            "--master-addr=127.0.0.1",
            "--local-addr=127.0.0.1",
            f"--master-port={free_port()}",
        ]
        script = [*processes.python_command(TORCH), "train.py", at, int(number)]
        done = processes.run(*launcher, *meeting, *script, cwd=folder, status=status, preload=TORCH)
        assert "KeepstepWarning" not in done.stderr
        return int(keepstep.latest_checkpoint(folder / "runs/a").rpartition("-")[2])

    assert torchrun(tmp_path / "unbroken") == 28
    assert torchrun(tmp_path / "killed", at=8, number=signal.SIGTERM, status=1) in range(9, 14)
    assert torchrun(tmp_path / "killed", at=18, number=signal.SIGKILL, status=1) == 14
    assert torchrun(tmp_path / "killed") == 28
    assert saved_bits(tmp_path / "killed") == saved_bits(tmp_path / "unbroken")
    with keepstep.load_checkpoint(tmp_path / "killed/runs/a/ckpt-21") as best:
        assert best.metrics == {"score": 0}
    assert torchrun(tmp_path / "resized", at=14, number=signal.SIGKILL, status=1) == 14
    assert torchrun(tmp_path / "resized", ranks=1) == 14 + 2 * 14
