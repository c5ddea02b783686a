"""Validation of a parsed manifest, so that all later code can trust its contents.

A checksum only shows that a manifest has not changed. It may have been invalid when it was written.
"""

import re
from collections.abc import Container
from math import prod

from keepstep.manifest import boxes, codec, columns, dtypes
from keepstep.manifest.paths import FLAT
from keepstep.manifest.schema import (
    MAX_CHUNK_BYTES,
    MAX_DEPTH,
    MAX_DIMENSIONS,
    ArrayInfo,
    ArrayRef,
    Atom,
    Body,
    Chunk,
    ChunkTable,
    DataFile,
    Entry,
    Key,
    Node,
    NodeRef,
)
from keepstep.runtime.errors import CorruptError, UnsupportedError

_FILE_NAME = re.compile(r"[a-z]+-[0-9a-f]+-[0-9A-Za-z_-]{1,64}\.[a-z]+")
_MAX_ARRAY_BYTES = 1 << 62


def check_file_name(name: str) -> None:
    """Raise `CorruptError` unless a name can only mean a plain file in the checkpoint's folder."""
    if not _FILE_NAME.fullmatch(name):
        raise CorruptError(f"it names the file {name!r}, which no checkpoint can hold")


def check_graph(body: Body) -> None:
    """Check the edges, keys and depth of the object graph."""
    codec.check_limits(arrays=len(body.arrays))
    _check_entries([body.root, body.metadata], body)
    for node in body.nodes:
        _check_entries(node.values, body)
        keys = node.keys
        if keys is not None:
            _check_atoms(keys)
            if not len(node.values) == len(keys) == len(set(keys)):
                raise CorruptError("a node's keys repeat, or are not as many as its values")
        if node.kind == FLAT and (keys is None or any(type(key) is not str for key in keys)):
            raise CorruptError("a flat node has a key that is not a string")
        if node.info:
            _check_atoms(list(node.info.values()))
        if node.owners is not None:
            _check_owners(node, body)
    _check_columns_are_unshared(body)
    if too_deep(body):
        raise CorruptError(f"it is nested more than {MAX_DEPTH} deep")


def _check_columns_are_unshared(body: Body) -> None:
    """Check that no column is used twice, by which a small file could describe endless rows."""
    kinds = columns.COLUMNS, columns.COLUMN
    used = [entry for node in body.nodes if node.kind in kinds for entry in node.values]
    if len(set(used)) < len(used):
        raise CorruptError("it uses a column twice")


def _check_entries(entries: list[Entry], body: Body) -> None:
    nodes, arrays = len(body.nodes), len(body.arrays)
    for entry in entries:
        if type(entry) is ArrayRef:
            if not 0 <= entry.index < arrays:
                raise CorruptError(f"it refers to array {entry.index}, which it does not have")
        elif type(entry) is NodeRef:
            if not 0 <= entry.index < nodes:
                raise CorruptError(f"it refers to node {entry.index}, which it does not have")
        elif type(entry) is Atom and entry.parts:
            _check_atoms([entry])


def _check_atoms(level: list[Key]) -> None:
    for _ in range(MAX_DEPTH + 1):
        level = [part for key in level if type(key) is Atom for part in key.parts]
        if not level:
            return
    raise CorruptError(f"a key is nested more than {MAX_DEPTH} deep")


def _check_owners(node: Node, body: Body) -> None:
    """Check an optimizer node's groups and state, and that its parameter records refer to them."""
    children = {
        key: body.nodes[value.index]
        for key, value in zip(node.keys or (), node.values, strict=False)
        if type(value) is NodeRef
    }
    groups, state = children.get("param_groups"), children.get("state")
    if groups is None or state is None or groups.keys is not None or state.kind != FLAT:
        raise CorruptError("an optimizer lacks its groups or its state")
    for entry in (*groups.values, *state.values):
        if type(entry) is not NodeRef or not 0 <= entry.index < len(body.nodes):
            raise CorruptError("an optimizer's group or slots are not a node")
        if body.nodes[entry.index].keys is None:
            raise CorruptError("an optimizer's group or slots have no keys")
    names = {None, *(state.keys or ())}
    for owner in node.owners or ():
        known = owner.array is None or 0 <= owner.array < len(body.arrays)
        if not (known and 0 <= owner.group < len(groups.values) and owner.slots in names):
            raise CorruptError("an optimizer refers to an array, group or slot that is not there")


def too_deep(body: Body) -> bool:
    """Whether a depth-first walk of the graph goes deeper than `MAX_DEPTH`."""
    seen: set[int] = set()
    stack = [iter([body.root, body.metadata])]
    while stack:
        for entry in stack[-1]:
            if type(entry) is NodeRef and entry.index not in seen:
                if len(stack) > MAX_DEPTH:
                    return True
                seen.add(entry.index)
                stack.append(iter(body.nodes[entry.index].values))
                break
        else:
            stack.pop()
    return False


def chunks_by_array(
    arrays: list[ArrayInfo], table: ChunkTable, *, whole: bool = True
) -> list[list[Chunk]]:
    """Return the chunks of each array, after checking that the chunks tile the data files.

    If `whole` is true, also check that they tile each array.
    """
    _check_files_are_covered(arrays, table)
    found: list[list[Chunk]] = [[] for _ in arrays]
    for chunk in table.chunks:
        found[chunk.array].append(chunk)
    if whole:
        _check_arrays_are_covered(arrays, found)
    return found


def group_chunks(arrays: list[ArrayInfo], table: ChunkTable) -> dict[int, list[Chunk]]:
    """Return the chunks of just the arrays in a table, after checking that they tile its files."""
    _check_files_are_covered(arrays, table)
    found: dict[int, list[Chunk]] = {}
    for chunk in table.chunks:
        found.setdefault(chunk.array, []).append(chunk)
    return found


def indexed_chunks(
    arrays: list[ArrayInfo], table: ChunkTable, sharded: Container[int]
) -> list[list[Chunk]]:
    """Like `chunks_by_array`, for a table that leaves out the chunks of the `sharded` arrays."""
    _check_files(table.files)
    found: list[list[Chunk]] = [[] for _ in arrays]
    ends = [file.header_size for file in table.files]
    for chunk in table.chunks:
        if not (0 <= chunk.array < len(arrays) and 0 <= chunk.file < len(ends)):
            raise CorruptError("a chunk belongs to an array or a file that is not there")
        is_inside = ends[chunk.file] <= chunk.offset <= table.files[chunk.file].size - chunk.size
        if not (is_inside and 0 < chunk.size <= MAX_CHUNK_BYTES) or chunk.array in sharded:
            raise CorruptError(f"a chunk of {arrays[chunk.array].key!r} is out of place")
        ends[chunk.file] = chunk.offset + chunk.size
        found[chunk.array].append(chunk)
    _check_arrays_are_covered(arrays, found, sharded)
    return found


def _check_files(files: list[DataFile]) -> None:
    for file in files:
        check_file_name(file.name)
        if not 0 <= file.header_size <= file.size:
            raise CorruptError(f"its chunks do not cover {file.name}")
    if len({file.name for file in files}) < len(files):
        raise CorruptError("it names a file twice")


def _check_files_are_covered(arrays: list[ArrayInfo], table: ChunkTable) -> None:
    ends = [file.header_size for file in table.files]
    for chunk in table.chunks:
        if not (0 <= chunk.array < len(arrays) and 0 <= chunk.file < len(ends)):
            raise CorruptError("a chunk belongs to an array or a file that is not there")
        if chunk.offset != ends[chunk.file] or not 0 < chunk.size <= MAX_CHUNK_BYTES:
            raise CorruptError(f"a chunk of {arrays[chunk.array].key!r} is out of place")
        ends[chunk.file] += chunk.size
    _check_files(table.files)
    for file, end in zip(table.files, ends, strict=True):
        if end != file.size:
            raise CorruptError(f"its chunks do not cover {file.name}")


def _check_arrays_are_covered(
    arrays: list[ArrayInfo], found: list[list[Chunk]], exempt: Container[int] = ()
) -> None:
    sizes: dict[tuple[str, tuple[int, ...]], int] = {}
    for array, (info, chunks) in enumerate(zip(arrays, found, strict=True)):
        size = sizes.get((info.dtype, info.shape))
        if size is None:
            size = sizes[info.dtype, info.shape] = checked_size(info)
        if len(chunks) == 1 and chunks[0].box is None and chunks[0].size == size:
            continue
        if (size or chunks) and array not in exempt and not _covers(chunks, info):
            raise not_covered(info)


def not_covered(info: ArrayInfo) -> CorruptError:
    """Return the error for an array whose chunks overlap or leave a gap."""
    return CorruptError(f"the chunks of {info.key!r} do not make up its shape")


def refuse_unreadable(arrays: list[ArrayInfo]) -> None:
    """Before a save, raise `UnsupportedError` for an array whose shape a reader would reject."""
    for info in {(info.dtype, info.shape): info for info in arrays}.values():
        try:
            checked_size(info)
        except CorruptError:
            raise UnsupportedError(
                f"Cannot save {info.key!r}: an array may have at most {MAX_DIMENSIONS} axes, and "
                "those that are not empty may span at most 2**62 bytes. Reshape it."
            ) from None


def checked_size(info: ArrayInfo) -> int:
    """Return an array's size in bytes. Raises `CorruptError` if its dtype or shape is invalid."""
    dtype = dtypes.find(info.dtype)
    if dtype is None:
        raise CorruptError(f"{info.key!r} has the unknown dtype {info.dtype!r}")
    if (
        len(info.shape) > MAX_DIMENSIONS
        or min(info.shape, default=0) < 0
        or prod(filter(None, info.shape)) * dtype.size > _MAX_ARRAY_BYTES
    ):
        raise CorruptError(f"{info.key!r} has a shape that no array can have")
    return prod(info.shape) * dtype.size


def _covers(chunks: list[Chunk], info: ArrayInfo) -> bool:
    item_size = dtypes.get(info.dtype).size
    parts = [chunk.box or boxes.whole(info.shape) for chunk in chunks]
    return all(
        boxes.inside(box, info.shape) and chunk.size == prod(box.shape) * item_size
        for chunk, box in zip(chunks, parts, strict=True)
    ) and boxes.tile(parts, info.shape)
