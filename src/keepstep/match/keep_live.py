"""Implements `keep_live=`, which keeps some live values and skips the saved ones."""

from keepstep.graph.capture import Capture
from keepstep.manifest import rng_record
from keepstep.manifest.patterns import may_lie_under
from keepstep.manifest.saved import DONE, Edge
from keepstep.manifest.schema import ArrayRef
from keepstep.match import mismatch
from keepstep.match.match_state import MatchState
from keepstep.match.mismatch import Problem
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import DeferredWarning


def keep(m: MatchState, obj: object, edge: Edge | None, path: str) -> None:
    """Skip a live object and its saved values. Its parameters keep their optimizer state too."""
    m.settled.append(path)
    _discard_saved(m, edge)
    capture = Capture(listing=True, is_part=True)
    capture.walk(obj)
    m.plan.runs_user_code = True
    m.ledger.kept.update(capture.ids())
    m.arrays.kept.update(dict.fromkeys(capture.identities(), path))


def _discard_saved(m: MatchState, edge: Edge | None) -> None:
    if edge is not None:
        m.claims.mark(edge, DONE)
        below = m.graph.reach(m.graph.at(edge))
        m.ledger.skipped_arrays.update(entry.index for entry in below if type(entry) is ArrayRef)


def finish(m: MatchState) -> None:
    """Complete `keep_live=` after the first walk.

    It skips the kept saved values that have no live object, records a mismatch for a kept array
    that is tied to a restored one, and warns about patterns that matched nothing.
    """
    waiting = []
    for edge, path, _ in list(m.claims.unclaimed(m.graph)):
        if m.is_kept_live(path):
            _discard_saved(m, edge)
        else:
            waiting.append(path)
    for index, node in enumerate(m.graph.nodes):
        state = None if node.owners is None else m.graph.child(index, "state")
        for owner in node.owners or ():
            if state is not None and owner.slots and owner.array in m.ledger.skipped_arrays:
                _discard_saved(
                    m, route[-1] if (route := m.graph.route(owner.slots, state)) else None
                )
    for identity, path in m.arrays.kept.items():
        if (pair := m.arrays.pairs.get(identity)) is not None and pair.result is pair.obj:
            m.problems.append(Problem(path, f"is tied to {pair.path}", mismatch.KEEP_BOTH))
    idle = [
        text
        for text in m.rules.kept.texts
        if text not in m.patterns_used
        and not _keeps_global_rngs(m, text)
        and len(m.rules.kept.covering(text.strip("/"))) == 1
        and not any(may_lie_under(text, path) for path in waiting)
    ]
    if idle:
        m.plan.warnings.append(
            DeferredWarning(
                "pattern-unmatched",
                lambda idle: (
                    f"Nothing matches keep_live's {listed(idle)}, so nothing was kept for it. "
                    "keepstep.list_objects shows the paths."
                ),
                paths=idle,
            )
        )


def _keeps_global_rngs(m: MatchState, pattern: str) -> bool:
    """Whether a pattern names the global RNG states, and no `RandomState` overwrites them."""
    return pattern.strip("/") == rng_record.NAME and not any(
        getattr(load.adapter, "name", "") == "RandomState" for load in m.plan.loads
    )
