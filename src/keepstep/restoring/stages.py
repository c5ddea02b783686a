"""Restores a model whose layers are divided among the ranks in another way than at the save.

After a change of world size, each rank is offered what any rank saved, such as all the stages of a
pipeline. On the same world size it is offered only its own values, unless the ranks find that the
stages have moved. A value then stays pending only if it is pending on all ranks.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate, chain
from typing import Any

import xxhash

from keepstep.graph import live
from keepstep.graph.adapter import ArrayAdapter, HasViews, RefusedError
from keepstep.manifest import paths, ranks
from keepstep.manifest.saved import DONE, OPEN, ROOT, Edge, SavedGraph
from keepstep.manifest.schema import ArrayRef, Entry, NodeRef
from keepstep.match.ledger import Unclaimed
from keepstep.match.match_state import MatchState
from keepstep.ranks.rendezvous import Answer
from keepstep.restoring.fetch import CheckpointFetch
from keepstep.runtime.errors import UnsupportedError


class StagesMovedError(Exception):
    """Raised on all ranks to repeat the match, with everything that any rank has saved.

    Attributes:
        divided: The paths of the objects that now share one saved state dict with other ranks.
    """

    def __init__(self, divided: set[str]) -> None:
        self.divided = divided


def check_unmoved(m: MatchState, fetch: CheckpointFetch) -> None:
    """On all ranks, after the first match: raise `StagesMovedError` if the stages have moved.

    They have if a rank lacks an array that another rank saved, or if every rank leaves an array
    that another rank restores.
    """
    if (rendezvous := fetch.rendezvous) is None or rendezvous.size == 1:
        return
    lacking, surplus = _compare_state_dicts(m)
    left = set().union(*surplus.values())
    if rendezvous.size == len(fetch.stored.body.ranks):
        lacking |= {_hash(one.path) for one in m.missing if one.identity is not None}
        left |= _hashes(m.claims.pending(m.graph))
    else:
        lacking = set()  # This rank has already been offered everything.
    left_by_rank: list[set[int]] = []

    def unite(sent: list[Any]) -> Answer:
        left_by_rank.extend(set(theirs) for _, theirs in sent)
        all_left = set().union(*left_by_rank) if all(left_by_rank) else ()
        return Answer([list({*chain.from_iterable(one for one, _ in sent)}), list(all_left)])

    def decide(sent: list[Any]) -> Answer:
        taken = {*chain.from_iterable(theirs for _, theirs in sent)}
        is_divided = all(theirs & taken for theirs in left_by_rank)
        return Answer([is_divided or any(has for has, _ in sent), list(taken)])

    all_lacking, all_left = rendezvous.round("comparing stages", [[*lacking], [*left]], unite)[0]
    if not (all_lacking or all_left):
        return
    saved = [path for path, entry in m.graph.walk(m.graph.at(ROOT)) if type(entry) is ArrayRef]
    with_parents = {above for path in saved for above in accumulate(path.split("/"), paths.join)}
    mine = (
        not set(map(_hash, with_parents)).isdisjoint(all_lacking),
        [*(set(map(_hash, saved)) - left).intersection(all_left)],
    )
    has_moved, taken = rendezvous.round("comparing stages again", mine, decide)[0]
    if has_moved:
        raise StagesMovedError({path for path, own in surplus.items() if not own.isdisjoint(taken)})


def _compare_state_dicts(m: MatchState) -> tuple[set[int], dict[str, set[int]]]:
    """Compare the live and the saved keys of each object whose state dict is a model's variables.

    Returns:
        The hashes of the live keys' paths that were not saved. And by each object's path, the
        hashes of the saved arrays' paths that it has no key for.
    """
    lacking, surplus = set[int](), {}
    for load in m.plan.loads:
        if not (isinstance(own := load.old, dict) and own):
            continue
        route = m.graph.route(load.path)
        if not route or type(entry := m.graph.at(route[-1])) is not NodeRef:
            continue
        node = m.graph.nodes[entry.index]
        if node.kind != "object" or {ranks.SPLIT, ranks.SCOPE} & {*(node.info or ())}:
            continue
        saved = dict(zip(node.keys or (), node.values, strict=False))
        unsaved = [key for key in own if type(key) is str and key not in saved]
        unused = saved.keys() - {*own, *paths.ADDED, paths.PARAMETER_VALUES}
        if (unsaved or unused) and (_had_weights(m, entry) or _has_variables(m, own, load.path)):
            lacking |= {_hash(paths.join(load.path, paths.spell(key))) for key in unsaved}
            below = (m.graph.walk(saved[k], paths.join(load.path, paths.spell(k))) for k in unused)
            surplus[load.path] = _hashes(chain.from_iterable(below))
    return lacking, surplus


def _had_weights(m: MatchState, saved: NodeRef) -> bool:
    """Whether the save recorded that a state dict had weights, which may have been copies."""
    arrays = (entry.index for entry in m.graph.reach(saved) if type(entry) is ArrayRef)
    return any(m.graph.arrays[index].needs_mark for index in arrays)


def _has_variables(m: MatchState, state: dict[Any, object], path: str) -> bool:
    """Whether a state dict has any array of a model or an optimizer.

    The keys of other state, such as a cache, may change without any stage having moved.
    """
    known = m.views.in_models
    # The live state is only replaced, so it may hold what no save could.
    with contextlib.suppress(RefusedError, UnsupportedError):
        for adapter, obj in live.survey(state, path):
            if isinstance(adapter, HasViews) and adapter not in known:
                known[adapter] = adapter.variables_in_process()
            if isinstance(adapter, ArrayAdapter):
                view = adapter.view(obj)
                if view.role or view.is_sharded or view.identity in known.get(adapter, ()):
                    return True
    return False


def settle(m: MatchState, fetch: CheckpointFetch, *, has_moved: bool) -> None:
    """On all ranks, after the match: mark as claimed whatever any of them has claimed."""
    graph, claims, rendezvous = m.graph, m.claims, fetch.rendezvous
    if rendezvous is None or rendezvous.size == 1:
        return
    if rendezvous.size == len(fetch.stored.body.ranks) and not has_moved:
        return
    mine = [_hash(path) for path, _ in claims.pending(graph)]
    everywhere = set(rendezvous.round("comparing claims", mine, _intersect)[0])
    stack, seen = list(claims.unclaimed(graph)), set[Edge]()
    groups = _parameter_groups(graph)
    seen.update(groups)  # A group stays pending as a whole.
    while stack:
        edge, path, above = here = stack.pop()
        below = groups.get(edge) or [below for below, _ in here.values(graph)]
        left = [_hash(one) in everywhere for one in below]
        if not any(left):
            claims.mark(edge, DONE)
        elif not all(left) and type(entry := graph.at(edge)) is NodeRef and edge not in seen:
            seen.add(edge)
            claims.mark(edge, OPEN)
            stack += [
                Unclaimed(Edge(entry.index, at), paths.join(path, segment), (*above, entry.index))
                for segment, at in graph.positions(entry.index).items()
            ]


def _parameter_groups(graph: SavedGraph) -> dict[Edge, list[str]]:
    """Return the paths of the parameters in each of the optimizers' groups.

    These identify a group across ranks. Its position does not, since each rank lists its own first.
    """
    found = defaultdict(list)
    for index, node in enumerate(graph.nodes):
        edge = graph.child(index, "param_groups") if node.owners else None
        if edge is not None and type(groups := graph.at(edge)) is NodeRef:
            for owner in node.owners or ():
                if owner.array is not None:
                    path = ranks.base_key(graph.arrays[owner.array].key)
                    found[Edge(groups.index, owner.group)].append(path)
    return found


def _hashes(leaves: Iterable[tuple[str, Entry]]) -> set[int]:
    return {_hash(path) for path, entry in leaves if type(entry) is ArrayRef}


def _hash(path: str) -> int:
    return xxhash.xxh3_64_intdigest(path.encode(errors="replace"))


def _intersect(hashes: list[Any]) -> Answer:
    return Answer(list(set(hashes[0]).intersection(*hashes[1:])))
