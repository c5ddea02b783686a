"""Seeing another library's checkpoint as whoever opens it means it.

A model's folder is its weights, or has those as one of its parts. A file that holds one object is
that object, or has it under the name that the caller tracks it by.
"""

from collections.abc import Callable, Mapping

from keepstep.formats.opened import EVERYTHING, MODEL, OpenCheckpoint
from keepstep.graph import registry
from keepstep.graph.adapter import ContainerAdapter, base_of
from keepstep.graph.capture import Capture
from keepstep.match.rules import Rules

# Is given a checkpoint as its format opens it. Returns that, or closes it and returns another.
Viewer = Callable[[OpenCheckpoint], OpenCheckpoint]


def as_it_is(stored: OpenCheckpoint) -> OpenCheckpoint:
    """For whoever wants only a folder's weights."""
    return stored


def with_all_parts(stored: OpenCheckpoint) -> OpenCheckpoint:
    """For whoever wants all that there is."""
    return _whole(stored) if stored.other_parts else stored


def for_path(select: str) -> Viewer:
    """For a path, which may name a part and no weights."""
    path = select.strip("/")

    def view(stored: OpenCheckpoint) -> OpenCheckpoint:
        is_part = path.partition("/")[0] in (EVERYTHING, MODEL, *stored.other_parts)
        return _whole(stored) if is_part and stored.graph.route(path) is None else stored

    return view


def for_objects(root: object, rules: Rules) -> Viewer:
    """For live objects. What they would find as the checkpoint is, they still do."""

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
    if stored.open_whole is None:
        return stored
    stored.close()
    return stored.open_whole()


def _names_that_find_nothing(root: object, rules: Rules, stored: OpenCheckpoint) -> set[str]:
    """The names under which live objects look for arrays, unless any of them finds one."""
    adapter, obj = registry.resolve(root, "")
    if not isinstance(adapter, ContainerAdapter) or adapter.kind not in ("checkpoint", "dict"):
        return set()
    takes_root = isinstance(rules.rename, Mapping) and "" in rules.rename.values()
    if takes_root or base_of(adapter, obj) is not None:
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
