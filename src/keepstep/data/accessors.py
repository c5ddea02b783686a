"""State accessors, which read and write the resume state that an iterable keeps for itself.

A *pass* is one iteration over the iterable, from a call to `iter` on.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from keepstep.adapters.python.objects import has_get_state, has_state_dict
from keepstep.data import private


class StateAccessor:
    """Reads and sets the position of an iterable. This base class uses its `state_dict`.

    Attributes:
        holder: The object that has the state.
        is_complete: Whether loading the state is known to lead to exactly the next batch.
        omits: A description of what the state is known to leave out, or an empty string.
    """

    # Whether each epoch continues from the state that the previous epoch has left behind.
    carries_over = True
    # Whether the state is cheap enough to save even if the resume will replay the epoch. Saving it
    # lets the user switch to `resume="state"` at the restart.
    is_small = True

    def __init__(self, holder: Any) -> None:
        self.holder, self.is_complete, self.omits = holder, False, ""

    def get_state(self) -> object:
        """Return the current state."""
        return self.holder.state_dict()

    def set_state(self, state: object) -> None:
        """Make the next pass over the iterable continue from `state`."""
        self.holder.load_state_dict(state)

    def rewind(self) -> None:
        """Make the next pass start at the beginning. Called only if `carries_over` is false."""

    def iterate(self, iterable: Iterable[object], epoch: int) -> Iterator[object]:
        """Return an iterator for a pass over `iterable` in `epoch`."""
        return iter(iterable)

    def starts_reproducibly(self, epoch: int) -> bool:
        """Return whether `epoch` is known to begin with the same batches as in the saved run."""
        return not self.carries_over


class HuggingFaceAccessor(StateAccessor):
    """Accesses a `datasets.IterableDataset`, whose order depends only on the epoch's number."""

    carries_over = False

    def __init__(self, holder: Any) -> None:
        super().__init__(holder)
        if private.has_shuffle_buffer(holder):
            self.omits = "the samples in the shuffle buffer"
        self.is_complete = not self.omits

    def rewind(self) -> None:
        self.holder.load_state_dict({})


class IteratorAccessor(StateAccessor):
    """Accesses an iterable whose iterators hold the state, as grain's do."""

    carries_over = False

    def __init__(self, holder: Any) -> None:
        super().__init__(holder)
        self.iterator: Any = None
        self._pending_state: object = None

    def get_state(self) -> object:
        return self.iterator.get_state()

    def set_state(self, state: object) -> None:
        self._pending_state = state

    def rewind(self) -> None:
        self._pending_state = None

    def iterate(self, iterable: Iterable[object], epoch: int) -> Iterator[object]:
        iterator = self.iterator = self.new_iterator(epoch)
        if (state := self._pending_state) is not None:
            self.rewind()
            self.load_into_iterator(state)
        return iterator

    def new_iterator(self, epoch: int) -> Iterator[object]:
        """Return an iterator that is at the start of `epoch`."""
        return super().iterate(self.holder, epoch)

    def load_into_iterator(self, state: object) -> None:
        """Load `state` into the current iterator."""
        self.iterator.set_state(state)


def accessor_for(iterable: object) -> StateAccessor | None:
    """Return an accessor for the state of `iterable`, or `None` if it has no state."""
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
