"""Determines the state of a checkpoint's folder from its file names and its manifest header."""

from contextlib import closing
from functools import partial

from keepstep.formats.diagnose import REMEDY
from keepstep.formats.entries import EntryState, RunEntry
from keepstep.formats.leases import UNKNOWN_ID
from keepstep.formats.native import names
from keepstep.formats.native.reader import read_head
from keepstep.manifest import codec
from keepstep.runtime.errors import CorruptError
from keepstep.storage.store import ATTEMPTS, Store, read_range


def inspect(store: Store, path: str) -> RunEntry:
    """Describe what a folder holds. I/O errors are raised, and are never treated as absence."""
    previous = None
    for _ in range(ATTEMPTS):
        try:
            listing = sorted(store.names(path))
        except FileNotFoundError:
            return RunEntry(path, EntryState.ABSENT)
        except NotADirectoryError:
            return RunEntry(path, EntryState.UNRELATED)
        folder = _classify(store, path, listing)
        # A listing taken during a commit or a deletion can look like damage, so damage counts only
        # if two listings in a row agree.
        if folder.state is not EntryState.DAMAGED or folder.head is not None or listing == previous:
            break
        previous = listing
    return folder


def _classify(store: Store, path: str, listing: list[str]) -> RunEntry:
    saves = names.by_save(listing)
    settled = [id_ for id_, own in saves.items() if names.marker(id_) not in own]
    has_leftovers = len(saves) > 1 or len(settled) < len(saves)
    found = partial(RunEntry, path, has_leftovers=has_leftovers, pins=names.pins(listing))
    try:
        head = read_head(store, path)
    except (FileNotFoundError, NotADirectoryError):
        if not settled:
            foreign = not saves and names.foreign(listing)
            return found(EntryState.UNRELATED if foreign else EntryState.UNFINISHED)
        damage = (
            f"{store.join(path, names.MANIFEST)} is missing, though its data is there. {REMEDY}"
        )
    except CorruptError as error:
        if not settled and not _looks_ours(store, path, saves):
            return found(EntryState.UNRELATED)
        damage = str(error)
    else:
        if names.flag(head.save_id) not in listing:
            return found(EntryState.COMMITTED, head.save_id, head)
        damage = f"{store.join(path, names.flag(head.save_id))} says that it is damaged."
        return found(EntryState.DAMAGED, head.save_id, head, damage, flagged=True)
    save_id = max(settled or saves or [UNKNOWN_ID])
    return found(EntryState.DAMAGED, save_id, None, damage, flagged=names.flag(save_id) in listing)


def _looks_ours(store: Store, path: str, saves: dict[str, list[str]]) -> bool:
    """Return whether an unreadable `manifest.json` is keepstep's, and not another tool's."""
    # Many other tools also write a manifest.json.
    try:
        with closing(store.open(store.join(path, names.MANIFEST))) as file:
            start = read_range(file, 0, min(file.size, len(codec.MAGIC)))
    except (FileNotFoundError, IsADirectoryError, EOFError):
        return False
    return bool(saves) or codec.MAGIC.startswith(start)


def other_files(store: Store, path: str) -> list[str]:
    """List the files that other programs have put in a checkpoint's folder, if it still exists."""
    try:
        return [name for name in names.foreign(store.names(path)) if name != names.MANIFEST]
    except FileNotFoundError:
        return []
