"""Links data files of an earlier checkpoint into a new one, after checking that they are intact."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.formats.write_plan import Verification
from keepstep.runtime.errors import CorruptError, NotFoundError
from keepstep.runtime.warnings import warn
from keepstep.storage import thread_pool
from keepstep.storage.local import LocalStore
from keepstep.storage.store import Store

# A file is verified again after this many seconds, in case the disk has damaged it.
_VERIFY_AFTER_SECONDS = 3600
# After this many refusals and no success, the store is taken to have no links. The remaining files
# are then not read.
_MOST_REFUSALS = 2


class Link(NamedTuple):
    """A request to link the earlier checkpoint's file with the index `file` to `path`.

    Attributes:
        verified: The file's last verification, if there has been one.
    """

    file: int
    store: Store
    path: str
    verified: Verification | None


def verification_now(store: Store, path: str) -> Verification:
    """Return the record for a file that is being verified."""
    modified = store.modified(path) if isinstance(store, LocalStore) else None
    return Verification(time.time(), modified)


def link_intact(
    earlier: OpenCheckpoint, links: Iterable[Link], remedy: str
) -> dict[str, Verification]:
    """Link the files that are intact, and warn about the damaged ones, ending with `remedy`.

    Returns the paths that were linked, each with the verification that it relies on.
    """
    made: dict[str, Verification] = {}
    damage: dict[int, str] = {}
    refused: list[str] = []

    def attempt(link: Link, _: object) -> None:
        if len(refused) >= _MOST_REFUSALS and not made:
            return
        source = earlier.sources[link.file]
        try:
            verified = _check(earlier, link)
            if link.store.link(source.path, link.path):
                made[link.path] = verified
            else:
                refused.append(link.path)
        except CorruptError as error:
            damage[link.file] = str(error)
        except (NotFoundError, FileNotFoundError):
            pass  # Another process has pruned it.
        finally:
            if source.file is not None:
                source.file.release()

    # A bucket may refuse only the largest files, so those come last.
    tasks = sorted(links, key=lambda link: earlier.sources[link.file].data_size)
    # In a bucket each link waits for the server. But a verification has threads of its own.
    now = time.time()
    are_recent = all(_is_recent(link.verified, now) for link in tasks)
    thread_pool.run(attempt, tasks, thread_pool.MOST_THREADS if are_recent else 2)
    for file in sorted(damage):
        warn("damaged-shared-file", f"{damage[file]} {remedy}")
    return made


def _check(earlier: OpenCheckpoint, link: Link) -> Verification:
    """Verify a file, or only its size and header if its last verification still applies."""
    now, last = verification_now(link.store, earlier.sources[link.file].path), link.verified
    if last is not None and _is_recent(last, now.at) and last.modified == now.modified:
        earlier.check_file(link.file)
        return last
    earlier.verify_file(link.file)
    return now


def _is_recent(verified: Verification | None, now: float) -> bool:
    return verified is not None and 0 <= now - verified.at < _VERIFY_AFTER_SECONDS
