"""Starting the user's command for `keepstep check`, following its steps, and killing it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from keepstep.cli import terminal
from keepstep.proof import trial
from keepstep.proof.judging import Trace
from keepstep.proof.trial import Event, Plan
from keepstep.storage import redirect

_POLL_SECONDS = 0.01
_GRACE_SECONDS = 5.0
_QUIET_SECONDS = 30.0
_OUTPUT_LINES, _OUTPUT_BYTES = 25, 1 << 16
# A few steps of a test must not show up among the user's real experiments.
_ENVIRONMENT = {"WANDB_MODE": "disabled", "PYTHONUNBUFFERED": "1"}
_NEVER_SAVES = (
    "It must call save on a CheckpointManager at each step, or use a trainer's integration, and "
    f"it must run on this machine, with {redirect.VARIABLE} left in its environment."
)


class CannotCheckError(Exception):
    """The command has not run far enough to be checked. The message says why."""


@dataclass
class Start:
    """What the ranks have reported in one start of the command.

    Attributes:
        has_looked: Whether the script looked for a checkpoint to resume from.
        change: What its restore changed on purpose, if anything.
    """

    traces: dict[int, Trace] = field(default_factory=dict)
    has_looked: bool = False
    change: str = ""
    ranks: int = 1
    done: set[int] = field(default_factory=set)

    @property
    def steps(self) -> int:
        """How many steps every rank has finished."""
        return min((len(trace.probes) for trace in self.traces.values()), default=0)

    def add(self, rank: int, event: Event) -> None:
        """Take in one event."""
        trace = self.traces.setdefault(rank, Trace())
        trace.probes += [event.probe] if event.probe else []
        trace.baseline = event.baseline or trace.baseline
        trace.restored = event.restored or trace.restored
        self.ranks, self.has_looked = (
            max(self.ranks, event.ranks),
            self.has_looked or event.has_looked,
        )
        self.change = event.change or self.change
        self.done.update([rank] if event.is_done else [])


class Launcher:
    """Runs one command several times in a scratch folder, until a `time.monotonic` deadline."""

    def __init__(self, command: Sequence[str], scratch: Path, deadline: float) -> None:
        self._command, self._scratch, self._deadline = list(command), scratch, deadline
        self._output = scratch / "output.txt"

    def start(self, title: str, plan: Plan) -> Start:
        """Run the command until all ranks have done what `plan` says, and then kill it.

        Raises:
            CannotCheckError: The command cannot start, crashes, never saves or runs out of time.
        """
        self._prepare(plan)
        start, offsets, progress = Start(), dict[Path, int](), _Progress(title)
        process = self._launch()
        try:
            while True:
                status = process.poll()
                self._read_events(start, offsets)
                progress.show(start.steps)
                if len(start.done) >= start.ranks or status is not None:
                    break
                if time.monotonic() > self._deadline:
                    raise self._out_of_time(start)
                time.sleep(_POLL_SECONDS)
        finally:
            self._kill(process, is_waiting=len(start.done) >= start.ranks)
            progress.end(start.steps)
        if status and len(start.done) < start.ranks:
            raise self._crash(start, plan, status)
        if not start.steps and not plan.resumes:
            raise CannotCheckError(f"The command ended without ever saving. {_NEVER_SAVES}")
        return start

    def _prepare(self, plan: Plan) -> None:
        scratch = self._scratch
        for name in (redirect.RUNS, trial.EVENTS):
            shutil.rmtree(scratch / name, ignore_errors=True)
        (scratch / trial.EVENTS).mkdir()
        (scratch / trial.STOP).unlink(missing_ok=True)
        (scratch / trial.PLAN).write_bytes(msgspec.json.encode(plan))
        if plan.resumes and (scratch / trial.KEPT).exists():
            trial.link_tree(scratch / trial.KEPT, scratch / redirect.RUNS)

    def _launch(self) -> "subprocess.Popen[bytes]":
        environment = os.environ | _ENVIRONMENT | {redirect.VARIABLE: str(self._scratch)}
        try:
            with self._output.open("wb") as output:
                return subprocess.Popen(
                    self._command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=environment,
                    start_new_session=True,
                )
        except OSError as error:
            raise CannotCheckError(
                f"Cannot run {self._command[0]}: {error.strerror}. Give the whole command, as in "
                "`keepstep check -- python train.py`."
            ) from None

    def _read_events(self, start: Start, offsets: dict[Path, int]) -> None:
        for path in (self._scratch / trial.EVENTS).iterdir():
            with path.open("rb") as file:
                file.seek(offsets.get(path, 0))
                *lines, unfinished = file.read().split(b"\n")
                offsets[path] = file.tell() - len(unfinished)
            for line in lines:
                start.add(int(path.stem), msgspec.json.decode(line, type=Event))

    def _kill(self, process: "subprocess.Popen[bytes]", *, is_waiting: bool) -> None:
        """Kill the command. A rank in a session of its own sees the stop file, and kills itself."""
        if not is_waiting and process.poll() is None:
            _signal_group(process, signal.SIGTERM)  # A launcher passes this on to its ranks.
            (self._scratch / trial.STOP).touch()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
        _signal_group(process, getattr(signal, "SIGKILL", signal.SIGTERM))
        (self._scratch / trial.STOP).touch()
        process.wait()
        time.sleep(5 * _POLL_SECONDS)

    def _out_of_time(self, start: Start) -> CannotCheckError:
        steps = f"after {terminal.counted(start.steps, 'step')}."
        why = steps if start.steps else f"before the command had saved. {_NEVER_SAVES}"
        return CannotCheckError(
            f"The time ran out {why} To allow more, pass --timeout.{self._last_output()}"
        )

    def _crash(self, start: Start, plan: Plan, status: int) -> CannotCheckError:
        how = f"was killed by signal {-status}" if status < 0 else f"failed with status {status}"
        when = f"after {terminal.counted(start.steps, 'step')}"
        if plan.resumes:
            when = f"{when} of its resume" if start.steps else "when it was restarted to resume"
        return CannotCheckError(f"The command {how} {when}.{self._last_output()}")

    def _last_output(self) -> str:
        with self._output.open("rb") as file:
            file.seek(max(self._output.stat().st_size - _OUTPUT_BYTES, 0))
            lines = file.read().decode(errors="replace").splitlines()
        # A launcher prints a long summary after the traceback that matters.
        begins = (i for i, line in enumerate(lines) if "Traceback (most recent" in line)
        first = next(begins, len(lines))
        ends = (i for i in range(first + 1, len(lines)) if _ends_traceback(lines[i]))
        lines = lines[: next(ends, len(lines)) + 1][-_OUTPUT_LINES:]
        return (
            "".join([" Its output ends with:", *(f"\n  {line}" for line in lines)]) if lines else ""
        )


def _ends_traceback(line: str) -> bool:
    return line.startswith("[rank") and not line.partition("]: ")[2].startswith((" ", "Traceback"))


def _signal_group(process: "subprocess.Popen[bytes]", number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, number)


class _Progress:
    """Shows on standard error which run is going on, and how far it is."""

    def __init__(self, title: str) -> None:
        self._title, self._began, self._is_terminal = title, time.monotonic(), sys.stderr.isatty()
        self._shown_at = self._began
        print(f"{title} ...", end="" if self._is_terminal else "\n", file=sys.stderr, flush=True)

    def show(self, steps: int) -> None:
        """Update the line on a terminal. Elsewhere, add a line now and then."""
        if time.monotonic() - self._shown_at > (0.2 if self._is_terminal else _QUIET_SECONDS):
            self._shown_at = time.monotonic()
            self._print(steps, "" if self._is_terminal else "\n")

    def end(self, steps: int) -> None:
        """Finish the line."""
        if self._is_terminal:
            self._print(steps, "\n")

    def _print(self, steps: int, end: str) -> None:
        seconds, start = time.monotonic() - self._began, "\r" if self._is_terminal else ""
        line = f"{start}{self._title} ... {terminal.counted(steps, 'step')}, {seconds:.0f} s"
        print(line, end=end, file=sys.stderr, flush=True)
