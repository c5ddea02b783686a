"""Modules whose state is their parameters, buffers, extra state and submodules."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from keepstep.adapters.torch import huggingface, layer_sizes, private
from keepstep.adapters.torch.custom_state_dict import OwnStateAdapter, members
from keepstep.adapters.torch.wrappers import unwrap
from keepstep.graph.adapter import (
    Adapter,
    HasLazyArrays,
    HasMembers,
    HasOptionalChildren,
    HidesGradients,
    Info,
    InlineState,
    ModelFile,
    ReadsModelFiles,
)
from keepstep.manifest.schema import Entry, Shape

_OWN_STATE = OwnStateAdapter()


@dataclass
class ExtraState:
    """Stands for what a module's `get_extra_state` gives."""

    module: nn.Module


class ExtraStateAdapter(InlineState):
    """Saves extra state just as a state dict would hold it."""

    def get_state(self, obj: Any) -> Any:
        return obj.module.get_extra_state()

    def set_state(self, obj: Any, state: Any) -> None:
        obj.module.set_extra_state(state)


class ModuleAdapter(
    HasLazyArrays, HasOptionalChildren, HasMembers, HidesGradients, ReadsModelFiles
):
    """Modules, matched attribute by attribute."""

    kind, fixed_types = "module", True

    def translate(self, obj: Any, saved: ModelFile) -> Entry:
        return huggingface.translate(obj, saved)

    def resolve(self, obj: Any) -> tuple[Adapter, Any]:
        module = unwrap(obj).module
        private.reshard(module)
        return (_OWN_STATE if private.customises_state(module) else self), module

    def children(self, obj: Any) -> dict[Any, Any]:
        children = {name: p for name, p in private.parameters(obj).items() if p is not None}
        if buffers := private.buffers(obj):
            # A buffer that is `None` takes a saved one, except where that means "turned off".
            skipped, optional = private.non_persistent(obj), not isinstance(obj, private.NORMS)
            children |= {
                name: buffer
                for name, buffer in buffers.items()
                if name not in skipped and (optional or buffer is not None)
            }
        if type(obj).get_extra_state is not nn.Module.get_extra_state:
            children[private.EXTRA_STATE] = ExtraState(obj)
        return children | private.submodules(obj)

    def hides_gradients(self, obj: Any) -> bool:
        return private.holds_back_gradients(obj)

    def optional_children(self, obj: Any) -> dict[str, bool]:
        # Only a norm layer without momentum computes with its count of batches.
        return (
            {private.NORM_COUNTER: obj.momentum is None} if isinstance(obj, private.NORMS) else {}
        )

    def members(self, obj: Any) -> dict[str, Any]:
        return members(obj)

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        for name, value in changes.items():
            held = private.buffers(obj) if name in private.buffers(obj) else private.parameters(obj)
            held[name] = value

    def info(self, obj: Any) -> Info | None:
        version = private.version(obj)
        info = huggingface.info(obj)
        return (info or None) if version == 1 else info | {"version": version}

    def shape_error(self, obj: Any, shapes: dict[Any, Shape]) -> str | None:
        return layer_sizes.check(obj, shapes)

    def on_built(self, obj: Any) -> None:
        layer_sizes.note_input_size(obj)

    def on_resized(self, obj: Any) -> None:
        layer_sizes.note_sizes(obj)

    def unsaved_abstract_arrays(self, obj: Any) -> list[str]:
        unsaved = private.non_persistent(obj)
        held = vars(obj) | {name: private.buffers(obj).get(name) for name in sorted(unsaved)}
        return [
            name
            for name, value in held.items()
            if isinstance(value, Tensor) and value.is_meta and value.is_leaf
        ]
