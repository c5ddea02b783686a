"""Adam, SGD and RMSprop, with Keras's arguments and defaults."""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor

from keepstep.optim import rules, schedules
from keepstep.optim.settings import Hyper, Variant
from keepstep.optim.torch import updates
from keepstep.optim.torch.base import Optimizer
from keepstep.optim.torch.groups import Setting
from keepstep.optim.torch.updates import Update

P = ParamSpec("P")
T = TypeVar("T")


def _rate_may_come_first(
    init: Callable[Concatenate[T, P], None],
) -> Callable[Concatenate[T, P], None]:
    """Let the arguments be in Keras's order too, which is the same without `params`."""

    @functools.wraps(init)
    def wrapper(self: T, /, *args: Any, **kwargs: Any) -> None:
        if args and _is_rate(args[0]):
            args = (kwargs.pop("params", None), *args)
        init(self, *args, **kwargs)

    return wrapper


def _is_rate(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.ndim == 0 and not value.requires_grad
    is_function = callable(value) and not hasattr(value, "parameters")
    return is_function or isinstance(value, Real | schedules.Schedule)


def _common(learning_rate: Hyper, lr: Hyper, decay: Hyper, variant: str) -> dict[str, Any]:
    rate = learning_rate if lr is None else lr
    return {"learning_rate": rate, "decay": decay, "variant": variant}


class Adam(Optimizer):
    """Keras's Adam, for dense and sparse gradients. Its slots are `m`, `v` and `vhat`.

    Args:
        params: Parameters or groups, as in PyTorch. Others are bound as they appear in
            `minimize` or `apply_gradients`. It can be left out, as in Keras's `Adam(0.01)`.
        learning_rate: The rate. If `lr` is given too, that wins.
        beta_1: How slowly the mean of the gradients moves.
        beta_2: How slowly the mean of their squares moves.
        epsilon: Added to the root of `v` before its bias is corrected, where PyTorch adds it
            after. By default 1e-7, or 1e-8 in the `"tf1"` variant.
        amsgrad: Whether to divide by the largest `v` so far.
        decay: Divides the rate by `1 + decay * iterations`. It is no weight decay.
        variant: Whose rule to follow: `"legacy"` for Keras before 2.11 and
            `tf_keras.optimizers.legacy`, `"current"` for later Keras, or `"tf1"`.
        name: What the names in `variables()` begin with.

    Examples:
        >>> weight = torch.ones((), requires_grad=True)
        >>> optimizer = keepstep.optim.Adam([weight], learning_rate=0.1)
        >>> (weight**2).backward()
        >>> optimizer.step()
        >>> round(weight.item(), 4)
        0.9
    """

    rule = rules.ADAM
    beta_1, beta_2 = Setting("beta_1"), Setting("beta_2")
    epsilon, amsgrad = Setting("epsilon"), Setting("amsgrad")

    @_rate_may_come_first
    def __init__(
        self,
        params: Any = None,
        learning_rate: Hyper = 0.001,
        beta_1: Hyper = 0.9,
        beta_2: Hyper = 0.999,
        epsilon: Hyper = None,
        amsgrad: bool = False,
        *,
        lr: Hyper = None,
        decay: Hyper = 0.0,
        variant: Variant = "legacy",
        name: str = "Adam",
    ) -> None:
        own = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon, "amsgrad": amsgrad}
        super().__init__(params, name, _common(learning_rate, lr, decay, variant) | own)

    def _shortcut(self, factors: rules.Values, dense: list[Update]) -> list[Update]:
        fusable: list[Update] = []
        others: list[Update] = []
        for update in dense:
            (fusable if updates.can_fuse(update) else others).append(update)
        if fusable:
            updates.fused_adam(factors, fusable, self.state)
        return others

    def _fitted(self, values: list[Tensor], targets: list[tuple[str, Tensor]]) -> list[Tensor]:
        # The oldest Keras listed a stand-in for each weight's `vhat` even without AMSGrad.
        if "vhat" not in self.get_slot_names() and len(values) == len(targets) // 2 * 3 + 1:
            values = values[: len(targets)]
        return super()._fitted(values, targets)


class SGD(Optimizer):
    """Keras's gradient descent. Its slot is `momentum`. See `Adam` for the shared arguments.

    Args:
        momentum: How much of the last step is kept. Keras keeps the step itself, so a new rate
            acts only on new gradients. The `"tf1"` variant, like PyTorch, sums gradients.
        nesterov: Whether to look one step ahead.

    Examples:
        >>> weight = torch.ones((), requires_grad=True)
        >>> optimizer = keepstep.optim.SGD([weight], learning_rate=0.1, momentum=0.9)
        >>> (weight**2).backward()
        >>> optimizer.step()
        >>> round(weight.item(), 4)
        0.8
    """

    rule = rules.SGD
    momentum, nesterov = Setting("momentum"), Setting("nesterov")

    @_rate_may_come_first
    def __init__(
        self,
        params: Any = None,
        learning_rate: Hyper = 0.01,
        momentum: Hyper = 0.0,
        nesterov: bool = False,
        *,
        lr: Hyper = None,
        decay: Hyper = 0.0,
        variant: Variant = "legacy",
        name: str = "SGD",
    ) -> None:
        own = {"momentum": momentum, "nesterov": nesterov}
        super().__init__(params, name, _common(learning_rate, lr, decay, variant) | own)


class RMSprop(Optimizer):
    """Keras's RMSprop. Its slots are `rms`, `momentum` and `mg`. See `Adam` for shared arguments.

    Args:
        rho: How slowly the mean of the squared gradients moves.
        momentum: How much of the last step is kept.
        epsilon: By default 1e-7, or 1e-10 in the `"tf1"` variant.
        centered: Whether to divide by the gradients' deviation rather than their size.

    Examples:
        >>> weight = torch.ones((), requires_grad=True)
        >>> optimizer = keepstep.optim.RMSprop([weight], learning_rate=0.1, rho=0.75)
        >>> (weight**2).backward()
        >>> optimizer.step()
        >>> round(weight.item(), 4)
        0.8
    """

    rule = rules.RMSPROP
    rho, momentum = Setting("rho"), Setting("momentum")
    epsilon, centered = Setting("epsilon"), Setting("centered")

    @_rate_may_come_first
    def __init__(
        self,
        params: Any = None,
        learning_rate: Hyper = 0.001,
        rho: Hyper = 0.9,
        momentum: Hyper = 0.0,
        epsilon: Hyper = None,
        centered: bool = False,
        *,
        lr: Hyper = None,
        decay: Hyper = 0.0,
        variant: Variant = "legacy",
        name: str = "RMSprop",
    ) -> None:
        own = {"rho": rho, "momentum": momentum, "epsilon": epsilon, "centered": centered}
        super().__init__(params, name, _common(learning_rate, lr, decay, variant) | own)
