"""`CheckpointManager`, the public API for a run. `save_flow.py` runs its saves."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, SupportsIndex

from keepstep import tf_spellings
from keepstep.adapters.execution_modes import never_traced, traced_as_op, use_session
from keepstep.catalog import scanning
from keepstep.catalog.listing import Listing
from keepstep.checkpoint import display, global_rngs
from keepstep.checkpoint.checkpoint import Checkpoint, restore_into, saves_of
from keepstep.checkpoint.saves import HarmlessArgument
from keepstep.checkpoint.status import RestoreStatus
from keepstep.formats.entries import RunEntry
from keepstep.graph.whole_numbers import whole_number
from keepstep.manifest.patterns import PathPatterns
from keepstep.match.rules import Rename, Rules, Transform
from keepstep.options import CheckpointOptions
from keepstep.policies import Best, Keep, When
from keepstep.proof.observer import Observer
from keepstep.proof.records import ResumeCheck
from keepstep.run import resuming
from keepstep.run.arguments import check_format, retention, save_policies
from keepstep.run.mirror.config import Mirror
from keepstep.run.retention import Retention, as_saved
from keepstep.run.save_flow import SaveFlow
from keepstep.run.state import RunState
from keepstep.run.tier import Tier
from keepstep.runtime import background
from keepstep.runtime.errors import NotFoundError, printable
from keepstep.runtime.signals import REQUESTED, Preemption
from keepstep.runtime.warnings import WarningScope, warnings_raised_last
from keepstep.saving.report import MirrorStatus, SaveReport
from keepstep.storage.locate import Location

# Restores the checkpoint at a path. If it is damaged, raises `CorruptError` and changes nothing.
RestorePath = Callable[[str], RestoreStatus]


class CheckpointManager:
    """Saves, prunes and restores the checkpoints of one run, in a folder, as `ckpt-<step>`.

    Use the manager in a `with` block, or call `close`. That is optional if saves are blocking and
    there is no mirror and no signal to catch. In a distributed job, every rank creates a manager
    and calls the same methods.

    Objects that were not restored from the folder start a new run there. A manager never deletes or
    replaces another run's checkpoints.

    Args:
        checkpoint: The objects to save.
        directory: The run folder. The first save creates it.
        max_to_keep: How many of the latest checkpoints to keep. `None` keeps all.
        keep_checkpoint_every_n_hours: Also keep one checkpoint per this many hours, as TensorFlow
            does.
        when: `EverySteps`, `EveryMinutes` or `Overhead`, or a list in which any policy can trigger
            a save. By default every call saves.
        keep: Any of `EverySteps`, `EveryMinutes` and `Best`, which keep older checkpoints too. A
            checkpoint that a policy has kept stays kept under a later manager without that policy.
        blocking: If false, `save` returns once the values are copied, and writes in the background.
        overlap: Save in the background, and return before the large parameters and optimizer state
            are copied. The copy runs during the next forward and backward pass, and the next
            optimizer step waits for it. If other code changes those arrays in the meantime, the
            save is dropped with a warning, and later saves copy before they return.
        incremental: Link the files whose arrays have not changed, instead of writing them again.
        mirror: A second, safer location, to which saves are copied in the background. With a
            mirror, ranks do not need to share the run folder's disk.
        signals: After one of these signals, the next `save` saves, waits, calls the signal's
            previous handler, and exits the process.
        checkpoint_name: The prefix of the checkpoints' names.
        init_fn: Called by `restore_or_initialize` when there is nothing to restore.
        options: Rarely needed settings, for both saves and restores.
        on_save: Called with the `SaveReport` of each save that has become durable. For a background
            save it runs on that save's thread. An exception from it becomes a warning.
        harmless: Paths, patterns with `*`, and warning codes, in any mix. A path declares that the
            run does not depend on the values under it. Warnings about those values are dropped, as
            when one changes and is not saved or a restore overwrites its edit, and NaN in them does
            not count as divergence. A code, such as `"untracked-state"`, silences that warning and
            changes nothing else: with `"not-finite"`, the newest finite checkpoint is still kept.
            Both also apply to the `Checkpoint`'s own `write`, `save` and `restore`.
        checkpoint_interval: TensorFlow's `when`. Save once `step_counter` has grown by this much.
        step_counter: For `checkpoint_interval`, a variable that counts steps, or a function that
            returns the step.
        last_checkpoint_step: For `checkpoint_interval`, the step to count from until the first save
            or restore.

    Attributes:
        checkpoint: The `Checkpoint` that was passed in.
        restore_status: The status of the last `restore_or_initialize`.

    Raises:
        TypeError: `checkpoint` is not a `Checkpoint`, or a policy is of the wrong kind.
        ValueError: A count is out of range, or two arguments are mutually exclusive.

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
        step_counter: object = None,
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
        if checkpoint_interval is not None:
            if policies:
                raise ValueError("Pass when= or checkpoint_interval=, not both.")
            policies = (
                tf_spellings.StepInterval(step_counter, checkpoint_interval, last_checkpoint_step),
            )
        options = tf_spellings.own_options(options)
        check_format(options, incremental)
        ignored = HarmlessArgument(harmless)
        self.checkpoint, self.restore_status = checkpoint, RestoreStatus(checkpoint, None)
        self._init_fn, self._options = init_fn, options
        # The tiers, the mirror and the checks keep the scope that is current when they are created.
        warnings, saves = WarningScope(ignored), saves_of(checkpoint)
        with warnings.active():
            local = Tier(directory, checkpoint_name, kept, options)
            observer = Observer(weakref.ref(checkpoint), warnings, options)
            self._run = RunState.of(
                saves, local, mirror, observer, ignored, warnings, incremental=incremental
            )
            saves.start.record(checkpoint, local.path)
            self._flow = SaveFlow(
                checkpoint,
                self._run,
                policies,
                Preemption(signals),
                blocking=blocking,
                overlap=overlap,
                incremental=incremental,
                on_save=on_save,
            )

    def __repr__(self) -> str:
        flow, kept = self._flow, self._run.tiers.local.retention
        parts = [f"max_to_keep={kept.max_to_keep}"]
        if when := list(flow.timing.when):
            parts.append(f"when={when if when[1:] else when[0]!r}")
        if kept.policies:
            parts.append(f"keep={list(kept.policies)!r}")
        if not flow.blocking:
            parts.append("overlap=True" if flow.overlap.is_on else "blocking=False")
        if flow.last_report is not None:
            parts.append(f"last saved step {flow.last_report.step}")
        return printable(f"<CheckpointManager of {self.directory}: {', '.join(parts)}>")

    def _repr_html_(self) -> str:
        return display.html_table(repr(self)[1:-1], self.checkpoint)

    @property
    def directory(self) -> str:
        """The run folder's absolute path."""
        return self._run.tiers.local.path

    @property
    def run_id(self) -> str | None:
        """The run's id, or `None` before `restore_or_initialize` or a first save.

        Once the run has a checkpoint, the id stays the same after restarts and moves.
        """
        return self._run.lineage.run if self._run.attempt.is_settled else None

    @property
    def checkpoints(self) -> list[str]:
        """The run's checkpoints in the run folder, oldest first, except those known to be damaged.

        Until the objects have been saved or restored, the list covers all runs in the folder.
        """
        with self._run.warnings.active():
            listing = self._run.own_part(_warn_of_damage(self._run.tiers.local.listing()))
        return [entry.path for entry in listing.valid]

    @property
    def latest_checkpoint(self) -> str | None:
        """The checkpoint that `restore_or_initialize` would try first, or `None` for a new run."""
        with self._run.warnings.active():
            listing = self._run.select(_warn_of_damage(self._run.tiers.listing()))
            if (latest := listing.latest()) is not None:
                scanning.warn_of_fork(listing, latest)
                return latest.path
            for tier in self._run.tiers if self._run.tiers.is_first_rank else ():
                tier.warn_of_other_names()
        return None

    @property
    def best_checkpoint(self) -> str | None:
        """The best checkpoint by the first `Best` policy in `keep`, or `None` if there is none."""
        policies = self._run.tiers.local.retention.policies
        policy = next((policy for policy in policies if isinstance(policy, Best)), None)
        with self._run.warnings.active():
            valid = self._run.select(_warn_of_damage(self._run.tiers.listing())).valid
        local = {entry.save_id for entry in valid if not entry.tier}
        valid = [entry for entry in valid if not (entry.tier and entry.save_id in local)]
        ranked = policy.spare(list(map(as_saved, valid))) if policy else []
        return valid[ranked[0]].path if ranked else None

    @property
    def last_save(self) -> SaveReport | None:
        """The report of this manager's last finished save, or `None` if no save has finished."""
        return self._flow.last_report

    @property
    def resume_check(self) -> ResumeCheck:
        """Whether the steps since the last restore equal those that the interrupted job had run.

        The verdict is updated as the run repeats those steps. Each rank checks its own state.
        """
        return self._run.monitor.result

    @property
    def mirror_status(self) -> MirrorStatus | None:
        """How far the mirror is behind the last save, or `None` if there is no mirror."""
        return self._run.tiers.mirror_status

    @property
    def preempted(self) -> bool:
        """Whether one of `signals` has arrived, or `preempt` was called, so that `save` will exit.

        In a distributed job the value is the same on all ranks. They learn about any rank's signal
        in one of their next calls to `should_save` or `save`. Reading the value never waits for
        other ranks.
        """
        return self._flow.is_preempted

    @property
    def checkpoint_interval(self) -> int | None:
        """The `checkpoint_interval` that was passed in, or `None`."""
        return None if self._flow.interval is None else self._flow.interval.interval

    @never_traced
    def should_save(self, step: SupportsIndex | None = None) -> bool:
        """Whether `save(step)` would save now."""
        return self._flow.should_save(None if step is None else whole_number("step", step))

    @traced_as_op(lambda self, *_, **__: self.checkpoint)
    @tf_spellings.keywords(checkpoint_number="step")
    def save(
        self,
        step: SupportsIndex | None = None,
        *,
        metrics: Mapping[str, object] | None = None,
        force: bool = False,
        metadata: Mapping[Any, object] | None = None,
        session: object = None,
        check_interval: bool = True,
        options: CheckpointOptions | None = None,
    ) -> str | None:
        """Save if a save is due, and prune old checkpoints once the save is durable.

        Args:
            step: The number in the checkpoint's name. By default, the highest number in the run
                folder plus one. It may be any framework's variable or tensor.
            metrics: Numbers or 0-d arrays by name. They are read only if this call saves. Saving
                the last step again keeps its metrics, if the weights have not changed.
            force: Save regardless of `when`.
            metadata: Plain values to store beside the state.
            session: In TensorFlow's graph mode, the session, if it is not the default one.
            check_interval: Passing false is TensorFlow's form of `force`. With a
                `checkpoint_interval`, the call still does not save if `step_counter` has not
                changed.
            options: Only `enable_async` applies to this save. All other options are the manager's.

        Returns:
            The checkpoint's path, or `None` if no save is due. If the usual name belongs to a
            checkpoint that must be kept, such as another run's, the name is `ckpt-alt<tag>-<step>`.

        Raises:
            SystemExit: One of `signals` has arrived. If the state is now durable, in the mirror
                too, the exit status is 128 plus the signal's number. Otherwise it is 1, after a
                traceback.

        Examples:
            >>> when = keepstep.policies.EverySteps(100)
            >>> ckpt = keepstep.Checkpoint(seed=1)
            >>> manager = keepstep.CheckpointManager(ckpt, "runs/a", when=when)
            >>> print(manager.save(7))
            None
            >>> manager.save(7, metrics={"loss": 0.25}, force=True)
            '.../runs/a/ckpt-7'
        """
        with use_session(session):
            number = None if step is None else whole_number("step", step)
            flow = self._flow
            if not check_interval:
                force = force or flow.interval is None or flow.interval.has_moved()
            if options is not None:
                alone = flow.is_single_rank
                options = tf_spellings.options_of_save(options, self._options, alone=alone)
            return flow.save_if_due(number, force, metrics, metadata, options or self._options)

    def preempt(self) -> None:
        """Make the next `save` call save, wait, and exit with the status of SIGTERM, which is 143.

        Any thread may call this, such as one that watches for a cloud's notice of eviction. In a
        distributed job, a call on one rank stops all ranks.

        Examples:
            >>> manager = keepstep.CheckpointManager(keepstep.Checkpoint(seed=1), "runs/a")
            >>> manager.preempt()
            >>> try:
            ...     manager.save(7)
            ... except SystemExit as leaving:
            ...     print(leaving.code, manager.latest_checkpoint)
            143 .../runs/a/ckpt-7
        """
        self._flow.preemption.request(REQUESTED)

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
        """Restore the newest intact checkpoint, or call `init_fn` if the run is new.

        `run_id` chooses between runs that share the folder, and later restarts follow that choice.
        The other arguments are those of `Checkpoint.restore`.

        Damaged checkpoints are skipped with a warning. Any other error is raised, so a run never
        starts from scratch by accident. Parameters that the run had frozen or unfrozen are frozen
        or unfrozen again. With a mirror, the manager takes the newest checkpoint in either
        location, and raises if the mirror cannot be reached.

        The global RNG states are restored too, even if no `RandomState` is tracked. Pass
        `keep_live="rng"` to keep the live ones.

        Returns:
            The path that was restored, or `None` if there are no checkpoints.

        Raises:
            CorruptError: There are checkpoints, and all are damaged.
            KeepstepError: The folder holds several runs, and the last one saved is behind another.
            NotFoundError: No checkpoint has that `run_id`.

        Examples:
            >>> manager = keepstep.CheckpointManager(keepstep.Checkpoint(seed=1), "runs/a")
            >>> print(manager.restore_or_initialize())
            None
            >>> manager.save(7) == manager.restore_or_initialize()
            True
        """
        rules = Rules(partial, rename, transform, cast, keep_live, resize)
        return self._resume(self._path_restorer(rules, options), run_id)

    @never_traced
    @warnings_raised_last()
    def rollback(self, *, before: SupportsIndex | None = None, **as_restore: Any) -> str:
        """Restore the newest checkpoint that is finite and intact, and return its path.

        Nothing is deleted. A restart continues from that checkpoint too, even if the job dies
        before it saves again. The next save becomes the run's latest, whatever its step.

        Args:
            before: Consider only checkpoints whose step is below this number.
            **as_restore: The keywords of `Checkpoint.restore`.

        Raises:
            NotFoundError: There is no such checkpoint. Nothing has changed.
            CorruptError: There are such checkpoints, and all are damaged.

        Examples:
            >>> ckpt = keepstep.Checkpoint(step=0)
            >>> manager = keepstep.CheckpointManager(ckpt, "runs/a")
            >>> for ckpt.step in (10, 20, 30):
            ...     path = manager.save(ckpt.step)
            >>> manager.rollback(before=30), ckpt.step
            ('.../runs/a/ckpt-20', 20)
        """
        options = as_restore.pop("options", None)
        restore = self._entry_restorer(self._path_restorer(Rules(**as_restore), options))
        limit = None if before is None else whole_number("before", before)
        background.wait_for(self.directory)
        with self._run.warnings.active():
            restored = resuming.restore_finite(self._run, limit, restore)
            self._run.check_resume()
            self._flow.timing.record_restore()
        return restored.path

    def wait(self) -> None:
        """Wait until a background save is durable and pruning has finished, and raise its error."""
        with self._run.warnings.active():
            self._flow.wait()

    def wait_for_copy(self) -> None:
        """With `overlap=True`, wait until the last save no longer needs the live arrays.

        A PyTorch optimizer's step waits automatically, unless it is compiled. Call this method
        before any other code writes to parameters or optimizer state, or donates them on an
        accelerator.

        Examples:
            >>> model = torch.nn.Linear(256, 256)
            >>> ckpt = keepstep.Checkpoint(model=model)
            >>> with keepstep.CheckpointManager(ckpt, "runs/a", overlap=True) as manager:
            ...     path = manager.save(1)
            ...     manager.wait_for_copy()
            ...     model.reset_parameters()
        """
        self._flow.queue.wait_for_copy()

    def wait_for_mirror(self) -> None:
        """Wait until the last save is in the mirror, regardless of the mirror's `when`.

        Raises:
            OSError: The copy has not succeeded within the mirror's `retry_seconds`.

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
        """Wait for saves and the mirror, free staging memory, and restore the signal handlers."""
        try:
            self.wait()
        finally:
            with self._run.warnings.active():
                self._flow.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @warnings_raised_last()
    def _resume(self, restore: RestorePath, run_id: str | None) -> str | None:
        """Implement `restore_or_initialize`. `restore` restores one checkpoint, given its path."""
        with self._run.warnings.active():
            self._flow.timing.watch_ranks()
            saves_of(self.checkpoint).start.record_again(self.checkpoint)
            background.wait_for(self.directory)
            self._run.monitor.record_start()
            restored = resuming.restore_latest(self._run, run_id, self._entry_restorer(restore))
            if restored is None:
                self.restore_status = RestoreStatus(self.checkpoint, None)
                if self._init_fn is not None:
                    self._init_fn()
            else:
                global_rngs.resume(saves_of(self.checkpoint))
                self._run.check_resume()
            self._flow.timing.record_restore()
        return None if restored is None else restored.path

    def _path_restorer(self, rules: Rules, options: CheckpointOptions | None) -> RestorePath:
        """Return a function that restores a path into the manager's objects, as a resume."""
        arguments = rules, tf_spellings.own_options(options) or self._options
        warnings = self._run.warnings
        return lambda path: restore_into(
            self.checkpoint, path, *arguments, resuming=True, warnings=warnings
        )

    def _entry_restorer(self, restore_path: RestorePath) -> resuming.Restore:
        """Wrap `restore_path` so that it takes a listed checkpoint, local or in the mirror."""

        def restore(entry: RunEntry) -> None:
            with self._run.tiers.reach(entry) as path:
                self.restore_status = restore_path(path)
            if self._flow.interval is not None:
                self._flow.interval.start_again()

        return restore


def _warn_of_damage(listing: Listing) -> Listing:
    scanning.warn_of_damage(listing.checkpoints)
    return listing


def parts_of(manager: CheckpointManager) -> tuple[RunState, SaveFlow]:
    """Return a manager's run and the flow of its saves."""
    return manager._run, manager._flow


@warnings_raised_last()
def restore_again(manager: CheckpointManager, how: Rules | Callable[[str], RestoreStatus]) -> None:
    """Restore the checkpoint that the run last saved or restored, within the same attempt.

    `how` has the rules of that restore, or is a function that restores the checkpoint at a path.
    """
    restore = manager._path_restorer(how, None) if isinstance(how, Rules) else how
    run = manager._run
    manager.wait()
    with run.warnings.active():
        entries, last = run.scan(rescan_mirror=False).valid, run.attempt.last
        assert last is not None
        if not (found := [entry for entry in entries if entry.save_id == last.save_id]):
            raise NotFoundError(
                f"The checkpoint of step {last.step} has gone from {manager.directory} since it "
                "was restored. If another job has continued the run, start this one again."
            )
        with run.restoring():
            manager._entry_restorer(restore)(min(found, key=lambda entry: entry.tier))
