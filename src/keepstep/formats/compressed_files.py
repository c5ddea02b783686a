"""Recognizes compressed files and archives, which must be unpacked before they can be read."""

import re

# The suffixes that compression and archiving tools add to a file name.
SUFFIXES = (
    *(".tar", ".zip", ".7z", ".rar", ".gz", ".bz2", ".xz", ".lzma", ".lz", ".lz4", ".zst"),
    *(".zstd", ".Z", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst"),
)
# The number of bytes that `packing` needs, which is the size of a tar header.
HEADER_SIZE = 512
ZIP_SIGNATURES = (b"PK\3\4", b"PK\5\6")
ZIP = "it is a zip archive. Unpack it first, for example with 'unzip'"

# Each row has a file signature, a description, and a command that unpacks such a file.
_SIGNATURES = (
    (rb"\x1f\x8b\x08", "compressed with gzip", "gunzip"),
    (rb"\x1f\x9d[\x89-\x90]", "compressed with compress", "uncompress"),
    (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", "compressed with bzip2", "bunzip2"),
    (rb"\xfd7zXZ\0", "compressed with xz", "unxz"),
    (rb"\]\0\0..(\xff{8}|.{6}\0\0)\0", "compressed with LZMA", "unlzma"),
    (rb"LZIP\x01", "compressed with lzip", "lzip -d"),
    (rb"\(\xb5/\xfd|[P-_]\*M\x18", "compressed with Zstandard", "unzstd"),
    (rb'\x04"M\x18|\x02!L\x18', "compressed with LZ4", "unlz4"),
    (rb"7z\xbc\xaf'\x1c", "a 7z archive", "7z x"),
    (rb"Rar!\x1a\x07", "a RAR archive", "unrar x"),
)
# A safetensors file begins with the size of its header, which can equal a short signature.
_SAFETENSORS = re.compile(rb".{4}\0{4}\{", re.DOTALL)
_TAR_CHECKSUM = slice(148, 156)


def packing(start: bytes) -> str | None:
    """Describe how a file is compressed or archived and how to unpack it, or return `None`.

    `start` holds the file's first bytes. Zip archives are not reported, because several checkpoint
    formats are zip archives.
    """
    if _SAFETENSORS.match(start):
        return None
    if _is_tar(start):
        return "it is a tar archive. Unpack it first, for example with 'tar -xf'"
    for signature, what, command in _SIGNATURES:
        if re.match(signature, start, re.DOTALL):
            tar = ", or with 'tar -xf' if it holds a folder" if "compressed" in what else ""
            return f"it is {what}. Unpack it first, for example with {command!r}{tar}"
    return None


def unpacked_name(name: str) -> str:
    """Remove any compression and archive suffixes from a file name."""
    while name.endswith(SUFFIXES):
        name = name.rpartition(".")[0]
    return name


def _is_tar(start: bytes) -> bool:
    """Detect tar by its header checksum, since the oldest tar format has no signature."""
    field = start[_TAR_CHECKSUM]
    if len(start) < HEADER_SIZE or not re.fullmatch(rb" *[0-7]+[ \0]*", field):
        return False
    total = sum(start[:HEADER_SIZE]) - sum(field) + len(field) * ord(" ")
    return int(field.strip(b" \0"), 8) == total
