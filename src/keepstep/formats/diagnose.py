"""Builds the error messages for files that are damaged, missing or not what their name says."""

import contextlib
from collections.abc import Iterator

from keepstep.formats import compressed_files
from keepstep.runtime.errors import CorruptError, UnsupportedError
from keepstep.storage.store import ReadFile, Store, read_range

REMEDY = "Restore an earlier checkpoint, or replace the file from a backup."
CUT_SHORT = "as after a download or a copy that did not finish"

PROBE_SIZE = 64
# The suffixes that browsers and download tools use while a download is incomplete.
_UNFINISHED = (".part", ".partial", ".crdownload", ".download", ".incomplete", ".aria2")


class MalformedError(Exception):
    """A file violates its format. The message says how, and `reading` adds the file's path."""


def start_of(file: ReadFile, size: int = PROBE_SIZE) -> bytes:
    """Return the first bytes of a file."""
    try:
        return read_range(file, 0, min(file.size, size))
    except EOFError:
        return b""


def describe_wrong_content(start: bytes) -> str | None:
    """Describe a file that is not the real data, judging by its first bytes, or return `None`.

    This recognizes empty files, Git LFS pointers, web pages and compressed files.
    """
    if not start:
        return f"it is empty, {CUT_SHORT}"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, and 'git lfs pull' would fetch the real file"
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html", b"<?xml")):
        return "it is a web page, which a server sent in place of the file"
    return compressed_files.packing(start)


def wrong_size(file: ReadFile, expected: int) -> str:
    """Describe why a file does not have the `expected` size."""
    sizes = f"it has {file.size:,} bytes and should have {expected:,}"
    if file.size and (cause := describe_wrong_content(start_of(file))):
        return cause
    return f"{sizes}, {CUT_SHORT}" if file.size < expected else sizes


def download_beside(store: Store, path: str) -> str | None:
    """Return the name of an incomplete download of `path`, if there is one."""
    with contextlib.suppress(OSError):
        for suffix in _UNFINISHED:
            if store.exists(path + suffix):
                return store.split(path + suffix)[1]
    return None


def absence(store: Store, path: str) -> str:
    """Describe a missing file, and mention an incomplete download of it if there is one."""
    name = download_beside(store, path)
    return (
        f"it is missing, and {name} is a download that did not finish" if name else "it is missing"
    )


def refuse_unfinished_download(store: Store, path: str) -> None:
    """Raise `CorruptError` if there is an incomplete download of the missing file `path`."""
    if download_beside(store, path):
        raise damaged(path, absence(store, path))


def damaged(path: str, cause: object) -> CorruptError:
    """Return the error for a damaged file."""
    return CorruptError(f"{path} is damaged: {str(cause).rstrip('.')}. {REMEDY}", file=path)


def packed(path: str, cause: str) -> UnsupportedError:
    """Return the error for a file that must be unpacked first."""
    error = unreadable(path, cause)
    vars(error)["_is_packed"] = True  # A subclass would change the error type that the CLI prints.
    return error


def is_packed(error: Exception) -> bool:
    """Return whether an error was created by `packed`."""
    return "_is_packed" in vars(error)


def unreadable(path: str, cause: object) -> UnsupportedError:
    """Return the error for a file that may be valid but that keepstep cannot read."""
    return UnsupportedError(f"Cannot read {path}: {str(cause).rstrip('.')}.", file=path)


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Convert a parser's errors to `CorruptError` or `UnsupportedError`, with the file's path."""
    try:
        yield
    except MalformedError as error:
        raise damaged(path, error) from None
    except EOFError:
        raise damaged(path, f"it ends early, {CUT_SHORT}") from None
    except (CorruptError, UnsupportedError) as error:
        if error.file is not None:
            raise
        if isinstance(error, CorruptError):
            raise damaged(path, error) from None
        raise unreadable(path, error) from None
