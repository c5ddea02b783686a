"""Every use of a private part of JAX. `tests/jax/test_private_api.py` pins each one."""

from contextlib import AbstractContextManager
from typing import Any

import jax
from jax._src import distributed, mesh
from jax._src.lax import lax


def key_layout(dtype: Any) -> tuple[str, tuple[int, ...]]:
    """The name of a typed key's algorithm, and the shape of the words in one key."""
    return dtype._impl.name, tuple(dtype._impl.key_shape)


def weakly_typed(array: Any) -> Any:
    """The same values with a weak type, as an array made from a Python number has."""
    convert: Any = lax._convert_element_type
    return convert(array, array.dtype, weak_type=True)


def current_mesh() -> Any:
    """The mesh of devices that `jax.set_mesh` has set, which may be empty."""
    return mesh.get_concrete_mesh()


def coordinator() -> tuple[Any, int, int]:
    """The client of `jax.distributed`, this process's index, and how many there are."""
    state = distributed.global_state
    return state.client, state.process_id, state.num_processes


def outside_traces() -> AbstractContextManager[Any]:
    """A block in which operations give real arrays, also while a function is being traced."""
    block: AbstractContextManager[Any] = jax.core.eval_context()
    return block
