"""Going back to an older checkpoint, where Lightning has picked one by its name alone."""

import re
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from keepstep import CheckpointOptions, CorruptError, NotFoundError
from keepstep.expert import EntryState, Listing, RunEntry, locate, open_listing, scan, warn

_NAMED = re.compile(r".*\.ckpt", re.DOTALL)
# The names that stand for the latest state of a run, and not for any one step.
_LATEST = re.compile(r"(last(-v?[0-9]+)?|hpc_ckpt_[0-9]+)\.ckpt")


def load_or_fall_back(
    path: str,
    load: Callable[[str], dict[str, Any]],
    other_folders: Iterable[str],
    options: CheckpointOptions | None,
) -> dict[str, Any] | None:
    """Load a checkpoint. In the place of a bad `last.ckpt` or HPC one, load the newest good one.

    Returns:
        `None` if the save at the path is the run's first, and was never finished.
    """
    try:
        return load(path)
    except (CorruptError, NotFoundError) as error:
        store, target = locate(path, options)
        folder, name = store.split(target)
        is_there = store.exists(target) or store.is_alias(target)
        if not (_LATEST.fullmatch(name) and is_there):
            raise
        others = [e for e in _checkpoints_in([folder, *other_folders], options) if e.path != target]
        for entry in reversed(others):
            try:
                if not _has_optimizers(entry.path, options):
                    continue
                loaded = load(entry.path)
            except CorruptError as damage:
                warn(f"Passing over {entry.path}. {damage}")
                continue
            warn(f"Resuming from {entry.path}, since {target} cannot be used. {error}")
            return loaded
        is_unfinished = isinstance(error, NotFoundError) and not store.is_alias(target)
        if others or _has_lightnings_own(folder) or not is_unfinished:
            raise
        return None


def newest(folders: Iterable[str], options: CheckpointOptions | None) -> str | None:
    """The newest checkpoint in some folders from which a run can be resumed, if there is one."""
    sound = [e for e in _checkpoints_in(folders, options) if e.state is EntryState.COMMITTED]
    return next((e.path for e in reversed(sound) if _has_optimizers(e.path, options)), None)


def _checkpoints_in(folders: Iterable[str], options: CheckpointOptions | None) -> list[RunEntry]:
    """The `.ckpt` checkpoints of keepstep's in some folders, oldest first."""
    listings = (scan(*locate(folder, options), _NAMED.fullmatch) for folder in folders)
    entries = {e.path: e for listing in listings for e in listing.entries if e.ours and not e.alias}
    return Listing("", list(entries.values())).checkpoints


def _has_lightnings_own(folder: str) -> bool:
    return any(path.is_file() for path in Path(folder).glob("*.ckpt"))


def _has_optimizers(path: str, options: CheckpointOptions | None) -> bool:
    """Whether it is not one of Lightning's with the weights alone."""
    with closing(open_listing(path, options)) as stored:
        return (
            stored.graph.route("loops") is None or stored.graph.route("lr_schedulers") is not None
        )
