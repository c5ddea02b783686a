"""Reads the aggregate file of older Orbax versions, which holds a whole tree in msgpack.

A leaf that is stored in zarr has a placeholder in this file. Every other leaf has its value.
"""

import re
from collections.abc import Iterator

from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import msgpack_trees, tree_nodes
from keepstep.storage.store import ReadFile

# This matches an empty tree, a map whose first key is a string, or a list. It excludes `.npy`
# files, whose first byte looks like a list.
START = re.compile(
    rb"[\x80\x90]\Z|(?:[\x81-\x8f]|\xde..|\xdf....)[\xa0-\xbf\xd9\xda]|[\x91-\x9f\xdc\xdd](?!NUMPY)",
    re.DOTALL,
)
_PLACEHOLDERS = ("PLACEHOLDER://", "AGGREGATED://")


def read(file: ReadFile) -> list[tuple[tree_nodes.Keys, object]]:
    """Return each leaf of a file with its keys. Arrays must be passed to `msgpack_trees.add`."""
    if cause := diagnose.describe_wrong_content(diagnose.start_of(file)):
        raise MalformedError(cause)
    return list(leaves(msgpack_trees.parse(file)))


def leaves(tree: object, keys: tree_nodes.Keys = ()) -> Iterator[tuple[tree_nodes.Keys, object]]:
    """Yield each leaf of a parsed tree with its keys. An empty container counts as a leaf."""
    if not (msgpack_trees.is_container(tree) and tree):
        yield keys, tree
    elif isinstance(tree, dict):
        for name, value in tree.items():
            yield from leaves(value, (*keys, str(name)))
    elif isinstance(tree, list | tuple):
        for position, value in enumerate(tree):
            yield from leaves(value, (*keys, position))


def is_placeholder(value: object) -> bool:
    """Return whether a leaf is a placeholder for a value in another file."""
    return isinstance(value, str) and value.startswith(_PLACEHOLDERS)
