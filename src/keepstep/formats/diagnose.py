"""Naming the usual reasons why a file is not what its name says."""

import contextlib
from collections.abc import Iterator

from keepstep.formats import archives
from keepstep.runtime.errors import CorruptError, UnsupportedError
from keepstep.storage.store import ReadFile, Store, read_range

REMEDY = "Restore an earlier checkpoint, or replace the file from a backup."
CUT_SHORT = "as after a download or a copy that did not finish"

LOOK = 64
# What browsers and download tools add to a name until they have the whole file.
_UNFINISHED = (".part", ".partial", ".crdownload", ".download", ".incomplete", ".aria2")


class MalformedError(Exception):
    """A file breaks its format's rules. The text says how, and the caller adds the path."""


def start_of(file: ReadFile, size: int = LOOK) -> bytes:
    """The first few bytes of a file."""
    try:
        return read_range(file, 0, min(file.size, size))
    except EOFError:
        return b""


def stand_in(start: bytes) -> str | None:
    """Say what a file is, if it is one of the things that turn up in place of the real one."""
    if not start:
        return f"it is empty, {CUT_SHORT}"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, and 'git lfs pull' would fetch the real file"
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html", b"<?xml")):
        return "it is a web page, which a server sent in place of the file"
    return archives.packing(start)


def wrong_size(file: ReadFile, expected: int) -> str:
    """Say why a file may not have the size that it should have."""
    sizes = f"it has {file.size:,} bytes and should have {expected:,}"
    if file.size and (cause := stand_in(start_of(file))):
        return cause
    return f"{sizes}, {CUT_SHORT}" if file.size < expected else sizes


def download_beside(store: Store, path: str) -> str | None:
    """The name of an unfinished download of a path, if there is one."""
    with contextlib.suppress(OSError):
        for suffix in _UNFINISHED:
            if store.exists(path + suffix):
                return store.split(path + suffix)[1]
    return None


def absence(store: Store, path: str) -> str:
    """Say that a file is missing, and why if that can be told."""
    name = download_beside(store, path)
    return (
        f"it is missing, and {name} is a download that did not finish" if name else "it is missing"
    )


def refuse_unfinished_download(store: Store, path: str) -> None:
    """Raise if a file is missing because its download did not finish."""
    if download_beside(store, path):
        raise damaged(path, absence(store, path))


def damaged(path: str, cause: object) -> CorruptError:
    """The error for a file that cannot be used."""
    return CorruptError(f"{path} is damaged: {str(cause).rstrip('.')}. {REMEDY}", file=path)


def packed(path: str, cause: str) -> UnsupportedError:
    """The error for a file that has to be unpacked."""
    error = unreadable(path, cause)
    vars(error)["_is_packed"] = True  # Not a subclass, since the command prints an error's type.
    return error


def is_packed(error: Exception) -> bool:
    """Whether an error is from `packed`."""
    return "_is_packed" in vars(error)


def unreadable(path: str, cause: object) -> UnsupportedError:
    """The error for a file that may be sound, and is beyond keepstep."""
    return UnsupportedError(f"Cannot read {path}: {str(cause).rstrip('.')}.", file=path)


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Put a file's path into the errors that its parser raises."""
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
