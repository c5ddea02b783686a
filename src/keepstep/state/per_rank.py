"""`PerRank`, which marks a value that belongs to a single rank."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from keepstep.graph import registry
from keepstep.graph.adapter import ContainerAdapter, Info
from keepstep.manifest import ranks

T = TypeVar("T")


@dataclass
class PerRank(Generic[T]):
    """Marks a value as belonging to one rank, so that it is never restored on another rank.

    Any value that differs between ranks is saved for each rank, and restored on the same rank. When
    the world size grows, the new ranks normally get rank 0's values. A value in a `PerRank` instead
    stays unchanged on a new rank, with a warning, and is listed in the status's `missing`.

    Attributes:
        value: Anything that keepstep can track. Read numbers back from here after a restore.

    Examples:
        >>> ckpt = keepstep.Checkpoint(tokens=keepstep.PerRank(512))
        >>> path = ckpt.write("runs/final")
        >>> ckpt.tokens.value += 512
        >>> status = ckpt.restore(path)
        >>> ckpt.tokens.value
        512
    """

    value: T


class _PerRankAdapter(ContainerAdapter):
    def children(self, obj: PerRank[object]) -> dict[str, object]:
        return {"value": obj.value}

    def update(self, obj: PerRank[object], changes: dict[str, object]) -> None:
        obj.value = changes["value"]

    def info(self, obj: PerRank[object]) -> Info:
        return {ranks.SCOPE: ranks.OWN}


registry.add(_PerRankAdapter(), PerRank)
