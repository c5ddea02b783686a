"""`overlap=True`: copying large arrays to staging memory while the next training step runs.

The forward and backward pass do not change parameters or optimizer state, so only the next
optimizer step has to wait for the copy. The arrays that are copied after `save` returns are called
*deferred*.

Other code may still write to a deferred array, and the checkpoint would then mix two states. To
detect that, `save` records each array's version counter and a few samples of its bytes. If either
differs later, the save is dropped.

That comparison happens when training first waits for the copy, or otherwise just before the commit.
In both cases no write can be half done and still go unnoticed. A loop that writes to the arrays is
therefore caught in its first save, however long the copy takes.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from keepstep.formats import finite
from keepstep.formats.write_plan import WritePlan
from keepstep.graph.adapter import ArrayAdapter, Trainable, version_of
from keepstep.manifest.device_transfer import DeviceTransfer, OnDevice
from keepstep.manifest.payload import GoneError, Payload
from keepstep.manifest.sampling import Samples
from keepstep.ranks.rendezvous import Answer, Rendezvous
from keepstep.runtime.background import Latch
from keepstep.runtime.errors import listed
from keepstep.saving.capturing import Captured
from keepstep.saving.staging import ChunkBatch, StagedCopy, Staging
from keepstep.storage import thread_pool
from keepstep.storage.chunk_data import SMALL

_MAX_NAMED = 8
SAMPLE_GAP = 256 << 10


@dataclass
class Overlap:
    """Whether a manager's saves overlap with training. The first dropped save turns this off."""

    is_on: bool = True


def dropped_message(path: str, changed: list[str]) -> str:
    """The warning for a save that was dropped because arrays changed during its copy."""
    return (
        f"{path} was not saved: {listed(changed, 3)} changed, or was donated, while it was being "
        "copied. Earlier checkpoints are unharmed, and from now on saves copy everything before "
        "they return. To keep overlap=True, call manager.wait_for_copy() before any code but an "
        "optimizer's step writes to parameters or optimizer state."
    )


class _DeferredArray(NamedTuple):
    """An array that is copied after `save` returns.

    `version` and `samples` are its version counter and sampled bytes from the time of the `save`
    call. `samples` is `None` for an immutable array that was not sampled.
    """

    adapter: ArrayAdapter
    array: object
    payload: Payload
    version: int
    samples: bytes | memoryview | None


class OverlappedCopy(StagedCopy):
    """Copies most values before `save` returns, but large parameters and optimizer state later.

    Attributes:
        before_steps: One function for each framework that has deferred arrays. It takes a hook to
            call before each optimizer step, and returns a function that removes the hook.
    """

    def __init__(self, staging: Staging) -> None:
        super().__init__(staging)
        self.before_steps: set[Callable[[Callable[[], None]], Callable[[], None]]] = set()
        self._deferred: dict[int, _DeferredArray] = {}
        self._batches: list[ChunkBatch] = []
        self._copied = Latch()
        self._bad_copies: set[int] = set()
        # Two threads may verify the arrays at once, and the first result counts. There is no lock,
        # because a signal handler that waits for the save could have interrupted the lock's holder.
        self._verdict: dict[str, list[str]] = {}

    def begin(self, plan: WritePlan, captured: Captured) -> None:
        """Record the deferred arrays' versions and samples, and copy all other arrays now."""
        payloads = plan.select(captured.payloads)
        batches, live = self._allocate(plan, payloads), _deferrable(plan, captured, payloads)
        samples: dict[int, bytes | memoryview] = {
            at: samples_for(len(p)).of(p)
            for at in live
            if isinstance(p := payloads[at], memoryview)
        }
        samples |= _sample_on_devices(
            {at: (p, plan.sizes[at]) for at in live if isinstance(p := payloads[at], OnDevice)}
        )
        self._deferred = {
            at: _DeferredArray(
                adapter, array, payloads[at], version_of(adapter, array), samples.get(at)
            )
            for at, (adapter, array) in live.items()
            if at in samples or adapter.immutable
        }
        adapters = {deferred.adapter for deferred in self._deferred.values()}
        self.before_steps = {one.before_step for one in adapters if isinstance(one, Trainable)}
        now = set(range(len(payloads))) - self._deferred.keys()
        self._copy([batch.only(now) for batch in batches], thread_pool.cores())
        self._batches = batches

    def finish(self) -> None:
        """Copy the deferred arrays, and note any that were freed or changed during the copy."""
        deferred = self._deferred
        try:
            batches, self._batches = [batch.only(set(deferred)) for batch in self._batches], []
            self._copy(batches, thread_pool.spare_cores())
        except GoneError:
            self._bad_copies = {
                at for at, one in deferred.items() if one.adapter.view(one.array).is_abstract
            }
            if not self._bad_copies:
                raise
        finally:
            self._copied.set()
        # Check the staged bytes too. If an array was changed and then changed back, the live array
        # looks untouched, and only its copy shows the change.
        copies = self.data().payloads
        self._bad_copies |= {at for at, one in deferred.items() if _samples_differ(copies[at], one)}

    def close(self) -> None:
        self._copied.set()
        self._deferred, self._batches, self._images = {}, [], []

    def wait(self) -> None:
        """Wait for the copy and verify the arrays. Training calls this before it changes them."""
        began = time.perf_counter()
        self._copied.wait()
        changed = self._changed_live()
        self.stall_after_return += time.perf_counter() - began
        self._keep_first_verdict(changed)

    def changed(self, rendezvous: Rendezvous) -> list[str]:
        """On all ranks: return the keys of the first few arrays that changed on any rank.

        An empty result means that the copy is consistent and can be committed.
        """
        assert self._plan is not None
        with rendezvous.sharing_errors():
            own = self._keep_first_verdict(self._changed_live())
            own = [*own, *(self._plan.arrays[at].key for at in sorted(self._bad_copies))]
            return list(rendezvous.round("checking a copy", own[:_MAX_NAMED], _merge_ranks)[0])

    def _changed_live(self) -> list[str]:
        """Return the keys of the deferred arrays whose version or samples differ since `begin`."""
        assert self._plan is not None
        return [
            self._plan.arrays[at].key
            for at, one in self._deferred.items()
            if version_of(one.adapter, one.array) != one.version
            or _samples_differ(one.payload, one)
        ]

    def _keep_first_verdict(self, changed: list[str]) -> list[str]:
        """Store `changed` unless a result is already stored, and return the stored result.

        Only the first comparison counts, because the optimizer may change the arrays after it.
        """
        verdict = self._verdict.setdefault("changed", changed)
        self._deferred = {}  # Release the live arrays.
        return verdict


def _deferrable(
    plan: WritePlan, captured: Captured, payloads: list[Payload]
) -> dict[int, tuple[ArrayAdapter, object]]:
    """Return the live arrays that can be copied after `save` returns, with their adapters.

    The keys are positions in `plan.arrays`. An array qualifies if it is large, and is either
    immutable or else a parameter or optimizer state whose bytes can be sampled.
    """
    large = [at for at, size in enumerate(plan.sizes) if size >= SMALL]
    slots, found = finite.slots_of(captured.body) if large else set(), {}
    for at in large:
        # Skip an array that is carried over from an earlier checkpoint: it has no live memory.
        if (source := plan.source(at)) >= len(captured.live):
            continue
        (adapter, array, _), payload = captured.live[source], payloads[at]
        can_be_sampled = isinstance(payload, memoryview) or getattr(payload, "dense", False)
        is_stepped = isinstance(adapter, Trainable) and (
            source in slots or adapter.is_parameter(array)
        )
        if adapter.immutable or (is_stepped and can_be_sampled):
            found[at] = adapter, array
    return found


def _samples_differ(payload: Payload, deferred: _DeferredArray) -> bool:
    """Whether `payload` differs from the samples taken at `save`. Only host memory is compared."""
    if deferred.samples is None or not isinstance(payload, memoryview):
        return False
    return samples_for(len(payload)).of(payload) != deferred.samples


def _merge_ranks(changed: list[list[str]]) -> Answer:
    """Combine all ranks' lists of changed keys into one short list without duplicates."""
    return Answer(list(dict.fromkeys(key for keys in changed for key in keys))[:_MAX_NAMED])


def _sample_on_devices(arrays: dict[int, tuple[OnDevice, int]]) -> dict[int, memoryview]:
    """Start to download samples of accelerator arrays, and return a buffer for each.

    `arrays` maps an array's position in the plan to its payload and its size in bytes. The buffers
    are filled once the device transfers have been waited for. Arrays on a device that has no free
    memory for the samples are omitted.
    """
    by_device: dict[DeviceTransfer, dict[int, tuple[object, Samples]]] = defaultdict(dict)
    for index, (payload, size) in arrays.items():
        by_device[payload.transfer][index] = payload.array, samples_for(size)
    found: dict[int, memoryview] = {}
    for transfer, group in by_device.items():
        ends = list(
            accumulate((layout.stretches * layout.width for _, layout in group.values()), initial=0)
        )
        memory = memoryview(bytearray(ends[-1]))
        if transfer.download_samples(list(group.values()), memory):
            found |= {index: memory[ends[at] : ends[at + 1]] for at, index in enumerate(group)}
    return found


def samples_for(size: int) -> Samples:
    """Return which byte ranges to sample in an array of `size` bytes.

    Samples reveal a write that does not increase a tensor's version counter, such as one through
    `.data` or through NumPy. A write that changes `SAMPLE_GAP` consecutive bytes always changes a
    sample. A smaller write may fall between two samples.
    """
    # A sample is one CPU cache line, which costs no more to read than a single value.
    return Samples.spread(size, -(-size // SAMPLE_GAP) + 1, width=64)
