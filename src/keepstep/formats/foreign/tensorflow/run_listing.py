"""Lists the TensorFlow checkpoints in a run folder.

The modules that parse their files need the `formats` extra, so they are imported only once a folder
is known to hold such files.
"""

import re
from contextlib import closing
from dataclasses import replace

from keepstep.formats import diagnose
from keepstep.formats.entries import EntryState, OnError, RunEntry, blank_head
from keepstep.formats.foreign.tensorflow import bundle_names
from keepstep.runtime.errors import CorruptError, UnsupportedError
from keepstep.runtime.warnings import warn
from keepstep.storage.store import ReadFile, Store, read_range

NAME = "tensorflow"


def is_table(file: ReadFile) -> bool:
    """Return whether a file ends with the magic number of TensorFlow's index."""
    size = len(bundle_names.MAGIC)
    return file.size > size and read_range(file, file.size - size, size) == bundle_names.MAGIC


def has_index(store: Store, prefix: str) -> bool:
    """Return whether a prefix has a TensorFlow `.index` file. Other tools use that suffix too."""
    try:
        with closing(store.open(prefix + bundle_names.INDEX)) as file:
            return is_table(file)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError, EOFError):
        return False


def inspect(store: Store, prefix: str, time: float = 0.0) -> RunEntry:
    """Describe the checkpoint at a prefix. `time` is its save time from the state file, if any."""
    from keepstep.formats.foreign.tensorflow import reader

    entry = RunEntry(prefix, EntryState.COMMITTED, format=NAME, ours=False)
    try:
        embedded = reader.read_header(store, prefix)[1]
    except (CorruptError, IsADirectoryError) as error:
        return replace(entry, state=EntryState.DAMAGED, error=str(error))
    except FileNotFoundError:  # The checkpoint has just been pruned.
        return replace(entry, state=EntryState.ABSENT)
    if embedded is None:
        return replace(entry, head=blank_head(_number(prefix), time))
    return replace(entry, save_id=embedded.head.save_id, head=embedded.head, ours=True)


def list_run(store: Store, run: str, entries: list[str], on_error: OnError) -> list[RunEntry]:
    """List the TensorFlow checkpoints among a run folder's `entries`.

    The result starts with those that the state file no longer lists, in numeric order. Those that
    it lists come next, and unfinished ones come last.
    """
    indexed = {
        name.removesuffix(bundle_names.INDEX)
        for name in entries
        if name.endswith(bundle_names.INDEX)
    }
    with_data = {found[1] for name in entries if (found := bundle_names.DATA.fullmatch(name))}
    found_entries: list[RunEntry] = []
    listed: dict[str, float] = {}
    try:
        if bundle_names.STATE in entries and _is_state_file(
            store, run, bool(indexed and with_data)
        ):
            listed = _listed(store, run)
    except (OSError, UnsupportedError) as error:
        found_entries.append(on_error(store.join(run, bundle_names.STATE), error))
    pins = bundle_names.pins(entries)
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
    return found_entries + _without_index(store, run, entries, latest, indexed, with_data)


def _without_index(
    store: Store,
    run: str,
    entries: list[str],
    latest: str | None,
    indexed: set[str],
    with_data: set[str],
) -> list[RunEntry]:
    """List the checkpoints that have no index.

    The one that the state file calls the `latest` is damaged. Any others are unfinished, because
    the index is written last.
    """
    found = []
    if latest is not None and latest not in indexed and latest not in entries:
        found.append(_lost(store, store.join(run, latest)))
    for name in sorted(with_data - indexed - {latest}):
        path = store.join(run, name)
        found.append(RunEntry(path, EntryState.UNFINISHED, format=NAME, ours=False))
    return found


def _number(name: str) -> int | None:
    found = re.search(r"[0-9]{1,18}\Z", name)
    return int(found[0]) if found else None


def _is_state_file(store: Store, run: str, expected: bool) -> bool:
    """Return whether a folder's file named `checkpoint` is TensorFlow's state file.

    With `expected`, which means that the folder has TensorFlow's other files, any such file counts.
    """
    # Many other tools also write a file named "checkpoint".
    try:
        with closing(store.open(store.join(run, bundle_names.STATE))) as file:
            return expected or b"model_checkpoint_path" in diagnose.start_of(file)
    except (FileNotFoundError, IsADirectoryError):
        return False


def _listed(store: Store, run: str) -> dict[str, float]:
    """Map the name of each checkpoint in the state file to its save time. The latest is last."""
    from keepstep.formats.foreign.tensorflow import state_file

    try:
        return {one.name: one.time or 0.0 for one in state_file.read(store, run).listed}
    except CorruptError as error:
        warn(
            "damaged-state-file", f"Ordering the checkpoints by the numbers in their names. {error}"
        )
        return {}


def _lost(store: Store, prefix: str) -> RunEntry:
    """Return the entry for a latest checkpoint whose index file is missing."""
    index = prefix + bundle_names.INDEX
    error = diagnose.damaged(index, f"{diagnose.absence(store, index)}, though it is the latest")
    return RunEntry(
        prefix, EntryState.DAMAGED, error=str(error), format=NAME, ours=False, listed=True
    )
