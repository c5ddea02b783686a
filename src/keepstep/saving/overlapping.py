"""A copy that goes on during the next forward and backward pass, and proves that it could.

That pass leaves parameters and optimizer slots alone, so only the next step has to wait for them.
Other code may write to them all the same. So each is checked, by its version counter and by
samples, and a save that may be a mixture of two states is dropped.

The check is made when training first waits for the copy, and otherwise just before the commit.
Either way no write can be half done and still unseen, and a loop that meddles is caught in its
first save, however long the copy happens to take.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from keepstep.formats import finite
from keepstep.formats.plan import WritePlan
from keepstep.graph.adapter import ArrayAdapter
from keepstep.manifest.bus import OnDevice
from keepstep.manifest.payload import GoneError, Payload
from keepstep.ranks.rendezvous import Answer, Rendezvous
from keepstep.runtime.background import Latch
from keepstep.runtime.errors import listed
from keepstep.saving import sampling
from keepstep.saving.capturing import Captured
from keepstep.saving.copying import Run, StagedCopy, Staging
from keepstep.storage import workers
from keepstep.storage.contents import SMALL

_MOST_NAMED = 8


@dataclass
class Overlap:
    """Whether a manager's saves overlap with training. That ends with the first that is dropped."""

    is_on: bool = True


def dropped(path: str, changed: list[str]) -> str:
    """The warning for a save that is given up."""
    return (
        f"{path} was not saved: {listed(changed, 3)} changed, or was donated, while it was being "
        "copied. Earlier checkpoints are unharmed, and from now on saves copy everything before "
        "they return. To keep overlap=True, call manager.wait_for_copy() before any code but an "
        "optimizer's step writes to parameters or slots."
    )


class _Late(NamedTuple):
    """An array that is copied after the call, and what it was like at the call."""

    adapter: ArrayAdapter
    array: object
    payload: Payload
    version: int
    samples: bytes | memoryview | None


class OverlappedCopy(StagedCopy):
    """Copies small values and buffers at once, and the large parameters and slots later.

    Attributes:
        before_steps: For each framework whose arrays are copied later, its `before_step`.
    """

    def __init__(self, staging: Staging) -> None:
        super().__init__(staging)
        self.before_steps: set[Callable[[Callable[[], None]], Callable[[], None]]] = set()
        self._late: dict[int, _Late] = {}
        self._runs: list[Run] = []
        self._copied = Latch()
        self._wrong: set[int] = set()
        # Two threads may judge at once, and the first to finish is right. There is no lock, since
        # a signal handler that waits for the save could have interrupted its holder.
        self._verdict: dict[str, list[str]] = {}

    def begin(self, plan: WritePlan, captured: Captured) -> None:
        payloads = plan.select(captured.payloads)
        runs, live = self._lay_out(plan, payloads), _may_wait(plan, captured, payloads)
        samples: dict[int, bytes | memoryview] = {
            at: sampling.of_memory(p) for at in live if isinstance(p := payloads[at], memoryview)
        }
        samples |= sampling.begin_on_devices(
            {at: (p, plan.sizes[at]) for at in live if isinstance(p := payloads[at], OnDevice)}
        )
        self._late = {
            at: _Late(adapter, array, payloads[at], adapter.version(array), samples.get(at))
            for at, (adapter, array) in live.items()
            if at in samples or adapter.immutable
        }
        adapters = {late.adapter for late in self._late.values()}
        self.before_steps = {one.before_step for one in adapters if not one.immutable}
        now = set(range(len(payloads))) - self._late.keys()
        self._copy([run.only(now) for run in runs], workers.cores())
        self._runs = runs

    def finish(self) -> None:
        late = self._late
        try:
            runs, self._runs = [run.only(set(late)) for run in self._runs], []
            self._copy(runs, workers.spare_cores())
        except GoneError:
            self._wrong = {at for at, one in late.items() if one.adapter.view(one.array).hollow}
            if not self._wrong:
                raise
        finally:
            self._copied.set()
        # A write that has been undone since shows only in the copy.
        copies = self.data().payloads
        self._wrong |= {at for at, one in late.items() if _differs(copies[at], one)}

    def close(self) -> None:
        self._copied.set()
        self._late, self._runs, self._images = {}, [], []

    def wait(self) -> None:
        """For training, before it changes the arrays: wait for the copy, and check them."""
        began = time.perf_counter()
        self._copied.wait()
        changed = self._changed_live()
        self.held_later += time.perf_counter() - began
        self._conclude(changed)

    def changed(self, rendezvous: Rendezvous) -> list[str]:
        assert self._plan is not None
        with rendezvous.sharing_errors():
            own = self._conclude(self._changed_live())
            own = [*own, *(self._plan.arrays[at].key for at in sorted(self._wrong))]
            return list(rendezvous.round("checking a copy", own[:_MOST_NAMED], _together)[0])

    def _changed_live(self) -> list[str]:
        assert self._plan is not None
        return [
            self._plan.arrays[at].key
            for at, one in self._late.items()
            if one.adapter.version(one.array) != one.version or _differs(one.payload, one)
        ]

    def _conclude(self, changed: list[str]) -> list[str]:
        verdict = self._verdict.setdefault("changed", changed)
        self._late = {}  # Let go of the live arrays.
        return verdict


def _may_wait(
    plan: WritePlan, captured: Captured, payloads: list[Payload]
) -> dict[int, tuple[ArrayAdapter, object]]:
    """By their position in the plan, the live arrays that can be copied after the call."""
    large = [at for at, size in enumerate(plan.sizes) if size >= SMALL]
    slots, found = finite.slots_of(captured.body) if large else set(), {}
    for at in large:
        if (source := plan.source(at)) >= len(captured.live):  # It is pending, and in a file.
            continue
        (adapter, array, _), payload = captured.live[source], payloads[at]
        can_be_sampled = isinstance(payload, memoryview) or getattr(payload, "dense", False)
        is_stepped = source in slots or adapter.is_parameter(array)
        if adapter.immutable or (adapter.hooks_steps and is_stepped and can_be_sampled):
            found[at] = adapter, array
    return found


def _differs(payload: Payload, late: _Late) -> bool:
    if late.samples is None or not isinstance(payload, memoryview):
        return False
    return sampling.of_memory(payload) != late.samples


def _together(changed: list[list[str]]) -> Answer:
    return Answer(list(dict.fromkeys(key for keys in changed for key in keys))[:_MOST_NAMED])
