"""From whatever a user typed to an open checkpoint, of any format."""

import re

from keepstep.checkpoint import background, catalog
from keepstep.errors import CorruptError, KeepstepError, NotFoundError, listed, warn
from keepstep.formats import guests, recognise
from keepstep.formats.foreign.describing import describe
from keepstep.formats.foreign.tensorflow.names import STATE
from keepstep.formats.guests import Guest
from keepstep.formats.native import names, reader
from keepstep.formats.native.reader import Folder, State
from keepstep.formats.opened import OpenCheckpoint
from keepstep.formats.recognise import Found
from keepstep.storage.store import ATTEMPTS, Store

_READABLE = "keepstep, TensorFlow, safetensors, torch.save or .npz"


def open_path(store: Store, path: str) -> OpenCheckpoint:
    """Open a checkpoint, or the latest one of a run folder."""
    background.wait_for(path)
    for _ in range(ATTEMPTS - 1):
        found = _checkpoint(store, path)
        try:
            return found.open(describe)
        except FileNotFoundError:  # It was pruned just now, so there is a newer one or none.
            continue
    return _checkpoint(store, path).open(describe)


def _checkpoint(store: Store, path: str) -> Found:
    found = identify(store, path)
    if isinstance(found, Found):
        return found
    return _checkpoint(store, _latest_without_fallback(path, found))


def identify(store: Store, path: str) -> Found | list[Folder]:
    """The checkpoint that a path means, or else the checkpoints of that run, oldest first."""
    folder = reader.inspect(store, path)
    if folder.head is not None:
        return Found("keepstep", path, lambda _: reader.open_checkpoint(store, path))
    if folder.state is State.DAMAGED:
        raise CorruptError(folder.fault)
    if found := recognise.bundle(store, path):
        return found
    if folder.state is State.FOREIGN and store.exists(path):
        try:
            entries = store.names(path)
        except NotADirectoryError:
            return _file(store, path)
        ordered = catalog.in_order(store, catalog.folders(store, path))
        # Another tool's output folder often has the final model beside its checkpoints.
        mere_files = all(isinstance(f, Guest) and f.format != "tensorflow" for f in ordered)
        exported = "saved_model.pb" in entries and all(map(guests.is_strangers, ordered))
        if (mere_files or exported) and (found := recognise.model_folder(store, path, entries)):
            return found
        if ordered:
            return ordered
        recognise.refuse_known(store, path, entries)
    elif folder.state is State.ABSENT:
        recognise.explain_absence(store, path)
    raise _nothing_at(store, folder)


def _file(store: Store, path: str) -> Found | list[Folder]:
    parent, name = store.split(path)
    if name == names.MANIFEST or (names.by_save([name]) and catalog.is_checkpoint(store, parent)):
        return identify(store, parent)
    try:
        found = recognise.file(store, path)
    except IsADirectoryError:  # Such as a pipe.
        found = None
    if found is not None:
        return found
    if name in (STATE, "saved_model.pb"):
        return identify(store, parent)
    raise NotFoundError(f"{path} is not a checkpoint. Its contents are not {_READABLE}.")


def _latest_without_fallback(run: str, ordered: list[Folder]) -> str:
    candidates = [folder for folder in ordered if not folder.flagged]
    if not candidates:
        raise catalog.all_damaged(run, [folder.fault for folder in ordered])
    if candidates[-1].head is None:
        raise CorruptError(candidates[-1].fault)
    for folder in ordered[ordered.index(candidates[-1]) + 1 :]:
        if folder.head is not None:
            warn(f"Passing over {folder.path}. {folder.fault}")
    return catalog.sound(ordered)[-1].path


def _nothing_at(store: Store, folder: Folder) -> NotFoundError:
    if folder.littered:
        return NotFoundError(f"The save at {folder.path} is unfinished. Restore an earlier one.")
    message = f"There is no checkpoint at {folder.path}."
    if folder.state is State.ABSENT:
        parent, name = store.split(folder.path)
        stem = re.sub(r"[0-9]+$", "", name)
        try:
            near = catalog.in_order(
                store, catalog.folders(store, parent, lambda n: n.startswith(stem))
            )
        except (OSError, KeepstepError):
            near = []
        if near:
            message += f" Beside it are {listed([store.split(f.path)[1] for f in near[::-1]])}."
    return NotFoundError(message)
