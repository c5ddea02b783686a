"""Save ids, and detecting whether the writer of an unfinished save is still alive.

Every save holds a marker file while it writes. If a marker was created on this host and nobody
holds its lock, its writer is dead. A marker from another host, or in a store without locks, is
treated as a lease that expires after a fixed time.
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
# A writer gives up this many seconds before its lease expires, to allow for clock skew.
_LEASE_MARGIN = 600
# How many seconds a save waits for a deletion of its path, and how often it checks.
_WAIT_FOR_DELETION, _BETWEEN_CHECKS = 30.0, 0.02


def new_id() -> str:
    """Create a save id from the time in milliseconds and 48 random bits."""
    return f"{time.time_ns() // 1_000_000:012x}{os.urandom(6).hex()}"


def is_id(text: str) -> bool:
    """Whether the text has the form of a save id."""
    return re.fullmatch(ID_PATTERN, text) is not None


def set_marker(store: Store, path: str) -> Marker:
    """Create and hold a marker. Its folder is created if necessary."""
    for _ in range(ATTEMPTS - 1):
        store.make_folder(store.split(path)[0])
        # Another process's cleanup may remove the empty folder, or the marker before it is locked.
        with contextlib.suppress(FileNotFoundError):
            return store.mark(path)
    return store.mark(path)


def has_expired(marker: Marker, save_id: str) -> bool:
    """Return whether a writer has taken so long that others may soon consider it dead."""
    return not marker.locked and _age(save_id) > LEASE_SECONDS - _LEASE_MARGIN


def seize_abandoned(store: Store, path: str, save_id: str) -> Marker | None:
    """Take over and return the marker at `path` if its writer is dead. Otherwise return `None`.

    Raises:
        FileNotFoundError: There is no such marker.
    """
    marker = store.seize(path)
    if marker is not None and not marker.locked and _age(save_id) <= LEASE_SECONDS:
        marker.release()
        return None
    return marker


def may_be_held(store: Store, path: str, lease_id: str) -> bool:
    """Return whether there is a marker at `path` whose holder may still be alive."""
    with contextlib.suppress(FileNotFoundError):
        if (marker := seize_abandoned(store, path, lease_id)) is None:
            return True
        marker.release()
    return False


def has_rival(store: Store, markers: Mapping[str, str], save_id: str) -> bool:
    """Return whether another writer takes precedence over the save `save_id`.

    `markers` maps the path of each other writer's marker to its id. Every writer creates its own
    marker before it checks, so if two writers overlap, at least one of them yields. A marker
    without a lock may belong to a dead writer, so in that case the writer that started later
    continues.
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
    """Create and hold a marker within a block, and delete it afterwards."""
    with contextlib.ExitStack() as stack:
        stack.callback(store.mark(path).release)
        stack.callback(store.delete, path)
        yield


def wait_for_deletions(store: Store, markers: Mapping[str, str], target: str) -> None:
    """Wait for running deletions to end. `markers` maps their markers' paths to their ids.

    A deletion that inspected `target` before this save began would remove whatever the save
    publishes. A deletion that inspects it later sees the save, and leaves the path alone.

    Raises:
        OSError: A deletion may still be running after the timeout.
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
def warn_if_cleanup_fails(path: str) -> Iterator[None]:
    """Turn a failure to remove old files into a warning, since it loses no state."""
    try:
        yield
    except OSError as error:
        hint = syscalls.hint_for(error) if error.errno == errno.EACCES else None
        remedy = hint or "A later save will try again."
        warn("cleanup-failed", f"Could not remove old files in {path}: {error}. {remedy}")


def _age(save_id: str) -> float:
    return time.time() - int(save_id[:12], 16) / 1000
