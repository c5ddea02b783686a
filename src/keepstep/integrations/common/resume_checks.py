"""The resume check inside a trainer, which counts the steps and applies a restore by itself."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from keepstep import Checkpoint, CheckpointOptions
from keepstep.graph import registry, sample
from keepstep.graph.readonly import ReadOnlyCapture
from keepstep.integrations.common.checks import Checks, Watched, watch
from keepstep.manifest.patterns import Patterns
from keepstep.manifest.schema import Head, Lineage
from keepstep.proof import trial, variables
from keepstep.proof.files import HistoryFolder
from keepstep.proof.monitor import ResumeMonitor
from keepstep.proof.observer import Observer
from keepstep.proof.records import ResumeCheck as ResumeCheck
from keepstep.proof.records import Unsaved as Unsaved
from keepstep.storage.locate import locate

_NO_STEP_YET = "The run has not trained since the restore."


class TrainerFacts(NamedTuple):
    """What the resume check must know about a trainer.

    Attributes:
        ignored: The paths that are stale between saves, or that an exact resume may change.
        own_objects: Returns the trainer, and what it saves in its own way. The search of the
            script's variables leaves them out.
        advice: Returns the sentence that tells this trainer's users how to save something, or `""`
            if that is the trainer's own bookkeeping, and no cause of a difference.
    """

    ignored: Iterable[str]
    own_objects: Callable[[], Iterable[object]]
    advice: Callable[[Unsaved], str]


class RunCheckpoint(NamedTuple):
    """A checkpoint in a run folder, and the lineage of the job that has saved or restored it."""

    folder: str
    head: Head
    lineage: Lineage


class ResumeChecks:
    """Tells a run's monitor about a trainer's steps and restores."""

    def __init__(self, monitor: ResumeMonitor, facts: TrainerFacts) -> None:
        self._monitor = monitor
        self._restored: tuple[Head, Lineage, str] | None = None
        monitor.counts_calls, monitor.save_interval = False, 1
        observer = monitor.observer
        observer.ignored, observer.advice = Patterns(list(facts.ignored)), facts.advice
        observer.variables.warns = False
        observer.variables.source = functools.partial(_script_variables, facts.own_objects)

    @property
    def result(self) -> ResumeCheck:
        """The verdict so far."""
        return self._monitor.result

    def saves_every(self, steps: int) -> None:
        """Make `keepstep check` prefer a step at which the script could really save."""
        self._monitor.save_interval = max(steps, 1)

    def before_reading(self, prepare: Callable[[], object]) -> None:
        """Call `prepare` each time before the live objects or the script's variables are read."""
        observer = self._monitor.observer
        root, source = observer.root, observer.variables.source
        observer.root = lambda: (prepare(), root())[1]
        observer.variables.source = lambda tracked: (prepare(), source(tracked))[1]

    def hold_restore(self, head: Head, own: Lineage, step: int | None, change: str) -> None:
        """Keep a restore until `record_applied`. The arguments are as for the monitor."""
        self._restored = head, own, change
        self._monitor.result = ResumeCheck("unchecked", reason=change or _NO_STEP_YET)

    def record_applied(self, step: int, accepted: str = "") -> None:
        """Start to check the last restore, now that the trainer is back at `step`.

        `accepted` names a difference that the user has declared harmless, which ends the check.
        """
        if self._restored is not None:
            (head, own, change), self._restored = self._restored, None
            self._monitor.record_restore(head, own, step, change or accepted)

    def step(self, step: int) -> bool:
        """Count a step, before any save of it. Returns whether `keepstep check` needs it saved."""
        registry.end_step()
        self._monitor.step(step, saves=False)
        return self._monitor.wants_save(step)


class NamedRunChecks(ResumeChecks):
    """The resume check of a trainer that has no manager, and so also reports its saves.

    Args:
        objects: Returns the live objects to compare, by name, with the model first.
        checks: The trainer's warning scope.
        options: The options of the run's saves, which determine the ranks.
    """

    def __init__(
        self,
        objects: Callable[[], Mapping[str, object]],
        checks: Checks,
        options: CheckpointOptions | None,
        facts: TrainerFacts,
    ) -> None:
        self._objects, self._options, self._root = objects, options, Checkpoint()
        self._folders: dict[str, HistoryFolder] = {}
        self._step, self._is_recording = 0, False
        super().__init__(
            trial.new_monitor(Observer(self._live, checks.warnings, options), []), facts
        )

    def watch(self, objects: list[Watched]) -> None:
        """Inspect the attributes of these objects too, so that a lost one can be named."""
        watch(self._root, objects)

    def record_start(self) -> None:
        """Record that the trainer is looking for a checkpoint."""
        self._monitor.record_start()

    def record_resume(self, restored: RunCheckpoint | None, step: int, change: str) -> None:
        """Start to check a resume whose state has been applied. `change` says why it cannot be."""
        self._step = step
        if restored is None:
            self._monitor.result = ResumeCheck("unchecked", reason=change)
            return
        self._use_history_of(restored)
        self._monitor.record_restore(restored.head, restored.lineage, step, change)

    def step(self, step: int) -> bool:
        if step == self._step:  # Gradients are being accumulated.
            return False
        self._step, self._is_recording = step, False
        return super().step(step)

    def inspect(self) -> list[str]:
        """At a save, look for state that it lacks.

        Returns the paths of the attributes that have changed since the last save, each only once.
        """
        observer = self._monitor.observer
        live = self._live()
        # The save itself reports a value that it cannot store, and the model is still inspected.
        for root in (live, dict(list(self._objects().items())[:1])):
            with contextlib.suppress(Exception), sample.comparing():
                capture = ReadOnlyCapture.of(root)
                observer.attributes.inspect_all(capture)
                if root is live and not self._is_recording:
                    observer.variables.inspect(capture)
                break
        return [attribute.path for attribute in observer.attributes.take()]

    def record_save(self, saved: RunCheckpoint | None, step: int) -> None:
        """Record the probes of the next steps for a durable save, and for others of this step."""
        if not self._is_recording:
            self._is_recording = True
            self._monitor.begin_save(step)
            self._monitor.end_save()
        if saved is not None:
            self._use_history_of(saved)
            self._monitor.on_durable()(saved.head, False)

    def flush(self) -> None:
        """Wait a few seconds at most until the history is written."""
        for folder in self._folders.values():
            folder.flush()

    def _live(self) -> Checkpoint:
        vars(self._root).update(self._objects())
        return self._root

    def _use_history_of(self, checkpoint: RunCheckpoint) -> None:
        if checkpoint.folder not in self._folders:
            located = locate(checkpoint.folder, self._options)
            self._folders[checkpoint.folder] = HistoryFolder(*located)
        self._monitor.folders = [self._folders[checkpoint.folder]]


def _script_variables(
    own_objects: Callable[[], Iterable[object]], tracked: variables.Tracked | None
) -> list[variables.Variable]:
    found, skipped = variables.of_script(tracked), set(map(id, own_objects()))
    for variable in found:
        variable.skipped = skipped
    return found
