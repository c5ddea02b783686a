"""Turning a signal into a flag, so that the current step can finish and be saved.

A process has one handler for each signal, however many managers listen to it. That handler
replaces an earlier one when the first manager starts listening, and puts it back when the last
one closes.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import NoReturn

from keepstep.runtime import log, process, wakeup

# Used instead of a signal number after `manager.preempt()`.
REQUESTED = -1

# The message of the `KeyboardInterrupt` after a save.
SAVED = "the run is saved, and continues from here when it is started again"

_Handler = Callable[[int, FrameType | None], object] | int | None

_NOT_SAVED = "the save after a signal failed, so this step is not saved."


class _Dispatcher:
    """The process's handler for one signal, which forwards it to all listening managers.

    Attributes:
        earlier: The handler that this one has replaced.
        is_pending: Whether the signal has come, and no manager has acted on it yet.
    """

    def __init__(self, number: int, earlier: _Handler) -> None:
        self.number, self.earlier, self.process = number, earlier, os.getpid()
        self.listeners: list[Preemption] = []
        self.is_pending = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self.process and number == signal.SIGTERM:
            # A forked worker has inherited this handler, and its parent is terminating it.
            _take_default_action(number)
        elif self.listeners:
            self.is_pending = True
            for listener in list(self.listeners):
                listener.request(number)
        # Other code has kept a reference to this handler, or has reinstalled it.
        elif callable(self.earlier):
            self.earlier(number, frame)
        elif self.earlier != signal.SIG_IGN:
            _take_default_action(number)

    def remove(self, listener: "Preemption") -> bool:
        """Remove a listener. Return whether it was the last one and a signal is still unhandled."""
        self.listeners.remove(listener)
        if self.listeners:
            return False
        # A handler that other code has installed since stays in place.
        installed: object = signal.getsignal(self.number)
        if installed is self and is_main_thread():
            signal.signal(self.number, signal.SIG_DFL if self.earlier is None else self.earlier)
        was_pending, self.is_pending = self.is_pending, False
        return was_pending

    def call_earlier_handler(self) -> None:
        """Call the replaced handler, unless it is Python's default one for Ctrl-C.

        The default one would raise `KeyboardInterrupt` when the process is about to exit anyway.
        """
        if callable(self.earlier) and self.earlier is not signal.default_int_handler:
            self.earlier(self.number, sys._getframe())


def _dispatcher_for(number: int) -> _Dispatcher:
    current = signal.getsignal(number)
    if isinstance(current, _Dispatcher):
        if current.process == os.getpid():
            return current
        current = current.earlier
    signal.signal(number, dispatcher := _Dispatcher(number, current))
    return dispatcher


# The managers that want to learn of signals before the main thread has run their handler.
_early_listeners: set["Preemption"] = set()
process.at_fork(after_in_child=_early_listeners.clear)


def _take_default_action(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def is_main_thread() -> bool:
    """Whether this is the only thread that can install signal handlers."""
    return threading.current_thread() is threading.main_thread()


class Preemption:
    """Tracks one manager's requests to save and exit, and listens to signals until it is closed.

    Attributes:
        received: The first signal that this manager has not acted on, or `REQUESTED`.
    """

    def __init__(self, signals: Iterable[int] | int) -> None:
        self.received: int | None = None
        self._dispatchers: dict[int, _Dispatcher] = {}
        self._answered: set[int] = set()
        self._raises_interrupts = self._owes_a_save = False
        self.listen(signals)

    def listen(self, signals: Iterable[int] | int, *, raises_interrupts: bool = False) -> None:
        """Start to listen to some signals, also after `close`.

        With `raises_interrupts`, Ctrl-C raises `KeyboardInterrupt` instead of `SystemExit` after
        the save, and a second Ctrl-C raises it at once.
        """
        numbers = [signal.Signals(s) for s in ([signals] if isinstance(signals, int) else signals)]
        if numbers and not is_main_thread():
            raise ValueError(
                "Only the main thread can catch signals. Create the manager there, or leave out "
                "signals= and call manager.preempt() from a handler of your own."
            )
        self._raises_interrupts = raises_interrupts
        try:
            for number in dict.fromkeys(numbers):
                dispatcher = self._dispatchers[number] = _dispatcher_for(number)
                dispatcher.listeners.append(self)
                if dispatcher.is_pending:
                    self.request(number)
        except OSError:
            self.close()
            raise ValueError(f"{number.name} cannot be caught. Ask for a warning signal.") from None

    @property
    def catches(self) -> bool:
        """Whether the manager is listening to any signal."""
        return bool(self._dispatchers)

    def notice_signals_early(self) -> None:
        """Make `owes_a_save` work while the main thread is in a call that Python cannot leave."""
        if self not in _early_listeners and is_main_thread():
            _note_arrivals()  # Earlier signals are not for this manager.
            _early_listeners.add(self)
            wakeup.start()

    def owes_a_save(self) -> bool:
        """Whether a last save was asked for, and has not succeeded. Any thread may call this."""
        _note_arrivals()
        return self._owes_a_save

    def record_last_save(self) -> None:
        """Record that the save which a signal has asked for is durable."""
        _note_arrivals()
        self._owes_a_save = False

    def request(self, number: int) -> None:
        """Ask for a last save. Any thread, and any signal handler, may call this."""
        is_interrupt = number == signal.SIGINT and self._raises_interrupts
        if is_interrupt and self.received not in (None, REQUESTED):
            self._answer()
            raise KeyboardInterrupt
        self._answered.discard(number)
        self._owes_a_save = True
        if self.received in (None, REQUESTED):
            self.received = number
        if is_interrupt:
            log.notice("Finishing this step and saving. Press Ctrl-C again to stop at once.")

    def exit(self, number: int) -> NoReturn:
        """After the last save, call the signal's earlier handler and exit with 128 + the signal.

        `number` is the signal that this rank or another has received.
        """
        dispatcher, is_first = self._dispatchers.get(number), number not in self._answered
        self._answer()
        if dispatcher is not None and is_first:
            # Other managers may still save, but the earlier handler must be called only once.
            for other in dispatcher.listeners:
                other._answered.add(number)
            self._answered.discard(number)
            dispatcher.call_earlier_handler()
        if number == signal.SIGINT and self._raises_interrupts:
            raise KeyboardInterrupt(SAVED)
        raise SystemExit(128 + (signal.SIGTERM if number == REQUESTED else number))

    def fail(self, error: Exception, headline: str = _NOT_SAVED) -> NoReturn:
        """Print the error of a failed last save, and exit with a failure status."""
        self._answer()
        process.print_failure(headline, error)
        raise SystemExit(process.FAILED) from error

    def close(self, *, has_failed: bool = False) -> None:
        """Stop listening. If this is the last listener, re-raise a signal that nobody has handled.

        While an exception is propagating, the signal is dropped, since it would hide the exception.
        So it is with `has_failed`, which says that the last save has failed.
        """
        dispatchers, self._dispatchers, self.received = self._dispatchers, {}, None
        unanswered = [number for number, one in dispatchers.items() if one.remove(self)]
        self._owes_a_save = False
        if self in _early_listeners:
            _early_listeners.discard(self)
            if not _early_listeners and is_main_thread():
                wakeup.stop()
        if unanswered and not has_failed and sys.exception() is None:
            signal.raise_signal(unanswered[0])

    def _answer(self) -> None:
        """Mark every signal that has been received as handled."""
        self.received = None
        for dispatcher in self._dispatchers.values():
            dispatcher.is_pending = False


def _note_arrivals() -> None:
    """Tell the managers that listen early about the signals that have arrived."""
    if numbers := wakeup.arrived():
        for listener in list(_early_listeners):
            if any(number in listener._dispatchers for number in numbers):
                listener._owes_a_save = True
