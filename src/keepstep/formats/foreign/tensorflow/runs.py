"""The checkpoints of TensorFlow's format in a run folder.

The modules that parse its files need the `formats` extra. They are imported only once a folder has
been found to hold such files.
"""

import re
from contextlib import closing
from dataclasses import replace

from keepstep.formats import diagnose
from keepstep.formats.entries import EntryState, OnError, RunEntry, blank_head
from keepstep.formats.foreign.tensorflow import names
from keepstep.runtime.errors import CorruptError, UnsupportedError
from keepstep.runtime.warnings import warn
from keepstep.storage.store import ReadFile, Store, read_range

NAME = "tensorflow"


def is_table(file: ReadFile) -> bool:
    """Whether a file ends as TensorFlow's index does."""
    size = len(names.MAGIC)
    return file.size > size and read_range(file, file.size - size, size) == names.MAGIC


def has_index(store: Store, prefix: str) -> bool:
    """Whether a prefix's `.index` is TensorFlow's. Plenty of other tools write such files too."""
    try:
        with closing(store.open(prefix + names.INDEX)) as file:
            return is_table(file)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError, EOFError):
        return False


def inspect(store: Store, prefix: str, time: float = 0.0) -> RunEntry:
    """The entry for a checkpoint. `time` is when it was saved, if the state file says."""
    from keepstep.formats.foreign.tensorflow import reader

    entry = RunEntry(prefix, EntryState.COMMITTED, format=NAME, ours=False)
    try:
        notes = reader.read_header(store, prefix)[1]
    except (CorruptError, IsADirectoryError) as error:
        return replace(entry, state=EntryState.DAMAGED, fault=str(error))
    except FileNotFoundError:  # It was pruned just now.
        return replace(entry, state=EntryState.ABSENT)
    if notes is None:
        return replace(entry, head=blank_head(_number(prefix), time))
    return replace(entry, save_id=notes.head.save_id, head=notes.head, ours=True)


def list_run(store: Store, run: str, entries: list[str], on_error: OnError) -> list[RunEntry]:
    """Those that the state file has dropped, by number; those it lists; and unfinished ones."""
    indexed = {name.removesuffix(names.INDEX) for name in entries if name.endswith(names.INDEX)}
    with_data = {found[1] for name in entries if (found := names.DATA.fullmatch(name))}
    found_entries: list[RunEntry] = []
    listed: dict[str, float] = {}
    try:
        if names.STATE in entries and _is_state_file(store, run, bool(indexed and with_data)):
            listed = _listed(store, run)
    except (OSError, UnsupportedError) as error:
        found_entries.append(on_error(store.join(run, names.STATE), error))
    pins = names.pins(entries)
    dropped = sorted(indexed - listed.keys(), key=lambda name: (_number(name) or 0, name))
    for name in [*dropped, *(name for name in listed if name in indexed)]:
        prefix = store.join(run, name)
        try:
            if name in listed or name in with_data or has_index(store, prefix):
                entry = inspect(store, prefix, listed.get(name, 0.0))
                entry = replace(entry, pins=pins.get(name, frozenset()))
                found_entries.append(replace(entry, listed=name in listed and not entry.ours))
        except (OSError, UnsupportedError) as error:
            found_entries.append(on_error(prefix, error))
    latest = next(reversed(listed), None)
    if latest is not None and latest not in indexed and latest not in entries:
        found_entries.append(_lost(store, store.join(run, latest)))
    # The index is written last.
    for name in sorted(with_data - indexed - {latest}):
        path = store.join(run, name)
        found_entries.append(RunEntry(path, EntryState.UNFINISHED, format=NAME, ours=False))
    return found_entries


def _number(name: str) -> int | None:
    found = re.search(r"[0-9]{1,18}\Z", name)
    return int(found[0]) if found else None


def _is_state_file(store: Store, run: str, expected: bool) -> bool:
    # Plenty of other tools write something called checkpoint.
    try:
        with closing(store.open(store.join(run, names.STATE))) as file:
            return expected or b"model_checkpoint_path" in diagnose.start_of(file)
    except (FileNotFoundError, IsADirectoryError):
        return False


def _listed(store: Store, run: str) -> dict[str, float]:
    """When each checkpoint of the state file was saved, by its name. The latest is last."""
    from keepstep.formats.foreign.tensorflow import state

    try:
        return {one.name: one.time or 0.0 for one in state.read(store, run).listed}
    except CorruptError as error:
        warn("damaged-state-file", f"Going by the numbers in the checkpoints' names. {error}")
        return {}


def _lost(store: Store, prefix: str) -> RunEntry:
    index = prefix + names.INDEX
    fault = diagnose.damaged(index, f"{diagnose.absence(store, index)}, though it is the latest")
    return RunEntry(
        prefix, EntryState.DAMAGED, fault=str(fault), format=NAME, ours=False, listed=True
    )
