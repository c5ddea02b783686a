"""`Gradients`, which makes a model's accumulated gradients trackable."""

from collections.abc import Iterable
from typing import Any

from keepstep.graph import registry
from keepstep.graph.adapter import Group, OptimizerAdapter
from keepstep.manifest.saved import GRADIENTS


class Gradients:
    """Tracks the `.grad` of PyTorch parameters, so that a run can resume between optimizer steps.

    A gradient is matched through its parameter, as optimizer state is. A parameter that had no
    gradient when it was saved has none after a restore. A checkpoint that was saved without
    `Gradients` can still be restored.

    Args:
        module_or_parameters: A module, or some parameters.

    Examples:
        >>> model = torch.nn.Linear(2, 2)
        >>> ckpt = keepstep.Checkpoint(model=model, grads=keepstep.Gradients(model))
        >>> model(torch.ones(2)).sum().backward()
        >>> path = ckpt.write("runs/between")
        >>> model.zero_grad()
        >>> status = ckpt.restore(path)
        >>> model.bias.grad
        tensor([1., 1.])
    """

    def __init__(self, module_or_parameters: Any) -> None:
        self._module, self._params = None, []
        if hasattr(module_or_parameters, "named_parameters"):
            self._module = module_or_parameters
        elif hasattr(module_or_parameters, "grad"):
            self._params = [module_or_parameters]
        elif isinstance(module_or_parameters, Iterable):
            self._params = list(module_or_parameters)
        if self._module is None and not (
            self._params and all(hasattr(param, "grad") for param in self._params)
        ):
            raise TypeError(
                "Gradients takes a PyTorch module or some of its parameters, and this "
                f"{type(module_or_parameters).__name__} has none. In other frameworks, track the "
                "arrays or the optimizer in which the gradients are added up."
            )

    def __repr__(self) -> str:
        return f"<Gradients of {len(self._group().params):,} parameters>"

    def _group(self) -> Group:
        if self._module is None:
            return Group(list(self._params), None, {})
        named = dict(registry.resolve(self._module, "")[1].named_parameters())
        return Group(list(named.values()), list(named), {})


class _GradientsAdapter(OptimizerAdapter):
    """Presents `Gradients` as an optimizer with one slot, `grad`, and no settings."""

    optional = True

    def signature(self, obj: Gradients) -> str:
        return GRADIENTS

    def groups(self, obj: Gradients) -> list[Group]:
        return [obj._group()]

    def slots(self, obj: Gradients, param: Any) -> dict[str, object]:
        return {} if param.grad is None else {"grad": param.grad}

    def set_slots(self, obj: Gradients, param: Any, slots: dict[str, object]) -> None:
        param.grad = slots.get("grad")

    def extras(self, obj: Gradients) -> dict[str, object]:
        return {}

    def set_extras(self, obj: Gradients, extras: dict[str, object]) -> None:
        """Gradients have no state besides the slots."""

    def set_settings(self, obj: Gradients, group: int, settings: dict[str, object]) -> None:
        """Gradients have no settings."""

    def placement(self, obj: Gradients, param: object, group: int, name: object) -> object:
        return param

    def is_counter(self, name: object) -> bool:
        return False


registry.add(_GradientsAdapter(), Gradients)
