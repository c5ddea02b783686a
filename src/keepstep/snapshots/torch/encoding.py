"""Encoding the result of `torch.export` for storage, without any source paths or names."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import fx

from keepstep.runtime.errors import UnsupportedError
from keepstep.snapshots.description import UnfaithfulError
from keepstep.snapshots.torch import graphs, operators, private
from keepstep.snapshots.torch.graphs import Graph, Step

_PYTHON_NAMES = {function: name for name, function in operators.PYTHON.items()}
# For each operator, the classes of SymPy's and PyTorch's functions of sizes that it computes.
_COMPUTES = {
    "add": "Add",
    "mul": "Mul",
    "pow": "Pow PowByNatural FloatPow",
    "floordiv": "FloorDiv CleanDiv",
    "truediv": "IntTrueDiv FloatTrueDiv",
    "mod": "Mod PythonMod",
    "abs": "Abs",
    "trunc": "TruncToInt",
    "floor": "FloorToInt",
    "ceil": "CeilToInt",
    "round": "RoundToInt",
    "sym_float": "ToFloat",
    "sym_max": "Max",
    "sym_min": "Min",
    "sym_not": "Not",
    "and_": "And",
    "or_": "Or",
    "eq": "Equality",
    "ne": "Unequality",
    "le": "LessThan",
    "ge": "GreaterThan",
    "lt": "StrictLessThan",
    "gt": "StrictGreaterThan",
}
_SYMBOLIC = {cls: op for op, classes in _COMPUTES.items() for cls in classes.split()}


def encode(
    module: Any, inputs: Sequence[fx.Node], outputs: Sequence[object], device: torch.device
) -> Graph:
    """Convert an FX graph module to a storable `Graph` with these inputs and outputs.

    `device` is where the network was traced. References to it are stored as "the device at run
    time".
    """
    numbers = {node: number for number, node in enumerate(inputs)}

    def argument(arg: object) -> Any:
        if isinstance(arg, fx.Node):
            return {graphs.VALUE: numbers[arg]}
        if isinstance(arg, list | tuple):
            return list(map(argument, arg))
        return _constant(arg, device)

    def body(node: fx.Node) -> Graph:
        inner = module.get_submodule(node.target)
        return encode(inner, placeholders(inner), results(inner), device)

    steps: list[Step] = []
    for node in module.graph.nodes:
        if node.op != "call_function" or str(node.target) == private.ASSERT_METADATA:
            continue
        block, args = private.higher_order_name(node.target), node.args
        if block == private.GRAD_MODE:
            step = Step("block.grad_mode", argument([args[0], args[2:]]), {}, [body(args[1])])
        elif block == private.AUTOCAST:
            settings = [torch.device(args[0]), args[1], args[2], args[5:]]
            step = Step("block.autocast", argument(settings), {}, [body(args[4])])
        elif block == private.COND:
            step = Step("block.cond", argument([args[0], args[3]]), {}, list(map(body, args[1:3])))
        else:
            kwargs = {key: argument(arg) for key, arg in node.kwargs.items()}
            step = Step(_name(node.target), argument(args), kwargs)
        numbers[node] = len(inputs) + len(steps)
        steps.append(step)
    return Graph(len(inputs), steps, argument(outputs))


def placeholders(module: fx.GraphModule) -> list[fx.Node]:
    """A graph's inputs."""
    return [node for node in module.graph.nodes if node.op == "placeholder"]


def results(module: Any) -> list[Any]:
    """A graph's outputs."""
    found = module.graph.output_node().args[0]
    return list(found) if isinstance(found, list | tuple) else [] if found is None else [found]


def _name(target: Any) -> str:
    """Return an operator's stored name. Raises `UnfaithfulError` if it is not allowed."""
    name = str(target) if private.is_operator(target) else _PYTHON_NAMES.get(target, "")
    try:
        operators.find(name)
    except UnsupportedError:
        shown = name or getattr(target, "__name__", target)
        raise UnfaithfulError(
            f"it uses the operator {shown}, which is not among those that a snapshot may run. "
            "Write that part with PyTorch's ordinary operators"
        ) from None
    return name


def _constant(arg: object, device: torch.device) -> object:
    if arg is None or isinstance(arg, bool | int | str):
        return arg
    if isinstance(arg, float):
        return float(arg) if math.isfinite(arg) else {graphs.FLOAT: str(arg)}
    if isinstance(arg, complex):
        return {graphs.COMPLEX: str(arg)}
    if isinstance(arg, graphs.NAMED_TYPES):
        return {graphs.NAMED: str(arg).removeprefix("torch.")}
    if isinstance(arg, torch.device):
        return {graphs.DEVICE: "cpu" if arg.type == "cpu" != device.type else None}
    raise UnfaithfulError(
        f"it passes a {type(arg).__name__} to an operator, which cannot be stored"
    )


def guards(sizes: list[tuple[str, Any]], names: list[str]) -> tuple[Graph, list[str]]:
    """Return the trace's assumptions about its dynamic sizes, as a graph over `names` and as text.

    Args:
        sizes: For each dynamic axis of the inputs, its dimension's name and its symbolic size.
        names: The distinct dimension names, in the order in which the graph takes their sizes.
    """
    named = {name: sympy.Symbol(name) for name in names}
    meaning: dict[Any, Any] = {}
    for name, size in sizes:
        if isinstance(symbol := private.size_expression(size), sympy.Symbol):
            meaning.setdefault(symbol, named[name])
    found = [sympy.Eq(named[name], private.size_expression(size)) for name, size in sizes]
    for size in [size for _, size in sizes if not isinstance(size, int)][:1]:
        found += [private.settled(size, condition) for condition in private.size_conditions(size)]
    conditions = dict.fromkeys(condition.xreplace(meaning) for condition in found)
    conditions.pop(sympy.true, None)
    steps: list[Step] = []

    def add(op: str, *args: object) -> object:
        steps.append(Step(f"python.{op}", list(args)))
        return {graphs.VALUE: len(names) + len(steps) - 1}

    def value(expression: Any) -> object:
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression in named.values():
            return {graphs.VALUE: names.index(expression.name)}
        if (op := _SYMBOLIC.get(type(expression).__name__)) is None:
            raise UnfaithfulError(f"its trace depends on {expression}, which cannot be stored")
        args = list(map(value, expression.args))
        return functools.reduce(functools.partial(add, op), args) if args[1:] else add(op, *args)

    outputs = list(map(value, conditions))
    return Graph(len(names), steps, outputs), list(map(str, conditions))
