"""`CheckpointManager`: when to save, what to keep, and how to resume."""

import functools
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any, Self, SupportsIndex

from keepstep import job, tf_spellings
from keepstep.adapters.sessions import within
from keepstep.adapters.tracing import never_traced
from keepstep.catalog import scanning
from keepstep.catalog.listing import Listing
from keepstep.checkpoint.attributes import OverridableProperty
from keepstep.checkpoint.checkpoint import Checkpoint, restore_into, save_counted, saves_of
from keepstep.checkpoint.saves import wait_for_all
from keepstep.checkpoint.status import RestoreStatus
from keepstep.checks.audit import Audit
from keepstep.formats.entries import RunEntry
from keepstep.graph.counts import whole_number
from keepstep.manifest.patterns import PathPatterns, Patterns
from keepstep.match.rules import Rename, Rules, Transform
from keepstep.options import CheckpointOptions
from keepstep.policies import Best, Keep, When
from keepstep.run import resuming
from keepstep.run.arguments import check_format, metric_values, retention, save_policies
from keepstep.run.destination import RunDestination
from keepstep.run.mirror.settings import Mirror
from keepstep.run.retention import Retention, as_saved
from keepstep.run.state import RunState
from keepstep.run.tier import Tier
from keepstep.run.timing import Timing
from keepstep.runtime import background
from keepstep.runtime.errors import printable
from keepstep.runtime.signals import REQUESTED, Preemption
from keepstep.runtime.warnings import warn, warnings_raised_last
from keepstep.saving.overlapping import Overlap
from keepstep.saving.queue import SaveQueue
from keepstep.saving.report import MirrorStatus, SaveReport
from keepstep.saving.request import SaveRequest
from keepstep.storage.locate import Location

# Restores the checkpoint at a path. A damaged one raises `CorruptError`, and changes nothing.
RestorePath = Callable[[str], RestoreStatus]


class CheckpointManager:
    """Keeps the checkpoints of one run in a folder, as `ckpt-<step>`.

    Use it in a `with` block, or call `close`. That is optional if saves are blocking, and there is
    no mirror and no signal to catch. In a distributed job, every rank makes one and calls the same
    methods.

    Objects that were not restored from the folder start a new run there. A manager never deletes
    or replaces another run's checkpoints.

    Args:
        checkpoint: The objects to save.
        directory: The run folder. The first save creates it.
        max_to_keep: How many of the latest checkpoints to keep. `None` keeps all.
        keep_checkpoint_every_n_hours: Also keep one for every so many hours, as TensorFlow does.
        when: `EverySteps`, `EveryMinutes` or `Overhead`, or a list of which any may ask for a save.
            By default every call saves.
        keep: Any of `EverySteps`, `EveryMinutes` and `Best`, which spare older checkpoints. What
            they have kept stays kept under a later manager that lacks them.
        blocking: If false, `save` returns once the values are copied.
        overlap: Save in the background, and return before the large parameters and slots are
            copied. That goes on during the next forward and backward pass, and the next optimizer
            step waits for it. If other code changes them meanwhile, the save is dropped with a
            warning, and later ones copy first.
        incremental: Link the files whose arrays have not changed, rather than write them.
        mirror: A second, safer place, to which saves are copied in the background. With it, ranks
            need not share the run folder's disk.
        signals: After one of these, the next `save` saves, waits, calls the handler that the
            signal had before, and exits the process.
        checkpoint_name: What the folders' names begin with.
        init_fn: Called by `restore_or_initialize` when there is nothing to restore.
        options: Rarely needed settings, for saves and restores alike.
        on_save: Is given the `SaveReport` of each save that has become durable. For a background
            save it runs on that save's thread. If it raises, that becomes a warning.
        harmless: Paths, or patterns with `*`, that the run does not depend on. There is then no
            warning when one changes and is not saved, or when a restore overwrites its edit, and
            NaN there is no sign of divergence.
        checkpoint_interval: TensorFlow's `when`. Save once `step_counter` has grown by this much.
        step_counter: For that, a variable that counts steps, or a function that gives the step.
        last_checkpoint_step: For that, the step to count from until the first save or restore.

    Attributes:
        checkpoint: As given.
        restore_status: The status of the last `restore_or_initialize`.

    Raises:
        TypeError: `checkpoint` is no `Checkpoint`, or a policy is of the wrong kind.
        ValueError: A count is out of range, or two arguments rule each other out.

    Examples:
        >>> ckpt = keepstep.Checkpoint(weights=np.zeros(2), step=0)
        >>> with keepstep.CheckpointManager(ckpt, "runs/a", max_to_keep=2) as manager:
        ...     resumed_from = manager.restore_or_initialize()
        ...     while ckpt.step < 5:
        ...         ckpt.weights += 1
        ...         ckpt.step += 1
        ...         path = manager.save(ckpt.step)
        >>> manager.checkpoints
        ['.../runs/a/ckpt-4', '.../runs/a/ckpt-5']
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        directory: Location,
        max_to_keep: int | None = 5,
        keep_checkpoint_every_n_hours: float | None = None,
        *,
        when: Iterable[When] | When | None = None,
        keep: Iterable[Keep] | Keep = (),
        blocking: bool = True,
        overlap: bool = False,
        incremental: bool = False,
        mirror: Mirror | None = None,
        signals: Iterable[int] | int = (),
        checkpoint_name: str = "ckpt",
        init_fn: Callable[[], object] | None = None,
        options: CheckpointOptions | None = None,
        on_save: Callable[[SaveReport], object] | None = None,
        harmless: PathPatterns = (),
        checkpoint_interval: int | None = None,
        step_counter: Any = None,
        last_checkpoint_step: int | None = None,
    ) -> None:
        if not isinstance(checkpoint, Checkpoint):
            raise TypeError(
                f"A manager needs a Checkpoint, not a {type(checkpoint).__name__}. Wrap your "
                "objects, as in keepstep.Checkpoint(model=model)."
            )
        kept, policies = retention(max_to_keep, keep), save_policies(when)
        if on_save is not None and not callable(on_save):
            raise TypeError(f"on_save= takes a function of a SaveReport, not {on_save!r}.")
        if keep_checkpoint_every_n_hours:
            hourly = tf_spellings.EveryHours(keep_checkpoint_every_n_hours)
            kept = Retention(max_to_keep, [*kept.policies, hourly])
        self._interval = None
        if checkpoint_interval is not None:
            if policies:
                raise ValueError("Pass when= or checkpoint_interval=, not both.")
            self._interval = tf_spellings.StepInterval(
                step_counter, checkpoint_interval, last_checkpoint_step
            )
            policies = (self._interval,)
        options = tf_spellings.own_options(options)
        check_format(options, incremental)
        patterns = Patterns(harmless, "harmless")
        self.checkpoint, self.restore_status = checkpoint, RestoreStatus(checkpoint, None)
        self._init_fn, self._on_save, self._options = init_fn, on_save, options
        local = Tier(directory, checkpoint_name, kept, options)
        self._run = RunState.of(
            saves_of(checkpoint), local, mirror, patterns, incremental=incremental
        )
        saves_of(checkpoint).start.record(checkpoint, local.path)
        self._blocking, self._overlap = blocking and not overlap, Overlap(is_on=bool(overlap))
        self._links, self._audit = local.links if incremental else None, Audit(patterns)
        self._calls, self._has_exited = 0, False
        self._last_report: SaveReport | None = None
        self._preemption = Preemption(signals)
        self._timing = Timing(policies, self._preemption, options)

    def __repr__(self) -> str:
        kept, when = self._run.tiers.local.retention, list(self._timing.when)
        parts = [f"max_to_keep={kept.max_to_keep}"]
        if when:
            parts.append(f"when={when if when[1:] else when[0]!r}")
        if kept.policies:
            parts.append(f"keep={list(kept.policies)!r}")
        if not self._blocking:
            parts.append("overlap=True" if self._overlap.is_on else "blocking=False")
        if self._last_report is not None:
            parts.append(f"last saved step {self._last_report.step}")
        return printable(f"<CheckpointManager of {self.directory}: {', '.join(parts)}>")

    @property
    def directory(self) -> str:
        """The run folder's absolute path."""
        return self._run.tiers.local.path

    @OverridableProperty
    def run_id(self) -> str | None:
        """The run's id, or `None` before `restore_or_initialize` or a first save.

        Once the run has a checkpoint, the id stays the same after restarts and moves.
        """
        return self._run.lineage.run if self._run.attempt.is_settled else None

    @property
    def checkpoints(self) -> list[str]:
        """The run's checkpoints in the run folder, oldest first, without any known to be damaged.

        Until the objects have been saved or restored, it has those of all runs there.
        """
        listing = self._run.own_part(_warned_of(self._run.tiers.local.listing()))
        return [entry.path for entry in listing.sound]

    @property
    def latest_checkpoint(self) -> str | None:
        """The one that `restore_or_initialize` would try first. `None` only if the run is new."""
        listing = self._run.select(_warned_of(self._run.tiers.listing()))
        if (latest := listing.latest()) is not None:
            scanning.warn_of_fork(listing, latest)
            return latest.path
        for tier in self._run.tiers if self._run.tiers.is_first_rank else ():
            tier.warn_of_other_names()
        return None

    @property
    def best_checkpoint(self) -> str | None:
        """The best one by the first `Best` in `keep`, or `None` if there is no such one."""
        policies = self._run.tiers.local.retention.policies
        policy = next((policy for policy in policies if isinstance(policy, Best)), None)
        valid = self._run.select(_warned_of(self._run.tiers.listing())).sound
        local = {entry.save_id for entry in valid if not entry.tier}
        valid = [entry for entry in valid if not (entry.tier and entry.save_id in local)]
        ranked = policy.spare(list(map(as_saved, valid))) if policy else []
        return valid[ranked[0]].path if ranked else None

    @OverridableProperty
    def last_save(self) -> SaveReport | None:
        """What this manager's last finished save cost, or `None` before there has been one."""
        return self._last_report

    @OverridableProperty
    def mirror_status(self) -> MirrorStatus | None:
        """How far the mirror is behind, or `None` if there is none."""
        return self._run.tiers.mirror_status

    @OverridableProperty
    def preempted(self) -> bool:
        """Whether one of `signals` has come, or `preempt` was called, so that `save` will exit.

        In a distributed job it is the same on all ranks: they hear of any one's signal in
        one of their next calls to `should_save` or `save`. Reading it never waits for them.
        """
        return self._is_preempted

    @OverridableProperty
    def checkpoint_interval(self) -> int | None:
        """As given."""
        return None if self._interval is None else self._interval.interval

    @never_traced
    def should_save(self, step: SupportsIndex | None = None) -> bool:
        """Whether `save(step)` would save now."""
        return self._is_due(None if step is None else whole_number("step", step))

    @never_traced
    @tf_spellings.keywords(checkpoint_number="step")
    def save(
        self,
        step: SupportsIndex | None = None,
        *,
        metrics: Mapping[str, Any] | None = None,
        force: bool = False,
        metadata: Mapping[Any, Any] | None = None,
        session: Any = None,
        check_interval: bool = True,
        options: CheckpointOptions | None = None,
    ) -> str | None:
        """Save if it is time to, and prune once the save is durable.

        Args:
            step: The number in the folder's name. By default, the highest there plus one. It
                may be any framework's variable or tensor.
            metrics: Numbers or 0-d arrays by name. They are read only if this call saves.
                Saving the last step again keeps its metrics, if the weights have not changed.
            force: Save whatever `when` says.
            metadata: Plain values to store beside the state.
            session: In TensorFlow's graph mode, the session, if it is not the default one.
            check_interval: If false, TensorFlow's `force`. With a `checkpoint_interval`, it still
                does not save where `step_counter` has not moved.
            options: For this save alone, `enable_async`. All others are the manager's.

        Returns:
            The checkpoint's path, or `None` if it is not time. If the usual name belongs to a
            checkpoint that must be kept, such as another run's, it is `ckpt-alt<tag>-<step>`.

        Raises:
            SystemExit: One of `signals` has come. The status is 128 plus its number if the state
                is now durable, also in the mirror, and otherwise 1, after a traceback.

        Examples:
            >>> when = keepstep.policies.EverySteps(100)
            >>> ckpt = keepstep.Checkpoint(seed=1)
            >>> manager = keepstep.CheckpointManager(ckpt, "runs/a", when=when)
            >>> print(manager.save(7))
            None
            >>> manager.save(7, metrics={"loss": 0.25}, force=True)
            '.../runs/a/ckpt-7'
        """
        with within(session):
            number = None if step is None else whole_number("step", step)
            if not check_interval:
                force = force or self._interval is None or self._interval.has_moved()
            if options is not None:
                options = tf_spellings.options_of_save(options, self._options, alone=self._is_alone)
            save_now = functools.partial(
                self._save_now, number, metrics, metadata, options or self._options
            )
            return self._save_if_due(number, force, save_now)

    def preempt(self) -> None:
        """Have the next `save` save, wait, and exit with the status of SIGTERM, which is 143.

        Any thread may call this, such as one that watches for a cloud's notice of eviction. In a
        distributed job, a call on one rank stops all.

        Examples:
            >>> manager = keepstep.CheckpointManager(keepstep.Checkpoint(seed=1), "runs/a")
            >>> manager.preempt()
            >>> try:
            ...     manager.save(7)
            ... except SystemExit as leaving:
            ...     print(leaving.code, manager.latest_checkpoint)
            143 .../runs/a/ckpt-7
        """
        self._preemption.request(REQUESTED)

    @never_traced
    def restore_or_initialize(
        self,
        *,
        partial: bool = False,
        rename: Rename | None = None,
        transform: Transform | None = None,
        cast: bool = False,
        keep_live: PathPatterns = (),
        resize: PathPatterns = (),
        options: CheckpointOptions | None = None,
        run_id: str | None = None,
    ) -> str | None:
        """Restore the newest checkpoint that verifies, or call `init_fn` if the run is new.

        `run_id` chooses between runs that share the folder, and later restarts follow that choice.
        The other arguments are those of `Checkpoint.restore`. Damaged checkpoints are passed over
        with a warning. Any other error is raised, so a run is never started afresh by accident.
        Parameters that the run had frozen or thawed come back so. With a mirror, it takes the
        newest in either place, and raises if the mirror cannot be reached.

        Returns:
            The path that was restored, or `None` if there are no checkpoints.

        Raises:
            CorruptError: There are checkpoints, and all are damaged.
            KeepstepError: The folder holds several runs, and the one saved last is behind another.
            NotFoundError: No checkpoint has that `run_id`.

        Examples:
            >>> manager = keepstep.CheckpointManager(keepstep.Checkpoint(seed=1), "runs/a")
            >>> print(manager.restore_or_initialize())
            None
            >>> manager.save(7) == manager.restore_or_initialize()
            True
        """
        rules = Rules(partial, rename, transform, cast, keep_live, resize)
        return self._resume(self._restorer(rules, options), run_id)

    @never_traced
    @warnings_raised_last()
    def rollback(self, *, before: SupportsIndex | None = None, **as_restore: Any) -> str:
        """Restore the newest finite checkpoint that verifies, and return its path.

        Nothing is deleted. A restart continues from that checkpoint too, even if the job dies
        before it saves again. The next save becomes the run's latest, whatever its step.

        Args:
            before: Take only a checkpoint whose step is below this.
            **as_restore: The keywords of `Checkpoint.restore`.

        Raises:
            NotFoundError: There is no such checkpoint. Nothing has changed.
            CorruptError: There are some, and all are damaged.

        Examples:
            >>> ckpt = keepstep.Checkpoint(step=0)
            >>> manager = keepstep.CheckpointManager(ckpt, "runs/a")
            >>> for ckpt.step in (10, 20, 30):
            ...     path = manager.save(ckpt.step)
            >>> manager.rollback(before=30), ckpt.step
            ('.../runs/a/ckpt-20', 20)
        """
        options = as_restore.pop("options", None)
        restore = self._noting(self._restorer(Rules(**as_restore), options))
        limit = None if before is None else whole_number("before", before)
        background.wait_for(self.directory)
        restored = resuming.restore_finite(self._run, limit, restore)
        self._timing.note_restore()
        return restored.path

    def wait(self) -> None:
        """Wait until a background save is durable and pruned after, and raise its error."""
        wait_for_all([self._queue, saves_of(self.checkpoint).direct])

    def wait_for_copy(self) -> None:
        """With `overlap=True`, wait until the last save needs the live arrays no more.

        A PyTorch optimizer's step does this by itself, unless it is compiled. Call it before any
        other code writes to parameters or slots, or donates them on an accelerator.

        Examples:
            >>> model = torch.nn.Linear(256, 256)
            >>> ckpt = keepstep.Checkpoint(model=model)
            >>> with keepstep.CheckpointManager(ckpt, "runs/a", overlap=True) as manager:
            ...     path = manager.save(1)
            ...     manager.wait_for_copy()
            ...     model.reset_parameters()
        """
        self._queue.wait_for_copy()

    def wait_for_mirror(self) -> None:
        """Wait until the last save is in the mirror, whatever its `when` says.

        Raises:
            OSError: It has not arrived, and the mirror's `retry_seconds` are up.

        Examples:
            >>> ckpt, mirror = keepstep.Checkpoint(seed=1), keepstep.Mirror("safe/a")
            >>> with keepstep.CheckpointManager(ckpt, "scratch/a", mirror=mirror) as manager:
            ...     path = manager.save(7)
            ...     manager.wait_for_mirror()
            ...     print(keepstep.latest_checkpoint("safe/a"))
            /.../safe/a/ckpt-7
        """
        self.wait()
        self._run.tiers.finish()

    def sync(self) -> None:
        """TensorFlow's name for `wait`."""
        self.wait()

    def close(self) -> None:
        """Wait, mirror the last save, free the staging buffer, and put back the signal handlers."""
        try:
            self.wait()
        finally:
            self._queue.free()
            saves_of(self.checkpoint).direct.free()
            with closing(self._preemption):
                if not self._has_exited:
                    self._run.tiers.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _queue(self) -> SaveQueue:
        return saves_of(self.checkpoint).of_run(self.directory)

    @property
    def _is_alone(self) -> bool:
        return job.world_of(self._options).size == 1

    @property
    def _is_preempted(self) -> bool:
        has_own = self._preemption.received is not None
        return self._timing.signal is not None or (has_own and self._is_alone)

    def _is_due(self, step: int | None, force: bool = False) -> bool:
        """Whether a call would save now. Without a step, the calls are counted."""
        if step is None:
            step, previous = self._calls + 1, self._calls
        else:  # A step that has gone back has the multiples after it to pass again.
            previous = self._run.previous_step = min(self._run.previous_step, step)
        return self._timing.is_due(step, previous, busy=self._queue.busy, force=force)

    def _save_if_due(
        self, step: int | None, force: bool, save_now: Callable[[], SaveRequest]
    ) -> str | None:
        try:
            due = self._is_due(step, force)
            self._calls += 1
            if not due:
                if not self._queue.busy and self._is_alone:  # Ranks must all raise at one step.
                    self._collect()
                return None
        except Exception as error:
            self._fail_if_preempted(error)
            raise
        return self._save_and_exit_if_preempted(save_now)

    @warnings_raised_last()
    def _save_and_exit_if_preempted(self, save_now: Callable[[], SaveRequest]) -> str:
        timing, queue = self._timing, self._queue
        try:
            request = save_now()
            if timing.signal is not None:
                queue.wait()
                if request.overlap is not None and not request.overlap.is_on:
                    # The overlapped save was dropped, and there will be no next save.
                    request = save_now()
                    queue.wait()
        except Exception as error:
            self._fail_if_preempted(error)
            raise
        if timing.signal is not None:
            self._exit(timing.signal)
        if background.has_ended():
            self._run.tiers.finish()
        return request.path

    def _fail_if_preempted(self, error: Exception) -> None:
        if self._timing.signal is not None or self._preemption.received is not None:
            self._preemption.fail(error)

    def _save_now(
        self,
        step: int | None,
        metrics: Mapping[str, Any] | None,
        metadata: Mapping[Any, Any] | None,
        options: CheckpointOptions | None,
    ) -> SaveRequest:
        called_at, began, run = time.perf_counter(), time.monotonic(), self._run
        self._collect()
        self._has_exited, numbers = False, metric_values(metrics or {})
        destination = RunDestination(run, step, has_metrics=bool(numbers))
        request = SaveRequest(
            destination,
            options,
            metadata,
            step=destination.step,
            metrics=numbers,
            linked_runs=run.linked_runs(saves_of(self.checkpoint)),
            links=self._links,
            overlap=self._overlap if self._overlap.is_on else None,
            divergence=run.attempt.divergence,
            harmless=run.harmless,
            inspectors=(self._audit, self._audit.streams),
            listeners=(self._on_report,),
            called_at=called_at,
        )
        save_counted(self.checkpoint, request, blocking=self._blocking)
        if destination.may_move:  # The path that is returned has to be the final one.
            self._queue.wait(collect=False)
        run.previous_step = destination.step
        self._timing.note_save(began)
        if self._interval is not None:
            self._interval.start_again()
        return request

    def _collect(self) -> None:
        """Raise the last background save's error, unless that would cost a final save."""
        try:
            self._queue.wait()
        except Exception as error:
            if not self._is_preempted:
                raise
            warn(
                "background-save-failed",
                f"The last background save failed ({error}). Saving once more before exiting.",
            )

    def _on_report(self, report: SaveReport) -> None:
        self._last_report = report
        self._audit.note_stall(report.held_seconds)
        self._timing.note_cost(report.held_seconds + report.waited_seconds)
        try:
            if self._on_save is not None:
                self._on_save(report)
        except Exception as error:  # A run is worth more than a report of it.
            warn(
                "on-save-failed",
                f"on_save raised {error!r} for {report.path}. The checkpoint itself is saved.",
            )

    def _exit(self, signal: int) -> None:
        """After the save that a signal has asked for."""
        self._has_exited = True
        try:
            self._run.tiers.finish(urgent=True)
        except Exception as error:
            self._preemption.fail(error, "the save after a signal did not reach the mirror.")
        self._preemption.exit(signal)

    @warnings_raised_last()
    def _resume(self, restore: RestorePath, run_id: str | None) -> str | None:
        saves_of(self.checkpoint).start.record_again(self.checkpoint)
        background.wait_for(self.directory)
        restored = resuming.restore_latest(self._run, run_id, self._noting(restore))
        if restored is None:
            self.restore_status = RestoreStatus(self.checkpoint, None)
            if self._init_fn is not None:
                self._init_fn()
        self._timing.note_restore()
        return None if restored is None else restored.path

    def _restorer(self, rules: Rules, options: CheckpointOptions | None) -> RestorePath:
        how = rules, tf_spellings.own_options(options) or self._options
        harmless = self._run.harmless
        return lambda path: restore_into(
            self.checkpoint, path, *how, resuming=True, harmless=harmless
        )

    def _noting(self, restore_path: RestorePath) -> resuming.Restore:
        def restore(entry: RunEntry) -> None:
            with self._run.tiers.reach(entry) as path:
                self.restore_status = restore_path(path)
            if self._interval is not None:
                self._interval.start_again()

        return restore


def _warned_of(listing: Listing) -> Listing:
    scanning.warn_of_damage(listing.checkpoints)
    return listing
