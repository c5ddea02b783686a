"""Finding the highest sequence number (`order`) among the checkpoints next to a new save.

The folder may be full of unrelated files, so not every entry is inspected. That is safe because a
save's sequence number is at least the current time: its siblings matter only if clocks disagree.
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

# Up to this many folders, or series of folders, are inspected whatever their names.
_FEW = 32
_USUAL = re.compile(rf"({STEP_WORDS}|best|final|last|latest)([-_=.]?#)?(\.\w+)?", re.IGNORECASE)
_NUMBER = re.compile("[0-9]+")


def prefixes(name: str) -> list[str]:
    """Return the name prefixes to list next to the save `name`, even in a crowded bucket folder."""
    return [re.split("(?<=.)[0-9]", name)[0], "ckpt", "checkpoint"]


def highest_order(store: Store, folder: str, entries: Mapping[str, bool], own_name: str) -> int:
    """Return the highest sequence number among a folder's checkpoints, or 0 if there are none.

    `entries` is the result of `Store.entries`, and `own_name` is the name of the new save.

    Entries whose names differ only in their numbers form a series. If there are many entries, the
    save's own series is read in full, and another series is read only if a sample of it contains a
    checkpoint.
    """
    formats = table.keeping_runs()
    names = [name for format in formats for name in format.names_with_header(entries)]
    if len(names) > _FEW:
        names = _chosen(store, folder, names, _series(own_name))
    return max((_order_of(store, store.join(folder, name)) for name in names), default=0)


def _chosen(store: Store, folder: str, names: list[str], own_series: str) -> list[str]:
    """Return the names in the save's own series, and in those whose sample has a checkpoint."""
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
    """Replace each number in a name by `#`, so that `ckpt-10` and `ckpt-20` become equal."""
    return _NUMBER.sub("#", name)


def _sample_has_checkpoint(store: Store, folder: str, names: list[str]) -> bool:
    for name in {names[0], names[len(names) // 2], names[-1]}:
        with suppress(OSError, KeepstepError):
            if any(format.has_head(store, store.join(folder, name)) for format in table.formats()):
                return True
    return False


def _order_of(store: Store, path: str) -> int:
    # Errors can be ignored. A new save's sequence number is at least the current time, which
    # normally keeps it above that of an unreadable checkpoint.
    with suppress(OSError, KeepstepError):
        for format in table.formats():
            if format.keeps_runs and (head := format.read_head(store, path)) is not None:
                return head.order
    return 0
