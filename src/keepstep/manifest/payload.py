"""Payloads, which give access to an array's bytes without exposing its framework or its file."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from keepstep.manifest import boxes, dtypes
from keepstep.manifest.sampling import Samples
from keepstep.manifest.schema import Box

# Either an array's own memory, in C order and little-endian, or a function that copies one box of
# the array: into the given buffer in a save, and out of that buffer in a restore.
Payload = memoryview | Callable[[Box, memoryview], None]
# Copies samples of some arrays on one device to the host in one transfer, and concatenates them.
Gather = Callable[[Sequence[tuple[Any, Samples]]], bytes]


@dataclass(slots=True)
class Gatherable:
    """The payload of an array that is read in slices, and that can also be sampled."""

    read: Callable[[Box, memoryview], None]
    array: object
    device: Hashable
    gather: Gather

    def __call__(self, box: Box, out: memoryview) -> None:
        self.read(box, out)


class Shard(NamedTuple):
    """A slice of an array that this process holds.

    The job has `copies` replicas of this slice, and this one is number `copy`.
    """

    box: Box
    payload: Payload
    copy: int = 0
    copies: int = 1


@dataclass
class Sharded:
    """The payload of an array that is sharded over devices. Only local shards can be read."""

    dtype: str
    shards: list[Shard]
    # Whether every process holds the whole array, and the framework keeps the replicas equal.
    replicated: bool = False
    # Identifies the processes that hold the array. It is empty if all processes do.
    mesh: str = ""
    # Whether the shards are only declared, so that they may leave gaps, or overlap and differ.
    is_marked: bool = False

    def covers(self, box: Box) -> bool:
        """Whether this process holds all of a box."""
        shared = (boxes.overlap(box, held) for held in {shard.box for shard in self.shards})
        return sum(prod(part.shape) for part in shared if part) == prod(box.shape)

    def part(self, box: Box) -> Payload:
        """Return the payload of a box that this process holds, as an array of its own."""
        exact = next((shard.payload for shard in self.shards if shard.box == box), None)
        if exact is not None:
            return exact
        return lambda inner, out: self(boxes.shifted(inner, box.start), out)

    def __call__(self, box: Box, out: memoryview) -> None:
        assert self.covers(box)
        size = dtypes.get(self.dtype).size
        for held, payload in {shard.box: shard.payload for shard in self.shards}.items():
            if (part := boxes.overlap(box, held)) is None:
                continue
            if isinstance(payload, memoryview):
                boxes.copy_overlap(out, box, held, payload)
            elif part == box:
                payload(boxes.within(part, held), out)
            else:
                payload(
                    boxes.within(part, held), data := memoryview(bytearray(prod(part.shape) * size))
                )
                boxes.copy_overlap(out, box, part, data)


class GoneError(Exception):
    """A payload's array was deleted after it was captured, as by buffer donation in JAX."""
