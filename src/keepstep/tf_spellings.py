"""Support for the argument names, options and policies of programs written for `tf.train`.

Nothing here imports TensorFlow. `docs/tensorflow.md` has the table of names.
"""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ParamSpec, TypeVar

import numpy as np

from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter, Fill
from keepstep.graph.whole_numbers import whole_number
from keepstep.options import CheckpointOptions
from keepstep.policies import Moment, Saved
from keepstep.runtime.errors import UnsupportedError

P = ParamSpec("P")
T = TypeVar("T")

_TENSORFLOW_OPTIONS = (
    "enable_async",
    "experimental_io_device",
    "experimental_sharding_callback",
    "experimental_skip_slot_variables",
    "experimental_write_callbacks",
)


def keywords(**ours_by_theirs: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a function also accept TensorFlow's names for its keyword arguments.

    For example, with `@keywords(save_path="path")`, a caller's `save_path=` is passed as `path=`.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            for theirs, ours in ours_by_theirs.items():
                if theirs in kwargs and ours in kwargs:
                    raise TypeError(f"Pass {ours}= or {theirs}=, not both. They are the same.")
                if theirs in kwargs:
                    kwargs[ours] = kwargs.pop(theirs)
            return function(*args, **kwargs)

        vars(wrapper)["tensorflow_keywords"] = ours_by_theirs
        return wrapper

    return decorate


def own_options(options: Any) -> CheckpointOptions | None:
    """Convert a `tf.train.CheckpointOptions`. keepstep's options and `None` pass unchanged."""
    if options is None or isinstance(options, CheckpointOptions):
        return options
    if not hasattr(options, "experimental_io_device"):
        raise TypeError(f"options= takes a keepstep.CheckpointOptions, not {options!r}.")
    device = options.experimental_io_device or ""
    if "/job:" in device and "/job:localhost" not in device:
        raise UnsupportedError(
            f"CheckpointOptions(experimental_io_device={device!r}) names another job, through "
            "which keepstep cannot read or write. Use '/job:localhost', or a shared folder."
        )
    return CheckpointOptions(**{name: getattr(options, name) for name in _TENSORFLOW_OPTIONS})


def options_of_save(
    given: object, managers: CheckpointOptions | None, *, alone: bool
) -> CheckpointOptions | None:
    """Combine the options `given` to a single save with `managers`, the manager's own options.

    A single save may only set `enable_async`. All other options hold for the whole run.

    Args:
        alone: Whether the world size is 1, so that `io_device` makes no difference.
    """
    own, plain = own_options(given), CheckpointOptions()
    if own is None:
        return managers
    shared = managers or plain
    rest = replace(own, enable_async=False, io_device=None if alone else own.io_device)
    if rest != plain and replace(own, enable_async=shared.enable_async) != shared:
        raise ValueError(
            "A single save can only choose enable_async. Give the other CheckpointOptions to the "
            "CheckpointManager, since they hold for the whole run."
        )
    return replace(shared, enable_async=own.enable_async or shared.enable_async)


class _Untracked:
    """The base of `Trackable` in a program without TensorFlow. `object` could not be replaced."""

    def _after_assignment(self, name: str) -> None:
        """Do nothing, since no restore of TensorFlow's can be waiting for the attribute."""


class Trackable(_Untracked):
    """The base of `Checkpoint`. TensorFlow's adapters make it derive from TensorFlow's own class.

    TensorFlow's utilities accept only instances of that class, which cannot be a base from the
    start, since keepstep does not import TensorFlow.
    """


class TemplateObjects(dict[str, Any]):
    """What `list_objects` returns for a TF1 template. Iterating it gives what TensorFlow's does.

    That is the template and then the objects below it, and not their paths.
    """

    def __init__(self, template: object, by_path: dict[str, Any]) -> None:
        super().__init__(by_path)
        self._template = template

    def __iter__(self) -> Iterator[Any]:
        return iter([self._template, *self.values()])


def is_template(obj: object) -> bool:
    """Whether an object comes from `tf.compat.v1.make_template`."""
    return "tensorflow.python.ops.template.Template" in registry.mro_names(type(obj))


class SaveCounter(int):
    """An `int` that has `numpy()` and that a session can fetch, like TensorFlow's variable."""

    __slots__ = ()

    def numpy(self) -> np.int64:
        """The count as a NumPy number."""
        return np.int64(self)


class StepInterval:
    """The policy for `checkpoint_interval`: save when a counter has advanced by the interval."""

    def __init__(self, counter: Any, interval: int, last: int | None) -> None:
        if not (callable(counter) or _changes_in_place(counter)):
            raise ValueError(
                "checkpoint_interval needs a step_counter that counts on in place, such as a "
                f"tf.Variable, and not {counter!r}. For a number, pass a function that returns it, "
                "as in step_counter=lambda: ckpt.step."
            )
        self._counter, self.interval = counter, whole_number("checkpoint_interval", interval)
        self._last = None if last is None else whole_number("last_checkpoint_step", last)

    def __repr__(self) -> str:
        return f"every {self.interval} of step_counter"

    def due(self, moment: Moment) -> bool:
        return self._last is None or self._step() >= self._last + max(self.interval, 1)

    def has_moved(self) -> bool:
        """Whether the counter has changed since the last save or restore."""
        return self._step() != self._last

    def start_again(self) -> None:
        """Start the next interval at the counter's current value."""
        self._last = self._step()

    def _step(self) -> int:
        is_variable = _changes_in_place(self._counter)
        return whole_number("step_counter", self._counter if is_variable else self._counter())


def _changes_in_place(counter: object) -> bool:
    """Whether a counter is an array that is updated in place, such as a `tf.Variable`."""
    adapter = registry.adapter_for_class(type(counter))
    return isinstance(adapter, ArrayAdapter) and adapter.view(counter).fill is not Fill.REPLACE


@dataclass(frozen=True)
class EveryHours:
    """The policy for `keep_checkpoint_every_n_hours`.

    Unlike `EveryMinutes`, it counts from the manager's creation and so does not keep the first
    save. If the run has checkpoints from before that, it counts from the oldest of them, so that
    the checkpoints that an earlier process kept are not pruned.
    """

    hours: float
    began: float = field(default_factory=time.time, repr=False)

    def __post_init__(self) -> None:
        if not self.hours > 0:
            raise ValueError(f"keep_checkpoint_every_n_hours must be above 0, not {self.hours!r}.")

    def spare(self, saved: Sequence[Saved]) -> list[int]:
        kept: list[int] = []
        for index, one in enumerate(saved):
            last = saved[kept[-1]].time if kept else self.began
            if one.time - last >= self.hours * 3600 or (not kept and one.time < self.began):
                kept.append(index)
        return kept
