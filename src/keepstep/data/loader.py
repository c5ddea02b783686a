"""The position in the data, as one object to track."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any, Generic, Literal, SupportsIndex, TypeVar, cast

from keepstep import job
from keepstep.adapters.python.objects import StateDictAdapter
from keepstep.data import replaying, trainers
from keepstep.data.strategies import Feed, feeds_for
from keepstep.data.witness import fingerprint
from keepstep.graph import registry
from keepstep.graph.counts import whole_number
from keepstep.manifest import ranks
from keepstep.runtime.errors import MismatchError

Batch = TypeVar("Batch")

_OWN_ATTRIBUTES = ("iterable", "epoch", "index")


class ResumableLoader(Generic[Batch]):
    """Wraps a data loader, or any iterable, so that an epoch can go on where it stopped.

    Each `for` loop over it gives the rest of the current epoch. Shuffling and augmentation are
    seeded from the epoch and the batch's index, so they differ from the bare loader's, and they
    leave the global generators alone. It checks its way back, and warns if that has led elsewhere.
    Other attributes, such as `dataset` and `batch_size`, are those of what it wraps.

    Args:
        iterable: What to wrap. If accelerate or Fabric prepares it, wrap the prepared one.
        resume: `"auto"` takes the fastest way that is known to be exact. `"state"` takes the
            iterable's own state, and `"replay"` loads the epoch's earlier batches again.

    Attributes:
        iterable: What it wraps.
        epoch: The number of the current epoch, from 0.
        index: How many batches of this epoch have been handed out or skipped.

    Raises:
        ValueError: `resume` is none of the three.

    Examples:
        >>> ckpt = keepstep.Checkpoint(data=keepstep.ResumableLoader("abcde"))
        >>> for batch in ckpt.data:
        ...     if batch == "b":
        ...         path = ckpt.write("runs/position")
        >>> status = ckpt.restore(path)
        >>> ckpt.data.epoch, ckpt.data.index, list(ckpt.data)
        (0, 2, ['c', 'd', 'e'])
    """

    def __init__(
        self, iterable: Iterable[Batch], *, resume: Literal["auto", "state", "replay"] = "auto"
    ) -> None:
        if not (hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")):
            raise TypeError(f"ResumableLoader needs an iterable, not a {type(iterable).__name__}.")
        if resume not in ("auto", "state", "replay"):
            raise ValueError(f"resume must be 'auto', 'state' or 'replay', not {resume!r}.")
        self.iterable, self.epoch, self.index = iterable, 0, 0
        self._feeds = feeds_for(iterable)
        for feed in self._feeds:
            feed.resume, feed.progress = resume, replaying.progress
        chosen = [feed for feed in self._feeds if resume != "state" or feed.has_state()]
        if not chosen:
            raise ValueError(
                f"resume='state' needs an iterable with a state of its own, and this "
                f"{type(iterable).__name__} has none that keepstep can reach. Leave resume= out."
            )
        self._feed = self._chosen = chosen[0]
        self._feed.seeds = self._feed.first_seeds()
        self._batches: Generator[Batch, None, None] | None = None
        self._skipped = 0  # In this epoch.
        self._has_compared_ranks = False

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return len(cast("list[Batch]", self.iterable))

    def __repr__(self) -> str:
        wrapped = type(self.iterable).__name__
        return f"<ResumableLoader of a {wrapped}: epoch {self.epoch}, batch {self.index}>"

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _OWN_ATTRIBUTES:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name == "dataset":
            trainers.warn_if_rebuilt()
        return getattr(self.iterable, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name in _OWN_ATTRIBUTES or hasattr(type(self), name)
        if not is_own and name in getattr(vars(self).get("iterable"), "__dict__", ()):
            # A `DataLoader` refuses some, which a program may still note on its wrapper.
            with suppress(ValueError):
                setattr(self.iterable, name, value)
                return
        object.__setattr__(self, name, value)

    def __iter__(self) -> Iterator[Batch]:
        loop = trainers.lightning_loop()
        if loop is not None and not self._follow(loop):
            return
        # The epoch's iterator outlives a loop that breaks, so that the next one can go on.
        while True:
            feed = self._aligned_feed()
            if self._batches is None:
                self._batches = feed.batches(self.index)
            try:
                batch = next(self._batches)
            except StopIteration:
                length = feed.ended_at
                left_to_skip = self.index - max(length, feed.mark.batches)
                self._go_to(self.epoch + 1)
                if left_to_skip <= 0 or not length:
                    return
                self.skip(left_to_skip)
                continue
            except BaseException:
                self._batches = None  # A later loop starts again at the batch that failed.
                raise
            if feed.mark.batches > self.index:  # Otherwise this batch is being skipped.
                self.index = feed.mark.batches
                self._compare_ranks(batch, loop)
                yield batch

    def set_epoch(self, epoch: SupportsIndex) -> None:
        """Go to the start of an epoch. In the current one, the position stays as it is.

        Examples:
            >>> loader = keepstep.ResumableLoader("abc")
            >>> for epoch in range(loader.epoch, 2):
            ...     loader.set_epoch(epoch)
            ...     print(epoch, next(iter(loader)))
            0 a
            1 a
        """
        if (number := _count("epoch", epoch)) != self.epoch:
            self._go_to(number)

    def skip(self, n: SupportsIndex) -> None:
        """Pass over the next `n` batches, also past the end of the epoch. A save remembers that.

        A map-style `DataLoader` does not load them.

        Examples:
            >>> loader = keepstep.ResumableLoader("abcde")
            >>> loader.skip(3)
            >>> list(loader)
            ['d', 'e']
        """
        left = _count("n", n)
        while (length := self._aligned_feed().length()) and self.index + left > length:
            left -= max(length - self.index, 0)
            self._go_to(self.epoch + 1)
        self.index, self._skipped = self.index + left, self._skipped + left

    def state_dict(self) -> dict[str, Any]:
        """The position, the seeds from which all batches follow, and what to check them by."""
        if self._feed.epoch != self.epoch:
            self._aligned_feed()
        state = {"epoch": self.epoch, "index": self.index, "skipped": self._skipped}
        if not self._feed.portable and (size := job.all_ranks(None).size) > 1:
            state["ranks"] = size
        return state | {"resumes_by": self._feed.method} | self._feed.get_state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a position. A loop that is under way goes on from there."""
        # An epoch can be finished only by the feed that began it, since each has its own order.
        fitting = [feed for feed in self._feeds if feed.method == state.get("resumes_by")]
        if not fitting:
            raise MismatchError(
                f"The saved loader resumes by {state.get('resumes_by')}, and this "
                f"{type(self.iterable).__name__} by {self._feed.method}. Wrap the same kind of "
                "iterable, or track the new loader under another name and pass partial=True."
            )
        self._stop()
        feed = fitting[0]
        feed.set_state(state)
        self._feed, self.epoch, self.index = feed, state["epoch"], state["index"]
        self._skipped = state.get("skipped", 0)
        then, now = state.get("ranks", 1), job.all_ranks(None).size
        if then != now and self.index and not feed.portable:
            feed.tell(
                f"The loader was saved mid-epoch on {then} ranks, and now there are {now}",
                "Only a DistributedSampler can share out the rest of an epoch anew.",
            )

    def _go_to(self, epoch: int) -> None:
        self.epoch, self.index, self._skipped = epoch, 0, 0
        self._aligned_feed()

    def _aligned_feed(self) -> Feed:
        """The feed, once it is in this loader's epoch and can draw the batch at its index."""
        feed = self._feed
        if feed.epoch != self.epoch:
            self._stop()
            feed.turn_to(self.epoch)
            if feed is not self._chosen and feed.resume != "auto":
                self._chosen.seeds = feed.seeds
                feed = self._feed = self._chosen
                feed.turn_to(self.epoch)
        elif self.index < feed.mark.batches or (self.index > feed.mark.batches and feed.jumps):
            self._stop()
        return feed

    def _stop(self) -> None:
        if self._batches is not None:
            with closing(self._batches):
                self._batches = None

    def _follow(self, loop: trainers.LightningLoop) -> bool:
        """Go to where Lightning is. Returns whether its epoch has any batches left."""
        if not (loop.trains and loop.alone):
            if self.index and not loop.done:
                self._go_to(self.epoch + 1)
            return True
        # Where it knows no length, Lightning fetches one batch more than it has trained on.
        if loop.done and (self.epoch, self.index) == (loop.epoch + 1, 0):
            return False
        self.set_epoch(loop.epoch)
        self.index = min(self.index, loop.done + self._skipped)
        return True

    def _compare_ranks(self, batch: Batch, loop: trainers.LightningLoop | None) -> None:
        if not (self._has_compared_ranks or self._feed.knows_ranks):
            self._has_compared_ranks = True
            if trainers.uses_accelerate() if loop is None else loop.trains:
                trainers.warn_if_ranks_agree(job.all_ranks(None), fingerprint(batch))


def _count(name: str, value: SupportsIndex) -> int:
    if (number := whole_number(name, value)) < 0:
        raise ValueError(f"{name} must be at least 0, not {number}.")
    return number


class _LoaderAdapter(StateDictAdapter):
    holds_user_arrays = False

    def scope(self, obj: Any) -> str:
        return ranks.PORTABLE if obj._feed.portable else ""


registry.add(_LoaderAdapter(), ResumableLoader)
registry.stored_names[ResumableLoader] = "keepstep.run.loader.ResumableLoader"
