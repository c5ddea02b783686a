"""A framework-independent interface for copying arrays between an accelerator and the host."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from keepstep.manifest.sampling import Samples
from keepstep.manifest.schema import Box

# The size of the buffers from `DeviceTransfer.lend`. It is a whole number of pages, and large
# enough for any group of consecutive chunks that is transferred at once.
LENT_BYTES = 32 << 20


class DeviceBox(NamedTuple):
    """One box of an array on an accelerator."""

    array: object
    box: Box


class DeviceTransfer(ABC):
    """Asynchronous copies between host memory and one accelerator. Any thread may use it.

    The copies run in order, concurrently with the device's other work. The methods only start a
    copy, so the caller must not touch the memory until `wait` has returned.
    """

    @abstractmethod
    def allocate(self, size: int) -> memoryview:
        """Allocate host memory that the device can copy at full speed, such as pinned memory."""

    @abstractmethod
    def release_unused(self) -> None:
        """Return memory from `allocate` that is no longer referred to, to the operating system."""

    @abstractmethod
    def lend(self) -> AbstractContextManager[memoryview]:
        """Lend `LENT_BYTES` of the memory that `allocate` gives. The block ends with `wait`."""

    @abstractmethod
    def download(self, pieces: Sequence[DeviceBox], into: memoryview) -> None:
        """Start copying boxes to the host, where they are concatenated in `into`."""

    @abstractmethod
    def download_samples(self, arrays: Sequence[tuple[object, Samples]], into: memoryview) -> bool:
        """Start copying samples of arrays to the host, concatenated in `into`.

        Unless an array is dense, each range of its pattern must be one element.
        Returns `False` if the device is out of memory.
        """

    @abstractmethod
    def wait(self) -> None:
        """Wait for the copies that have been started, but not for the device's other work."""

    @abstractmethod
    def fingerprints(self, pieces: Sequence[DeviceBox]) -> list[str] | None:
        """Return a hash of each box, computed on the device without copying the box to the host.

        Returns `None` if the device is out of memory.
        """


@dataclass(slots=True)
class OnDevice:
    """The payload of an array on an accelerator. Calling it copies one box synchronously.

    Attributes:
        begin: Starts copying a box: out of the array in a save, and into the array in a restore.
        dense: Whether the array's layout in device memory is the same as its saved layout.
    """

    transfer: DeviceTransfer
    array: object
    begin: Callable[[Box, memoryview], None]
    dense: bool = False

    def __call__(self, box: Box, data: memoryview) -> None:
        try:
            self.begin(box, data)
        finally:
            self.transfer.wait()
