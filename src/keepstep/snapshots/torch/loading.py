"""A loaded PyTorch snapshot: a module with the original's weights under their own names."""

import functools
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from keepstep.adapters.torch import private as modules
from keepstep.runtime.errors import UnsupportedError
from keepstep.snapshots import nested, signatures
from keepstep.snapshots.description import CALL, Method, Program, Weight
from keepstep.snapshots.torch.arrays import TorchArrays, dtype_name, named_dtype
from keepstep.snapshots.torch.graphs import Placement, Runner, Traced

_HOST = torch.device("cpu")


class Routine:
    """One traced method in one mode, decoded from its JSON file and ready to run."""

    def __init__(self, method: Method, file: bytes) -> None:
        self.method, self._file = method, file
        self._traced = traced = msgspec.json.decode(file, type=Traced)
        self._sizes, self._conditions = traced.sizes, traced.conditions
        self._run, self._guards = Runner(traced.graph), Runner(traced.guards)
        self._build = nested.builder(method.outputs, TorchArrays(_HOST))
        takes = len(method.reads) + nested.count(method.inputs)
        gives = nested.count(method.outputs) + len(method.writes)
        counts = traced.graph.inputs, len(traced.graph.outputs), len(traced.guards.outputs)
        if counts != (takes, gives, len(traced.conditions)):
            raise ValueError(f"the graph of {method.name} does not fit its signature")

    def __reduce__(self) -> tuple[object, ...]:
        return Routine, (self.method, self._file)

    def unmet(self, sizes: dict[str, int]) -> str | None:
        """Return a condition of the trace that these sizes violate, or `None`."""
        if not self._conditions:
            return None
        # Tracing assumes that every size is at least 2. A size of 1 was checked when saving.
        met = self._guards([max(sizes[name], 2) for name in self._sizes], Placement(_HOST, {}))
        return next((text for text, ok in zip(self._conditions, met, strict=True) if not ok), None)

    def __call__(
        self, weights: list[Tensor], leaves: list[Tensor], place: Placement
    ) -> tuple[object, list[Tensor]]:
        """Run the method. Return its output, and the new values of the weights that it replaces."""
        results = self._run(weights + leaves, place)
        return self._build(iter(results)), results[len(results) - len(self.method.writes) :]


class Snapshot(nn.Module):
    """A network that was loaded without its source.

    Its parameters, buffers and state dict are named as the original's were.
    """

    def __init__(self, program: Program, values: dict[str, Tensor]) -> None:
        super().__init__()
        description = program.description
        self._lacking = description.lacking
        self._weights = {weight.names[0]: weight for weight in description.weights}
        self._routines: dict[str, dict[str, Routine]] = {}
        for method in description.methods:
            if not {*method.reads, *method.writes} <= self._weights.keys():
                raise ValueError(f"{method.name} uses a weight that does not exist")
            routine = Routine(method, program.files[method.file])
            self._routines.setdefault(method.name, {})[method.mode] = routine
        for name, weight in self._weights.items():
            self._register(weight, values[name])
        # The weight that shows where, and to which dtype, the module has been moved.
        floating = [name for name in self._weights if values[name].is_floating_point()]
        self._marker = next(iter([*floating, *self._weights]), None)
        self.train(description.mode == "train")

    def _register(self, weight: Weight, value: Tensor) -> None:
        trained = weight.role in ("trainable", "frozen")
        if trained:
            value = nn.Parameter(value.detach(), requires_grad=weight.role == "trainable")
        # `setattr` would refuse a name that is also an attribute of this class.
        for name in weight.names:
            holder: nn.Module = self
            *path, key = name.split(".")
            for part in path:
                holder = modules.submodules(holder).setdefault(part, nn.Module())
            (modules.parameters if trained else modules.buffers)(holder)[key] = value
            if weight.role == "fixed":
                modules.non_persistent(holder).add(key)

    def _holder(self, name: str) -> tuple[nn.Module, str]:
        """Return the submodule that holds the weight with a dotted name, and its key there."""
        holder: nn.Module = self
        *path, key = name.split(".")
        for part in path:
            holder = modules.submodules(holder)[part]
        return holder, key

    def weight_named(self, name: str) -> Tensor:
        """A parameter or a buffer, by a name that it had in the original."""
        holder, key = self._holder(name)
        for held in (modules.parameters(holder), modules.buffers(holder)):
            if key in held:
                return held[key]  # type: ignore[no-any-return]
        return getattr(holder, key)  # type: ignore[no-any-return]

    @property
    def variables(self) -> list[Tensor]:
        """The parameters, and then the buffers that are part of the state dict."""
        kept = (name for name, weight in self._weights.items() if weight.role == "state")
        return [*self.parameters(), *map(self.weight_named, kept)]

    @property
    def trainable_variables(self) -> list[nn.Parameter]:
        """The parameters that require a gradient, in the original's order."""
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    @property
    def signatures(self) -> dict[str, str]:
        """The signature of each method, as text."""
        return {name: signatures.show(self._routine(name).method) for name in self._routines}

    def forward(self, *args: object, **kwargs: object) -> Any:
        """Call the network."""
        return self._invoke(CALL, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("_routines", ()):
            return functools.partial(self._invoke, name)
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        return "\n".join(
            signatures.show(next(iter(r.values())).method) for r in self._routines.values()
        )

    def _routine(self, name: str) -> Routine:
        routines, mode = self._routines[name], "train" if self.training else "eval"
        if "" in routines or mode in routines:
            return routines["" if "" in routines else mode]
        raise UnsupportedError(
            f"This snapshot has no {mode} mode: {self._lacking.get(mode, 'it was not traced')}. "
            f"Call {'eval' if self.training else 'train'}() on it."
        )

    def _invoke(self, name: str, /, *args: object, **kwargs: object) -> Any:
        routine, device, floats = self._routine(name), _HOST, {}
        if self._marker is not None:
            marker, was = self.weight_named(self._marker), self._weights[self._marker].dtype
            device = marker.device
            if dtype_name(marker.dtype) != was:
                floats = {named_dtype(was): marker.dtype}

        def accepts_dtype(given: str, wanted: str) -> bool:
            if "float" in given and "float" in wanted and torch.is_autocast_enabled(device.type):
                return True
            return floats.get(named_dtype(wanted)) is named_dtype(given)

        call = signatures.Call(routine.method, TorchArrays(device), args, kwargs, accepts_dtype)
        if condition := routine.unmet(call.sizes):
            raise call.error(f"its sizes are {call.sizes}, and it was traced for {condition}")
        if self._marker is None and call.leaves:
            device = call.leaves[0].device
        weights = [self.weight_named(weight) for weight in routine.method.reads]
        output, written = routine(weights, call.leaves, Placement(device, floats))
        for weight, value in zip(routine.method.writes, written, strict=True):
            for alias in self._weights[weight].names:
                holder, key = self._holder(alias)
                modules.buffers(holder)[key] = value.detach()
        return output


def load(program: Program, values: dict[str, Tensor]) -> Snapshot:
    """Build a callable snapshot from a stored program and its weights' `values` by name."""
    return Snapshot(program, values)
