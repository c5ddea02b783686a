"""A training process under `keepstep check`: it reports each step in full, and is then killed.

The command writes a `Plan` into its scratch folder before each start of the script. Each rank
appends `Event`s to a file of its own there.
"""

import contextlib
import math
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import msgspec

from keepstep import job
from keepstep.manifest.schema import Head, Lineage
from keepstep.proof.files import HistoryFolder
from keepstep.proof.monitor import ResumeMonitor
from keepstep.proof.observer import Observer
from keepstep.proof.records import AfterRestore, Baseline, Probe
from keepstep.runtime import background
from keepstep.storage import redirect

PLAN, EVENTS, STOP, KEPT = "plan.json", "events", "stop", "kept"

_EARLIEST_SAVE, _LONGEST_STRIDE = 3, 16
# How long a rank that has finished waits for the others, in case the command has died.
_WAIT_SECONDS = 120


class Plan(msgspec.Struct):
    """What one start of the script is to do.

    Attributes:
        at: After how many steps to save, or `None` to choose an early step that could really save.
        steps: How many steps to run after the save, or after the restore.
        resumes: Whether this start is to resume from that save.
        keeps: Whether to keep a copy of the run folders as they are just after the save.
    """

    at: int | None
    steps: int
    resumes: bool = False
    keeps: bool = False


class Event(msgspec.Struct, omit_defaults=True):
    """One line of a rank's report.

    Attributes:
        probe: The state after a step. Its position counts from the start of the process.
        baseline: The state at the planned save. Its probe has the position of that step.
    """

    ranks: int = 1
    probe: Probe | None = None
    baseline: Baseline | None = None
    restored: AfterRestore | None = None
    change: str = ""
    has_looked: bool = False
    is_done: bool = False


def plan() -> Plan | None:
    """Return what this process is to do, or `None` if it is not under `keepstep check`."""
    if (scratch := redirect.scratch_folder()) is None:
        return None
    return msgspec.json.decode(Path(scratch, PLAN).read_bytes(), type=Plan)


def new_monitor(observer: Observer, folders: Sequence[HistoryFolder]) -> ResumeMonitor:
    """Return the monitor for a run, which under `keepstep check` is a `Trial`."""
    wanted = plan()
    return ResumeMonitor(observer, folders) if wanted is None else Trial(observer, wanted)


class Trial(ResumeMonitor):
    """Takes the place of the monitor. If a script has several managers, only one reports."""

    _leader: "Trial | None" = None

    def __init__(self, observer: Observer, wanted: Plan) -> None:
        super().__init__(observer, ())
        self._plan, self._scratch = wanted, Path(redirect.scratch_folder() or "")
        self._saved_at: int | None = 0 if wanted.resumes else None
        self._baseline: Baseline | None = None
        self._probe: Probe | None = None
        self._is_saving = False

    def wants_save(self, step: int | None) -> bool:
        if self._saved_at is not None or not self._leads():
            return self._is_saving and step == self._step
        position = self.steps + (step is None or step != self._step)
        if self._plan.at is not None:
            return position == self._plan.at
        # A script that saves every 100 steps may be correct only at such steps, as it is if it
        # accumulates gradients over 4 of them.
        interval = self.save_interval
        stride = max(n for n in range(1, _LONGEST_STRIDE + 1) if interval % n == 0)
        number = position if step is None else step
        is_late = position >= _EARLIEST_SAVE + _LONGEST_STRIDE
        return position >= _EARLIEST_SAVE and (is_late or math.gcd(number, stride) == stride)

    def record_start(self) -> None:
        if self._leads():
            self._report(Event(has_looked=True))

    def record_restore(self, head: Head, own: Lineage, step: int | None, change: str) -> None:
        if self._leads() and not self.steps:
            self._step = step
            self._report(Event(restored=self.observer.after_restore(), change=change))

    def step(self, step: int | None, *, saves: bool) -> None:
        if not self._leads() or (step is not None and step == self._step):
            return
        if (self._scratch / STOP).exists():
            _die()
        is_planned = self.wants_save(step)
        self._finish_save()
        self._step, self.steps = step, self.steps + 1
        if self.steps <= 2:
            self.observer.variables.observe(is_second_step=self.steps == 2)
        probe = self._probe = self.observer.complete_probe(step, saves=saves or is_planned)
        probe.position = self.steps
        self._report(Event(probe=probe))
        if is_planned:
            self._saved_at, self._is_saving = self.steps, True
        elif self._saved_at is not None and self.steps >= self._saved_at + self._plan.steps:
            self._wait_for_kill()

    def begin_save(self, step: int | None) -> None:
        """Do nothing, since `step` has taken the probe."""

    def end_save(self, *, is_durable: bool = False) -> None:
        if self._is_saving and self._probe is not None:
            self._baseline = Baseline(self._probe, self.observer.unsaved())

    def on_durable(self) -> Callable[[Head, bool], None]:
        return lambda head, is_mirrored: None

    def _leads(self) -> bool:
        Trial._leader = Trial._leader or self
        return Trial._leader is self

    def _finish_save(self) -> None:
        """At the step after the planned save, keep the run folders as a kill would leave them."""
        if not self._is_saving:
            return
        self._is_saving = False
        background.wait_for_all()
        if self._plan.keeps and job.all_ranks(None).rank == 0:
            # A mirror's thread may delete a file meanwhile.
            with contextlib.suppress(shutil.Error, FileNotFoundError):
                link_tree(self._scratch / redirect.RUNS, self._scratch / KEPT)
        if self._baseline is not None:
            self._report(Event(baseline=self._baseline))

    def _report(self, event: Event) -> None:
        world = job.world_of(self.observer.options)
        event.ranks = job.all_ranks(None).size if world.size > 1 else 1
        with (self._scratch / EVENTS / f"{job.all_ranks(None).rank}.jsonl").open("ab") as file:
            file.write(msgspec.json.encode(event) + b"\n")

    def _wait_for_kill(self) -> NoReturn:
        """Stand still until all ranks have got this far, since a launcher stops all with one."""
        background.wait_for_all()
        sys.stdout.flush()
        self._report(Event(is_done=True))
        deadline = time.monotonic() + _WAIT_SECONDS
        while not (self._scratch / STOP).exists() and self._scratch.exists():
            if time.monotonic() > deadline:
                break
            time.sleep(0.005)
        _die()


def link_tree(source: Path, target: Path) -> None:
    """Copy run folders. Their large files never change, so those are hard links."""

    def link(file: str, new: str) -> None:
        (os.link if file.endswith(".safetensors") else shutil.copy2)(file, new)

    shutil.copytree(source, target, symlinks=True, copy_function=link)


def _die() -> NoReturn:
    """Kill this process, and its loader's workers too if it leads their process group."""
    if sys.platform != "win32":
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(1)
