"""Faults around a run, at random moments: in its folder, its limits, its signals and its values.

Each trial starts a job on a folder that holds an earlier run. Two things must hold after it: the
newest finite state that was acknowledged can be restored, and no failure was silent.
"""

import multiprocessing
import os
import resource
import shutil
import signal
import sys
import time
import warnings
from collections import Counter

import numpy as np

import keepstep
from tests.support import files

SIZE = 140_000  # Enough for direct I/O, and for a file that an incremental save links.
EARLIER = 1000
FORK = multiprocessing.get_context("fork")
FAULTS = (
    "none",
    "late mount",
    "no restore",
    "second writer",
    "quota",
    "quota at a signal",
    "group signal",
    "Ctrl-C",
    "damaged link",
    "dangling link",
    "NaN",
)


def new_state():
    return keepstep.Checkpoint(step=0, w=np.zeros(1000), frozen=np.arange(SIZE, dtype=float))


def set_step(ckpt, step):
    ckpt.step, ckpt.w[:] = step, step


def step_of(state):
    """Which step a state is from. It must be wholly from one."""
    assert (state["w"] == state["step"]).all()
    assert (state["frozen"] == np.arange(SIZE)).all()
    return state["step"]


def _serve(pipe):
    while True:
        pipe.send(pipe.recv())


def batches():
    """An endless loader with a worker process, which is asked for each batch."""
    ours, theirs = FORK.Pipe()
    (worker := FORK.Process(target=_serve, args=(theirs,), daemon=True)).start()
    theirs.close()
    while True:
        ours.send(worker.pid)
        yield ours.recv()


class Job:
    """A training process in a group of its own. It tells of its saves through a file."""

    def __init__(self, folder, name, rng, fault, first=None):
        self.run, self.fault, self.first = folder / "runs/a", fault, first
        self.blocking, self.keep = rng.random() < 0.5, rng.randint(1, 3)
        self.incremental = fault == "damaged link" or rng.random() < 0.3
        self.at = rng.randint(4 if fault == "damaged link" else 2, 6)
        self.steps = self.at + rng.randint(1, 4)
        self._acks, self._errors = folder / f"{name}.acks", folder / f"{name}.errors"
        self._acks.touch()
        self.looked, self.go = FORK.Event(), FORK.Event()
        self.process = FORK.Process(target=self._main)
        self.process.start()

    def _main(self):
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
        sys.stderr = open(self._errors, "w", buffering=1)  # noqa: SIM115
        warnings.simplefilter("always")
        self._told = open(self._acks, "a", buffering=1)  # noqa: SIM115
        ckpt, loader = new_state(), iter(keepstep.ResumableLoader(batches()))
        manager = keepstep.CheckpointManager(
            ckpt,
            self.run,
            self.keep,
            blocking=self.blocking,
            incremental=self.incremental,
            signals=signal.SIGTERM,
            on_save=lambda report: print("saved", report.step, report.finite, file=self._told),
        )
        if self.fault != "no restore":
            manager.restore_or_initialize()
        print("worker", next(loader), None, file=self._told)
        self.looked.set()
        self.go.wait()
        first = self.first or ckpt.step
        endless = self.fault in ("group signal", "Ctrl-C")
        for count in range(1, 1_000_000 if endless else self.steps + 1):
            next(loader)
            set_step(ckpt, first + count)
            self._spoil(manager, count)
            print("trying", ckpt.step, None, file=self._told)
            manager.save(ckpt.step)
        # It ends without waiting, as scripts do.

    def _spoil(self, manager, count):
        if self.fault == "NaN" and count >= self.at:
            manager.checkpoint.w[count] = np.nan
        if count == self.at and self.fault.startswith("quota"):
            manager.checkpoint.more = np.ones(SIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            if self.fault == "quota at a signal":
                signal.raise_signal(signal.SIGTERM)
        if count == self.at and self.fault == "damaged link":
            manager.wait()
            linked = max(files.data_files(manager.latest_checkpoint), key=os.path.getsize)
            if self.steps % 2:
                os.truncate(linked, 50_000)
            else:
                files.flip(linked, 50_000)
                time.time = lambda real=time.time: real() + 3601  # When its bytes are checked.

    def finish(self):
        self.go.set()
        self.process.join(60)
        assert self.process.exitcode is not None, "the job hangs"
        self.status, self.errors = self.process.exitcode, self._errors.read_text()
        lines = [line.split() for line in self._acks.read_text().splitlines()]
        self.finite = [int(n) for word, n, finite in lines if word == "saved" and finite == "True"]
        self.tried = [int(n) for word, n, _ in lines if word == "trying"]
        for worker in (n for word, n, _ in lines if word == "worker"):
            assert not os.path.exists(f"/proc/{worker}"), "a worker has outlived the job"

    def expect(self, status, text=""):
        """Check the status, and that it said this, or else nothing at all."""
        assert self.status == status, (self.fault, self.status, self.errors)
        assert text in self.errors if text else self.errors == "", (self.fault, self.errors)


def _disturb(job, folder, rng):
    """Bring about the faults that come from outside. Returns the jobs that have run."""
    if job.fault == "dangling link":
        return [job]
    assert job.looked.wait(60)
    if job.fault == "late mount":
        (folder / "runs").symlink_to(folder / "volume")
    if job.fault == "second writer":
        other = Job(folder, "other", rng, "second writer", first=2 * EARLIER)
        assert other.looked.wait(60)
        job.go.set()
        time.sleep(rng.uniform(0, 0.02))
        other.go.set()
        return [job, other]
    job.go.set()
    if job.fault in ("group signal", "Ctrl-C"):
        time.sleep(rng.uniform(0.005, 0.08))
        if job.fault == "group signal":
            os.killpg(job.process.pid, signal.SIGTERM)
        else:
            # Python drops one that comes within a finalizer, so a user presses it again.
            for _ in range(3):
                if job.process.exitcode is None:
                    os.kill(job.process.pid, signal.SIGINT)
                    job.process.join(10)
    return [job]


def _check_told(jobs):
    job = jobs[0]
    if job.fault == "second writer":
        for one, other in (jobs, jobs[::-1]):
            assert one.status == 0, one.errors
            assert f"ckpt-{other.finite[-1]}" in os.listdir(job.run)
        assert any("[another-writer]" in one.errors for one in jobs)
        return
    status, text = {
        "none": (0, ""),
        "late mount": (0, "[another-writer]"),
        "no restore": (0, "[not-resumed]"),
        "quota": (1, "too large"),
        "quota at a signal": (1, "too large"),
        "group signal": (143, ""),
        "Ctrl-C": (1, "KeyboardInterrupt"),
        "damaged link": (0, "[damaged-shared-file]"),
        "dangling link": (1, "dangling symlink"),
        "NaN": (0, "[not-finite]"),
    }[job.fault]
    job.expect(status, text)
    if status in (0, 143) and job.fault != "NaN":
        assert job.finite == job.tried, "it ended well, and its last step is not saved"


def _check_restorable(jobs, folder):
    job, ckpt = jobs[0], new_state()
    if job.fault in ("late mount", "no restore", "dangling link"):
        assert step_of(keepstep.load(folder / f"volume/a/ckpt-{EARLIER}")) == EARLIER
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        manager = keepstep.CheckpointManager(ckpt, folder / "volume/a")
        if job.fault in ("late mount", "no restore"):  # The job has begun a second run.
            ckpt.restore(keepstep.list_checkpoints(manager.directory)[-1])
        manager.rollback()
    # One that was not acknowledged may have been committed all the same.
    allowed = set()
    for one in jobs:
        newest = one.finite[-1] if one.finite else EARLIER
        allowed |= {newest, *(step for step in one.tried if step > newest)}
    assert step_of(vars(ckpt)) in allowed, (job.fault, ckpt.step, allowed)


def _trial(folder, rng, fault):
    earlier = keepstep.CheckpointManager(new_state(), folder / "volume/a")
    set_step(earlier.checkpoint, EARLIER)
    earlier.save(EARLIER)
    if fault != "late mount":
        (folder / "runs").symlink_to(folder / ("away" if fault == "dangling link" else "volume"))
    jobs = _disturb(Job(folder, "job", rng, fault), folder, rng)
    for job in jobs:
        job.finish()
    _check_told(jobs)
    _check_restorable(jobs, folder)
    return sum(len(job.finite) for job in jobs)


def run(folder, count, rng):
    met, acknowledged = Counter(), 0
    for number in range(count):
        fault = FAULTS[number % len(FAULTS)]
        acknowledged += _trial(folder / "trial", rng, fault)
        met[fault] += 1
        shutil.rmtree(folder / "trial")
    return (
        f"{count:,} jobs, at least {min(met.values())} with each of {len(met) - 1} faults; "
        f"{acknowledged:,} finite saves acknowledged, the newest always restored, no failure silent"
    )
