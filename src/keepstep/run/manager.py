"""`CheckpointManager`: when to save, what to keep, and how to resume."""

import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, SupportsIndex

from keepstep.checkpoint import background, catalog
from keepstep.checkpoint.checkpoint import Checkpoint, restore_into, save_counted, saves_of
from keepstep.checkpoint.saving import Request
from keepstep.checkpoint.status import RestoreStatus
from keepstep.errors import CorruptError, warn
from keepstep.formats.native.incremental import Baseline
from keepstep.formats.native.reader import Folder, State
from keepstep.match.rules import Rename, Rules, Transform
from keepstep.options import CheckpointOptions
from keepstep.policies import Best, EverySteps, Keep, Moment, When
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.run.folder import RunFolder
from keepstep.run.preemption import Preemption
from keepstep.run.team import Team
from keepstep.storage.locate import Location, locate


class CheckpointManager:
    """Keeps the checkpoints of one run in a folder, as `ckpt-<step>`.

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
        self._format = options.format if options else "keepstep"
        if self._format not in ("keepstep", "tensorflow"):
            raise ValueError(
                f"A manager cannot keep a run in the {self._format} format, which holds less than "
                "a run's state. Pass those options to Checkpoint.write."
            )
        if incremental and self._format != "keepstep":
            raise ValueError("incremental=True needs keepstep's own format.")
        self.checkpoint, self.restore_status = checkpoint, RestoreStatus(checkpoint, None)
        self._run = RunFolder(*locate(directory, options), checkpoint_name)
        self._max_to_keep, self._when, self._blocking = max_to_keep, when, blocking
        self._init_fn, self._options = init_fn, options
        self._baseline = Baseline(self._run.store) if incremental else None
        self._calls, self._since = 0, time.monotonic()
        self._cost: float | None = None
        self._last_metrics: dict[int, dict[str, float]] = {}
        self._team = Team(self._run, options)
        self._preemption = Preemption(signals)
        self._signal: int | None = None  # One that any rank has had, once all know of it.

    @property
    def directory(self) -> str:
        """The run folder's absolute path."""
        return self._run.path

    @property
    def checkpoints(self) -> list[str]:
        """The committed checkpoints, oldest first, without those known to be damaged."""
        return [folder.path for folder in self._sound(strict=False)]

    @property
    def latest_checkpoint(self) -> str | None:
        """The one that was saved last, whatever its step. `None` only if the run is new."""
        sound = self._sound(strict=True)
        return sound[-1].path if sound else None

    @property
    def best_checkpoint(self) -> str | None:
        """The best one by the first `Best` in `keep`, or `None` if there is no such one."""
        policy = next((policy for policy in self._keep if isinstance(policy, Best)), None)
        sound = self._sound(strict=False)
        ranked = policy.spare(self._run.saved(sound)) if policy else []
        return sound[ranked[0]].path if ranked else None

    def should_save(self, step: SupportsIndex | None = None) -> bool:
        """Whether `save(step)` would save now."""
        return self._poll(self._due(step))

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
            SystemExit: One of `signals` has come, and the state is now durable.
        """
        due = self._poll(force or self._due(step))
        self._calls += 1
        saves, began = saves_of(self.checkpoint), time.monotonic()
        if due or (not saves.busy and self._team.alone):  # Ranks must all raise at one step.
            self._collect()
        if not due:
            return None
        number = (
            self._team.decide("numbering a save", self._run.next_number)
            if step is None
            else _whole("step", step)
        )
        # A run often ends by saving its last step once more, which must not unseat the best.
        numbers = self._last_metrics.get(number, {}) | _numbers(metrics or {})
        request = self._request(number, numbers, metadata)
        request.session = session
        save_counted(self.checkpoint, request, blocking=self._blocking)
        self._last_metrics = {number: numbers}
        self._since = time.monotonic()
        self._cost = self._since - began
        if self._preemption.catches:
            self._poll(False)
        if self._signal is not None:
            saves.wait()
            self._preemption.received, self._signal = self._signal, None
            self._preemption.exit()
        return request.path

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
        while True:
            ordered = self._team.ordered_for_all()
            try:
                path = self._restore_newest(ordered, rules, options or self._options)
                break
            except FileNotFoundError:
                if (
                    ordered == self._team.ordered_for_all()
                ):  # Otherwise another process has pruned it.
                    raise
        if path is None:
            self._team.decide("starting a run", self._run.warn_of_strangers)
            self.restore_status = RestoreStatus(self.checkpoint, None)
            if self._init_fn is not None:
                self._init_fn()
        self._since = time.monotonic()
        return path

    def wait(self) -> None:
        """Wait until a background save is durable and pruned after, and raise its error."""
        self.checkpoint.wait()

    def close(self) -> None:
        """Wait, free the staging buffer, and put back the earlier signal handlers."""
        try:
            self.wait()
        finally:
            saves_of(self.checkpoint).free()
            self._preemption.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _due(self, step: SupportsIndex | None) -> bool:
        if self._when is None:
            return True
        count = self._calls + 1 if step is None else _whole("step", step)
        busy = saves_of(self.checkpoint).busy
        return self._when.due(Moment(count, time.monotonic() - self._since, self._cost, busy))

    def _poll(self, due: bool) -> bool:
        """Whether to save now. Ranks are asked only if clocks or signals could set them apart."""
        if self._preemption.catches or not isinstance(self._when, EverySteps | None):
            due, self._signal = self._team.poll(due, self._preemption.received)
        return due or self._signal is not None

    def _sound(self, *, strict: bool) -> list[Folder]:
        ordered = self._team.ordered()
        sound = self._run.sound(catalog.sound(ordered))
        if strict and ordered and not sound:
            raise catalog.all_damaged(self.directory, list(map(self._run.fault_of, ordered)))
        return sound

    def _collect(self) -> None:
        """Raise the last background save's error, unless that would cost a final save."""
        try:
            self.wait()
        except Exception as error:
            if self._signal is None:
                raise
            warn(f"The last background save failed ({error}). Saving once more before exiting.")

    def _request(
        self, step: int, metrics: dict[str, float], metadata: Mapping[Any, Any] | None
    ) -> Request:
        store, path = self._run.store, self._run.path_of(step)
        request = Request(store, path, self._options, metadata, 0, step, metrics, self._baseline)
        request.check = partial(self._run.check_free, path, self._format)
        request.around = partial(self._housekeeping, path)
        return request

    @contextmanager
    def _housekeeping(self, path: str, rendezvous: Rendezvous) -> Iterator[None]:
        if rendezvous.rank == 0:
            sound = self._run.sweep()  # First, since litter may be what fills the disk.
            if self._baseline is not None:
                own = [folder.path for folder in sound if not self._run.store.is_alias(folder.path)]
                self._baseline.path = own[-1] if own else None
        yield
        if rendezvous.rank == 0:
            self._run.prune(self._max_to_keep, self._keep, path)
        if self._options and self._options.io_device:
            self._team.ordered_for_all(rendezvous)

    def _restore_newest(
        self, ordered: list[Folder], rules: Rules, options: CheckpointOptions | None
    ) -> str | None:
        faults: list[str] = []
        for folder in reversed(ordered):
            fault = folder.fault
            if folder.state is State.COMMITTED:
                try:
                    self.restore_status = restore_into(
                        self.checkpoint, folder.path, rules, options, verify_pending=True
                    )
                except CorruptError as error:
                    fault = str(error)
                else:
                    self._run.note_damage(folder, None)
                    self._last_metrics = {
                        s.step: dict(s.metrics) for s in self._run.saved([folder])
                    }
                    for passed in faults:
                        warn(f"Resuming from {folder.path}, since a newer one is damaged. {passed}")
                    catalog.sound(ordered[: ordered.index(folder)])
                    return folder.path
            self._run.note_damage(folder, fault)
            faults.append(fault)
        if faults:
            raise catalog.all_damaged(self.directory, faults)
        return None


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
