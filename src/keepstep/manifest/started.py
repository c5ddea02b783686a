"""The record of the settings that a run started with, stored in the `info` of the root node."""

import hashlib
import json
import os

import msgspec

from keepstep.manifest.schema import Node

_INFO_KEY = "started"
_DIGEST_BYTES = 6


class StartRecord(msgspec.Struct):
    """The starting settings that a resumed script is compared with. Only digests are stored.

    Attributes:
        key: The key for the keyed hash, so that equal values have different digests in different
            runs.
        digests: By path, the digest of each setting that the run started with.
        trainable: The weights that the run has frozen or unfrozen, and whether each is trainable
            now.
    """

    key: str = ""
    digests: dict[str, str] = {}
    trainable: dict[str, bool] = {}

    def digest(self, text: str) -> str:
        """The digest of a setting's value."""
        data, key = (part.encode("utf-8", "surrogatepass") for part in (text, self.key))
        return hashlib.blake2b(data, digest_size=_DIGEST_BYTES, key=key[:64]).hexdigest()


class _Stored(StartRecord):
    settings: dict[str, str] = {}  # Earlier releases stored the values here.


def key_for(folder: str) -> str:
    """Return the hash key for a run. All ranks get the same key, so their graphs can be equal."""
    return hashlib.blake2b(os.fsencode(folder), digest_size=16).hexdigest()


def read(root: Node | None) -> StartRecord | None:
    """Return the `StartRecord` that is stored in a root node, or `None` if it has no valid one."""
    text = (root.info or {}).get(_INFO_KEY) if root else None
    if not isinstance(text, str):
        return None
    try:
        stored = msgspec.convert(json.loads(text), _Stored)
    except (ValueError, RecursionError):
        return None  # The record is only used for warnings, so an invalid one is ignored.
    record = StartRecord(stored.key or key_for(ascii(text)), stored.digests, stored.trainable)
    record.digests |= {path: record.digest(value) for path, value in stored.settings.items()}
    return record


def store(record: StartRecord, root: Node) -> None:
    """Put a record into a root node."""
    root.info = {**(root.info or {}), _INFO_KEY: json.dumps(msgspec.to_builtins(record))}
