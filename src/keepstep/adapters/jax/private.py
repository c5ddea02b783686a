"""Every use of a private API of JAX, Flax and Equinox, and all that differs between versions.

The tests in `tests/jax` fail if one of them changes.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

import jax
from jax._src import config, core, distributed, mesh, tree_util
from jax._src.lax import lax

if TYPE_CHECKING:
    from flax import nnx


class Client(Hashable, Protocol):
    """The methods that keepstep uses of the client of JAX's coordination service."""

    def key_value_set_bytes(self, key: str, value: bytes, allow_overwrite: bool) -> None: ...

    def key_value_try_get_bytes(self, key: str) -> bytes: ...

    def key_value_dir_get_bytes(self, key: str) -> list[tuple[str, bytes]]: ...


def key_layout(dtype: Any) -> tuple[str, tuple[int, ...]]:
    """Return a typed PRNG key's algorithm, and the shape of the uint32 data of one key."""
    return dtype._impl.name, tuple(dtype._impl.key_shape)


def weakly_typed(array: jax.Array) -> jax.Array:
    """Return the same values as a weakly typed array, like the result of `jnp.asarray(1.0)`."""
    convert: Callable[..., jax.Array] = lax._convert_element_type
    return convert(array, array.dtype, weak_type=True)


def current_mesh() -> jax.sharding.Mesh | None:
    """Return the device mesh that `jax.set_mesh` has set, or `None`."""
    current = mesh.get_concrete_mesh()  # JAX 0.6 returns `None` in place of an empty mesh.
    return None if current is None or current.empty else current


@contextmanager
def without_mesh() -> Iterator[None]:
    """Return a context in which no mesh is set."""
    if hasattr(jax, "set_mesh"):
        with jax.set_mesh(None):
            yield
        return
    earlier = config.device_context.swap_local(None)  # JAX 0.6 has no `jax.set_mesh`.
    try:
        with mesh.use_abstract_mesh(mesh.empty_abstract_mesh):
            yield
    finally:
        config.device_context.set_local(earlier)


def is_tree_node(cls: type) -> bool:
    """Whether JAX treats objects of a class as pytree nodes rather than leaves."""
    if hasattr(jax.tree_util, "is_tree_node"):
        return bool(jax.tree_util.is_tree_node(cls))
    return cls in tree_util._registry or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


def is_custom_node(cls: type) -> bool:
    """Whether a class that is not built in was explicitly registered as a pytree node."""
    return cls in tree_util._registry and cls.__module__ not in ("builtins", "collections")


def coordinator() -> tuple[Client, int, int]:
    """Return the client of `jax.distributed`, this process's index, and the number of processes."""
    state = distributed.global_state
    assert state.client is not None
    return state.client, state.process_id, state.num_processes


def outside_traces() -> AbstractContextManager[object]:
    """Return a context in which operations run eagerly, even while a function is being traced."""
    block: AbstractContextManager[object] = jax.core.eval_context()
    return block


def is_staging() -> bool:
    """Whether JAX is recording operations to run later, as under `jax.jit` but not `jax.grad`."""
    # The second test would start a backend, so it runs only inside a trace.
    in_trace = core.trace_ctx.trace is not core.eval_trace
    return in_trace and isinstance(jax.lax.neg(0), jax.core.Tracer)


def nnx_classes(nnx: ModuleType) -> tuple[type, tuple[type, ...]]:
    """Return the base class of NNX's objects, and the classes of its variables."""
    if hasattr(nnx, "Pytree"):
        return nnx.Pytree, (nnx.Variable,)
    # In Flax 0.10, an `nnx.State` holds `VariableState`s in place of variables.
    return nnx.Object, (nnx.Variable, nnx.VariableState)


def nnx_value(variable: "nnx.Variable") -> Any:
    """Return the value of a variable, without running its hooks."""
    has_getter = hasattr(type(variable), "get_raw_value")  # Flax 0.10 has only `raw_value`.
    return variable.get_raw_value() if has_getter else variable.raw_value


def set_nnx_value(variable: "nnx.Variable", value: object) -> None:
    """Set the value of a variable, without running its hooks."""
    if hasattr(type(variable), "set_raw_value"):
        variable.set_raw_value(value)
    else:
        variable.raw_value = value


def nnx_kind(variable: "nnx.Variable") -> type:
    """Return the type of a variable or of a `VariableState`, such as `nnx.Param`."""
    kind: type = variable.type if type(variable).__name__ == "VariableState" else type(variable)
    return kind


def nnx_data_names(module: object) -> list[str]:
    """Return the names of an NNX object's attributes that are marked as data rather than static."""
    flags = vars(module).get("_pytree__nodes", {})
    return [name for name, is_data in flags.items() if is_data and not name.startswith("_pytree__")]


def is_shared_marker(leaf: object) -> bool:
    """Whether a leaf is the placeholder that `equinox.nn.Shared` leaves for a tied weight."""
    return (type(leaf).__module__, type(leaf).__name__) == ("equinox.nn._shared", "SharedNode")
