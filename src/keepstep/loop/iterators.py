"""The objects that `Run.epochs`, `Run.batches` and `Run.steps` return."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, Self, TypeVar

from keepstep.loop import callers
from keepstep.runtime.signals import SAVED
from keepstep.runtime.warnings import WarningScope

Item = TypeVar("Item")

_REMEDIES = {
    "enumerate": "Put enumerate directly around the loop, as in "
    "tqdm(enumerate(run.batches(data))).",
    "zip": "Pass each of the other iterables through run.batches too, or index them by "
    "run.step or run.epoch.",
    "islice": "Loop over enumerate(run.batches(data)), and break after the last batch that you "
    "want.",
}


class Resumed(NamedTuple):
    """What a loop's generator yields first if it continues after some iterations."""

    iterations: int
    warnings: WarningScope


class Loop(Generic[Item]):
    """An iterable with a length, for progress bars. A `for` statement holds its only iterator.

    So leaving the statement closes the loop at once, even if the script keeps this object.
    """

    def __init__(self, items: Callable[[], Iterator[Any]], length: Callable[[], int]) -> None:
        self._items, self._length = items, length
        self._kept: Iterator[Item] | None = None

    def __iter__(self) -> Iterator[Item]:
        return self._kept or _Iterator(self._items())

    def __next__(self) -> Item:
        self._kept = iter(self)
        return next(self._kept)

    def __len__(self) -> int:
        return self._length()


class _Iterator(Generic[Item]):
    """Yields a generator's items. After a resume it first brings an `enumerate` up to date."""

    # Whether `enumerate` is being advanced. The loops inside a `zip` all have to know.
    _is_counting = False

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if _Iterator._is_counting:
            return None
        try:
            item = next(self._items)
        except KeyboardInterrupt as interrupt:
            if interrupt.args == (SAVED,):  # keepstep's own frames would only hide the message.
                raise interrupt.with_traceback(None) from None
            raise
        if type(item) is not Resumed:
            return item
        self._advance_wrappers(item)
        return next(self._items)

    def _advance_wrappers(self, resumed: Resumed) -> None:
        """Make `enumerate` count on from the saved step, since loops use that to accumulate.

        An `enumerate` reads its count after it has fetched an item, which it is doing now.
        """
        counters, others = callers.wrappers_around(self, lambda it: type(it) is _Iterator)
        _Iterator._is_counting = True
        try:
            for counter in counters:
                for _ in range(resumed.iterations):
                    next(counter)
        finally:
            _Iterator._is_counting = False
        for name in others:
            resumed.warnings.warn(
                "loop-restarts",
                f"The loop continues after {resumed.iterations:,} iterations, but the {name}() "
                f"around it starts from its beginning. {_REMEDIES[name]}",
            )
