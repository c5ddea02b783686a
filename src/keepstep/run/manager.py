"""`CheckpointManager`: when to save, what to keep, and how to resume."""

import operator
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, SupportsIndex

from keepstep import job
from keepstep.catalog import scanning
from keepstep.catalog.listing import Listing
from keepstep.checkpoint.attributes import OverridableProperty
from keepstep.checkpoint.checkpoint import Checkpoint, restore_into, save_counted, saves_of
from keepstep.checkpoint.saves import wait_for_all
from keepstep.checkpoint.status import RestoreStatus
from keepstep.errors import printable, warn
from keepstep.formats import table
from keepstep.formats.entries import NATIVE, RunEntry
from keepstep.formats.plan import VerifiedLinks
from keepstep.match.rules import Rename, Rules, Transform
from keepstep.options import CheckpointOptions
from keepstep.policies import Best, Keep, When
from keepstep.run import resuming
from keepstep.run.folder import RunFolder
from keepstep.run.preemption import Preemption
from keepstep.run.timing import Timing
from keepstep.saving.queue import SaveQueue
from keepstep.saving.report import SaveReport
from keepstep.saving.request import SaveRequest
from keepstep.storage import background
from keepstep.storage.locate import Location


class CheckpointManager:
    """Keeps the checkpoints of one run in a folder, as `ckpt-<step>`.

    ```python
    with keepstep.CheckpointManager(ckpt, "runs/a", max_to_keep=3) as manager:
        manager.restore_or_initialize()
        while ckpt.step < 1000:
            train_one_step()
            ckpt.step += 1
            manager.save(ckpt.step)
    ```

    Use it in a `with` block, or call `close`. That is optional if saves are blocking and no
    signals are caught. In a distributed job, every rank makes one and calls the same methods.

    Args:
        checkpoint: The objects to save.
        directory: The run folder. The first save creates it.
        max_to_keep: How many of the latest checkpoints to keep. `None` keeps all.
        when: `EverySteps`, `EveryMinutes` or `Overhead`. By default every call saves.
        keep: Any of `EverySteps`, `EveryMinutes` and `Best`, which spare older checkpoints.
        blocking: If false, `save` returns once the values are copied.
        incremental: Link the files whose arrays have not changed, rather than write them.
        signals: After one of these, the next `save` saves, waits, and exits the process.
        checkpoint_name: What the folders' names begin with.
        init_fn: Called by `restore_or_initialize` when there is nothing to restore.
        options: Rarely needed settings, for saves and restores alike.
        on_save: Is given the `SaveReport` of each save that has become durable. For a background
            save it runs on that save's thread. If it raises, that becomes a warning.

    Attributes:
        checkpoint: As given.
        restore_status: The status of the last `restore_or_initialize`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        directory: Location,
        max_to_keep: int | None = 5,
        *,
        when: When | None = None,
        keep: Iterable[Keep] | Keep = (),
        blocking: bool = True,
        incremental: bool = False,
        signals: Iterable[int] | int = (),
        checkpoint_name: str = "ckpt",
        init_fn: Callable[[], object] | None = None,
        options: CheckpointOptions | None = None,
        on_save: Callable[[SaveReport], object] | None = None,
    ) -> None:
        if not isinstance(checkpoint, Checkpoint):
            raise TypeError(
                f"A manager needs a Checkpoint, not a {type(checkpoint).__name__}. Wrap your "
                "objects, as in keepstep.Checkpoint(model=model)."
            )
        if max_to_keep is not None and _whole("max_to_keep", max_to_keep) < 1:
            raise ValueError(f"max_to_keep must be at least 1, or None for all, not {max_to_keep}.")
        if when is not None and not isinstance(when, When):
            raise TypeError(f"when= takes EverySteps, EveryMinutes or Overhead, not {when!r}.")
        self._keep = tuple(keep) if isinstance(keep, Iterable) else (keep,)
        if not all(isinstance(policy, Keep) for policy in self._keep):
            raise TypeError(f"keep= takes EverySteps, EveryMinutes and Best, not {keep!r}.")
        if on_save is not None and not callable(on_save):
            raise TypeError(f"on_save= takes a function of a SaveReport, not {on_save!r}.")
        format = table.writable(options.format if options else NATIVE)
        if not format.keeps_runs:
            raise ValueError(
                f"A manager cannot keep a run in the {format.name} format, which holds less than "
                "a run's state. Pass those options to Checkpoint.write."
            )
        if incremental and not format.incremental:
            raise ValueError("incremental=True needs keepstep's own format.")
        self.checkpoint, self.restore_status = checkpoint, RestoreStatus(checkpoint, None)
        self._run = RunFolder(directory, checkpoint_name, max_to_keep, self._keep, options)
        self._blocking = blocking
        self._init_fn, self._on_save, self._options = init_fn, on_save, options
        self._links = VerifiedLinks() if incremental else None
        self._calls = 0
        self._last_metrics: dict[int, dict[str, float]] = {}
        self._last_report: SaveReport | None = None
        self._preemption = Preemption(signals)
        self._timing = Timing(when, self._preemption, options)

    def __repr__(self) -> str:
        parts = [f"max_to_keep={self._run.max_to_keep}"]
        if self._timing.when is not None:
            parts.append(f"when={self._timing.when!r}")
        if self._keep:
            parts.append(f"keep={list(self._keep)!r}")
        if not self._blocking:
            parts.append("blocking=False")
        if self._last_report is not None:
            parts.append(f"last saved step {self._last_report.step}")
        return printable(f"<CheckpointManager of {self.directory}: {', '.join(parts)}>")

    @property
    def directory(self) -> str:
        """The run folder's absolute path."""
        return self._run.path

    @property
    def checkpoints(self) -> list[str]:
        """The committed checkpoints, oldest first, without those known to be damaged."""
        return [entry.path for entry in self._listing().sound]

    @property
    def latest_checkpoint(self) -> str | None:
        """The one that was saved last, whatever its step. `None` only if the run is new."""
        latest = self._listing().latest()
        return None if latest is None else latest.path

    @property
    def best_checkpoint(self) -> str | None:
        """The best one by the first `Best` in `keep`, or `None` if there is no such one."""
        policy = next((policy for policy in self._keep if isinstance(policy, Best)), None)
        sound = self._listing().sound
        ranked = policy.spare(self._run.saved(sound)) if policy else []
        return sound[ranked[0]].path if ranked else None

    @OverridableProperty
    def last_save(self) -> SaveReport | None:
        """What this manager's last finished save cost, or `None` before there has been one."""
        return self._last_report

    @OverridableProperty
    def preempted(self) -> bool:
        """Whether one of `signals` has come, so that `save` saves and then exits.

        In a distributed job it is the same on all ranks: they hear of any one's signal in
        one of their next calls to `should_save` or `save`. Reading it never waits for them.
        """
        return self._is_preempted()

    def should_save(self, step: SupportsIndex | None = None) -> bool:
        """Whether `save(step)` would save now."""
        return self._is_due(None if step is None else _whole("step", step))

    def save(
        self,
        step: SupportsIndex | None = None,
        *,
        metrics: Mapping[str, Any] | None = None,
        force: bool = False,
        metadata: Mapping[Any, Any] | None = None,
        session: Any = None,
    ) -> str | None:
        """Save if it is time to, and prune once the save is durable.

        Args:
            step: The number in the folder's name. By default, the highest there plus one.
            metrics: Numbers or 0-d arrays by name. They are read only if this call saves.
                Saving again the step that was last saved or restored keeps its metrics.
            force: Save whatever `when` says.
            metadata: Plain values to store beside the state.
            session: In TensorFlow's graph mode, the session, if it is not the default one.

        Returns:
            The checkpoint's path, or `None` if it is not time.

        Raises:
            SystemExit: One of `signals` has come. The status is 128 plus its number if the state
                is now durable, and 1 if the save failed, whose traceback has been printed.
        """
        number = None if step is None else _whole("step", step)
        try:
            due = self._is_due(number, force)
            self._calls += 1
            if not due:
                if not self._queue.busy and self._alone:  # Ranks must all raise at one step.
                    self._collect()
                return None
            path = self._save_now(number, metrics, metadata, session)
            if self._timing.signal is not None:
                self._queue.wait()
        except Exception as error:
            if self._timing.signal is not None or self._preemption.received is not None:
                self._preemption.fail(error)
            raise
        if self._timing.signal is not None:
            self._preemption.received = self._timing.signal
            self._preemption.exit()
        return path

    def restore_or_initialize(
        self,
        *,
        partial: bool = False,
        rename: Rename | None = None,
        transform: Transform | None = None,
        cast: bool = False,
        options: CheckpointOptions | None = None,
    ) -> str | None:
        """Restore the newest checkpoint that verifies, or call `init_fn` if the run is new.

        The arguments are those of `Checkpoint.restore`. Damaged checkpoints are passed over
        with a warning. Any other error is raised, so a run is never started afresh by accident.

        Returns:
            The path that was restored, or `None` if there are no checkpoints.

        Raises:
            CorruptError: There are checkpoints, and all are damaged.
        """
        rules = Rules(partial, rename, transform, cast)
        background.wait_for(self.directory)
        restored = resuming.restore_latest(self._run, self._restorer(rules, options))
        self._timing.note_restore()
        if restored is None:
            job.decide(self._options, "starting a run", self._run.warn_before_fresh_start)
            self.restore_status = RestoreStatus(self.checkpoint, None)
            if self._init_fn is not None:
                self._init_fn()
                self._timing.start_clock()
        return None if restored is None else restored.path

    def rollback(self, *, before: SupportsIndex | None = None, **as_restore: Any) -> str:
        """Restore the newest finite checkpoint that verifies, and return its path.

        ```python
        if not loss.isfinite():
            manager.rollback()
            optimizer.param_groups[0]["lr"] /= 2
        ```

        Nothing is deleted. The next save becomes the run's latest, whatever its step.

        Args:
            before: Take only a checkpoint whose step is below this.
            **as_restore: The keywords of `Checkpoint.restore`.

        Raises:
            NotFoundError: There is no such checkpoint. Nothing has changed.
            CorruptError: There are some, and all are damaged.
        """
        options = as_restore.pop("options", None)
        restore = self._restorer(Rules(**as_restore), options)
        limit = None if before is None else _whole("before", before)
        background.wait_for(self.directory)
        earlier = saves_of(self.checkpoint).divergence.earlier
        harmless_nan = earlier.head.harmless_nan if earlier else []
        restored = resuming.restore_finite(self._run, limit, harmless_nan, restore)
        self._timing.note_restore()
        return restored.path

    def wait(self) -> None:
        """Wait until a background save is durable and pruned after, and raise its error."""
        wait_for_all([self._queue, saves_of(self.checkpoint).direct])

    def close(self) -> None:
        """Wait, free the staging buffer, and put back the earlier signal handlers."""
        try:
            self.wait()
        finally:
            self._queue.free()
            saves_of(self.checkpoint).direct.free()
            self._preemption.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _queue(self) -> SaveQueue:
        return saves_of(self.checkpoint).of_run(self.directory)

    @property
    def _alone(self) -> bool:
        return job.world_of(self._options).size == 1

    def _is_preempted(self) -> bool:
        has_own = self._preemption.received is not None
        return self._timing.signal is not None or (has_own and self._alone)

    def _is_due(self, step: int | None, force: bool = False) -> bool:
        count = self._calls + 1 if step is None else step
        return self._timing.is_due(count, busy=self._queue.busy, force=force)

    def _save_now(
        self,
        step: int | None,
        metrics: Mapping[str, Any] | None,
        metadata: Mapping[Any, Any] | None,
        session: object,
    ) -> str:
        called_at, began = time.perf_counter(), time.monotonic()
        self._collect()
        destination = self._run.destination(step, saves_of(self.checkpoint).restored_ids)
        # A run often ends by saving its last step once more, which must not unseat the best.
        numbers = self._last_metrics.get(destination.step, {}) | _numbers(metrics or {})
        request = SaveRequest(
            destination,
            self._options,
            metadata,
            step=destination.step,
            metrics=numbers,
            links=self._links,
            session=session,
            listeners=(self._on_report,),
            called_at=called_at,
        )
        save_counted(self.checkpoint, request, blocking=self._blocking)
        self._last_metrics = {destination.step: numbers}
        self._timing.note_save(began)
        return request.path

    def _listing(self) -> Listing:
        listing = self._run.listing()
        scanning.warn_of_damage(listing.checkpoints)
        return listing

    def _collect(self) -> None:
        """Raise the last background save's error, unless that would cost a final save."""
        try:
            self._queue.wait()
        except Exception as error:
            if not self._is_preempted():
                raise
            warn(f"The last background save failed ({error}). Saving once more before exiting.")

    def _on_report(self, report: SaveReport) -> None:
        self._last_report = report
        try:
            if self._on_save is not None:
                self._on_save(report)
        except Exception as error:  # A run is worth more than a report of it.
            warn(f"on_save raised {error!r} for {report.path}. The checkpoint itself is saved.")

    def _restorer(self, rules: Rules, options: CheckpointOptions | None) -> resuming.Restore:
        def restore(entry: RunEntry) -> None:
            self.restore_status = restore_into(
                self.checkpoint, entry.path, rules, options or self._options, verify_pending=True
            )
            self._last_metrics = {s.step: dict(s.metrics) for s in self._run.saved([entry])}

        return restore


def _whole(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}.") from None


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in metrics.items():
        try:
            if not isinstance(name, str) or isinstance(value, str | bytes):
                raise TypeError(name)
            name.encode()
            numbers[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise TypeError(
                f"Metrics are single numbers under string names, but {name!r} is a "
                f"{type(value).__name__}. Reduce it to one number, or pass it as metadata."
            ) from None
    return numbers
