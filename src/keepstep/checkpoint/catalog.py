"""What a run folder holds. It is read afresh each time, so there is no index to go stale."""

import errno
import time
from collections.abc import Callable, Iterator

from keepstep.errors import CorruptError, KeepstepError, warn
from keepstep.formats import guests
from keepstep.formats.guests import Guest
from keepstep.formats.native import names, reader
from keepstep.formats.native.reader import Folder, State
from keepstep.options import CheckpointOptions
from keepstep.storage.locate import Location, locate
from keepstep.storage.store import ATTEMPTS, Store

_POLL_SECONDS = (0.05, 1.0)


def folders(store: Store, run: str, wanted: Callable[[str], object] | None = None) -> list[Folder]:
    """Inspect the entries of a run folder. A run folder that does not exist has none."""
    found: list[Folder] | None = None
    for _ in range(ATTEMPTS):
        entries, before = _entries(store, run), found
        chosen = [name for name in entries if (wanted(name) if wanted else name != "lost+found")]
        native = [reader.inspect(store, store.join(run, name)) for name in chosen]
        taken = {f.path for f in native if f.state in (State.COMMITTED, State.DAMAGED)}
        others = {guest.path: guest for guest in guests.find(store, run, entries, taken, wanted)}
        found = [f for f in native if f.state is not State.FOREIGN or f.path not in others]
        found += others.values()
        # All that we listed may have been pruned since, in favour of one that we did not list.
        if any(folder.head for folder in found) or found == before:
            break
    return found or []


def _entries(store: Store, run: str) -> list[str]:
    try:
        return sorted(store.names(run))
    except FileNotFoundError:
        if store.is_alias(run):
            raise OSError(errno.ENOLINK, "The run folder is a link to nothing", run) from None
        return []


def in_order(store: Store, found: list[Folder]) -> list[Folder]:
    """The checkpoints among some folders, damaged ones included, oldest first."""
    strangers = [f for f in found if isinstance(f, Guest) and not f.own]
    found = [folder for folder in found if not guests.is_strangers(folder)]
    by_save: dict[tuple[int, str], list[Folder]] = {}
    for folder in found:
        if folder.head is not None:
            by_save.setdefault((folder.head.order, folder.save_id), []).append(folder)
    ordered = []
    for _, same in sorted(by_save.items()):
        # A link such as `latest` is no further checkpoint. Of copies, the original counts last.
        real = [folder for folder in same if len(same) == 1 or not store.is_alias(folder.path)]
        ordered += sorted(real or same[:1], key=lambda folder: (-len(folder.path), folder.path))
    for folder in sorted(found, key=lambda folder: folder.save_id):
        if folder.state is State.DAMAGED and folder.head is None:
            # Its place in the order is lost with its head, but its id tells when it was begun.
            older = [i for i, other in enumerate(ordered) if other.save_id <= folder.save_id]
            unknown = folder.save_id == names.UNKNOWN_ID
            ordered.insert(len(ordered) if unknown else max(older, default=-1) + 1, folder)
    return guests.merge(ordered, strangers)


def sound(ordered: list[Folder]) -> list[Folder]:
    """Those not known to be damaged. Warns of each whose head cannot be read."""
    for folder in ordered:
        if folder.head is None:
            warn(f"Passing over {folder.path}. {folder.fault}")
    return [folder for folder in ordered if folder.state is State.COMMITTED]


def all_damaged(run: str, faults: list[str]) -> CorruptError:
    """The error for a run that has checkpoints, none of which can be used."""
    return CorruptError(
        f"Every checkpoint in {run} is damaged, so the run cannot be resumed. Nothing was "
        "deleted. Repair one, or move them away to start afresh.\n" + "\n".join(faults[:10])
    )


def is_checkpoint(store: Store, path: str) -> bool:
    """Whether a folder is itself a checkpoint, sound or not."""
    return reader.inspect(store, path).state in (State.COMMITTED, State.DAMAGED)


def next_order(store: Store, run: str) -> int:
    """One more than the highest order in a folder, which may hold anything else too."""
    highest = 0
    try:
        entries = store.names(run)
    except (FileNotFoundError, PermissionError):
        entries = []
    for name in entries:
        try:
            path = store.join(run, name)
            highest = max(
                highest, (guests.own_head(store, path) or reader.read_head(store, path)).order
            )
        except (KeepstepError, FileNotFoundError, NotADirectoryError, PermissionError):
            continue
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
    return highest + 1


def _sound_in(
    directory: Location, options: CheckpointOptions | None
) -> tuple[str, list[Folder], list[Folder]]:
    store, run = locate(directory, options)
    ordered = in_order(store, folders(store, run))
    return run, ordered, sound(ordered)


def list_checkpoints(directory: Location, *, options: CheckpointOptions | None = None) -> list[str]:
    """The paths of the committed checkpoints in a folder, in the order they were saved."""
    return [folder.path for folder in _sound_in(directory, options)[2]]


def _latest(directory: Location, options: CheckpointOptions | None) -> Folder | None:
    run, ordered, usable = _sound_in(directory, options)
    if ordered and not usable:
        raise all_damaged(run, [folder.fault for folder in ordered])
    return usable[-1] if usable else None


def latest_checkpoint(
    directory: Location, *, options: CheckpointOptions | None = None
) -> str | None:
    """The path of the checkpoint that was saved last in a folder, or `None` if there are none.

    Raises:
        CorruptError: There are checkpoints, and all are known to be damaged.
    """
    latest = _latest(directory, options)
    return None if latest is None else latest.path


def checkpoints_iterator(
    directory: Location, timeout: float | None = None, *, options: CheckpointOptions | None = None
) -> Iterator[str]:
    """Yield the latest checkpoint of a folder, and again whenever there is a newer one.

    A slow consumer skips those that were overtaken while it worked.

    Args:
        directory: The run folder, which need not exist yet.
        timeout: Stop after waiting this many seconds for a new one. `None` waits for ever.
        options: Rarely needed settings, such as `storage`.
    """
    last, yielded = (0, ""), set()
    began, pause = time.monotonic(), _POLL_SECONDS[0]
    while True:
        latest = _latest(directory, options)
        # A run folder that was emptied starts again at order 1, with a later id.
        new = latest and latest.head and (latest.head.order > last[0] or latest.save_id > last[1])
        if latest and latest.head and guests.is_strangers(latest):  # It has neither.
            new = (latest.path, latest.head.time) not in yielded
            yielded.add((latest.path, latest.head.time))
        if latest and latest.head and new:
            last = latest.head.order, latest.save_id
            yield latest.path
            began, pause = time.monotonic(), _POLL_SECONDS[0]
            continue
        left = pause if timeout is None else began + timeout - time.monotonic()
        if left <= 0:
            return
        time.sleep(min(pause, left))
        pause = min(pause * 2, _POLL_SECONDS[1])
