"""Chooses the few saved graphs that every rank must read after a change of world size.

A rank's view depends on what any saved rank had, and on where the saved ranks differed. Most
graphs add nothing to either: they have the structure of an earlier one, and differ from it only
where others do too, as in their RNG states. So the ranks divide the graphs among themselves, and
each graph is read once to find out whether it matters.
"""

from itertools import chain
from operator import itemgetter

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.manifest import codec
from keepstep.manifest.ranks import SCOPE
from keepstep.manifest.schema import ArrayRef, Body, NodeRef
from keepstep.ranks.rendezvous import Answer, Rendezvous

# A saved rank, a checksum of its graph's structure, and a `uint64` hash of each of its entries.
_Outline = tuple[int, str, bytes]


def representatives(
    stored: OpenCheckpoint, rendezvous: Rendezvous, *, has_moved: bool = False
) -> set[int] | None:
    """Return saved ranks whose graphs together show every difference. All ranks call this.

    Returns `None` if all saved ranks had the same graph, or if each rank needs only its own. That
    is so on the same world size, unless `has_moved` says that the pipeline stages have moved.
    """
    saved = stored.body.ranks
    if (len(saved) == rendezvous.size and not has_moved) or not any(saved):
        return None
    share = range(rendezvous.rank, len(saved), rendezvous.size)
    outlines = [_outline(rank, stored.rank_body(rank)) for rank in share]
    return set(rendezvous.round("comparing the saved ranks", outlines, _choose)[0])


def _outline(rank: int, body: Body) -> _Outline:
    encode = msgspec.json.encode
    lists = [[body.root], *(node.values for node in body.nodes)]
    entries = [entry for values in lists for entry in values]
    structure = (
        [
            (node.kind, len(node.values), node.keys, node.owners, (node.info or {}).get(SCOPE))
            for node in body.nodes
        ],
        [entry if type(entry) is NodeRef else type(entry) is ArrayRef for entry in entries],
    )
    hashes = np.array([xxhash.xxh3_64_intdigest(encode(entry)) for entry in entries], np.uint64)
    return rank, codec.checksum(encode(structure)), hashes.tobytes()


def _choose(sent: list[list[_Outline]]) -> Answer:
    """Choose the first graph of each structure, and the first to differ from it at each entry."""
    chosen = []
    known: dict[str, tuple[NDArray[np.uint64], NDArray[np.bool_]]] = {}
    for rank, structure, raw in sorted(chain.from_iterable(sent), key=itemgetter(0)):
        hashes = np.frombuffer(raw, np.uint64)
        if structure not in known:
            known[structure] = hashes, np.ones(len(hashes), bool)
            chosen.append(rank)
            continue
        first, are_equal = known[structure]
        if (are_equal & (hashes != first)).any():
            are_equal &= hashes == first
            chosen.append(rank)
    return Answer(chosen)
