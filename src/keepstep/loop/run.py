"""`Run`, the public API for a training loop of one's own. `loops.py` runs the loops."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any, SupportsIndex, TypeVar, cast

from keepstep.checkpoint import display
from keepstep.checkpoint.checkpoint import Checkpoint
from keepstep.graph import registry
from keepstep.graph.whole_numbers import whole_number
from keepstep.loop import advice, gradients, position
from keepstep.loop.iterators import Loop
from keepstep.loop.loops import Loops
from keepstep.loop.position import Position
from keepstep.loop.replaying import Replay, is_data
from keepstep.loop.saving import Saving
from keepstep.run.checkpointing import MANAGER_KEYWORDS, Checkpointing
from keepstep.run.manager import CheckpointManager, parts_of
from keepstep.runtime.errors import printable
from keepstep.storage.locate import Location

Batch = TypeVar("Batch")

_OWN_ENTRIES = {position.NAME, gradients.NAME}
# Someone who passes one of these directly means the setting, and must not get a tracked value.
_MISPLACED = (MANAGER_KEYWORDS - {"options"}) | {"partial", "keep_live"}


class Run:
    """A training run whose loops save as they go, and continue exactly after a restart.

    Creating it restores the latest checkpoint in `directory`, if there is one. By default it saves
    in the background after the first step, and then at most once a minute and for at most 1% of
    the training time. While a loop runs, SIGTERM and Ctrl-C finish the step and save first. In a
    distributed job, every rank runs the same code.

    Args:
        directory: The run folder, or a bucket's URL.
        checkpointing: The keywords of `CheckpointManager` and of its `restore_or_initialize`.
        **named: The objects to track, as for `Checkpoint`. They are attributes of the run. Numbers
            and JAX's values are replaced by a restore, so use them as in `run.params`.

    Raises:
        ValueError: A name is one of the class's own, such as `step`.
        TypeError: `checkpointing` has an unknown keyword.

    Examples:
        >>> run = keepstep.Run("runs/a", total=0)
        >>> for epoch in run.epochs(2):
        ...     for number in run.batches([1, 2, 3]):
        ...         run.total += number
        >>> again = keepstep.Run("runs/a", total=0)
        >>> again.epoch, again.step, again.total
        (2, 6, 12)
    """

    __slots__ = ("__weakref__", "_loops", "_manager", "_position", "_replay", "_saving", "_tracked")

    def __init__(
        self,
        directory: Location,
        *,
        checkpointing: Mapping[str, Any] | None = None,
        **named: object,
    ) -> None:
        keywords = Checkpointing({"blocking": False, **(checkpointing or {})}, "a Run")
        for name, value in named.items():
            _check_name(name)
            if registry.knows(type(value)):  # Its adapter may refuse it, as for an old version.
                registry.resolve(value, name)
        self._position = Position()
        checkpoint = Checkpoint(**named, **{position.NAME: self._position})
        self._tracked = vars(checkpoint)
        self._manager = keywords.manager(checkpoint, directory, first_step=1)
        state = parts_of(self._manager)[0]
        self._replay = Replay(self._manager, self._position, keywords.for_restore)
        self._saving = Saving(self._manager, self._position, self._replay, keywords)
        self._loops = Loops(self._manager, self._position, self._replay, self._saving)
        check = state.monitor.observer.variables
        advice.adapt(check, self._loops, self._position.sources, self._tracked)
        with keywords.explaining_errors():
            self._replay.resume()
        self._replay.begin_setup()

    def __getattr__(self, name: str) -> Any:
        if name not in Run.__slots__ and name in self._tracked:
            return self._tracked[name]
        raise AttributeError(f"This Run tracks nothing under the name {name!r}.")

    def __setattr__(self, name: str, value: object) -> None:
        if name in Run.__slots__:
            object.__setattr__(self, name, value)
            return
        is_new, was_none = name not in self._tracked, self._tracked.get(name) is None
        if is_new or name == position.NAME:
            _check_name(name)
        setattr(self._manager.checkpoint, name, value)
        if was_none and not is_data(value):
            if self._loops.is_running:
                _warn_of_late_object(self._manager, name)
        elif is_new and name not in self._position.facts.assigned:
            self._position.facts.assigned.append(name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._tracked} - _OWN_ENTRIES)

    def __repr__(self) -> str:
        return printable(
            f"<Run in {self._manager.directory}: epoch {self.epoch}, step {self.step}>"
        )

    def _repr_html_(self) -> str:
        return display.html_table(repr(self)[1:-1], self._manager.checkpoint, _OWN_ENTRIES)

    @property
    def manager(self) -> CheckpointManager:
        """The manager that saves and restores the run."""
        return self._manager

    @property
    def step(self) -> int:
        """How many steps or batches have finished since the run began."""
        shown = self._replay.shown_step
        return self._position.counters.step if shown is None else shown

    @property
    def epoch(self) -> int:
        """How many epochs have finished since the run began."""
        return self._position.counters.epoch

    def epochs(self, n: SupportsIndex) -> Loop[int]:
        """Loop over the numbers of the epochs that are left, until the run has had `n`.

        When the loop ends, also by a `break` between two steps, the run saves and waits.

        Examples:
            >>> list(keepstep.Run("runs/a").epochs(2))
            [0, 1]
            >>> list(keepstep.Run("runs/a").epochs(3))
            [2]
        """
        count = _count(n)
        return Loop(lambda: self._loops.epochs(count), lambda: max(count - self.epoch, 0))

    def batches(self, loader: Iterable[Batch]) -> Loop[Batch]:
        """Loop over a loader's batches, or over the rest of them after a resume. Each is a step.

        The loader can be any iterable. It is wrapped in a `ResumableLoader`.

        Examples:
            >>> run = keepstep.Run("runs/a")
            >>> [(run.step, batch) for batch in run.batches("ab")]
            [(0, 'a'), (1, 'b')]
        """
        if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
            raise TypeError(
                f"run.batches takes a loader or another iterable, not a {type(loader).__name__}. "
                "For a number of steps, use run.steps."
            )
        return Loop(lambda: self._loops.batches(loader), lambda: len(cast("Sized", loader)))

    def steps(self, n: SupportsIndex) -> Loop[int]:
        """Loop over step numbers until the run has had `n` steps, or inside an epoch for `n` steps.

        Examples:
            >>> list(keepstep.Run("runs/a").steps(3))
            [0, 1, 2]
            >>> list(keepstep.Run("runs/a").steps(5))
            [3, 4]
        """
        count = _count(n)
        return Loop(lambda: self._loops.steps(count), lambda: self._loops.steps_left(count))

    def log(self, /, **metrics: object) -> None:
        """Record metrics of the current step, for `keepstep log` and for `Best`.

        The values are numbers, or arrays with one element. This does not wait for a device.

        Examples:
            >>> run = keepstep.Run("runs/a", checkpointing={"keep": keepstep.policies.Best("loss")})
            >>> for epoch in run.epochs(3):
            ...     run.log(loss=[0.9, 0.2, 0.5][epoch])
            >>> run.manager.best_checkpoint
            '.../runs/a/ckpt-2'
        """
        if not self._replay.is_on:  # Replayed code has logged its metrics before.
            self._saving.metrics.log(self._loops.step_in_progress, metrics)

    def save(self) -> None:
        """Save as soon as the current step has finished. Outside a loop, save now and wait.

        Examples:
            >>> run = keepstep.Run("runs/a")
            >>> for step in run.steps(100):
            ...     if step == 6:
            ...         run.save()
            >>> run.manager.checkpoints
            ['.../runs/a/ckpt-1', '.../runs/a/ckpt-7', '.../runs/a/ckpt-100']
        """
        self._loops.save()


def _check_name(name: str) -> None:
    if name in _MISPLACED:
        raise ValueError(
            f"{name!r} is a setting, so pass it as checkpointing={{{name!r}: ...}}. To track an "
            "object, give it another name."
        )
    if name in ("step", "epoch"):
        raise ValueError(
            f"A Run counts run.{name} itself, so leave {name!r} out, or track yours under another "
            "name."
        )
    if hasattr(Run, name) or name in vars(Checkpoint) or name in _OWN_ENTRIES:
        raise ValueError(f"{name!r} is one of Run's own names. Track the object under another.")


def _warn_of_late_object(manager: CheckpointManager, name: str) -> None:
    parts_of(manager)[0].warnings.warn(
        "restored-late",
        f"run.{name} gets its first object inside a loop, so a resume has nothing to restore "
        "into. The next one that the script assigns would get the saved state, even if it is meant "
        f"to replace that. Pass a first one as {name}= when you create the Run, and replace it "
        f"whenever you like. If the script only creates it when it is missing, pass "
        f"harmless={[name]!r} to the manager.",
        paths=[name],
    )


def _count(n: SupportsIndex) -> int:
    if (count := whole_number("n", n)) < 0:
        raise ValueError(f"n must be at least 0, not {count}.")
    return count
