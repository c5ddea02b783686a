"""Deciding when a manager saves, from its policies and signals. All ranks get the same answer."""

import os
import time
from collections.abc import Sequence

from keepstep import job
from keepstep.options import CheckpointOptions
from keepstep.policies import EveryMinutes, EverySteps, Moment, Overhead, When
from keepstep.ranks.appointment import Appointment
from keepstep.ranks.channel import TOKEN
from keepstep.ranks.rendezvous import Answer
from keepstep.ranks.watchdog import Watchdog
from keepstep.ranks.world import World
from keepstep.runtime.signals import Preemption
from keepstep.runtime.warnings import WarningScope


class Timing:
    """Decides whether a call saves. A call saves if any policy is due, or if there is no policy.

    Attributes:
        signal: The signal that any rank has received, once all ranks know about it.
    """

    def __init__(
        self,
        when: Sequence[When],
        preemption: Preemption,
        options: CheckpointOptions | None,
        warnings: WarningScope,
    ) -> None:
        self.when, self._preemption, self._options = when, preemption, options
        self._warnings = warnings
        self.signal: int | None = None
        self._since = time.monotonic()
        self._cost: float | None = None
        self._appointment = Appointment((options or CheckpointOptions).timeout)
        self._was_due = False
        self._watchdog: Watchdog | None = None
        self._all_built_in = all(isinstance(p, EverySteps | EveryMinutes | Overhead) for p in when)
        self._all_count_steps = all(isinstance(policy, EverySteps) for policy in when)

    def is_due(self, step: int, previous_step: int, *, busy: bool, force: bool = False) -> bool:
        """Whether to save now. `busy` says whether a background save is still running.

        With built-in policies, ranks do not wait for each other while no save is due. If rank 0's
        clock or a signal calls for a save, they agree on a later call through an `Appointment`.
        """
        moment = Moment(step, time.monotonic() - self._since, self._cost, busy, previous_step)
        due_by = [] if force else [policy for policy in self.when if policy.due(moment)]
        due, world = force or not self.when or bool(due_by), job.world_of(self._options)
        self.signal = self._preemption.received if world.size == 1 else None
        if world.size == 1:
            return due or self.signal is not None
        self._watch(world)
        due_on_all = due and not (due_by and all(map(self._depends_on_clock, due_by)))
        # A user's own policy may depend on anything, so the ranks ask rank 0 at each call.
        if self._all_built_in and not self._was_due and not (due_on_all and self._may_differ()):
            is_due_by_rank_0_clock = due and not due_on_all and world.rank == 0
            wanted = self._preemption.received is not None or is_due_by_rank_0_clock
            if not self._appointment.poll(world, wanted):
                return due_on_all
        self._was_due = self._agree(due)
        return self._was_due

    def record_save(self, began: float) -> None:
        """Record that a save call has returned, and pick up any signal received during it.

        `began` is the `time.monotonic()` at which the call began.
        """
        self._since, self._was_due = time.monotonic(), False
        self._cost = self._since - began
        if job.world_of(self._options).size == 1:
            self.signal = self._preemption.received
        elif self._preemption.catches:
            self._was_due = self._agree(False)

    def record_cost(self, seconds: float) -> None:
        """Record how long the last save stalled training, including any stall after it returned."""
        self._cost = max(self._cost or 0.0, seconds)

    def record_restore(self) -> None:
        """Record that the run starts or resumes now."""
        if job.world_of(self._options).size > 1:
            # This discards any appointment that an earlier job left in the ranks' key-value store.
            self._was_due = self._agree(False)
        self.start_clock()

    def start_clock(self) -> None:
        """Count the time until the next save from now."""
        self._since = time.monotonic()

    def watch_ranks(self) -> None:
        """If signals are caught, make sure that one ends this process even if a rank has died."""
        if self._preemption.catches:
            self._watch(job.world_of(self._options))

    def _watch(self, world: World) -> None:
        if world.size > 1 and self._preemption.catches:
            self._preemption.notice_signals_early()
            if not (self._watchdog and self._watchdog.watches(world)):
                self._watchdog = Watchdog(world, self._preemption)

    def _may_differ(self) -> bool:
        """Whether the ranks must synchronize even at a save that is due on all of them.

        They must if clocks or signals could make them disagree about later saves.
        """
        return self._preemption.catches or not self._all_count_steps

    def _depends_on_clock(self, policy: When) -> bool:
        """Whether a policy's answer depends on elapsed time, and so may differ between ranks."""
        if isinstance(policy, EveryMinutes):
            return policy.m != 0
        return isinstance(policy, Overhead) and self._cost is not None

    def _agree(self, due: bool) -> bool:
        """Wait for all ranks. Returns whether rank 0 has a save due, or any rank has a signal."""

        def decide(signals: list[int | None]) -> Answer:
            return Answer((due, max(filter(None, signals), default=None), os.urandom(TOKEN)))

        with self._warnings.active(), job.new_rendezvous(self._options) as rendezvous:
            answer, _ = rendezvous.round(
                "deciding whether to save", self._preemption.received, decide
            )
        due_on_first_rank, self.signal, token = answer
        self._appointment.reset(token)
        return bool(due_on_first_rank) or self.signal is not None
