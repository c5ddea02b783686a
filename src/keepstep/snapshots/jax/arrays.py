"""JAX's arrays, typed random keys among them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from keepstep.snapshots.arrays import Arrays

# A key array's dtype is stored as this and the name of its generator.
KEY = "key:"


def is_key(array: Any) -> bool:
    """Whether an array holds typed random keys."""
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def is_inexact(array: Any) -> bool:
    """Whether an array can have a gradient."""
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def stored(array: Any) -> tuple[Any, str]:
    """A weight as a NumPy array, and what `restored` has to know of its dtype."""
    if is_key(array):
        return np.asarray(jax.random.key_data(array)), f"{KEY}{jax.random.key_impl(array)}"
    return np.asarray(array), str(array.dtype)


def restored(values: Any, dtype: str) -> Any:
    """The reverse of `stored`."""
    if dtype.startswith(KEY):
        return jax.random.wrap_key_data(values, impl=dtype.removeprefix(KEY))
    return jnp.asarray(values)


class JaxArrays(Arrays):
    """Arrays and tracers, and the shapes that stand for them in `jax.eval_shape`."""

    def is_array(self, obj: Any) -> bool:
        return isinstance(obj, jax.Array | jax.ShapeDtypeStruct)

    def dtype(self, array: Any) -> str:
        return str(array.dtype)

    def convert(self, obj: Any, dtype: str | None = None) -> Any:
        return jnp.asarray(obj, None if hasattr(obj, "dtype") else dtype)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return jnp.zeros(shape, dtype)

    def to_host(self, array: Any) -> Any:
        narrow = is_inexact(array) and array.dtype.itemsize < 4
        return np.asarray(array, np.float32) if narrow else stored(array)[0]

    def from_host(self, values: Any, like: Any) -> Any:
        if is_key(like):
            return jax.random.wrap_key_data(values, impl=jax.random.key_impl(like))
        return jnp.asarray(np.asarray(values, like.dtype))


ARRAYS = JaxArrays()
