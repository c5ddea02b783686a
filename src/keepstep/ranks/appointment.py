"""Agreeing on a later call at which all ranks meet, while none of them waits for another.

Ranks call `poll` equally often, but not at the same time. One that waited for the others there
could wait for ever, since they may have gone on into a collective that waits for it.

So each rank writes how many calls it has begun, and then reads whether a meeting is planned. Rank 0
plans one by first writing that it is choosing, and then reading those counts. Any call that it did
not count is certain to see this. So it can choose the first call that no rank has begun.
"""

import contextlib
import time

from keepstep.ranks.channel import TOKEN, Channel, pause, this_process
from keepstep.ranks.world import World

_CHOOSING = -1
# How long a rank with a signal gives rank 0 to choose this very call. After a signal to all ranks
# that saves a step, and nothing is lost but this time if rank 0 has gone past the call.
_GRACE_SECONDS = 2.0


class Appointment:
    """One manager's next meeting. Every rank has one, and calls the same methods."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._name: str | None = None
        self._token, self._calls = bytes(TOKEN), 0
        self._chosen: int | None = None
        self._has_asked = False

    def reset(self, token: bytes) -> None:
        """Start afresh after all ranks have met. All give the same token, which is new."""
        self._token, self._calls, self._chosen, self._has_asked = token, 0, None, False

    def poll(self, world: World, wanted: bool) -> bool:
        """Whether all ranks are to meet at this call. If any has `wanted` that, one soon is."""
        self._calls += 1
        # Rank 0 may host the store, and have finished. If it has died, training will find out.
        with contextlib.suppress(ConnectionError):
            if self._chosen is None:
                self._name = self._name or _new_name(world)
                channel = Channel(world.key_value_store, self._name)
                if world.rank == 0:
                    self._chosen = self._choose(channel, world.size, wanted)
                else:
                    self._chosen = self._hear(channel, world.rank, wanted)
        return self._chosen is not None and self._calls >= self._chosen

    def _choose(self, channel: Channel, size: int, wanted: bool) -> int | None:
        if self._calls == 1 and (left := self._read(channel, "chosen")) is not None:
            # An elastic job's store may outlive its processes. The others go by what is there.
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

    def _hear(self, channel: Channel, rank: int, wanted: bool) -> int | None:
        began = time.monotonic()
        if wanted and not self._has_asked:
            self._has_asked = True
            self._write(channel, "wanted", 1)
            while (
                self._read(channel, "chosen") is None and time.monotonic() - began < _GRACE_SECONDS
            ):
                pause(began)
            self._await_choice(channel)
        self._write(channel, "calls", self._calls, rank)
        return self._await_choice(channel)

    def _await_choice(self, channel: Channel) -> int | None:
        began = time.monotonic()
        while (chosen := self._read(channel, "chosen")) == _CHOOSING:
            if time.monotonic() - began > self._timeout:
                raise TimeoutError("Rank 0 began to choose the step of a save, and has died since.")
            pause(began)
        return chosen

    def _write(self, channel: Channel, kind: str, number: int, rank: int = 0) -> None:
        channel.put({channel.key(kind, rank): self._token + b"%d" % number})

    def _read(self, channel: Channel, kind: str) -> int | None:
        return self._number(channel.get([channel.key(kind, 0)])[0])

    def _number(self, value: bytes) -> int | None:
        """What was written since the last `reset`, if anything."""
        return int(value[TOKEN:]) if value[:TOKEN] == self._token else None


def _new_name(world: World) -> str:
    """A name that is the same on all ranks: each counts the appointments that it has made."""
    channel, process = Channel(world.key_value_store, "appointments"), this_process() + b":"
    key = channel.key("made", world.rank)
    [value] = channel.get([key])
    made = int(value.removeprefix(process)) if value.startswith(process) else 0
    channel.put({key: process + b"%d" % (made + 1)})
    return f"appointment-{made}"
