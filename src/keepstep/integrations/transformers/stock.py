"""Stock checkpoints, which are the folders that a plain `Trainer` writes.

`Trainer` writes the files of a checkpoint one after another, and silently resumes from whichever of
them exist. So this module checks the files before anything is loaded.
"""

import glob
import json
import os
import re
import zipfile
from typing import Any

from keepstep import CorruptError, NotFoundError
from keepstep.integrations.common.storage import Storage
from keepstep.runtime.errors import listed

NAME = re.compile("checkpoint-([0-9]+)")
STATE = "trainer_state.json"
# Glob patterns for the files that a resume needs in addition to the weights.
_TRAINING_FILES = ("optimizer*", "scheduler.pt", "rng_state*.pth")
_ENGINE = "global_step*"
_REMEDY = "Resume from an earlier checkpoint, or load its weights with from_pretrained."


def names_in(run: str) -> list[str]:
    """Return the names of the stock checkpoints in the folder `run`, oldest first."""
    found = {}
    for path in glob.glob(os.path.join(glob.escape(run), "checkpoint-*")):
        number = NAME.fullmatch(os.path.basename(path))
        if number and is_stock(path):
            found[int(number[1])] = number[0]
    return [found[step] for step in sorted(found)]


def is_stock(path: str) -> bool:
    """Return whether `path` is a folder that has files but no sign of a save by keepstep."""
    return os.path.isdir(path) and Storage().is_unrelated(path)


def read_checked(folder: str) -> dict[str, Any]:
    """Check a stock checkpoint's files as far as possible, and return its `TrainerState` dict.

    Raises:
        CorruptError: A file is missing or damaged.
    """
    path = os.path.join(folder, STATE)
    try:
        with open(path, encoding="utf-8-sig") as file:
            state: dict[str, Any] = json.load(file)
    except FileNotFoundError:
        raise _damaged(folder, f"it lacks {STATE}, which Trainer writes last") from None
    except ValueError as error:
        raise _damaged(folder, f"{STATE} cannot be read ({error})") from None
    lacking = [pattern for pattern in _TRAINING_FILES if not _files(folder, pattern)]
    if has_engine(folder):  # DeepSpeed holds the optimizer, and perhaps the scheduler.
        lacking = [pattern for pattern in lacking if pattern == _TRAINING_FILES[-1]]
    if 0 < len(lacking) < len(_TRAINING_FILES):
        raise _damaged(folder, f"it lacks {listed([name.replace('*', '') for name in lacking])}")
    for pattern in (*_TRAINING_FILES, "scaler.pt"):
        for path in filter(os.path.isfile, _files(folder, pattern)):
            _check_archive(folder, path)
    for path in _files(folder, f"{_ENGINE}/*.pt"):
        _check_archive(folder, path)
    if not has_engine(folder):
        _check_weights(folder)
    return state


def has_only_weights(folder: str) -> bool:
    """Return whether a checkpoint that passed `read_checked` was saved with `save_only_model`."""
    return not (_files(folder, _TRAINING_FILES[0]) or has_engine(folder))


def has_engine(folder: str) -> bool:
    """Return whether DeepSpeed has saved its engine in a stock checkpoint."""
    return bool(_files(folder, _ENGINE))


def _files(folder: str, pattern: str) -> list[str]:
    return glob.glob(os.path.join(glob.escape(folder), pattern))


def _check_archive(folder: str, path: str) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            is_intact = archive.testzip() is None
    except zipfile.BadZipFile:
        is_intact = False
    if not is_intact:
        raise _damaged(folder, f"{os.path.basename(path)} is cut short, or fails its checksum")


def _check_weights(folder: str) -> None:
    try:
        with Storage().open(folder) as weights:
            weights.check_files()
    except NotFoundError:
        # FSDP's shards and additional adapters are in subfolders.
        if not (_files(folder, "pytorch_model_fsdp*") or _files(folder, "*/adapter_model.*")):
            raise _damaged(folder, "it lacks the model's weights") from None


def _damaged(folder: str, cause: str) -> CorruptError:
    return CorruptError(f"Trainer's checkpoint {folder} is damaged: {cause}. {_REMEDY}")
