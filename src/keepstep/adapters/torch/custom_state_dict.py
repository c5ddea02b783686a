"""Modules that customise their state dict, and so are saved and loaded through it.

The flat state dict is nested along the module tree. It is then stored just as that of a plain
module is, so a class can gain or lose its hooks between a save and a restore.
"""

import inspect
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from keepstep.adapters.torch import compound, huggingface, private, supplements
from keepstep.adapters.torch.tensors import TENSORS
from keepstep.adapters.torch.wrappers import unwrap
from keepstep.graph.adapter import (
    HasMembers,
    IncompatibleKeys,
    Info,
    ModelFile,
    ReadsModelFiles,
    RefusedError,
    StateAdapter,
    Subtree,
)
from keepstep.manifest import notes, paths
from keepstep.manifest.schema import Entry
from keepstep.runtime.errors import MismatchError

_RESIZE = "If the run itself has grown or shrunk these, pass their paths as resize=."


@dataclass(frozen=True)
class _Level:
    """A place in the module tree, and its prefix among the keys and in the metadata."""

    module: nn.Module | None
    keys: str = ""
    metadata: str = ""

    def child(self, name: str) -> "_Level":
        found = None if self.module is None else private.submodules(self.module)
        if found is None or name not in found or found[name] is None:
            return _Level(None, f"{self.keys}{name}.", f"{self.metadata}{name}.")
        inner = unwrap(found[name])
        return _Level(
            inner.module,
            f"{self.keys}{name}.{inner.keys}",
            f"{self.metadata}{name}.{inner.metadata}",
        )


class OwnStateAdapter(StateAdapter, HasMembers, ReadsModelFiles):
    """Goes through `state_dict` and `load_state_dict`, for the module and all below it."""

    kind = "module"

    def translate(self, obj: Any, saved: ModelFile) -> Entry:
        return huggingface.translate(obj, saved)

    def get_state(self, obj: Any) -> Any:
        flat = _state_dict(obj)
        tree = _nest(dict(flat), private.metadata(flat), _Level(obj))
        for level, subtree, supplement in _supplemented(tree, _Level(obj)):
            subtree.update(supplement.more(level.module))
        return tree

    def members(self, obj: Any) -> dict[str, Any]:
        return members(obj)

    def set_state(self, obj: Any, state: Any) -> IncompatibleKeys:
        flat: OrderedDict[str, Any] = OrderedDict()
        metadata: dict[str, dict[str, Any]] = {}
        saved = {}
        for key, path, value in _flatten(state, metadata, _Level(obj), ""):
            flat[key], saved[key] = value, path
        supplemented = [
            (
                supplement,
                level.module,
                {k: flat.pop(level.keys + k) for k in subtree if supplement.owns(k)},
            )
            for level, subtree, supplement in _supplemented(state, _Level(obj))
        ]
        private.set_metadata(flat, metadata)
        live = _state_dict(obj)
        _check_packed(live, flat)
        _match_meta(live, flat)
        try:
            lenient = "strict" in inspect.signature(obj.load_state_dict).parameters
            result = (
                obj.load_state_dict(flat, strict=False) if lenient else obj.load_state_dict(flat)
            )
        except RuntimeError as error:
            if str(error).startswith("Error(s) in loading state_dict"):
                text = " ".join(str(error).split())
                raise MismatchError(
                    f"{text} {_RESIZE}" if "size mismatch" in text else text
                ) from None
            raise
        for supplement, module, entries in supplemented:
            supplement.load(module, entries)
        # What the module leaves out of its own state dict, it does not expect back.
        missing = [key for key in getattr(result, "missing_keys", ()) if key in live]
        unused = getattr(result, "unexpected_keys", ())
        tree = _nest(dict(live), {}, _Level(obj))
        known = {key: path for key, path, _ in _flatten(tree, {}, _Level(obj), "")}
        return IncompatibleKeys(
            [known[key] for key in missing],
            [saved.get(key, key) for key in unused],
            took_nothing=bool(missing)
            and {*missing} >= {key for key in live if _is_weight(live[key])},
        )


def members(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters, buffers and submodules, whether they are saved or not."""
    module = unwrap(module).module
    return private.parameters(module) | private.buffers(module) | private.submodules(module)


def _supplemented(
    tree: Subtree, level: _Level
) -> Iterator[tuple[_Level, Subtree, supplements.Supplement]]:
    """The levels of a state whose modules need a supplement."""
    cls: type = type(level.module)
    if (supplement := supplements.for_class(cls)) is not None:
        yield level, tree, supplement
    for name, value in list(tree.items()):
        if type(value) is Subtree:
            yield from _supplemented(value, level.child(name))


def _is_weight(value: object) -> bool:
    # A batch norm makes up its counter if that is missing.
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _state_dict(module: nn.Module) -> Any:
    # With `keep_vars`, parameters stay themselves, so that their optimizer's slots find them.
    accepted = inspect.signature(module.state_dict).parameters
    keeps = "keep_vars" in accepted or any(p.kind is p.VAR_KEYWORD for p in accepted.values())
    return module.state_dict(keep_vars=True) if keeps else module.state_dict()


def _nest(flat: dict[str, Any], metadata: dict[str, dict[str, Any]], level: _Level) -> Subtree:
    info = _info(metadata.get(level.metadata[:-1]))
    tree = Subtree("module", info | huggingface.info(level.module))
    names = [] if level.module is None else [n for n, _ in private.submodules(level.module).items()]
    children = {name: level.child(name) for name in names}
    below: dict[str, dict[str, Any]] = {n: {} for n, c in children.items() if c.module is not None}
    for key, value in flat.items():
        name = key[len(level.keys) :].partition(".")[0]
        if name in below and key.startswith(children[name].keys):
            below[name][key] = value
        else:
            tree[key[len(level.keys) :]] = value
    for name, entries in below.items():
        if name not in tree:
            tree[name] = _nest(entries, metadata, children[name])
        elif entries:
            raise RefusedError(f"its state dict has both {name!r} and keys below that name")
    return tree


def _info(metadata: dict[str, Any] | None) -> Info:
    try:
        return notes.module_info(metadata or {})
    except (TypeError, ValueError) as error:
        raise RefusedError(f"its state dict's metadata is not plain JSON ({error})") from None


def _flatten(
    tree: Subtree, metadata: dict[str, dict[str, Any]], level: _Level, path: str
) -> Iterator[tuple[str, str, Any]]:
    """Each entry with its key and its path. Fills in `metadata` on the way."""
    metadata[level.metadata[:-1]] = notes.of_module(tree.info)
    for name, value in tree.items():
        below = paths.join(path, paths.spell(str(name)))
        if type(value) is Subtree:
            yield from _flatten(value, metadata, level.child(name), below)
        else:
            yield f"{level.keys}{name}", below, value


def _check_packed(live: dict[str, Any], new: dict[str, Any]) -> None:
    """A quantized recurrent layer would take weights of any shape."""
    for key in live.keys() & new.keys():
        if isinstance(live[key], torch.ScriptObject) and isinstance(new[key], torch.ScriptObject):
            now, saved = map(compound.PACKED.signature, (live[key], new[key]))
            if now != saved:
                raise MismatchError(
                    f"{key} is {now} live, and was saved as {saved}. Build and quantize the layer "
                    "as the run did."
                )


def _match_meta(live: dict[str, Any], new: dict[str, Any]) -> None:
    """Move tensors off the meta device, where loading does nothing, or back in a rollback."""
    for key, value in new.items():
        tensor = live.get(key)
        tensors = isinstance(tensor, torch.Tensor) and isinstance(value, torch.Tensor)
        if tensors and tensor is not None and tensor.is_meta != value.is_meta:
            TENSORS.adopt(tensor, torch.empty_like(tensor, device=value.device))
