"""Learning on any thread that a signal has arrived, before the main thread has run its handler.

Python runs a handler only between two bytecodes, so not while the main thread waits in a
collective. But it writes the signal's number to the *wakeup file descriptor* at once.
"""

import contextlib
import signal
import socket

from keepstep.runtime import process

# They stay open until the process ends, since a library that has replaced the descriptor may put it
# back later.
_sockets: list[socket.socket] = []


def start() -> None:
    """On the main thread: start recording signals, unless another library has the descriptor."""
    if not _sockets:
        _sockets.extend(socket.socketpair())
        for end in _sockets:
            end.setblocking(False)
    own = _sockets[1].fileno()
    if (earlier := signal.set_wakeup_fd(own, warn_on_full_buffer=False)) not in (-1, own):
        signal.set_wakeup_fd(earlier)


def stop() -> None:
    """On the main thread: undo `start`."""
    if _sockets and (current := signal.set_wakeup_fd(-1)) != _sockets[1].fileno():
        signal.set_wakeup_fd(current)


def arrived() -> bytes:
    """Return the numbers of the signals that have arrived since the last call."""
    with contextlib.suppress(IndexError, OSError):
        return _sockets[0].recv(4096)
    return b""


def _close() -> None:
    stop()
    while _sockets:
        _sockets.pop().close()


# A signal to a loader's worker is not a signal to its parent.
process.at_fork(after_in_child=_close)
process.last_exit_handlers.append(_close)
