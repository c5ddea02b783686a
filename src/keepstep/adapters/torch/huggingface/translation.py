"""Renames the tensors in a saved model's folder to the keys that they have in the live module."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import structs
from torch import nn

from keepstep.adapters.torch.huggingface import folder_layout, private
from keepstep.adapters.torch.huggingface.private import Tensors
from keepstep.graph.adapter import ModelFile
from keepstep.manifest import boxes, dotted, pretrained
from keepstep.manifest.pretrained import Source
from keepstep.manifest.schema import ABSENT, LOST, ArrayRef, Entry
from keepstep.runtime.errors import listed

# Maps key suffixes to those that older files have.
_OLDER = {
    "LayerNorm.weight": "LayerNorm.gamma",
    "LayerNorm.bias": "LayerNorm.beta",
    ".parametrizations.weight.original0": ".weight_g",
    ".parametrizations.weight.original1": ".weight_v",
}


def translate(model: nn.Module, saved: ModelFile) -> Entry:
    """Return the saved state dict under the module's keys, or `None` if nothing needs to change."""
    tensors, entries = dict(folder_layout.tensors_of(model)), saved.entries()
    try:
        layout = folder_layout.layout_of(model, tensors)
    except Exception:  # Any tensor that was saved under another key is then reported as missing.
        return None
    if pretrained.of(saved.node) and (computed := [k for k in layout.computed if k in entries]):
        text = f"its library computes {listed(computed, 2)} from its weights"
        saved.add_mismatch(text, "Load this folder with from_pretrained.")
    # If the module's own state dict was saved, do not translate it. The same keys may mean other
    # tensors in a `save_pretrained` folder.
    if tensors.keys() <= entries.keys() and not pretrained.of(saved.node):
        return None
    found, used = _find_tensors(model, tensors, layout, saved, entries)
    unused = _unused_entries(model, tensors, entries, used)
    saved_keys = {source.key for source in layout.sources.values()}
    # Only a PEFT adapter's own file omits the base model. In any other file, base weights that are
    # absent count as missing.
    is_folder = not private.is_adapter(model) or not used <= tensors.keys()
    whole = _left_out(model, tensors, found, saved_keys) if is_folder else {}
    whole |= unused | found
    if not found or whole == entries:
        return None
    with saved.graph.growing() as nodes:
        return dotted.add(nodes, whole)


def _find_tensors(
    model: nn.Module,
    tensors: Tensors,
    layout: folder_layout.FolderLayout,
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
    model: nn.Module, tensors: Tensors, entries: dict[str, Entry], used: set[str]
) -> dict[str, Entry]:
    """Return the saved entries that no tensor uses, except those that the library ignores."""
    others = [name for name in entries if name not in used]
    obsolete = private.obsolete_keys(model, [name for name in others if name not in tensors])
    return {name: entries[name] for name in others if name not in obsolete}


def _spellings(model: nn.Module, name: str) -> Iterator[str]:
    """Yield the names under which a key may have been saved.

    They are the key itself, the key without and with the base model's prefix, and older forms of
    each.
    """
    prefix = "" if private.is_adapter(model) else f"{model.base_model_prefix}."
    for one in (name, name.removeprefix(prefix), prefix + name):
        yield one
        yield from (one.removesuffix(new) + old for new, old in _OLDER.items() if one.endswith(new))


def _joined(saved: ModelFile, pieces: list[tuple[Entry, Source]], shape: tuple[int, ...]) -> Entry:
    """Return an entry that joins saved pieces into one tensor, or `None` if they do not fit."""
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
    model: nn.Module, tensors: Tensors, found: dict[str, Entry], saved: set[str]
) -> dict[str, Entry]:
    """Return entries for keys that the library does not save, such as tied and frozen weights."""
    tied = {id(tensors[key]): entry for key, entry in found.items()}
    if private.is_adapter(model):
        unsaved = [k for k, t in tensors.items() if not t.requires_grad and k not in saved]
    else:
        unsaved = [key for key in private.unsaved_keys(model) if key in tensors]
    # A frozen base model keeps its loaded values, except for its batch norm statistics.
    absent = {k: LOST if ".running_" in k else ABSENT for k in unsaved if not tensors[k].is_meta}
    return {**absent, **{key: tied[id(t)] for key, t in tensors.items() if id(t) in tied}}
