"""The file names of a TensorFlow checkpoint, and the keys that have a fixed meaning."""

import re

from keepstep.formats.entries import PIN

MAGIC = bytes.fromhex("57fb808b247547db")
INDEX = ".index"
STATE = "checkpoint"
DATA = re.compile(r"(.+)\.data-[0-9]{5,}-of-[0-9]{5,}", re.DOTALL)
_PIN = re.compile(rf"(.+)\.({PIN})", re.DOTALL)

GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
VALUE = "VARIABLE_VALUE"
ITERATOR = "ITERATOR"
COUNTER = "save_counter"


def data(prefix: str, shard: int, shards: int) -> str:
    """Return the path of a data file."""
    return f"{prefix}.data-{shard:05d}-of-{shards:05d}"


def pins(names: list[str]) -> dict[str, frozenset[str]]:
    """Group the pin files among a folder's `names` by the name of their checkpoint.

    A pin is an empty file, such as `ckpt-3.keep-milestone`, that protects a checkpoint from
    pruning.
    """
    found: dict[str, frozenset[str]] = {}
    for match in filter(None, map(_PIN.fullmatch, names)):
        found[match[1]] = found.get(match[1], frozenset()) | {match[2]}
    return found


def prefix_of(name: str) -> str | None:
    """Return the prefix of the checkpoint that a file name belongs to, if any."""
    if found := DATA.fullmatch(name) or re.fullmatch(r"(.+)\.(?:index|meta)", name, re.DOTALL):
        return found[1]
    return None


def escape(name: str) -> str:
    """Escape a child's name for use in a key."""
    return name.replace(".", "..").replace("/", ".S")


def key(path: str, attribute: str) -> str:
    """Return the key of an object's attribute, given the object's escaped path."""
    return f"{path}/.ATTRIBUTES/{escape(attribute)}"
