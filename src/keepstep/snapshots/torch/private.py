"""The private parts of PyTorch that snapshots use. `tests/snapshots/test_private_api.py` pins them.

The parts that only tracing needs are imported inside functions, since that takes seconds.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributions import Distribution

# The operators that hold the body of a `no_grad` block, of an autocast block, and of branches.
GRAD_MODE, AUTOCAST, COND = "wrap_with_set_grad_enabled", "wrap_with_autocast", "cond"
# This operator asserts that a tensor has the device and the dtype that it was traced with.
ASSERT_METADATA = "aten._assert_tensor_metadata.default"
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def is_operator(target: object) -> bool:
    """Whether a graph's node calls one overload of an operator."""
    return isinstance(target, torch._ops.OpOverload)


def higher_order_name(target: object) -> str | None:
    """Return the name of an operator that takes subgraphs, or `None` for any other target."""
    return target.__name__ if isinstance(target, torch._ops.HigherOrderOperator) else None


def size_expression(size: Any) -> Any:
    """A traced size as a SymPy expression, or as a number if it was fixed."""
    return size if isinstance(size, int) else size.node.expr


def size_conditions(size: Any) -> list[Any]:
    """Return all of a trace's assumptions about its sizes, as SymPy expressions.

    `size` is any symbolic size of that trace.
    """
    return [guard.expr for guard in size.node.shape_env.guards]


def settled(size: Any, expression: Any) -> Any:
    """Simplify `expression` by substituting the symbols that tracing has found to be equal.

    `size` is any symbolic size of that trace.
    """
    return size.node.shape_env.replace(expression)


def categorical_of(distribution: object) -> object:
    """The `Categorical` that a one-hot or multinomial distribution keeps its parameters in."""
    return getattr(distribution, "_categorical", distribution)


def caches(transform: object) -> bool:
    """Whether a transform remembers its last result, which makes its inverse exact."""
    return bool(getattr(transform, "_cache_size", 0))


@contextlib.contextmanager
def no_validation() -> Iterator[None]:
    """Disable argument validation in distributions, even in those that explicitly enable it."""
    cls: Any = Distribution
    before = cls._validate_args
    cls._validate_args = property(lambda _: False, lambda *_: None)
    try:
        yield
    finally:
        cls._validate_args = before


@contextlib.contextmanager
def any_sequence_length() -> Iterator[None]:
    """Let RNN, LSTM and GRU layers be traced with a dynamic sequence length inside this block.

    The exported graph holds such a layer as one operator. But to infer its output shapes, PyTorch
    unrolls it over the example's time steps, which fixes their number. This replaces the unrolling
    by a function that only computes shapes.

    PyTorch's own workaround is not used, because it caches a compiled loop, and so one export could
    fix the sizes of the next.
    """
    from unittest import mock

    from torch._decomp import global_decomposition_table

    layers = [getattr(torch.ops.aten, name).input for name in _RECURRENT]
    composite = torch._C.DispatchKey.CompositeImplicitAutograd

    def forget() -> None:
        for layer in layers:
            layer._dispatch_cache.clear()

    with contextlib.ExitStack() as stack:
        stack.callback(forget)
        for layer in layers:
            for table, key in (
                (global_decomposition_table["post_autograd"], layer),
                (layer.py_kernels, composite),
            ):
                stack.enter_context(mock.patch.dict(table, {key: _recurrent_shapes}))
        forget()
        yield


def _recurrent_shapes(x: Any, state: Any, weights: Any, *settings: Any) -> tuple[Any, ...]:
    """Return tensors with the shapes of a recurrent layer's results, and arbitrary values."""
    *_, bidirectional, batch_first = settings
    states = list(state) if isinstance(state, list | tuple) else [state]
    length, batch = x.shape[int(batch_first)], x.shape[1 - batch_first]
    # Adding this makes the results require a gradient exactly if the real ones would.
    mark = x.sum() + weights[0].sum()
    output = x.new_empty(length, batch, states[0].shape[2] * (1 + bidirectional)) + mark
    finals = (x.new_empty(part.shape) + mark for part in states)
    return output.transpose(0, 1) if batch_first else output, *finals
