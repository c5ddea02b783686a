"""Tracing a TensorFlow network, and running both the network and its trace for comparison."""

import contextlib
import inspect
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import tensorflow as tf

from keepstep.adapters.tensorflow.private import has_own_state
from keepstep.adapters.tensorflow.variables import is_collective
from keepstep.manifest.dtypes import Array
from keepstep.snapshots import introspection, nested
from keepstep.snapshots.description import (
    VERSION,
    Description,
    Program,
    TreeNode,
    UnfaithfulError,
    Weight,
)
from keepstep.snapshots.examples import SizeExample
from keepstep.snapshots.network import Network, Observation, TracedMethod, TraceRequest, cotangent
from keepstep.snapshots.tensorflow import loading, operations, private
from keepstep.snapshots.tensorflow.arrays import ARRAYS

# Stateful operations that return different values in each run have one of these in their names.
_RANDOM = ("Random", "Multinomial", "TruncatedNormal", "Sampler")


def _refuse_variable(_: object, **arguments: object) -> NoReturn:
    raise UnfaithfulError(
        f"it is not built, as calling it creates the variable {arguments.get('name')!r}. Call it, "
        "or keepstep.create_variables, first"
    )


def _unwrapped(variable: Any) -> Any:
    return variable if isinstance(variable, tf.Variable) else variable.value  # Keras 3's.


def _spec_of(array: Any) -> Any:
    return tf.TensorSpec(array.shape, array.dtype) if hasattr(array, "shape") else None


class TensorFlowNetwork(Network):
    """A `tf.Module`, a Keras model, or a function that wraps those.

    The live network is only run in graphs with fixed shapes. Such graphs take the same branches as
    an eager call, and do not advance the RNG state of eager code.
    """

    arrays = ARRAYS

    def __init__(self, root: object) -> None:
        super().__init__(root)
        self._loaded: tuple[Program, Any] | None = None

    def _variables(self) -> tuple[list[Any], list[Any]]:
        """Return two lists: the modules' trainable variables, and all their variables."""
        trainable: list[Any] = []
        every: list[Any] = []
        for _, module in introspection.walk(self.root, introspection.family):
            # Sonnet and Keras refuse to list the variables of a module that has none yet.
            with contextlib.suppress(ValueError, AttributeError):
                every += map(_unwrapped, module.variables)
                trainable += map(_unwrapped, module.trainable_variables)
        return trainable, every

    def layout(self, program: Program) -> list[object]:
        return [self.root, *([id(v) for v in found] for found in self._variables())]

    def build(self, name: str, args: tuple[object, ...]) -> object:
        return introspection.method(self.root, name)(*args)

    def _function(
        self,
        name: str,
        arguments: Callable[[list[Any]], tuple[object, ...]],
        specs: Sequence[object],
    ) -> tuple[Any, Any]:
        """Trace a method over a flat list of tensors. Returns the graph and its symbolic output."""
        if shared := [
            variable.name for variable in self._variables()[1] if is_collective(variable)
        ]:
            raise UnfaithfulError(
                f"reading {shared[0]} needs all workers, but one worker saves a snapshot. Copy the "
                "weights into a network that was built outside the strategy's scope"
            )
        method, seen = introspection.method(self.root, name), []
        # Autograph turns a branch on a tensor into a part of the graph.
        converted = tf.autograph.to_graph(_apply)

        def flat(*leaves: object) -> object:
            with tf.variable_creator_scope(_refuse_variable):
                seen.append(converted(method, arguments(list(leaves))))
            node, found = nested.flatten(seen[-1], ARRAYS)
            return nested.builder(node, ARRAYS)(iter(found.values()))

        return tf.function(flat, autograph=False).get_concrete_function(*specs), seen[-1]

    def probe(self, name: str, args: tuple[object, ...]) -> object:
        def arguments(leaves: list[Any]) -> Any:
            return nested.mapped(args, ARRAYS.is_array, lambda _: leaves.pop(0))

        specs = list(map(_spec_of, nested.leaves(args, ARRAYS.is_array)))
        return nested.mapped(self._function(name, arguments, specs)[1], ARRAYS.is_array, _spec_of)

    def trace(self, plan: TraceRequest) -> TracedMethod:
        specs = [
            tf.TensorSpec([None if isinstance(size, str) else size for size in shape], like.dtype)
            for shape, like in zip(plan.example.shapes(plan.dims), plan.example.likes, strict=True)
        ]
        function, _ = self._function(plan.name, plan.example.arguments, specs)
        if refused := sorted(op for op in _operations(function) if not operations.is_allowed(op)):
            raise UnfaithfulError(
                f"it uses the operator {refused[0]}, which is not among those that a snapshot may "
                "run. Keep Python functions, printing and files out of the network"
            )
        return TracedMethod(plan.method(TreeNode("array"), file=loading.GRAPH), (function, specs))

    def pack(self, traces: list[TracedMethod]) -> Program:
        trainable, every = self._variables()
        captured = [v for trace in traces for v in trace.code[0].variables]
        known = set(map(id, every))
        trainable += [v for v in captured if v.trainable and id(v) not in known]
        trained = {id(v): v for v in trainable}
        holder = private.StatefulObject()
        holder.variables = list((trained | {id(v): v for v in every + captured}).values())
        holder.trainable_variables = list(trained.values())
        holder.resources = self._resources()
        for trace in traces:
            setattr(holder, trace.method.name, _structured(trace))
        with tempfile.TemporaryDirectory(prefix="keepstep-") as folder:
            tf.saved_model.save(holder, folder, signatures={})
            files = _read(folder, loading.GRAPH) | _read(folder, f"{loading.ASSETS}/*")
        names = introspection.distinct([v.name.removesuffix(":0") for v in holder.variables])
        weights = tuple(
            Weight((name,), "trainable" if id(v) in trained else "state", v.dtype.name)
            for name, v in zip(names, holder.variables, strict=True)
        )
        outputs = tf.nest.flatten([trace.code[0].structured_outputs for trace in traces])
        distributions = any("tensorflow_probability" in type(o).__module__ for o in outputs)
        methods = tuple(trace.method for trace in traces)
        description = Description(VERSION, "tensorflow", weights, methods, "", {}, distributions)
        return Program(description, files, live=holder)

    def _resources(self) -> list[Any]:
        """Return the modules' lookup tables. Only static tables with an initialiser are allowed."""
        found = [
            value
            for _, module in introspection.walk(self.root)
            for value in getattr(module, "__dict__", {}).values()
            if isinstance(value, tf.saved_model.experimental.TrackableResource)
        ]
        if changing := [table for table in found if has_own_state(type(table))]:
            raise UnfaithfulError(f"it holds a {type(changing[0]).__name__}. Use a static table")
        return found

    def values(self, program: Program) -> dict[str, object]:
        pairs = zip(program.description.weights, program.live.variables, strict=True)
        return {weight.names[0]: variable.numpy()[...] for weight, variable in pairs}

    def beside(self, program: Program) -> Iterator[tuple[str, bytes]]:
        with tempfile.TemporaryDirectory(prefix="keepstep-") as folder:
            tf.train.Checkpoint(program.live).write(f"{folder}/variables/variables")
            yield from _read(folder, "variables/*").items()
        yield from program.files.items()

    def observe(
        self, plan: TraceRequest, leaves: list[Any], program: Program
    ) -> tuple[Observation, Observation | Exception]:
        variables = list(program.live.variables)
        if isinstance(plan.example, SizeExample):
            args = plan.example.arguments(leaves)
            function, _ = self._function(plan.name, lambda _: args, [])
            live: Any = lambda _: function()  # noqa: E731
        else:
            function, _ = self._function(
                plan.name, plan.example.arguments, [*map(_spec_of, leaves)]
            )
            live = lambda inputs: function(*inputs)  # noqa: E731
        expected = _observe(plan, leaves, live, variables, program)
        expected.random = _is_random(function)
        try:
            if self._loaded is None or self._loaded[0] is not program:
                self._loaded = program, loading.load(program, self.values(program))
            snapshot = self._loaded[1]

            def loaded(inputs: list[object]) -> object:
                return getattr(snapshot, plan.name)(*plan.example.arguments(inputs))

            return expected, _observe(plan, leaves, loaded, snapshot.variables, program)
        except Exception as error:
            return expected, error


def _apply(function: Callable[..., object], args: tuple[object, ...]) -> object:
    return function(*args)


def _structured(trace: TracedMethod) -> Any:
    """Wrap a flat trace in a `tf.function` that takes the original named, nested arguments.

    This is the function that users of `tf.saved_model.load` call.
    """
    (function, specs), inputs = trace.code, trace.method.inputs
    names = [
        key for key, node in zip(inputs.keys, inputs.children, strict=True) if nested.count(node)
    ]

    def call(*args: object) -> object:
        return function(*nested.leaves(args, ARRAYS.is_array))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    call.__signature__ = inspect.Signature([inspect.Parameter(str(n), kind) for n in names])  # type: ignore[attr-defined]
    return tf.function(call, loading.arguments(inputs, specs), autograph=False)


def _read(folder: str, pattern: str) -> dict[str, bytes]:
    paths = sorted(Path(folder).glob(pattern))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _operations(function: Any) -> set[str]:
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    return {node.op for node in nodes}


def _is_random(function: Any) -> bool:
    ops = (op for op in _operations(function) if not op.startswith("Stateless"))
    return any(word in op for op in ops for word in _RANDOM)


def _observe(
    plan: TraceRequest,
    leaves: list[Any],
    run: Callable[..., object],
    variables: list[Any],
    program: Program,
) -> Observation:
    named = dict(zip((w.names[0] for w in program.description.weights), variables, strict=True))
    inputs = dict(zip(plan.example.paths, leaves, strict=True))
    sources = {k: v for k, v in (named | inputs).items() if v.dtype.is_floating}
    before = {name: variable.read_value() for name, variable in named.items()}
    try:
        with tf.GradientTape() as tape:
            tape.watch([leaf for leaf in leaves if leaf.dtype.is_floating])
            outputs = _output_tensors(run(leaves))
            terms = [
                tf.reduce_sum(outputs[path] * tf.cast(cotangent(i, y.shape), y.dtype))
                for i, (path, y) in enumerate(sorted(outputs.items(), key=lambda item: item[0]))
                if y.dtype.is_floating
            ]
        states = {f"the new {name}": v for name, v in named.items() if not v.trainable}
        observation = Observation({k: ARRAYS.to_host(v) for k, v in (outputs | states).items()}, {})
        observation.gradients = _gradients(tape, terms, sources)
    finally:
        for name, variable in named.items():
            if not tf.reduce_all(variable == before[name]):
                variable.assign(before[name])
    tensors = (*outputs.values(), *sources.values())
    observation.coarse = any(t.dtype.is_floating and t.dtype.size < 4 for t in tensors)
    return observation


def _output_tensors(output: object) -> dict[str, tf.Tensor]:
    """Flatten an output to tensors by path. A composite tensor is split into its components."""
    return {
        path + (f" (part {position})" if part is not leaf else ""): tf.convert_to_tensor(part)
        for path, leaf in nested.flatten(output, ARRAYS)[1].items()
        for position, part in enumerate(_components(leaf))
    }


def _gradients(
    tape: tf.GradientTape, terms: list[tf.Tensor], sources: dict[str, tf.Tensor]
) -> dict[str, Array] | Exception:
    """Return the gradients of the sum of `terms`, or the error if TensorFlow has none."""
    try:
        grads = tape.gradient(terms, sources) if terms else {}
        return {
            name: ARRAYS.to_host(tf.convert_to_tensor(grad))
            for name, grad in grads.items()
            if grad is not None
        }
    except (LookupError, tf.errors.OpError) as error:
        return error


def _components(leaf: Any) -> list[Any]:
    if isinstance(leaf, tf.Tensor | tf.Variable):
        return [leaf]
    return list(tf.nest.flatten(leaf, expand_composites=True))


def network_for(module: object) -> Network:
    """Wrap a TensorFlow network for the exporter."""
    return TensorFlowNetwork(module)
