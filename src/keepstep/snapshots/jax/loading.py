"""A loaded JAX snapshot: a callable pytree whose leaves are the weights."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.export

from keepstep.runtime.errors import MismatchError, UnsupportedError
from keepstep.snapshots import nested, signatures
from keepstep.snapshots.description import CALL, Program
from keepstep.snapshots.jax.arrays import ARRAYS, restored


class _Code:
    """The static part of a snapshot. `jit` caches by this object's identity."""

    def __init__(self, program: Program) -> None:
        self.weights = program.description.weights
        self.methods = {method.name: method for method in program.description.methods}
        self.builders = {
            name: nested.builder(m.outputs, ARRAYS) for name, m in self.methods.items()
        }
        self.functions = {
            name: jax.jit(jax.export.deserialize(bytearray(program.files[method.file])).call)
            for name, method in self.methods.items()
        }
        self.trainable = [i for i, weight in enumerate(self.weights) if weight.role == "trainable"]

    def __deepcopy__(self, _: object) -> "_Code":
        return self


@jax.tree_util.register_pytree_with_keys_class
class Snapshot:
    """A network that was loaded without its source. Like any JAX value, it is immutable.

    Its gradients are those of `lambda w: loss(snapshot.with_trainable(w)(x))` at
    `snapshot.trainable_variables`.
    """

    def __init__(self, code: _Code, variables: Sequence[jax.Array]) -> None:
        self._code, self._variables = code, tuple(variables)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, jax.Array]], _Code]:
        keys = (jax.tree_util.DictKey(weight.names[0]) for weight in self._code.weights)
        return list(zip(keys, self._variables, strict=True)), self._code

    @classmethod
    def tree_unflatten(cls, code: _Code, variables: Sequence[jax.Array]) -> "Snapshot":
        return cls(code, variables)

    @property
    def variables(self) -> list[jax.Array]:
        """All weights, in the order of the original's leaves."""
        return list(self._variables)

    @property
    def trainable_variables(self) -> list[jax.Array]:
        """The weights that are parameters."""
        return [self._variables[index] for index in self._code.trainable]

    @property
    def signatures(self) -> dict[str, str]:
        """The signature of each method, as text."""
        return {name: signatures.show(method) for name, method in self._code.methods.items()}

    def with_trainable(self, values: Sequence[jax.Array]) -> "Snapshot":
        """Return a copy of the snapshot that has `values` as its `trainable_variables`."""
        given, wanted = ([v.shape for v in vs] for vs in (values, self.trainable_variables))
        if given != wanted:
            raise MismatchError(f"Expected variables of the shapes {wanted}, but got {given}.")
        new = dict(zip(self._code.trainable, values, strict=True))
        return Snapshot(self._code, [new.get(i, old) for i, old in enumerate(self._variables)])

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._invoke(CALL, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._code.methods:
            raise AttributeError(f"The snapshot has no method {name!r}.")
        return functools.partial(self._invoke, name)

    def __repr__(self) -> str:
        return f"Snapshot({'; '.join(self.signatures.values())})"

    def _invoke(self, name: str, /, *args: object, **kwargs: object) -> Any:
        call = signatures.Call(self._code.methods[name], ARRAYS, args, kwargs)
        if empty := [size for size in call.sizes if call.sizes[size] == 0]:
            raise call.error(f"{empty[0]} is 0, and JAX needs at least 1")
        results = self._code.functions[name](list(self._variables), call.leaves)
        return self._code.builders[name](iter(results))


def load(program: Program, values: dict[str, Any]) -> Snapshot:
    """Build a callable snapshot from a stored program and its weights' `values` by name."""
    variables = []
    for weight in program.description.weights:
        value = values[weight.names[0]]
        if jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
            raise UnsupportedError(
                f"{weight.names[0]} is {value.dtype}. Set JAX's jax_enable_x64 option first."
            )
        variables.append(restored(value, weight.dtype))
    return Snapshot(_Code(program), variables)
