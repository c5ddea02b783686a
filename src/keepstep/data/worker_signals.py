"""Keeps a loader's worker processes alive when a preemption signal reaches the process group.

torchrun, Slurm and Kubernetes can send a signal such as SIGTERM to all of a job's processes. If it
killed a worker, the loader would raise before the training process had finished its step and saved.
So workers block those signals, and a thread in each worker ends it when its parent sends SIGTERM or
exits. This works only on Linux.
"""

import _thread
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path

from keepstep.runtime.process import at_fork
from keepstep.runtime.warnings import WarningScope

# This needs `sigtimedwait`, which reports the process that has sent a signal.
AVAILABLE = sys.platform == "linux"

_POLL_SECONDS = 0.25


class _Starting(threading.local):
    """Per-thread state: whether to protect forked children, and the signal mask to restore."""

    workers = False
    parent = 0
    signals: frozenset[int] = frozenset()
    mask: set[int] | None = None


_starting = _Starting()


def preemption_signals() -> frozenset[int]:
    """Return the usual preemption signals, and any others for which this process has a handler."""
    others = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU)
    defaults = (signal.SIG_DFL, signal.SIG_IGN, signal.default_int_handler, None)
    caught = [number for number in others if signal.getsignal(number) not in defaults]
    return frozenset((signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, *caught))


@contextmanager
def protect_workers(iterable: object, warnings: WarningScope) -> Iterator[None]:
    """Keep preemption signals from killing the workers that `iterable` starts in this block.

    It covers forked workers, and the spawned workers of a PyTorch `DataLoader`.
    """
    with protect_forked_workers(warnings), ExitStack() as stack:
        if sys.modules.get("torch") is not None:
            spawned = import_module("keepstep.data.torch.spawned_workers")
            stack.enter_context(spawned.protect_spawned_workers(iterable))
        yield


@contextmanager
def protect_forked_workers(warnings: WarningScope) -> Iterator[None]:
    """Keep preemption signals from killing the processes that this thread forks in this block.

    Those processes start with `preemption_signals()` blocked, so a SIGTERM to the whole process
    group leaves them loading batches until the training process has saved. This is the part of
    `protect_workers` that is cheap enough to run for every batch.
    """
    with _warn_of_unprotected_workers(warnings):
        was, _starting.workers = _starting.workers, True
        try:
            yield
        finally:
            _starting.workers = was


@contextmanager
def _warn_of_unprotected_workers(warnings: WarningScope) -> Iterator[None]:
    """Warn after the block if it has started worker processes that SIGTERM would kill."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or not callable(signal.getsignal(signal.SIGTERM)):
        yield
        return
    before = multiprocessing.active_children()
    yield
    if any(_is_unprotected(p.pid) for p in multiprocessing.active_children() if p not in before):
        warnings.warn(
            "workers-exposed",
            "A SIGTERM to the whole process group would end this loader's workers before the "
            "step is saved. On Linux, start them by forking, as with a DataLoader's "
            "multiprocessing_context='fork'. Elsewhere, send the signal to the training process "
            "alone.",
        )


def _is_unprotected(process: int) -> bool:
    """Whether SIGTERM is neither blocked nor ignored in a process. Off Linux, assume so."""
    if not AVAILABLE:
        return True
    try:
        status = Path(f"/proc/{process}/status").read_text(errors="replace")
    except OSError:  # The process has already exited.
        return False
    masks = re.findall(r"^Sig(?:Blk|Ign):\s*(\w+)", status, re.MULTILINE)
    return not any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks)


def exit_with_parent(parent: int, signals: frozenset[int]) -> None:
    """Start a thread that ends this worker when `parent` sends SIGTERM or exits.

    The worker must already have blocked `signals`.
    """

    def watch() -> None:
        while os.getppid() == parent:
            sent = signal.sigtimedwait(signals, _POLL_SECONDS)
            if sent is not None and (sent.si_signo, sent.si_pid) == (signal.SIGTERM, parent):
                break
        os._exit(0)  # PyTorch's handler also exits with 0, so the parent sees no failure.

    _thread.start_new_thread(watch, ())


def _before_fork() -> None:
    """If a worker is being forked, block the preemption signals so that it inherits the mask."""
    if _starting.workers:
        _starting.signals, _starting.parent = preemption_signals(), os.getpid()
        _starting.mask = set(signal.pthread_sigmask(signal.SIG_BLOCK, _starting.signals))


def _in_parent() -> None:
    if _starting.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _starting.mask)
        _starting.mask = None


def _in_child() -> None:
    if _starting.mask is not None:
        _starting.mask = None
        exit_with_parent(_starting.parent, _starting.signals)


if AVAILABLE:
    at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
