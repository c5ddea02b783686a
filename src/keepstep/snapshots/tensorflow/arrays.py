"""TensorFlow's tensors. A composite tensor, such as a distribution, counts as a single leaf."""

from typing import Any

import numpy as np
import tensorflow as tf

from keepstep.manifest.dtypes import Array
from keepstep.snapshots.arrays import Arrays
from keepstep.snapshots.tensorflow import private


class TensorFlowArrays(Arrays):
    """Eager and symbolic tensors, and variables."""

    def is_array(self, obj: object) -> bool:
        return isinstance(obj, tf.Tensor | tf.Variable | private.CompositeTensor)

    def dtype(self, array: Any) -> str:
        plain = isinstance(array, tf.Tensor | tf.Variable)
        return str(array.dtype.name) if plain else type(array).__name__

    def convert(self, obj: object, dtype: str | None = None) -> Any:
        return tf.convert_to_tensor(obj, None if isinstance(obj, np.ndarray) else dtype)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return tf.zeros(shape, dtype)

    def to_host(self, array: Any) -> Array:
        narrow = array.dtype.is_floating and array.dtype.size < 4
        return np.asarray((tf.cast(array, tf.float32) if narrow else array).numpy())

    def from_host(self, values: Array, like: Any) -> Any:
        return tf.constant(np.asarray(values).astype(like.dtype.as_numpy_dtype), like.dtype)

    def from_size(self, size: Any) -> Any:
        return tf.cast(size, tf.int32)

    def to_size(self, array: Any) -> Any:
        return int(array) if tf.executing_eagerly() else array


ARRAYS = TensorFlowArrays()
