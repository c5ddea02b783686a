"""Rank 0's side of planning a distributed save: it lists all arrays and assigns their writers.

The work grows with the world size and the number of distinct arrays, but not with the number of
shards.
"""

import heapq
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keepstep.manifest import codec, ranks
from keepstep.manifest.saved import size_of
from keepstep.manifest.schema import ArrayInfo
from keepstep.ranks.rendezvous import Answer
from keepstep.runtime.errors import UnsupportedError, listed

# These replace the content hash for arrays that are declared to be distributed.
SHARDED, MARKED, REPLICA = "sharded", "marked", "replica"
_TINY_BYTES = 16
# Two numbers about an array's shards: their element count, and the sum of their hashes.
_Totals = NDArray[np.uint64]


class Signature(NamedTuple):
    """Identifies an array across ranks. Arrays with equal signatures are stored once.

    Attributes:
        fields: The fields of the array's `ArrayInfo`.
        content: A hash of the array's bytes, or else `SHARDED`, `MARKED` or `REPLICA`.
        mesh: For a sharded array that only some ranks hold, a string that identifies those ranks.
        repeat: A counter that distinguishes otherwise equal arrays on the same rank.
    """

    fields: tuple[Any, ...]
    content: str
    mesh: str
    repeat: int

    @classmethod
    def of(cls, sent: Any) -> "Signature":
        """Rebuild a signature from its serialized form in a message."""
        (key, dtype, shape, *rest), *others = sent
        return cls((key, dtype, tuple(shape), *rest), *others)


class RankArrays(NamedTuple):
    """A rank's report on its arrays, relative to the signatures of rank 0's arrays.

    Attributes:
        extras: The signatures of this rank's arrays that rank 0 does not have.
        lacking: The positions of rank 0's arrays that this rank does not have.
        totals: Two `uint64`s for each of rank 0's arrays and then each of the extras. They are the
            element count and the sum of the hashes of the shards that this rank would write.
    """

    extras: list[Signature]
    lacking: list[int]
    totals: bytes


class WriterAssignment:
    """Merges the ranks' reports into one list of arrays, and chooses a writer for each array.

    `first` has the signatures of rank 0's arrays. The arrays that a rank has and rank 0 lacks are
    that rank's *extras*.
    """

    def __init__(self, first: list[Signature]) -> None:
        self.arrays = [ArrayInfo(*signature.fields) for signature in first]
        self._signatures = list(first)

    def decide(self, reports: list[Any]) -> Answer:
        """Merge the `RankArrays` of all ranks, and tell each rank what to write.

        Each rank receives three lists: the indices of its extras in the merged list of arrays, the
        indices of the whole arrays that it must write, and the positions of those of its extras
        whose shards it must not write. The common answer is whether any array is marked.
        """
        count = len(self._signatures)
        totals, more = np.zeros((count, 2), np.uint64), dict[Signature, _Totals]()
        absent: dict[int, set[int]] = {}
        holders: dict[Signature, list[int]] = {}
        extras = [list(map(Signature.of, sent)) for sent, _, _ in reports]
        for rank, (_, lacking, raw) in enumerate(reports):
            own = np.frombuffer(raw, np.uint64).reshape(-1, 2)
            totals += own[:count]
            for at in lacking:
                absent.setdefault(at, set()).add(rank)
            for signature, total in zip(extras[rank], own[count:], strict=True):
                holders.setdefault(signature, []).append(rank)
                more[signature] = more.get(signature, np.uint64(0)) + total
        first = dict(zip(self._signatures, totals, strict=True))
        _check_shards(first | more)
        places, repeated = self._add(first, more, holders)
        some = {at: sorted(set(range(len(reports))) - without) for at, without in absent.items()}
        some |= {places[s]: held for s, held in holders.items() if s not in repeated}
        each = [
            ([places[s] for s in own], whole, [at for at, s in enumerate(own) if s in repeated])
            for own, whole in zip(extras, self._assign(some, len(reports)), strict=True)
        ]
        return Answer(any(s.content == MARKED for s in self._signatures), each)

    def _add(
        self,
        first: dict[Signature, _Totals],
        more: dict[Signature, _Totals],
        holders: dict[Signature, list[int]],
    ) -> tuple[dict[Signature, int], set[Signature]]:
        """Add the extras to `arrays`.

        Returns the index of each, and those that are duplicates. A duplicate equals an array that
        another mesh holds, and gets that array's index.
        """

        def across_meshes(signature: Signature, total: _Totals) -> object:
            return signature._replace(mesh=""), int(total[1])

        known = {
            across_meshes(s, total): at for at, (s, total) in enumerate(first.items()) if s.mesh
        }
        keys, places, repeated = {info.key for info in self.arrays}, {}, set()
        for signature, total in more.items():
            places[signature] = len(self.arrays)
            if signature.mesh:
                places[signature] = known.setdefault(
                    across_meshes(signature, total), len(self.arrays)
                )
            if places[signature] < len(self.arrays):
                repeated.add(signature)
                continue
            info = ArrayInfo(*signature.fields)
            if info.key in keys:
                info.key = ranks.variant_key(info.key, holders[signature][0])
            keys.add(info.key)
            self.arrays.append(info)
            self._signatures.append(signature)
        codec.check_limits(arrays=len(self.arrays))
        return places, repeated

    def _assign(self, holders: dict[int, list[int]], size: int) -> list[list[int]]:
        """Assign each unsharded array to the least loaded of the ranks that hold it.

        `holders` lists the ranks of each array that not all `size` ranks hold. Returns each rank's
        array indices.
        """
        sizes = list(map(size_of, self.arrays))
        whole = [
            at
            for at, signature in enumerate(self._signatures)
            if signature.content not in (SHARDED, MARKED)
        ]
        # Frozen arrays go first, so that they keep their writer and incremental saves can reuse
        # their files.
        whole.sort(key=lambda at: (self.arrays[at].role != "frozen", -sizes[at]))
        assigned: list[list[int]] = [[] for _ in range(size)]
        # Every rank reads scalars such as Adam's steps, so they go into one rank's files.
        tiny = {at for at in whole if sizes[at] <= _TINY_BYTES and at not in holders}
        assigned[0] += sorted(tiny)
        whole = [at for at in whole if at not in tiny]
        queue = [(0, rank) for rank in range(size)]
        for at in (at for at in whole if at not in holders):
            load, rank = queue[0]
            heapq.heapreplace(queue, (load + sizes[at], rank))
            assigned[rank].append(at)
        loads = {rank: load for load, rank in queue}
        for at in (at for at in whole if at in holders):
            rank = min(holders[at], key=loads.__getitem__)
            loads[rank] += sizes[at]
            assigned[rank].append(at)
        return assigned


def _check_shards(totals: dict[Signature, _Totals]) -> None:
    """Raise unless the shards of each sharded array add up to its number of elements."""
    sharded = ((s.fields, total[0]) for s, total in totals.items() if s.content == SHARDED)
    if odd := [key for (key, _, shape, *_), volume in sharded if volume != prod(shape)]:
        raise UnsupportedError(
            f"The shards that the ranks hold do not make up {listed(odd)}. Save with all the "
            "ranks of its mesh."
        )
