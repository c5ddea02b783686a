"""Reading `torch.save` files, only ever through `torch.load(weights_only=True)`.

Tensors are loaded on to the meta device, which tells where their bytes are without reading
them. A file for which that does not work, such as one from before PyTorch 1.6, is loaded whole.
"""

import functools
import pickle
import re
import struct
import warnings
import zipfile
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from keepstep.errors import UnsupportedError
from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import dotted, streams, zips
from keepstep.formats.foreign.describing import describe
from keepstep.formats.foreign.opened import (
    Extent,
    ForeignCheckpoint,
    ForeignIndex,
    Origin,
)
from keepstep.formats.foreign.torch_save import private
from keepstep.manifest import dtypes, paths
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Body, Entry, NodeRef
from keepstep.storage.store import ReadFile, read_range


class _NotLazyError(Exception):
    """A tensor's bytes cannot be found without loading it."""


class TorchFile:
    """One file. `checksummed` is false if it was saved without, or is in the old format."""

    def __init__(self, file: ReadFile, index: int, found: ForeignIndex) -> None:
        self._file, self._index, self._found = file, index, found
        self._refs: dict[Hashable, ArrayRef] = {}
        self._storages: dict[int, zipfile.ZipInfo] = {}
        self._archive = zips.open_archive(file) if diagnose.start_of(file)[:2] == b"PK" else None
        members = self._archive.infolist() if self._archive else []
        if any(member.filename.endswith("/constants.pkl") for member in members):
            raise UnsupportedError(
                "it is a TorchScript archive, which holds code. If you trust it, load it with "
                "torch.jit.load and save its state_dict()"
            )
        self.checksummed = any(member.CRC for member in members)
        self._check = functools.cache(self._check_member)
        self._lazy = bool(members)
        for member in members:
            if re.search(r"/data/[^/]+$", member.filename):
                self._storages[zips.data_offset(file, member)] = member
                self._lazy &= member.compress_type == zipfile.ZIP_STORED
            else:
                self._check(member)
                if member.filename.endswith("/byteorder"):
                    self._lazy &= read_range(file, zips.data_offset(file, member), 6) == b"little"

    def entry(self) -> Entry:
        """Add the file's contents to the graph."""
        body, origins = self._found.body, self._found.origins
        nodes, arrays = len(body.nodes), len(body.arrays)
        if self._lazy:
            try:
                return _with_state_dicts(self._load("meta"), body, self._locate)
            except (_NotLazyError, MalformedError, UnsupportedError, RuntimeError):
                del body.nodes[nodes:], body.arrays[arrays:], origins[arrays:]
                self._refs.clear()
        for member in self._storages.values():
            self._check(member)
        return _with_state_dicts(self._load("cpu"), body, self._hold)

    def _check_member(self, member: zipfile.ZipInfo) -> None:
        if self._archive is not None and self.checksummed:
            zips.check(self._archive, member)

    def _load(self, device: str) -> Any:
        try:
            import torch
        except ImportError:
            raise UnsupportedError(
                "torch.save wrote it, and only PyTorch reads that. Install keepstep[torch]"
            ) from None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return torch.load(streams.as_stream(self._file), device, weights_only=True)
        except OSError:
            raise
        except Exception as error:  # A faulty pickle can fail in any way.
            name = re.search(
                r"Unsupported global: GLOBAL (\S+)|unsupported GLOBAL (\S+)", str(error)
            )
            if isinstance(error, pickle.UnpicklingError) and name:
                raise UnsupportedError(
                    f"it holds a pickled {name[1] or name[2]}, and loading that could run code. If "
                    "you trust the file, load it yourself and save its state_dict() or plain values"
                ) from None
            if isinstance(error, EOFError | struct.error | IndexError) or "unexpected EOF" in str(
                error
            ):
                raise EOFError from None
            cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
            raise MalformedError(f"torch.load cannot read it ({cause[:200]})") from None

    def _locate(self, tensor: Any, info: ArrayInfo) -> ArrayRef:
        start = private.storage_offset(tensor)
        if start not in self._storages or tensor.is_conj() or tensor.is_neg():
            raise _NotLazyError
        member, item_size = self._storages[start], tensor.element_size()
        first = tensor.storage_offset() * item_size
        strides = tuple(stride * item_size for stride in tensor.stride())
        span = item_size + sum((n - 1) * s for n, s in zip(info.shape, strides, strict=True))
        if tensor.numel() and first + span > member.file_size:
            raise MalformedError(f"{info.key!r} reaches past the end of its storage")
        origin: Origin
        if tensor.is_contiguous() and span == member.file_size:
            origin = [Extent(self._index, start, None, member.CRC if self.checksummed else None)]
        else:
            origin = functools.partial(self._gather, member, start + first, span, info, strides)
        return self._add((start + first, info.dtype, info.shape, strides), info, origin)

    def _gather(
        self, member: zipfile.ZipInfo, at: int, span: int, info: ArrayInfo, strides: tuple[int, ...]
    ) -> dtypes.Array:
        with diagnose.reading(self._file.path):
            self._check(member)
            memory = np.empty(span, np.uint8)
            self._file.read_into(at, [memory.data])
        return np.ndarray(info.shape, _element(info), memory, 0, strides)

    def _hold(self, tensor: Any, info: ArrayInfo) -> ArrayRef:
        if tensor.is_meta:
            raise UnsupportedError(f"{info.key!r} was saved from the meta device, without values")

        def decode() -> dtypes.Array:
            import torch

            dense = tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
            raw: dtypes.Array = dense.as_strided(dense.shape, (1,)).view(torch.uint8).numpy()
            return raw.view(_element(info)).reshape(info.shape)

        identity = (tensor.data_ptr(), info.dtype, info.shape, tensor.stride())
        return self._add((*identity, tensor.is_conj(), tensor.is_neg()), info, decode)

    def _add(self, identity: Hashable, info: ArrayInfo, origin: Origin) -> ArrayRef:
        if identity not in self._refs or 0 in info.shape:
            self._refs[identity] = self._found.add(info, origin)
        return self._refs[identity]


def _element(info: ArrayInfo) -> np.dtype[Any]:
    try:
        return dtypes.to_numpy(info.dtype)
    except UnsupportedError:
        return np.dtype(f"V{dtypes.get(info.dtype).size}")


def _with_state_dicts(tree: Any, body: Body, array: Callable[[Any, ArrayInfo], ArrayRef]) -> Entry:
    """Describe a tree, and nest the state dicts among its dicts and lists."""
    root = describe(tree, body, array)
    if isinstance(tree, dict) and type(root) is NodeRef:
        for name, child in zip(tree, body.nodes[root.index].values, strict=False):
            if type(child) is ArrayRef and type(name) is str and name.isprintable():
                info = body.arrays[child.index]
                info.key = name if info.key == paths.spell(name) else info.key  # As it was given.
    stack, seen = [(tree, root)], set()
    while stack:
        value, entry = stack.pop()
        if type(entry) is not NodeRef or entry.index in seen:
            continue
        seen.add(entry.index)
        children = body.nodes[entry.index].values
        if isinstance(value, dict):
            stack += zip(value.values(), children, strict=False)
            dotted.nest(body.nodes, entry.index, _versions(value))
        elif isinstance(value, list | tuple):
            stack += zip(value, children, strict=False)
    return root


def _versions(state: dict[Any, Any]) -> dict[str, int]:
    metadata = getattr(state, "_metadata", None)
    levels = metadata.items() if isinstance(metadata, dict) else ()
    return {
        prefix: version
        for prefix, level in levels
        if isinstance(level, dict)
        and type(version := level.get("version")) is int
        and 1 < version < 1 << 31
    }


def read(path: str, found: ForeignIndex) -> ForeignCheckpoint:
    """List what the files in `found` hold. Several are the shards of one state dict."""
    roots, checksummed = [], True
    for index, source in enumerate(found.sources):
        assert source.file is not None
        with diagnose.reading(source.path):
            if cause := diagnose.stand_in(diagnose.start_of(source.file)):
                raise MalformedError(cause)
            shard = TorchFile(source.file, index, found)
            roots.append(shard.entry())
            checksummed &= shard.checksummed
    with diagnose.reading(path):
        found.body.root = roots[0] if len(roots) == 1 else dotted.merge(found.body, roots)
    return ForeignCheckpoint(path, "torch", found, checksummed=checksummed)
