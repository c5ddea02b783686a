"""A run folder's history: one small file in `.keepstep/` for each attempt.

An *attempt* is the part of a run from one start or restore to the next. Each checkpoint records its
own run and ancestry, so pruning never depends on the history, and losing a history file loses no
checkpoint. The history adds what no checkpoint can record: a *decision* that no save has followed
yet. A decision is a rollback or a choice between runs.

In this module, the argument `run` is the path of a run folder.
"""

import contextlib
import re
from collections.abc import Iterator

import msgspec

from keepstep.catalog.lineage import AttemptRecord
from keepstep.formats.leases import ID_PATTERN, is_id
from keepstep.storage.store import Store, read_range, write_whole

FOLDER = ".keepstep"

# A file's name shows whether its attempt began with a decision, so a scan reads only those files.
_NAME = re.compile(rf"{ID_PATTERN}(?P<decision>-rollback|-choice)?\.json")
_MOST_DECISIONS = 8
_MOST_BYTES = 16 << 20


def write(store: Store, run: str, record: AttemptRecord) -> None:
    """Durably write an attempt's history file. If that file exists, it is left unchanged."""
    store.make_folder(folder := store.join(run, FOLDER))
    name = f"{record.lineage.attempt}{record.decision and '-'}{record.decision}.json"
    path = store.join(folder, name)
    try:
        write_whole(store, path, msgspec.json.encode(record) + b"\n")
    except FileExistsError:  # Another process has copied it.
        return
    except OSError:
        store.delete(path)
        raise
    store.sync_folder(folder)


def decisions(store: Store, run: str) -> list[AttemptRecord]:
    """Read the last few decisions. Earlier ones are superseded by saves or by later decisions."""
    names = [name for name, is_decision in _names(store, run).items() if is_decision]
    return [record for _, record in _read_all(store, run, names[-_MOST_DECISIONS:])]


def copy(source: Store, run: str, target: Store, other: str, run_id: str | None = None) -> None:
    """Copy history files from the folder `run` in `source` to the folder `other` in `target`.

    Files that `other` already has are skipped. With `run_id`, only that run's files are copied.
    """
    if names := _names(source, run):
        missing = sorted(names.keys() - _names(target, other).keys())
        for _, record in _read_all(source, run, missing):
            if run_id in (None, record.lineage.run):
                write(target, other, record)


def delete(store: Store, run: str, run_id: str) -> None:
    """Delete the history files of one run."""
    folder = store.join(run, FOLDER)
    for name, record in _read_all(store, run, list(_names(store, run))):
        if record.lineage.run == run_id:
            store.delete(store.join(folder, name))
    store.remove_folder(folder)


def _names(store: Store, run: str) -> dict[str, bool]:
    """Map the name of each history file, oldest first, to whether the file has a decision."""
    try:
        names = sorted(store.names(store.join(run, FOLDER)))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return {}
    return {found[0]: bool(found["decision"]) for found in map(_NAME.fullmatch, names) if found}


def _read_all(store: Store, run: str, names: list[str]) -> Iterator[tuple[str, AttemptRecord]]:
    """Read history files, skipping missing and damaged ones. Transient I/O errors are raised."""
    lost = FileNotFoundError, IsADirectoryError, PermissionError, EOFError
    for name in names:
        with contextlib.suppress(*lost, ValueError, RecursionError):
            with contextlib.closing(store.open(store.join(store.join(run, FOLDER), name))) as file:
                raw = read_range(file, 0, min(file.size, _MOST_BYTES))
            record = msgspec.json.decode(raw, type=AttemptRecord)
            if is_id(record.lineage.attempt):  # `write` uses the id as a file name.
                yield name, record
