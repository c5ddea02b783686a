"""Tracing a JAX network, and running both the network and its trace for comparison."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.export

from keepstep.runtime.errors import listed
from keepstep.snapshots import introspection, nested
from keepstep.snapshots.description import CALL, VERSION, Description, Program, TreeNode, Weight
from keepstep.snapshots.examples import Dim, Example, SizeExample
from keepstep.snapshots.jax import loading
from keepstep.snapshots.jax.arrays import ARRAYS, is_inexact, stored
from keepstep.snapshots.jax.sources import KerasTraceable, source_for
from keepstep.snapshots.network import Network, Observation, TracedMethod, TraceRequest, cotangent

_Shape: Any = jax.ShapeDtypeStruct
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


class JaxNetwork(Network):
    """A JAX network: a function with parameters, a callable pytree, or a Flax or Keras module."""

    arrays = ARRAYS

    def __init__(self, module: object) -> None:
        self._source = source_for(module)
        super().__init__(self._source.root)
        # The methods that take a single example, as is usual in Equinox, and are run under `vmap`.
        self._single: set[str] = set()

    def signature(self, name: str) -> inspect.Signature | None:
        return self._source.signature(name)

    def layout(self, program: Program) -> list[object]:
        source = self._source
        return [source.static, source.roles, [(v.shape, v.dtype) for v in source.values]]

    def _call(
        self, name: str, values: list[jax.Array], args: tuple[object, ...]
    ) -> tuple[object, list[int]]:
        leaves = nested.leaves(args, ARRAYS.is_array)
        if name not in self._single or not leaves:
            return self._source.call(name, values, args)

        def one(*single: jax.Array) -> object:
            given = iter(single)
            inputs = nested.mapped(args, ARRAYS.is_array, lambda _: next(given))
            return self._source.call(name, values, inputs)[0]

        return jax.vmap(one, [0 if leaf.ndim else None for leaf in leaves])(*leaves), []

    def adapt(self, name: str, example: Example) -> None:
        """Run an Equinox method under `vmap` from now on, if it fails on batched inputs."""
        if not any(base.__module__.startswith("equinox") for base in type(self.root).__mro__):
            return
        batch = Dim("", tuple((i, 0) for i, like in enumerate(example.likes) if like.ndim), 2, 3)
        self._single.discard(name)
        try:
            for size in (batch.size, batch.other):
                self.probe(name, example.arguments(example.leaves({batch: size})))
        except Exception:
            self._single.add(name)

    def build(self, name: str, args: tuple[object, ...]) -> object:
        if isinstance(self._source, KerasTraceable):
            return introspection.method(self.root, name)(*args)
        if name == CALL:
            self.adapt(name, Example(ARRAYS, list(map(str, range(len(args)))), args))
        return self._call(name, self._source.values, args)[0]

    def probe(self, name: str, args: tuple[object, ...]) -> object:
        outputs = []

        def run(values: list[jax.Array], leaves: list[jax.Array]) -> None:
            given = iter(leaves)
            inputs = nested.mapped(args, ARRAYS.is_array, lambda _: next(given))
            output, _ = self._call(name, values, inputs)
            outputs.append(nested.mapped(output, ARRAYS.is_array, _shape_of))

        jax.eval_shape(run, self._source.values, nested.leaves(args, ARRAYS.is_array))
        return outputs[0]

    def trace(self, plan: TraceRequest) -> TracedMethod:
        seen: list[tuple[TreeNode, list[int]]] = []

        def flat(values: list[jax.Array], leaves: list[jax.Array]) -> list[jax.Array]:
            output, changed = self._call(plan.name, values, plan.example.arguments(leaves))
            outputs, arrays = nested.flatten(output, ARRAYS)
            seen.append((outputs, changed))
            return list(arrays.values())

        scope = jax.export.SymbolicScope()
        leaves = [
            _Shape(jax.export.symbolic_shape(",".join(map(str, shape)), scope=scope), like.dtype)
            for shape, like in zip(plan.example.shapes(plan.dims), plan.example.likes, strict=True)
        ]
        file = _serialized(jax.jit(flat), list(map(_shape_of, self._source.values)), leaves)
        outputs, changed = seen[-1]
        if changed and not isinstance(plan.example, SizeExample):
            self.fixed_state.append(
                f"{listed([self._source.names[index] for index in changed])} will not change at "
                "each call as they do now. Put the network into evaluation mode before saving it"
            )
        return TracedMethod(plan.method(outputs, file=f"{plan.name}.exported"), file)

    def pack(self, traces: list[TracedMethod]) -> Program:
        source = self._source
        weights = tuple(
            Weight((name,), role, stored(value)[1])
            for name, role, value in zip(source.names, source.roles, source.values, strict=True)
        )
        description = Description(VERSION, "jax", weights, tuple(p.method for p in traces))
        return Program(description, {trace.method.file: trace.code for trace in traces})

    def values(self, program: Program) -> dict[str, object]:
        pairs = zip(program.description.weights, self._source.values, strict=True)
        return {weight.names[0]: stored(value)[0] for weight, value in pairs}

    def observe(
        self, plan: TraceRequest, leaves: list[jax.Array], program: Program
    ) -> tuple[Observation, Observation | Exception]:
        expected = self._observe(plan, leaves, lambda *args: self._call(plan.name, *args)[0])
        try:
            structure: Any = jax.tree.structure(loading.load(program, self.values(program)))

            def loaded(values: list[jax.Array], args: tuple[object, ...]) -> object:
                return getattr(structure.unflatten(values), plan.name)(*args)

            return expected, self._observe(plan, leaves, loaded)
        except Exception as error:
            return expected, error

    def _observe(
        self, plan: TraceRequest, leaves: list[jax.Array], run: Callable[..., object]
    ) -> Observation:
        source, count = self._source, len(self._source.values)
        names, arrays = [*source.names, *plan.example.paths], [*source.values, *leaves]
        roles = [*source.roles, *["trainable"] * len(leaves)]
        free = [i for i, a in enumerate(arrays) if roles[i] == "trainable" and is_inexact(a)]
        constants: dict[str, object] = {}

        def outputs(arrays: list[jax.Array]) -> dict[str, jax.Array]:
            node, found = nested.flatten(
                run(arrays[:count], plan.example.arguments(arrays[count:])), ARRAYS
            )
            constants.update(nested.constants(node))
            return found

        def loss(
            arrays: list[jax.Array], chosen: dict[int, jax.Array]
        ) -> tuple[jax.Array | float, dict[str, jax.Array]]:
            found = outputs([chosen.get(index, array) for index, array in enumerate(arrays)])
            ends = [(i, found[path]) for i, path in enumerate(sorted(found))]
            terms = [(y.real * cotangent(i, y.shape)).sum() for i, y in ends if is_inexact(y)]
            return sum(terms, 0.0), found

        # Compiling everything at once is much faster than compiling each operation.
        gradients: dict[str, Any] | Exception
        try:
            differentiated = jax.jit(jax.grad(loss, argnums=1, has_aux=True))
            grads, found = differentiated(arrays, {index: arrays[index] for index in free})
            gradients = {names[index]: ARRAYS.to_host(grad) for index, grad in grads.items()}
        except Exception as error:
            gradients, found = error, jax.jit(outputs)(arrays)
        coarse = any(is_inexact(a) and a.dtype.itemsize < 4 for a in (*arrays, *found.values()))
        values = {path: ARRAYS.to_host(array) for path, array in found.items()}
        return Observation(values, constants, gradients, coarse)


def _shape_of(array: jax.Array) -> object:
    return _Shape(array.shape, array.dtype)


def _serialized(function: jax.stages.Wrapped, *specs: object) -> bytes:
    """Export a function for all platforms and with gradients, as far as it supports those."""
    try:
        exported = jax.export.export(function, platforms=_PLATFORMS)(*specs)
    except (NotImplementedError, ValueError):
        exported = jax.export.export(function)(*specs)
    try:
        return bytes(exported.serialize(vjp_order=1))
    # If the network has gradients, the later check reports that the trace lacks them.
    except (NotImplementedError, ValueError):
        return bytes(exported.serialize())


def network_for(module: object) -> Network:
    """Wrap a JAX network for the exporter."""
    return JaxNetwork(module)
