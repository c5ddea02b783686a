"""A run folder's history: one small file in `.keepstep/` for each attempt.

An *attempt* is the part of a run from one start or restore to the next. Each checkpoint records its
own run and ancestry, so pruning never depends on the history, and losing a history file loses no
checkpoint. The history adds what no checkpoint can record: a *decision* that no save has followed
yet. A decision is a rollback or a choice between runs.

The folder also has the *log files* of the resume check and the timeline, which `Name` describes.

In this module, the argument `run` is the path of a run folder.
"""

import contextlib
import re
from collections.abc import Container, Iterator
from typing import NamedTuple

import msgspec

from keepstep.catalog.lineage import AttemptRecord
from keepstep.formats.leases import ID_PATTERN, is_id
from keepstep.storage.store import Store, read_range, write_whole

FOLDER = ".keepstep"

# A file's name shows whether its attempt began with a decision, so a scan reads only those files.
_NAME = re.compile(rf"{ID_PATTERN}(?P<decision>-rollback|-choice)?\.json")
_MOST_DECISIONS, _MOST_ATTEMPTS = 8, 2000
_MOST_BYTES = 16 << 20
_KINDS = "probes|verdict|timeline|archive"
_LOG_NAME = re.compile(rf"([0-9a-f]+)-({ID_PATTERN})-({_KINDS})-([0-9]{{1,9}})\.jsonl")


class Name(NamedTuple):
    """The name of a file of the resume check or of the timeline.

    Attributes:
        run: The run's id.
        subject: For `probes`, the id of the save that they follow. For a `verdict`, a `timeline` or
            an `archive`, the id of the attempt that wrote the file.
        rank: The rank that wrote the file. For a `timeline`, 1 instead marks the spare copy.
    """

    run: str
    subject: str
    kind: str
    rank: int

    def path_in(self, store: Store, run: str) -> str:
        """Return the file's path. Raises `ValueError` if an id, from a manifest, is not valid."""
        name = f"{self.run}-{self.subject}-{self.kind}-{self.rank}.jsonl"
        if not _LOG_NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not the name of a history file.")
        return store.join(store.join(run, FOLDER), name)


def log_files(store: Store, run: str, run_id: str | None = None) -> list[Name]:
    """List the log files, of one run or of all. Each run's oldest come first."""
    found = filter(None, map(_LOG_NAME.fullmatch, _all_names(store, run)))
    return [Name(m[1], m[2], m[3], int(m[4])) for m in found if run_id in (None, m[1])]


def read(store: Store, path: str) -> bytes:
    """Read a history file, up to a limit."""
    with contextlib.closing(store.open(path)) as file:
        return read_range(file, 0, min(file.size, _MOST_BYTES))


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


def attempts(store: Store, run: str, skipped: Container[str]) -> list[AttemptRecord]:
    """Read the records of the attempts, oldest first, except those with an id in `skipped`."""
    names = [name for name in _names(store, run) if re.split("[-.]", name)[0] not in skipped]
    return [record for _, record in _read_all(store, run, names[-_MOST_ATTEMPTS:])]


def copy(source: Store, run: str, target: Store, other: str, run_id: str | None = None) -> None:
    """Copy history files from the folder `run` in `source` to the folder `other` in `target`.

    Files that `other` already has are skipped. With `run_id`, only that run's files are copied.
    """
    if names := _names(source, run):
        missing = sorted(names.keys() - _names(target, other).keys())
        for _, record in _read_all(source, run, missing):
            if run_id in (None, record.lineage.run):
                write(target, other, record)


def copy_log_files(source: Store, run: str, target: Store, other: str) -> None:
    """Copy the log files, so that the copy of a run has its timeline, and a resume is checked."""
    for name in log_files(source, run):
        with contextlib.suppress(FileNotFoundError, EOFError):  # A running job has deleted it.
            target.put(name.path_in(target, other), read(source, name.path_in(source, run)))


def delete(store: Store, run: str, run_id: str) -> None:
    """Delete the history files of one run."""
    folder = store.join(run, FOLDER)
    for name, record in _read_all(store, run, list(_names(store, run))):
        if record.lineage.run == run_id:
            store.delete(store.join(folder, name))
    for file in log_files(store, run, run_id):
        store.delete(file.path_in(store, run))
    store.remove_folder(folder)


def _all_names(store: Store, run: str) -> list[str]:
    try:
        return sorted(store.names(store.join(run, FOLDER)))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _names(store: Store, run: str) -> dict[str, bool]:
    """Map the name of each history file, oldest first, to whether the file has a decision."""
    names = _all_names(store, run)
    return {found[0]: bool(found["decision"]) for found in map(_NAME.fullmatch, names) if found}


def _read_all(store: Store, run: str, names: list[str]) -> Iterator[tuple[str, AttemptRecord]]:
    """Read history files, skipping missing and damaged ones. Transient I/O errors are raised."""
    lost = FileNotFoundError, IsADirectoryError, PermissionError, EOFError
    for name in names:
        with contextlib.suppress(*lost, ValueError, RecursionError):
            raw = read(store, store.join(store.join(run, FOLDER), name))
            record = msgspec.json.decode(raw, type=AttemptRecord)
            if is_id(record.lineage.attempt):  # `write` uses the id as a file name.
                yield name, record
