"""TensorFlow's text file named `checkpoint`, which lists a folder's checkpoints and the latest."""

import contextlib
import math
import os
import re
from typing import NamedTuple

from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign.temp_files import TempFiles
from keepstep.formats.foreign.tensorflow import bundle_names, messages
from keepstep.formats.foreign.tensorflow.dependencies import text_format
from keepstep.storage.store import Store, read_range

_MAX_BYTES = 16 << 20
# A file name can have 255 bytes, and a data file's name adds this suffix to the checkpoint's.
_MAX_NAME_BYTES = 255 - len(".data-00000-of-00001")


class Listed(NamedTuple):
    """A checkpoint's path as the state file gives it, and its save time if that is recorded."""

    path: str
    time: float | None = None

    @property
    def name(self) -> str:
        """The last component of the path. The rest is out of date if the folder has moved."""
        return re.split(r"[/\\]", self.path)[-1]


class StateFile(NamedTuple):
    """The checkpoints that a state file lists, with the latest last.

    `preserved` is the file's `last_preserved_timestamp`. TensorFlow's manager never deletes a
    checkpoint that is older than that.
    """

    listed: list[Listed]
    preserved: float | None = None


def read(store: Store, folder: str) -> StateFile:
    """Read a folder's state file. If there is none, the result lists no checkpoints."""
    path = store.join(folder, bundle_names.STATE)
    try:
        with diagnose.reading(path), contextlib.closing(store.open(path)) as file:
            return _parse(read_range(file, 0, min(file.size, _MAX_BYTES)))
    except (FileNotFoundError, IsADirectoryError):
        return StateFile([])


def _parse(raw: bytes) -> StateFile:
    if cause := diagnose.describe_wrong_content(raw):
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
        # TensorFlow's manager adopts only the checkpoints that are newer than this.
        record.last_preserved_timestamp = preserved = state.preserved or min(known) - 1
        record.all_model_checkpoint_timestamps.extend(time or preserved for time in times)
    path = temp_files.store.join(folder, bundle_names.STATE)
    temp_files.put(path, text_format.MessageToString(record).encode())
    temp_files.publish(path)
