"""The way of a restore: store, format, manifest, match, verify, apply."""

from typing import Any

from keepstep.checkpoint import opening
from keepstep.checkpoint.fetch import StoredFetch
from keepstep.formats.stored import Stored
from keepstep.graph import pending
from keepstep.graph.restoration import Restoration
from keepstep.graph.rules import Rules
from keepstep.graph.walking import walking
from keepstep.options import CheckpointOptions
from keepstep.storage.locate import Location, locate


def open_stored(path: Location, options: CheckpointOptions | None = None) -> Stored:
    """Open the checkpoint at a path, or the latest of the run folder there."""
    stored = open_listing(path, options)
    try:
        with walking():
            stored.complete()
    except BaseException:
        stored.close()
        raise
    return stored


def open_listing(path: Location, options: CheckpointOptions | None = None) -> Stored:
    """As `open_stored`, but reading no more than it takes to list the arrays."""
    with walking():
        return opening.open_path(*locate(path, options))


def fetch_for(
    stored: Stored, rules: Rules, options: CheckpointOptions | None, *, owned: bool = True
) -> StoredFetch:
    """Access to a checkpoint's bytes, as a restore needs it."""
    return StoredFetch(stored, rules.transform, options.progress if options else None, owned=owned)


def restore(
    root: Any, fetch: StoredFetch, rules: Rules, *, verify_pending: bool = False
) -> Restoration:
    """Restore into live objects, and go on delivering to those that appear later."""
    restoration = Restoration(fetch.stored.path, fetch.stored.graph, fetch, rules)
    pending.catch_up()
    _, opened = restoration.start(root, verify_pending=verify_pending)
    pending.track(restoration, opened)
    return restoration


def restore_once(root: Any, fetch: StoredFetch, rules: Rules) -> tuple[Any, Restoration]:
    """Restore into objects that gain no parts later. Gives the root or its replacement."""
    restoration = Restoration(fetch.stored.path, fetch.stored.graph, fetch, rules)
    result, _ = restoration.start(root)
    restoration.close()
    return result, restoration
