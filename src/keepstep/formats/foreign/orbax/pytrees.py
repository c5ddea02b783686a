"""One tree that Orbax has saved. `_METADATA` has its paths, and zarr has its arrays."""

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

from keepstep.errors import UnsupportedError, require
from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import reading, trees
from keepstep.formats.foreign.origins import Decoder, ForeignIndex
from keepstep.graph import values
from keepstep.manifest import dtypes, paths, validate
from keepstep.manifest.schema import UNREADABLE, ArrayInfo, Atom, Entry, Node, NodeRef
from keepstep.storage.local import LocalStore

INDEX, DATABASE = "_METADATA", "manifest.ocdbt"
# An array of zarr 3 has a folder for each axis.
DEEPEST_FOLDER = 80
_POSITION = 1
_ARRAYS = ("jax.Array", "np.ndarray", "scalar")
_EMPTY = {"Dict": "dict", "List": "list", "Tuple": "tuple"}
# Zstandard packs zeros about this tightly.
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
    def name(self) -> str:
        return ".".join(str(part.key) for part in self.key_metadata)

    @property
    def keys(self) -> trees.Keys:
        return [
            int(key) if part.key_type == _POSITION and re.fullmatch("[0-9]{1,9}", key) else key
            for part in self.key_metadata
            for key in [str(part.key)]
        ]


class _Index(msgspec.Struct):
    tree_metadata: dict[str, _Leaf]
    use_zarr3: bool | None = False
    store_array_data_equal_to_fill_value: bool = False


def add(found: ForeignIndex, local: str, shown: str, path: str) -> Entry:
    """Add the tree in a local folder to a graph. Messages call that folder `shown`."""
    store = LocalStore()
    index = reading.json_at(store, store.join(local, INDEX), _Index, "the index of a tree")
    leaves = list(index.tree_metadata.values())
    stored = [leaf for leaf in leaves if not leaf.value_metadata.skip_deserialize]
    names: set[str] = set()
    for leaf in stored:
        if leaf.name in names:
            raise UnsupportedError(f"two of its values are stored as {leaf.name!r}, so one is lost")
        if "\0" in leaf.name or {".."} & set(leaf.name.split("/")) or leaf.name.startswith("/"):
            raise MalformedError(f"{leaf.name!r} is not in its folder")
        names.add(leaf.name)
    tree = _Tree(found, local, shown, index)
    tree.open([leaf.name for leaf in stored if leaf.value_metadata.value_type in _ARRAYS])
    entries = [
        (leaf.keys, tree.entry(leaf, paths.join(path, trees.spelled(leaf.keys)))) for leaf in leaves
    ]
    return trees.unflatten(found.body.nodes, entries)


class _Tree:
    def __init__(self, found: ForeignIndex, local: str, shown: str, index: _Index) -> None:
        self._found, self._local, self._shown, self._index = found, local, shown, index
        self._arrays: dict[str, Any] = {}
        self._size = sum(
            os.path.getsize(path)
            for folder, _, names in os.walk(local)
            for name in names
            if os.path.exists(path := os.path.join(folder, name))
        )

    def open(self, names: list[str]) -> None:
        """Read the shapes and dtypes of some arrays, all at once."""
        if not names:
            return
        tensorstore = require("tensorstore", "formats")
        base: dict[str, Any] = {"driver": "file", "path": f"{self._local}/"}
        if os.path.exists(os.path.join(self._local, DATABASE)):
            base = {"driver": "ocdbt", "base": base}
        spec = {
            "driver": "zarr3" if self._index.use_zarr3 else "zarr",
            # Otherwise a chunk that is lost would be read as zeros.
            "fill_missing_data_reads": not self._index.store_array_data_equal_to_fill_value,
        }
        with self._faults("its index"):
            # The cache spares reading the index again for each array. Values do not go into it.
            context = tensorstore.Context({"cache_pool#index": {"total_bytes_limit": 64 << 20}})
            pool = {"cache_pool": "cache_pool#index"} if "base" in base else {}
            files = tensorstore.KvStore.open(base | pool, context=context).result()
            opening = [
                tensorstore.open(
                    spec, kvstore=files / f"{name}/", read=True, open=True, context=context
                )
                for name in names
            ]
        for name, future in zip(names, opening, strict=True):
            with self._faults(repr(name)):
                self._arrays[name] = future.result()

    def entry(self, leaf: _Leaf, path: str) -> Entry:
        kind, is_stored = leaf.value_metadata.value_type, not leaf.value_metadata.skip_deserialize
        if kind in _EMPTY:
            self._found.body.nodes.append(Node(_EMPTY[kind], [], [] if kind == "Dict" else None))
            return NodeRef(len(self._found.body.nodes) - 1)
        if kind in ("None", "NamedTuple"):
            return None
        if is_stored and kind in _ARRAYS:
            return self._array(leaf.name, kind, path)
        if is_stored and kind == "string":
            if leaf.name not in self._strings:
                raise MalformedError(f"it lacks the text {leaf.name!r}")
            return values.encode(self._strings[leaf.name], path)
        return Atom(UNREADABLE, f"{self._shown} holds at {path!r} a {kind} that is not in zarr")

    @functools.cached_property
    def _strings(self) -> dict[str, str]:
        path = os.path.join(self._local, "_strings.json")
        return reading.json_at(LocalStore(), path, dict[str, str], "a table of texts")

    def _array(self, name: str, kind: str, path: str) -> Entry:
        array = self._arrays[name]
        if (dtype := dtypes.name_of(array.dtype.numpy_dtype)) is None:
            return Atom(
                UNREADABLE, f"{self._shown} holds at {path!r} an array of {array.dtype.name}"
            )
        info = ArrayInfo(path, dtype, tuple(array.shape), "jax" if kind == "jax.Array" else "numpy")
        chunk = ArrayInfo(path, dtype, tuple(array.chunk_layout.read_chunk.shape or ()), "")
        size = max(validate.checked_size(info), validate.checked_size(chunk))
        if self._index.store_array_data_equal_to_fill_value and size > _BEST_RATIO * self._size:
            raise MalformedError(f"{name!r} is larger than its files can hold")
        read = partial(self._read, name)
        if kind == "scalar" and not info.shape:
            return values.encode(read().item(), path)
        return self._found.add(info, Decoder(read, partial(self._read_into, name)))

    def _read(self, name: str) -> dtypes.Array:
        with diagnose.reading(self._shown), self._faults(repr(name)):
            return np.asarray(self._arrays[name].read().result())

    def _read_into(self, name: str, memory: memoryview) -> None:
        array, tensorstore = self._arrays[name], require("tensorstore", "formats")
        target = np.frombuffer(memory, array.dtype.numpy_dtype).reshape(array.shape)
        with diagnose.reading(self._shown), self._faults(repr(name)):
            tensorstore.array(target, copy=False, write=True).write(array).result()

    @contextlib.contextmanager
    def _faults(self, what: str) -> Iterator[None]:
        """tensorstore raises `ValueError` for everything, with the kind in its first word."""
        try:
            yield
        except (ValueError, IndexError) as error:
            kind, _, cause = str(error).partition(" [")[0][:500].partition(": ")
            if kind in ("PERMISSION_DENIED", "UNAVAILABLE", "RESOURCE_EXHAUSTED", "UNKNOWN"):
                raise OSError(errno.EIO, cause, self._shown) from None
            if kind == "UNIMPLEMENTED" or "not registered" in cause:
                raise UnsupportedError(f"tensorstore cannot read {what} ({cause})") from None
            raise MalformedError(f"{what} cannot be read ({cause})") from None
