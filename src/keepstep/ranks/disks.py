"""Which ranks of a job share a disk."""

from typing import NamedTuple, Self


class Disk(NamedTuple):
    """The disk that holds a rank's run folder, as that rank sees it.

    Attributes:
        number: Its place among the job's disks. Rank 0's comes first.
        total: How many disks the job has.
        position: The rank's place among those that use this disk.
        users: How many ranks use it.
    """

    number: int = 0
    total: int = 1
    position: int = 0
    users: int = 1

    @classmethod
    def shared(cls, rank: int, size: int) -> Self:
        """The one disk of all ranks."""
        return cls(0, 1, rank, size)

    @property
    def leads(self) -> bool:
        """Whether this rank is the one that commits, sweeps and prunes there."""
        return self.position == 0
