"""Tracing a PyTorch network, and running both the network and its trace for comparison."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import torch
import xxhash
from torch import Tensor, nn
from torch.export import Dim

from keepstep.adapters.torch import devices
from keepstep.adapters.torch.rng import GlobalRandom
from keepstep.adapters.torch.wrappers import unwrap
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
from keepstep.snapshots.examples import BATCH
from keepstep.snapshots.network import Network, Observation, TracedMethod, TraceRequest, cotangent
from keepstep.snapshots.torch import encoding, private
from keepstep.snapshots.torch.arrays import TorchArrays, dtype_name
from keepstep.snapshots.torch.graphs import Traced
from keepstep.snapshots.torch.loading import Routine, Snapshot
from keepstep.snapshots.torch.sources import KerasTraceable, ModuleSource, Traceable

# Some kernels accept at most 65,535, so even a network without branches may have a guard for that
# limit.
_BATCH_SIZES = (*range(2, 258), *(2**n + d for n in range(9, 16) for d in (-1, 0, 1)), 65_535)


class _Function(nn.Module):
    """Wraps a function in a module without weights, since `torch.export` takes only modules."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.function = function

    def forward(self, weights: list[Tensor], leaves: list[Tensor]) -> object:
        return self.function(weights, leaves)


def _differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@contextlib.contextmanager
def _without_autocast(grad: bool) -> Iterator[None]:
    """Turn off autocast and inference mode in a block, and enable gradients only with `grad`."""
    device = devices.accelerator()
    with torch.inference_mode(False), torch.set_grad_enabled(grad), contextlib.ExitStack() as stack:
        for kind in {"cpu", device.type if device else "cpu"}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


class TorchNetwork(Network):
    """A module, a function around modules, or a Keras model."""

    arrays: TorchArrays

    def __init__(self, root: object) -> None:
        super().__init__(unwrap(root).module if isinstance(root, nn.Module) else root)
        keras = "keras" in (
            introspection.family(part)
            for _, part in introspection.walk(self.root, introspection.family)
        )
        self._source: Traceable = (KerasTraceable if keras else ModuleSource)(self.root)
        self._weights = self._source.weights
        self.arrays = TorchArrays(
            next((w.value.device for w in self._weights), torch.device("cpu"))
        )
        self._constants: dict[str, Tensor] = {}

    def modes(self) -> list[str]:
        return self._source.modes()

    def layout(self, program: Program) -> list[object]:
        stored = {weight.names[0] for weight in program.description.weights}
        return [self.root] + [
            (w.names, w.role, w.value.dtype, nn.parameter.is_lazy(w.value) or w.value.shape)
            for w in self._weights
            if w.listed or w.names[0] in stored
        ]

    def build(self, name: str, args: tuple[object, ...]) -> object:
        # Use eval mode, so that the zero inputs do not affect running statistics.
        found = [part for _, part in introspection.walk(self.root) if isinstance(part, nn.Module)]
        training = [module for module in found if module.training]
        try:
            for module in training:
                module.training = False
            with _without_autocast(grad=False):
                return introspection.method(self.root, name)(*args)
        finally:
            for module in training:
                module.training = True

    def _copies(self, *, unfreeze: bool = False) -> list[Tensor]:
        """Clone the weights. With `unfreeze`, the clones of frozen ones require gradients too."""
        copies = []
        for names, role, value, _ in self._weights:
            if nn.parameter.is_lazy(value) or value.is_meta:
                raise UnfaithfulError(
                    f"{names[0]} has no values yet. Call the network, or "
                    "keepstep.create_variables, first"
                )
            if type(value.detach()) is not Tensor or value.is_quantized:
                raise UnfaithfulError(f"{names[0]} is sharded, quantized or of a class of its own")
            trained = role == "trainable" or (unfreeze and role == "frozen")
            copies.append(value.detach().clone().requires_grad_(trained and _differentiable(value)))
        return copies

    @functools.cached_property
    def _scratch_weights(self) -> list[Tensor]:
        # Frozen weights require gradients here, or layers might take a fast path that has no
        # backward.
        return self._copies(unfreeze=True)

    def _call(
        self, name: str, mode: str, values: list[Tensor], args: tuple[object, ...]
    ) -> tuple[object, dict[int, Tensor]]:
        # A compiled submodule would be recompiled for each trial.
        found = (part for _, part in introspection.walk(self.root) if isinstance(part, nn.Module))
        if all(unwrap(module).module is module for module in found):
            return self._source.call(name, mode, values, args)
        with torch.compiler.set_stance("force_eager"):
            return self._source.call(name, mode, values, args)

    def probe(self, name: str, args: tuple[object, ...]) -> object:
        with _without_autocast(grad=False):
            return self._call(name, self.modes()[0], self._scratch_weights, args)[0]

    def trace(self, plan: TraceRequest) -> TracedMethod:
        seen: list[tuple[TreeNode, list[int]]] = []

        def flat(weights: list[Tensor], leaves: list[Tensor]) -> list[Tensor]:
            args = plan.example.arguments(leaves)
            output, written = self._source.call(plan.name, plan.mode, weights, args)
            outputs, arrays = nested.flatten(output, self.arrays)
            seen.append((outputs, list(written)))
            return [*arrays.values(), *written.values()]

        shapes = plan.example.shapes(plan.dims)
        free = [{axis: n for axis, n in enumerate(shape) if isinstance(n, str)} for shape in shapes]
        dynamic = [None] * len(self._weights), [dict.fromkeys(axes, Dim.AUTO) for axes in free]
        with (
            _without_autocast(grad=True),
            private.no_validation(),
            private.any_sequence_length(),
            contextlib.redirect_stderr(io.StringIO()),  # A failure prints the graph so far.
        ):
            inputs = self._scratch_weights, plan.leaves()
            exported = torch.export.export(
                _Function(flat), inputs, dynamic_shapes=dynamic, strict=False
            )
        return self._encode(plan, exported, free, *seen[-1])

    def _encode(
        self,
        plan: TraceRequest,
        exported: torch.export.ExportedProgram,
        free: list[dict[int, str]],
        outputs: TreeNode,
        written: list[int],
    ) -> TracedMethod:
        """Convert an exported program to its stored form.

        `free` has the names of each input's dynamic axes, and `written` has the indices of the
        weights that the method assigns to.
        """
        nodes = encoding.placeholders(exported.graph_module)
        results = encoding.results(exported.graph_module)
        found = len(nodes) - len(self._weights) - len(free)
        names = [self._constant(exported, s) for s in exported.graph_signature.input_specs[:found]]
        names += [weight.names[0] for weight in self._weights]
        reads = [(name, node) for name, node in zip(names, nodes, strict=False) if node.users]
        leaves, count = nodes[len(names) :], len(results) - len(written)
        # An attribute that is set and never read, such as the last attention map, is not state.
        writes = {
            self._weights[index].names[0]: result
            for index, result in zip(written, results[count:], strict=True)
            if self._weights[index].role == "state" or nodes[found + index].users
        }
        graph = encoding.encode(
            exported.graph_module,
            [node for _, node in reads] + leaves,
            [*results[:count], *writes.values()],
            self.arrays.device,
        )
        sizes = [
            (name, node.meta["val"].shape[axis])
            for node, axes in zip(leaves, free, strict=True)
            for axis, name in axes.items()
        ]
        dims = [dim.name for dim in plan.dims]
        file = msgspec.json.encode(Traced(graph, dims, *encoding.guards(sizes, dims)))
        method = plan.method(
            outputs,
            file=f"{xxhash.xxh3_64_hexdigest(file)}.json",
            reads=tuple(name for name, _ in reads),
            writes=tuple(writes),
        )
        _require_free(Routine(method, file), plan)
        return TracedMethod(method, file)

    def _constant(self, exported: torch.export.ExportedProgram, spec: Any) -> str:
        """Record a constant tensor of the trace, and return a name derived from its contents."""
        value = exported.constants.get(spec.target)
        if not isinstance(value, Tensor):
            raise UnfaithfulError(f"it uses a {type(value).__name__}, which cannot be stored")
        if value.requires_grad:
            raise UnfaithfulError(
                f"it uses a tensor of shape {list(value.shape)} that requires a gradient, and is "
                "none of its parameters. Make that a parameter of one of its modules"
            )
        digest = xxhash.xxh3_64(f"{value.dtype}{list(value.shape)}".encode())
        digest.update(self.arrays.to_host(value).tobytes())
        name = f"constant_{digest.hexdigest()}"
        self._constants.setdefault(name, value.detach().clone())
        return name

    def pack(self, traces: list[TracedMethod]) -> Program:
        methods = tuple(trace.method for trace in traces)
        used = {name for method in methods for name in (*method.reads, *method.writes)}
        constants = {name: value for name, value in self._constants.items() if name in used}
        kept = [w for w in self._weights if w.listed or w.names[0] in used]
        weights = (
            *(Weight(w.names, w.role, dtype_name(w.value.dtype)) for w in kept),
            *(Weight((name,), "fixed", dtype_name(c.dtype)) for name, c in constants.items()),
        )
        description = Description(VERSION, "torch", weights, methods, self.modes()[0])
        return Program(description, {p.method.file: p.code for p in traces}, constants)

    def values(self, program: Program) -> dict[str, object]:
        return {w.names[0]: w.value.detach() for w in self._weights} | program.constants

    def observe(
        self, plan: TraceRequest, leaves: list[Tensor], program: Program
    ) -> tuple[Observation, Observation | Exception]:
        names = [weight.names[0] for weight in self._weights]
        stored = [weight.names[0] for weight in program.description.weights]

        def live(args: tuple[object, ...]) -> tuple[object, dict[str, Tensor]]:
            values = self._copies()
            output, written = self._call(plan.name, plan.mode, values, args)
            after = dict(zip(names, values, strict=True))
            after |= {names[i]: value for i, value in written.items() if names[i] in states}
            return output, after

        def loaded(args: tuple[object, ...]) -> tuple[object, dict[str, Tensor]]:
            constants = {name: value.clone() for name, value in program.constants.items()}
            snapshot = Snapshot(program, dict(zip(names, self._copies(), strict=True)) | constants)
            output = getattr(snapshot.train(plan.mode == "train"), plan.name)(*args)
            return output, {name: snapshot.weight_named(name) for name in stored}

        states = [weight.names[0] for weight in self._weights if weight.role == "state"]
        states = [name for name in states if name in stored]
        rng, start = GlobalRandom(), GlobalRandom().get_state()
        expected = self._observe(plan, leaves, live, states)
        rng.set_state(start)  # Both calls must draw the same dropout masks.
        try:
            return expected, self._observe(plan, leaves, loaded, states)
        except Exception as error:
            return expected, error

    def _observe(
        self, plan: TraceRequest, leaves: list[Tensor], run: Callable[..., Any], states: list[str]
    ) -> Observation:
        with _without_autocast(grad=True), private.no_validation():
            inputs = [leaf.clone().requires_grad_(_differentiable(leaf)) for leaf in leaves]
            output, weights = run(plan.example.arguments([leaf.clone() for leaf in inputs]))
            node, outputs = nested.flatten(output, self.arrays)
            values = outputs | {f"the new {name}": weights[name] for name in states}
            tensors = [*values.values(), *weights.values()]
            observation = Observation(
                {name: self.arrays.to_host(value) for name, value in values.items()},
                nested.constants(node),
                coarse=any(t.is_floating_point() and t.itemsize < 4 for t in tensors),
            )
            sources = weights | dict(zip(plan.example.paths, inputs, strict=True))
            try:
                observation.gradients = self._gradients(outputs, sources)
            except RuntimeError as error:
                observation.gradients = error
        return observation

    def _gradients(
        self, outputs: dict[str, Tensor], sources: dict[str, Tensor]
    ) -> dict[str, Array]:
        ends = {i: outputs[path] for i, path in enumerate(sorted(outputs))}
        ends = {i: end for i, end in ends.items() if end.requires_grad}
        sources = {name: s for name, s in sources.items() if s.requires_grad and s.is_leaf}
        if not (ends and sources):
            return {}
        weighed = [self.arrays.from_host(cotangent(i, end.shape), end) for i, end in ends.items()]
        grads = torch.autograd.grad(
            [*ends.values()], [*sources.values()], weighed, allow_unused=True
        )
        found = zip(sources, grads, strict=True)
        return {name: self.arrays.to_host(grad) for name, grad in found if grad is not None}


def _require_free(routine: Routine, plan: TraceRequest) -> None:
    """Raise `UnfaithfulError` if the trace rejects sizes that its dynamic axes must accept."""
    traced = {dim.name: dim.size for dim in plan.dims}
    for size in _BATCH_SIZES if plan.dims else ():
        if condition := routine.unmet(traced | {BATCH: size}):
            raise UnfaithfulError(
                f"its trace holds only if {condition}. Look for a branch or a loop on the batch "
                "size, or for len(x) where x.shape[0] would do"
            )
    for dim in plan.dims:
        if condition := routine.unmet(traced | {dim.name: dim.other}):
            raise UnfaithfulError(f"its trace holds only if {condition}")


def network_for(module: object) -> Network:
    """Wrap a PyTorch network for the exporter."""
    return TorchNetwork(module)
