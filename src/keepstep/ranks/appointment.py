"""Agreeing on a future call at which all ranks meet, without any rank waiting for another.

All ranks call `poll` the same number of times, but not at the same time. A rank that waited for the
others in `poll` could deadlock, because they may already be in a collective that waits for it.

So each rank first writes how many calls it has started, and then reads whether a meeting is
planned. To plan a meeting, rank 0 first writes that it is choosing, and then reads those counts.
Any call that is not in the counts is certain to see that rank 0 is choosing. Rank 0 can therefore
safely choose the first call that no rank has started.
"""

import time

from keepstep.ranks.channel import TOKEN, Channel, pause, this_process
from keepstep.ranks.world import World

_CHOOSING = -1
# How long a rank that has received a signal waits for rank 0 to choose the current call. When all
# ranks get the signal, this lets the save happen one step earlier. If rank 0 is already past the
# call, only this much time is lost.
_GRACE_SECONDS = 2.0


class Appointment:
    """Schedules the call at which the ranks of one manager next synchronize.

    Every rank has an instance, and calls the same methods.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._name: str | None = None
        self._token, self._calls = bytes(TOKEN), 0
        self._chosen: int | None = None
        self._has_asked = False

    def reset(self, token: bytes) -> None:
        """Start from scratch after all ranks have met. All ranks must pass the same new token."""
        self._token, self._calls, self._chosen, self._has_asked = token, 0, None, False

    def poll(self, world: World, wanted: bool) -> bool:
        """Return whether all ranks meet at this call.

        If any rank passes `wanted=True`, this call or one soon after it is chosen.
        """
        self._calls += 1
        try:
            if self._chosen is None:
                self._name = self._name or _new_name(world, self._timeout)
                channel = Channel(world, self._name, self._timeout)
                if world.rank == 0:
                    self._chosen = self._choose(channel, world.size, wanted)
                else:
                    self._chosen = self._follow(channel, world, wanted)
        except ConnectionError:
            # Rank 0 may host the store and may have finished. If it has crashed, the collectives of
            # training will report that. But a save that is wanted must not be dropped in silence.
            if wanted:
                raise
        return self._chosen is not None and self._calls >= self._chosen

    def _choose(self, channel: Channel, size: int, wanted: bool) -> int | None:
        """On rank 0: if any rank wants to meet, choose and publish the call's number.

        Returns that number, or `None` if no rank wants to meet.
        """
        if self._calls == 1 and (left := self._read(channel, "chosen")) is not None:
            # An elastic job's store may outlive its processes. The other ranks follow any choice
            # that is left in the store, so rank 0 has to follow it too.
            if left != _CHOOSING:
                return left
            wanted = True
        if not wanted and self._read(channel, "wanted") is None:
            return None
        self._write(channel, "chosen", _CHOOSING)
        counts = channel.get([channel.key("calls", rank) for rank in range(1, size)])
        chosen = max(self._calls, *((self._number(count) or 0) + 1 for count in counts))
        self._write(channel, "chosen", chosen)
        return chosen

    def _follow(self, channel: Channel, world: World, wanted: bool) -> int | None:
        """On other ranks: publish this rank's call count, and return rank 0's choice, if any.

        If `wanted`, first ask rank 0 for a meeting.
        """
        began = time.monotonic()
        if wanted and not self._has_asked:
            self._has_asked = True
            self._write(channel, "wanted", 1)
            while (
                self._read(channel, "chosen") is None and time.monotonic() - began < _GRACE_SECONDS
            ):
                pause(began, world.size)
            self._await_choice(channel, world.size)
        count = {channel.key("calls", world.rank): self._encode(self._calls)}
        chosen = self._number(channel.exchange(count, [channel.key("chosen", 0)])[0])
        return self._await_choice(channel, world.size) if chosen == _CHOOSING else chosen

    def _await_choice(self, channel: Channel, size: int) -> int | None:
        """Return the number of the chosen call, or `None`. Waits while rank 0 is still choosing."""
        began = time.monotonic()
        while (chosen := self._read(channel, "chosen")) == _CHOOSING:
            if time.monotonic() - began > self._timeout:
                raise TimeoutError("Rank 0 began to choose the step of a save, and has died since.")
            pause(began, size)
        return chosen

    def _write(self, channel: Channel, kind: str, number: int) -> None:
        channel.put({channel.key(kind, 0): self._encode(number)})

    def _read(self, channel: Channel, kind: str) -> int | None:
        return self._number(channel.get([channel.key(kind, 0)])[0])

    def _encode(self, number: int) -> bytes:
        return self._token + b"%d" % number

    def _number(self, value: bytes) -> int | None:
        """Decode a stored number, or return `None` if it was written before the last `reset`."""
        return int(value[TOKEN:]) if value[:TOKEN] == self._token else None


def _new_name(world: World, timeout: float) -> str:
    """Return a new channel name for an `Appointment`.

    Each rank counts its own appointments, so the ranks get the same name without waiting for each
    other.
    """
    channel, process = Channel(world, "appointments", timeout), this_process() + b":"
    key = channel.key("made", world.rank)
    [value] = channel.get([key])
    count = int(value.removeprefix(process)) if value.startswith(process) else 0
    channel.put({key: process + b"%d" % (count + 1)})
    return f"appointment-{count}"
