"""Finding other libraries' checkpoints in a run folder.

They have no manifest header, so their step is taken from their name.
"""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from keepstep.catalog.listing import STEP_WORDS, number_of
from keepstep.formats import detect, diagnose, table
from keepstep.formats.entries import EntryState, RunEntry, blank_head
from keepstep.formats.format import Detected
from keepstep.runtime.errors import CorruptError, UnsupportedError
from keepstep.storage.store import Store

# A name that ends in a step number. The prefix may be empty, as in Orbax's names. It may not
# contain digits, because the last number in a name such as `epoch_3-0.25` may be a loss.
_STEP = re.compile(
    rf"(?P<prefix>([^0-9]*({STEP_WORDS}|cp)[-_=.]?)?)[0-9]+",
    re.IGNORECASE,
)
# An Orbax manager's `step_prefix` can be any text.
_PREFIXED = re.compile(r"(?P<prefix>.+_)[0-9]+")
# WebDataset's names for data shards, which are archives but not checkpoints.
_DATA_SHARD = re.compile(r"[/\\][0-9]{4,}\.tar\Z")
# Used as the format of an entry that is an archive and has to be unpacked.
_PACKED = "archive"


class _Candidate(NamedTuple):
    """An entry of a folder whose name ends in something like a step number."""

    path: str
    entry: RunEntry | None
    found: Detected | None = None

    @property
    def is_step(self) -> bool:
        return self.found is not None and self.found.is_step

    @property
    def is_step_by_any_prefix(self) -> bool:
        return self.found is not None and self.found.any_prefix

    @property
    def is_packed(self) -> bool:
        is_packed = self.entry is not None and self.entry.format == _PACKED
        return is_packed and not _DATA_SHARD.search(self.path)


def inspect(store: Store, path: str) -> RunEntry | None:
    """Return the entry for another tool's checkpoint at a path, damaged or not, or `None`."""
    return _inspect(store, path).entry


def steps(store: Store, run: str, names: list[str]) -> list[RunEntry]:
    """Return the checkpoints of another library's run, among the `names` in the folder `run`.

    If entries with several different prefixes could each be that run, the result is empty. If there
    is no such run, the result is the archives that are named like checkpoints.
    """
    suffixes = table.suffix_pattern()
    usual = _by_prefix(store, run, {n: _STEP.fullmatch(suffixes.sub("", n)) for n in names})
    runs = [group for group in usual if any(one.is_step for one in group)]
    if not runs:
        others = (name for name in names if not _STEP.fullmatch(name))
        unusual = _by_prefix(store, run, {name: _PREFIXED.fullmatch(name) for name in others})
        runs = [group for group in unusual if any(one.is_step_by_any_prefix for one in group)]
    if not runs:
        return [_as_step(one) for group in usual for one in group if one.is_packed]
    return list(map(_as_step, runs[0])) if len(runs) == 1 else []


def without_backups(entries: list[RunEntry]) -> list[RunEntry]:
    """Leave out the archives whose step is not above that of a valid checkpoint.

    Such an archive is a backup or has already been unpacked, so a restart does not need it.
    """
    numbers = (number_of(e.name) for e in entries if e.state is EntryState.COMMITTED)
    reached = max((number for number in numbers if number is not None), default=-1)
    return [e for e in entries if e.format != _PACKED or (number_of(e.name) or 0) > reached]


def _by_prefix(
    store: Store, run: str, matches: dict[str, re.Match[str] | None]
) -> list[list[_Candidate]]:
    """Inspect the names that matched a pattern, and group them by their prefix."""
    groups: dict[str, list[_Candidate]] = defaultdict(list)
    for name, named in matches.items():
        if named:
            groups[named["prefix"]].append(_inspect(store, store.join(run, name), any_error=True))
    return list(groups.values())


def _as_step(one: _Candidate) -> RunEntry:
    """Return the entry for one step of a run. A step that seems incomplete is marked damaged."""
    if one.entry is not None and (one.is_step or one.entry.state is not EntryState.COMMITTED):
        return one.entry
    message = (
        f"{one.path} lacks files that the other steps have, as after a save that did not finish."
    )
    return RunEntry(one.path, EntryState.DAMAGED, error=message, format="", ours=False)


def _inspect(store: Store, path: str, *, any_error: bool = False) -> _Candidate:
    """Inspect one path. With `any_error`, an `OSError` makes it unreadable instead of raising."""
    entry = RunEntry(path, EntryState.COMMITTED, format="", ours=False)
    try:
        found = _detect(store, path)
    except CorruptError as error:
        return _Candidate(path, replace(entry, state=EntryState.DAMAGED, error=str(error)))
    except (FileNotFoundError, IsADirectoryError):
        return _Candidate(path, None)
    except (UnsupportedError, OSError) as error:
        if isinstance(error, OSError) and not any_error:
            raise
        entry = replace(entry, state=EntryState.UNREADABLE, error=str(error))
        if diagnose.is_packed(error):
            message = f"{error} If it is not a checkpoint of this run, move it to another folder."
            entry = replace(entry, error=message, format=_PACKED)
        return _Candidate(path, entry)
    if found is None:
        return _Candidate(path, None)
    head = blank_head(number_of(entry.name))
    return _Candidate(path, replace(entry, head=head, format=found.format), found)


def _detect(store: Store, path: str) -> Detected | None:
    if (found := detect.in_file_or_folder(store, path)) is None:
        with suppress(NotADirectoryError):
            detect.explain_folder(store, path, store.names(path))
    return found
