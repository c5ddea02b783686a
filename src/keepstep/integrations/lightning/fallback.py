"""Choosing the checkpoint to resume from, where Lightning has picked one by its name or its age."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from keepstep import CheckpointOptions, CorruptError, NotFoundError
from keepstep.expert import (
    EntryState,
    Listing,
    RunEntry,
    inspect_entry,
    lineage,
    listing_like,
    locate,
    open_listing,
    warn,
    warn_of_fork,
)

# The names that stand for the latest state of a run, and not for any one step.
_LATEST = re.compile(r"(last(-v?[0-9]+)?|hpc_ckpt_[0-9]+)(-alt[0-9a-f]{6})?\.ckpt")


def load_or_fall_back(
    path: str,
    load: Callable[[str], dict[str, Any]],
    other_folders: Iterable[str],
    options: CheckpointOptions | None,
    *,
    is_users_choice: bool,
) -> tuple[str, dict[str, Any]] | None:
    """Load a checkpoint. For `last.ckpt` or an HPC one, load the run's real latest that is valid.

    Args:
        is_users_choice: Whether the user gave the path, and so has chosen between runs.

    Returns:
        The path and its contents, or `None` if the run's first save was never finished.
    """
    store, target = locate(path, options)
    folder, name = store.split(target)
    if not (_LATEST.fullmatch(name) and (store.exists(target) or store.is_alias(target))):
        return path, load(path)
    asked, listing = (
        inspect_entry(store, target),
        _listing(target, [folder, *other_folders], options),
    )
    for run_id, entries in listing.runs.items() if is_users_choice else ():
        if any(entry.save_id == asked.save_id for entry in entries):
            listing = listing.of_run(run_id)
    if asked.head is not None and asked.ours and (better := _instead_of(asked, listing, options)):
        path = target = better.path
    try:
        return path, load(path)
    except (CorruptError, NotFoundError) as error:
        others = [entry for entry in listing.candidates() if entry.path != target]
        for entry in others:
            try:
                if not _has_optimizers(entry.path, options):
                    continue
                loaded = load(entry.path)
            except CorruptError as damage:
                warn("damaged-checkpoint", f"Passing over {entry.path}. {damage}")
                continue
            warn(
                "damaged-checkpoint",
                f"Resuming from {entry.path}, since {target} cannot be used. {error}",
            )
            return entry.path, loaded
        is_unfinished = isinstance(error, NotFoundError) and not store.is_alias(target)
        if others or _has_lightnings_own(folder) or not is_unfinished:
            raise
        return None


def newest(folders: list[str], options: CheckpointOptions | None) -> str | None:
    """The newest checkpoint in some folders from which a run can be resumed, if there is one."""
    if not folders:
        return None
    listing = _listing(os.path.join(folders[0], "last.ckpt"), folders, options)
    found = _newest_in(listing, options)
    return None if found is None else found.path


def _listing(path: str, folders: list[str], options: CheckpointOptions | None) -> Listing:
    """The checkpoints in some folders. Weights that were saved by themselves make no second run."""
    listing = listing_like(path, folders, options)
    for entries in listing.runs.values() if len(listing.runs) > 1 else ():
        valid = [entry for entry in reversed(entries) if entry.state is EntryState.COMMITTED]
        with suppress(CorruptError, NotFoundError):
            if valid and not any(_has_optimizers(entry.path, options) for entry in valid):
                listing = listing.without({entry.path for entry in entries})
    return listing


def _newest_in(listing: Listing, options: CheckpointOptions | None) -> RunEntry | None:
    valid = (entry for entry in listing.candidates() if entry.state is EntryState.COMMITTED)
    return next((entry for entry in valid if _has_optimizers(entry.path, options)), None)


def _instead_of(
    asked: RunEntry, listing: Listing, options: CheckpointOptions | None
) -> RunEntry | None:
    """What a restart has to take, if another run or a job that was replaced has saved `asked`."""
    if all(entry.save_id != asked.save_id for entry in listing.entries):
        return None  # It is a link that leads out of the run's folders.
    if (latest := _newest_in(listing, options)) is None:
        return None
    warn_of_fork(listing, latest)
    own, other = (lineage.head_of(entry).lineage for entry in (latest, asked))
    if own == other or (own is not None and lineage.supersedes(own, asked)):
        return None
    return latest


def _has_lightnings_own(folder: str) -> bool:
    return any(path.is_file() for path in Path(folder).glob("*.ckpt"))


def _has_optimizers(path: str, options: CheckpointOptions | None) -> bool:
    """Whether it is not one of Lightning's with the weights alone."""
    with closing(open_listing(path, options)) as stored:
        return (
            stored.graph.route("loops") is None or stored.graph.route("lr_schedulers") is not None
        )
