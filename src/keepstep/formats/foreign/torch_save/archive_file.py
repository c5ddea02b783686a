"""Reads the two file layouts in which `torch.save` stores a pickle and its tensor storages."""

import contextlib
import functools
import io
import re
import threading
import zipfile
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import file_streams, zips
from keepstep.formats.foreign.pickles import plain
from keepstep.formats.foreign.pickles.parsing import Instance, Parser
from keepstep.formats.foreign.pickles.plain import UnknownError
from keepstep.formats.foreign.pickles.to_graph import MALFORMED
from keepstep.manifest import dtypes
from keepstep.runtime.errors import UnsupportedError
from keepstep.storage.store import ReadFile, read_range

# The element dtype of each of PyTorch's storage classes.
DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "Untyped": "uint8",
}
# Pickle protocol 0 can refer to a storage only through a string.
_AS_TEXT = re.compile(r"\('storage', <class '([\w.]+)'>, '(\w+)', '[^']*', ([0-9]{1,18})")


@dataclass(eq=False)
class Storage:
    """The bytes of a PyTorch storage, which one or more tensors view.

    Attributes:
        offset: The storage's offset in the file, or `None` if it is compressed.
        crc: The storage's checksum, if it has one.
        read: Returns the bytes at a given offset and size, after verifying the whole storage.
        check: Verifies the whole storage, unless that has already been done.
    """

    size: int
    offset: int | None
    crc: int | None
    read: Callable[[int, int], dtypes.Array]
    check: Callable[[], None] = lambda: None


def described(reference: Instance) -> tuple[str, str, int]:
    """Parse a storage reference into its class (a key of `DTYPES`), key and element offset."""
    [fields] = reference.arguments
    if type(fields) is str and (found := _AS_TEXT.match(fields)):
        name, key, view = found[1], found[2], None
    elif fields[0] == "storage":
        name, key, view = fields[1].name, fields[2], fields[5] if len(fields) > 5 else None
    else:
        raise UnknownError
    if type(key) is not str:
        raise TypeError("the key of a storage is not a string")
    kind = name.rpartition(".")[2].removesuffix("Storage")
    return kind, key, 0 if view is None else int(view[1])


class Archive:
    """One `torch.save` file.

    Attributes:
        root: The parsed records of the file's pickle.
        checksummed: Whether the file has checksums. Files in the legacy layout never do.
        saved_as: The name that the file was written under, without its suffix, if it records one.
    """

    root: object
    checksummed = False
    is_big_endian = False
    saved_as = ""

    def __init__(self, file: ReadFile) -> None:
        self.file = file
        self._storages: dict[str, Storage] = {}

    def storage(self, key: str) -> Storage:
        """Return the storage with the given key."""
        if key not in self._storages:
            raise MalformedError(f"it lacks the storage {key!r}")
        return self._storages[key]

    def check_rest(self) -> None:
        """Verify all checksummed contents, except storages that `storage` has returned.

        Those are verified when their tensors are read.
        """

    def check_all(self) -> None:
        """Verify all checksummed contents, for a reader that does not read every tensor whole."""
        self.check_rest()
        with diagnose.reading(self.file.path):
            for storage in self._storages.values():
                storage.check()

    def _read(self, offset: int, size: int) -> dtypes.Array:
        memory = np.empty(size, np.uint8)
        self.file.read_into(offset, [memory.data])
        return memory


class ZipArchive(Archive):
    """The zip layout, which PyTorch has used since version 1.6."""

    def __init__(self, file: ReadFile) -> None:
        super().__init__(file)
        self._zip = zips.open_archive(file)
        members = self._zip.infolist()
        top = next((m.filename[:-8] for m in members if m.filename.endswith("/data.pkl")), None)
        if top is None:
            raise MalformedError("it lacks its pickle")
        self.saved_as = top.removesuffix("/")
        self._members = {m.filename.removeprefix(top): m for m in members}
        if "constants.pkl" in self._members:
            raise UnsupportedError(
                "it is a TorchScript archive, which holds code. If you trust it, load it with "
                "torch.jit.load and save its state_dict()"
            )
        self.checksummed = any(member.CRC for member in members)
        self._checked: set[zipfile.ZipInfo] = set()
        self._checking = threading.Lock()  # Several threads may read tensors of one storage.
        self.is_big_endian = "byteorder" in self._members and self._whole("byteorder") == b"big"
        pickled = self._whole("data.pkl")
        self.root = Parser(io.BytesIO(pickled), len(pickled)).parse()

    def storage(self, key: str) -> Storage:
        if key not in self._storages and (member := self._members.get(f"data/{key}")):
            is_plain = member.compress_type == zipfile.ZIP_STORED
            offset = zips.data_offset(self.file, member) if is_plain else None
            read = functools.partial(self._read_storage, member, offset)
            crc = member.CRC if self.checksummed else None
            check = functools.partial(self._check, member)
            self._storages[key] = Storage(member.file_size, offset, crc, read, check)
        return super().storage(key)

    def check_rest(self) -> None:
        with diagnose.reading(self.file.path):
            for name, member in self._members.items():
                if name.removeprefix("data/") not in self._storages:
                    self._check(member)

    def _whole(self, name: str) -> bytes:
        member = self._members[name]
        if member.compress_type == zipfile.ZIP_STORED and not self.checksummed:
            return read_range(self.file, zips.data_offset(self.file, member), member.file_size)
        with zips.converting_errors():
            return self._zip.read(member)

    def _check(self, member: zipfile.ZipInfo) -> None:
        with self._checking:
            if self.checksummed and member not in self._checked:
                zips.check(self._zip, member)
                self._checked.add(member)

    def _read_storage(
        self, member: zipfile.ZipInfo, offset: int | None, first: int, size: int
    ) -> dtypes.Array:
        self._check(member)
        if offset is not None:
            return self._read(offset + first, size)
        with zips.converting_errors(), self._zip.open(member) as stream:
            stream.seek(first)
            if len(data := stream.read(size)) < size:
                raise EOFError
        return np.frombuffer(data, np.uint8)


class OldArchive(Archive):
    """The legacy layout: five pickles, followed by each storage's length and data."""

    def __init__(self, file: ReadFile) -> None:
        super().__init__(file)
        stream = file_streams.as_stream(file)
        parser = Parser(stream, file.size)
        _, _, _, self.root, keys = (parser.parse() for _ in range(5))
        try:
            self._locate(keys, parser.persistent, stream.tell())
        except UnsupportedError:
            raise
        except (*MALFORMED, UnknownError) as error:
            raise MalformedError(f"its list of storages is invalid ({error!r})") from None

    def _locate(self, keys: list[str], references: list[Instance], offset: int) -> None:
        kinds = {}
        for reference in references:
            # Such a reference holds a module's source code.
            with contextlib.suppress(UnknownError):
                kind, key, _ = described(reference)
                kinds[key] = kind
        for key in map(plain.value, keys):
            if kinds[key] not in DTYPES:
                raise UnsupportedError(f"it has a {kinds[key]}Storage")
            count = int.from_bytes(read_range(self.file, offset, 8), "little")
            start, size = offset + 8, count * dtypes.get(DTYPES[kinds[key]]).size
            if (offset := start + size) > self.file.size:
                raise EOFError
            self._storages[key] = Storage(size, start, None, functools.partial(self._part, start))

    def _part(self, start: int, first: int, size: int) -> dtypes.Array:
        return self._read(start + first, size)


def open_archive(file: ReadFile) -> Archive:
    """Open a `torch.save` file in the zip or the legacy layout. No tensor data is read."""
    start = diagnose.start_of(file)
    if cause := diagnose.describe_wrong_content(start):
        raise MalformedError(cause)
    return ZipArchive(file) if start.startswith(b"PK") else OldArchive(file)
