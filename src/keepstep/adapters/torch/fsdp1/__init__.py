"""Support for `FullyShardedDataParallel`, or FSDP1, whatever its state dict type.

FSDP1 joins the parameters below each wrapper into one flat parameter, and shards that. keepstep
bypasses its state dicts, and sees each original parameter as a marked range of this rank's shard.
Without `use_orig_params`, the original objects are gone, so empty parameters stand in for them.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from keepstep.adapters.torch import flat_buffers, marks
from keepstep.adapters.torch.flat_buffers import Layout, Span
from keepstep.adapters.torch.fsdp1 import private, rank0_only
from keepstep.graph import registry


@dataclass
class _Unit:
    """What is known of one flat parameter. It must not keep that parameter alive."""

    params: list[nn.Parameter]
    wrapper: "weakref.ref[nn.Module] | None" = None
    keeps_shapes: bool = False


class _Place(NamedTuple):
    """Where an original parameter lies. `span` is as the last three fields of a `Span`."""

    flat: "weakref.ref[torch.Tensor]"
    shape: tuple[int, ...]
    span: tuple[int, int, int]


# The `_Unit` of each flat parameter, and the `_Place` of each original one.
_units = WeakIdKeyDictionary()
_places = WeakIdKeyDictionary()
_params_of: "weakref.WeakKeyDictionary[nn.Module, dict[str, nn.Parameter]]" = (
    weakref.WeakKeyDictionary()
)
_wrapper_of: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]" = (
    weakref.WeakKeyDictionary()
)
_layouts: "weakref.WeakKeyDictionary[torch.optim.Optimizer, tuple[list[int], Layout]]" = (
    weakref.WeakKeyDictionary()
)


def note_wrapper(wrapper: nn.Module, module: nn.Module) -> None:
    """Learn the original parameters of the `module` inside a wrapper, and of its submodules."""
    if module not in _wrapper_of and (flat := private.flat_parameter(wrapper)) is not None:
        unit = _unit_of(flat)
        unit.wrapper = _wrapper_of[module] = weakref.ref(wrapper)
        unit.keeps_shapes = private.keeps_shapes(wrapper)


def parameters(module: nn.Module, own: dict[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    """Return a module's parameters as they were before FSDP1 flattened them."""
    if not _wrapper_of or not (module in _params_of or private.FLAT_PARAMETER in own):
        return own
    originals = _params_of.get(module, {})
    return originals | {
        name: param
        for name, param in own.items()
        if name != private.FLAT_PARAMETER and name not in originals
    }


def holds_back_gradients(module: nn.Module) -> bool:
    """Whether the wrapper of a module, if it has one, holds gradients that no save can reach."""
    wrapper = _wrapper_of[module]() if _wrapper_of and module in _wrapper_of else None
    return wrapper is not None and private.holds_back_gradients(wrapper)


def _unit_of(flat: torch.Tensor) -> _Unit:
    if flat not in _units:
        unit, originals = _Unit([]), private.originals(flat)
        for places, shape, start, count, offset, param in originals:
            if param is None:
                param = nn.Parameter(flat.new_empty(0), flat.requires_grad)
                setattr(param, private.FLATTENED, True)
            for module, name in places:
                _params_of.setdefault(module, {})[name] = param
            _places[param] = _Place(weakref.ref(flat), shape, (start, count, offset))
            unit.params.append(param)
        _units[flat] = unit
    found: _Unit = _units[flat]
    return found


def _find_mark(param: torch.Tensor) -> marks.Mark | None:
    if param not in _places:
        return None
    flat, shape, (start, count, offset) = _places[param]
    local, unit = private.local_shard(flat())[start : start + count], _units[flat()]
    return marks.Mark(local.view(shape) if unit.keeps_shapes else local, shape, offset)


def _find_layout(optimizer: torch.optim.Optimizer) -> Layout | None:
    """Describe an optimizer of flat parameters, which it has without `use_orig_params`."""
    if _layouts and optimizer in _layouts and _layouts[optimizer][0] == _sizes(optimizer):
        return _layouts[optimizer][1]
    groups = [group["params"] for group in getattr(optimizer, "param_groups", ())]
    if not any(hasattr(param, private.IS_FLAT) for group in groups for param in group):
        return None
    spans = [[span for param in group for span in _spans_in(param)] for group in groups]
    _layouts[optimizer] = _sizes(optimizer), Layout.of(spans, has_masters=False)
    return _layouts[optimizer][1]


def _sizes(optimizer: torch.optim.Optimizer) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


def _spans_in(param: torch.Tensor) -> list[Span]:
    if not hasattr(param, private.IS_FLAT):  # FSDP1 was told to ignore it.
        return [Span(param, param, 0, param.numel(), None)]
    return [Span(one, param, *_places[one].span) for one in _unit_of(param).params]


@contextmanager
def _drop_gathered_afterwards(filled: Sequence[object], has_user_loads: bool) -> Iterator[None]:
    yield
    flats = [_places[param].flat() for param in filled if param in _places] if _wrapper_of else []
    for flat in {id(flat): flat for flat in flats}.values():
        if (ref := _units[flat].wrapper) is not None and (wrapper := ref()) is not None:
            private.drop_gathered(wrapper)


marks.finders[private.FLATTENED] = _find_mark
flat_buffers.finders.append(_find_layout)
registry.restore_watchers += _drop_gathered_afterwards, rank0_only.share_while_restoring
