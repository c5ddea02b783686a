"""Giving the tensors of a model's folder the keys that they have in the module."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec import structs

from keepstep.adapters.torch.huggingface import folder_layout, private
from keepstep.adapters.torch.huggingface.private import Tensors
from keepstep.graph.adapter import ModelFile
from keepstep.manifest import boxes, dotted, pretrained
from keepstep.manifest.pretrained import Source
from keepstep.manifest.schema import ABSENT, LOST, ArrayRef, Entry
from keepstep.runtime.errors import listed

# The endings that keys had in older files.
_OLDER = {
    "LayerNorm.weight": "LayerNorm.gamma",
    "LayerNorm.bias": "LayerNorm.beta",
    ".parametrizations.weight.original0": ".weight_g",
    ".parametrizations.weight.original1": ".weight_v",
}


def translate(model: Any, saved: ModelFile) -> Entry:
    """The saved state dict with the module's keys, or `None` if there is nothing to change."""
    tensors, entries = dict(folder_layout.tensors_of(model)), saved.entries()
    try:
        layout = folder_layout.layout_of(model, tensors)
    except Exception:  # Whatever does not go by its own key is then reported as missing.
        return None
    if pretrained.of(saved.node) and (computed := [k for k in layout.computed if k in entries]):
        text = f"its library computes {listed(computed, 2)} from its weights"
        saved.misfit(text, "Load this folder with from_pretrained.")
    # A state dict that the module itself gave may have a key that means another on disk.
    if tensors.keys() <= entries.keys() and not pretrained.of(saved.node):
        return None
    found, used = _find_tensors(model, tensors, layout, saved, entries)
    unused = _unused_entries(model, tensors, entries, used)
    saved_keys = {source.key for source in layout.sources.values()}
    # Only an adapter's own file has no base. In any other, a base that is not there is missing.
    is_folder = not private.is_adapter(model) or not used <= tensors.keys()
    whole = _left_out(model, tensors, found, saved_keys) if is_folder else {}
    whole |= unused | found
    if not found or whole == entries:
        return None
    with saved.graph.growing() as nodes:
        return dotted.add(nodes, whole)


def _find_tensors(
    model: Any,
    tensors: Tensors,
    layout: folder_layout.Layout,
    saved: ModelFile,
    entries: dict[str, Entry],
) -> tuple[dict[str, Entry], set[str]]:
    """Return the saved entry for each live key that has one, and the saved keys that were used."""
    parts: dict[str, dict[str, Source]] = defaultdict(dict)
    for name, source in layout.sources.items():
        parts[source.key][name] = source
    found, used = dict[str, Entry](), set[str]()
    for key, tensor in tensors.items():
        for sources in (parts[key], {key: Source(key)}):
            names = [
                next((n for n in _spellings(model, name) if n in entries), "") for name in sources
            ]
            pieces = [(entries.get(n), s) for n, s in zip(names, sources.values(), strict=True)]
            if all(names) and (entry := _joined(saved, pieces, tuple(tensor.shape))) is not None:
                found[key] = entry
                used.update(names)
                break
    return found, used


def _unused_entries(
    model: Any, tensors: Tensors, entries: dict[str, Entry], used: set[str]
) -> dict[str, Entry]:
    """Return the saved entries that no tensor uses, except those that the library ignores."""
    others = [name for name in entries if name not in used]
    obsolete = private.obsolete_keys(model, [name for name in others if name not in tensors])
    return {name: entries[name] for name in others if name not in obsolete}


def _spellings(model: Any, name: str) -> Iterator[str]:
    """A key as it is, as a model with or without a head has it, and as older files do."""
    prefix = "" if private.is_adapter(model) else f"{model.base_model_prefix}."
    for one in (name, name.removeprefix(prefix), prefix + name):
        yield one
        yield from (one.removesuffix(new) + old for new, old in _OLDER.items() if one.endswith(new))


def _joined(saved: ModelFile, pieces: list[tuple[Entry, Source]], shape: tuple[int, ...]) -> Entry:
    """The entry for a tensor, or `None` if the saved pieces do not make it up."""
    if len(pieces) == 1 and pieces[0][1].box is None:
        return pieces[0][0]
    arrays, placed = saved.graph.arrays, []
    for entry, source in pieces:
        if (
            type(entry) is not ArrayRef
            or source.box is None
            or arrays[entry.index].shape != source.shape
        ):
            return None
        placed.append((entry.index, source.box))
    if len({arrays[index].dtype for index, _ in placed}) != 1 or not boxes.tile(
        [b for _, b in placed], shape
    ):
        return None
    return saved.joined(structs.replace(arrays[placed[0][0]], shape=shape), placed)


def _left_out(
    model: Any, tensors: Tensors, found: dict[str, Entry], saved: set[str]
) -> dict[str, Entry]:
    """Entries for the keys that the library does not save."""
    tied = {id(tensors[key]): entry for key, entry in found.items()}
    if private.is_adapter(model):
        unsaved = [k for k, t in tensors.items() if not t.requires_grad and k not in saved]
    else:
        unsaved = [key for key in private.unsaved_keys(model) if key in tensors]
    # A frozen base stays as it was loaded, but for the statistics of its batch norms.
    absent = {k: LOST if ".running_" in k else ABSENT for k in unsaved if not tensors[k].is_meta}
    return {**absent, **{key: tied[id(t)] for key, t in tensors.items() if id(t) in tied}}
