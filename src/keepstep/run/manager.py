"""`CheckpointManager`: when to save, what to keep, and how to resume."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from typing import Any, Self, SupportsIndex

from keepstep import job, tf_spellings
from keepstep.adapters.sessions import within
from keepstep.adapters.tracing import never_traced
from keepstep.audit.audit import Audit
from keepstep.catalog import scanning
from keepstep.catalog.listing import Listing
from keepstep.checkpoint.attributes import OverridableProperty
from keepstep.checkpoint.checkpoint import Checkpoint, restore_into, saves_of
from keepstep.checkpoint.saves import wait_for_all
from keepstep.checkpoint.status import RestoreStatus
from keepstep.errors import printable
from keepstep.formats.entries import RunEntry
from keepstep.graph.counts import whole_number
from keepstep.manifest.patterns import PathPatterns, Patterns
from keepstep.match.rules import Rename, Rules, Transform
from keepstep.options import CheckpointOptions
from keepstep.policies import Best, Keep, When
from keepstep.run import resuming
from keepstep.run.arguments import check_format, retention
from keepstep.run.folder import RunFolder
from keepstep.run.mirror.settings import Mirror, places_of
from keepstep.run.preemption import Preemption
from keepstep.run.save_calls import SaveCalls
from keepstep.saving.queue import SaveQueue
from keepstep.saving.report import MirrorStatus, SaveReport
from keepstep.storage import background
from keepstep.storage.locate import Location

# Restores the checkpoint at a path. A damaged one raises `CorruptError`, and changes nothing.
RestorePath = Callable[[str], RestoreStatus]


class CheckpointManager:
    """Keeps the checkpoints of one run in a folder, as `ckpt-<step>`.

    Use it in a `with` block, or call `close`. That is optional if saves are blocking, and there is
    no mirror and no signal to catch. In a distributed job, every rank makes one and calls the same
    methods.

    Args:
        checkpoint: The objects to save.
        directory: The run folder. The first save creates it.
        max_to_keep: How many of the latest checkpoints to keep. `None` keeps all.
        keep_checkpoint_every_n_hours: Also keep one for every so many hours, as TensorFlow does.
        when: `EverySteps`, `EveryMinutes` or `Overhead`. By default every call saves.
        keep: Any of `EverySteps`, `EveryMinutes` and `Best`, which spare older checkpoints.
        blocking: If false, `save` returns once the values are copied.
        overlap: Save in the background, and return before the large parameters and slots are
            copied. That goes on during the next forward and backward pass, and the next optimizer
            step waits for it. If other code changes them meanwhile, the save is dropped with a
            warning, and later ones copy first.
        incremental: Link the files whose arrays have not changed, rather than write them.
        mirror: A second, safer place, to which saves are copied in the background. With it, ranks
            need not share the run folder's disk.
        signals: After one of these, the next `save` saves, waits, and exits the process.
        checkpoint_name: What the folders' names begin with.
        init_fn: Called by `restore_or_initialize` when there is nothing to restore.
        options: Rarely needed settings, for saves and restores alike.
        on_save: Is given the `SaveReport` of each save that has become durable. For a background
            save it runs on that save's thread. If it raises, that becomes a warning.
        harmless: Paths, or patterns with `*`, that the run does not depend on. There is then no
            warning when one changes and is not saved, or when a restore overwrites its edit.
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
        when: When | None = None,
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
        self._keep = retention(max_to_keep, when, keep)
        if on_save is not None and not callable(on_save):
            raise TypeError(f"on_save= takes a function of a SaveReport, not {on_save!r}.")
        if keep_checkpoint_every_n_hours:
            self._keep += (tf_spellings.EveryHours(keep_checkpoint_every_n_hours),)
        self._interval = None
        if checkpoint_interval is not None:
            if when is not None:
                raise ValueError("Pass when= or checkpoint_interval=, not both.")
            when = self._interval = tf_spellings.StepInterval(
                step_counter, checkpoint_interval, last_checkpoint_step
            )
        options = tf_spellings.own_options(options)
        check_format(options, incremental)
        patterns = Patterns(harmless, "harmless")
        self.checkpoint, self.restore_status = checkpoint, RestoreStatus(checkpoint, None)
        self._run = RunFolder(directory, checkpoint_name, max_to_keep, self._keep, options)
        self._places = places_of(self._run, mirror, incremental, saves_of(checkpoint).restored_ids)
        self._init_fn, self._options = init_fn, options
        saves_of(checkpoint).start.record(checkpoint, self._run.path, patterns)
        self._calls = SaveCalls(
            self._run,
            self._places,
            when,
            Preemption(signals),
            Audit(patterns),
            blocking=blocking,
            overlap=overlap,
            incremental=incremental,
            on_save=on_save,
            options=options,
        )

    def __repr__(self) -> str:
        parts = [f"max_to_keep={self._run.max_to_keep}"]
        if self._calls.timing.when is not None:
            parts.append(f"when={self._calls.timing.when!r}")
        if self._keep:
            parts.append(f"keep={list(self._keep)!r}")
        if not self._calls.blocking:
            parts.append("overlap=True" if self._calls.overlap.is_on else "blocking=False")
        if self._calls.last_report is not None:
            parts.append(f"last saved step {self._calls.last_report.step}")
        return printable(f"<CheckpointManager of {self.directory}: {', '.join(parts)}>")

    @property
    def directory(self) -> str:
        """The run folder's absolute path."""
        return self._run.path

    @property
    def checkpoints(self) -> list[str]:
        """The run folder's checkpoints, oldest first, without those known to be damaged."""
        return [entry.path for entry in _warned_of(self._run.listing()).sound]

    @property
    def latest_checkpoint(self) -> str | None:
        """The one that was saved last, whatever its step. `None` only if the run is new."""
        latest = _warned_of(self._places.listing()).latest()
        return None if latest is None else latest.path

    @property
    def best_checkpoint(self) -> str | None:
        """The best one by the first `Best` in `keep`, or `None` if there is no such one."""
        policy = next((policy for policy in self._keep if isinstance(policy, Best)), None)
        sound = _warned_of(self._places.listing()).sound
        local = {entry.save_id for entry in sound if not entry.mirrored}
        sound = [entry for entry in sound if not (entry.mirrored and entry.save_id in local)]
        ranked = policy.spare(self._run.saved(sound)) if policy else []
        return sound[ranked[0]].path if ranked else None

    @OverridableProperty
    def last_save(self) -> SaveReport | None:
        """What this manager's last finished save cost, or `None` before there has been one."""
        return self._calls.last_report

    @OverridableProperty
    def mirror_status(self) -> MirrorStatus | None:
        """How far the mirror is behind, or `None` if there is none."""
        return self._places.status

    @OverridableProperty
    def preempted(self) -> bool:
        """Whether one of `signals` has come, so that `save` saves and then exits.

        In a distributed job it is the same on all ranks: they hear of any one's signal in
        one of their next calls to `should_save` or `save`. Reading it never waits for them.
        """
        return self._calls.is_preempted()

    @OverridableProperty
    def checkpoint_interval(self) -> int | None:
        """As given."""
        return None if self._interval is None else self._interval.interval

    @never_traced
    def should_save(self, step: SupportsIndex | None = None) -> bool:
        """Whether `save(step)` would save now."""
        return self._calls.is_due(
            self.checkpoint, None if step is None else whole_number("step", step)
        )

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
                Saving again the step that was last saved or restored keeps its metrics.
            force: Save whatever `when` says.
            metadata: Plain values to store beside the state.
            session: In TensorFlow's graph mode, the session, if it is not the default one.
            check_interval: If false, TensorFlow's `force`. With a `checkpoint_interval`, it still
                does not save where `step_counter` has not moved.
            options: For this save alone, `enable_async`. All others are the manager's.

        Returns:
            The checkpoint's path, or `None` if it is not time.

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
                options = tf_spellings.options_of_save(
                    options, self._options, alone=self._calls.is_alone
                )
            options = options or self._options
            return self._calls.save_if_due(
                self.checkpoint, number, force, metrics, metadata, options
            )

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
    ) -> str | None:
        """Restore the newest checkpoint that verifies, or call `init_fn` if the run is new.

        The arguments are those of `Checkpoint.restore`. Damaged checkpoints are passed over
        with a warning. Any other error is raised, so a run is never started afresh by accident.
        Parameters that the run had frozen or thawed come back so. With a mirror, it takes the
        newest in either place, and raises if the mirror cannot be reached.

        Returns:
            The path that was restored, or `None` if there are no checkpoints.

        Raises:
            CorruptError: There are checkpoints, and all are damaged.

        Examples:
            >>> manager = keepstep.CheckpointManager(keepstep.Checkpoint(seed=1), "runs/a")
            >>> print(manager.restore_or_initialize())
            None
            >>> manager.save(7) == manager.restore_or_initialize()
            True
        """
        rules = Rules(partial, rename, transform, cast, keep_live, resize)
        return self._resume(self._restorer(rules, options))

    @never_traced
    def rollback(self, *, before: SupportsIndex | None = None, **as_restore: Any) -> str:
        """Restore the newest finite checkpoint that verifies, and return its path.

        Nothing is deleted. The next save becomes the run's latest, whatever its step.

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
        earlier = saves_of(self.checkpoint).divergence.earlier
        harmless_nan = earlier.head.harmless_nan if earlier else []
        restored = resuming.restore_finite(self._places, limit, harmless_nan, restore)
        self._note_resume(restored)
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
        self._places.finish()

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
            with closing(self._calls.preemption):
                if not self._calls.has_left:
                    self._places.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _queue(self) -> SaveQueue:
        return self._calls.queue_of(self.checkpoint)

    def _resume(self, restore: RestorePath) -> str | None:
        saves_of(self.checkpoint).start.record_again(self.checkpoint)
        background.wait_for(self.directory)
        restored = resuming.restore_latest(self._places, self._noting(restore))
        self._note_resume(restored)
        if restored is None:
            job.decide(self._options, "starting a run", self._places.warn_before_fresh_start)
            self.restore_status = RestoreStatus(self.checkpoint, None)
            if self._init_fn is not None:
                self._init_fn()
                self._calls.timing.start_clock()
        return None if restored is None else restored.path

    def _note_resume(self, restored: RunEntry | None) -> None:
        saves = saves_of(self.checkpoint)
        saves.restored_order = max(saves.restored_order, self._places.note_resume(restored))
        self._calls.timing.note_restore()

    def _restorer(self, rules: Rules, options: CheckpointOptions | None) -> RestorePath:
        options = tf_spellings.own_options(options) or self._options
        return lambda path: restore_into(self.checkpoint, path, rules, options, resuming=True)

    def _noting(self, restore_path: RestorePath) -> resuming.Restore:
        def restore(entry: RunEntry) -> None:
            with self._places.reach(entry) as path:
                self.restore_status = restore_path(path)
            if self._interval is not None:
                self._interval.start_again()
            self._calls.last_metrics = {s.step: dict(s.metrics) for s in self._run.saved([entry])}

        return restore


def _warned_of(listing: Listing) -> Listing:
    scanning.warn_of_damage(listing.checkpoints)
    return listing


@contextmanager
def reach_named(manager: CheckpointManager, name: str) -> Iterator[str | None]:
    """On all ranks: a path from which to restore the run's checkpoint of a name, wherever it is."""
    named = [entry for entry in manager._places.scan(afresh=False).sound if entry.name == name]
    with manager._places.reach(named[-1]) if named else nullcontext() as path:
        yield path


def resume_with(manager: CheckpointManager, restore: RestorePath) -> str | None:
    """`restore_or_initialize`, for a trainer that has its own way to restore one checkpoint."""
    return manager._resume(restore)


def record_settings(manager: CheckpointManager, root: object) -> None:
    """Have the manager's saves name the settings under `root` that change from now on."""
    manager._calls.audit.settings.record(root)
