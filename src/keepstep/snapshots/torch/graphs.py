"""The stored form of a traced method, and the interpreter that runs it."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from keepstep.snapshots.torch import operators

# A stored argument is a JSON scalar, a list of arguments, or an object with one of these keys.
VALUE, DEVICE, NAMED, FLOAT, COMPLEX = "value", "device", "torch", "float", "complex"
NAMED_TYPES = (torch.dtype, torch.layout, torch.memory_format)


@dataclass
class Step:
    """One operator call in a traced graph.

    `op` is a name such as `aten.add.Tensor`. The operators `block.cond`, `block.autocast` and
    `block.grad_mode` run subgraphs, which are in `bodies`. For all others, `bodies` is empty.
    """

    op: str
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    bodies: "list[Graph]" = field(default_factory=list)


@dataclass
class Graph:
    """A traced computation: the number of its inputs, its steps in order, and its outputs.

    Arguments and outputs refer to values by number. The inputs are numbered first, and then the
    result of each step.
    """

    inputs: int
    steps: list[Step]
    outputs: list[Any]


@dataclass
class Traced:
    """The contents of one traced method's JSON file: its graph, and the input sizes it accepts.

    Attributes:
        sizes: The names of the dynamic dimensions, whose sizes are the inputs of `guards`.
        guards: Evaluates the trace's assumptions about those sizes.
        conditions: Each of those assumptions as text.
    """

    graph: Graph
    sizes: list[str]
    guards: Graph
    conditions: list[str]


class Placement(NamedTuple):
    """The device and the dtypes to run a graph with.

    If the snapshot has been cast, as by `half()`, `floats` maps the traced dtype to the current
    one.
    """

    device: torch.device
    floats: dict[torch.dtype, torch.dtype]


_Get = Callable[[list[Any], Placement], Any]


@dataclasses.dataclass
class _Ready:
    """A step that is ready to run. `dead` has the numbers of the values it is the last to use."""

    function: Callable[..., Any]
    args: list[_Get]
    kwargs: dict[str, _Get]
    is_block: bool
    dead: list[int]


class Runner:
    """A validated graph that is ready to call. It is interpreted, and never compiled as source."""

    def __init__(self, graph: Graph) -> None:
        self.inputs = graph.inputs
        self._steps: list[_Ready] = []
        self._last_use: dict[int, int] = {}
        for step in graph.steps:
            args = list(map(self._getter, step.args))
            kwargs = {key: self._getter(arg) for key, arg in step.kwargs.items()}
            block = _BLOCKS.get(step.op)
            function = block(*map(Runner, step.bodies)) if block else operators.find(step.op)
            self._steps.append(_Ready(function, args, kwargs, block is not None, []))
        self._outputs = list(map(self._getter, graph.outputs))
        for value, position in self._last_use.items():
            if position < len(self._steps):
                self._steps[position].dead.append(value)

    def __call__(self, inputs: Sequence[Any], place: Placement) -> list[Any]:
        values = list(inputs)
        for step in self._steps:
            args = [get(values, place) for get in step.args]
            if step.is_block:
                values.append(step.function(place, *args))
            elif step.kwargs:
                kwargs = {key: get(values, place) for key, get in step.kwargs.items()}
                values.append(step.function(*args, **kwargs))
            else:
                values.append(step.function(*args))
            for value in step.dead:  # Free the memory before the next step.
                values[value] = None
        return [get(values, place) for get in self._outputs]

    def _getter(self, arg: object) -> _Get:
        """Return a function that produces a stored argument's value while the graph runs."""
        if isinstance(arg, list):
            getters = list(map(self._getter, arg))
            return lambda values, place: [get(values, place) for get in getters]
        if not isinstance(arg, dict):
            return lambda values, place: arg
        ((kind, content),) = arg.items()
        if kind == VALUE:
            if type(content) is not int or not 0 <= content < self.inputs + len(self._steps):
                raise ValueError(f"step {len(self._steps)} uses a value that does not exist")
            self._last_use[content] = len(self._steps)
            return lambda values, place: values[content]
        if kind == DEVICE and content is None:
            return lambda values, place: place.device
        constant = _constant(kind, content)
        if isinstance(constant, torch.dtype):
            return lambda values, place: place.floats.get(constant, constant)
        return lambda values, place: constant


def _constant(kind: str, content: Any) -> Any:
    if kind == NAMED and isinstance(vars(torch).get(content), NAMED_TYPES):
        return vars(torch)[content]
    if kind == DEVICE and content == "cpu":
        return torch.device("cpu")
    if kind in (FLOAT, COMPLEX):
        return (float if kind == FLOAT else complex)(content)
    raise ValueError(f"{kind!r}: {content!r} is no argument")


def _grad_mode(body: Runner) -> Callable[..., object]:
    def run(place: Placement, enabled: bool, inputs: list[object]) -> object:
        with torch.set_grad_enabled(enabled):
            return body(inputs, place)

    return run


def _autocast(body: Runner) -> Callable[..., object]:
    def run(
        place: Placement,
        device: torch.device,
        dtype: torch.dtype,
        enabled: bool,
        inputs: list[object],
    ) -> object:
        with torch.autocast(device.type, dtype, enabled):
            return body(inputs, place)

    return run


def _cond(then: Runner, otherwise: Runner) -> Callable[..., object]:
    def run(place: Placement, condition: object, inputs: list[object]) -> object:
        return (then if condition else otherwise)(inputs, place)

    return run


_BLOCKS: dict[str, Callable[..., Callable[..., object]]] = {
    "block.grad_mode": _grad_mode,
    "block.autocast": _autocast,
    "block.cond": _cond,
}
