"""The processes of a job, the store through which they communicate, and their disks."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self


class KeyValueStore(Protocol):
    """A key-value store that all ranks see, and that any thread may use."""

    def put(self, values: dict[str, bytes]) -> None:
        """Set some keys. They become visible in order."""

    def get(self, keys: list[str]) -> list[bytes]:
        """Return the values without waiting. A key that has never been set has the value `b""`."""


@dataclass(frozen=True)
class World:
    """The group of processes that save and restore together, and this process's rank in it."""

    rank: int = 0
    size: int = 1
    key_value_store: KeyValueStore | None = None
