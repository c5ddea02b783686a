"""The timeline's files in a run's history, which `catalog/history.py` names.

An attempt rewrites its own *timeline* file as it goes on. Once there are many such files, a resumed
attempt moves them into one *archive*. Both kinds have a checksum in the first line, and a list of
attempts in the second. In this module, the argument `run` is the path of a run folder.
"""

import contextlib
from collections.abc import Iterable, Sequence

import msgspec

from keepstep.catalog import history
from keepstep.manifest.codec import checksum
from keepstep.storage.local import LocalStore
from keepstep.storage.store import Store, write_whole
from keepstep.timeline import thinning
from keepstep.timeline.records import AttemptTimeline

KINDS = "timeline", "archive"
_MOST_FILES = 8
_LOST = FileNotFoundError, IsADirectoryError, PermissionError, EOFError


def names(store: Store, run: str, run_id: str | None = None) -> list[history.Name]:
    """List the timeline files and archives, of one run or of all. Each run's oldest come first."""
    found = history.log_files(store, run, run_id)
    return [name for name in found if name.kind in KINDS]


def read(store: Store, run: str, name: history.Name) -> list[AttemptTimeline]:
    """Read one file. A missing or damaged file has no attempts."""
    # A running job may be rewriting a timeline, and then its spare copy is whole.
    for one in (name, name._replace(rank=1), name) if name.kind == "timeline" else (name,):
        with contextlib.suppress(*_LOST, ValueError, RecursionError):
            stated, _, rest = history.read(store, one.path_in(store, run)).partition(b"\n")
            if msgspec.json.decode(stated) == checksum(rest):
                return msgspec.json.decode(rest, type=list[AttemptTimeline])
    return []


def latest_copies(attempts: Iterable[AttemptTimeline]) -> list[AttemptTimeline]:
    """Keep the latest copy of each attempt, and sort the attempts by when they began."""
    by_id = {attempt.attempt: attempt for attempt in sorted(attempts, key=lambda a: a.updated)}
    return sorted(by_id.values(), key=lambda attempt: (attempt.time, attempt.attempt))


def write(store: Store, run: str, run_id: str, attempt: AttemptTimeline) -> None:
    """Write or rewrite the timeline of an attempt."""
    name, data = history.Name(run_id, attempt.attempt, "timeline", 0), _encode([attempt])
    if not isinstance(store, LocalStore):
        store.put(name.path_in(store, run), data)
    else:
        # A file is overwritten in place, so without a spare copy a kill could cost all of it.
        store.put(spare := name._replace(rank=1).path_in(store, run), data)
        store.put(name.path_in(store, run), data)
        store.delete(spare)


def copy_earlier(source: Store, run: str, target: Store, other: str, own: history.Name) -> None:
    """Give the mirror `other` what the attempts before `own` could not send to it."""
    earlier, there = _of_other_attempts(source, run, own), set(names(target, other, own.run))
    for name in earlier:
        if (name not in there or name == earlier[-1]) and (attempts := read(source, run, name)):
            known = read(target, other, name) if name in there else []
            target.put(name.path_in(target, other), _encode(latest_copies([*attempts, *known])))


def archive_earlier(store: Store, run: str, own: history.Name) -> None:
    """If the attempts before `own` have many files, replace those with one thinned archive.

    An attempt that is still running only writes its file again, and that copy then counts.
    """
    if len(earlier := _of_other_attempts(store, run, own)) <= _MOST_FILES:
        return
    # The last few stay as they are, since their details matter most.
    found = {name: attempts for name in earlier if (attempts := read(store, run, name))}
    recent = [name for name in found if name.kind == "timeline"][-2:]
    if not (old := [name for name in found if name not in recent]):
        return
    resumed_at = [attempt.step for name in recent for attempt in found[name]]
    attempts = latest_copies(attempt for name in old for attempt in found[name])
    data = _encode(thinning.thinned_together(attempts, resumed_at))
    write_whole(store, own._replace(kind="archive").path_in(store, run), data)
    store.sync_folder(store.join(run, history.FOLDER))
    for name in old:
        store.delete(name.path_in(store, run))


def _of_other_attempts(store: Store, run: str, own: history.Name) -> list[history.Name]:
    return [name for name in names(store, run, own.run) if name.subject != own.subject]


def _encode(attempts: Sequence[AttemptTimeline]) -> bytes:
    rest = msgspec.json.encode(attempts) + b"\n"
    return msgspec.json.encode(checksum(rest)) + b"\n" + rest
