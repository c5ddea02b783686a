"""Ending a process that has been told to save and exit, but cannot, because a rank has died.

A manager turns a signal into a flag for its next save. With a rank missing, that save never
happens: the main thread waits in keepstep until the timeout, or in a collective, where Python does
not even run a signal handler. So a thread has to notice both the signal and the missing rank.

A rank that is only late must still be waited for. Each rank therefore sends heartbeats for as long
as it catches signals, whatever its main thread is doing. Rank 0 reads them all, and its own
heartbeat names the ranks whose heartbeats have stopped.
"""

import _thread
import os
import time
import weakref

from msgspec import msgpack

from keepstep.ranks.channel import TOKEN, Channel
from keepstep.ranks.world import World
from keepstep.runtime import errors, process
from keepstep.runtime.signals import Preemption

_BEAT_SECONDS = 2.0
# Time is counted in beats, so that a job which was suspended as a whole does not seem dead.
_MISSED_BEATS = 5


class Watchdog:
    """Watches the other ranks on a thread, until `preemption` closes or `world` is destroyed."""

    def __init__(self, world: World, preemption: Preemption) -> None:
        # A strong reference would keep the store's server open after its process group has ended.
        self._world, self._preemption = weakref.ref(world), preemption
        self._heard: dict[int, tuple[bytes, int]] = {}
        self._has_begun = self._is_store_gone = self._is_over = False
        self._beating = _thread.allocate_lock()
        self._process = os.getpid()
        try:
            _thread.start_new_thread(self._run, ())
        except RuntimeError:  # The interpreter is shutting down.
            self._is_over = True

    def watches(self, world: World) -> bool:
        """Whether the thread is still running, and for this world."""
        return not self._is_over and self._world() is world

    def _run(self) -> None:
        process.last_exit_handlers.append(self._stop)
        signalled_beats = 0
        while self._preemption.catches and not self._is_over:
            began, is_signalled = time.monotonic(), self._preemption.owes_a_save()
            with self._beating:
                lost = self._beat(is_signalled)
            signalled_beats = signalled_beats + 1 if is_signalled else 0
            if lost and signalled_beats > _MISSED_BEATS and self._preemption.owes_a_save():
                process.fail_now(
                    "exiting after a signal, and this step is not saved: there has been no sign "
                    f"of rank {errors.listed(list(map(str, lost)))} for "
                    f"{_MISSED_BEATS * _BEAT_SECONDS:g} seconds. A restart resumes from the last "
                    "checkpoint."
                )
            time.sleep(max(began + _BEAT_SECONDS - time.monotonic(), _BEAT_SECONDS / 10))
        self._is_over = True
        process.last_exit_handlers.remove(self._stop)

    def _stop(self) -> None:
        """Let a running request end. One that ends during finalization aborts the process."""
        self._is_over = True
        if self._process == os.getpid() and self._beating.acquire(timeout=_BEAT_SECONDS):
            self._beating.release()

    def _beat(self, is_signalled: bool) -> list[int]:
        """Send a heartbeat, and return the ranks that are known to be lost."""
        if (world := self._world()) is None or self._is_over:
            self._is_over = True
            return []
        channel = Channel(world, "watchdog", _BEAT_SECONDS)
        try:
            if not self._is_store_gone:
                if world.rank == 0:
                    return self._lead(channel, world.size)
                return self._follow(channel, world.rank, is_signalled)
        except OSError as error:
            # PyTorch prints a stack trace for each request to a store that has gone.
            self._is_store_gone = isinstance(error, ConnectionError)
        # Without the store, every other rank is out of reach.
        others = [0] if world.rank else range(1, world.size)
        return self._silent({rank: self._heard.get(rank, (b"",))[0] for rank in others})

    def _lead(self, channel: Channel, size: int) -> list[int]:
        if not self._has_begun:
            self._has_begun = True
            channel.clear_all("alive")
        beats = channel.get([channel.key("alive", rank) for rank in range(1, size)])
        lost = self._silent(dict(enumerate(beats, 1)))
        channel.put({channel.key("alive", 0): os.urandom(TOKEN) + msgpack.encode(lost)})
        return lost

    def _follow(self, channel: Channel, rank: int, is_signalled: bool) -> list[int]:
        channel.put({channel.key("alive", rank): os.urandom(TOKEN)})
        if not is_signalled:
            return []
        [beat] = channel.get([channel.key("alive", 0)])
        return self._silent({0: beat}) or (msgpack.decode(beat[TOKEN:]) if beat else [])

    def _silent(self, beats: dict[int, bytes]) -> list[int]:
        """Record some ranks' heartbeats, and return the ranks that have missed too many."""
        for rank, beat in beats.items():
            before, missed = self._heard.get(rank, (None, 0))
            self._heard[rank] = beat, missed + 1 if beat == before else 0
        return [rank for rank in beats if self._heard[rank][1] >= _MISSED_BEATS]
