"""Judging a finished match: whether it may be applied, and what the user should hear of it."""

from keepstep.errors import listed
from keepstep.graph import live, registry, values
from keepstep.graph.adapter import ArrayAdapter, ContainerAdapter
from keepstep.manifest import paths
from keepstep.manifest.saved import ROOT, Holds
from keepstep.match import report
from keepstep.match.state import MatchState


def check(m: MatchState, source: str, root: object = None) -> None:
    """Raise one `MismatchError` for everything that stands in the way."""
    missing = [entry for entry in m.missing if entry.required]
    wrong_names = _wrong_names(m, root) if missing else ""
    if m.rules.partial and not wrong_names:
        missing = []
    if m.problems or missing:
        saved = {path: report.describe(m.graph, e) for path, e in m.claims.pending(m.graph)}
        raise report.mismatch(source, m.problems, missing, saved, wrong_names)


def _wrong_names(m: MatchState, root: object) -> str:
    """Spot an object that found none of its arrays, while saved ones lie wholly unclaimed."""
    adapter, root = registry.resolve(root, "")
    if not isinstance(adapter, ContainerAdapter) or adapter.kind != "checkpoint":
        return ""
    _, names, _ = values.split(adapter.children(root), adapter.kind, "")

    def top(path: str) -> str:
        name = path.partition("/")[0]
        return name if name in names else ""

    lost = {top(entry.path) for entry in m.missing if entry.identity is not None}
    lost -= {top(pair.path) for pair in m.arrays.pairs.values()}
    lost = {name for name in lost if not m.rules.leaves_alone(name)}
    unclaimed = [
        path
        for edge, path, above in m.claims.unclaimed(m.graph)
        if len(above) <= 1 and Holds.ARRAYS in m.graph.holds(m.graph.at(edge))
    ]
    if not (lost and unclaimed):
        return ""
    node = m.graph.node(m.graph.at(ROOT))
    saved = paths.segments_of(node) if node else []
    return (
        f"Nothing in {listed(sorted(lost))} was saved, and nothing live takes {listed(unclaimed)}, "
        f"so a name is probably wrong. Live names: {listed(names, 20) or 'none'}. "
        f"Saved names: {listed(saved, 20)}."
    )


def reject(m: MatchState) -> None:
    """Keep late objects that did not fit out of later scans."""
    faulty = [p.path for p in m.problems] + [entry.path for entry in m.missing if entry.required]
    candidates = m.arrivals | {
        found.path: found.obj for found in m.containers if found.path in m.optimizers
    }
    for path, obj in candidates.items():
        if any(paths.is_under(fault, path) for fault in faulty):
            m.ledger.rejected[path] = id(obj)


def note_hollow(m: MatchState) -> None:
    """Warn of arrays that are left without values in a model that is being materialised."""
    if not m.arrays.hollow:
        return
    left = [entry.path for entry in m.missing if entry.identity in m.arrays.hollow_unpaired]
    for obj, _, path in m.containers:
        adapter, _ = registry.resolve(obj, path)
        if isinstance(adapter, ContainerAdapter):
            left += [paths.join(path, name) for name in adapter.untracked_hollow(obj)]
    if left:
        m.plan.warnings.append(
            f"These were not saved, so they are still abstract, or on the meta device: "
            f"{listed(left)}. Give them values before using the model."
        )


def note_too_late(m: MatchState, saving: bool) -> None:
    """Warn where a scan delivers to objects that look as if they have been used already."""
    weights = {path: obj for obj, path, _ in m.arrays.weights}
    trained = [
        path
        for path, obj in weights.items()
        if isinstance(adapter := registry.resolve(obj, path)[0], ArrayAdapter)
        and adapter.has_gradient(obj)
    ]
    holders = (
        {path for obj, _, path in m.containers if isinstance(obj, dict | list)} if saving else ()
    )
    data = [
        path
        for path, obj in m.arrivals.items()
        if path.rpartition("/")[0] in holders and Holds.OBJECTS not in live.holds(obj, path)
    ]
    if late := trained + data:
        m.plan.warnings.append(
            f"These get their saved values only now, and may have been used or changed before: "
            f"{listed(late)}. Create them before the restore, or call run_restore_ops() on its "
            "status straight after creating them."
        )
