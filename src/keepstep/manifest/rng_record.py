"""The record of the global RNG states that a manager stores in the `info` of the root node."""

import base64
import json
from typing import Any

import msgspec
import numpy as np

from keepstep.manifest.schema import Node

# The record's key in `info`, and the path by which `keep_live=` refers to it.
NAME = "rng"
_DTYPES = ("|u1", "<u4", "<i4", "<u8", "<i8")


class RngRecord(msgspec.Struct):
    """The global RNG states of one process.

    Attributes:
        states: Each RNG's state by the name of its library, as plain values and integer vectors.
        rank: The process's rank in the whole job, if only some of the job's ranks took part in the
            save. Otherwise it is `None`, so that ranks with equal states can share a graph.
    """

    states: dict[str, Any]
    rank: int | None = None


def to_text(states: object) -> str:
    """Encode plain values and integer vectors as JSON."""
    return json.dumps(states, default=_encode_array, separators=(",", ":"))


def from_text(text: str) -> Any:
    """Decode a result of `to_text`."""
    return json.loads(text, object_hook=_decode_array)


def store(record: RngRecord, root: Node) -> None:
    """Put a record into a root node."""
    root.info = {**(root.info or {}), NAME: to_text(msgspec.structs.asdict(record))}


def read(root: Node | None) -> RngRecord | None:
    """Return the record that is stored in a root node, or `None` if it has no valid one."""
    text = (root.info or {}).get(NAME) if root else None
    if not isinstance(text, str):
        return None
    try:
        return msgspec.convert(from_text(text), RngRecord)
    except (ValueError, TypeError, RecursionError):
        return None


def remove(node: Node) -> None:
    """Take the record out of a node, if it has one."""
    if node.info and NAME in node.info:
        node.info = {key: value for key, value in node.info.items() if key != NAME} or None


def _encode_array(value: object) -> dict[str, str]:
    array = np.asarray(value)
    array = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return {"dtype": array.dtype.str, "base64": base64.b64encode(array.tobytes()).decode()}


def _decode_array(fields: dict[str, Any]) -> object:
    if fields.keys() != {"dtype", "base64"}:
        return fields
    if fields["dtype"] not in _DTYPES:
        raise ValueError("An RNG state holds only integer arrays.")
    return np.frombuffer(base64.b64decode(fields["base64"], validate=True), fields["dtype"]).copy()
