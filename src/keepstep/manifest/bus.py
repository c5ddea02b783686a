"""How the bytes of an array on an accelerator travel, without a word of any framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from keepstep.manifest.schema import Box

# The size of the buffers that a bus lends. It holds any run of chunks, in whole pages.
LENT_BYTES = 32 << 20


class Piece(NamedTuple):
    """One box of an array on an accelerator."""

    array: object
    box: Box


class Samples(NamedTuple):
    """So many short stretches of an array's bytes, each `stride` bytes after the one before."""

    stretches: int
    stride: int
    width: int


class Bus(ABC):
    """The way between host memory and one accelerator. Any thread may use it.

    Its copies run one after another, beside the device's other work. They are only begun here:
    the memory must be left alone until `wait` has returned.
    """

    @abstractmethod
    def allocate(self, size: int) -> memoryview:
        """New host memory that copies reach at full speed."""

    @abstractmethod
    def lend(self) -> AbstractContextManager[memoryview]:
        """`LENT_BYTES` of such memory for a block. The end of the block waits."""

    @abstractmethod
    def download(self, pieces: Sequence[Piece], into: memoryview) -> None:
        """Begin to copy pieces to the host, end to end."""

    @abstractmethod
    def download_samples(self, arrays: Sequence[tuple[object, Samples]], into: memoryview) -> bool:
        """Begin to copy samples of dense arrays, end to end. `False` if the device is full."""

    @abstractmethod
    def wait(self) -> None:
        """Wait for the copies that have been begun, and for nothing else."""

    @abstractmethod
    def fingerprints(self, pieces: Sequence[Piece]) -> list[str] | None:
        """For each piece a text that tells it from others, made without fetching it.

        It is `None` if the device has no memory to spare.
        """


@dataclass(slots=True)
class OnDevice:
    """The payload of an array on an accelerator. Calling it moves one box, and waits for that.

    Attributes:
        begin: Begins to move a box, out of the array for a save and into it for a restore.
        dense: Whether the array's bytes lie in its memory just as they are saved.
    """

    bus: Bus
    array: object
    begin: Callable[[Box, memoryview], None]
    dense: bool = False

    def __call__(self, box: Box, data: memoryview) -> None:
        try:
            self.begin(box, data)
        finally:
            self.bus.wait()
