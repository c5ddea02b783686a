"""Finding entries of a folder that look like checkpoints, but that a run cannot resume from."""

import re
from collections.abc import Callable

from keepstep.catalog import scanning
from keepstep.catalog.listing import STEP_WORDS
from keepstep.formats import detect, table
from keepstep.formats.entries import EntryState
from keepstep.runtime.errors import CorruptError, UnsupportedError
from keepstep.storage.store import Store

# The names that trainers and other libraries give their checkpoints.
_NAMED = re.compile(
    rf"({STEP_WORDS}|global_step)[-_=]?[0-9]+([-_]?tmp)?"
    r"|.*\.(ckpt|keras|distcp|weights\.h5)|.*\.orbax-checkpoint-tmp.*|.*\.data-[0-9]+-of-[0-9]+",
    re.IGNORECASE,
)


def lookalikes(store: Store, run: str, ours: Callable[[str], object]) -> list[str]:
    """Return the names in the folder `run` that look like checkpoints.

    `ours` returns true for names that start like those of the run's own checkpoints. If nothing
    matches, but the folder as a whole is in a format that cannot be read, its first name is
    returned.
    """
    try:
        names = sorted(store.names(run))
    except FileNotFoundError:
        return []
    found = [
        n
        for n in names
        if ours(n) or _has_usual_name(n) or _holds_checkpoint(store, store.join(run, n))
    ]
    return found or (names[:1] if _is_unsupported(store, run, names) else [])


def _has_usual_name(name: str) -> bool:
    return any(map(_NAMED.fullmatch, (name, table.suffix_pattern().sub("", name))))


def _holds_checkpoint(store: Store, path: str) -> bool:
    """Whether a file or folder seems to be or contain a checkpoint, even an unusable one."""
    try:
        try:
            names = store.names(path)
        except NotADirectoryError:
            by_name = table.suffix_pattern().search(path) and not path.endswith(table.ALSO_DATA)
            is_candidate = by_name or detect.is_named_as_packed(path)
            return bool(is_candidate and detect.in_file(store, path))
        entry = scanning.inspect(store, path)
        if entry.state is not EntryState.UNRELATED:
            return entry.is_checkpoint or entry.has_leftovers
        # The pattern is narrow, since folders of samples and logs also have epochs and steps in
        # their names.
        if any(re.fullmatch(r"(ckpt|checkpoint)-[0-9]+|.*\.ckpt", name) for name in names):
            return True
        found = detect.in_folder(store, path, names) if path[-1].isdigit() else None
        return bool(found and found.is_step) or _is_unsupported(store, path, names)
    except (CorruptError, UnsupportedError):
        return True
    except OSError:  # Unreadable, and its name is not a checkpoint's: ignore it.
        return False


def _is_unsupported(store: Store, folder: str, names: list[str]) -> bool:
    """Whether a format recognizes a folder as damaged, or as a kind that it cannot read."""
    try:
        for format in table.formats():
            format.explain_folder(store, folder, names)
    except (CorruptError, UnsupportedError):
        return True
    return False
