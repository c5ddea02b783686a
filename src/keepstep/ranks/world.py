"""The processes of a job, the store through which they communicate, and their disks."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, Self

from keepstep.ranks.store_thread import StoreThread


class KeyValueStore(Protocol):
    """A key-value store that all ranks see. Its calls can block, so use it through `Channel`."""

    def put(self, values: dict[str, bytes]) -> None:
        """Set some keys. They become visible in order."""

    def get(self, keys: list[str]) -> list[bytes]:
        """Return the current values. A key that has never been set has the value `b""`."""


@dataclass(frozen=True)
class World:
    """The group of processes that save and restore together, and this process's rank in it.

    A framework returns the same instance for as long as the group exists.
    """

    rank: int = 0
    size: int = 1
    key_value_store: KeyValueStore | None = None

    @cached_property
    def store_thread(self) -> StoreThread:
        """The thread that makes all requests to `key_value_store`."""
        return StoreThread()


class Disk(NamedTuple):
    """Describes the disk that holds a rank's run folder, and which ranks share that disk.

    Attributes:
        number: The disk's index among the job's disks. Rank 0's disk has index 0.
        total: How many disks the job has.
        position: The rank's index among the ranks that use this disk.
        users: How many ranks use it.
    """

    number: int = 0
    total: int = 1
    position: int = 0
    users: int = 1

    @classmethod
    def shared(cls, rank: int, size: int) -> Self:
        """Return the disk of a job in which all ranks share one."""
        return cls(0, 1, rank, size)

    @property
    def leads(self) -> bool:
        """Whether this rank commits, removes leftover files and prunes on its disk."""
        return self.position == 0
