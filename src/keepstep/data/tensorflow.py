"""Resuming a `tf.data.Dataset`, whose shuffle depends on how many iterators it has created."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import tensorflow as tf

from keepstep.adapters.tensorflow.resources import RESOURCES
from keepstep.data.accessors import IteratorAccessor
from keepstep.data.stateful import StateStrategy
from keepstep.graph.adapter import RefusedError


class TfDataAccessor(IteratorAccessor):
    """Makes sure that epoch `n` always uses the dataset's `n`-th iterator, counting from 0."""

    is_small = False  # An iterator's state includes its shuffle buffers and its cache.

    def __init__(self, holder: object) -> None:
        super().__init__(holder)
        self._iterators_created = 0
        # Loading the state of the first iterator resets the dataset's count of iterators.
        self._first_state: Any = None

    def get_state(self) -> Any:
        return RESOURCES.get_state(self.iterator)

    def load_into_iterator(self, state: Any) -> None:
        RESOURCES.set_state(self.iterator, state)
        self._iterators_created = (
            sys.maxsize
        )  # The count is now unknown: a state includes it only while the shuffle has items left.

    def starts_reproducibly(self, epoch: int) -> bool:
        return self._iterators_created <= epoch or self._first_state is not None

    def new_iterator(self, epoch: int) -> Iterator[object]:
        iterator: Iterator[object] = iter(self.holder)
        self._iterators_created += 1
        if self._iterators_created == 1:
            # Some iterators cannot be saved, as with `from_generator`.
            with suppress(RefusedError):
                self._first_state = RESOURCES.get_state(iterator)
        elif self._iterators_created > epoch + 1 and self._first_state is not None:
            RESOURCES.set_state(iterator, self._first_state)
            self._iterators_created = 1
        while self._iterators_created <= epoch:
            iterator, self._iterators_created = iter(self.holder), self._iterators_created + 1
        return iterator


def strategies_for(iterable: object) -> list[StateStrategy]:
    """Return the strategy for a `tf.data.Dataset`, and an empty list for anything else."""
    is_dataset = isinstance(iterable, tf.data.Dataset)
    return [StateStrategy(iterable, TfDataAccessor(iterable))] if is_dataset else []
