"""Rank 0's part in sharing a save out: one list of the arrays of all ranks, and who writes each.

Its work grows with the number of ranks and of distinct arrays, and not with that of shards.
"""

import heapq
from math import prod
from typing import Any, NamedTuple

import numpy as np

from keepstep.manifest import codec, ranks
from keepstep.manifest.saved import size_of
from keepstep.manifest.schema import ArrayInfo
from keepstep.ranks.rendezvous import Answer
from keepstep.runtime.errors import UnsupportedError, listed

# Stand for the content of arrays whose framework says how they are spread.
SHARDED, REPLICA = "sharded", "replica"


class Signature(NamedTuple):
    """What makes the arrays of two ranks one and the same.

    Attributes:
        fields: Those of its `ArrayInfo`.
        mesh: For a sharded array, which ranks hold it, if not all do.
        repeat: Keeps equal arrays of one rank apart.
    """

    fields: tuple[Any, ...]
    content: str
    mesh: str
    repeat: int

    @classmethod
    def of(cls, sent: Any) -> "Signature":
        """One that has come in a message."""
        (key, dtype, shape, *rest), *others = sent
        return cls((key, dtype, tuple(shape), *rest), *others)


class RankArrays(NamedTuple):
    """What a rank says of its arrays, once it has seen the signatures of rank 0's.

    Attributes:
        extras: The signatures that rank 0 lacks.
        lacking: The positions of those that only rank 0 has.
        totals: For rank 0's arrays and then the extras, two `uint64`s about the shards that
            it would write: how many elements they have, and the sum of their hashes.
    """

    extras: list[Signature]
    lacking: list[int]
    totals: bytes


class WriterAssignment:
    """Decides from the reports. Each rank is told the places of its extras, and what to write."""

    def __init__(self, first: list[Signature]) -> None:
        self.arrays = [ArrayInfo(*signature.fields) for signature in first]
        self._signatures = list(first)

    def decide(self, reports: list[Any]) -> Answer:
        """The answer to a round of `RankArrays`s. It has three lists for each rank.

        They are the places of its extras, the whole arrays that it writes, and the positions of
        those among its extras whose shards it does not write.
        """
        count = len(self._signatures)
        totals, more = np.zeros((count, 2), np.uint64), dict[Signature, Any]()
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
        return Answer(None, each)

    def _add(
        self,
        first: dict[Signature, Any],
        more: dict[Signature, Any],
        holders: dict[Signature, list[int]],
    ) -> tuple[dict[Signature, int], set[Signature]]:
        """Give the extras places. Those that repeat another mesh's array get that one's."""

        def across_meshes(signature: Signature, total: Any) -> object:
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
        """Give each whole array to the least busy of its holders."""
        sizes = list(map(size_of, self.arrays))
        whole = [
            at for at, signature in enumerate(self._signatures) if signature.content != SHARDED
        ]
        # Frozen ones first, so that they keep their writer, and an incremental save their files.
        whole.sort(key=lambda at: (self.arrays[at].role != "frozen", -sizes[at]))
        assigned: list[list[int]] = [[] for _ in range(size)]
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


def _check_shards(totals: dict[Signature, Any]) -> None:
    sharded = ((s.fields, total[0]) for s, total in totals.items() if s.content == SHARDED)
    if odd := [key for (key, _, shape, *_), volume in sharded if volume != prod(shape)]:
        raise UnsupportedError(
            f"The shards that the ranks hold do not make up {listed(odd)}. Save with all the "
            "ranks of its mesh."
        )
