"""The aggregate file of older versions of Orbax: a whole tree in msgpack.

A leaf that is stored in zarr has a placeholder there, and any other leaf has its value.
"""

import re
from collections.abc import Iterator
from typing import Any

from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import msgpack_trees, trees
from keepstep.storage.store import ReadFile

# An empty tree, a map whose first key is a text, or a list. NumPy's files begin as a list does.
START = re.compile(
    rb"[\x80\x90]\Z|(?:[\x81-\x8f]|\xde..|\xdf....)[\xa0-\xbf\xd9\xda]|[\x91-\x9f\xdc\xdd](?!NUMPY)",
    re.DOTALL,
)
_PLACEHOLDERS = ("PLACEHOLDER://", "AGGREGATED://")


def read(file: ReadFile) -> list[tuple[trees.Keys, Any]]:
    """The leaves in a file, with their keys. Arrays are left for `msgpack_trees.add` to read."""
    if cause := diagnose.stand_in(diagnose.start_of(file)):
        raise MalformedError(cause)
    return list(leaves(msgpack_trees.parse(file)))


def leaves(tree: Any, keys: trees.Keys = ()) -> Iterator[tuple[trees.Keys, Any]]:
    """The leaves of a parsed tree, with their keys. An empty container is a leaf."""
    if not (msgpack_trees.is_container(tree) and tree):
        yield keys, tree
    elif isinstance(tree, dict):
        for name, value in tree.items():
            yield from leaves(value, (*keys, str(name)))
    else:
        for position, value in enumerate(tree):
            yield from leaves(value, (*keys, position))


def is_placeholder(value: object) -> bool:
    """Whether a leaf stands for a value in another file."""
    return isinstance(value, str) and value.startswith(_PLACEHOLDERS)
