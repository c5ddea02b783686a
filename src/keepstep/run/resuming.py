"""Choosing the checkpoint that a manager restores: the newest that verifies, or that is finite."""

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

# Restores a checkpoint. It raises `CorruptError` if that is damaged, and has then changed nothing.
Restore = Callable[[RunEntry], None]


class _NotFiniteError(Exception):
    """A checkpoint that has no record of it has turned out not to be finite."""


def restore_latest(run: RunState, run_id: str | None, restore: Restore) -> RunEntry | None:
    """Restore the newest checkpoint that verifies. If there are none, start a new run."""
    decision: lineage.Decision = "" if run_id is None else "choice"
    entry = _restore_newest(run, run.scan(), run_id, lambda _: False, restore, decision)
    if entry is None:
        run.start()
    elif has_diverged(head := lineage.head_of(entry), run.harmless):
        warn(
            "not-finite",
            f"Resuming from {entry.path}, which is not finite: there is NaN or infinity in "
            f"{listed(head.not_finite, 3)}. To go back to the newest finite checkpoint, "
            "call manager.rollback().",
        )
    return entry


def restore_finite(run: RunState, before: int | None, restore: Restore) -> RunEntry:
    """Restore the newest finite checkpoint that verifies, below the step `before` if given."""
    earlier = run.attempt.divergence.earlier
    placeholders = earlier.head.harmless_nan if earlier else []

    def is_unfit(entry: RunEntry) -> bool:
        is_too_late = before is not None and step_of(entry) >= before
        return is_too_late or (entry.head is not None and has_diverged(entry.head, run.harmless))

    def restore_if_finite(entry: RunEntry) -> None:
        if entry.head is not None and entry.head.finite is None:
            store = run.tiers.tier_of(entry).store
            look = partial(_reads_as_finite, store, entry.path, placeholders, run.harmless)
            if not job.decide(run.tiers.options, "looking for NaN", look):
                raise _NotFiniteError
        restore(entry)

    for afresh in (False, True):  # It waits for a mirror only if nothing else will do.
        listing = run.scan(afresh=afresh)
        if entry := _restore_newest(run, listing, None, is_unfit, restore_if_finite, "rollback"):
            return entry
    below = "" if before is None else f" below step {before}"
    raise NotFoundError(
        f"{run.tiers.local.path} has no finite checkpoint{below} to roll back to. Nothing has "
        "changed. `keepstep ls` shows what it has, and Checkpoint.restore takes any of those."
    )


def _reads_as_finite(
    store: Store, path: str, placeholders: Collection[str], harmless: Patterns
) -> bool:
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
    is_unfit: Callable[[RunEntry], bool],
    restore: Restore,
    decision: lineage.Decision,
) -> RunEntry | None:
    while True:
        chosen = run.select(listing, run_id)
        fit = replace(
            chosen, entries=[entry for entry in chosen.checkpoints if not is_unfit(entry)]
        )
        try:
            with run.restoring():
                found = _fall_back(run, fit, restore)
            break
        except FileNotFoundError:
            # If the listing has changed, another process has pruned it.
            before, listing = listing, run.scan()
            if listing == before or not listing.checkpoints:  # A run that vanishes is not new.
                raise
    if found is None:
        return None
    latest, fit = found
    run.resume(listing, chosen, latest, decision)
    _report(run, fit, latest)
    return latest


def _fall_back(
    run: RunState, listing: Listing, restore: Restore
) -> tuple[RunEntry, Listing] | None:
    """Restore the latest checkpoint, and after each that proves unfit the one before.

    Returns:
        The checkpoint, and the listing with the damage that was found.
    """
    while (latest := listing.latest()) is not None:
        try:
            restore(latest)
        except CorruptError as error:
            run.tiers.tier_of(latest).note_damage(latest, str(error))
            listing = listing.with_damage({(latest.path, latest.save_id): str(error)})
        except _NotFiniteError:
            listing = listing.without({latest.path})
        else:
            run.tiers.tier_of(latest).note_damage(latest, None)
            return latest, listing
    return None


def _report(run: RunState, listing: Listing, latest: RunEntry) -> None:
    damaged = listing.damaged_before(latest)
    for newer in damaged:
        run.tiers.tier_of(newer).note_damage(newer, newer.fault)
    for newer in damaged:
        log.info(f"Fell back to {latest.path}, since {newer.path} is damaged")
        other = (
            "the local copy" if latest.tier and newer.save_id == latest.save_id else "a newer one"
        )
        warn(
            "damaged-checkpoint",
            f"Resuming from {latest.path}, since {other} is damaged. {newer.fault}",
        )
    scanning.warn_of_damage([entry for entry in listing.checkpoints if entry not in damaged])
    scanning.warn_of_fork(listing, latest)
