"""Adam, SGD and RMSprop, with Keras's arguments and defaults."""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor

from keepstep.optim import keras_config, schedules, update_rules
from keepstep.optim.hyperparams import Hyper, Variant
from keepstep.optim.torch import updates
from keepstep.optim.torch.base import Optimizer
from keepstep.optim.torch.groups import Setting
from keepstep.optim.torch.updates import Update

P = ParamSpec("P")
T = TypeVar("T")


def _learning_rate_may_come_first(
    init: Callable[Concatenate[T, P], None],
) -> Callable[Concatenate[T, P], None]:
    """Let a constructor be called as in Keras, without `params`, as in `Adam(0.01)`."""

    @functools.wraps(init)
    def wrapper(self: T, /, *args: Any, **kwargs: Any) -> None:
        if args and _is_learning_rate(args[0]):
            args = (kwargs.pop("params", None), *args)
        init(self, *args, **kwargs)

    return wrapper


def _is_learning_rate(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.ndim == 0 and not value.requires_grad
    is_function = callable(value) and not hasattr(value, "parameters")
    return is_function or isinstance(value, Real | schedules.Schedule)


def _common(learning_rate: Hyper, lr: Hyper, decay: Hyper, variant: str) -> dict[str, Any]:
    chosen = learning_rate if lr is None else lr
    return {"learning_rate": chosen, "decay": decay, "variant": variant}


class Adam(Optimizer):
    """Keras's Adam, for dense and sparse gradients. Its slots are `m`, `v` and `vhat`.

    Args:
        params: Parameters or groups, as in PyTorch. Any others are added when passed to
            `minimize` or `apply_gradients`. It can be left out, as in Keras's `Adam(0.01)`.
        learning_rate: The learning rate. `lr` is another name for it, and takes precedence.
        beta_1: The decay factor of the moving average of the gradients.
        beta_2: The decay factor of the moving average of the squared gradients.
        epsilon: Added to the square root of `v` before bias correction, whereas PyTorch adds it
            after. By default 1e-7, or 1e-8 in the `"tf1"` variant.
        amsgrad: Whether to divide by the largest `v` so far.
        decay: Divides the learning rate by `1 + decay * iterations`. This is not weight decay.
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

    rule = update_rules.ADAM
    beta_1, beta_2 = Setting("beta_1"), Setting("beta_2")
    epsilon, amsgrad = Setting("epsilon"), Setting("amsgrad")

    @_learning_rate_may_come_first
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

    def _shortcut(self, factors: update_rules.Values, dense: list[Update]) -> list[Update]:
        fusable: list[Update] = []
        others: list[Update] = []
        for update in dense:
            (fusable if updates.can_fuse(update) else others).append(update)
        if fusable:
            updates.fused_adam(factors, fusable, self.state)
        return others

    def _fitted(self, values: list[Tensor], targets: list[tuple[str, Tensor]]) -> list[Tensor]:
        is_padded = keras_config.has_vhat_placeholders(len(values), len(targets))
        if is_padded and "vhat" not in self.get_slot_names():
            values = values[: len(targets)]
        return super()._fitted(values, targets)


class SGD(Optimizer):
    """Keras's gradient descent. Its slot is `momentum`. See `Adam` for the shared arguments.

    Args:
        momentum: The fraction of the last update that is kept. Keras accumulates updates, so a new
            learning rate applies only to new gradients. The `"tf1"` variant accumulates gradients,
            as PyTorch does.
        nesterov: Whether to use Nesterov momentum.

    Examples:
        >>> weight = torch.ones((), requires_grad=True)
        >>> optimizer = keepstep.optim.SGD([weight], learning_rate=0.1, momentum=0.9)
        >>> (weight**2).backward()
        >>> optimizer.step()
        >>> round(weight.item(), 4)
        0.8
    """

    rule = update_rules.SGD
    momentum, nesterov = Setting("momentum"), Setting("nesterov")

    @_learning_rate_may_come_first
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
        rho: The decay factor of the moving average of the squared gradients.
        momentum: The fraction of the last update that is kept.
        epsilon: By default 1e-7, or 1e-10 in the `"tf1"` variant.
        centered: Whether to divide by the standard deviation of the gradients instead of their root
            mean square.

    Examples:
        >>> weight = torch.ones((), requires_grad=True)
        >>> optimizer = keepstep.optim.RMSprop([weight], learning_rate=0.1, rho=0.75)
        >>> (weight**2).backward()
        >>> optimizer.step()
        >>> round(weight.item(), 4)
        0.8
    """

    rule = update_rules.RMSPROP
    rho, momentum = Setting("rho"), Setting("momentum")
    epsilon, centered = Setting("epsilon"), Setting("centered")

    @_learning_rate_may_come_first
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
