"""The text file called `checkpoint`, which lists a folder's checkpoints and names the latest."""

import contextlib
import math
import os
import re
from typing import NamedTuple

from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign.temp_files import TempFiles
from keepstep.formats.foreign.tensorflow import messages, names
from keepstep.formats.foreign.tensorflow.libraries import text_format
from keepstep.storage.store import Store, read_range

_MAX_BYTES = 16 << 20
# A file's name has up to 255 bytes, and that of a checkpoint's data is this much longer.
_MAX_NAME_BYTES = 255 - len(".data-00000-of-00001")


class Listed(NamedTuple):
    """A checkpoint's path as the file gives it, and when it was saved if the file says."""

    path: str
    time: float | None = None

    @property
    def name(self) -> str:
        """Its name in the folder. The rest of the path is stale once the folder has moved."""
        return re.split(r"[/\\]", self.path)[-1]


class StateFile(NamedTuple):
    """The checkpoints, with the latest last. Older ones than `preserved` are kept for good."""

    listed: list[Listed]
    preserved: float | None = None


def read(store: Store, folder: str) -> StateFile:
    """Read a folder's state file. Without one, nothing is listed."""
    path = store.join(folder, names.STATE)
    try:
        with diagnose.reading(path), contextlib.closing(store.open(path)) as file:
            return _parse(read_range(file, 0, min(file.size, _MAX_BYTES)))
    except (FileNotFoundError, IsADirectoryError):
        return StateFile([])


def _parse(raw: bytes) -> StateFile:
    if cause := diagnose.stand_in(raw):
        raise MalformedError(cause)
    try:
        found = text_format.Parse(raw.decode("utf-8-sig"), messages.State())
    except (text_format.ParseError, ValueError) as error:
        raise MalformedError(f"it is not a list of checkpoints ({str(error)[:200]})") from None
    paths, times = found.all_model_checkpoint_paths, found.all_model_checkpoint_timestamps
    stamped = len(times) == len(paths) and all(map(math.isfinite, times))
    by_path = dict(zip(paths, times if stamped else [None] * len(paths), strict=True))
    if not found.model_checkpoint_path:
        raise MalformedError("it does not name the latest checkpoint")
    by_path[found.model_checkpoint_path] = by_path.pop(found.model_checkpoint_path, None)
    listed = [Listed(path.decode(errors="surrogateescape"), t) for path, t in by_path.items()]
    if any("\0" in one.name or len(os.fsencode(one.name)) > _MAX_NAME_BYTES for one in listed):
        raise MalformedError("it lists a name that no file can have")
    return StateFile(listed, found.last_preserved_timestamp or None)


def write(temp_files: TempFiles, folder: str, state: StateFile) -> None:
    """Replace a folder's state file."""
    paths = [one.path.encode(errors="surrogateescape") for one in state.listed]
    times = [one.time for one in state.listed]
    record = messages.State(model_checkpoint_path=paths[-1], all_model_checkpoint_paths=paths)
    if known := [time for time in times if time is not None]:
        # TensorFlow's manager takes over only those that are later than this.
        record.last_preserved_timestamp = preserved = state.preserved or min(known) - 1
        record.all_model_checkpoint_timestamps.extend(time or preserved for time in times)
    path = temp_files.store.join(folder, names.STATE)
    temp_files.put(path, text_format.MessageToString(record).encode())
    temp_files.publish(path)
