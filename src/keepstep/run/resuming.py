"""Choosing the checkpoint that a manager restores: the newest that verifies, or that is finite."""

from collections.abc import Callable, Collection
from contextlib import closing
from functools import partial

from keepstep import job, log
from keepstep.catalog import finding, scanning
from keepstep.catalog.listing import Listing
from keepstep.errors import CorruptError, NotFoundError, listed, warn
from keepstep.formats import finite
from keepstep.formats.entries import RunEntry
from keepstep.manifest.payload import Payload
from keepstep.manifest.ranks import base_key
from keepstep.run.places import Places
from keepstep.storage.store import Store

# Restores a checkpoint. It raises `CorruptError` if that is damaged, and has then changed nothing.
Restore = Callable[[RunEntry], None]


class _NotFiniteError(Exception):
    """A checkpoint that has no record of it has turned out not to be finite."""


def restore_latest(places: Places, restore: Restore) -> RunEntry | None:
    """Restore the newest checkpoint that verifies. Returns `None` if there are none."""
    entry = _restore_newest(places, places.scan(), lambda listing: listing, restore)
    if entry is not None and entry.head is not None and entry.head.finite is False:
        warn(
            f"Resuming from {entry.path}, which is not finite: there is NaN or infinity in "
            f"{listed(entry.head.not_finite, 3)}. To go back to the newest finite checkpoint, "
            "call manager.rollback()."
        )
    return entry


def restore_finite(
    places: Places, before: int | None, harmless_nan: Collection[str], restore: Restore
) -> RunEntry:
    """Restore the newest finite checkpoint that verifies, below the step `before` if given."""
    run = places.run

    def candidates(listing: Listing) -> Listing:
        unfit = {
            entry.path
            for entry in listing.checkpoints
            if (entry.head is not None and entry.head.finite is False)
            or (before is not None and run.step_of(entry) >= before)
        }
        return listing.without(unfit)

    def restore_if_finite(entry: RunEntry) -> None:
        if entry.head is not None and entry.head.finite is None:
            look = partial(
                _reads_as_finite, places.folder_of(entry).store, entry.path, harmless_nan
            )
            if not job.decide(run.options, "looking for NaN", look):
                raise _NotFiniteError
        restore(entry)

    entry = _restore_newest(places, places.scan(afresh=False), candidates, restore_if_finite)
    if entry is None:
        below = "" if before is None else f" below step {before}"
        raise NotFoundError(
            f"{run.path} has no finite checkpoint{below} to roll back to. Nothing has changed. "
            "`keepstep ls` shows what it has, and Checkpoint.restore takes any of those."
        )
    return entry


def _reads_as_finite(store: Store, path: str, harmless_nan: Collection[str]) -> bool:
    with closing(finding.open_path(store, path)) as stored:
        stored.complete()
        count = len(stored.body.arrays)
        payloads: list[Payload] = [partial(stored.read_box, index) for index in range(count)]
        findings = finite.scan_whole(stored.body, payloads)
    return not findings.diverged and all(base_key(key) in harmless_nan for key in findings.with_nan)


def _restore_newest(
    places: Places, listing: Listing, candidates: Callable[[Listing], Listing], restore: Restore
) -> RunEntry | None:
    while True:
        try:
            return _fall_back(places, candidates(listing), restore)
        except FileNotFoundError:
            # If the listing has changed, another process has pruned it.
            before, listing = listing, places.scan()
            if listing == before or not listing.checkpoints:  # A run that vanishes is not new.
                raise


def _fall_back(places: Places, listing: Listing, restore: Restore) -> RunEntry | None:
    """Restore the latest checkpoint, and after each that proves unfit the one before."""
    while (latest := listing.latest()) is not None:
        try:
            restore(latest)
            break
        except CorruptError as error:
            places.folder_of(latest).note_damage(latest, str(error))
            listing = listing.with_damage({(latest.path, latest.save_id): str(error)})
        except _NotFiniteError:
            listing = listing.without({latest.path})
    if latest is None:
        return None
    places.folder_of(latest).note_damage(latest, None)
    position = listing.checkpoints.index(latest)
    for newer in reversed(listing.checkpoints[position + 1 :]):
        places.folder_of(newer).note_damage(newer, newer.fault)
        log.info(f"Fell back to {latest.path}, since {newer.path} is damaged")
        other = (
            "the local copy"
            if latest.mirrored and newer.save_id == latest.save_id
            else "a newer one"
        )
        warn(f"Resuming from {latest.path}, since {other} is damaged. {newer.fault}")
    scanning.warn_of_damage(listing.checkpoints[:position])
    return latest
