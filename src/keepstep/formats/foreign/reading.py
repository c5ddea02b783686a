"""What the readers of other formats share: opening the files, and closing them after a failure."""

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
from keepstep.formats.opened import OpenCheckpoint, OpenFile
from keepstep.storage.store import ReadFile, Store, read_range

T = TypeVar("T")

_MAX_JSON_BYTES = 100 << 20

# Lists the arrays of the checkpoint at a path. The files are open, as the index's `sources`.
Read = Callable[[str, ForeignIndex], OpenCheckpoint]


def detected(format: str, store: Store, path: str, files: list[str], read: Read) -> Detected:
    """A checkpoint at a path, which is opened by opening some files and calling `read`."""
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
    """A small JSON file, as an editor may have saved it. `what` says what it should be."""
    text = read_range(file, 0, min(file.size, _MAX_JSON_BYTES))
    if cause := diagnose.stand_in(text[:64]):
        raise MalformedError(cause)
    try:
        # Python's own parser takes NaN, as the libraries that write these files do.
        return msgspec.convert(json.loads(text), kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise MalformedError(f"it is not {what} ({error})") from None


def json_at(store: Store, path: str, kind: type[T], what: str) -> T:
    """`read_json` for a file that has to be there."""
    with diagnose.reading(path), closing(open_needed(store, path)) as file:
        return read_json(file, kind, what)


def open_needed(store: Store, path: str) -> ReadFile:
    """Open a file without which a checkpoint is damaged."""
    try:
        return store.open(path)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise diagnose.damaged(path, diagnose.absence(store, path)) from None


def beside(store: Store, index: str, name: str) -> str:
    """The path of a file that an index names. It must be in the index's folder."""
    if re.search(r"[/\\\0]|\A\.*\Z|.{256}", name, re.DOTALL) or not name.isprintable():
        raise MalformedError(f"it names the file {name!r}, which is not in its folder")
    path = store.join(store.split(index)[0], name)
    refuse_link_out(store, path, index)
    return path


def refuse_link_out(store: Store, path: str, index: str) -> None:
    """Raise if a file is a link out of an index's folder.

    In a download cache all files are links, and they lead into one folder. That is allowed.
    """
    if store.is_alias(path):
        folders = Path(index).parent.resolve(), Path(os.path.realpath(index)).parent
        if not any(map(Path(os.path.realpath(path)).is_relative_to, folders)):
            raise diagnose.unreadable(
                path, "it is a link that leaves its checkpoint. If you trust it, copy with cp -rL"
            )
