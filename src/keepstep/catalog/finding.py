"""Resolving a path that a user passed to a checkpoint of any format."""

import re

from keepstep.catalog import scanning
from keepstep.catalog.listing import Listing
from keepstep.formats import detect, table
from keepstep.formats.entries import EntryState, RunEntry
from keepstep.formats.format import Detected
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.runtime import background, log
from keepstep.runtime.errors import KeepstepError, NotFoundError, listed
from keepstep.runtime.warnings import warn
from keepstep.storage.store import Store

# A checkpoint can be pruned between finding and opening it. On a busy machine with a fast writer,
# that can happen many times in a row.
_MAX_ATTEMPTS = 200


def open_path(store: Store, path: str) -> OpenCheckpoint:
    """Open a checkpoint, or the latest one of a run folder."""
    background.wait_for(path)
    for _ in range(_MAX_ATTEMPTS):
        found = identify(store, path)
        try:
            return _open(store, found)
        except FileNotFoundError:  # The checkpoint was just pruned, so search again.
            continue
    return _open(store, identify(store, path))


def identify(store: Store, path: str) -> Detected | Listing:
    """Return the checkpoint at a path, or the listing if the path is a run folder."""
    if found := detect.by_path(store, path):
        return found
    entry = scanning.inspect(store, path)
    if entry.state is EntryState.UNRELATED and store.exists(path):
        try:
            names = store.names(path)
        except NotADirectoryError:
            return _identify_file(store, path)
        listing = scanning.scan(store, path)
        if _may_be_a_model(listing, names) and (found := detect.in_folder(store, path, names)):
            return found
        if listing.checkpoints:
            return listing
        detect.explain_folder(store, path, names)
    elif entry.is_checkpoint:  # The save was committed after the first check.
        return identify(store, path)
    elif entry.state is EntryState.ABSENT:
        detect.explain_absence(store, path)
    raise _nothing_at(store, entry)


def _open(store: Store, found: Detected | Listing) -> OpenCheckpoint:
    """Open what `identify` has found. For a run folder, open its latest checkpoint."""
    if isinstance(found, Detected):
        return found.open()
    latest = found.latest(past_damage=False)
    assert latest is not None
    scanning.warn_of_fork(found, latest)
    for entry in found.damaged_before(latest):
        log.info(f"Falling back past {entry.path}, which is damaged")
        if entry.head is not None:
            warn("damaged-checkpoint", f"Skipping {entry.path}. {entry.error}")
    scanning.warn_of_damage(found.checkpoints)
    return _open(store, identify(store, latest.path))


def _may_be_a_model(listing: Listing, names: list[str]) -> bool:
    """Whether to check if a folder is itself a saved model, before treating it as a run folder.

    Another tool's output folder often has the final model next to its checkpoints.
    """
    if any(entry.ours for entry in listing.checkpoints):
        return False
    if any(format.model_marker in names for format in table.formats()):
        return True
    runs = {format.name for format in table.keeping_runs()}
    return not any(entry.format in runs for entry in listing.checkpoints)


def _identify_file(store: Store, path: str) -> Detected | Listing:
    """Identify a file. A file that marks a format's folder stands for that whole folder."""
    try:
        if found := detect.in_file(store, path):
            return found
    except IsADirectoryError:  # The store also raises this for special files, such as pipes.
        pass
    folder, name = store.split(path)
    if any(name in format.folder_markers for format in table.formats()):
        return identify(store, folder)
    raise NotFoundError(f"{path} is not a checkpoint. Its contents are not {table.titles('or')}.")


def _nothing_at(store: Store, entry: RunEntry) -> NotFoundError:
    """Return the error for a path without a checkpoint, naming any similar paths next to it."""
    if entry.has_leftovers:
        return NotFoundError(f"The save at {entry.path} is unfinished. Restore an earlier one.")
    message = f"There is no checkpoint at {entry.path}."
    if entry.state is EntryState.ABSENT:
        folder, name = store.split(entry.path)
        stem = re.sub(r"[0-9]+$", "", name)
        try:
            near = scanning.scan(store, folder, lambda other: other.startswith(stem)).checkpoints
        except (OSError, KeepstepError):
            near = []
        if near:
            message += f" Beside it are {listed([other.name for other in reversed(near)])}."
    return NotFoundError(message)
