"""Every use of a private part of JAX, Flax and Equinox, and all that differs between versions.

`tests/jax` pins each one.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
from jax._src import config, core, distributed, mesh, tree_util
from jax._src.lax import lax


def key_layout(dtype: Any) -> tuple[str, tuple[int, ...]]:
    """The name of a typed key's algorithm, and the shape of the words in one key."""
    return dtype._impl.name, tuple(dtype._impl.key_shape)


def weakly_typed(array: Any) -> Any:
    """The same values with a weak type, as an array made from a Python number has."""
    convert: Any = lax._convert_element_type
    return convert(array, array.dtype, weak_type=True)


def current_mesh() -> Any:
    """The mesh of devices that `jax.set_mesh` has set, or `None`."""
    current = mesh.get_concrete_mesh()  # JAX 0.6 gives `None` for an empty one.
    return None if current is None or current.empty else current


@contextmanager
def without_mesh() -> Iterator[None]:
    """A block in which no mesh is set."""
    if hasattr(jax, "set_mesh"):
        with jax.set_mesh(None):
            yield
        return
    earlier = config.device_context.swap_local(None)  # JAX 0.6 has no such block.
    try:
        with mesh.use_abstract_mesh(mesh.empty_abstract_mesh):
            yield
    finally:
        config.device_context.set_local(earlier)


def is_tree_node(cls: type) -> bool:
    """Whether JAX looks into objects of a class."""
    if hasattr(jax.tree_util, "is_tree_node"):
        return bool(jax.tree_util.is_tree_node(cls))
    return cls in tree_util._registry or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


def is_custom_node(cls: type) -> bool:
    """Whether a class was registered as a pytree, which named tuples need not be."""
    return cls in tree_util._registry and cls.__module__ not in ("builtins", "collections")


def coordinator() -> tuple[Any, int, int]:
    """The client of `jax.distributed`, this process's index, and how many there are."""
    state = distributed.global_state
    return state.client, state.process_id, state.num_processes


def outside_traces() -> AbstractContextManager[Any]:
    """A block in which operations give real arrays, also while a function is being traced."""
    block: AbstractContextManager[Any] = jax.core.eval_context()
    return block


def is_staging() -> bool:
    """Whether operations are now recorded to be run later, as under `jax.jit` but not `grad`."""
    # The first test keeps the second from starting a backend in a program that has none.
    in_trace = core.trace_ctx.trace is not core.eval_trace
    return in_trace and isinstance(jax.lax.neg(0), jax.core.Tracer)


def nnx_classes(nnx: Any) -> tuple[Any, tuple[Any, ...]]:
    """The base of NNX's objects, and the classes of its variables."""
    if hasattr(nnx, "Pytree"):
        return nnx.Pytree, (nnx.Variable,)
    return nnx.Object, (nnx.Variable, nnx.VariableState)  # Flax 0.10 has the last in a state.


def nnx_value(variable: Any) -> Any:
    """What a variable holds, past its hooks."""
    has_getter = hasattr(type(variable), "get_raw_value")  # Flax 0.10 has only the attribute.
    return variable.get_raw_value() if has_getter else variable.raw_value


def set_nnx_value(variable: Any, value: Any) -> None:
    """Replace what `nnx_value` gave."""
    if hasattr(type(variable), "set_raw_value"):
        variable.set_raw_value(value)
    else:
        variable.raw_value = value


def nnx_kind(variable: Any) -> type:
    """The class of a variable, such as `nnx.Param`, also of one that stands for it in a state."""
    kind: type = variable.type if type(variable).__name__ == "VariableState" else type(variable)
    return kind


def nnx_data_names(module: Any) -> list[str]:
    """The attributes of an NNX object that are marked as data, rather than static."""
    marks = vars(module).get("_pytree__nodes", {})
    return [name for name, is_data in marks.items() if is_data and not name.startswith("_pytree__")]


def is_shared_marker(leaf: Any) -> bool:
    """Whether it is what `equinox.nn.Shared` leaves in the place of a weight that it ties."""
    return (type(leaf).__module__, type(leaf).__name__) == ("equinox.nn._shared", "SharedNode")
