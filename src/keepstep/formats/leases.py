"""Save ids, and telling whether the writer of an unfinished save is still alive.

Every save holds a marker file while it writes. A marker of this host that nobody has locked is a
dead writer's. Another host's, or one in a place without locks, is a lease that runs out.
"""

import contextlib
import errno
import os
import re
import time
from collections.abc import Iterator, Mapping

from keepstep.runtime.warnings import warn
from keepstep.storage import syscalls
from keepstep.storage.store import ATTEMPTS, Marker, Store

ID_PATTERN = "[0-9a-f]{24}"
UNKNOWN_ID = "0" * 24

LEASE_SECONDS = 6 * 3600
# A writer gives up this much sooner, which allows for clocks that disagree.
_LEASE_MARGIN = 600
# How long a save waits for a deletion of its path before it gives up.
_WAIT_FOR_DELETION, _BETWEEN_CHECKS = 30.0, 0.02


def new_id() -> str:
    """A save id: the time in milliseconds, then 48 random bits."""
    return f"{time.time_ns() // 1_000_000:012x}{os.urandom(6).hex()}"


def is_id(text: str) -> bool:
    """Whether the text has the form of a save id."""
    return re.fullmatch(ID_PATTERN, text) is not None


def set_marker(store: Store, path: str) -> Marker:
    """Create and hold a marker, and its folder if need be."""
    for _ in range(ATTEMPTS - 1):
        store.make_folder(store.split(path)[0])
        # A sweeper may take the empty folder, or the marker before it is locked.
        with contextlib.suppress(FileNotFoundError):
            return store.mark(path)
    return store.mark(path)


def has_expired(marker: Marker, save_id: str) -> bool:
    """Whether a writer has taken so long that others may soon take it for dead."""
    return not marker.locked and _age(save_id) > LEASE_SECONDS - _LEASE_MARGIN


def seize_abandoned(store: Store, path: str, save_id: str) -> Marker | None:
    """Hold the marker at a path if its writer is dead, or else return `None`.

    Raises:
        FileNotFoundError: There is no such marker.
    """
    marker = store.seize(path)
    if marker is not None and not marker.locked and _age(save_id) <= LEASE_SECONDS:
        marker.release()
        return None
    return marker


def may_be_held(store: Store, path: str, lease_id: str) -> bool:
    """Whether there is a marker at a path whose holder is not known to be dead."""
    with contextlib.suppress(FileNotFoundError):
        if (marker := seize_abandoned(store, path, lease_id)) is None:
            return True
        marker.release()
    return False


def has_rival(store: Store, markers: Mapping[str, str], save_id: str) -> bool:
    """Whether one of some other writers' markers, given by path with its id, takes precedence.

    Each writer sets its marker before it looks, so of two that overlap at least one gives way. A
    marker without a lock may be a dead writer's, so there the writer that began later goes on.
    """
    for path, other_id in markers.items():
        with contextlib.suppress(FileNotFoundError):
            if (marker := store.seize(path)) is None:
                return True
            marker.release()
            if not marker.locked and other_id > save_id:
                return True
    return False


@contextlib.contextmanager
def holding(store: Store, path: str) -> Iterator[None]:
    """A block that holds a new marker, and removes it at the end."""
    with contextlib.ExitStack() as stack:
        stack.callback(store.mark(path).release)
        stack.callback(store.delete, path)
        yield


def wait_for_deletions(store: Store, markers: Mapping[str, str], target: str) -> None:
    """Wait until the deletions with some markers, given by path with their ids, have ended.

    A deletion that looked at `target` before a save began would remove whatever that save
    publishes. One that looks later sees the save, and leaves the path alone.

    Raises:
        OSError: One may still be running.
    """
    deadline = time.monotonic() + _WAIT_FOR_DELETION
    for path, lease_id in markers.items():
        while may_be_held(store, path, lease_id):
            if time.monotonic() > deadline:
                cause = (
                    "Not saving here, since another process has not finished deleting what was "
                    f"here. Save again later or, if that process has died, remove {path}"
                )
                raise OSError(errno.EBUSY, cause, target)
            time.sleep(_BETWEEN_CHECKS)


@contextlib.contextmanager
def litter_warning(path: str) -> Iterator[None]:
    """Turn a failure to remove files into a warning, since no state is lost by it."""
    try:
        yield
    except OSError as error:
        hint = syscalls.hint_for(error) if error.errno == errno.EACCES else None
        remedy = hint or "A later save will try again."
        warn("cleanup-failed", f"Could not remove old files in {path}: {error}. {remedy}")


def _age(save_id: str) -> float:
    return time.time() - int(save_id[:12], 16) / 1000
