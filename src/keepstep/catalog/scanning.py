"""Scanning a run folder. It is read afresh each time, so there is no index to go stale."""

import errno
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from keepstep.catalog import history, other_runs, siblings
from keepstep.catalog.listing import STEP_WORDS, Listing, number_of
from keepstep.formats import table
from keepstep.formats.entries import EntryState, OnError, RunEntry
from keepstep.runtime.errors import UnsupportedError, listed
from keepstep.runtime.warnings import warn
from keepstep.storage.store import ATTEMPTS, Store

# Is true of the names that belong to a run.
Wanted = Callable[[str], object]

# Files and folders with nothing to say that they form a run, but for being named as one's are.
NUMBERED = re.compile(rf"({STEP_WORDS})[-_=]?[0-9]+", re.IGNORECASE)
_OUT_OF_REACH = (errno.ENOLINK, errno.EACCES)


def scan(store: Store, run: str, wanted: Wanted | None = None) -> Listing:
    """Inspect all entries of a run folder, or the wanted ones. A folder that is not there is empty.

    An entry that cannot be looked at is an error, since it may be the latest checkpoint. One that
    is out of reach for good, or in a format that cannot be read, is only warned of if a sound
    checkpoint has a higher number.
    """
    before: Listing | None = None
    out_of_reach: dict[str, Exception] = {}

    def on_error(path: str, error: Exception) -> RunEntry:
        if not (isinstance(error, OSError) and error.errno in _OUT_OF_REACH):
            raise error
        out_of_reach[path] = error
        return _unreadable(path, error)

    for _ in range(ATTEMPTS):
        survey, names = _survey(store, run)
        entries = _entries(survey, run, names, wanted, on_error)
        found = _other_steps(survey, run, names, entries) + entries
        listing = Listing(run, other_runs.without_backups(found))
        # All that we listed may have been pruned since, in favour of one that we did not list.
        has_gap = any(entry.state is EntryState.ABSENT for entry in entries)
        has_latest = any(entry.head for entry in listing.entries) and not has_gap
        if listing == before or (has_latest and _damage_is_real(listing, before)):
            break
        before = listing
    for entry in listing.entries:
        if entry.state is EntryState.UNREADABLE:
            number = number_of(entry.name)
            if number is None or all((number_of(e.name) or 0) <= number for e in listing.sound):
                raise out_of_reach.get(entry.path) or UnsupportedError(entry.fault)
            warn(
                "unreadable-checkpoint",
                f"Passing over {entry.path}, which cannot be read. {entry.fault}",
            )
    if history.FOLDER in names:
        listing = replace(listing, decisions=history.decisions(survey, run))
    return listing


def scan_for_save(store: Store, run: str, wanted: Wanted) -> Listing:
    """Inspect the wanted entries, and find the highest order among the others.

    An entry that cannot be looked at is listed as unreadable, since it must not stop a save.
    """
    before: Listing | None = None
    for _ in range(ATTEMPTS):
        survey, names = _survey(store, run)
        entries = _entries(survey, run, names, wanted, _unreadable)
        listing = Listing(run, other_runs.without_backups(entries))
        if _damage_is_real(listing, before):
            break
        before = listing
    known = {history.FOLDER, *(entry.name for entry in listing.entries)}
    if others := [name for name in names if known.isdisjoint((name, name.rpartition(".")[0]))]:
        with suppress(FileNotFoundError):
            kinds = survey.entries(run)
            beside = {name: kinds.get(name, False) for name in others}
            return replace(listing, other_order=siblings.highest_order(survey, run, beside, ""))
    return listing


def scan_beside(store: Store, path: str) -> Listing:
    """For a save to a lone path, find the highest order in the folder above it."""
    folder, name = store.split(path)
    try:
        survey = store.survey(folder, siblings.prefixes(name))
        entries = survey.entries(folder)
    except (FileNotFoundError, PermissionError):  # One may write into a folder, and not list it.
        return Listing(folder)
    entries.pop(history.FOLDER, None)
    return Listing(folder, other_order=siblings.highest_order(survey, folder, entries, name))


def inspect(store: Store, path: str) -> RunEntry:
    """What is at a path, as far as the formats that keep runs can tell."""
    formats = (format for format in table.formats() if format.keeps_runs)
    own = next(formats).inspect(store, path)
    assert own is not None  # keepstep's format has a word for everything.
    if own.state in (EntryState.ABSENT, EntryState.UNRELATED):
        for format in formats:
            if (entry := format.inspect(store, path)) is not None:
                return entry
    return own


def warn_of_damage(entries: list[RunEntry]) -> None:
    """Warn of each checkpoint whose head cannot be read."""
    for entry in entries:
        if entry.head is None:
            warn("damaged-checkpoint", f"Passing over {entry.path}. {entry.fault}")


def warn_of_fork(listing: Listing, latest: RunEntry) -> None:
    """Warn if other checkpoints of its run have as good a claim to be the latest."""
    if others := [entry.path for entry in listing.other_tips(latest)]:
        warn(
            "forked-run",
            f"Two jobs have continued the same run without seeing each other's saves, as when a "
            f"hung job wakes up after its replacement has started. Taking {latest.path}, which is "
            f"furthest on, and not {listed(others, 3)}. Make sure that only one job is running. To "
            "continue from another checkpoint, restore it by its path.",
        )


def _survey(store: Store, run: str) -> tuple[Store, list[str]]:
    try:
        survey = store.survey(run)
        return survey, sorted(survey.names(run))
    except FileNotFoundError:
        return store, []


def _damage_is_real(listing: Listing, before: Listing | None) -> bool:
    """A scan during a commit or a deletion can see damage, but not the same damage twice."""
    fresh = [e for e in listing.entries if e.state is EntryState.DAMAGED and not e.flagged]
    return all(before is not None and entry in before.entries for entry in fresh)


def _unreadable(path: str, error: Exception) -> RunEntry:
    return RunEntry(path, EntryState.UNREADABLE, fault=str(error), format="", ours=False)


def _entries(
    store: Store, run: str, names: list[str], wanted: Wanted | None, on_error: OnError
) -> list[RunEntry]:
    by_prefix = [
        entry
        for format in table.keeping_runs()
        for entry in format.list_run(store, run, names, on_error)
        if wanted is None or wanted(entry.name) or entry.listed
    ]
    taken = {entry.name for entry in by_prefix if entry.is_checkpoint}
    suffixes = table.suffix_pattern()
    entries = []
    for name in names:
        path = store.join(run, name)
        chosen = wanted(name) if wanted else name not in ("lost+found", history.FOLDER)
        numbered = (wanted or NUMBERED.fullmatch)(suffixes.sub("", name)) and name not in taken
        if not (chosen or numbered):
            continue
        try:
            entry = inspect(store, path)
            if entry.state is EntryState.UNRELATED and numbered:
                entry = other_runs.inspect(store, path) or entry
            if store.is_alias(path):
                if entry.state is EntryState.ABSENT and numbered:
                    cause = "It is a link to nothing. Mount what it leads to, or remove the link"
                    raise OSError(errno.ENOLINK, cause, path)
                entry = replace(entry, alias=True)
        except (OSError, UnsupportedError) as error:
            entry = on_error(path, error)
        if name in taken and not entry.ours:
            continue  # `list_run` has it, in its place.
        if chosen or not entry.ours:
            entries.append(entry)
    entries.sort(key=lambda entry: 0 if entry.ours else number_of(entry.name) or 0)
    checkpoints = {entry.path for entry in entries if entry.is_checkpoint}
    return entries + [entry for entry in by_prefix if entry.path not in checkpoints]


def _other_steps(store: Store, run: str, names: list[str], known: list[RunEntry]) -> list[RunEntry]:
    """The steps that another library has saved here, under names of its own."""
    found = {entry.name for entry in known if entry.state is not EntryState.UNRELATED}
    steps = other_runs.steps(store, run, [name for name in names if name not in found])
    if any(entry.is_checkpoint and entry.ours for entry in known):  # The run has moved on.
        steps = [entry for entry in steps if entry.state is EntryState.COMMITTED]
    return sorted(steps, key=lambda entry: number_of(entry.name) or 0)
