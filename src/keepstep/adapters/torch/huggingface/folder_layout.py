"""Finds the key under which `save_pretrained` stores each of a model's tensors.

The library's own conversion is run on meta tensors. Each output is a view of an input, and so shows
which part of which tensor it is.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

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


class FolderLayout(NamedTuple):
    """How the keys that `save_pretrained` writes relate to a model's live tensors.

    Attributes:
        sources: For each key, the tensor or the part of a tensor that it holds.
        computed: The keys that are not a slice of any one tensor, such as a transposed weight.
    """

    sources: dict[str, Source]
    computed: list[str]


# Caches each model's layout, with the keys and shapes that the model had at that time.
_layouts: "weakref.WeakKeyDictionary[nn.Module, tuple[object, FolderLayout]]" = (
    weakref.WeakKeyDictionary()
)


def describe(model: nn.Module) -> Pretrained:
    """Return the config files and keys that `save_pretrained` would write for a model.

    If they cannot be determined, the result's `refusal` says why.
    """
    try:
        with warnings.catch_warnings():
            # The warnings are about a folder that may never be written.
            warnings.simplefilter("ignore")
            return _describe(model, dict(tensors_of(model)))
    except Exception as error:  # A save in keepstep's own format must not fail because of this.
        return Pretrained(refusal=printable(" ".join(str(error).split())[:300] or repr(error)))


def _describe(model: nn.Module, tensors: Tensors) -> Pretrained:
    layout, files = layout_of(model, tensors), private.configs(model)
    if layout.computed:
        return Pretrained(
            refusal=f"its library computes {listed(layout.computed, 2)} from its weights"
        )
    if private.is_adapter(model):
        saved = {source.key for source in layout.sources.values()}
        unfrozen = {k: Source(k) for k, t in tensors.items() if t.requires_grad and k not in saved}
        return Pretrained(files, layout.sources | unfrozen, is_adapter=True)
    moved = {name: source for name, source in layout.sources.items() if source != Source(name)}
    return Pretrained(files, moved, private.tied_keys(model, tensors))


def tensors_of(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a module's parameters and persistent buffers under all their keys."""
    return ((key, tensor) for key, _, _, tensor in named_tensors(module))


def layout_of(model: nn.Module, tensors: Tensors) -> FolderLayout:
    """Return which live tensor, or which slice of one, `save_pretrained` stores under each key."""
    shapes = [(key, tensor.shape) for key, tensor in tensors.items()]
    if model not in _layouts or _layouts[model][0] != shapes:
        # In inference mode, views do not record their base.
        with _NoCopies(), torch.inference_mode(False):
            meta = {key: torch.empty(shape, device="meta") for key, shape in shapes}
            converted = private.on_disk(model, dict(meta))
        keys = {id(tensor): key for key, tensor in meta.items()}
        layout = FolderLayout({}, [])
        for name, view in converted.items():
            key = keys.get(id(viewed(view)))
            if key is not None and (source := _source(key, meta[key], view)) is not None:
                layout.sources[name] = source
            else:
                layout.computed.append(name)
        _layouts[model] = shapes, layout
    return _layouts[model][1]


class _NoCopies(TorchFunctionMode):
    """Makes `contiguous` and `clone` return their input, so that the results stay views."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        is_copy = func in (torch.Tensor.contiguous, torch.Tensor.clone)
        return args[0] if is_copy else func(*args, **(kwargs or {}))


def _source(key: str, whole: torch.Tensor, view: torch.Tensor) -> Source | None:
    """Return the slice of `whole` that a view covers, or `None` if it is not a plain slice.

    `key` is the name of `whole` in the model. The view may lack the leading axes of `whole`.
    """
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
