"""Finding the highest order beside a save, without a look at each unrelated file or folder.

A save's order is at least the time, so the checkpoints beside it matter only where clocks disagree.
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from keepstep.catalog.listing import STEP_WORDS
from keepstep.formats import table
from keepstep.runtime.errors import KeepstepError
from keepstep.storage.store import Store

# So many folders, or series of folders, are looked into whatever they are called.
_FEW = 32
_USUAL = re.compile(rf"({STEP_WORDS}|best|final|last|latest)([-_=.]?#)?(\.\w+)?", re.IGNORECASE)
_NUMBER = re.compile("[0-9]+")


def prefixes(name: str) -> list[str]:
    """How the siblings begin that a save looks at even in a crowded folder of a bucket."""
    return [re.split("(?<=.)[0-9]", name)[0], "ckpt", "checkpoint"]


def highest_order(store: Store, folder: str, entries: Mapping[str, bool], own_name: str) -> int:
    """The highest order among some entries of a folder, as `Store.entries` gives them.

    Entries whose names differ only in their numbers form a series. Among many entries, those of
    the save's own series are all read. Another series is read if a sample of it has a checkpoint.
    """
    formats = table.keeping_runs()
    names = [name for format in formats for name in format.with_heads(entries)]
    if len(names) > _FEW:
        names = _chosen(store, folder, names, _series(own_name))
    return max((_order_of(store, store.join(folder, name)) for name in names), default=0)


def _chosen(store: Store, folder: str, names: list[str], own_series: str) -> list[str]:
    by_series = defaultdict(list)
    for name in names:
        by_series[_series(name)].append(name)
    chosen = []
    for series, members in by_series.items():
        is_own = own_series in (series, os.path.splitext(series)[0])
        is_sampled = len(by_series) <= _FEW or _USUAL.fullmatch(series)
        if is_own or (is_sampled and _sample_has_checkpoint(store, folder, sorted(members))):
            chosen += members
    return chosen


def _series(name: str) -> str:
    return _NUMBER.sub("#", name)


def _sample_has_checkpoint(store: Store, folder: str, names: list[str]) -> bool:
    for name in {names[0], names[len(names) // 2], names[-1]}:
        with suppress(OSError, KeepstepError):
            if any(format.has_head(store, store.join(folder, name)) for format in table.formats()):
                return True
    return False


def _order_of(store: Store, path: str) -> int:
    with suppress(OSError, KeepstepError):  # The clock keeps a new save above one that is missed.
        for format in table.formats():
            if format.keeps_runs and (head := format.read_head(store, path)) is not None:
                return head.order
    return 0
