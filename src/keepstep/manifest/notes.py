"""What PyTorch's modules note about themselves on a state dict, such as their versions.

A module's note is in the `info` of its node. A state dict that was saved as a dict has all of them.
"""

import json
from collections.abc import Mapping
from typing import Any

from keepstep.manifest.schema import Key

# Where a state dict has them, by each module's prefix.
ATTRIBUTE = "_metadata"
Notes = dict[str, dict[str, Any]]
_PLAIN = {"version": 1}


def of_module(info: Mapping[str, Key]) -> dict[str, Any]:
    """The note in a module's `info`."""
    return {"version": info.get("version", 1), **_parsed(info.get("metadata"))}


def module_info(note: Mapping[str, Any]) -> dict[str, Key]:
    """The `info` for a module's note. Raises `TypeError` or `ValueError` if that is no JSON."""
    rest = dict(note)
    version = rest.pop("version", 1)
    info: dict[str, Key] = {} if version == 1 else {"version": version}
    return info | ({"metadata": json.dumps(rest)} if rest else {})


def of_dict(info: Mapping[str, Key]) -> Notes:
    """The notes in a dict's `info`."""
    return {key: note for key, note in _parsed(info.get("notes")).items() if type(note) is dict}


def dict_info(noted: Any) -> dict[str, Key]:
    """The `info` for a state dict's notes, unless they say nothing or are something else."""
    try:
        is_plain = all(note == _PLAIN for note in noted.values())
        return {} if is_plain else {"notes": json.dumps(noted)}
    except (AttributeError, TypeError, ValueError):
        return {}


def _parsed(text: Key) -> dict[str, Any]:
    try:
        return dict(json.loads(str(text or "{}")))
    except (TypeError, ValueError, RecursionError):
        return {}
