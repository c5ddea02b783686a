"""Reads one tree that Orbax has saved. `_METADATA` holds its paths, and zarr holds its arrays.

Older versions of Orbax also wrote an aggregate file, which holds some or all of the values. The
oldest versions store the paths only in that file.
"""

import contextlib
import errno
import functools
import os
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np

from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import msgpack_trees, source_files, tree_nodes
from keepstep.formats.foreign.orbax import aggregate, detection
from keepstep.formats.foreign.orbax.detection import AGGREGATE, DATABASE, INDEX, NO_PATHS, STRINGS
from keepstep.formats.foreign.orbax.folder import Folder
from keepstep.formats.foreign.origins import Decoder, ForeignIndex
from keepstep.formats.open_checkpoint import OpenFile
from keepstep.graph import values
from keepstep.manifest import boxes, dtypes, paths, validate
from keepstep.manifest.schema import UNREADABLE, ArrayInfo, Atom, Box, Entry, Node, NodeRef
from keepstep.runtime.errors import UnsupportedError, require

_POSITION, _NAME = 1, 2
_ARRAYS = ("jax.Array", "np.ndarray", "scalar")
_EMPTY = {"Dict": "dict", "List": "list", "Tuple": "tuple"}
_NOTHING = ("None", "NamedTuple")
# Roughly the compression ratio that Zstandard reaches on zeros.
_BEST_RATIO = 40_000


class _Key(msgspec.Struct):
    key: str | int
    key_type: int


class _Value(msgspec.Struct):
    value_type: str
    skip_deserialize: bool = False


class _Leaf(msgspec.Struct):
    key_metadata: list[_Key]
    value_metadata: _Value

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(str(part.key) for part in self.key_metadata)

    @property
    def name(self) -> str:
        return ".".join(self.texts)

    @property
    def keys(self) -> tree_nodes.Keys:
        return [
            int(key) if part.key_type == _POSITION and re.fullmatch("[0-9]{1,9}", key) else key
            for part in self.key_metadata
            for key in [str(part.key)]
        ]


class _Index(msgspec.Struct):
    tree_metadata: dict[str, _Leaf]
    use_zarr3: bool | None = False
    store_array_data_equal_to_fill_value: bool = False


def add(found: ForeignIndex, folder: Folder, path: str) -> Entry:
    """Add the tree in a folder to a graph, at `path`."""
    tree = _Tree(found, folder)
    if tree.index is None:
        return tree.lone_array(path)
    leaves = list(tree.index.tree_metadata.values())
    stored = [leaf for leaf in leaves if tree.is_in_own_file(leaf)]
    names: set[str] = set()
    for leaf in stored:
        if leaf.name in names:
            raise UnsupportedError(f"two of its values are stored as {leaf.name!r}, so one is lost")
        if "\0" in leaf.name or {".."} & set(leaf.name.split("/")) or leaf.name.startswith("/"):
            raise MalformedError(f"{leaf.name!r} is not in its folder")
        if re.search("[\ud800-\udfff]", leaf.name):
            raise MalformedError(f"the name {leaf.name!r} is not UTF-8")
        names.add(leaf.name)
    tree.open([leaf.name for leaf in stored if leaf.value_metadata.value_type in _ARRAYS])
    entries = [
        (leaf.keys, tree.entry(leaf, paths.join(path, tree_nodes.spelled(leaf.keys))))
        for leaf in leaves
    ]
    return tree_nodes.unflatten(found.body.nodes, entries)


class _Tree:
    """The files of one tree.

    Attributes:
        index: The contents of `_METADATA`, or their equivalent from the aggregate file. It is
            `None` if neither file lists the paths.
    """

    def __init__(self, found: ForeignIndex, folder: Folder) -> None:
        self._found, self._folder, self._shown = found, folder, folder.shown
        self._arrays: dict[str, Any] = {}
        self._size, self._unmeasured = 0, iter(folder.files)
        self._aggregate_source: int | None = None
        leaves = self._read_aggregate()
        # Keys are converted to strings, since one file may use a list index where the other uses a
        # name.
        self._aggregated = {
            tuple(map(str, keys)): value
            for keys, value in leaves
            if not aggregate.is_placeholder(value)
        }
        self.index: _Index | None = None
        if INDEX in folder.names:
            self.index = folder.json(INDEX, _Index, "the index of a tree")
        elif leaves:
            self.index = _Index({str(at): self._leaf(*leaf) for at, leaf in enumerate(leaves)})
        self._options = self.index or _Index({})

    def is_in_own_file(self, leaf: _Leaf) -> bool:
        """Return whether a leaf is stored under its name, either in zarr or in the strings file."""
        return not leaf.value_metadata.skip_deserialize and leaf.texts not in self._aggregated

    def lone_array(self, path: str) -> Entry:
        """Add the single array that `ArrayCheckpointHandler` used to save without an index."""
        if self._has_database:
            with self._converting_errors("its index"):
                names = {os.fsdecode(key).partition("/")[0] for key in self._files.list().result()}
        else:
            names = set(detection.array_names(self._folder.names))
        if names != {AGGREGATE}:
            raise diagnose.damaged(self._shown, NO_PATHS)
        self.open([AGGREGATE])
        return self._array(AGGREGATE, "np.ndarray", path)

    def open(self, names: list[str]) -> None:
        """Open the named arrays concurrently, which reads their shapes and dtypes."""
        if not names:
            return
        tensorstore = require("tensorstore", "formats")
        spec = {
            "driver": "zarr3" if self._options.use_zarr3 else "zarr",
            # Otherwise a missing chunk would be read as zeros.
            "fill_missing_data_reads": not self._options.store_array_data_equal_to_fill_value,
        }
        with self._converting_errors("its index"):
            files, context = self._files, self._context
            opening = [
                tensorstore.open(
                    spec, kvstore=files / f"{name}/", read=True, open=True, context=context
                )
                for name in names
            ]
        for name, future in zip(names, opening, strict=True):
            with self._converting_errors(repr(name)):
                self._arrays[name] = future.result()

    def entry(self, leaf: _Leaf, path: str) -> Entry:
        """Return the graph entry for a leaf, from whichever file holds its value."""
        kind, is_stored = leaf.value_metadata.value_type, not leaf.value_metadata.skip_deserialize
        if leaf.texts in self._aggregated:
            return self._from_aggregate(leaf, path)
        if kind in _EMPTY:
            self._found.body.nodes.append(Node(_EMPTY[kind], [], [] if kind == "Dict" else None))
            return NodeRef(len(self._found.body.nodes) - 1)
        if kind in _NOTHING:
            return None
        if not is_stored:
            lack = "it is missing, and is the only file with"
            if self._aggregate_source is not None:
                lack = "it lacks"
            raise diagnose.damaged(f"{self._shown}/{AGGREGATE}", f"{lack} {leaf.name!r}")
        if kind in _ARRAYS:
            return self._array(leaf.name, kind, path)
        if kind == "string":
            if leaf.name not in self._strings:
                raise MalformedError(f"it lacks the string {leaf.name!r}")
            return values.encode(self._strings[leaf.name], path)
        return Atom(UNREADABLE, f"{self._shown} holds at {path!r} a {kind} that is not in zarr")

    def _read_aggregate(self) -> list[tuple[tree_nodes.Keys, object]]:
        path, shown = self._folder.file(AGGREGATE), f"{self._shown}/{AGGREGATE}"
        if AGGREGATE not in self._folder.files:  # It may also be the folder of an array.
            return []
        file = source_files.open_needed(self._folder.store, path)
        self._aggregate_source = len(self._found.sources)
        self._found.sources.append(OpenFile(shown, file))
        with diagnose.reading(shown):
            return aggregate.read(file)

    def _leaf(self, keys: tree_nodes.Keys, value: object) -> _Leaf:
        """Build the `_METADATA` entry that corresponds to a leaf of the aggregate file."""
        parts = [_Key(key, _POSITION if isinstance(key, int) else _NAME) for key in keys]
        if not aggregate.is_placeholder(value):
            return _Leaf(parts, _Value("", skip_deserialize=True))
        has_strings = STRINGS in self._folder.names
        is_string = has_strings and ".".join(map(str, keys)) in self._strings
        return _Leaf(parts, _Value("string" if is_string else "np.ndarray"))

    def _from_aggregate(self, leaf: _Leaf, path: str) -> Entry:
        kind, value = leaf.value_metadata.value_type, self._aggregated[leaf.texts]
        assert self._aggregate_source is not None
        with diagnose.reading(f"{self._shown}/{AGGREGATE}"):
            if kind in _ARRAYS and isinstance(value, str):  # For example, a damaged placeholder.
                raise MalformedError(f"it has a string in place of the array {leaf.name!r}")
            origin = "jax" if kind == "jax.Array" else "numpy"
            return msgpack_trees.add(self._found, self._aggregate_source, value, path, origin)

    @property
    def _has_database(self) -> bool:
        return DATABASE in self._folder.names

    @functools.cached_property
    def _context(self) -> Any:
        # The cache avoids rereading the index for each array. It does not hold array values.
        tensorstore = require("tensorstore", "formats")
        return tensorstore.Context({"cache_pool#index": {"total_bytes_limit": 64 << 20}})

    @functools.cached_property
    def _files(self) -> Any:
        spec = self._folder.kvstore()
        if self._has_database:
            spec = {"driver": "ocdbt", "base": spec, "cache_pool": "cache_pool#index"}
        return require("tensorstore", "formats").KvStore.open(spec, context=self._context).result()

    @functools.cached_property
    def _strings(self) -> dict[str, str]:
        return self._folder.json(STRINGS, dict[str, str], "a table of strings")

    def _array(self, name: str, kind: str, path: str) -> Entry:
        array = self._arrays[name]
        if (dtype := dtypes.name_of(array.dtype.numpy_dtype)) is None:
            return Atom(
                UNREADABLE, f"{self._shown} holds at {path!r} an array of {array.dtype.name}"
            )
        info = ArrayInfo(path, dtype, tuple(array.shape), "jax" if kind == "jax.Array" else "numpy")
        chunk = ArrayInfo(path, dtype, tuple(array.chunk_layout.read_chunk.shape or ()), "")
        size = max(validate.checked_size(info), validate.checked_size(chunk))
        is_all_stored = self._options.store_array_data_equal_to_fill_value
        if is_all_stored and not self._has_bytes(size / _BEST_RATIO):
            raise MalformedError(f"{name!r} is larger than its files can hold")
        if kind == "scalar" and not info.shape:
            return values.encode(self._read(name, array).item(), path)
        return self._found.add(info, self._decoder(name, array))

    def _has_bytes(self, least: float) -> bool:
        """Return whether the tree's files have `least` bytes. Only as many as needed are opened."""
        while self._size < least and (name := next(self._unmeasured, None)) is not None:
            with (
                contextlib.suppress(FileNotFoundError, IsADirectoryError),
                contextlib.closing(self._folder.store.open(self._folder.file(name))) as file,
            ):
                self._size += file.size
        return self._size >= least

    def _decoder(self, name: str, array: Any) -> Decoder:
        def part(box: Box) -> Decoder:
            # tensorstore then reads only the zarr chunks that overlap the box.
            return self._decoder(name, array[boxes.slices(box)].translate_to[0])

        return Decoder(
            partial(self._read, name, array), partial(self._read_into, name, array), part
        )

    def _read(self, name: str, array: Any) -> dtypes.Array:
        with diagnose.reading(self._shown), self._converting_errors(repr(name)):
            return np.asarray(array.read().result())

    def _read_into(self, name: str, array: Any, memory: memoryview) -> None:
        tensorstore = require("tensorstore", "formats")
        target = np.frombuffer(memory, array.dtype.numpy_dtype).reshape(array.shape)
        with diagnose.reading(self._shown), self._converting_errors(repr(name)):
            tensorstore.array(target, copy=False, write=True).write(array).result()

    @contextlib.contextmanager
    def _converting_errors(self, what: str) -> Iterator[None]:
        """Convert tensorstore's errors, which are `ValueError`s that start with a status code."""
        try:
            yield
        except (ValueError, IndexError) as error:
            if self._folder.served is not None:
                self._folder.served.raise_failure()
            kind, _, cause = str(error).partition(" [")[0][:500].partition(": ")
            if kind in ("PERMISSION_DENIED", "UNAVAILABLE", "RESOURCE_EXHAUSTED", "UNKNOWN"):
                raise OSError(errno.EIO, cause, self._shown) from None
            if kind == "UNIMPLEMENTED" or "not registered" in cause:
                raise UnsupportedError(f"tensorstore cannot read {what} ({cause})") from None
            raise MalformedError(f"{what} cannot be read ({cause})") from None
