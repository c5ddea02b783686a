"""The adapter for modules whose state is their parameters, buffers, extra state and submodules."""

from dataclasses import dataclass

from torch import Tensor, nn

from keepstep.adapters.torch import huggingface, layer_sizes, private, wrappers
from keepstep.adapters.torch.custom_state_dict import CustomStateDictAdapter, members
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
    RefusedError,
)
from keepstep.manifest.schema import Entry, Shape

_CUSTOM_STATE_DICT = CustomStateDictAdapter()


@dataclass
class ExtraState:
    """A proxy for the value that a module's `get_extra_state` returns."""

    module: nn.Module


class ExtraStateAdapter(InlineState):
    """Saves a module's extra state just as its state dict would hold it."""

    def get_state(self, obj: ExtraState) -> object:
        return obj.module.get_extra_state()

    def set_state(self, obj: ExtraState, state: object) -> None:
        obj.module.set_extra_state(state)


class ModuleAdapter(
    HasLazyArrays, HasOptionalChildren, HasMembers, HidesGradients, ReadsModelFiles
):
    """Handles modules, whose parameters, buffers and submodules are matched by name."""

    kind, fixed_types = "module", True

    def translate(self, obj: nn.Module, saved: ModelFile) -> Entry:
        return huggingface.translate(obj, saved)

    def resolve(self, obj: nn.Module) -> tuple[Adapter, object]:
        module = unwrap(obj).module
        private.reshard(module)
        if not private.customises_state(module):
            return MODULES, module
        if not wrappers.bypasses_state_dict(module):
            return _CUSTOM_STATE_DICT, module
        if private.customises_saving(module):
            raise RefusedError(
                f"a {type(module).__name__} makes its own state dict, which cannot be done from "
                "the shards of FSDP1 or ZeRO stage 3. Track its submodules, or use FSDP2"
            )
        return MODULES, module

    def children(self, obj: nn.Module) -> dict[str, object]:
        children: dict[str, object] = {
            name: p for name, p in wrappers.parameters(obj).items() if p is not None
        }
        if buffers := private.buffers(obj):
            # A buffer that is `None` can receive a saved value. The exception is a normalization
            # layer, where `None` means that the feature is turned off.
            skipped, optional = private.non_persistent(obj), not isinstance(obj, private.NORMS)
            children |= {
                name: buffer
                for name, buffer in buffers.items()
                if name not in skipped and (optional or buffer is not None)
            }
        if type(obj).get_extra_state is not nn.Module.get_extra_state:
            children[private.EXTRA_STATE] = ExtraState(obj)
        return children | private.submodules(obj)

    def hides_gradients(self, obj: nn.Module) -> bool:
        return wrappers.hides_gradients(obj)

    def optional_children(self, obj: nn.Module) -> dict[str, bool]:
        # Only a normalization layer without momentum uses its batch count to compute.
        return (
            {private.NORM_COUNTER: obj.momentum is None} if isinstance(obj, private.NORMS) else {}
        )

    def members(self, obj: nn.Module) -> dict[str, object]:
        return members(obj)

    def update(self, obj: nn.Module, changes: dict[str, Tensor | None]) -> None:
        for name, value in changes.items():
            held = private.buffers(obj) if name in private.buffers(obj) else private.parameters(obj)
            held[name] = value

    def info(self, obj: nn.Module) -> Info | None:
        version = private.version(obj)
        info = huggingface.info(obj)
        return (info or None) if version == 1 else info | {"version": version}

    def shape_error(self, obj: nn.Module, shapes: dict[str, Shape]) -> str | None:
        return layer_sizes.check(obj, shapes)

    def on_built(self, obj: nn.Module) -> None:
        layer_sizes.set_input_size(obj)

    def on_resized(self, obj: nn.Module) -> None:
        layer_sizes.set_sizes(obj)

    def unsaved_abstract_arrays(self, obj: nn.Module) -> list[str]:
        unsaved = private.non_persistent(obj)
        held = vars(obj) | {name: private.buffers(obj).get(name) for name in sorted(unsaved)}
        return [
            name
            for name, value in held.items()
            if isinstance(value, Tensor) and value.is_meta and value.is_leaf
        ]


MODULES = ModuleAdapter()
