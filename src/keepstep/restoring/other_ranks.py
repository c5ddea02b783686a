"""Settles the saved values that this rank has left unclaimed, but that another rank restores.

After a change of world size, each rank is offered what any rank saved, such as all the stages of a
pipeline. A value stays pending only if it is pending on all ranks.
"""

from typing import Any

import xxhash

from keepstep.manifest import paths
from keepstep.manifest.saved import DONE, OPEN, Edge
from keepstep.manifest.schema import NodeRef
from keepstep.match.ledger import Unclaimed
from keepstep.match.match_state import MatchState
from keepstep.ranks.rendezvous import Answer
from keepstep.restoring.fetch import CheckpointFetch


def settle(m: MatchState, fetch: CheckpointFetch) -> None:
    """On all ranks, after the match: mark as claimed whatever any of them has claimed."""
    graph, claims, rendezvous = m.graph, m.claims, fetch.rendezvous
    if rendezvous is None or rendezvous.size in (1, len(fetch.stored.body.ranks)):
        return
    mine = [_hash(path) for path, _ in claims.pending(graph)]
    everywhere = set(rendezvous.round("comparing claims", mine, _intersect)[0])
    stack, seen = list(claims.unclaimed(graph)), set[Edge]()
    while stack:
        edge, path, above = here = stack.pop()
        left = [_hash(below) in everywhere for below, _ in here.values(graph)]
        if not any(left):
            claims.mark(edge, DONE)
        elif not all(left) and type(entry := graph.at(edge)) is NodeRef and edge not in seen:
            seen.add(edge)
            claims.mark(edge, OPEN)
            stack += [
                Unclaimed(Edge(entry.index, at), paths.join(path, segment), (*above, entry.index))
                for segment, at in graph.positions(entry.index).items()
            ]


def _hash(path: str) -> int:
    return xxhash.xxh3_64_intdigest(path.encode(errors="replace"))


def _intersect(hashes: list[Any]) -> Answer:
    return Answer(list(set(hashes[0]).intersection(*hashes[1:])))
