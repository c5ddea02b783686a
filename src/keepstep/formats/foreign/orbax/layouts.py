"""Recognising Orbax's folders, including those from before it wrote index files into them.

A marker is a file that shows what its folder is.
"""

import re
from contextlib import closing

from keepstep.formats import diagnose
from keepstep.formats.foreign.orbax import aggregate
from keepstep.storage.store import Store

STEP_INDEX, INDEX, AGGREGATE = "_CHECKPOINT_METADATA", "_METADATA", "checkpoint"
DATABASE, STRINGS = "manifest.ocdbt", "_strings.json"
JSON_FILES = ("metadata", "data.json")
# The name of an item that was given none.
DEFAULT = "default"
NO_PATHS = f"it has arrays, but the file with their paths ({INDEX} or {AGGREGATE}) is missing"

_SHARDINGS, _ZARR_INDEX, _COMMITTED = "_sharding", ".zarray", "commit_success.txt"
_UNFINISHED = ".orbax-checkpoint-tmp"
# The folder in which a manager describes its whole run. It looks like a JSON item.
_RUN_METADATA = "metadata"
# How a manager names a step, and names that are hardly ever given to an item.
_STEP_NAME = re.compile(r"(.+_)?[0-9]+")
_NO_ITEM_NAME = re.compile(r"(.*(ckpt|checkpoint|step|epoch|iter)[-_=.]?)?[0-9]+", re.IGNORECASE)
# Other tools' files that are called as the aggregate file is: a text, a zip archive or a pickle.
_OTHER_FILE = re.compile(rb"[\s -~]{8}|PK\x03\x04|\x80[\x02-\x05]")
# Listing a folder costs a request in a bucket, so a search stops after this many.
_MOST_ITEMS, _MOST_ARRAYS = 64, 3


def is_unfinished(store: Store, folder: str, names: list[str]) -> bool:
    """Whether a folder, or an item of a step without an index, still has its temporary name."""
    if _UNFINISHED in folder:
        return True
    if STEP_INDEX in names or not _STEP_NAME.fullmatch(store.split(folder)[1]):
        return False
    unfinished = [name.partition(_UNFINISHED)[0] for name in names if _UNFINISHED in name]
    return not all(name[-1:].isdigit() for name in unfinished)


def tree_marker(store: Store, folder: str, names: list[str]) -> str | None:
    """The marker of a folder that holds one tree."""
    if INDEX in names:
        return store.join(folder, INDEX)
    if AGGREGATE not in names:
        return None
    path = store.join(folder, AGGREGATE)
    if (start := _start(store, path)) is not None:  # TensorFlow's state file has this name too.
        return path if aggregate.START.match(start) else None
    return path if store.exists(path := store.join(path, _ZARR_INDEX)) else None


def step_marker(store: Store, folder: str, names: list[str]) -> str | None:
    """The marker of a step that has items and no index."""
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
            return None  # Other things are kept here too, so this is an ordinary folder.
    markers.pop(_RUN_METADATA, None)
    if not own_name.isdecimal() and all(name[-1].isdigit() for name in markers):
        return None  # These are the steps of a run, under a prefix of the user's.
    if not is_numbered and all(marker.endswith(JSON_FILES) for marker in markers.values()):
        return None
    return next(iter(markers.values()), None)


def is_tree_item(store: Store, folder: str) -> bool:
    """Whether an item of a step holds a tree, or what is left of one."""
    names = store.names(folder)
    return (
        tree_marker(store, folder, names) is not None
        or has_arrays(store, folder, names)
        or _has_only_a_damaged_aggregate(store, folder, names)
    )


def has_arrays(store: Store, folder: str, names: list[str]) -> bool:
    """Whether a folder has arrays in zarr, in one database or in a folder each."""
    return _array_marker(store, folder, names) is not None


def array_names(names: list[str]) -> list[str]:
    """The entries of a tree's folder that may be arrays, if it has a folder for each."""
    others = (_COMMITTED, "array_metadatas")
    return sorted(name for name in names if not name.startswith(("_", ".")) and name not in others)


def refuse_remains(store: Store, folder: str, names: list[str]) -> None:
    """Raise if a folder is a tree or a step that has lost the files which describe it."""
    if _has_only_a_damaged_aggregate(store, folder, names) or (
        AGGREGATE in names and has_arrays(store, folder, names)
    ):
        start = _start(store, path := store.join(folder, AGGREGATE)) or b""
        raise diagnose.damaged(path, diagnose.stand_in(start) or "it is not a msgpack file")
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
    # Files of the user's have suffixes, and must not crowd the items out.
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
    if ".zgroup" in names:  # Orbax never writes one, so this is somebody's own data set.
        return None
    for name in array_names(names)[:_MOST_ARRAYS]:
        if _ZARR_INDEX in _names(store, array := store.join(folder, name)):
            return store.join(array, _ZARR_INDEX)
    return None


def _has_only_a_damaged_aggregate(store: Store, folder: str, names: list[str]) -> bool:
    if set(names) - {_COMMITTED} != {AGGREGATE}:
        return False
    start = _start(store, store.join(folder, AGGREGATE))
    return start is not None and bool(diagnose.stand_in(start) or not _OTHER_FILE.match(start))


def _names(store: Store, path: str) -> list[str]:
    try:
        return store.names(path)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _start(store: Store, path: str) -> bytes | None:
    """The first bytes of a file, or `None` if it is not a file."""
    try:
        with closing(store.open(path)) as file:
            return diagnose.start_of(file)
    except (FileNotFoundError, IsADirectoryError):
        return None
