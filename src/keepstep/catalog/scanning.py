"""Scanning a run folder. It is read from scratch each time, so no index can become stale."""

import errno
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from keepstep.catalog import history, other_runs, siblings
from keepstep.catalog.listing import STEP_WORDS, Listing, number_of
from keepstep.formats import table
from keepstep.formats.entries import EntryState, OnError, RunEntry
from keepstep.runtime.errors import UnsupportedError, listed
from keepstep.runtime.warnings import warn
from keepstep.storage.store import ATTEMPTS, Store

# A predicate that is true for the names that belong to a run.
Wanted = Callable[[str], object]

# Names such as `ckpt-10` or `epoch_3`. For plain files or folders, such a name is the only sign
# that they are the steps of a run.
NUMBERED = re.compile(rf"({STEP_WORDS})[-_=]?[0-9]+", re.IGNORECASE)
_OUT_OF_REACH = (errno.ENOLINK, errno.EACCES)


def scan(store: Store, run: str, wanted: Wanted | None = None) -> Listing:
    """Inspect all entries of a run folder, or only the wanted ones. A missing folder is empty.

    An entry that cannot be inspected is an error, since it may be the latest checkpoint. There is
    one exception: if a valid checkpoint has a higher number, then dangling symlinks, entries
    without read permission and entries in unsupported formats are skipped with a warning.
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
        found = _with_other_steps(survey, run, names, entries)
        listing = Listing(run, other_runs.without_backups(found))
        # The entries that were listed may have been pruned since, in favour of a new checkpoint
        # that was not listed. In that case, scan again.
        has_gap = any(entry.state is EntryState.ABSENT for entry in entries)
        has_latest = any(entry.head for entry in listing.entries) and not has_gap
        if listing == before or (has_latest and _damage_is_real(listing, before)):
            break
        before = listing
    for entry in listing.entries:
        if entry.state is EntryState.UNREADABLE:
            number = number_of(entry.name)
            if number is None or all((number_of(e.name) or 0) <= number for e in listing.valid):
                raise out_of_reach.get(entry.path) or UnsupportedError(entry.error)
            warn(
                "unreadable-checkpoint",
                f"Skipping {entry.path}, which cannot be read. {entry.error}",
            )
    if history.FOLDER in names:
        listing = replace(listing, decisions=history.decisions(survey, run))
    return listing


def scan_for_save(store: Store, run: str, wanted: Wanted) -> Listing:
    """Inspect the wanted entries, and find the highest sequence number among all the others.

    An entry that cannot be inspected is listed as unreadable, since it must not stop a save.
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
    """Scan the parent folder of `path` for a save without a manager.

    The listing has no entries. It has only the highest sequence number found, as `other_order`.
    """
    folder, name = store.split(path)
    try:
        survey = store.survey(folder, siblings.prefixes(name))
        entries = survey.entries(folder)
    except (FileNotFoundError, PermissionError):  # A folder may be writable but not listable.
        return Listing(folder)
    entries.pop(history.FOLDER, None)
    return Listing(folder, other_order=siblings.highest_order(survey, folder, entries, name))


def inspect(store: Store, path: str) -> RunEntry:
    """Classify what is at a path, by asking the formats that can be used for runs."""
    formats = (format for format in table.formats() if format.keeps_runs)
    own = next(formats).inspect(store, path)
    assert own is not None  # keepstep's own format returns an entry for any path.
    if own.state in (EntryState.ABSENT, EntryState.UNRELATED):
        for format in formats:
            if (entry := format.inspect(store, path)) is not None:
                return entry
    return own


def warn_of_damage(entries: list[RunEntry]) -> None:
    """Warn about each checkpoint whose manifest header cannot be read."""
    for entry in entries:
        if entry.head is None:
            warn("damaged-checkpoint", f"Skipping {entry.path}. {entry.error}")


def warn_of_fork(listing: Listing, latest: RunEntry) -> None:
    """Warn if the run of `latest` has forked, so that it has several latest checkpoints."""
    if others := [entry.path for entry in listing.other_branches(latest)]:
        warn(
            "forked-run",
            f"Two jobs have continued the same run without seeing each other's saves, as when a "
            f"hung job wakes up after its replacement has started. Taking {latest.path}, which is "
            f"furthest on, and not {listed(others, 3)}. Make sure that only one job is running. To "
            "continue from another checkpoint, restore it by its path.",
        )


def _survey(store: Store, run: str) -> tuple[Store, list[str]]:
    """Return a store that may cache the folder's listing, and the sorted names in the folder."""
    try:
        survey = store.survey(run)
        return survey, sorted(survey.names(run))
    except FileNotFoundError:
        return store, []


def _damage_is_real(listing: Listing, before: Listing | None) -> bool:
    """Whether each damaged entry that is not flagged was also damaged in the previous scan.

    A scan during a commit or a deletion can see apparent damage, but not the same damage twice.
    """
    fresh = [e for e in listing.entries if e.state is EntryState.DAMAGED and not e.flagged]
    return all(before is not None and entry in before.entries for entry in fresh)


def _unreadable(path: str, error: Exception) -> RunEntry:
    return RunEntry(path, EntryState.UNREADABLE, error=str(error), format="", ours=False)


def _entries(
    store: Store, run: str, names: list[str], wanted: Wanted | None, on_error: OnError
) -> list[RunEntry]:
    """Inspect the entries with these names, and add those that a format's `list_run` finds."""
    by_prefix = [
        entry
        for format in table.keeping_runs()
        for entry in format.list_run(store, run, names, on_error)
        if wanted is None or wanted(entry.name) or entry.listed
    ]
    taken = {entry.name for entry in by_prefix if entry.is_checkpoint}
    entries = list(_entries_by_name(store, run, names, wanted, taken, on_error))
    entries.sort(key=lambda entry: 0 if entry.ours else number_of(entry.name) or 0)
    checkpoints = {entry.path for entry in entries if entry.is_checkpoint}
    return entries + [entry for entry in by_prefix if entry.path not in checkpoints]


def _entries_by_name(
    store: Store,
    run: str,
    names: list[str],
    wanted: Wanted | None,
    taken: set[str],
    on_error: OnError,
) -> Iterator[RunEntry]:
    """Inspect the wanted names, or all names if `wanted` is `None`.

    Another tool's checkpoint also counts if its name is wanted without a suffix such as `.pt`.
    `taken` has the names of the checkpoints that a format's `list_run` has already returned.
    """
    suffixes = table.suffix_pattern()
    for name in names:
        chosen = wanted(name) if wanted else name not in ("lost+found", history.FOLDER)
        numbered = (wanted or NUMBERED.fullmatch)(suffixes.sub("", name)) and name not in taken
        if not (chosen or numbered):
            continue
        path = store.join(run, name)
        try:
            entry = _inspect_in_run(store, path, numbered=bool(numbered))
        except (OSError, UnsupportedError) as error:
            entry = on_error(path, error)
        if name in taken and not entry.ours:
            continue  # `list_run` has already returned this entry, in the right order.
        if chosen or not entry.ours:
            yield entry


def _inspect_in_run(store: Store, path: str, *, numbered: bool) -> RunEntry:
    """Like `inspect`, but also mark symlinks. If `numbered`, try other tools' formats too."""
    entry = inspect(store, path)
    if entry.state is EntryState.UNRELATED and numbered:
        entry = other_runs.inspect(store, path) or entry
    if not store.is_alias(path):
        return entry
    if entry.state is EntryState.ABSENT and numbered:
        cause = "It is a dangling symlink. Mount its target, or remove the link"
        raise OSError(errno.ENOLINK, cause, path)
    return replace(entry, alias=True)


def _with_other_steps(
    store: Store, run: str, names: list[str], known: list[RunEntry]
) -> list[RunEntry]:
    """Add the checkpoints that another library has saved here under its own naming scheme."""
    steps = [e for format in table.formats() for e in format.indexed_steps(store, run, names)]
    if indexed := {entry.name for entry in steps}:
        known = [entry for entry in known if entry.name not in indexed]
    else:
        found = {entry.name for entry in known if entry.state is not EntryState.UNRELATED}
        steps = other_runs.steps(store, run, [name for name in names if name not in found])
        steps.sort(key=lambda entry: number_of(entry.name) or 0)
    # The run has migrated to keepstep, so the other library's damaged checkpoints do not matter.
    if any(entry.is_checkpoint and entry.ours for entry in known):
        steps = [entry for entry in steps if entry.state is EntryState.COMMITTED]
    return steps + known
