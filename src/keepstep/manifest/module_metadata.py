"""Storing the `_metadata` of a PyTorch state dict, such as a module's version or a batch size.

A saved module has its own metadata in the `info` of its node. A state dict that was saved as a dict
has the metadata of all its modules in the `info` of the dict's node.

Metadata is stored as JSON text if that gives it back exactly, and otherwise as an atom. For the
values that JSON lacks, the caller passes `encode` or `decode`. Without those they stay atoms.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from keepstep.manifest.schema import Atom, Key

# The attribute of a state dict that maps each module's prefix to that module's metadata.
ATTRIBUTE = "_metadata"
MetadataByPrefix = dict[str, dict[str, Any]]
Encode = Callable[[Any], Key]
Decode = Callable[[Key], Any]
_DEFAULT = {"version": 1}
_JSON_TYPES = (str, int, float, bool, type(None))
_DEEPEST = 16


def _stored_as_it_is(value: object) -> Key:
    if not isinstance(value, (Atom, *_JSON_TYPES)):
        raise TypeError(f"a {type(value).__name__} is not a stored value")
    return value


def of_module(info: Mapping[str, Key], decode: Decode = _stored_as_it_is) -> dict[str, Any]:
    """Return the metadata that is stored in a module node's `info`."""
    return {"version": info.get("version", 1), **_read(info, "metadata", decode)}


def module_info(
    metadata: Mapping[str, object], encode: Encode = _stored_as_it_is
) -> dict[str, Key]:
    """Encode a module's metadata as `info`."""
    rest: dict[str, Any] = dict(metadata)
    version = rest.pop("version", 1)
    info: dict[str, Key] = {} if version == 1 else {"version": version}
    return info | (_written("metadata", rest, encode) if rest else {})


def of_dict(info: Mapping[str, Key], decode: Decode = _stored_as_it_is) -> MetadataByPrefix:
    """Return the metadata of all modules that is stored in a dict node's `info`."""
    return _read(info, "notes", decode)


def dict_info(by_prefix: object, encode: Encode = _stored_as_it_is) -> dict[str, Key]:
    """Encode a state dict's `_metadata` as `info`. Default metadata is not stored."""
    if not isinstance(by_prefix, dict) or all(entry == _DEFAULT for entry in by_prefix.values()):
        return {}
    return _written("notes", by_prefix, encode)


def _written(field: str, metadata: dict[Any, Any], encode: Encode) -> dict[str, Key]:
    if _is_json(metadata, 0):
        return {field: json.dumps(metadata)}
    return {f"typed_{field}": _as_atom(metadata, encode, 0)}


def _read(info: Mapping[str, Key], field: str, decode: Decode) -> dict[str, Any]:
    try:
        if (atom := info.get(f"typed_{field}")) is not None:
            return dict(_from_atom(atom, decode))
        return dict(json.loads(str(info.get(field) or "{}")))
    except (TypeError, ValueError, RecursionError):
        return {}


def _is_json(value: object, depth: int) -> bool:
    if isinstance(value, dict) and depth < _DEEPEST:
        return all(type(key) is str and _is_json(item, depth + 1) for key, item in value.items())
    if type(value) is list and depth < _DEEPEST:
        return all(_is_json(item, depth + 1) for item in value)
    return type(value) in _JSON_TYPES


def _as_atom(value: object, encode: Encode, depth: int) -> Key:
    if not isinstance(value, dict | list) or depth >= _DEEPEST:
        return encode(value)
    items = [part for pair in value.items() for part in pair] if isinstance(value, dict) else value
    parts = tuple(_as_atom(item, encode, depth + 1) for item in items)
    return Atom("dict" if isinstance(value, dict) else "list", "", parts)


def _from_atom(stored: Key, decode: Decode) -> Any:
    if type(stored) is not Atom or stored.kind not in ("dict", "list"):
        return decode(stored)
    items = [_from_atom(part, decode) for part in stored.parts]
    return items if stored.kind == "list" else dict(zip(items[::2], items[1::2], strict=True))
