"""`ResumableLoader`, which makes the position in the data one object that a checkpoint tracks."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any, Generic, Literal, SupportsIndex, TypeVar, cast

from keepstep import job
from keepstep.adapters.python.objects import StateDictAdapter
from keepstep.data import trainers
from keepstep.data.position import fingerprint
from keepstep.data.replay import ResumeStrategy
from keepstep.data.strategies import strategies_for
from keepstep.graph import registry
from keepstep.graph.adapter import RunsUserCodeLater
from keepstep.graph.whole_numbers import whole_number
from keepstep.manifest import ranks
from keepstep.runtime.errors import MismatchError

Batch = TypeVar("Batch")

_OWN_ATTRIBUTES = ("iterable", "epoch", "index")


class ResumableLoader(Generic[Batch]):
    """Wraps a data loader, or any iterable, so that an epoch can resume where it stopped.

    Each `for` loop over the wrapper yields the rest of the current epoch. Shuffling and
    augmentation are seeded from the epoch and the batch's index. They therefore differ from those
    of the unwrapped loader, and they do not change the global RNG state. After a restore, the
    wrapper checks that it has reached the saved position, and warns if it has not. Other
    attributes, such as `dataset` and `batch_size`, are forwarded to the wrapped iterable.

    Args:
        iterable: The iterable to wrap. If accelerate or Fabric prepares it, wrap the prepared one.
        resume: `"auto"` uses the fastest method that is known to be exact. `"state"` loads the
            iterable's own state, and `"replay"` loads the epoch's earlier batches again.

    Attributes:
        iterable: The wrapped iterable.
        epoch: The number of the current epoch, from 0.
        index: How many batches of this epoch have been yielded or skipped.

    Raises:
        ValueError: `resume` is not one of those three values.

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
        self._strategies = strategies_for(iterable)
        for strategy in self._strategies:
            strategy.resume = resume
        chosen = [
            strategy for strategy in self._strategies if resume != "state" or strategy.has_state()
        ]
        if not chosen:
            raise ValueError(
                f"resume='state' needs an iterable with a state of its own, and this "
                f"{type(iterable).__name__} has none that keepstep can reach. Leave resume= out."
            )
        self._strategy = self._chosen = chosen[0]
        self._strategy.seeds = self._strategy.draw_base_seeds()
        self._batches: Generator[Batch, None, None] | None = None
        self._skipped = 0  # How many batches of this epoch `skip` has skipped.
        self._has_checked_duplicates = False

    def __len__(self) -> int:
        """Return the number of batches in a whole epoch."""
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
            trainers.on_dataset_access(self._strategy.warnings)
        return getattr(self.iterable, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name in _OWN_ATTRIBUTES or hasattr(type(self), name)
        if not is_own and name in getattr(vars(self).get("iterable"), "__dict__", ()):
            # A `DataLoader` refuses to change some attributes. Those are set on the wrapper.
            with suppress(ValueError):
                setattr(self.iterable, name, value)
                return
        object.__setattr__(self, name, value)

    def __iter__(self) -> Iterator[Batch]:
        loop = trainers.calling_loop()
        if loop is not None and not self._follow_trainer(loop):
            return
        # The epoch's iterator is kept after a `break`, so that the next loop can continue it.
        while True:
            strategy = self._aligned_strategy()
            if self._batches is None:
                self._batches = strategy.batches(self.index)
            try:
                batch = next(self._batches)
            except StopIteration:
                length = strategy.ended_at
                left_to_skip = self.index - max(length, strategy.position.batches)
                self._go_to(self.epoch + 1)
                if left_to_skip <= 0 or not length:
                    return
                self.skip(left_to_skip)
                continue
            except BaseException:
                self._batches = None  # A later loop starts again at the batch that failed.
                raise
            if strategy.position.batches > self.index:  # Otherwise this batch is being skipped.
                self.index = strategy.position.batches
                self._check_for_duplicate_batches(batch, loop)
                yield batch

    def set_epoch(self, epoch: SupportsIndex) -> None:
        """Go to the start of `epoch`. If that is the current epoch, the position does not change.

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
        """Skip the next `n` batches, even past the end of the epoch. A save records the skip.

        A map-style `DataLoader` does not load the skipped batches.

        Examples:
            >>> loader = keepstep.ResumableLoader("abcde")
            >>> loader.skip(3)
            >>> list(loader)
            ['d', 'e']
        """
        left = _count("n", n)
        while (length := self._aligned_strategy().length()) and self.index + left > length:
            left -= max(length - self.index, 0)
            self._go_to(self.epoch + 1)
        self.index, self._skipped = self.index + left, self._skipped + left

    def state_dict(self) -> dict[str, Any]:
        """Return the position, the seeds that determine all batches, and hashes to check them."""
        if self._strategy.epoch != self.epoch:
            self._aligned_strategy()
        state = {"epoch": self.epoch, "index": self.index, "skipped": self._skipped}
        if not self._strategy.is_portable and (size := job.all_ranks(None).size) > 1:
            state["ranks"] = size
        return state | {"resumes_by": self._strategy.method} | self._strategy.get_state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a saved position. A loop that is already running continues from there."""
        # Each strategy orders the data differently, so the one that began an epoch must finish it.
        fitting = [
            strategy for strategy in self._strategies if strategy.method == state.get("resumes_by")
        ]
        if not fitting:
            raise MismatchError(
                f"The saved loader resumes by {state.get('resumes_by')}, and this "
                f"{type(self.iterable).__name__} by {self._strategy.method}. Wrap the same kind of "
                "iterable, or track the new loader under another name and pass partial=True."
            )
        self._stop()
        strategy = fitting[0]
        then, now = state.get("ranks", 1), job.all_ranks(None).size
        # With another world size, each rank may have another shard of the data.
        is_resharded = then != now and not strategy.is_portable
        strategy.set_state(state | {"data": None} if is_resharded else state)
        self._strategy, self.epoch, self.index = strategy, state["epoch"], state["index"]
        self._skipped = state.get("skipped", 0)
        if is_resharded and self.index:
            strategy.warn_inexact(
                f"The loader was saved mid-epoch on {then} ranks, and now there are {now}",
                "Only a DistributedSampler can reshard the rest of an epoch.",
            )

    def _go_to(self, epoch: int) -> None:
        """Go to the start of `epoch`, even if it is the current one."""
        self.epoch, self.index, self._skipped = epoch, 0, 0
        self._aligned_strategy()

    def _aligned_strategy(self) -> ResumeStrategy:
        """Return the strategy, after preparing it to yield the batch at `epoch` and `index`."""
        strategy = self._strategy
        if strategy.epoch != self.epoch:
            self._stop()
            strategy.start_epoch(self.epoch)
            if strategy is not self._chosen and strategy.resume != "auto":
                self._chosen.seeds = strategy.seeds
                strategy = self._strategy = self._chosen
                strategy.start_epoch(self.epoch)
        elif self.index < strategy.position.batches or (
            self.index > strategy.position.batches and strategy.can_seek
        ):
            self._stop()
        return strategy

    def _stop(self) -> None:
        """Close the epoch's running iterator, so that the next batch comes from a new one."""
        if self._batches is not None:
            with closing(self._batches):
                self._batches = None

    def _follow_trainer(self, loop: trainers.TrainerLoop) -> bool:
        """Move to the trainer's position, and return whether its epoch has any batches left."""
        if loop.lost_position:
            self._strategy.warn_inexact("The trainer combines several loaders", loop.lost_position)
        if not (loop.is_training and loop.has_one_loader):
            if self.index and not loop.batches_done:
                self._go_to(self.epoch + 1)
            return True
        # From a loader of unknown length, Lightning fetches one batch more than it has trained on.
        if loop.batches_done and (self.epoch, self.index) == (loop.epoch + 1, 0):
            return False
        self.set_epoch(loop.epoch)
        self.index = min(self.index, loop.batches_done + self._skipped)
        return True

    def _check_for_duplicate_batches(self, batch: Batch, loop: trainers.TrainerLoop | None) -> None:
        """Warn if a trainer should shard the data, but two ranks get the same first batch."""
        if not (self._has_checked_duplicates or self._strategy.is_sharded):
            self._has_checked_duplicates = True
            if trainers.any_shards_loaders() if loop is None else loop.is_training:
                trainers.warn_of_duplicate_batches(
                    job.all_ranks(None), fingerprint(batch), self._strategy.warnings
                )


def strategy_of(loader: ResumableLoader[Any]) -> ResumeStrategy:
    """Return the strategy by which a loader resumes."""
    return loader._strategy


def _count(name: str, value: SupportsIndex) -> int:
    if (number := whole_number(name, value)) < 0:
        raise ValueError(f"{name} must be at least 0, not {number}.")
    return number


class _LoaderAdapter(StateDictAdapter, RunsUserCodeLater):
    holds_user_arrays = False

    def protect_rngs(self, obj: Any, rngs: list[object]) -> None:
        obj._strategy.restored_rngs = rngs

    def scope(self, obj: Any) -> str:
        return ranks.PORTABLE if obj._strategy.is_portable else ""


registry.add(_LoaderAdapter(), ResumableLoader)
registry.stored_names[ResumableLoader] = "keepstep.run.loader.ResumableLoader"
