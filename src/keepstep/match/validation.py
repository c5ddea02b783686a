"""Validates a finished match: raises if it must not be applied, and plans its warnings."""

import itertools

from keepstep.graph import live, registry, values
from keepstep.graph.adapter import ContainerAdapter, HasLazyArrays, Trainable
from keepstep.graph.capture import Capture
from keepstep.manifest import paths
from keepstep.manifest.saved import ROOT, Holds
from keepstep.manifest.schema import ArrayRef
from keepstep.match import mismatch, suggest
from keepstep.match.match_state import MatchState
from keepstep.match.mismatch import Problem
from keepstep.match.suggest import LayerOrder
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import DeferredWarning


def check(m: MatchState, source: str, root: object = None) -> None:
    """Raise one `MismatchError` that lists all problems, if there are any."""
    if unmarked := m.graph.unmarked_shards:
        used = {fill.array for fill in m.plan.fills} | {new.array for new in m.plan.new_arrays}
        used |= {pair.array for pair in m.arrays.pairs.values()}  # Those before `transform=`.
        paths_used = (path for array, path in unmarked.items() if array in used)
        m.problems += [Problem(path, mismatch.UNMARKED, mismatch.MARK) for path in paths_used]
    missing = [entry for entry in m.missing if entry.required]
    wrong_names = _wrong_names(m, root) if missing else ""
    if m.rules.partial and not wrong_names:
        missing = []
    if m.problems or missing:
        layer_order = _layer_order(m, root) if missing and root is not None else None
        raise mismatch.mismatch(
            source, m.problems, missing, _unclaimed(m), wrong_names, layer_order
        )


def _unclaimed(m: MatchState) -> dict[str, str]:
    return {path: mismatch.describe(m.graph, entry) for path, entry in m.claims.pending(m.graph)}


def _layer_order(m: MatchState, root: object) -> LayerOrder:
    capture = Capture(listing=True)
    capture.walk(root)
    saved = (found for found in m.graph.walk(m.graph.at(ROOT)) if type(found[1]) is ArrayRef)
    return LayerOrder(
        {info.key: mismatch.spec(info.dtype, info.shape) for info in capture.arrays},
        {path: mismatch.describe(m.graph, entry) for path, entry in saved},
    )


def _wrong_names(m: MatchState, root: object) -> str:
    """Return advice if a model matched no array while saved ones near it are unused, or `""`."""
    adapter, root = registry.resolve(root, "")
    if not isinstance(adapter, ContainerAdapter) or adapter.kind != "checkpoint":
        return ""
    _, names, _ = values.split(adapter.children(root), adapter.kind, "")
    lost = _without_any_array(m, names)
    with_arrays = {
        path: len(above)
        for edge, path, above in m.claims.unclaimed(m.graph)
        if lost and Holds.ARRAYS in m.graph.holds(m.graph.at(edge))
    }
    unclaimed = [
        path
        for path, depth in with_arrays.items()
        if depth <= 1 or any(_is_near(path, m.rules.whole_saved_path(model)) for model in lost)
    ]
    if with_arrays and not unclaimed:
        saved_values = _unclaimed(m)
        lost = {k: arrays for k, arrays in lost.items() if suggest.has_rename(arrays, saved_values)}
        unclaimed = list(with_arrays)
    if not (lost and unclaimed):
        return ""
    node = m.graph.node(m.graph.at(ROOT))
    saved = paths.segments_of(node) if node else []
    return (
        f"Nothing in {listed(sorted(lost))} was saved, and nothing live takes {listed(unclaimed)}, "
        f"so a name is probably wrong. Live names: {listed(names, 20) or 'none'}. "
        f"Saved names: {listed(saved, 20)}. If it is meant to start from scratch, pass it as "
        "keep_live=."
    )


def _without_any_array(m: MatchState, names: list[str]) -> dict[str, dict[str, str]]:
    """Find the top-level objects and models in which no array was matched.

    Map the path of each to its arrays' descriptions by path.
    """
    models = set(m.models) - {""}

    def owners(path: str) -> list[str]:
        top, *rest = path.split("/")
        above = itertools.accumulate(rest, paths.join, initial=top)
        return [top if top in names else "", *(each for each in above if each in models)]

    lost: dict[str, dict[str, str]] = {}
    for entry in m.missing:
        if entry.identity is not None and not m.rules.leaves_alone(entry.path):
            for owner in owners(entry.path):
                lost.setdefault(owner, {})[entry.path] = entry.what
    found = {owner for pair in m.arrays.pairs.values() for owner in owners(pair.path)}
    return {owner: arrays for owner, arrays in lost.items() if owner not in found}


def _is_near(path: str, model: str) -> bool:
    """Whether a saved path is under a model's path, or is its sibling."""
    return paths.is_under(path, model) or path.rpartition("/")[0] == model.rpartition("/")[0]


def reject(m: MatchState) -> None:
    """Record the new objects that did not fit, so that later passes do not raise for them again."""
    faulty = [p.path for p in m.problems] + [entry.path for entry in m.missing if entry.required]
    candidates = m.new_objects | {
        found.path: found.obj for found in m.containers if found.path in m.optimizers
    }
    for path, obj in candidates.items():
        if any(paths.is_under(fault, path) for fault in faulty):
            m.ledger.rejected[path] = id(obj)


def warn_of_abstract_arrays(m: MatchState) -> None:
    """Plan a warning about meta or abstract arrays that still have no data afterwards."""
    if not m.arrays.has_abstract:
        return
    left = [entry.path for entry in m.missing if entry.identity in m.arrays.unpaired_abstract]
    for obj, _, path in m.containers:
        adapter, _ = registry.resolve(obj, path)
        if isinstance(adapter, HasLazyArrays):
            left += [paths.join(path, name) for name in adapter.unsaved_abstract_arrays(obj)]
    if left:
        m.plan.warnings.append(
            DeferredWarning(
                "meta-tensors",
                lambda left: (
                    f"These were not saved, so they are still abstract, or on the meta device: "
                    f"{listed(left)}. Give them values before using the model."
                ),
                paths=left,
            )
        )


def warn_of_late_delivery(m: MatchState, saving: bool) -> None:
    """Warn about objects that get pending values after they seem to have been used."""
    weights = {path: obj for obj, path, _ in m.arrays.weights}
    trained = [
        path
        for path, obj in weights.items()
        if isinstance(adapter := registry.resolve(obj, path)[0], Trainable)
        and adapter.has_gradient(obj)
    ]
    holders = (
        {path for obj, _, path in m.containers if isinstance(obj, dict | list)} if saving else ()
    )
    data = [
        path
        for path, obj in m.new_objects.items()
        if path.rpartition("/")[0] in holders and Holds.OBJECTS not in live.holds(obj, path)
    ]
    if late := trained + data:
        m.plan.warnings.append(
            DeferredWarning(
                "restored-late",
                lambda late: (
                    "These get their saved values only now, and may have been used or changed "
                    f"before: {listed(late)}. Create them before the restore, or call "
                    "run_restore_ops() on its status straight after creating them."
                ),
                paths=late,
            )
        )
