"""The `Format` for Orbax checkpoints."""

import re
from functools import partial
from typing import Any

import msgspec

from keepstep.formats import diagnose
from keepstep.formats.foreign import source_files, tree_nodes
from keepstep.formats.foreign.foreign_checkpoint import ForeignCheckpoint
from keepstep.formats.foreign.orbax import detection, tree_reader
from keepstep.formats.foreign.orbax.detection import AGGREGATE, DATABASE, DEFAULT, INDEX, STEP_INDEX
from keepstep.formats.foreign.orbax.folder import Folder, open_folder
from keepstep.formats.foreign.origins import ForeignIndex
from keepstep.formats.foreign.tree_nodes import describe
from keepstep.formats.format import Detected, Format
from keepstep.manifest.schema import UNREADABLE, Atom, Entry
from keepstep.runtime.errors import NotFoundError
from keepstep.storage.store import Store

NAME = "orbax"
# The name of the item in which Orbax's manager stores metrics.
_METRICS = "metrics"


class _Step(msgspec.Struct):
    item_handlers: dict[str, Any] | str | None = None
    metrics: Any = None
    custom_metadata: Any = None
    commit_timestamp_nsecs: int | None = 0


class OrbaxFormat(Format):
    """One step of an Orbax run with its items, or a single saved tree."""

    name, title = NAME, "Orbax"
    folder_markers = (STEP_INDEX, INDEX, DATABASE)

    def detect_member(self, store: Store, path: str) -> Detected | None:
        folder, name = store.split(path)
        if name != AGGREGATE:
            return None
        names = store.names(folder)
        # An aggregate file with nothing next to it holds all values, and is read as a Flax file.
        is_part = INDEX in names or detection.has_arrays(store, folder, names)
        return self.detect_folder(store, folder, names) if is_part else None

    def detect_folder(self, store: Store, folder: str, names: list[str]) -> Detected | None:
        tree = detection.tree_marker(store, folder, names)
        if STEP_INDEX in names:
            marker: str | None = store.join(folder, STEP_INDEX)
        else:
            marker = tree or detection.step_marker(store, folder, names)
        if marker is None or _is_unfinished(store, folder, names):
            return None
        read = partial(_read, store, tree is not None)
        found = source_files.detected(NAME, store, folder, [marker], read)
        return found._replace(is_step=True, any_prefix=tree is None)

    def explain_folder(self, store: Store, folder: str, names: list[str]) -> None:
        if STEP_INDEX in names or INDEX in names or detection.is_unfinished(store, folder, names):
            raise NotFoundError(
                f"Orbax has not finished the save at {folder}. Take an earlier one."
            )
        detection.refuse_remains(store, folder, names)


FORMAT = OrbaxFormat()


def _step(store: Store, folder: str, names: list[str]) -> _Step:
    if STEP_INDEX not in names:
        return _Step()
    return source_files.json_at(store, store.join(folder, STEP_INDEX), _Step, "the index of a step")


def _is_unfinished(store: Store, folder: str, names: list[str]) -> bool:
    return (
        detection.is_unfinished(store, folder, names)
        or _step(store, folder, names).commit_timestamp_nsecs is None
    )


def _read(store: Store, is_tree: bool, folder: str, found: ForeignIndex) -> ForeignCheckpoint:
    names, index = store.names(folder), found.sources[0].path
    step, opened = _step(store, folder, names), open_folder(store, folder, index, found)
    files = opened.files
    with diagnose.reading(folder):
        if is_tree:
            found.body.root = tree_reader.add(found, opened, "")
        else:
            found.body.root = _add_items(found, step, opened)
        if isinstance(step.custom_metadata, dict):
            found.body.metadata = describe(step.custom_metadata, found.body)
    stored = ForeignCheckpoint(folder, NAME, found, checksummed=False)
    stored.is_one_object = is_tree or set(_items(files)) == {DEFAULT}
    if number := re.search(r"[0-9]{1,18}\Z", folder):
        stored.head.step = int(number[0])
    stored.head.time = min(max(step.commit_timestamp_nsecs or 0, 0), 1 << 62) / 1e9
    metrics = step.metrics
    if f"{_METRICS}/{_METRICS}" in files:
        metrics = source_files.json_at(store, f"{folder}/{_METRICS}/{_METRICS}", object, "JSON")
    if isinstance(metrics, dict):
        stored.head.metrics = {
            k: float(v) for k, v in metrics.items() if isinstance(v, int | float) and abs(v) < 1e300
        }
    return stored


def _items(files: list[str]) -> list[str]:
    """Return the names of a step's items, except for the manager's metrics."""
    items = list(dict.fromkeys(name.partition("/")[0] for name in files if "/" in name))
    if f"{_METRICS}/{_METRICS}" in files:
        items.remove(_METRICS)
    return items


def _add_items(found: ForeignIndex, step: _Step, folder: Folder) -> Entry:
    """Add each item of a step to the graph, and return the entry that holds them all."""
    items = _items(folder.files)
    expected = step.item_handlers if isinstance(step.item_handlers, dict) else {}
    # Without an index, only its folder shows that an item was saved.
    if step.item_handlers is None:
        folders = set(folder.names).difference(folder.files)
        expected = dict.fromkeys(name for name in folders if not name.startswith("."))
    if lacking := sorted(expected.keys() - {*items, _METRICS}):
        raise diagnose.MalformedError(f"it lacks its item {lacking[0]!r}")
    leaves: list[tuple[tree_nodes.Keys, Entry]] = []
    for item in items:
        keys = () if items == [DEFAULT] else (item,)
        path, own = tree_nodes.spelled(keys), folder.below(item)
        if detection.is_tree_item(own.store, own.path):
            leaves.append((keys, tree_reader.add(found, own, path)))
        elif texts := [name for name in detection.JSON_FILES if name in own.files]:
            value = own.json(texts[0], object, "JSON")
            leaves.append((keys, describe(value, found.body)))
        else:
            leaves.append(
                (keys, Atom(UNREADABLE, f"{own.shown} is an item that is neither a tree nor JSON"))
            )
    return tree_nodes.unflatten(found.body.nodes, leaves)
