"""Where an iterable keeps its own state, and whether that state is known to be complete."""

from collections.abc import Iterable, Iterator
from typing import Any

from keepstep.adapters.python.objects import has_get_state, has_state_dict
from keepstep.data import private


class StateAccessor:
    """The `state_dict` of an iterable, or of the dataset inside it.

    Attributes:
        complete: Whether the state is known to lead to exactly the next batch.
        loses: What it is known to leave out, if anything.
    """

    # Whether one epoch goes on from the state in which the last has left it.
    carries_over = True
    # Whether the state is saved also when it is not going to be used, to leave users the choice.
    is_small = True

    def __init__(self, holder: Any) -> None:
        self.holder, self.is_complete, self.omits = holder, False, ""

    def get_state(self) -> Any:
        """The state now."""
        return self.holder.state_dict()

    def set_state(self, state: Any) -> None:
        """Have the next pass go on from a state."""
        self.holder.load_state_dict(state)

    def rewind(self) -> None:
        """Have the next pass begin at the beginning, if the keeper does not carry over."""

    def iterate(self, iterable: Iterable[Any], epoch: int) -> Iterator[Any]:
        """Begin a pass."""
        return iter(iterable)

    def starts_reproducibly(self, epoch: int) -> bool:
        """Whether an epoch is known to begin as it did in the saved run."""
        return not self.carries_over


class HuggingFaceAccessor(StateAccessor):
    """A stream of `datasets`. Its epochs follow from their number alone."""

    carries_over = False

    def __init__(self, holder: Any) -> None:
        super().__init__(holder)
        if private.has_shuffle_buffer(holder):
            self.omits = "the samples in the shuffle buffer"
        self.is_complete = not self.omits

    def rewind(self) -> None:
        self.holder.load_state_dict({})


class IteratorAccessor(StateAccessor):
    """For an iterable whose iterators have the state, as grain's do."""

    carries_over = False

    def __init__(self, holder: Any) -> None:
        super().__init__(holder)
        self.iterator: Any = None
        self._pending_state: Any = None

    def get_state(self) -> Any:
        return self.iterator.get_state()

    def set_state(self, state: Any) -> None:
        self._pending_state = state

    def rewind(self) -> None:
        self._pending_state = None

    def iterate(self, iterable: Any, epoch: int) -> Iterator[Any]:
        iterator = self.iterator = self.new_iterator(epoch)
        if (state := self._pending_state) is not None:
            self.rewind()
            self.load_into_iterator(state)
        return iterator

    def new_iterator(self, epoch: int) -> Iterator[Any]:
        """An iterator at the start of an epoch."""
        return super().iterate(self.holder, epoch)

    def load_into_iterator(self, state: Any) -> None:
        """Put a state into `iterator`."""
        self.iterator.set_state(state)


def accessor_for(iterable: Any) -> StateAccessor | None:
    """The keeper of an iterable's own state, if it has any."""
    if private.is_hugging_face_stream(iterable):
        return HuggingFaceAccessor(iterable)
    if has_state_dict(iterable):
        return StateAccessor(iterable)
    if _is_grain(iterable):
        accessor = IteratorAccessor(iterable)
        accessor.is_complete = True
        return accessor
    return None


def _is_grain(iterable: object) -> bool:
    bases = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(iterable).__mro__}
    if has_get_state(type(iterable)):
        return any(package == "grain" for package, _ in bases)
    return any(("grain", name) in bases for name in ("MapDataset", "IterDataset", "DataLoader"))
