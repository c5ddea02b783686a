"""Wrappers that present each kind of JAX network as a function of a flat list of weights."""

import functools
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from keepstep.adapters.jax import private
from keepstep.runtime.errors import UnsupportedError
from keepstep.snapshots import introspection
from keepstep.snapshots.description import CALL, Role
from keepstep.snapshots.jax.arrays import is_inexact
from keepstep.snapshots.jax.loading import Snapshot


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _is_instance(obj: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(obj, getattr(sys.modules[module], name))


class Traceable(ABC):
    """A network's weights at the time of wrapping, and a way to call it with other weights.

    Attributes:
        root: The object that has the network's methods.
        static: Everything that is not a weight. The trace is valid as long as this stays equal.
    """

    root: Any
    static: object
    names: list[str]
    roles: list[Role]
    values: list[jax.Array]

    def signature(self, name: str) -> inspect.Signature | None:
        """Return a method's parameters, or `None` if there is no such method."""
        function = introspection.method(self.root, name)
        return None if function is None else introspection.signature(function)

    @abstractmethod
    def call(
        self, name: str, values: Sequence[jax.Array], args: Sequence[object]
    ) -> tuple[object, list[int]]:
        """Call the method `name` with `values` in place of the weights.

        Returns the method's output, and the indices of the weights that it changed.
        """


class TreeSource(Traceable):
    """A callable pytree, such as an Equinox module. Its arrays are the weights."""

    def __init__(self, root: object, tree: object) -> None:
        self.root = root
        self._structure: Any
        pairs, self._structure = jax.tree.flatten_with_path(tree)
        self._others = {i: leaf for i, (_, leaf) in enumerate(pairs) if not _is_array(leaf)}
        self._paths = [path for path, leaf in pairs if _is_array(leaf)]
        self.values = [jax.numpy.asarray(leaf) for _, leaf in pairs if _is_array(leaf)]
        names = (jax.tree_util.keystr(path, simple=True, separator=".") for path in self._paths)
        self.names = introspection.distinct([name or "params" for name in names])
        self.roles = ["trainable" if is_inexact(value) else "state" for value in self.values]
        self.static = self._structure, self._others
        if isinstance(tree, Snapshot):
            trained = set(map(id, tree.trainable_variables))
            self._only([id(variable) in trained for variable in tree.variables])

    def _only(self, trained: Sequence[bool]) -> None:
        """Mark each weight for which `trained` is false as state, so that it is not trainable."""
        self.roles = [r if keep else "state" for r, keep in zip(self.roles, trained, strict=True)]

    def _tree(self, values: Sequence[jax.Array]) -> object:
        """Rebuild the pytree with `values` in place of its arrays."""
        given, count = iter(values), len(values) + len(self._others)
        leaves = [self._others[i] if i in self._others else next(given) for i in range(count)]
        return self._structure.unflatten(leaves)

    def call(
        self, name: str, values: Sequence[jax.Array], args: Sequence[object]
    ) -> tuple[object, list[int]]:
        return introspection.method(self._tree(values), name)(*args), []


class FunctionSource(TreeSource):
    """A function and its parameters, which the function and its methods take as first argument."""

    def __init__(self, function: Callable[..., object], params: object) -> None:
        super().__init__(function, params)
        self.static = function, self.static
        if isinstance(params, Mapping) and "params" in params:  # Flax's collections.
            self._only([path[0].key == "params" for path in self._paths])

    def signature(self, name: str) -> inspect.Signature | None:
        if (full := super().signature(name)) is None:
            return None
        listed = list(full.parameters.values())
        first_is_named = bool(listed) and listed[0].kind < inspect.Parameter.VAR_POSITIONAL
        return full.replace(parameters=listed[first_is_named:])

    def call(
        self, name: str, values: Sequence[jax.Array], args: Sequence[object]
    ) -> tuple[object, list[int]]:
        return introspection.method(self.root, name)(self._tree(values), *args), []


class LinenSource(FunctionSource):
    """A Flax Linen module and its variables."""

    def signature(self, name: str) -> inspect.Signature | None:
        return Traceable.signature(self, name)

    def call(
        self, name: str, values: Sequence[jax.Array], args: Sequence[object]
    ) -> tuple[object, list[int]]:
        def method(bound: object, *args: object) -> object:
            return introspection.method(bound, name)(*args)

        return self.root.apply(self._tree(values), *args, method=method), []


class NnxSource(TreeSource):
    """A Flax NNX module."""

    def __init__(self, root: object) -> None:
        self._nnx = nnx = sys.modules["flax.nnx"]
        self._graph, state = nnx.split(root)
        super().__init__(root, state)
        self.static = self._graph, self.static
        self.names = [name.removesuffix(".value") for name in self.names]
        _, variables = private.nnx_classes(nnx)
        held = jax.tree.leaves(state, is_leaf=lambda leaf: isinstance(leaf, variables))
        kinds = [private.nnx_kind(v) for v in held for x in jax.tree.leaves(v) if _is_array(x)]
        self._only([issubclass(kind, nnx.Param) for kind in kinds])

    def call(
        self, name: str, values: Sequence[jax.Array], args: Sequence[object]
    ) -> tuple[object, list[int]]:
        module = self._nnx.merge(self._graph, self._tree(values))
        output = introspection.method(module, name)(*args)
        after = filter(_is_array, jax.tree.leaves(self._nnx.state(module)))
        pairs = enumerate(zip(after, values, strict=False))
        return output, [index for index, (new, old) in pairs if new is not old]


class KerasTraceable(Traceable):
    """Keras 3 layers, on the JAX backend."""

    def __init__(self, root: object) -> None:
        from keepstep.snapshots import keras_layers

        self._layers = layers = keras_layers.KerasTraceable(root)
        self.root = self.static = root
        self.names, self.roles = layers.names, layers.roles
        self.values = [variable.value for variable in layers.variables]

    def call(
        self, name: str, values: Sequence[jax.Array], args: Sequence[object]
    ) -> tuple[object, list[int]]:
        output, written = self._layers.call(name, values, args)
        return output, list(written)


def source_for(module: Any) -> Traceable:
    """Wrap any kind of JAX network that `save_snapshot` accepts."""
    if isinstance(module, functools.partial) and len(module.args) == 1:
        keywords = module.keywords
        module = (
            functools.partial(module.func, **keywords) if keywords else module.func,
            *module.args,
        )
    if _is_instance(module, "flax.linen", "Module") and module.scope is not None:
        module = module.unbind()
    if type(module) is tuple:
        function, params = module
        if getattr(function, "__name__", "") == "apply" and inspect.ismethod(function):
            owner = function.__self__
            function = owner if _is_instance(owner, "flax.linen", "Module") else function
        linen = _is_instance(function, "flax.linen", "Module")
        return (LinenSource if linen else FunctionSource)(function, params)
    if _is_instance(module, "flax.nnx", "Module"):
        return NnxSource(module)
    if "keras" in (
        introspection.family(part) for _, part in introspection.walk(module, introspection.family)
    ):
        return KerasTraceable(module)
    if jax.tree.leaves(module) and jax.tree.leaves(module)[0] is module:
        raise UnsupportedError(
            f"This {type(module).__name__} does not show its weights. Pass a pair (function, "
            f"params), in which the function's {CALL} takes params first. For a Linen module, "
            "that is (module, variables)."
        )
    return TreeSource(module, module)
