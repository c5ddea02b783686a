"""Recognizes Orbax folders, including those from versions that wrote no index files.

In Orbax, a *step* is the folder of one save. It has a subfolder for each *item*, which holds a
*tree* of arrays or a JSON value. In this module, a *marker* is a file that identifies what its
folder is.
"""

import re
from contextlib import closing

from keepstep.formats import diagnose
from keepstep.formats.foreign.orbax import aggregate
from keepstep.storage.store import Store

STEP_INDEX, INDEX, AGGREGATE = "_CHECKPOINT_METADATA", "_METADATA", "checkpoint"
DATABASE, STRINGS = "manifest.ocdbt", "_strings.json"
JSON_FILES = ("metadata", "data.json")
# The name that Orbax gives to an unnamed item.
DEFAULT = "default"
NO_PATHS = f"it has arrays, but the file with their paths ({INDEX} or {AGGREGATE}) is missing"

_SHARDINGS, _ZARR_INDEX, _COMMITTED = "_sharding", ".zarray", "commit_success.txt"
_UNFINISHED = ".orbax-checkpoint-tmp"
# The folder in which Orbax's manager describes the whole run. It looks like a JSON item.
_RUN_METADATA = "metadata"
# The names that Orbax's manager gives to steps, and names that are very unlikely for an item.
_STEP_NAME = re.compile(r"(.+_)?[0-9]+")
_NO_ITEM_NAME = re.compile(r"(.*(ckpt|checkpoint|step|epoch|iter)[-_=.]?)?[0-9]+", re.IGNORECASE)
# Other tools' files that have the aggregate file's name: text, a zip archive or a pickle.
_OTHER_FILE = re.compile(rb"[\s -~]{8}|PK\x03\x04|\x80[\x02-\x05]")
# In a bucket, listing a folder costs a request, so a search stops after this many folders.
_MOST_ITEMS, _MOST_ARRAYS = 64, 3


def is_unfinished(store: Store, folder: str, names: list[str]) -> bool:
    """Return whether Orbax's temporary names show that a save has not finished.

    The temporary name may be in the folder's own path or, if the folder is a step without an index,
    be the name of one of its items.
    """
    if _UNFINISHED in folder:
        return True
    if STEP_INDEX in names or not _STEP_NAME.fullmatch(store.split(folder)[1]):
        return False
    unfinished = [name.partition(_UNFINISHED)[0] for name in names if _UNFINISHED in name]
    return not all(name[-1:].isdigit() for name in unfinished)


def tree_marker(store: Store, folder: str, names: list[str]) -> str | None:
    """Return the marker of a folder that holds a single tree, or `None` for any other folder."""
    if INDEX in names:
        return store.join(folder, INDEX)
    if AGGREGATE not in names:
        return None
    path = store.join(folder, AGGREGATE)
    if (start := _start(store, path)) is not None:  # TensorFlow's state file has this name too.
        return path if aggregate.START.match(start) else None
    return path if store.exists(path := store.join(path, _ZARR_INDEX)) else None


def step_marker(store: Store, folder: str, names: list[str]) -> str | None:
    """Return the marker of a step that has items but no index, or `None` for any other folder."""
    own_name = store.split(folder)[1]
    is_numbered = _STEP_NAME.fullmatch(own_name) is not None
    markers: dict[str, str] = {}
    for name in _item_names(names):
        path = store.join(folder, name)
        below = _names(store, path)
        if marker := _item_marker(store, path, below):
            if STEP_INDEX in below or _NO_ITEM_NAME.fullmatch(name):
                return None  # These are the steps of a run.
            markers[name] = marker
        elif not is_numbered and DEFAULT not in names:
            return None  # The folder also holds unrelated entries, so it is not a step.
    markers.pop(_RUN_METADATA, None)
    if not own_name.isdecimal() and all(name[-1].isdigit() for name in markers):
        return None  # These are the steps of a run, with a custom prefix.
    if not is_numbered and all(marker.endswith(JSON_FILES) for marker in markers.values()):
        return None
    return next(iter(markers.values()), None)


def is_tree_item(store: Store, folder: str) -> bool:
    """Return whether an item of a step holds a tree, even a damaged one."""
    names = store.names(folder)
    return (
        tree_marker(store, folder, names) is not None
        or has_arrays(store, folder, names)
        or _has_only_a_damaged_aggregate(store, folder, names)
    )


def has_arrays(store: Store, folder: str, names: list[str]) -> bool:
    """Return whether a folder has zarr arrays, either in one database or in a folder each."""
    return _array_marker(store, folder, names) is not None


def array_names(names: list[str]) -> list[str]:
    """Return the entries of a tree's folder that may be arrays, if each array has a folder."""
    others = (_COMMITTED, "array_metadatas")
    return sorted(name for name in names if not name.startswith(("_", ".")) and name not in others)


def refuse_remains(store: Store, folder: str, names: list[str]) -> None:
    """Raise `CorruptError` if a folder is a tree or a step with lost or damaged index files."""
    if _has_only_a_damaged_aggregate(store, folder, names) or (
        AGGREGATE in names and has_arrays(store, folder, names)
    ):
        start = _start(store, path := store.join(folder, AGGREGATE)) or b""
        raise diagnose.damaged(
            path, diagnose.describe_wrong_content(start) or "it is not a msgpack file"
        )
    arrays = array_names(names)
    are_zarr = (_ZARR_INDEX in _names(store, store.join(folder, name)) for name in arrays)
    if DATABASE in names or _SHARDINGS in names or (arrays and all(are_zarr)):
        raise diagnose.damaged(folder, NO_PATHS)
    if names == [DEFAULT] and _STEP_NAME.fullmatch(store.split(folder)[1]):
        item = store.join(folder, DEFAULT)
        if store.exists(item) and _start(store, item) is None and not store.names(item):
            raise diagnose.damaged(item, "it is empty")


def _item_names(names: list[str]) -> list[str]:
    kept = (name for name in names if not name.startswith(".") and name != _COMMITTED)
    # The user's own files have suffixes. They sort last so that they do not displace items.
    return sorted(kept, key=lambda name: (name != DEFAULT, "." in name, name))[:_MOST_ITEMS]


def _item_marker(store: Store, folder: str, names: list[str]) -> str | None:
    if marker := tree_marker(store, folder, names) or _array_marker(store, folder, names):
        return marker
    if _has_only_a_damaged_aggregate(store, folder, names):
        return store.join(folder, AGGREGATE)
    is_json = set(names) - {_COMMITTED} == {JSON_FILES[0]}
    path = store.join(folder, JSON_FILES[0])
    return path if is_json and _start(store, path) is not None else None


def _array_marker(store: Store, folder: str, names: list[str]) -> str | None:
    for name in (DATABASE, _SHARDINGS):
        if name in names:
            return store.join(folder, name)
    if ".zgroup" in names:  # Orbax never writes this file, so the folder is a zarr dataset.
        return None
    for name in array_names(names)[:_MOST_ARRAYS]:
        if _ZARR_INDEX in _names(store, array := store.join(folder, name)):
            return store.join(array, _ZARR_INDEX)
    return None


def _has_only_a_damaged_aggregate(store: Store, folder: str, names: list[str]) -> bool:
    if set(names) - {_COMMITTED} != {AGGREGATE}:
        return False
    start = _start(store, store.join(folder, AGGREGATE))
    return start is not None and bool(
        diagnose.describe_wrong_content(start) or not _OTHER_FILE.match(start)
    )


def _names(store: Store, path: str) -> list[str]:
    try:
        return store.names(path)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _start(store: Store, path: str) -> bytes | None:
    """Return the first bytes of a file, or `None` if the path is not a file."""
    try:
        with closing(store.open(path)) as file:
            return diagnose.start_of(file)
    except (FileNotFoundError, IsADirectoryError):
        return None
