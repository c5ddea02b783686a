"""Writing what `torch.load(weights_only=True)` reads, one chunk at a time and without PyTorch.

The file is a zip archive: a pickle in which each tensor refers to a storage, and the storages.
"""

import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from operator import mul
from typing import IO, Any, cast

from keepstep.formats import parts
from keepstep.formats.foreign.streams import Output
from keepstep.formats.foreign.temp_files import TempFiles
from keepstep.manifest.payload import Payload
from keepstep.manifest.saved import size_of
from keepstep.manifest.schema import MAX_CHUNK_BYTES, ArrayInfo, ArrayRef
from keepstep.storage.progress import ProgressListener

DTYPES = frozenset(
    (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        "float4_e2m1fn_x2",
    )
)
# Storages are aligned so that `torch.load(mmap=True)` can use them where they are.
_ALIGNMENT = 64
# A member's own header and its 64-bit sizes, and the head of the field that pads it.
_HEADER_BYTES = 30 + 20 + 4


def write(
    temp_files: TempFiles,
    path: str,
    tree: Any,
    arrays: list[ArrayInfo],
    payloads: list[Payload],
    progress: ProgressListener,
) -> None:
    """Write a tree of plain values, in which an `ArrayRef` stands for a tensor."""
    used: dict[int, None] = {}
    pickled = b"".join((pickle.PROTO, b"\2", *_opcodes(tree, arrays, used), pickle.STOP))
    blank = memoryview(bytes(MAX_CHUNK_BYTES))

    def zeros(index: int) -> Iterator[memoryview]:
        return (blank[:left] for left in range(size_of(arrays[index]), 0, -len(blank)))

    def archive(output: Output, storage: Callable[[int], Iterable[memoryview]]) -> None:
        members: list[tuple[str, Iterable[bytes | memoryview]]] = [
            ("data.pkl", [pickled]),
            ("byteorder", [b"little"]),
            *((f"data/{index}", storage(index)) for index in used),
            ("version", [b"3\n"]),
        ]
        with zipfile.ZipFile(cast("IO[bytes]", output), "w") as file:
            for name, pieces in members:
                member = zipfile.ZipInfo(f"archive/{name}")
                gap = -(output.tell() + _HEADER_BYTES + len(member.filename)) % _ALIGNMENT
                member.extra = b"FB" + struct.pack("<H", gap) + bytes(gap)
                with file.open(member, "w", force_zip64=True) as stream:
                    for piece in pieces:
                        stream.write(piece)

    archive(rehearsal := Output(), zeros)  # A store has to be told the size first.
    reader = parts.InOrder(arrays, payloads)
    with temp_files.output(path, rehearsal.tell(), progress) as output:
        archive(output, reader.chunks)


def _opcodes(value: Any, arrays: list[ArrayInfo], used: dict[int, None]) -> Iterator[bytes]:
    if type(value) is ArrayRef:
        used[value.index] = None
        yield from _tensor(value.index, arrays[value.index])
    elif isinstance(value, dict):
        ordered = isinstance(value, OrderedDict)
        yield (_plain(OrderedDict()) if ordered else pickle.EMPTY_DICT) + pickle.MARK
        for item in value.items():
            for part in item:
                yield from _opcodes(part, arrays, used)
        yield pickle.SETITEMS
        if ordered and vars(value):  # A state dict's `_metadata`.
            yield from (*_opcodes(vars(value), arrays, used), pickle.BUILD)
    elif isinstance(value, list | tuple):
        listed = isinstance(value, list)
        yield (pickle.EMPTY_LIST if listed else b"") + pickle.MARK
        for item in value:
            yield from _opcodes(item, arrays, used)
        yield pickle.APPENDS if listed else pickle.TUPLE
    else:
        yield _plain(value)


def _tensor(index: int, info: ArrayInfo) -> Iterator[bytes]:
    strides = tuple(accumulate((max(n, 1) for n in info.shape[:0:-1]), mul, initial=1))[::-1]
    yield _name("torch._utils", "_rebuild_tensor_v3") + pickle.MARK
    yield pickle.MARK + _plain("storage") + _name("torch.storage", "UntypedStorage")
    yield from map(_plain, (str(index), "cpu", size_of(info)))
    yield pickle.TUPLE + pickle.BINPERSID
    yield from map(_plain, (0, info.shape, strides[: len(info.shape)], False, OrderedDict()))
    yield _name("torch", info.dtype) + pickle.TUPLE + pickle.REDUCE


def _plain(value: Any) -> bytes:
    return pickle.dumps(value, 2)[2:-1]


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()
