"""Other libraries' checkpoints in a run folder. They have no head, so their names give the step."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from keepstep.catalog.listing import STEP_WORDS, number_of
from keepstep.errors import CorruptError, UnsupportedError
from keepstep.formats import detect, table
from keepstep.formats.entries import EntryState, RunEntry, blank_head
from keepstep.formats.format import Detected
from keepstep.storage.store import Store

# Orbax's steps are bare numbers. A number after another, as in `epoch_3-0.25`, may be a loss.
_STEP = re.compile(
    rf"(?P<prefix>([^0-9]*({STEP_WORDS}|cp)[-_=.]?)?)[0-9]+",
    re.IGNORECASE,
)


def inspect(store: Store, path: str) -> RunEntry | None:
    """Another tool's file or folder, if it is a checkpoint or the wreck of one."""
    return _inspect(store, path)[0]


def steps(store: Store, run: str, names: list[str]) -> list[RunEntry]:
    """Among some entries of a folder, the steps of one run that another library has saved.

    There are none if entries with several prefixes could be those.
    """
    groups: dict[str, list[tuple[str, RunEntry | None, bool]]] = defaultdict(list)
    suffixes = table.suffix_pattern()
    for name in names:
        if named := _STEP.fullmatch(suffixes.sub("", name)):
            path = store.join(run, name)
            groups[named["prefix"]].append((path, *_inspect(store, path, any_error=True)))
    runs = [group for group in groups.values() if any(is_step for _, _, is_step in group)]
    return [_as_step(*member) for member in runs[0]] if len(runs) == 1 else []


def _as_step(path: str, entry: RunEntry | None, is_step: bool) -> RunEntry:
    if entry is not None and (is_step or entry.state is not EntryState.COMMITTED):
        return entry
    fault = f"{path} lacks files that the other steps have, as after a save that did not finish."
    return RunEntry(path, EntryState.DAMAGED, fault=fault, format="", ours=False)


def _inspect(store: Store, path: str, *, any_error: bool = False) -> tuple[RunEntry | None, bool]:
    """The entry, and whether it is one step of a run."""
    entry = RunEntry(path, EntryState.COMMITTED, format="", ours=False)
    try:
        found = _detect(store, path)
    except CorruptError as error:
        return replace(entry, state=EntryState.DAMAGED, fault=str(error)), False
    except (FileNotFoundError, IsADirectoryError):
        return None, False
    except (UnsupportedError, OSError) as error:
        if isinstance(error, OSError) and not any_error:
            raise
        return replace(entry, state=EntryState.UNREADABLE, fault=str(error)), False
    if found is None:
        return None, False
    head = blank_head(number_of(entry.name))
    return replace(entry, head=head, format=found.format), found.is_step


def _detect(store: Store, path: str) -> Detected | None:
    if (found := detect.in_file_or_folder(store, path)) is None:
        with suppress(NotADirectoryError):
            detect.explain_folder(store, path, store.names(path))
    return found
