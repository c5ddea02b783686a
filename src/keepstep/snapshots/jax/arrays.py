"""JAX's arrays, typed random keys among them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from keepstep.manifest.dtypes import Array
from keepstep.snapshots.arrays import Arrays

# The dtype of a key array is stored as this prefix and the name of its PRNG implementation.
KEY = "key:"


def is_key(array: jax.Array) -> bool:
    """Whether an array holds typed random keys."""
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def is_inexact(array: jax.Array) -> bool:
    """Whether an array can have a gradient."""
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def stored(array: jax.Array) -> tuple[Array, str]:
    """Return a weight as a NumPy array, and the dtype name to pass to `restored`."""
    if is_key(array):
        return np.asarray(jax.random.key_data(array)), f"{KEY}{jax.random.key_impl(array)}"
    return np.asarray(array), str(array.dtype)


def restored(values: Array, dtype: str) -> jax.Array:
    """The reverse of `stored`."""
    if dtype.startswith(KEY):
        return _as_key(values, dtype.removeprefix(KEY))
    return jnp.asarray(values)


def _as_key(data: Array, impl: Any) -> jax.Array:
    key: jax.Array = jax.random.wrap_key_data(jnp.asarray(data), impl=impl)
    return key


class JaxArrays(Arrays):
    """Arrays and tracers, and the abstract arrays of `jax.eval_shape`."""

    def is_array(self, obj: object) -> bool:
        return isinstance(obj, jax.Array | jax.ShapeDtypeStruct)

    def dtype(self, array: jax.Array) -> str:
        return str(array.dtype)

    def convert(self, obj: object, dtype: str | None = None) -> jax.Array:
        return jnp.asarray(obj, None if hasattr(obj, "dtype") else dtype)

    def zeros(self, shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> jax.Array:
        return jnp.zeros(shape, dtype)

    def to_host(self, array: jax.Array) -> Array:
        narrow = is_inexact(array) and array.dtype.itemsize < 4
        return np.asarray(array, np.float32) if narrow else stored(array)[0]

    def from_host(self, values: Array, like: jax.Array) -> jax.Array:
        if is_key(like):
            return _as_key(values, jax.random.key_impl(like))
        return jnp.asarray(np.asarray(values, like.dtype))


ARRAYS = JaxArrays()
