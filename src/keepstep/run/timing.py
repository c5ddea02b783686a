"""When a manager saves: by its policies, or after a signal. All ranks come to the same answer."""

import os
import time
from collections.abc import Sequence

from keepstep import job
from keepstep.options import CheckpointOptions
from keepstep.policies import EveryMinutes, EverySteps, Moment, Overhead, When
from keepstep.ranks.appointment import Appointment
from keepstep.ranks.channel import TOKEN
from keepstep.ranks.rendezvous import Answer
from keepstep.runtime.signals import Preemption


class Timing:
    """Decides whether a call saves. It does if any policy says so, or if there is none.

    Attributes:
        signal: A request to save and exit that any rank has had, once all know of it.
    """

    def __init__(
        self, when: Sequence[When], preemption: Preemption, options: CheckpointOptions | None
    ) -> None:
        self.when, self._preemption, self._options = when, preemption, options
        self.signal: int | None = None
        self._since = time.monotonic()
        self._cost: float | None = None
        self._appointment = Appointment((options or CheckpointOptions).timeout)
        self._was_due = False
        self._are_known = all(isinstance(p, EverySteps | EveryMinutes | Overhead) for p in when)
        self._go_by_step = all(isinstance(policy, EverySteps) for policy in when)

    def is_due(self, step: int, previous_step: int, *, busy: bool, force: bool = False) -> bool:
        """Whether to save now. While no save is due, this waits for no other rank."""
        moment = Moment(step, time.monotonic() - self._since, self._cost, busy, previous_step)
        due_by = [] if force else [policy for policy in self.when if policy.due(moment)]
        due, world = force or not self.when or bool(due_by), job.world_of(self._options)
        self.signal = self._preemption.received if world.size == 1 else None
        if world.size == 1:
            return due or self.signal is not None
        due_on_all = due and not (due_by and all(map(self._goes_by_clock, due_by)))
        # Nothing is known of a user's own policy, so rank 0 is asked at each call.
        if self._are_known and not self._was_due and not (due_on_all and self._may_differ()):
            is_first_ranks_turn = due and not due_on_all and world.rank == 0
            wanted = self._preemption.received is not None or is_first_ranks_turn
            if not self._appointment.poll(world, wanted):
                return due_on_all
        self._was_due = self._meet(due)
        return self._was_due

    def note_save(self, began: float) -> None:
        """Note that training goes on after a save, and hear of signals that came during it."""
        self._since, self._was_due = time.monotonic(), False
        self._cost = self._since - began
        if job.world_of(self._options).size == 1:
            self.signal = self._preemption.received
        elif self._preemption.catches:
            self._was_due = self._meet(False)

    def note_cost(self, seconds: float) -> None:
        """Note for how long the last save held training up in all, the next step included."""
        self._cost = max(self._cost or 0.0, seconds)

    def note_restore(self) -> None:
        """Note that the run starts, or starts again, from here."""
        if job.world_of(self._options).size > 1:
            self._was_due = self._meet(False)  # The others stop going by what an earlier job left.
        self.start_clock()

    def start_clock(self) -> None:
        """Count the time until the next save from now."""
        self._since = time.monotonic()

    def _may_differ(self) -> bool:
        """Whether clocks or signals could set the ranks apart at a save that is due on all."""
        return self._preemption.catches or not self._go_by_step

    def _goes_by_clock(self, policy: When) -> bool:
        if isinstance(policy, EveryMinutes):
            return policy.m != 0
        return isinstance(policy, Overhead) and self._cost is not None

    def _meet(self, due: bool) -> bool:
        """Wait for all ranks. Returns whether a save is due on rank 0, or any has had a signal."""

        def decide(signals: list[int | None]) -> Answer:
            return Answer((due, max(filter(None, signals), default=None), os.urandom(TOKEN)))

        with job.meet(self._options) as rendezvous:
            answer, _ = rendezvous.round(
                "deciding whether to save", self._preemption.received, decide
            )
        due_on_first_rank, self.signal, token = answer
        self._appointment.reset(token)
        return bool(due_on_first_rank) or self.signal is not None
