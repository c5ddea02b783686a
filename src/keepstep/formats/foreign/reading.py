"""What the readers of other formats share: opening the files, and closing them after a failure."""

from collections.abc import Callable
from functools import partial

from keepstep.formats import diagnose
from keepstep.formats.foreign.opened import ForeignIndex
from keepstep.formats.format import Detected
from keepstep.formats.opened import OpenCheckpoint, OpenFile
from keepstep.storage.store import Store

# Lists the arrays of the checkpoint at a path. The files are open, as the index's `sources`.
Read = Callable[[str, ForeignIndex], OpenCheckpoint]


def detected(format: str, store: Store, path: str, files: list[str], read: Read) -> Detected:
    """A checkpoint at a path, which is opened by opening some files and calling `read`."""
    return Detected(format, path, partial(_open, store, path, files, read), files == [path])


def _open(store: Store, path: str, files: list[str], read: Read) -> OpenCheckpoint:
    found = ForeignIndex()
    try:
        for name in files:
            try:
                found.sources.append(OpenFile(name, store.open(name)))
            except (FileNotFoundError, IsADirectoryError):
                raise diagnose.damaged(name, diagnose.absence(store, name)) from None
        return read(path, found)
    except BaseException:
        found.close()
        raise
