"""Adapters for optimizers and learning rate schedulers.

Optimizer state is written straight into `optimizer.state`. `load_state_dict` is avoided, because it
would pair the state with parameters by position, cast it to each parameter's dtype, and overwrite
settings such as `fused`.
"""

from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

import torch
from torch.optim import LBFGS, SGD, Adagrad, AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from keepstep.adapters.python.objects import STATE_DICT, StateDictAdapter, builtin_optimizer_name
from keepstep.adapters.torch import gradient_tracking, marks, private, subclasses
from keepstep.graph import registry
from keepstep.graph.adapter import (
    Adapter,
    Group,
    HasMembers,
    Scheduler,
    WatchesGradients,
)
from keepstep.graph.introspection import held_optimizers
from keepstep.runtime.warnings import warn

# Settings that only choose an implementation. A restore keeps their live values.
_LOCAL = frozenset({"fused", "foreach", "capturable"})
_COUNTERS = ("step", "mu_product")
_STANDARD = ("state", "param_groups")
# The key, among an optimizer's extras, for the entries of `state` that belong to no parameter.
_SHARED = "state"
# The slot name that is used when a parameter's state is not a dict.
_WHOLE_STATE = "_whole_state"

OptimizerT = TypeVar("OptimizerT", bound=Optimizer)


def _customised(optimizer: Optimizer) -> bool:
    """Whether an optimizer overrides `state_dict` or `load_state_dict`, or has hooks on them."""
    cls = type(optimizer)
    inherited = (
        cls.state_dict is Optimizer.state_dict and cls.load_state_dict is Optimizer.load_state_dict
    )
    return not inherited or private.optimizer_has_hooks(optimizer)


class TorchOptimizerAdapter(WatchesGradients, HasMembers, Generic[OptimizerT]):
    """Handles any subclass of `torch.optim.Optimizer`."""

    state_dict_adapter: StateDictAdapter | None = STATE_DICT

    def resolve(self, obj: OptimizerT) -> tuple[Adapter, object]:
        # This passes the marks on, also to state that is saved through a `state_dict`.
        for param in list(_state(obj)) if marks.has_user_marks() else ():
            if isinstance(param, torch.Tensor):
                self.slots(obj, param)
        if _customised(obj):
            # If the state dict differs from `state`, as for a wrapper or an optimizer that packs
            # its state, only the state dict can be trusted.
            saved = obj.state_dict()
            if not (isinstance(saved, dict) and all(key in saved for key in _STANDARD)):
                return _STATE_DICT_OPTIMIZERS, obj
            held = [slots for slots in _state(obj).values() if isinstance(slots, dict)]
            given = [slots for slots in saved["state"].values() if isinstance(slots, dict)]
            if _identities(held) != _identities(given) or _hides_state(obj):
                return _STATE_DICT_OPTIMIZERS, obj
        return self, obj

    def signature(self, obj: OptimizerT) -> str:
        if name := builtin_optimizer_name(obj, torch.optim):
            return "Adam" if name == "AdamW" else name  # Both have the same state.
        sharing = (each for each in held_optimizers(obj).values() if _state(each) is _state(obj))
        return next(map(self.signature, sharing), "")

    def members(self, obj: OptimizerT) -> dict[str, object]:
        return {"slots": list(_state(obj).values())}

    def inner_optimizers(self, obj: OptimizerT) -> dict[str, object]:
        held = held_optimizers(obj)
        return {name: inner for name, inner in held.items() if _state(inner) is not obj.state}

    def has_stepped(self, obj: OptimizerT) -> bool:
        if isinstance(obj, Adagrad):  # Adagrad creates its state in its constructor.
            return any(slots["step"] for slots in obj.state.values())
        return super().has_stepped(obj)

    def watch_steps(self, obj: OptimizerT) -> None:
        gradient_tracking.watch(obj)

    def unused_gradient(self, obj: OptimizerT, tracked: Iterable[object]) -> torch.Tensor | None:
        if gradient_tracking.is_watched(obj):
            return gradient_tracking.unused_gradient(obj, tracked)
        if self.signature(obj) not in ("", SGD.__name__) and not self.has_stepped(obj):
            return gradient_tracking.first_gradient(obj)
        return None

    def groups(self, obj: OptimizerT) -> list[Group]:
        return [
            Group(
                list(group["params"]),
                group.get("param_names"),
                private.implied_settings(obj)
                | {key: v for key, v in group.items() if key not in ("params", "param_names")},
                _LOCAL | {"decoupled_weight_decay"} if isinstance(obj, AdamW) else _LOCAL,
                ordered=isinstance(obj, LBFGS),
                live=group,
                elsewhere=_never_stepped_here(group["params"]),
            )
            for group in obj.param_groups
        ]

    def slots(self, obj: OptimizerT, param: torch.Tensor) -> dict[str, object]:
        slots = obj.state.get(param, {})
        named = slots if isinstance(slots, dict) else {_WHOLE_STATE: slots}
        marks.share(param, (slot for name, slot in named.items() if not self.is_counter(name)))
        return named

    def set_slots(self, obj: OptimizerT, param: torch.Tensor, slots: dict[str, object]) -> None:
        if slots:
            obj.state[param] = slots.get(_WHOLE_STATE, slots)
        else:
            obj.state.pop(param, None)

    def set_settings(self, obj: OptimizerT, group: int, settings: dict[str, object]) -> None:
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
                # A compiled step or a CUDA graph refers to this tensor, so it is set in place.
                old.detach().copy_(value)
            else:
                live[key] = value

    def extras(self, obj: OptimizerT) -> dict[str, object]:
        extras = {}
        if _customised(obj):
            extras = {key: v for key, v in obj.state_dict().items() if key not in _STANDARD}
        if shared := {k: v for k, v in obj.state.items() if not isinstance(k, torch.Tensor)}:
            extras[_SHARED] = shared
        return extras

    def set_extras(self, obj: OptimizerT, extras: dict[str, Any]) -> None:
        if own := {key: value for key, value in extras.items() if key != _SHARED}:
            # `load_state_dict` replaces the groups and casts the state, so both are put back.
            groups, state = list(obj.param_groups), dict(obj.state)
            try:
                obj.load_state_dict(obj.state_dict() | own)
            finally:
                obj.param_groups[:] = groups
                obj.state.update(state)
        for key in [key for key in obj.state if not isinstance(key, torch.Tensor)]:
            del obj.state[key]
        obj.state.update(extras.get(_SHARED, {}))

    def placement(
        self, obj: OptimizerT, param: torch.Tensor, group: int, name: Hashable
    ) -> torch.Tensor | None:
        settings = obj.param_groups[group]
        on_host = name in _COUNTERS and not (settings.get("capturable") or settings.get("fused"))
        return None if on_host else subclasses.plain_part(param)

    def placement_as_saved(
        self, obj: OptimizerT, param: torch.Tensor, group: int, name: Hashable, *, was_on_host: bool
    ) -> torch.Tensor | None:
        plain = subclasses.plain_part(param)
        # The live choice of implementation places the counters, and a sharded parameter its slots.
        is_chosen = name in _COUNTERS and not _LOCAL.isdisjoint(obj.param_groups[group])
        if is_chosen or private.is_dispatch_subclass(type(plain)) or marks.of(plain):
            return self.placement(obj, param, group, name)
        return None if was_on_host else plain

    def is_counter(self, name: Hashable) -> bool:
        return name in _COUNTERS or name in ("eta", "mu")


def _never_stepped_here(params: list[torch.Tensor]) -> frozenset[int] | None:
    """Under FSDP1, return the `id` of each parameter with no elements, and so no state, here."""
    flattened = [(p, mark) for p in params if marks.is_placeholder(p) and (mark := marks.of(p))]
    return (
        frozenset(id(p) for p, mark in flattened if not mark.local.numel()) if flattened else None
    )


def _identities(states: list[dict[str, object]]) -> set[tuple[str, int]]:
    """Return each slot's name and `id`, to tell whether two states hold the very same objects."""
    return {(name, id(value)) for slots in states for name, value in slots.items()}


def _state(optimizer: object) -> dict[object, object]:
    state = getattr(optimizer, "state", None)
    return state if isinstance(state, dict) else {}


def _hides_state(optimizer: object) -> bool:
    """Whether an optimizer has no `state` dict, and so keeps its state in a wrapped object."""
    return not isinstance(getattr(optimizer, "state", None), dict)


class OwnSlots:
    """A proxy for the state that an optimizer wrapper keeps apart from its inner optimizer's.

    An example is the slow weights of Lookahead.
    """

    def __init__(self, wrapper: Optimizer) -> None:
        self._wrapper = wrapper

    @property
    def state(self) -> object:
        return self._wrapper.state

    @property
    def param_groups(self) -> object:
        return self._wrapper.param_groups


class OwnSlotsAdapter(TorchOptimizerAdapter[Any]):
    """Saves a wrapper's own state by parameter, whatever form its state dict gives it."""

    def resolve(self, obj: OwnSlots) -> tuple[Adapter, object]:
        return self, obj

    def inner_optimizers(self, obj: OwnSlots) -> dict[str, object]:
        return {}

    def extras(self, obj: OwnSlots) -> dict[str, object]:
        return {}

    def watch_steps(self, obj: OwnSlots) -> None:
        """Do nothing, since the steps of the inner optimizer are watched."""


class _StateDictOptimizerAdapter(StateDictAdapter):
    """Handles an optimizer that can only be saved through its own state dict."""

    def inner_optimizers(self, obj: Optimizer, state: object) -> dict[str, object]:
        inner = held_optimizers(obj)
        shares = any(_state(each) is _state(obj) for each in inner.values())
        if inner and not shares and not _hides_state(obj) and hasattr(obj, "param_groups"):
            inner["self"] = OwnSlots(obj)
        return inner


_STATE_DICT_OPTIMIZERS = _StateDictOptimizerAdapter()


class SchedulerAdapter(StateDictAdapter, Scheduler):
    """Handles learning rate schedulers, whose state has lists with an entry per parameter group."""

    def optimizer_of(self, obj: LRScheduler) -> object:
        optimizer = getattr(obj, "optimizer", None)
        # The optimizer may be a wrapper that is saved as the optimizer inside it.
        if isinstance(optimizer, Optimizer) and held_optimizers(optimizer):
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
            saved_items, live_items = (
                dict(enumerate(saved[key])),
                dict(enumerate(live.get(key) or ())),
            )
            if all(old in saved_items or new in live_items for new, old in enumerate(order)):
                state[key] = [
                    saved_items[old] if old in saved_items else live_items[new]
                    for new, old in enumerate(order)
                ]
        return state
