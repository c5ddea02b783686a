"""Keeps preemption signals from killing `DataLoader` workers that are spawned and not forked.

`data/worker_signals.py` explains why, and does the same for forked workers.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any

from torch.utils.data import DataLoader

from keepstep.data import worker_signals
from keepstep.runtime import patching


class _ProtectingInit:
    """A `worker_init_fn` that makes the worker exit with its parent, and then calls the user's."""

    def __init__(self, user_init: Callable[[int], None] | None) -> None:
        self._user_init, self._parent = user_init, os.getpid()
        self.signals = worker_signals.preemption_signals()

    def __call__(self, worker: int) -> None:
        worker_signals.exit_with_parent(self._parent, self.signals)
        if self._user_init is not None:
            self._user_init(worker)


@contextmanager
def protect_spawned_workers(iterable: object) -> Iterator[None]:
    """Block preemption signals in the workers that any `DataLoader` spawns during this block.

    `iterable` may be such a loader itself, or may iterate over one.
    """
    with _protected(iterable), patching.patched(patching.Patch(DataLoader, "__iter__", _start)):
        yield


def _start(original: Callable[[object], object], loader: object) -> object:
    with _protected(loader):
        return original(loader)


@contextmanager
def _protected(loader: Any) -> Iterator[None]:
    """If `loader` spawns workers in this block, make them start with preemption signals blocked."""
    spawns = worker_signals.AVAILABLE and _start_method(loader) == "spawn"
    if not spawns or isinstance(loader.worker_init_fn, _ProtectingInit):
        yield
        return
    resource_tracker.ensure_running()  # Starting the tracker later would unblock the signals.
    user_init, init = loader.worker_init_fn, _ProtectingInit(loader.worker_init_fn)
    # A new process inherits the signal mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, init.signals)
    try:
        loader.worker_init_fn = init
        yield
    finally:
        loader.worker_init_fn = user_init
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_method(loader: object) -> str | None:
    """Return the start method of a loader's workers, or `None` if it has no workers."""
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        return None
    if loader.multiprocessing_context is not None:
        return str(loader.multiprocessing_context.get_start_method())
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]
