"""Helpers for reading zip archives, which `.npz`, `.keras` and `torch.save` files all are."""

import contextlib
import struct
import zipfile
import zlib
from collections.abc import Iterator

from keepstep.formats import compressed_files, diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import file_streams
from keepstep.formats.foreign.foreign_checkpoint import WINDOW
from keepstep.formats.format import Probe
from keepstep.storage.store import ReadFile, read_range

_LOCAL_HEADER = struct.Struct("<4s22xHH")
# The highest compression ratio that Deflate can reach.
_BEST_RATIO = 1032
# The method codes of Deflate64, bzip2, LZMA and Zstandard.
_OTHER_METHODS = (9, 12, 14, 93)


@contextlib.contextmanager
def converting_errors() -> Iterator[None]:
    """Convert the various errors that `zipfile` raises for a bad archive to `MalformedError`."""
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, NotImplementedError, UnicodeError) as error:
        raise MalformedError(f"its zip archive is invalid ({error})") from None


def open_archive(file: ReadFile) -> zipfile.ZipFile:
    """Read an archive's directory, and check the sizes in it against the size of the file."""
    try:
        with converting_errors():
            archive = zipfile.ZipFile(file_streams.as_stream(file))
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
    """Check that both copies of the encryption flag are set. If they differ, one is damaged."""
    flags_at = member.header_offset + 6
    is_flagged = member.flag_bits & 1 and 0 <= flags_at < file.size
    return bool(is_flagged and read_range(file, flags_at, 1)[0] & 1)


def member_names(probe: Probe) -> list[str] | None:
    """Return the names of an archive's members, or `None` if the file is not a zip archive."""
    if not probe.start.startswith(compressed_files.ZIP_SIGNATURES):
        return None
    return open_archive(probe.file).namelist()


def data_offset(file: ReadFile, member: zipfile.ZipInfo) -> int:
    """Return the offset in the file at which a member's data starts."""
    header = read_range(file, member.header_offset, _LOCAL_HEADER.size)
    magic, name, extra = _LOCAL_HEADER.unpack(header)
    offset: int = member.header_offset + _LOCAL_HEADER.size + name + extra
    if magic != b"PK\3\4" or offset + member.compress_size > file.size:
        raise MalformedError(f"{member.filename!r} is not where its directory says")
    return offset


def check(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    """Check a member against its checksum."""
    with converting_errors(), archive.open(member) as stream:
        while stream.read(WINDOW):
            pass
