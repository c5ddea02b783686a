"""The position in the data, as one object to track."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, Generic, TypeVar, cast

from keepstep import job
from keepstep.adapters.feeds import feed_for
from keepstep.adapters.python.objects import StateDictAdapter
from keepstep.errors import MismatchError, warn
from keepstep.graph import registry
from keepstep.manifest import ranks

Batch = TypeVar("Batch")


class ResumableLoader(Generic[Batch]):
    """Wraps a data loader, or any iterable, so that an epoch can go on where it stopped.

    ```python
    ckpt = keepstep.Checkpoint(data=keepstep.ResumableLoader(loader))
    for batch in ckpt.data:
        train_on(batch)
    ```

    Each `for` loop over it gives the rest of the current epoch. Shuffling and augmentation are
    seeded from the epoch and the batch's index, so they differ from the bare loader's, and they
    leave the global generators alone. `set_epoch` is called on samplers that have it.

    - A map-style `DataLoader` resumes without loading the batches that it skips.
    - An iterable with `state_dict` and `load_state_dict` resumes through those.
    - Any other iterable is replayed from the start of the epoch.

    Attributes:
        iterable: What it wraps.
        epoch: How many epochs have been run to their end.
        index: How many batches of this epoch have been handed out.
    """

    def __init__(self, iterable: Iterable[Batch]) -> None:
        if not (hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")):
            raise TypeError(f"ResumableLoader needs an iterable, not a {type(iterable).__name__}.")
        self.iterable, self.epoch, self.index = iterable, 0, 0
        self._feed = feed_for(iterable)
        self._batches: Generator[Batch, None, None] | None = None

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return len(cast("list[Batch]", self.iterable))

    def __repr__(self) -> str:
        wrapped = type(self.iterable).__name__
        return f"<ResumableLoader of a {wrapped}: epoch {self.epoch}, batch {self.index}>"

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        # The epoch's iterator outlives a loop that breaks, so that the next one can go on.
        while True:
            if self._batches is None:
                self._batches = self._feed.batches(self.epoch, self.index)
            try:
                batch = next(self._batches)
            except StopIteration:
                self.epoch, self.index, self._batches = self.epoch + 1, 0, None
                return
            except BaseException:
                self._batches = None  # A later loop starts again at the batch that failed.
                raise
            self.index += 1
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """The position, and the seeds from which all batches follow."""
        state = {"epoch": self.epoch, "index": self.index, "resumes_by": self._feed.method}
        if not self._feed.portable and (size := job.all_ranks(None).size) > 1:
            state["ranks"] = size
        return state | self._feed.get_state(self.epoch, self.index)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a position. A loop that is under way goes on from there."""
        if state.get("resumes_by") != self._feed.method:
            raise MismatchError(
                f"The saved loader resumes by {state.get('resumes_by')}, and this "
                f"{type(self.iterable).__name__} by {self._feed.method}. Wrap the same kind of "
                "iterable, or track the new loader under another name and pass partial=True."
            )
        then, now = state.get("ranks", 1), job.all_ranks(None).size
        if then != now and state["index"] and not self._feed.portable:
            warn(
                f"The loader was saved mid-epoch on {then} ranks, and now there are {now}. If its "
                "data is split by rank, the rest of that epoch may repeat or miss samples."
            )
        if self._batches is not None:
            with closing(self._batches):
                self._batches = None
        self._feed.set_state(state)
        self.epoch, self.index = state["epoch"], state["index"]


class _LoaderAdapter(StateDictAdapter):
    holds_user_arrays = False

    def scope(self, obj: Any) -> str:
        return ranks.PORTABLE if obj._feed.portable else ""


registry.add(_LoaderAdapter(), ResumableLoader)
registry.stored_names[ResumableLoader] = "keepstep.run.loader.ResumableLoader"
