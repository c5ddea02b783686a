"""The state behind one `Checkpoint`: its save queues, its managers' runs and its last restore."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, get_args

from keepstep.catalog.lineage import series_of
from keepstep.checkpoint.start import InitialSettings
from keepstep.checks import create_checks
from keepstep.manifest.patterns import PathPatterns, Patterns
from keepstep.manifest.schema import ArrayInfo, Head, Lineage
from keepstep.runtime.warnings import Code, WarningScope
from keepstep.saving.divergence import DivergenceTracker
from keepstep.saving.queue import SaveQueue
from keepstep.saving.report import SaveReport
from keepstep.saving.request import SaveRequest


class Restored(NamedTuple):
    """The checkpoint that a `Checkpoint`'s objects were last restored from.

    Attributes:
        time: When the restore began, in seconds since the epoch.
        is_whole: Whether the restore was meant to set every live value, without `partial` or
            `keep_live`.
        is_on_all_ranks: Whether every process of the job took part.
        was_repaired: Whether the checkpoint is damaged, and live arrays supplied the damaged data.
        rng_states: The global RNG states that a manager has saved for this rank, by library.
        change: Why the run is not meant to go on as the saved one did, or `""`.
    """

    path: str
    head: Head
    arrays: Sequence[ArrayInfo]
    time: float
    is_whole: bool
    is_on_all_ranks: bool
    was_repaired: bool
    rng_states: Mapping[str, object]
    change: str


class HarmlessArgument:
    """A manager's `harmless=`, separated into warning codes and path patterns.

    Attributes:
        texts: The codes and the patterns, as the user gave them.
        paths: Only the patterns, so that a code never matches a value of the same name.
    """

    def __init__(self, given: PathPatterns = ()) -> None:
        self.texts = Patterns(given, "harmless").texts
        self.paths = Patterns([text for text in self.texts if text not in get_args(Code)])

    def covering(self, path: str) -> list[str]:
        """The patterns that match `path` or one of its parents."""
        return self.paths.covering(path)


class ManagedRun(Protocol):
    """The part of a manager's `RunState` that a `Checkpoint` uses."""

    harmless_argument: HarmlessArgument
    warnings: WarningScope

    @property
    def lineage(self) -> Lineage:
        """The lineage of the run's next save."""

    def record_restore(self, restored: Restored, *, is_of_another_run: bool) -> None:
        """Update the run after any restore of the objects, including one without the manager."""


class Saves:
    """The internal state of one `Checkpoint`: its save queues, and what its saves descend from.

    Each manager's folder has its own queue, so a slow or failing folder does not delay the others.

    Attributes:
        direct: The queue for `write` and `save` to any folder that has no manager.
        last: The report of the save that finished last.
        restored: The checkpoint that the objects were last restored from.
        runs: The runs of the `Checkpoint`'s managers, by folder and `checkpoint_name`.
        start: The settings that the script started with, once a manager has recorded them.
        checks: The checks that see every save and restore of the `Checkpoint`.
        trainer_saves_rngs: Whether a trainer's integration decides when the global RNG states are
            saved and restored, so that the managers must leave them alone.
    """

    def __init__(self) -> None:
        self.direct = SaveQueue()
        self.last: SaveReport | None = None
        self.restored: Restored | None = None
        self.runs: dict[tuple[str, str], ManagedRun] = {}
        self.start = InitialSettings()
        self.checks = create_checks(per_manager=False)
        self.trainer_saves_rngs = False
        self._harmless = HarmlessArgument()
        self._warnings: WarningScope | None = None
        self._restored_order = 0
        # This tracker is for `Checkpoint.write` and `Checkpoint.save`. Each run has its own.
        self._divergence = DivergenceTracker(warns=True)
        self._by_folder: dict[str, SaveQueue] = {}

    def add_run(self, key: tuple[str, str], run: ManagedRun) -> None:
        """Register a manager's run, in place of any earlier run with the same key in `runs`."""
        self.runs[key] = run
        texts = [text for other in self.runs.values() for text in other.harmless_argument.texts]
        self._harmless = HarmlessArgument(texts)
        self._warnings = run.warnings if len(self.runs) == 1 else WarningScope(self._harmless)

    def warning_scope(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that applies the `harmless=` of all the managers.

        The `Checkpoint`'s own `write`, `save` and `restore` run inside it.
        """
        return contextlib.nullcontext() if self._warnings is None else self._warnings.active()

    def of_run(self, folder: str) -> SaveQueue:
        """The queue for a manager's folder."""
        if folder not in self._by_folder:
            self._by_folder[folder] = SaveQueue()
        return self._by_folder[folder]

    def complete_request(self, request: SaveRequest) -> SaveRequest:
        """Fill in the remaining fields of a request from `Checkpoint.write` or `Checkpoint.save`.

        If the path is in a manager's folder and is named like that manager's checkpoints, the save
        becomes part of that manager's run.
        """
        folder, name = os.path.split(request.path)
        in_folder = {series: run.lineage for (at, series), run in self.runs.items() if at == folder}
        return replace(
            request,
            lineage=in_folder.get(series_of(name)),
            linked_runs=[lineage.run for lineage in in_folder.values()],
            divergence=self._divergence,
            harmless=self._harmless.paths,
        )

    def save(self, root: object, request: SaveRequest, *, blocking: bool) -> None:
        """Run a save in the queue of its folder."""
        queue = self._by_folder.get(os.path.dirname(request.path), self.direct)
        listeners = (self._record_report, *request.listeners)
        request = replace(
            request,
            restored_order=self._restored_order,
            checks=(*self.checks, *request.checks),
            annotators=(self.start.store, *request.annotators),
            listeners=listeners,
        )
        is_async = request.options is not None and request.options.enable_async
        queue.save(root, request, blocking=blocking and not is_async)

    def record_restore(self, restored: Restored) -> None:
        """Record the checkpoint that later saves descend from, and update the managers' runs."""
        head, runs = restored.head, list(self.runs.values())
        self.restored, self._restored_order = restored, max(self._restored_order, head.order)
        self._divergence.record(head, restored.arrays)
        is_other = head.lineage is not None and all(head.lineage.run != r.lineage.run for r in runs)
        for run in runs:
            run.record_restore(restored, is_of_another_run=is_other)

    def wait(self, *, collect: bool = True) -> None:
        """Wait for all queues, even if one has failed. If `collect`, raise the first error."""
        wait_for_all([self.direct, *self._by_folder.values()], collect=collect)

    def _record_report(self, report: SaveReport) -> None:
        self.last = report


def wait_for_all(queues: list[SaveQueue], *, collect: bool = True) -> None:
    """Wait for all queues. If `collect`, raise the first error and keep the rest for later."""
    for queue in queues:
        queue.wait(collect=False)
    if collect:
        for queue in queues:
            queue.wait()
