"""The adapter for modules that customize their state dict, and so are saved and loaded through it.

The flat state dict is nested to follow the module tree. It is then stored in the same way as a
plain module, so a class can gain or lose its state dict hooks between a save and a restore.
"""

import inspect
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from keepstep.adapters.torch import compound, huggingface, private, supplements
from keepstep.adapters.torch.tensors import TENSORS
from keepstep.adapters.torch.wrappers import parameters, unwrap
from keepstep.graph.adapter import (
    HasMembers,
    IncompatibleKeys,
    ModelFile,
    ReadsModelFiles,
    RefusedError,
    StateAdapter,
    Subtree,
)
from keepstep.graph.values import decode_metadata, encode_metadata
from keepstep.manifest import module_metadata, paths
from keepstep.manifest.schema import Entry
from keepstep.runtime.errors import MismatchError

_RESIZE = "If the run itself has grown or shrunk these, pass their paths as resize=."


@dataclass(frozen=True)
class _Level:
    """One position in the module tree.

    `keys` is its prefix in the state dict's keys, and `metadata` is its prefix in the state dict's
    `_metadata`. The two differ below a wrapper that hides itself from the keys. `module` is `None`
    if the live tree has no module here.
    """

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


class CustomStateDictAdapter(StateAdapter, HasMembers, ReadsModelFiles):
    """Handles a module and all of its submodules through `state_dict` and `load_state_dict`."""

    kind = "module"

    def translate(self, obj: nn.Module, saved: ModelFile) -> Entry:
        return huggingface.translate(obj, saved)

    def get_state(self, obj: nn.Module) -> Subtree:
        flat = _state_dict(obj)
        tree = _nest(dict(flat), private.metadata(flat), _Level(obj))
        for level, subtree, supplement in _supplemented(tree, _Level(obj)):
            subtree.update(supplement.extra_entries(level.module))
        return tree

    def members(self, obj: nn.Module) -> dict[str, object]:
        return members(obj)

    def set_state(self, obj: nn.Module, state: Subtree) -> IncompatibleKeys:
        flat: OrderedDict[str, object] = OrderedDict()
        metadata: dict[str, dict[str, object]] = {}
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
        # A key that the module omits from its own state dict does not count as missing.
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


def members(module: nn.Module) -> dict[str, object]:
    """Return a module's direct parameters, buffers and submodules, saved or not."""
    module = unwrap(module).module
    return parameters(module) | private.buffers(module) | private.submodules(module)


def _supplemented(
    tree: Subtree, level: _Level
) -> Iterator[tuple[_Level, Subtree, supplements.Supplement]]:
    """Yield each submodule that needs a `Supplement`, with its state and that supplement."""
    cls: type = type(level.module)
    if (supplement := supplements.for_class(cls)) is not None:
        yield level, tree, supplement
    for name, value in list(tree.items()):
        if type(value) is Subtree:
            yield from _supplemented(value, level.child(name))


def _is_weight(value: object) -> bool:
    # Integer tensors do not count, since a batch norm fills in its counter if that is missing.
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _state_dict(module: nn.Module) -> dict[str, object]:
    # `keep_vars` returns the parameters themselves, so that optimizer state can refer to them.
    accepted = inspect.signature(module.state_dict).parameters
    keeps = "keep_vars" in accepted or any(p.kind is p.VAR_KEYWORD for p in accepted.values())
    return module.state_dict(keep_vars=True) if keeps else module.state_dict()


def _nest(
    flat: dict[str, object], metadata: dict[str, dict[str, object]], level: _Level
) -> Subtree:
    """Turn a flat state dict into a tree with one level for each submodule."""
    info = module_metadata.module_info(metadata.get(level.metadata[:-1]) or {}, encode_metadata)
    tree = Subtree("module", info | huggingface.info(level.module))
    names = [] if level.module is None else [n for n, _ in private.submodules(level.module).items()]
    children = {name: level.child(name) for name in names}
    below: dict[str, dict[str, object]] = {
        n: {} for n, c in children.items() if c.module is not None
    }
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


def _flatten(
    tree: Subtree, metadata: dict[str, dict[str, object]], level: _Level, path: str
) -> Iterator[tuple[str, str, object]]:
    """Yield the state dict key, the path and the value of each entry, and fill in `metadata`."""
    metadata[level.metadata[:-1]] = module_metadata.of_module(tree.info, decode_metadata)
    for name, value in tree.items():
        below = paths.join(path, paths.spell(str(name)))
        if type(value) is Subtree:
            yield from _flatten(value, metadata, level.child(name), below)
        else:
            yield f"{level.keys}{name}", below, value


def _check_packed(live: dict[str, object], new: dict[str, object]) -> None:
    """Check the shapes of packed weights, since a quantized recurrent layer accepts any shape."""
    for key in live.keys() & new.keys():
        ours, theirs = live[key], new[key]
        if isinstance(ours, torch.ScriptObject) and isinstance(theirs, torch.ScriptObject):
            now, saved = map(compound.PACKED.signature, (ours, theirs))
            if now != saved:
                raise MismatchError(
                    f"{key} is {now} live, and was saved as {saved}. Build and quantize the layer "
                    "as the run did."
                )


def _match_meta(live: dict[str, object], new: dict[str, object]) -> None:
    """Move each live tensor off the meta device if its new value is real, so that it can load.

    In a rollback the new value may be a meta tensor, and the live tensor is then moved back.
    """
    for key, value in new.items():
        tensor = live.get(key)
        if not (isinstance(tensor, torch.Tensor) and isinstance(value, torch.Tensor)):
            continue
        if tensor.is_meta != value.is_meta:
            TENSORS.adopt(tensor, torch.empty_like(tensor, device=value.device))
