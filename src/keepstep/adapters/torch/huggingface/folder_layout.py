"""Finding out where each of a model's tensors is in its folder.

The library's own conversion is run on tensors without values. What comes out is a view of what went
in, and so tells which part of which tensor it is.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from keepstep.adapters.torch.huggingface import private
from keepstep.adapters.torch.huggingface.private import Tensors
from keepstep.adapters.torch.private import viewed
from keepstep.adapters.torch.wrappers import named_tensors
from keepstep.manifest.pretrained import Pretrained, Source
from keepstep.manifest.schema import Box
from keepstep.runtime.errors import listed, printable


class Layout(NamedTuple):
    """A model's keys on disk.

    Attributes:
        sources: What each of them holds.
        computed: Those that are no part of any one tensor, such as a transposed one.
    """

    sources: dict[str, Source]
    computed: list[str]


# By model, the keys and shapes that it had and its layout then.
_layouts: "weakref.WeakKeyDictionary[nn.Module, tuple[object, Layout]]" = (
    weakref.WeakKeyDictionary()
)


def describe(model: Any) -> Pretrained:
    """What it takes to write a model's folder, or else why that cannot be done."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about a folder that may never be written.
            return _describe(model, dict(tensors_of(model)))
    except Exception as error:  # No save in keepstep's own format may fail over this.
        return Pretrained(refusal=printable(" ".join(str(error).split())[:300] or repr(error)))


def _describe(model: Any, tensors: Tensors) -> Pretrained:
    layout, files = layout_of(model, tensors), private.configs(model)
    if layout.computed:
        return Pretrained(
            refusal=f"its library computes {listed(layout.computed, 2)} from its weights"
        )
    if private.is_adapter(model):
        saved = {source.key for source in layout.sources.values()}
        thawed = {k: Source(k) for k, t in tensors.items() if t.requires_grad and k not in saved}
        return Pretrained(files, layout.sources | thawed, is_adapter=True)
    moved = {name: source for name, source in layout.sources.items() if source != Source(name)}
    return Pretrained(files, moved, private.tied_keys(model, tensors))


def tensors_of(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """A module's parameters and saved buffers under all their keys."""
    return ((key, tensor) for key, _, _, tensor in named_tensors(module))


def layout_of(model: Any, tensors: Tensors) -> Layout:
    """The layout of a model that has these tensors."""
    shapes = [(key, tensor.shape) for key, tensor in tensors.items()]
    if model not in _layouts or _layouts[model][0] != shapes:
        with _NoCopies(), torch.inference_mode(False):  # In that mode, views forget their base.
            hollow = {key: torch.empty(shape, device="meta") for key, shape in shapes}
            converted = private.on_disk(model, dict(hollow))
        keys = {id(tensor): key for key, tensor in hollow.items()}
        layout = Layout({}, [])
        for name, view in converted.items():
            key = keys.get(id(viewed(view)))
            if key is not None and (source := _source(key, hollow[key], view)) is not None:
                layout.sources[name] = source
            else:
                layout.computed.append(name)
        _layouts[model] = shapes, layout
    return _layouts[model][1]


class _NoCopies(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_copy = func in (torch.Tensor.contiguous, torch.Tensor.clone)
        return args[0] if is_copy else func(*args, **(kwargs or {}))


def _source(key: str, whole: torch.Tensor, view: torch.Tensor) -> Source | None:
    """The box that a view is, if it is one, perhaps without its first axes."""
    more = whole.ndim - view.ndim
    steps = zip(view.shape, view.stride(), whole.stride()[more:], strict=False)
    if more < 0 or any(length > 1 and own != outer for length, own, outer in steps):
        return None
    if view.shape == whole.shape:
        return Source(key)
    offset = int(view.storage_offset())
    start = [
        offset // step % length for step, length in zip(whole.stride(), whole.shape, strict=True)
    ]
    return Source(key, Box(tuple(start), (1,) * more + tuple(view.shape)), tuple(view.shape))
