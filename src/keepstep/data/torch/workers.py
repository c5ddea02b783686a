"""Shielding the workers of a `DataLoader` that does not fork them. See `data/shielding.py`."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any

from torch.utils.data import DataLoader

from keepstep.data import shielding
from keepstep.runtime import patching


class _Init:
    """A `worker_init_fn` that has the worker follow its parent, and then calls the user's."""

    def __init__(self, own: Callable[[int], None] | None) -> None:
        self._own, self._parent = own, os.getpid()
        self.signals = shielding.shielded_signals()

    def __call__(self, worker: int) -> None:
        shielding.follow_parent(self._parent, self.signals)
        if self._own is not None:
            self._own(worker)


@contextmanager
def spawns_shielded(iterable: object) -> Iterator[None]:
    """A block in which a loader, or any loader that an iterable wraps, may start its workers."""
    with _shielded(iterable), patching.patched(patching.Patch(DataLoader, "__iter__", _start)):
        yield


def _start(original: Callable[[object], object], loader: object) -> object:
    with _shielded(loader):
        return original(loader)


@contextmanager
def _shielded(loader: Any) -> Iterator[None]:
    spawns = shielding.AVAILABLE and _start_method(loader) == "spawn"
    if not spawns or isinstance(loader.worker_init_fn, _Init):
        yield
        return
    resource_tracker.ensure_running()  # Starting it would unblock the signals again.
    own, init = loader.worker_init_fn, _Init(loader.worker_init_fn)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, init.signals)  # A new process inherits it.
    try:
        loader.worker_init_fn = init
        yield
    finally:
        loader.worker_init_fn = own
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_method(loader: Any) -> str | None:
    """How a loader starts its workers, or `None` if it has none."""
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        return None
    if loader.multiprocessing_context is not None:
        return str(loader.multiprocessing_context.get_start_method())
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]
