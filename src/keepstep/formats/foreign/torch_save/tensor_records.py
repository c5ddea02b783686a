"""Converts a pickle's PyTorch records to graph entries: tensors, dtypes and devices."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign.origins import Extent, ForeignIndex, Origin
from keepstep.formats.foreign.pickles import plain
from keepstep.formats.foreign.pickles.parsing import Global, Instance
from keepstep.formats.foreign.pickles.plain import UnknownError
from keepstep.formats.foreign.pickles.to_graph import Translator
from keepstep.formats.foreign.torch_save import archive_file
from keepstep.formats.foreign.torch_save.archive_file import Archive, Storage
from keepstep.manifest import dtypes, validate
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Atom, Entry, Node, Shape
from keepstep.runtime.errors import UnsupportedError

_REBUILD = "torch._utils._rebuild_"
_DENSE = tuple(_REBUILD + name for name in ("tensor", "tensor_v2", "tensor_v3"))
_PARAMETERS = (
    f"{_REBUILD}parameter",
    f"{_REBUILD}parameter_with_state",
    "torch.nn.parameter.Parameter",
)
_QUANTIZED_DTYPE = re.compile(r"qu?int(8|32|4x2|2x4)")
_SCHEME = re.compile(r"per_(tensor|channel)_(affine|symmetric)(_float_qparams)?")
_SPARSE = re.compile(r"torch\.sparse_(coo|csr|csc|bsr|bsc)")
# A broadcast tensor, which repeats its elements, may be this many bytes larger than its file.
_MOST_REPEATED = 256 << 20


@dataclass(frozen=True)
class Tensor:
    """A view of a storage. `first` and `strides` are in bytes."""

    storage: Storage
    dtype: str
    first: int
    shape: Shape
    strides: Shape
    flags: frozenset[str] = frozenset()
    origin: str = "torch"
    role: str = ""

    @property
    def span(self) -> int:
        """The number of bytes from the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        steps = zip(self.shape, self.strides, strict=True)
        return dtypes.get(self.dtype).size + sum((length - 1) * stride for length, stride in steps)

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements are stored in C order, with no gaps."""
        size = dtypes.get(self.dtype).size
        return all(
            length == 1 or stride == size * prod(self.shape[axis + 1 :])
            for axis, (length, stride) in enumerate(zip(self.shape, self.strides, strict=True))
        )


class TorchTranslator(Translator):
    """Adds the contents of one `torch.save` file to a graph.

    Args:
        found: The index that holds the graph.
        archive: The file.
        source: The file's position in the index's `sources`.
    """

    def __init__(self, found: ForeignIndex, archive: Archive, source: int) -> None:
        super().__init__(found, archive.file.path)
        self._archive, self._source = archive, source
        self._refs: dict[Hashable, ArrayRef] = {}

    def translate(self, record: object, path: str) -> Entry:
        if type(record) is Tensor:
            return self._add(record, path)
        if type(record) is Global:
            return _named(record.name)
        if type(record) is not Instance or not record.name.startswith("torch."):
            return super().translate(record, path)
        if record.name == "torch.Size":
            return self.container(record, Node("tuple", []), record.arguments[0], path)
        if record.name == "torch.device":
            return Atom("torch.device", ":".join(map(str, plain.value(record.arguments))))
        if record.name == f"{_REBUILD}qtensor":
            return self._quantized(record, path)
        if record.name == f"{_REBUILD}sparse_tensor":
            return self._sparse(record, path)
        if record.name in _PARAMETERS and record.arguments[0].name not in _DENSE:
            return self.entry(record.arguments[0], path)
        if record.name == f"{_REBUILD}device_tensor_from_numpy":
            return self.entry(record.arguments[0], path)
        return self._add(self.tensor(record), path)

    def tensor(self, record: Instance) -> Tensor:
        """Parse a dense tensor without adding it. Raises `UnknownError` for any other record."""
        name, arguments = record.name, record.arguments
        if name == "torch._tensor._rebuild_from_type_v2":  # A tensor that has attributes.
            if arguments[1].name != "torch.Tensor":
                raise UnknownError(f"a pickled {arguments[1].name}, and making that could run code")
            name, arguments = arguments[0].name, arguments[2]
        if name == f"{_REBUILD}device_tensor_from_cpu_tensor":
            name, arguments = arguments[0].name, arguments[0].arguments
        if name in _PARAMETERS and arguments[0].name in _DENSE:
            role = "trainable" if arguments[1] else "frozen"
            return replace(self.tensor(arguments[0]), origin="torch.parameter", role=role)
        if name == f"{_REBUILD}meta_tensor_no_storage":
            raise UnknownError("a tensor that was saved from the meta device, without values")
        if name not in _DENSE:
            raise UnknownError
        more, dtype = list(arguments[6:]), None
        if name.endswith("v3"):
            dtype = more.pop(0).name.removeprefix("torch.")
        flags = (
            frozenset(key for key, on in more[0].pairs if on is True and type(key) is str)
            if more and more[0]
            else frozenset()
        )
        role = "trainable" if len(arguments) > 4 and arguments[4] is True else ""
        return replace(self._view(arguments, dtype), flags=flags, role=role)

    def _view(self, arguments: tuple[Any, ...], dtype: str | None) -> Tensor:
        """Parse the storage, offset, shape and strides that begin a rebuild call's arguments."""
        reference, first, shape, strides = arguments[:4]
        kind, key, skipped = archive_file.described(reference)
        dtype = dtype or archive_file.DTYPES.get(kind, f"{kind}Storage")
        if (element := dtypes.find(dtype)) is None:
            raise UnknownError(f"a tensor of {dtype}, which keepstep lacks")
        shape, strides = numbers(shape), numbers(strides)
        [first] = numbers((first + skipped,))
        if len(shape) != len(strides):
            raise ValueError("its strides do not go with its shape")
        in_bytes = tuple(stride * element.size for stride in strides)
        return Tensor(self._archive.storage(key), dtype, first * element.size, shape, in_bytes)

    def _add(self, tensor: Tensor, path: str) -> ArrayRef:
        info = ArrayInfo(path, tensor.dtype, tensor.shape, tensor.origin, tensor.role)
        size, identity = validate.checked_size(info), replace(tensor, origin="", role="")
        if identity in self._refs and size:
            return self._refs[identity]
        storage, span = tensor.storage, tensor.span
        if size and tensor.first + span > storage.size:
            raise MalformedError(f"{path!r} reaches past the end of its storage")
        if size > span and size > self._archive.file.size + _MOST_REPEATED:
            raise UnknownError("a tensor that repeats a few values too often")
        origin: Origin = partial(self.read, tensor)
        as_stored = tensor.is_contiguous and not (tensor.flags or self._archive.is_big_endian)
        if (
            as_stored
            and storage.offset is not None
            and (storage.crc is None or span == storage.size)
        ):
            origin = [Extent(self._source, storage.offset + tensor.first, None, storage.crc)]
        self._refs[identity] = self.found.add(info, origin)
        return self._refs[identity]

    def read(self, tensor: Tensor) -> dtypes.Array:
        """Read a tensor through its strides, and apply any byte swap, conjugation or negation."""
        with diagnose.reading(self._archive.file.path):
            memory = tensor.storage.read(tensor.first, tensor.span)
        try:
            element = dtypes.to_numpy(tensor.dtype)
        except UnsupportedError:
            if tensor.flags or self._archive.is_big_endian:
                raise
            element = np.dtype(f"V{dtypes.get(tensor.dtype).size}")
        strides = [s if n > 1 else 0 for n, s in zip(tensor.shape, tensor.strides, strict=True)]
        array: dtypes.Array = np.ndarray(
            tensor.shape, element, memory, 0, strides if tensor.span else None
        )
        if self._archive.is_big_endian:
            array = array.byteswap()
        if "conj" in tensor.flags and element.kind == "c":
            array = np.asarray(array.conj())
        return np.asarray(-array) if "neg" in tensor.flags and element.kind in "fc" else array

    def _quantized(self, record: Instance, path: str) -> Entry:
        values = self._view(record.arguments, None)
        _, scale, zero_point, *axis = record.arguments[4]
        if axis and type(scale) is list:
            raise UnknownError("a quantized tensor from before PyTorch 1.3")
        parts = {"values": values, "scale": scale, "zero_point": zero_point}
        signature = f"q{values.dtype}{list(values.shape)}"
        return self.compound("torch.quantized", signature, parts | {"axis": [*axis, None][0]}, path)

    def _sparse(self, record: Instance, path: str) -> Entry:
        layout, data = record.arguments
        name = layout.arguments[0] if type(layout) is Instance else layout.name
        if not _SPARSE.fullmatch(name):
            raise UnknownError
        if name.endswith("coo"):
            indices, values, shape, *coalesced = data
            parts = {"indices": indices, "values": values, "coalesced": any(coalesced)}
        else:
            compressed, indices, values, shape = data
            parts = {"compressed": compressed, "indices": indices, "values": values}
        shape = numbers(shape)
        signature = f"{name.removeprefix('torch.')} {self.tensor(values).dtype}{list(shape)}"
        return self.compound(
            "torch.sparse", signature, {"layout": name, "shape": shape} | parts, path
        )


def _named(name: str) -> Atom:
    """Return the dtype or quantization scheme with a name such as `torch.float32`."""
    module, _, short = name.rpartition(".")
    if module == "torch" and (dtypes.find(short) or _QUANTIZED_DTYPE.fullmatch(short)):
        return Atom("torch.dtype", short)
    if module == "torch" and _SCHEME.fullmatch(short):
        return Atom("torch.qscheme", short)
    raise UnknownError


def numbers(record: Any) -> Shape:
    """Validate a shape or strides, which may be a `torch.Size`, and return them as a tuple."""
    counts = tuple(record.arguments[0] if type(record) is Instance else record)
    if not all(type(number) is int and 0 <= number < 1 << 62 for number in counts):
        raise ValueError("a size is not a valid integer")
    return counts
