"""The names of a checkpoint's files, and of the entries with a fixed meaning."""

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
    """The path of a data file."""
    return f"{prefix}.data-{shard:05d}-of-{shards:05d}"


def pins(names: list[str]) -> dict[str, frozenset[str]]:
    """Among the names in a folder, the pins of each checkpoint that has any."""
    found: dict[str, frozenset[str]] = {}
    for match in filter(None, map(_PIN.fullmatch, names)):
        found[match[1]] = found.get(match[1], frozenset()) | {match[2]}
    return found


def prefix_of(name: str) -> str | None:
    """The checkpoint that a file belongs to, going by its name."""
    if found := DATA.fullmatch(name) or re.fullmatch(r"(.+)\.(?:index|meta)", name, re.DOTALL):
        return found[1]
    return None


def escape(name: str) -> str:
    """A child's name as it stands in a key."""
    return name.replace(".", "..").replace("/", ".S")


def key(path: str, attribute: str) -> str:
    """The key of an attribute of the object at an escaped path."""
    return f"{path}/.ATTRIBUTES/{escape(attribute)}"
