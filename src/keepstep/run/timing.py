"""When a manager saves: by its policy, or after a signal. All ranks come to the same answer."""

import os
import time

from keepstep import job
from keepstep.options import CheckpointOptions
from keepstep.policies import EveryMinutes, EverySteps, Moment, Overhead, When
from keepstep.ranks.appointment import Appointment
from keepstep.ranks.channel import TOKEN
from keepstep.ranks.rendezvous import Answer
from keepstep.run.preemption import Preemption


class Timing:
    """Decides whether a call saves.

    Attributes:
        signal: A signal that any rank has had, once all know of it.
    """

    def __init__(
        self, when: When | None, preemption: Preemption, options: CheckpointOptions | None
    ) -> None:
        self.when, self._preemption, self._options = when, preemption, options
        self.signal: int | None = None
        self._since = time.monotonic()
        self._cost: float | None = None
        self._appointment = Appointment((options or CheckpointOptions).timeout)
        self._was_due = False

    def is_due(self, step: int, *, busy: bool, force: bool = False) -> bool:
        """Whether to save now. While no save is due, this waits for no other rank."""
        moment = Moment(step, time.monotonic() - self._since, self._cost, busy)
        due = force or self.when is None or self.when.due(moment)
        self.signal = None
        if not self._may_differ():
            return due
        world = job.world_of(self._options)
        # Nothing is known of a user's own policy, so rank 0 is asked at each call.
        is_known = isinstance(self.when, EverySteps | EveryMinutes | Overhead | None)
        due_on_all = due and (force or not self._goes_by_clock())
        if world.size > 1 and is_known and not (due_on_all or self._was_due):
            wanted = self._preemption.received is not None or (due and world.rank == 0)
            if not self._appointment.poll(world, wanted):
                return False
        self._was_due = self._meet(due)
        return self._was_due

    def note_save(self, began: float) -> None:
        """Note that training goes on after a save, and hear of signals that came during it."""
        self._since, self._was_due = time.monotonic(), False
        self._cost = self._since - began
        if self._preemption.catches:
            self._was_due = self._meet(False)

    def note_cost(self, seconds: float) -> None:
        """Note for how long the last save held training up in all, the next step included."""
        self._cost = max(self._cost or 0.0, seconds)

    def note_restore(self) -> None:
        """Note that the run starts, or starts again, from here."""
        if self._may_differ():
            self._was_due = self._meet(False)  # The others stop going by what an earlier job left.
        self.start_clock()

    def start_clock(self) -> None:
        """Count the time until the next save from now."""
        self._since = time.monotonic()

    def _may_differ(self) -> bool:
        """Whether clocks or signals could set the ranks apart."""
        return self._preemption.catches or not isinstance(self.when, EverySteps | None)

    def _goes_by_clock(self) -> bool:
        if isinstance(self.when, EveryMinutes):
            return self.when.m != 0
        return isinstance(self.when, Overhead) and self._cost is not None

    def _meet(self, due: bool) -> bool:
        """Wait for all ranks. Returns whether a save is due on rank 0, or any has had a signal."""

        def decide(signals: list[int | None]) -> Answer:
            return Answer((due, next(filter(None, signals), None), os.urandom(TOKEN)))

        with job.meet(self._options) as rendezvous:
            answer, _ = rendezvous.round(
                "deciding whether to save", self._preemption.received, decide
            )
        due_on_first_rank, self.signal, token = answer
        self._appointment.reset(token)
        return bool(due_on_first_rank) or self.signal is not None
