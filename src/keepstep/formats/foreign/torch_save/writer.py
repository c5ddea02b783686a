"""Writes files for `torch.load(weights_only=True)`, one chunk at a time and without PyTorch.

The file is a zip archive. It contains the storages, and a pickle in which each tensor refers to its
storage.
"""

import pickle
import struct
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain
from math import prod
from operator import mul
from typing import IO, cast

from keepstep.formats import chunking
from keepstep.formats.foreign.file_streams import Output
from keepstep.formats.foreign.pickles.parsing import PERSISTENT, Global, Instance
from keepstep.formats.foreign.temp_files import TempFiles
from keepstep.formats.foreign.torch_save.arranging import Quantized, StateDict
from keepstep.manifest.payload import Payload
from keepstep.manifest.saved import size_of
from keepstep.manifest.schema import MAX_CHUNK_BYTES, ArrayInfo, ArrayRef
from keepstep.storage.progress_bar import ProgressListener

DTYPES = frozenset(
    (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        "float4_e2m1fn_x2",
    )
)
# Storages are aligned so that `torch.load(mmap=True)` can map them directly.
_ALIGNMENT = 64
# The size of a member's local header, its zip64 field, and the header of its padding field.
_HEADER_BYTES = 30 + 20 + 4
_EMPTY_ORDERED = Instance("collections.OrderedDict")


def write(
    temp_files: TempFiles,
    path: str,
    tree: object,
    arrays: list[ArrayInfo],
    payloads: list[Payload],
    progress: ProgressListener,
) -> None:
    """Write the `tree` of an `Arrangement` to `path`."""
    pickler = _Pickler(arrays)
    pickled = b"".join((pickle.PROTO, b"\2", *pickler.opcodes(tree), pickle.STOP))
    blank = memoryview(bytes(MAX_CHUNK_BYTES))

    def zeros(index: int) -> Iterator[memoryview]:
        return (blank[:left] for left in range(size_of(arrays[index]), 0, -len(blank)))

    def archive(output: Output, storage: Callable[[int], Iterable[memoryview]]) -> None:
        members: list[tuple[str, Iterable[bytes | memoryview]]] = [
            ("data.pkl", [pickled]),
            ("byteorder", [b"little"]),
            *((f"data/{index}", storage(index)) for index in pickler.used),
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

    # This dry run finds the file's size, which a store needs first.
    archive(rehearsal := Output(), zeros)
    reader = chunking.SequentialChunkReader(arrays, payloads)
    with temp_files.output(path, rehearsal.tell(), progress) as output:
        archive(output, reader.chunks)


class _Pickler:
    """Generates the pickle opcodes for the values of an `Arrangement`.

    Attributes:
        used: The indices of the arrays that the values refer to, in order of first use.
    """

    def __init__(self, arrays: list[ArrayInfo]) -> None:
        self._arrays = arrays
        self.used: dict[int, None] = {}

    def opcodes(self, value: object) -> Iterator[bytes]:
        if isinstance(value, ArrayRef | Quantized):
            yield from self.opcodes(self._tensor(value))
        elif isinstance(value, Global):
            yield pickle.GLOBAL + "{0}\n{2}\n".format(*value.name.rpartition(".")).encode()
        elif isinstance(value, Instance) and value.name == PERSISTENT:
            yield from (*self.opcodes(value.arguments), pickle.BINPERSID)
        elif isinstance(value, Instance):
            yield from self.opcodes(Global(value.name))
            yield from (*self.opcodes(value.arguments), pickle.REDUCE)
        elif isinstance(value, bytes):
            yield from self.opcodes(Instance("_codecs.encode", (value.decode("latin1"), "latin1")))
        elif isinstance(value, dict):
            yield from self._dict(value)
        elif isinstance(value, list):
            yield from (pickle.EMPTY_LIST, *self._marked(value), pickle.APPENDS)
        elif isinstance(value, tuple):
            yield from (*self._marked(value), pickle.TUPLE)
        else:
            yield pickle.dumps(value, 2)[2:-1]

    def _marked(self, items: Iterable[object]) -> Iterator[bytes]:
        yield pickle.MARK
        for item in items:
            yield from self.opcodes(item)

    def _dict(self, value: dict[object, object]) -> Iterator[bytes]:
        if isinstance(value, Counter):
            yield from self.opcodes(Instance("collections.Counter", (dict(value),)))
            return
        is_ordered = isinstance(value, OrderedDict)
        yield from self.opcodes(_EMPTY_ORDERED) if is_ordered else [pickle.EMPTY_DICT]
        yield from (*self._marked(chain.from_iterable(value.items())), pickle.SETITEMS)
        if isinstance(value, StateDict):
            yield from (*self.opcodes(vars(value)), pickle.BUILD)

    def _tensor(self, tensor: ArrayRef | Quantized) -> Instance:
        index = (tensor.values if isinstance(tensor, Quantized) else tensor).index
        self.used[index], info = None, self._arrays[index]
        strides = tuple(accumulate((max(n, 1) for n in info.shape[:0:-1]), mul, initial=1))[::-1]

        def view(storage: str, length: int) -> tuple[object, ...]:
            stored = Instance(PERSISTENT, ("storage", Global(storage), str(index), "cpu", length))
            return stored, 0, info.shape, strides[: len(info.shape)]

        if isinstance(tensor, Quantized):
            place = view(f"torch.{tensor.storage}", prod(info.shape))
            arguments = (*place, tensor.scaling, False, _EMPTY_ORDERED)
            return Instance("torch._utils._rebuild_qtensor", arguments)
        place = view("torch.storage.UntypedStorage", size_of(info))
        arguments = (*place, False, _EMPTY_ORDERED, Global(f"torch.{info.dtype}"))
        return Instance("torch._utils._rebuild_tensor_v3", arguments)
