"""The restores of this process that still have pending values.

Checkpoints, saves and each framework's hooks call this module when new objects may have appeared.
The hooks are installed only while a restore is open.
"""

import contextlib
from typing import Any

from keepstep.graph import registry
from keepstep.graph.capture import Capture
from keepstep.match.ledger import MatchedContainer
from keepstep.pending.restoration import Restoration
from keepstep.runtime.errors import KeepstepError
from keepstep.runtime.process import at_exit, at_fork

_open: list[Restoration] = []
# Closed restores whose unused values are still to be reported at exit.
_unwarned: list[Restoration] = []


def active() -> list[Restoration]:
    """Return the open restores, oldest first. Delivering in that order lets the newest win."""
    return list(_open)


def deliver_before_restore() -> None:
    """Deliver the pending values of all open restores before a new restore begins.

    If they were delivered afterwards, they would overwrite the new restore's values.
    """
    for restoration in active():
        with contextlib.suppress(KeepstepError):  # The new restore may fix the error.
            restoration.confirm_provisional()
            restoration.scan(final=False)


def deliver_before_save(root: object) -> list[tuple[Restoration, list[MatchedContainer]]]:
    """Deliver pending values to the objects under `root`, which are about to be saved.

    Returns:
        Each open restore that has matched any of those objects, oldest first, with its containers.
    """
    listing = Capture(listing=True)  # It keeps what it lists alive, so that no `id` is reused.
    restorations, ids = active(), None
    if not all(restoration.is_root(root) for restoration in restorations):
        listing.walk(root)
        ids = listing.ids()
    found = [(r, r.deliver_before_save(None if r.is_root(root) else ids)) for r in restorations]
    return [(restoration, containers) for restoration, containers in found if containers]


def track(restoration: Restoration, matched: list[MatchedContainer]) -> None:
    """Register a restore whose first pass is done, and close the older ones that it supersedes.

    `matched` has the live containers that the new restore has matched. An older restore is
    superseded if its pending values all belong under those, and the new checkpoint has the same
    paths.
    """
    ids = {id(container.obj) for container in matched}
    for older in active():
        if older.waits_only_under(ids) and _repeats(restoration, older):
            older.expects_partial = True
            older.close()
    restoration.on_close = _closed
    if restoration.open:
        _open.append(restoration)
        _set_hooks()
    else:
        _closed(restoration)


def offer(holder: object, key: str, child: object, *, provisional: bool = False) -> Any:
    """Deliver pending values to `child`, which is about to be attached to `holder` as `key`.

    Return the object to attach: `child` itself, or its replacement if it cannot be restored in
    place. With `provisional`, its weights are checked again before their first use. See
    `Provisional`.
    """
    for restoration in active():
        if restoration.is_anchor(holder):
            child = restoration.offer(holder, key, child, provisional=provisional)
            _set_hooks()
    return child


def has_pending(holder: object) -> bool:
    """Whether any open restore has a pending value that belongs under `holder`."""
    return any(restoration.has_pending(holder) for restoration in _open)


def deliver_to_new_objects() -> None:
    """Search for new objects, and deliver pending values to them.

    This is for hooks that know that an object was created, but not where it was attached.
    """
    for restoration in active():
        restoration.scan(quick=True, final=False)


def _repeats(newer: Restoration, older: Restoration) -> bool:
    """Whether the newer restore has every value that the older one has pending."""
    return set(older.pending()) <= {*newer.pending(), *newer.restored()}


def _closed(restoration: Restoration) -> None:
    """Unregister a restore that has closed, and keep it if it should warn at exit."""
    if restoration in _open:
        _open.remove(restoration)
        _set_hooks()
    if restoration.may_warn_of_unclaimed() and restoration.pending():
        # Only the latest few are kept for the warning at exit, since each holds a manifest.
        _unwarned[:] = [r for r in _unwarned[-7:] if not r.expects_partial] + [restoration]


def _set_hooks() -> None:
    """Install the frameworks' hooks if any restore is open, and otherwise remove them."""
    for capabilities in list(registry.capabilities.values()):
        if capabilities.watch is not None:
            capabilities.watch(bool(_open))


def _warn_at_exit() -> None:
    for restoration in (*_unwarned, *_open):
        restoration.warn_of_unclaimed(carried=False)


def _forget() -> None:
    # A forked child must neither warn for its parent nor wait for a lock that a thread held.
    _open.clear()
    _unwarned.clear()


at_exit(_warn_at_exit)
at_fork(after_in_child=_forget)
