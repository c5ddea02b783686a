"""Turning a signal into a flag, so that the step in hand can finish and be saved."""

import os
import signal
import sys
import threading
from collections.abc import Iterable
from typing import Any, NoReturn

from keepstep import exits

_NOT_SAVED = "the save after a signal failed, so this step is not saved."


class Preemption:
    """Catches some signals until it is closed.

    Attributes:
        received: The first signal that has come and has not been acted on.
    """

    def __init__(self, signals: Iterable[int] | int) -> None:
        numbers = [signal.Signals(s) for s in ([signals] if isinstance(signals, int) else signals)]
        if numbers and threading.current_thread() is not threading.main_thread():
            raise ValueError("Only the main thread can catch signals. Make the manager there.")
        self.received: int | None = None
        self._earlier: dict[int, Any] = {}
        self._process = os.getpid()
        try:
            for number in dict.fromkeys(numbers):
                self._earlier[number] = signal.signal(number, self._handle)
        except OSError:
            self.close()
            raise ValueError(f"{number.name} cannot be caught. Ask for a warning signal.") from None

    @property
    def catches(self) -> bool:
        """Whether any signal is being caught."""
        return bool(self._earlier)

    def _handle(self, number: int, _: object) -> None:
        if os.getpid() != self._process and number == signal.SIGTERM:
            # A forked helper has inherited this handler, and its parent is ending it.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if self.received is None:
            self.received = number

    def exit(self) -> None:
        """Leave with the status that a shell reports for the signal, if one has come."""
        number, self.received = self.received, None
        if number is not None:
            raise SystemExit(128 + number)

    def fail(self, error: Exception, headline: str = _NOT_SAVED) -> NoReturn:
        """Leave after a last save that failed, with a status that cannot pass for a good exit."""
        self.received = None
        exits.print_failure(headline, error)
        raise SystemExit(exits.FAILED) from error

    def close(self) -> None:
        """Put the earlier handlers back, and pass on a signal that no save has acted on.

        While an exception is on its way out the signal is dropped, since it would hide that.
        """
        while self._earlier:
            number, earlier = self._earlier.popitem()
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
        unheeded, self.received = self.received, None
        if unheeded is not None and sys.exception() is None:
            signal.raise_signal(unheeded)
