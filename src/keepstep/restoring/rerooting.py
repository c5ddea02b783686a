"""Chooses the root of another library's checkpoint to fit what the caller asks for.

A model's folder can be read as just its weights, or as a tree with the weights as one of its parts.
A file that holds one object can be read as that object, or as a tree that has it under the name
that the caller tracks it by.
"""

from collections.abc import Callable, Mapping

from keepstep.formats.open_checkpoint import EVERYTHING, MODEL, OpenCheckpoint
from keepstep.graph import registry
from keepstep.graph.adapter import ContainerAdapter, extended_root
from keepstep.graph.capture import Capture
from keepstep.match.rules import Rules

# Takes a checkpoint as its format opened it, and returns it, or closes it and returns another.
Reroot = Callable[[OpenCheckpoint], OpenCheckpoint]


def unchanged_root(stored: OpenCheckpoint) -> OpenCheckpoint:
    """Keep the root that the format chose, which for a model's folder is its weights."""
    return stored


def with_all_parts(stored: OpenCheckpoint) -> OpenCheckpoint:
    """Present a model's folder as a tree of all its parts."""
    return _whole(stored) if stored.other_parts else stored


def for_path(select: str) -> Reroot:
    """Return the `Reroot` for loading the path `select`.

    It presents a model's folder as a tree of all its parts if `select` starts with the name of a
    part, and is not also a path in the weights.
    """
    path = select.strip("/")

    def view(stored: OpenCheckpoint) -> OpenCheckpoint:
        is_part = path.partition("/")[0] in (EVERYTHING, MODEL, *stored.other_parts)
        return _whole(stored) if is_part and stored.graph.route(path) is None else stored

    return view


def for_objects(root: object, rules: Rules) -> Reroot:
    """Return the `Reroot` for restoring into `root`.

    It changes the checkpoint's root only if none of the live arrays would be found otherwise.
    """

    def view(stored: OpenCheckpoint) -> OpenCheckpoint:
        if stored.open_whole is None and not stored.is_one_object:
            return stored
        names = _names_that_find_nothing(root, rules, stored)
        if stored.open_whole is not None:
            return stored if names.isdisjoint((MODEL, *stored.other_parts)) else _whole(stored)
        if MODEL in names or len(names) == 1:
            stored.put_under(MODEL if MODEL in names else names.pop())
        return stored

    return view


def _whole(stored: OpenCheckpoint) -> OpenCheckpoint:
    """Reopen a checkpoint that was opened as just a model's weights with its other parts too.

    Those are the folder's other files, such as a trainer's. Any other checkpoint is returned as it
    is.
    """
    if stored.open_whole is None:
        return stored
    stored.close()
    return stored.open_whole()


def _names_that_find_nothing(root: object, rules: Rules, stored: OpenCheckpoint) -> set[str]:
    """Return the live objects' top-level names if none of their arrays was saved.

    If any live array is found in the checkpoint as it is, return an empty set.
    """
    adapter, obj = registry.resolve(root, "")
    if not isinstance(adapter, ContainerAdapter) or adapter.kind not in ("checkpoint", "dict"):
        return set()
    takes_root = isinstance(rules.rename, Mapping) and "" in rules.rename.values()
    if takes_root or extended_root(adapter, obj) is not None:
        return set()
    capture = Capture(listing=True)
    capture.walk(root)
    wanted = [rules.whole_saved_path(info.key) for info in capture.arrays]
    if any(stored.graph.route(path) is not None for path in wanted):
        return set()
    names = {path.partition("/")[0] for path in wanted}
    # A new optimizer has no arrays yet, and nor has a model that is not built.
    others = (rules.whole_saved_path(holder.path) for holder in capture.holders)
    return names | {MODEL, *stored.other_parts}.intersection(others)
