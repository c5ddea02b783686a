"""The private parts of PyTorch that snapshots use. `tests/snapshots/test_private_api.py` pins them.

Those that only tracing needs are imported there, since they take seconds.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributions import Distribution

# The operators that hold the body of a `no_grad` block, of an autocast block, and of branches.
GRAD_MODE, AUTOCAST, COND = "wrap_with_set_grad_enabled", "wrap_with_autocast", "cond"
# It pins a tensor to the device and the dtype that it was traced with.
ASSERT_METADATA = "aten._assert_tensor_metadata.default"


def is_operator(target: Any) -> bool:
    """Whether a graph's node calls one overload of an operator."""
    return isinstance(target, torch._ops.OpOverload)


def higher_order_name(target: Any) -> str | None:
    """The name of an operator that takes graphs."""
    return target.__name__ if isinstance(target, torch._ops.HigherOrderOperator) else None


def size_expression(size: Any) -> Any:
    """A traced size as a SymPy expression, or as a number if it was fixed."""
    return size if isinstance(size, int) else size.node.expr


def size_conditions(size: Any) -> list[Any]:
    """As SymPy expressions, all that the trace to which a size belongs has assumed of sizes."""
    return [guard.expr for guard in size.node.shape_env.guards]


def settled(size: Any, expression: Any) -> Any:
    """An expression in the symbols that are left after tracing has equated some."""
    return size.node.shape_env.replace(expression)


def categorical_of(distribution: Any) -> Any:
    """The `Categorical` that a one-hot or multinomial distribution keeps its parameters in."""
    return getattr(distribution, "_categorical", distribution)


def caches(transform: Any) -> bool:
    """Whether a transform remembers its last result, which makes its inverse exact."""
    return bool(getattr(transform, "_cache_size", 0))


@contextlib.contextmanager
def no_validation() -> Iterator[None]:
    """Keep distributions from checking their arguments' values, even if they are told to."""
    cls: Any = Distribution
    before = cls._validate_args
    cls._validate_args = property(lambda _: False, lambda *_: None)
    try:
        yield
    finally:
        cls._validate_args = before


@contextlib.contextmanager
def any_sequence_length() -> Iterator[None]:
    """Keep `nn.LSTM` and `nn.GRU` from fixing the length of the sequence that they trace."""
    from torch.export import _patches

    def forget() -> None:
        for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            operator._dispatch_cache.clear()

    try:
        with (
            _patches.register_lstm_while_loop_decomposition(),
            _patches.register_gru_while_loop_decomposition(),
        ):
            forget()
            yield
    finally:
        forget()
