"""Choosing the checkpoint that a manager restores: the newest intact or finite one."""

from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import replace
from functools import partial

from keepstep import job
from keepstep.catalog import finding, lineage, scanning
from keepstep.catalog.listing import Listing
from keepstep.formats import finite
from keepstep.formats.entries import RunEntry
from keepstep.manifest.patterns import Patterns
from keepstep.manifest.payload import Payload
from keepstep.manifest.ranks import base_key
from keepstep.run.retention import step_of
from keepstep.run.state import RunState
from keepstep.runtime import log
from keepstep.runtime.errors import CorruptError, NotFoundError, listed
from keepstep.runtime.warnings import warn
from keepstep.saving.divergence import has_diverged, without_harmless
from keepstep.storage.store import Store

# Restores a checkpoint. If it is damaged, raises `CorruptError` and changes nothing.
Restore = Callable[[RunEntry], None]


class _NotFiniteError(Exception):
    """Raised if a checkpoint whose header does not say if it is finite turns out not to be."""


def restore_latest(run: RunState, run_id: str | None, restore: Restore) -> RunEntry | None:
    """Restore the newest intact checkpoint. If there are no checkpoints, start a new run."""
    decision: lineage.Decision = "" if run_id is None else "choice"
    entry = _restore_newest(run, run.scan(), run_id, lambda _: False, restore, decision)
    if entry is None:
        run.start()
    elif has_diverged(head := lineage.head_of(entry), run.harmless):
        # The header names only the first few arrays, which may all be harmless.
        named = [key for key in head.not_finite if not run.harmless.covering(key)]
        warn(
            "not-finite",
            f"Resuming from {entry.path}, which is not finite: there is NaN or infinity in "
            f"{listed(head.not_finite, 3)}. To go back to the newest finite checkpoint, "
            "call manager.rollback().",
            paths=named or None,
        )
    return entry


def restore_finite(run: RunState, before: int | None, restore: Restore) -> RunEntry:
    """Restore the newest checkpoint that is finite and intact, below step `before` if given."""
    baseline = run.attempt.divergence.baseline
    placeholders = baseline.head.harmless_nan if baseline else []

    def is_excluded(entry: RunEntry) -> bool:
        is_too_late = before is not None and step_of(entry) >= before
        return is_too_late or (entry.head is not None and has_diverged(entry.head, run.harmless))

    def restore_if_finite(entry: RunEntry) -> None:
        if entry.head is not None and entry.head.finite is None:
            store = run.tiers.tier_of(entry).store
            scan = partial(_reads_as_finite, store, entry.path, placeholders, run.harmless)
            if not job.decide(run.tiers.options, "looking for NaN", scan):
                raise _NotFiniteError
        restore(entry)

    # Wait for a new listing of the mirror only if no known checkpoint qualifies.
    for rescan_mirror in (False, True):
        listing = run.scan(rescan_mirror=rescan_mirror)
        if entry := _restore_newest(run, listing, None, is_excluded, restore_if_finite, "rollback"):
            return entry
    below = "" if before is None else f" below step {before}"
    raise NotFoundError(
        f"{run.tiers.local.path} has no finite checkpoint{below} to roll back to. Nothing has "
        "changed. `keepstep ls` shows what it has, and Checkpoint.restore takes any of those."
    )


def _reads_as_finite(
    store: Store, path: str, placeholders: Collection[str], harmless: Patterns
) -> bool:
    """Read a checkpoint's arrays, and return whether they show no sign of divergence.

    `placeholders` are the keys of the arrays that have held NaN all along, and may still do so.
    """
    with closing(finding.open_path(store, path)) as stored:
        stored.complete()
        count = len(stored.body.arrays)
        payloads: list[Payload] = [partial(stored.read_box, index) for index in range(count)]
        findings = without_harmless(finite.scan_whole(stored.body, payloads), harmless)
    return not findings.diverged and all(base_key(key) in placeholders for key in findings.with_nan)


def _restore_newest(
    run: RunState,
    listing: Listing,
    run_id: str | None,
    is_excluded: Callable[[RunEntry], bool],
    restore: Restore,
    decision: lineage.Decision,
) -> RunEntry | None:
    """Restore the newest checkpoint that is not excluded, and continue the run from it.

    Returns that checkpoint, or `None` if there is none. `decision` is as for `RunState.resume`.
    """
    while True:
        chosen = run.select(listing, run_id)
        candidates = replace(
            chosen, entries=[entry for entry in chosen.checkpoints if not is_excluded(entry)]
        )
        try:
            with run.restoring():
                found = _fall_back(run, candidates, restore)
            break
        except FileNotFoundError:
            # If the listing has changed, another process has pruned the checkpoint.
            before, listing = listing, run.scan()
            # If all checkpoints have vanished, raise instead of silently starting a new run.
            if listing == before or not listing.checkpoints:
                raise
    if found is None:
        return None
    latest, candidates = found
    run.resume(listing, chosen, latest, decision)
    _report_damage_and_forks(run, candidates, latest)
    return latest


def _fall_back(
    run: RunState, listing: Listing, restore: Restore
) -> tuple[RunEntry, Listing] | None:
    """Restore the latest checkpoint, falling back to earlier ones if it is damaged or not finite.

    Returns:
        The restored checkpoint and the listing with the damage that was found, or `None`.
    """
    while (latest := listing.latest()) is not None:
        try:
            restore(latest)
        except CorruptError as error:
            run.tiers.tier_of(latest).record_damage(latest, str(error))
            listing = listing.with_damage({(latest.path, latest.save_id): str(error)})
        except _NotFiniteError:
            listing = listing.without({latest.path})
        else:
            run.tiers.tier_of(latest).record_damage(latest, None)
            return latest, listing
    return None


def _report_damage_and_forks(run: RunState, listing: Listing, latest: RunEntry) -> None:
    damaged = listing.damaged_before(latest)
    for newer in damaged:
        run.tiers.tier_of(newer).record_damage(newer, newer.error)
    for newer in damaged:
        log.info(f"Fell back to {latest.path}, since {newer.path} is damaged")
        other = (
            "the local copy" if latest.tier and newer.save_id == latest.save_id else "a newer one"
        )
        warn(
            "damaged-checkpoint",
            f"Resuming from {latest.path}, since {other} is damaged. {newer.error}",
        )
    scanning.warn_of_damage([entry for entry in listing.checkpoints if entry not in damaged])
    scanning.warn_of_fork(listing, latest)
