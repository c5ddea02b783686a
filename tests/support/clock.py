"""A stand-in for `time.perf_counter`, so that no assertion depends on the machine's speed."""

import sys
import threading
import time

LONG = 10_000  # Far more seconds than a save has readings of the clock.


class Clock:
    """A clock that moves by one second at each reading, and by `LONG` when a test says so."""

    def __init__(self):
        self._now, self._lock, self._timer = float(int(time.perf_counter())), threading.Lock(), None

    def read(self):
        with self._lock:
            self._now += 1
            now = self._now
        is_keepstep = sys._getframe(1).f_globals["__name__"].startswith("keepstep.")
        if self._timer and is_keepstep and threading.current_thread() is threading.main_thread():
            timer, self._timer = self._timer, None
            timer.start()
        return now

    def jump(self):
        with self._lock:
            self._now += LONG

    def jump_during_wait_for(self, event):
        """Jump and then set the event, but only after keepstep has next read the clock."""
        self._timer = threading.Timer(0.05, lambda: (self.jump(), event.set()))
