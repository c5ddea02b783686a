"""Batches that depend only on a seed and their position, so that `fit` can start at any epoch."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np

Augment = Callable[[Any, np.random.Generator], Any]


@dataclass
class Batches:
    """An endless sequence of batches over some arrays, which starts at the epoch `first_epoch`."""

    data: tuple[object, ...]
    batch_size: int
    shuffle: bool
    seed: int
    augment: Augment | None
    first_epoch: int = 0
    _order: tuple[int, Any] = field(default=(-1, None), repr=False)

    def __post_init__(self) -> None:
        lengths: set[int] = set()
        _map_arrays(lambda array: lengths.add(len(array)), self.data)
        if len(lengths) != 1 or 0 in lengths:
            raise ValueError(f"The arrays need one length, above 0, and have {sorted(lengths)}.")
        if self.batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {self.batch_size}.")
        self.samples = lengths.pop()
        self.steps = -(-self.samples // self.batch_size)

    def __getitem__(self, position: int) -> object:
        epoch, index = divmod(self.first_epoch * self.steps + position, self.steps)
        known, order = self._order
        if known != epoch:
            order = np.arange(self.samples)
            if self.shuffle:
                np.random.default_rng([self.seed, epoch]).shuffle(order)
            self._order = epoch, order
        # Sorted rows are faster to read from a memory map, and HDF5 requires them.
        rows = np.sort(order[index * self.batch_size :][: self.batch_size])
        batch = _map_arrays(lambda array: np.asarray(array[rows]), self.data)
        if self.augment is None:
            return batch
        return self.augment(batch, np.random.default_rng([self.seed, epoch, index + 1]))

    def dataset(self, package: ModuleType) -> object:
        """Return the batches as an endless dataset, which `fit` does not shuffle.

        `package` is `keras` or `tf_keras`.
        """
        if package.__name__ == "keras":
            methods = {"__getitem__": lambda _, position: self[position], "num_batches": None}
            return type("ArrayBatches", (package.utils.PyDataset,), methods)()
        import tensorflow as tf

        def spec(array: Any) -> object:
            return tf.TensorSpec((None, *array.shape[1:]), array.dtype)

        return tf.data.Dataset.from_generator(
            lambda: map(self.__getitem__, itertools.count()),
            output_signature=_map_arrays(spec, self[0]),
        )


def _map_arrays(function: Callable[[Any], object], tree: object) -> object:
    if isinstance(tree, dict):
        return {key: _map_arrays(function, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return tuple(_map_arrays(function, item) for item in tree)
    return function(tree)


def build(model: Any, dataset: object) -> bool:
    """If a model has no weights, call it on a dataset's first batch. Return whether it has any."""
    if not _has_weights(model) and (first := _first_inputs(dataset)) is not None:
        model(first)
    return _has_weights(model)


def _has_weights(model: Any) -> bool:
    try:
        return bool(model.trainable_weights)
    except ValueError:  # tf_keras raises this if the weights have not been created.
        return False


def _first_inputs(dataset: Any) -> object:
    """Return the inputs of a dataset's first batch, or `None` if reading would consume them."""
    if dataset is None or hasattr(dataset, "__next__"):
        return None
    if isinstance(dataset, tuple | dict) or hasattr(dataset, "shape"):
        batch = _map_arrays(lambda array: array[:1], dataset)
    else:
        batch = next(iter(dataset), None) if hasattr(dataset, "__iter__") else dataset[0]
    return batch[0] if isinstance(batch, tuple | list) else batch
