"""A value of which each rank has its own."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from keepstep.graph import registry
from keepstep.graph.adapter import ContainerAdapter, Info
from keepstep.manifest import ranks

T = TypeVar("T")


@dataclass
class PerRank(Generic[T]):
    """Marks a value as one rank's own, so that it never goes to another.

    Any value that differs between ranks is saved for each, and goes back to the same rank. When
    there are more ranks than saved, the new ones get rank 0's values. One in a `PerRank` stays as
    it is instead, with a warning, and is listed in the status's `missing`.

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
    def children(self, obj: Any) -> dict[Any, Any]:
        return {"value": obj.value}

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        obj.value = changes["value"]

    def info(self, obj: Any) -> Info:
        return {ranks.SCOPE: ranks.OWN}


registry.add(_PerRankAdapter(), PerRank)
