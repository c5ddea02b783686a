"""Storing the `_metadata` of a PyTorch state dict, which holds each module's version.

A saved module has its own metadata in the `info` of its node. A state dict that was saved as a dict
has the metadata of all its modules in the `info` of the dict's node.
"""

import json
from collections.abc import Mapping
from typing import Any

from keepstep.manifest.schema import Key

# The attribute of a state dict that maps each module's prefix to that module's metadata.
ATTRIBUTE = "_metadata"
MetadataByPrefix = dict[str, dict[str, Any]]
_DEFAULT = {"version": 1}


def of_module(info: Mapping[str, Key]) -> dict[str, Any]:
    """Return the metadata that is stored in a module node's `info`."""
    return {"version": info.get("version", 1), **_parsed(info.get("metadata"))}


def module_info(metadata: Mapping[str, object]) -> dict[str, Key]:
    """Encode a module's metadata as `info`. Non-JSON data raises `TypeError` or `ValueError`."""
    rest: dict[str, Any] = dict(metadata)
    version = rest.pop("version", 1)
    info: dict[str, Key] = {} if version == 1 else {"version": version}
    return info | ({"metadata": json.dumps(rest)} if rest else {})


def of_dict(info: Mapping[str, Key]) -> MetadataByPrefix:
    """Return the metadata of all modules that is stored in a dict node's `info`."""
    return {key: entry for key, entry in _parsed(info.get("notes")).items() if type(entry) is dict}


def dict_info(by_prefix: Any) -> dict[str, Key]:
    """Encode a state dict's `_metadata` as `info`. Default or invalid metadata is not stored."""
    try:
        is_default = all(entry == _DEFAULT for entry in by_prefix.values())
        return {} if is_default else {"notes": json.dumps(by_prefix)}
    except (AttributeError, TypeError, ValueError):
        return {}


def _parsed(text: Key) -> dict[str, Any]:
    try:
        return dict(json.loads(str(text or "{}")))
    except (TypeError, ValueError, RecursionError):
        return {}
