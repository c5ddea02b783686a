"""A `tf.data.Dataset` in a loader. It reshuffles by how many iterators have been made of it."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import tensorflow as tf

from keepstep.adapters.tensorflow.states import RESOURCES
from keepstep.data.accessors import IteratorAccessor
from keepstep.data.stateful import StateStrategy
from keepstep.graph.adapter import RefusedError


class TfDataAccessor(IteratorAccessor):
    """Makes each epoch's iterator the one with that number."""

    is_small = False  # An iterator's state has its shuffle buffers and its cache.

    def __init__(self, holder: Any) -> None:
        super().__init__(holder)
        self._iterators_created = 0
        # Loading the first iterator's state sets the dataset's count back.
        self._first_state: Any = None

    def get_state(self) -> Any:
        return RESOURCES.get_state(self.iterator)

    def load_into_iterator(self, state: Any) -> None:
        RESOURCES.set_state(self.iterator, state)
        self._iterators_created = (
            sys.maxsize
        )  # A state has the count only while its shuffle has items left.

    def starts_reproducibly(self, epoch: int) -> bool:
        return self._iterators_created <= epoch or self._first_state is not None

    def new_iterator(self, epoch: int) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self.holder)
        self._iterators_created += 1
        if self._iterators_created == 1:
            with suppress(RefusedError):  # As with `from_generator`.
                self._first_state = RESOURCES.get_state(iterator)
        elif self._iterators_created > epoch + 1 and self._first_state is not None:
            RESOURCES.set_state(iterator, self._first_state)
            self._iterators_created = 1
        while self._iterators_created <= epoch:
            iterator, self._iterators_created = iter(self.holder), self._iterators_created + 1
        return iterator


def strategies_for(iterable: Any) -> list[StateStrategy]:
    """See `Capabilities`."""
    is_dataset = isinstance(iterable, tf.data.Dataset)
    return [StateStrategy(iterable, TfDataAccessor(iterable))] if is_dataset else []
