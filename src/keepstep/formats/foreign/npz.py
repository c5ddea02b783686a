"""Reads NumPy's `.npz` files, which are zip archives of `.npy` files."""

import warnings
import zipfile
import zlib
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.lib import format as npy

from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import zips
from keepstep.formats.foreign.foreign_checkpoint import ForeignCheckpoint
from keepstep.formats.foreign.origins import Extent, ForeignIndex, Origin
from keepstep.formats.foreign.source_files import detected
from keepstep.formats.format import Detected, Format, Probe
from keepstep.manifest import dotted, dtypes
from keepstep.manifest.schema import ArrayInfo, Entry
from keepstep.runtime.errors import UnsupportedError
from keepstep.storage.store import read_range

_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


class NpzFormat(Format):
    """Arrays under flat names, as `numpy.savez` writes them."""

    name, title, suffixes = "npz", ".npz", (".npz",)

    def detect_file(self, probe: Probe) -> Detected | None:
        members = zips.member_names(probe)
        if members is None or not all(member.endswith(".npy") for member in members):
            return None
        return detected(self.name, probe.store, probe.file.path, [probe.file.path], read)


FORMAT = NpzFormat()


def read(path: str, found: ForeignIndex) -> ForeignCheckpoint:
    """Index the arrays of the single file in `found`."""
    with diagnose.reading(path):
        return _read(found)


def _read(found: ForeignIndex) -> ForeignCheckpoint:
    file = found.sources[0].file
    assert file is not None
    archive = zips.open_archive(file)
    entries: dict[str, Entry] = {}
    for member in archive.infolist():
        key = member.filename.removesuffix(".npy")
        shape, fortran, dtype, start = _header(archive, member)
        if (name := dtypes.name_of(dtype)) is None:
            why = "holds pickled objects" if dtype.hasobject else f"has the dtype {dtype}"
            raise UnsupportedError(f"{key!r} {why}. Save the file again with plain arrays only")
        if key in entries or member.file_size != start + prod(shape) * dtype.itemsize:
            raise MalformedError(f"{key!r} is there twice, or does not have the size of its shape")
        origin: Origin = partial(_decode, file.path, archive, member)
        stored = member.compress_type == zipfile.ZIP_STORED
        if stored and not fortran and dtype == dtype.newbyteorder("<"):
            at = zips.data_offset(file, member)
            origin = [
                Extent(0, at + start, None, member.CRC, zlib.crc32(read_range(file, at, start)))
            ]
        if 0 in shape:
            zips.check(archive, member)  # An empty array is never read later, so verify it now.
        entries[key] = found.add(ArrayInfo(key, name, shape, "numpy"), origin)
    found.body.root = dotted.add(found.body.nodes, entries)
    return ForeignCheckpoint(file.path, "npz", found, checksummed=True)


def _header(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    """Return a member's shape, whether it is in Fortran order, its dtype and its header size."""
    with zips.converting_errors(), archive.open(member) as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            shape, fortran, dtype = _HEADER_READERS[npy.read_magic(stream)](stream)
        except OSError:
            raise
        # The header is parsed as Python code, which can fail in many ways.
        except Exception as error:
            raise MalformedError(f"{member.filename!r} has no valid header ({error})") from None
        return tuple(map(int, shape)), fortran, dtype, stream.tell()


def _decode(path: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> dtypes.Array:
    with diagnose.reading(path), zips.converting_errors(), archive.open(member) as stream:
        try:
            values: dtypes.Array = npy.read_array(stream, allow_pickle=False)
        except ValueError as error:
            raise MalformedError(f"{member.filename!r} cannot be read ({error})") from None
        stream.read(1)  # `zipfile` verifies the checksum only at the end of the member.
    return values
