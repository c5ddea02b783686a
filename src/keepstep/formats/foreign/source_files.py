"""Helpers for foreign formats' readers, which open a checkpoint's files safely."""

import json
import os
import re
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign.origins import ForeignIndex
from keepstep.formats.format import Detected
from keepstep.formats.open_checkpoint import OpenCheckpoint, OpenFile
from keepstep.storage.store import ReadFile, Store, read_range

T = TypeVar("T")

_MAX_JSON_BYTES = 100 << 20

# A function that indexes the checkpoint at a path. Its files are already open, in the index's
# `sources`.
Read = Callable[[str, ForeignIndex], OpenCheckpoint]


def detected(format: str, store: Store, path: str, files: list[str], read: Read) -> Detected:
    """Return a `Detected` whose `open` opens `files` and then calls `read`."""
    return Detected(format, path, partial(_open, store, path, files, read), files == [path])


def _open(store: Store, path: str, files: list[str], read: Read) -> OpenCheckpoint:
    found = ForeignIndex()
    try:
        for name in files:
            found.sources.append(OpenFile(name, open_needed(store, name)))
        return read(path, found)
    except BaseException:
        found.close()
        raise


def read_json(file: ReadFile, kind: type[T], what: str) -> T:
    """Parse a small JSON file, allowing for a BOM. `what` describes the file in errors."""
    text = read_range(file, 0, min(file.size, _MAX_JSON_BYTES))
    if cause := diagnose.describe_wrong_content(text[:64]):
        raise MalformedError(cause)
    try:
        # Python's own parser accepts NaN, as do the libraries that write these files.
        return msgspec.convert(json.loads(text), kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise MalformedError(f"it is not {what} ({error})") from None


def json_at(store: Store, path: str, kind: type[T], what: str) -> T:
    """Open a required file and parse it with `read_json`."""
    with diagnose.reading(path), closing(open_needed(store, path)) as file:
        return read_json(file, kind, what)


def open_needed(store: Store, path: str) -> ReadFile:
    """Open a required file. If the file is missing, the checkpoint is reported as damaged."""
    try:
        return store.open(path)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise diagnose.damaged(path, diagnose.absence(store, path)) from None


def beside(store: Store, index: str, name: str) -> str:
    """Return the path of a file that an index file names. It must be in the index's folder."""
    if re.search(r"[/\\\0]|\A\.*\Z|.{256}", name, re.DOTALL) or not name.isprintable():
        raise MalformedError(f"it names the file {name!r}, which is not in its folder")
    path = store.join(store.split(index)[0], name)
    refuse_link_out(store, path, index)
    return path


def refuse_link_out(store: Store, path: str, index: str) -> None:
    """Raise an error if `path` is a symlink that points outside the folder of the file `index`.

    If `index` is itself a symlink, its target's folder is allowed too, because in a download cache
    all files are symlinks into one other folder.
    """
    if store.is_alias(path):
        folders = Path(index).parent.resolve(), Path(os.path.realpath(index)).parent
        if not any(map(Path(os.path.realpath(path)).is_relative_to, folders)):
            raise diagnose.unreadable(
                path, "it is a link that leaves its checkpoint. If you trust it, copy with cp -rL"
            )
