"""Restores the parameters that only an optimizer holds, such as float32 master weights."""

import re
from collections.abc import Sequence, Set

from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter
from keepstep.manifest import paths
from keepstep.manifest.saved import DONE, OPEN, Edge
from keepstep.manifest.schema import NodeRef
from keepstep.match import mismatch
from keepstep.match.match_state import MatchState, Visit
from keepstep.match.parameter_pairing import Param
from keepstep.runtime.warnings import DeferredWarning

_POSITION = re.compile("[0-9]{1,9}")


def saved_in(m: MatchState, optimizer: int) -> dict[int, Edge]:
    """Return the edges of the parameter values in an optimizer's node, by parameter position."""
    edge = m.graph.child(optimizer, paths.PARAMETER_VALUES)
    if edge is None or type(entry := m.graph.at(edge)) is not NodeRef:
        return {}
    m.claims.mark(edge, OPEN)
    m.reserved.add(edge)  # Leave it out of what `load_state_dict` is given.
    keys = enumerate(m.graph.nodes[entry.index].keys or ())
    return {
        int(str(key)): Edge(entry.index, at) for at, key in keys if _POSITION.fullmatch(str(key))
    }


def by_owner(m: MatchState, optimizer: int) -> dict[int, Edge]:
    """Like `saved_in`, but keyed by the position of the parameter's `Owner` record.

    The two positions can differ after pending values were carried over, or ranks were merged.
    """
    saved, owners = saved_in(m, optimizer), m.graph.nodes[optimizer].owners or ()
    by_array = {m.graph.array_at(edge): edge for edge in saved.values()}
    # A parameter that consists of several arrays, such as a sparse one, has only its position.
    found = {at: edge for at, edge in saved.items() if m.graph.array_at(edge) is None}
    return found | {
        at: by_array[owner.array]
        for at, owner in enumerate(owners)
        if owner.array is not None and owner.array in by_array
    }


def report_unsaved(
    m: MatchState, params: list[Param], optimizer: int, saved: Set[int], path: str
) -> None:
    """Warn about parameters that only an optimizer holds, if the checkpoint lacks their values."""
    node = m.graph.nodes[optimizer]
    lacking = [
        str(position)
        for position, param in enumerate(params)
        if param.owner is not None
        and param.owner not in saved
        and (node.owners or [])[param.owner].array is None
        and not (param.path or param.kept or m.views.reaches(param.view.base))
    ]
    is_native = "class" in (node.info or ())
    # A module that makes its own state dict may hold them in another form.
    if not (lacking and is_native) or any(load.adapter.kind == "module" for load in m.plan.loads):
        return
    if any(info.role for info in m.graph.arrays):
        m.plan.warnings.append(
            DeferredWarning(
                "state-not-saved", mismatch.no_parameter_values(path, lacking), paths=[path]
            )
        )
    else:  # The model is restored from elsewhere.
        m.skip_unsaved(paths.join(path, paths.PARAMETER_VALUES))


def path_of(optimizer: str, position: int) -> str:
    """Return the live path of the value of an optimizer's parameter."""
    return f"{paths.join(optimizer, paths.PARAMETER_VALUES)}/{position}"


def match(m: MatchState, visit: Visit, param: object, edge: Edge, path: str) -> None:
    """Plan to fill a parameter, unless a tracked object holds it and has restored or kept it."""
    adapter, obj = registry.resolve(param, path)
    identity = adapter.view(obj).identity if isinstance(adapter, ArrayAdapter) else None
    is_kept = id(obj) in m.ledger.kept or identity in m.arrays.kept
    if (
        is_kept
        or identity in m.arrays.pairs
        or m.ledger.saved_array(obj)
        or m.keeps_live_value(path)
    ):
        m.claims.mark(edge, DONE)
    else:
        visit(param, edge, path, True)


def match_by_position(
    m: MatchState, visit: Visit, params: Sequence[object], optimizer: int, path: str
) -> None:
    """Restore the parameter values of an optimizer that loads a plain `state_dict`."""
    for position, edge in saved_in(m, optimizer).items():
        if position < len(params):
            match(m, visit, params[position], edge, path_of(path, position))
