"""How a process ends: with an honest status, and after a signal to its whole group."""

import multiprocessing
import os
import signal
import subprocess

import pytest
import torch

import keepstep
from tests.support import codes, processes
from tests.support.processes import ROOT, TORCH, run_python
from tests.support.ranks import free_port
from tests.support.runs import until

QUOTA = """
    import atexit, multiprocessing, resource, signal, sys, numpy as np, keepstep
    ckpt, run = keepstep.Checkpoint(w=np.zeros(100_000)), sys.argv[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
"""


@pytest.mark.parametrize("blocking", [True, False])
def test_a_failed_preemption_save_prints_its_traceback_and_exits_with_1(run, blocking):
    script = f"""
    with keepstep.CheckpointManager(ckpt, run, signals=signal.SIGTERM, blocking={blocking}) as m:
        signal.raise_signal(signal.SIGTERM)
        try:
            m.save(1)
        except Exception:
            print("A loop that shrugs errors off must not go on.")
    """
    done = run_python(QUOTA + script, run, status=1)
    assert (done.stdout, done.stderr.count("Traceback"), "too large" in done.stderr) == (
        "",
        1,
        True,
    )


ENDINGS = {
    "plain": "save()",
    "exit-0": "save(); sys.exit(0)",
    "exit-handler": "atexit.register(save)",
    "fork": "p = multiprocessing.get_context('fork').Process(target=save); p.start(); p.join(); "
    "sys.exit(p.exitcode)",
}


@pytest.mark.parametrize("fails", [True, False])
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_status_tells_whether_the_last_background_save_failed(path, ending, fails):
    script = f"""
    ckpt.w = ckpt.w[: None if {fails} else 9]
    save = lambda: ckpt.write(run, blocking=False)
    {ENDINGS[ending]}
    """
    first = "\n    import atexit; atexit.register(print, 'Other exit handlers still run.')"
    done = run_python(first + QUOTA + script, path, status=int(fails))
    assert (done.stdout, "too large" in done.stderr) == ("Other exit handlers still run.\n", fails)


def test_a_failure_that_the_program_has_handled_leaves_the_status_alone(path):
    script = """
    ckpt.write(run, blocking=False)
    try:
        ckpt.wait()
    except OSError:
        pass
    """
    assert run_python(QUOTA + script, path).stderr == ""


@pytest.mark.parametrize(
    ("body", "told"), [("1 / 0", "ZeroDivisionError"), ("pass", "too large")], ids=["own", "save"]
)
def test_a_pending_signal_hides_no_exception(run, body, told):
    script = f"""
    with keepstep.CheckpointManager(ckpt, run, signals=signal.SIGTERM, blocking=False) as manager:
        if "{body}" == "pass":
            manager.save(1)
        signal.raise_signal(signal.SIGTERM)
        {body}
    """
    assert told in run_python(QUOTA + script, run, status=1).stderr


WORKERS = """
import os, signal, sys, time, torch, keepstep
from torch.utils.data import DataLoader, IterableDataset

class Pids:
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(600 if index > 1 and sys.argv[3] == "stuck" else 0)
        return os.getpid()

class Stream(IterableDataset):
    def __iter__(self):
        return iter(os.getpid, 0)

class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader

if __name__ == "__main__":
    run, kind = sys.argv[1:3]
    if kind == "stateful":
        from torchdata.stateful_dataloader import StatefulDataLoader as DataLoader
    context = "spawn" if "spawn" in kind else "fork"
    dataset = Stream() if kind == "iterable" else Pids()
    loader = DataLoader(
        dataset, num_workers=1, multiprocessing_context=context, persistent_workers=True
    )
    loader = Wrapper(loader) if "wrapped" in kind else loader
    ckpt = keepstep.Checkpoint(data=keepstep.ResumableLoader(loader), step=0)
    worker = int(next(iter(ckpt.data)))  # Before there is a manager.
    when = keepstep.policies.EveryMinutes(30)
    signals = [signal.SIGTERM, signal.SIGUSR1]
    with keepstep.CheckpointManager(ckpt, run, when=when, signals=signals) as manager:
        print(worker, flush=True)
        input()
        time.sleep(0.3)
        if sys.argv[3] != "stuck":
            ckpt.step = len([batch for batch, _ in zip(ckpt.data, range(9))])
        manager.save(ckpt.step)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "number", "state"),
    [
        ("map", signal.SIGTERM, "busy"),
        ("map", signal.SIGTERM, "stuck"),
        ("iterable", signal.SIGUSR1, "busy"),
        ("stateful", signal.SIGTERM, "busy"),
        ("spawn", signal.SIGTERM, "busy"),
        ("wrapped spawn", signal.SIGTERM, "busy"),
        ("map", signal.SIGKILL, "stuck"),
    ],
)
def test_workers_outlast_a_signal_to_the_group_and_not_the_job(tmp_path, run, kind, number, state):
    (tmp_path / "train.py").write_text(WORKERS)
    command = tmp_path / "train.py", run, kind, state
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with processes.start(*command, **pipes, process_group=0, preload=TORCH) as job:
        worker = int(job.stdout.readline())
        if number == signal.SIGKILL:
            job.kill()
        else:
            os.killpg(job.pid, number)
            job.communicate("\n", timeout=60)
            assert job.returncode == 128 + number
            assert keepstep.load(run, select="step") == (9 if state == "busy" else 0)
    until(lambda: processes.has_ended(worker))


@pytest.mark.slow
@pytest.mark.parametrize("catches", [True, False])
def test_workers_that_cannot_be_shielded_are_told_of_if_it_matters(run, catches, recwarn):
    loader = torch.utils.data.DataLoader(
        range(2), num_workers=1, multiprocessing_context="forkserver"
    )
    with keepstep.CheckpointManager(keepstep.Checkpoint(), run, signals=[signal.SIGTERM][:catches]):
        assert len(list(keepstep.ResumableLoader(loader))) == 2
    assert [w.code for w in codes.ours(recwarn)].count("workers-exposed") == catches


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_that_an_iterable_starts_by_itself_are_shielded_or_told_of(run, method, recwarn):
    class Pooled:
        def __iter__(self):
            yield 0
            with multiprocessing.get_context(method).Pool(1) as pool:
                yield from pool.imap(abs, [-1, -2])

    with keepstep.CheckpointManager(keepstep.Checkpoint(), run, signals=signal.SIGTERM):
        assert list(keepstep.ResumableLoader(Pooled())) == [0, 1, 2]
    assert [w.code for w in codes.ours(recwarn)].count("workers-exposed") == (method == "spawn")


@pytest.mark.slow
def test_the_torchrun_recipe_saves_on_sigterm_and_resumes(run):
    command = [
        *("-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", "--local-addr=127.0.0.1", "--shutdown-timeout=120"),
    ]
    script = [ROOT / "examples/preempt_torchrun.py", run]
    first = [*command, f"--master-port={free_port()}", *script, "--steps=100000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with processes.start(*first, **pipes, preload=TORCH) as job:
        assert [job.stdout.readline() for _ in range(2)] == ["Starting at step 0\n", "Step 20\n"]
        job.terminate()
        job.communicate(timeout=120)
    step = keepstep.load(run, select="step")
    assert step >= 20
    again = [*command, f"--master-port={free_port()}", *script, f"--steps={step + 1}"]
    done = processes.run(*again, preload=TORCH)
    assert done.stdout.startswith(f"Starting at step {step}\n")
