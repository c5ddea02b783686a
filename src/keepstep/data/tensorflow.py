"""A `tf.data.Dataset` in a loader. It reshuffles by how many iterators have been made of it."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import tensorflow as tf

from keepstep.adapters.tensorflow.states import RESOURCES
from keepstep.data.keepers import IteratorKeeper
from keepstep.data.stateful import StatefulFeed
from keepstep.graph.adapter import RefusedError


class DatasetKeeper(IteratorKeeper):
    """Makes each epoch's iterator the one with that number."""

    is_small = False  # An iterator's state has its shuffle buffers and its cache.

    def __init__(self, holder: Any) -> None:
        super().__init__(holder)
        self._made = 0
        # Loading the first iterator's state sets the dataset's count back.
        self._first_state: Any = None

    def get_state(self) -> Any:
        return RESOURCES.get_state(self.iterator)

    def move(self, state: Any) -> None:
        RESOURCES.set_state(self.iterator, state)
        self._made = sys.maxsize  # A state has the count only while its shuffle has items left.

    def starts_alike(self, epoch: int) -> bool:
        return self._made <= epoch or self._first_state is not None

    def new_iterator(self, epoch: int) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self.holder)
        self._made += 1
        if self._made == 1:
            with suppress(RefusedError):  # As with `from_generator`.
                self._first_state = RESOURCES.get_state(iterator)
        elif self._made > epoch + 1 and self._first_state is not None:
            RESOURCES.set_state(iterator, self._first_state)
            self._made = 1
        while self._made <= epoch:
            iterator, self._made = iter(self.holder), self._made + 1
        return iterator


def feeds_for(iterable: Any) -> list[StatefulFeed]:
    """See `Capabilities`."""
    is_dataset = isinstance(iterable, tf.data.Dataset)
    return [StatefulFeed(iterable, DatasetKeeper(iterable))] if is_dataset else []
