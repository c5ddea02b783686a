"""The adapter for optimizers that step flat buffers.

It shows their state as that of an ordinary optimizer: by parameter, and in each parameter's shape.
So the state restores into other buffers, as on another world size, or into no buffers at all.
"""

from collections.abc import Hashable, Iterable

import torch
from torch.optim import Optimizer

from keepstep.adapters.torch import flat_buffers, marks
from keepstep.adapters.torch.flat_buffers import Layout, Span
from keepstep.adapters.torch.optimizers import TorchOptimizerAdapter
from keepstep.graph.adapter import Adapter, Group, HasMasterWeights, RefusedError
from keepstep.graph.introspection import package_of
from keepstep.manifest import paths
from keepstep.runtime.warnings import warn

# These packages' optimizers count steps with a Python int.
_COUNT_WITH_INTS = ("deepspeed", "apex")


class FlatOptimizerAdapter(TorchOptimizerAdapter[Optimizer], HasMasterWeights):
    """Handles an optimizer that has a `flat_buffers.Layout`."""

    # `load_state_dict` would take state by buffer, which no checkpoint has.
    state_dict_adapter = None

    def signature(self, obj: Optimizer) -> str:
        is_adam = package_of(type(obj)) in _COUNT_WITH_INTS and type(obj).__name__.endswith("Adam")
        return "Adam" if is_adam else super().signature(obj)

    def members(self, obj: Optimizer) -> dict[str, object]:
        return {}

    def groups(self, obj: Optimizer) -> list[Group]:
        groups, layout = super().groups(obj), _layout(obj)
        for group, params in zip(groups, layout.groups, strict=True):
            group.params = [span.param for span in map(layout.span, params) if span is not None]
            group.names = group.elsewhere = None
        return groups

    def master(self, obj: Optimizer, param: torch.Tensor) -> torch.Tensor | None:
        span = _span(obj, param)
        return span.part_of(span.buffer) if _layout(obj).has_masters else None

    def slots(self, obj: Optimizer, param: torch.Tensor) -> dict[str, object]:
        span, slots = _span(obj, param), dict[str, object]()
        for name, value in obj.state.get(span.buffer, {}).items():
            if isinstance(value, torch.Tensor) and value.shape == span.buffer.shape:
                slots[name] = span.part_of(value)
            elif isinstance(value, torch.Tensor) and value.ndim == 0:
                slots[name] = value.clone()  # An ordinary optimizer needs one for each parameter.
            elif name == "step" and isinstance(value, int):
                slots[name] = torch.tensor(value, dtype=torch.float32, device="cpu")
            elif value is None or isinstance(value, int | float):
                slots[name] = value
            else:
                raise RefusedError(
                    f"its state {name!r} does not have one value for each weight, so it cannot be "
                    "divided among the parameters. Use an element-wise optimizer such as AdamW"
                )
        master = self.master(obj, param)
        if master is not None and master.dtype != param.dtype:
            slots[paths.MASTER_WEIGHT] = master
        return slots

    def set_slots(self, obj: Optimizer, param: torch.Tensor, slots: dict[str, object]) -> None:
        span, layout = _span(obj, param), _layout(obj)
        state, singles = obj.state[span.buffer], {}
        for name, value in slots.items():
            if isinstance(value, torch.Tensor) and not self._is_single(name, value, param):
                if state.get(name) is None:
                    state[name] = torch.zeros_like(span.buffer, requires_grad=False)
                part = span.part_of(state[name])
                part.copy_(value.view(part.shape) if value.is_contiguous() else value)
            else:
                singles[name] = value
        for name, value in state.items():
            if name not in slots and getattr(value, "shape", None) == span.buffer.shape:
                span.part_of(value).zero_()
        restored = layout.restored.setdefault(id(span.buffer), {})
        restored[id(param)] = singles if slots else None
        self._set_singles(obj, span.buffer, singles)
        if len(restored) == layout.sizes[id(span.buffer)]:
            self._reconcile(obj, span.buffer, list(layout.restored.pop(id(span.buffer)).values()))

    def _is_single(self, name: str, value: torch.Tensor, param: torch.Tensor) -> bool:
        """Whether a slot is one value for the whole parameter, such as its step count."""
        return self.is_counter(name) or (value.ndim == 0 and param.ndim > 0)

    def _set_singles(
        self, obj: Optimizer, buffer: torch.Tensor, singles: dict[str, object]
    ) -> None:
        needs_device = obj.defaults.get("fused") or obj.defaults.get("capturable")
        for name, value in singles.items():
            if name == "step" and package_of(type(obj)) in _COUNT_WITH_INTS:
                obj.state[buffer][name] = int(value)  # type: ignore[call-overload]
            elif isinstance(value, torch.Tensor):
                obj.state[buffer][name] = value.to(buffer.device if needs_device else "cpu")
            else:
                obj.state[buffer][name] = value

    def _reconcile(
        self, obj: Optimizer, buffer: torch.Tensor, restored: list[dict[str, object] | None]
    ) -> None:
        """Choose a buffer's step count, given what was saved for each of its parameters."""
        if all(singles is None for singles in restored):
            del obj.state[buffer]
            return
        steps = [float((one or {}).get("step", 0)) for one in restored]  # type: ignore[arg-type]
        if min(steps) < max(steps):
            self._set_singles(obj, buffer, restored[steps.index(max(steps))] or {})
            warn(
                "unsupported-setting",
                f"The saved parameters had taken between {min(steps):.0f} and {max(steps):.0f} "
                "steps. This optimizer has one count for many, so all go on from the highest. For "
                "an exact resume, use the kind of optimizer that the run had.",
            )

    def placement(
        self, obj: Optimizer, param: torch.Tensor, group: int, name: Hashable
    ) -> torch.Tensor | None:
        # `set_slots` copies new state into a buffer, so it waits on the host and not on a device.
        if self.is_counter(name) or (offset := (span := _span(obj, param)).offset) is None:
            return None
        mark = marks.of(span.part_of(span.buffer))
        assert mark is not None
        like = torch.empty(span.count, dtype=torch.uint8, device="cpu")
        return marks.Mark(like, mark.shape, offset).given_to(like)

    def placement_as_saved(
        self, obj: Optimizer, param: torch.Tensor, group: int, name: Hashable, *, was_on_host: bool
    ) -> torch.Tensor | None:
        return self.placement(obj, param, group, name)

    def has_stepped(self, obj: Optimizer) -> bool:
        return any(obj.state.values())

    # A master has a gradient only during a step. Until then it is hidden, as the module reports.
    def gradient_holders(self, obj: Optimizer) -> list[torch.Tensor]:
        buffers = [buffer for group in obj.param_groups for buffer in group["params"]]
        return [] if _layout(obj).has_masters else buffers

    def watch_steps(self, obj: Optimizer) -> None:
        if not _layout(obj).has_masters:
            super().watch_steps(obj)

    def unused_gradient(self, obj: Optimizer, tracked: Iterable[object]) -> torch.Tensor | None:
        return None if _layout(obj).has_masters else super().unused_gradient(obj, tracked)


def _layout(optimizer: Optimizer) -> Layout:
    layout = flat_buffers.layout_of(optimizer)
    assert layout is not None
    return layout


def _span(optimizer: Optimizer, param: torch.Tensor) -> Span:
    span = _layout(optimizer).span(id(param))
    assert span is not None
    return span


_FLAT = FlatOptimizerAdapter()


class AnyOptimizerAdapter(TorchOptimizerAdapter[Optimizer]):
    """Handles any optimizer, and passes those that step flat buffers on."""

    def resolve(self, obj: Optimizer) -> tuple[Adapter, object]:
        return super().resolve(obj) if flat_buffers.layout_of(obj) is None else (_FLAT, obj)

    def members(self, obj: Optimizer) -> dict[str, object]:
        return super().members(obj) if flat_buffers.layout_of(obj) is None else {}
