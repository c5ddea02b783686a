"""Optimizers and their schedulers.

Slots are written straight into `optimizer.state`. `load_state_dict` would pair them with
parameters by position, cast them to the parameter's dtype, and overwrite `fused`.
"""

from typing import Any

import torch
from torch.optim import LBFGS, SGD, Adagrad, AdamW, Optimizer

from keepstep.adapters.python.objects import STATE_DICT, StateDictAdapter, stock_class
from keepstep.adapters.torch import gradient_tracking, private, subclasses
from keepstep.graph import registry
from keepstep.graph.adapter import (
    Adapter,
    Group,
    HasMembers,
    Scheduler,
    WatchesGradients,
)
from keepstep.graph.attributes import held_optimizers
from keepstep.runtime.warnings import warn

_LOCAL = frozenset({"fused", "foreach", "capturable"})
_COUNTERS = ("step", "mu_product")
_STANDARD = ("state", "param_groups")
# The key, among an optimizer's extras, of what `state` holds for no parameter.
_SHARED = "state"
# The one slot of a parameter whose state is not a dict of slots.
_WHOLE_STATE = "_whole_state"


def _customised(optimizer: Optimizer) -> bool:
    cls = type(optimizer)
    inherited = (
        cls.state_dict is Optimizer.state_dict and cls.load_state_dict is Optimizer.load_state_dict
    )
    return not inherited or private.optimizer_has_hooks(optimizer)


class TorchOptimizerAdapter(WatchesGradients, HasMembers):
    """Any subclass of `torch.optim.Optimizer`."""

    state_dict_adapter = STATE_DICT

    def resolve(self, obj: Any) -> tuple[Adapter, Any]:
        if _customised(obj):
            # A wrapper, or one that packs its state, has to be taken at its word.
            saved = obj.state_dict()
            if not (isinstance(saved, dict) and all(key in saved for key in _STANDARD)):
                return _OPAQUE, obj
            held = [slots for slots in _state(obj).values() if isinstance(slots, dict)]
            given = [slots for slots in saved["state"].values() if isinstance(slots, dict)]
            if _identities(held) != _identities(given) or _hides_slots(obj):
                return _OPAQUE, obj
        return self, obj

    def signature(self, obj: Any) -> str:
        if name := stock_class(obj, torch.optim):
            return "Adam" if name == "AdamW" else name  # Their slots are the same.
        sharing = (each for each in held_optimizers(obj).values() if _state(each) is _state(obj))
        return next(map(self.signature, sharing), "")

    def members(self, obj: Any) -> dict[str, Any]:
        return {"slots": list(_state(obj).values())}

    def inner_optimizers(self, obj: Any) -> dict[str, Any]:
        held = held_optimizers(obj)
        return {name: inner for name, inner in held.items() if _state(inner) is not obj.state}

    def has_stepped(self, obj: Any) -> bool:
        if isinstance(obj, Adagrad):  # It makes its slots at once.
            return any(slots["step"] for slots in obj.state.values())
        return super().has_stepped(obj)

    def watch_steps(self, obj: Any) -> None:
        gradient_tracking.watch(obj)

    def unused_gradient(self, obj: Any) -> Any:
        if gradient_tracking.is_watched(obj):
            gradients = gradient_tracking.new_gradients(obj)
        elif self.signature(obj) not in ("", SGD.__name__) and not self.has_stepped(obj):
            gradients = [
                param.grad for param in gradient_tracking.samples(obj) if param.grad is not None
            ]
        else:
            return None
        return next(filter(gradient_tracking.would_count, gradients), None)

    def groups(self, obj: Any) -> list[Group]:
        return [
            Group(
                list(group["params"]),
                group.get("param_names"),
                private.implied_settings(obj)
                | {key: v for key, v in group.items() if key not in ("params", "param_names")},
                _LOCAL | {"decoupled_weight_decay"} if isinstance(obj, AdamW) else _LOCAL,
                ordered=isinstance(obj, LBFGS),
                live=group,
            )
            for group in obj.param_groups
        ]

    def slots(self, obj: Any, param: Any) -> dict[Any, Any]:
        slots = obj.state.get(param, {})
        return slots if isinstance(slots, dict) else {_WHOLE_STATE: slots}

    def set_slots(self, obj: Any, param: Any, slots: dict[Any, Any]) -> None:
        if slots:
            obj.state[param] = slots.get(_WHOLE_STATE, slots)
        else:
            obj.state.pop(param, None)

    def set_settings(self, obj: Any, group: int, settings: dict[Any, Any]) -> None:
        live = obj.param_groups[group]
        for key, implied in private.implied_settings(obj).items():
            if settings.get(key, implied) != implied:
                warn(
                    "unsupported-setting",
                    f"The saved optimizer has {key}={settings[key]}, which this PyTorch's "
                    f"{type(obj).__name__} cannot do. Resume with the class that the run had.",
                )
        for key, value in settings.items():
            old = live.get(key)
            if (
                isinstance(old, torch.Tensor)
                and isinstance(value, torch.Tensor)
                and old is not value
            ):
                old.detach().copy_(value)  # A compiled or captured step holds on to this tensor.
            else:
                live[key] = value

    def extras(self, obj: Any) -> dict[str, Any]:
        extras = {}
        if _customised(obj):
            extras = {key: v for key, v in obj.state_dict().items() if key not in _STANDARD}
        if shared := {k: v for k, v in obj.state.items() if not isinstance(k, torch.Tensor)}:
            extras[_SHARED] = shared
        return extras

    def set_extras(self, obj: Any, extras: dict[str, Any]) -> None:
        if own := {key: value for key, value in extras.items() if key != _SHARED}:
            # The call replaces the groups and casts the slots, so those are put back.
            groups, state = list(obj.param_groups), dict(obj.state)
            try:
                obj.load_state_dict(obj.state_dict() | own)
            finally:
                obj.param_groups[:] = groups
                obj.state.update(state)
        for key in [key for key in obj.state if not isinstance(key, torch.Tensor)]:
            del obj.state[key]
        obj.state.update(extras.get(_SHARED, {}))

    def placement(self, obj: Any, param: Any, group: int, name: Any) -> Any:
        settings = obj.param_groups[group]
        on_host = name in _COUNTERS and not (settings.get("capturable") or settings.get("fused"))
        return None if on_host else subclasses.plain_part(param)

    def is_counter(self, name: Any) -> bool:
        return name in _COUNTERS or name in ("eta", "mu")


def _identities(states: list[dict[Any, Any]]) -> set[tuple[Any, int]]:
    return {(name, id(value)) for slots in states for name, value in slots.items()}


def _state(optimizer: Any) -> dict[Any, Any]:
    state = getattr(optimizer, "state", None)
    return state if isinstance(state, dict) else {}


def _hides_slots(optimizer: Any) -> bool:
    """Whether it has no `state`, and so keeps its slots in something that it wraps."""
    return not isinstance(getattr(optimizer, "state", None), dict)


class OwnSlots:
    """Stands for the slots that a wrapper keeps beside those of the optimizer inside it."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    @property
    def state(self) -> Any:
        return self._wrapper.state

    @property
    def param_groups(self) -> Any:
        return self._wrapper.param_groups


class OwnSlotsAdapter(TorchOptimizerAdapter):
    """Has those slots follow their parameters, whatever the wrapper's state dict does with them."""

    def resolve(self, obj: Any) -> tuple[Adapter, Any]:
        return self, obj

    def inner_optimizers(self, obj: Any) -> dict[str, Any]:
        return {}

    def extras(self, obj: Any) -> dict[str, Any]:
        return {}

    def watch_steps(self, obj: Any) -> None:
        """The optimizer inside is watched."""


class _OpaqueAdapter(StateDictAdapter):
    """An optimizer that has to be saved through its own state dict."""

    def inner_optimizers(self, obj: Any, state: Any) -> dict[str, Any]:
        inner = held_optimizers(obj)
        shares = any(_state(each) is _state(obj) for each in inner.values())
        if inner and not shares and not _hides_slots(obj) and hasattr(obj, "param_groups"):
            inner["self"] = OwnSlots(obj)
        return inner


_OPAQUE = _OpaqueAdapter()


class SchedulerAdapter(StateDictAdapter, Scheduler):
    """Learning-rate schedulers, whose lists have an entry for each parameter group."""

    def optimizer_of(self, obj: Any) -> Any:
        optimizer = getattr(obj, "optimizer", None)
        if isinstance(optimizer, Optimizer) and held_optimizers(optimizer):  # It may be a wrapper.
            return registry.resolve(optimizer, "")[1]
        return optimizer

    def regroup(self, state: Any, saved: Any, live: Any, order: list[int | None]) -> Any:
        if not all(isinstance(part, dict) for part in (state, saved, live)):
            return state
        state = dict(state)
        for key in state.keys() & saved.keys() & {private.NESTED_SCHEDULERS, *private.PER_GROUP}:
            if not isinstance(saved[key], list):
                continue
            if key == private.NESTED_SCHEDULERS:
                inner = zip(state[key], saved[key], live.get(key, saved[key]), strict=False)
                state[key] = [self.regroup(*parts, order) for parts in inner]
                continue
            then, now = dict(enumerate(saved[key])), dict(enumerate(live.get(key) or ()))
            if all(old in then or new in now for new, old in enumerate(order)):
                state[key] = [
                    then[old] if old in then else now[new] for new, old in enumerate(order)
                ]
        return state
