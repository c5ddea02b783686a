"""`ResumeMonitor`: recording probes after each checkpoint, and checking a resume against them."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import ParamSpec

import msgspec
from msgspec import structs

from keepstep import job
from keepstep.catalog import history
from keepstep.manifest.patterns import generalised
from keepstep.manifest.schema import Head, Lineage
from keepstep.proof import causes, comparison
from keepstep.proof.causes import Losses
from keepstep.proof.files import HistoryFolder
from keepstep.proof.observer import Observer
from keepstep.proof.records import AfterRestore, Baseline, Probe, ResumeCheck
from keepstep.runtime import log
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import KeepstepWarning

Arguments = ParamSpec("Arguments")

_NOT_RESUMED = "The run has not been resumed."
_NO_PROBES = (
    "The history has no step after the checkpoint to compare with. That is normal if the earlier "
    "job stopped right after its save."
)
_NOT_YET = "The run has not yet repeated a step of the interrupted run."
_OTHER_STEPS = "This job calls save at other steps than the interrupted one did."
_NO_TRAINING = "No tracked weight changed in the steps that were compared."
_MOST_PATHS = 5


def _never_fails(method: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Make a method log its errors, since no failure of the check may stop training."""

    @functools.wraps(method)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        try:
            method(*args, **kwargs)
        except KeepstepWarning:  # A filter has made it an error.
            raise
        except Exception as error:
            log.info(f"The resume check has skipped a step: {error!r}")

    return guarded


class Recording:
    """The probes that follow one checkpoint. They are written once that checkpoint is durable."""

    def __init__(self, probe: Probe, ranks: int) -> None:
        self.baseline, self.position, self.process = Baseline(probe), 0, os.getpid()
        self._ranks, self._is_next_save = ranks, False
        self._lines: list[bytes] = []
        self._files: list[tuple[HistoryFolder, history.Name]] = []

    def add(self, probe: Probe) -> None:
        """Append a probe."""
        self._is_next_save = probe.saves and not self._lines
        first = [] if self._lines else [msgspec.json.encode(self.baseline)]
        self._lines = [*self._lines, *first, msgspec.json.encode(probe)]
        self._write()

    def store_in(self, folders: Sequence[HistoryFolder], name: history.Name) -> None:
        """Write the probes to some tiers, now and whenever there are more."""
        self._files = [*self._files, *((folder, name) for folder in folders)]
        self._write()

    def _write(self) -> None:
        for folder, name in self._files if self._lines else ():
            # If every step saves, a probe is of use only if its save is lost. That is not worth
            # two more requests to a bucket for each save.
            if folder.is_local or not self._is_next_save:
                folder.write(name, lambda: b"\n".join([*self._lines, b""]), self._ranks)


@dataclasses.dataclass
class _Resume:
    """A resume that is being checked.

    Attributes:
        step: The step of the restored checkpoint, if that counts steps.
        probes: The interrupted run's probes that are still to be compared, by position.
        rounding_from: The position at which any bit first differed, and `first_step` its step.
    """

    head: Head
    own: Lineage
    step: int | None
    baseline: Baseline | None = None
    probes: dict[int, Probe] = dataclasses.field(default_factory=dict)
    restored: AfterRestore | None = None
    losses: Losses | None = None
    position: int = 0
    rounding_from: int = 0
    first_step: int | None = None
    has_saved: bool = False
    is_recorded: bool = False


class ResumeMonitor:
    """Follows one run's steps, saves and restores. Each rank checks its own state by itself.

    Args:
        folders: The history of each tier, the local one first.

    Attributes:
        result: The verdict so far.
        steps: How many steps it has seen since the start or the last restore.
        save_interval: A number that divides each step at which the run can save.
        counts_calls: Whether the calls to a manager count the steps. A trainer counts them itself.
        asks_first: Whether the script calls `should_save`, and so may do more in a step that saves.
        on_step: Called at each step, with its number if it has one.
        on_probes: Called after a restore, with the last step that the interrupted run has probed.
    """

    def __init__(self, observer: Observer, folders: Sequence[HistoryFolder]) -> None:
        self.observer, self.folders = observer, folders
        self.result = ResumeCheck("unchecked", reason=_NOT_RESUMED)
        self.steps, self.save_interval = 0, 1
        self.counts_calls, self.asks_first = True, False
        self.on_step: Callable[[int | None], None] = lambda _: None
        self.on_probes: Callable[[int | None], None] = lambda _: None
        self._recording: Recording | None = None
        self._resume: _Resume | None = None
        self._step: int | None = None
        self._probe_of_save: Probe | None = None

    def wants_save(self, step: int | None) -> bool:
        """Whether the next step must save. Only `keepstep check` ever asks for that."""
        return False

    def record_start(self) -> None:
        """Record that the script has looked for a checkpoint to resume from."""

    @_never_fails
    def record_restore(self, head: Head, own: Lineage, step: int | None, change: str) -> None:
        """Start to check a resume from the checkpoint with the header `head`.

        Args:
            own: The lineage of the new attempt.
            step: The step that the checkpoint was saved at, if it was given one.
            change: Why the run is not meant to repeat the interrupted one, or `""`.
        """
        self._recording, self._step, self.steps = None, step, 0
        self.observer.variables.forget()
        world = job.world_of(self.observer.options)
        resume = self._resume = _Resume(head, own, None if change else step)
        self.result = ResumeCheck("unchecked", reason=change or _NO_PROBES)
        if change or head.lineage is None:
            return
        name = history.Name(head.lineage.run, head.save_id, "probes", world.rank)
        if found := next(filter(None, (folder.read(name) for folder in self._reachable())), None):
            resume.baseline, resume.probes = found[0], {p.position: p for p in found[1]}
            self.result = ResumeCheck("unchecked", reason=_NOT_YET)
            self.on_probes(found[1][-1].step)
        if found or world.size > 1:  # A `state_dict` may need all ranks.
            resume.restored = self.observer.after_restore()

    def step(self, step: int | None, *, saves: bool) -> None:
        """Count a step, and take a probe if one is due. A repeated step number counts once."""
        self._probe_of_save = None
        if step is None or step != self._step:
            self._step, self.steps = step, self.steps + 1
            self.on_step(step)
            recording, resume = self._recording, self._resume
            is_due = self.steps <= 2
            if recording is not None:
                recording.position += 1
                is_due |= _is_power_of_two(recording.position)
            if resume is not None:
                resume.position += 1
                is_due |= _is_power_of_two(resume.position)
            if is_due:
                self._measure(step, saves)

    @_never_fails
    def begin_save(self, step: int | None) -> None:
        """Start a new recording. Call `end_save` once the save has captured the objects."""
        probe, self._probe_of_save, self._recording = self._probe_of_save, None, None
        if self._resume is not None:
            self._resume.has_saved = True
        probe = probe or self.observer.probe(step, saves=True)
        self._recording = Recording(probe, job.world_of(self.observer.options).size)

    @_never_fails
    def end_save(self, *, is_durable: bool = False) -> None:
        """Record what the save lacks. `is_durable` says that the save was a blocking one."""
        for folder in self.folders[:1] if is_durable else ():
            folder.settle()
        if self._recording is not None:
            self._recording.baseline.unsaved = self.observer.unsaved()

    def on_durable(self) -> Callable[[Head, bool], None]:
        """Return a function to call once the save that has just begun is durable.

        Any thread may call it, with the save's header and whether the mirror is to get the save.
        """
        recording, folders = self._recording, self._reachable()
        rank = job.world_of(self.observer.options).rank

        def store(head: Head, is_mirrored: bool) -> None:
            if recording is not None and head.lineage is not None:
                name = history.Name(head.lineage.run, head.save_id, "probes", rank)
                recording.store_in(folders if is_mirrored else folders[:1], name)

        return store

    def flush(self) -> None:
        """Wait a few seconds at most until the history is written."""
        for folder in self.folders:
            folder.flush()

    def _reachable(self) -> Sequence[HistoryFolder]:
        options = self.observer.options
        return () if job.relays(job.world_of(options).rank, options) else self.folders

    @_never_fails
    def _measure(self, step: int | None, saves: bool) -> None:
        observer, recording, resume = self.observer, self._recording, self._resume
        if self.steps <= 2:
            observer.variables.observe(is_second_step=self.steps == 2)
        if recording is not None and recording.process != os.getpid():
            recording = self._recording = None  # A forked child's steps are not the parent's.
        records = recording is not None and _is_power_of_two(recording.position)
        # Ranks may have different numbers of probes, and a `state_dict` may need all of them.
        compares = resume is not None and _is_power_of_two(resume.position)
        if resume is not None and job.world_of(observer.options).size == 1:
            compares = compares and bool(resume.probes)
        probe = observer.probe(step, saves=saves) if records or compares else None
        self._probe_of_save = probe if saves else None
        if recording is not None and probe is not None and records:
            is_first = recording.position == 1
            changing = observer.variables.digests(only_changing=True) if is_first else {}
            recording.add(structs.replace(probe, position=recording.position, variables=changing))
        if resume is not None:
            self._check(resume, step, probe if compares else None)

    def _check(self, resume: _Resume, step: int | None, probe: Probe | None) -> None:
        """Compare one step of a resumed run, and record the verdict if that has changed it."""
        before = self.result
        has_gone_back = resume.position == 1 and step is not None and step < (resume.step or step)
        # Without a record of how the run went on, only a new count from the start is a sure sign.
        if has_gone_back and step is not None and (resume.probes or step <= 1):
            reason = causes.step_went_back(resume.step or 0, step, resume.baseline)
            self.result, resume.probes = ResumeCheck("differs", step, ("step",), reason), {}
        if probe is not None and resume.position in resume.probes:
            self._compare(resume, resume.probes.pop(resume.position), probe)
        if self.result != before or not resume.is_recorded:
            is_news = self.result.verdict != before.verdict or not resume.is_recorded
            resume.is_recorded = True
            self._announce(resume, is_news)

    def _compare(self, resume: _Resume, expected: Probe, found: Probe) -> None:
        assert resume.baseline is not None
        assert resume.restored is not None
        start, is_ignored = resume.baseline.probe, self.observer.is_ignored
        if found.step is None and found.sample == start.sample != expected.sample:
            # The script saves at the top of its loop, and has not trained yet.
            resume.probes[resume.position], resume.position = expected, resume.position - 1
            return
        # Without step numbers, a call that saved may have come after any amount of training.
        is_same_step = found.step == expected.step and not (found.step is None and expected.saves)
        saves_alike = found.saves == expected.saves and not resume.has_saved
        if not is_same_step or (self.asks_first and not saves_alike):
            resume.probes = {}
            if self.result.verdict == "unchecked":
                self.result = ResumeCheck("unchecked", reason=_OTHER_STEPS)
            return
        difference = comparison.compare(start, expected, found, is_ignored)
        if resume.losses is None:
            found = structs.replace(found, variables=self.observer.variables.digests())
            resume.losses = Losses(resume.baseline, resume.restored, expected, found, is_ignored)
        step = found.step if found.step is not None else (resume.head.step or 0) + resume.position
        first_step = step if resume.first_step is None else resume.first_step
        certain = resume.losses.certain(has_noise=difference.verdict == "rounding")
        if difference.verdict == "differs" or certain:
            paths = dict.fromkeys([*difference.paths, *(one.name for one in certain)])
            reason = "\n".join(resume.losses.explain(difference))
            self.result, resume.probes = (
                ResumeCheck("differs", first_step, tuple(paths), reason),
                {},
            )
        elif difference.verdict == "rounding":
            resume.rounding_from = first = resume.rounding_from or resume.position
            resume.first_step = first_step
            last = first * comparison.ROUNDING_STEPS
            resume.probes = {at: probe for at, probe in resume.probes.items() if at <= last}
            reason = (
                f"The sampled values differ by {difference.size:.1g} of their movement, as "
                "nondeterministic kernels make them."
            )
            self.result = ResumeCheck("rounding", step, tuple(difference.paths), reason)
        elif difference.verdict == "exact" and not resume.rounding_from:
            reason = "All compared values equal those of the interrupted run."
            self.result = ResumeCheck("exact", step, (), reason)
        elif self.result.verdict == "unchecked":
            self.result = ResumeCheck("unchecked", reason=_NO_TRAINING)

    def _announce(self, resume: _Resume, is_news: bool) -> None:
        """Write the verdict to the history and the log, and warn if the run differs."""
        result, world = self.result, job.world_of(self.observer.options)
        if world.rank == 0 or result.verdict == "differs":
            record = {"time": time.time(), "resumed_from": resume.head.save_id}
            data = msgspec.json.encode(record | dataclasses.asdict(result)) + b"\n"
            name = history.Name(resume.own.run, resume.own.attempt, "verdict", world.rank)
            for folder in self._reachable():
                folder.write(name, lambda: data, world.size)
        if not is_news:
            return
        at = "" if result.step is None else f" at step {result.step}"
        log.info(f"Resume check: {result.verdict}{at}. {' '.join(result.reason.splitlines())}")
        if result.verdict == "differs":
            on_rank = f" on rank {world.rank}" if world.size > 1 else ""
            lines = "".join(f"\n- {line}" for line in result.reason.splitlines())
            self.observer.warnings.warn(
                "resume-differs",
                f"The resumed run differs from the interrupted one{at}{on_rank}, in "
                f"{listed(generalised(result.paths), _MOST_PATHS)}. Likely cause:{lines}\n"
                "`keepstep check -- python SCRIPT` compares every bit. If you have changed the "
                "script on purpose, there is nothing to fix.",
                paths=result.paths,
            )


def _is_power_of_two(number: int) -> bool:
    return not number & (number - 1)
