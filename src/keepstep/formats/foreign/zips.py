"""Zip archives, which `.npz`, `.keras` and `torch.save` files are."""

import contextlib
import struct
import zipfile
import zlib
from collections.abc import Iterator

from keepstep.formats import archives, diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import streams
from keepstep.formats.foreign.opened import WINDOW
from keepstep.formats.format import Probe
from keepstep.storage.store import ReadFile, read_range

_LOCAL_HEADER = struct.Struct("<4s22xHH")
# Deflate cannot pack more than this many bytes into one.
_BEST_RATIO = 1032
# Deflate64, bzip2, LZMA and Zstandard.
_OTHER_METHODS = (9, 12, 14, 93)


@contextlib.contextmanager
def faults() -> Iterator[None]:
    """Turn all that `zipfile` raises for a faulty archive into one error."""
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, NotImplementedError, UnicodeError) as error:
        raise MalformedError(f"its zip archive is faulty ({error})") from None


def open_archive(file: ReadFile) -> zipfile.ZipFile:
    """Read an archive's directory, and check its sizes against the file's."""
    try:
        with faults():
            archive = zipfile.ZipFile(streams.as_stream(file))
    except (MalformedError, EOFError):
        raise MalformedError(
            f"it begins as a zip archive and does not end as one, {diagnose.CUT_SHORT}"
        ) from None
    for member in archive.infolist():
        ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _BEST_RATIO}.get(member.compress_type)
        if ratio is None or member.flag_bits & 1:
            cause = f"{member.filename!r} is encrypted, or packed in an unusual way"
            if member.compress_type in _OTHER_METHODS or _is_encrypted(file, member):
                remedy = "Unpack the archive. If it is itself the checkpoint, zip it again"
                raise diagnose.packed(file.path, f"{cause}. {remedy}")
            raise MalformedError(cause)
        inside = 0 <= member.header_offset <= file.size - member.compress_size
        if not inside or member.file_size > member.compress_size * ratio:
            raise MalformedError(f"{member.filename!r} is larger than the file can hold")
    return archive


def _is_encrypted(file: ReadFile, member: zipfile.ZipInfo) -> bool:
    """Both copies of the flag must say so, or else one of them is damaged."""
    flags_at = member.header_offset + 6
    is_flagged = member.flag_bits & 1 and 0 <= flags_at < file.size
    return bool(is_flagged and read_range(file, flags_at, 1)[0] & 1)


def member_names(probe: Probe) -> list[str] | None:
    """The names in a file, or `None` if it does not begin as a zip archive."""
    if not probe.start.startswith(archives.ZIP_SIGNATURES):
        return None
    return open_archive(probe.file).namelist()


def data_offset(file: ReadFile, member: zipfile.ZipInfo) -> int:
    """Where a member's bytes begin."""
    header = read_range(file, member.header_offset, _LOCAL_HEADER.size)
    magic, name, extra = _LOCAL_HEADER.unpack(header)
    offset: int = member.header_offset + _LOCAL_HEADER.size + name + extra
    if magic != b"PK\3\4" or offset + member.compress_size > file.size:
        raise MalformedError(f"{member.filename!r} is not where its directory says")
    return offset


def check(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    """Check a member against its checksum."""
    with faults(), archive.open(member) as stream:
        while stream.read(WINDOW):
            pass
