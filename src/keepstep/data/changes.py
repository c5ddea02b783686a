"""Telling data that has changed since a save from data that is random, or that has state."""

import time
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import ModuleType

from keepstep.graph.introspection import attributes_of

_SEARCH_DEPTH, _SEARCH_WIDTH, _SEARCH_SIZE = 5, 64, 2000
_FEWEST_LOADS, _MOST_LOADS, _LOAD_SECONDS = 4, 256, 2.0

DRAWN_ANEW = (
    "If the data is drawn anew at each start, as by torch.randn or random_split with no seed, "
    "set a seed before you create it."
)

# For each attribute, by its owner's id and its name: its number or length, or else its identity.
Attributes = dict[tuple[int, str], tuple[str, object]]


def attributes(*roots: object) -> Attributes:
    """Summarize the attributes under `roots`, to a limited depth, without running their code."""
    found: Attributes = {}
    seen, queue = set[int](), deque((root, 0) for root in roots)
    while queue and len(seen) < _SEARCH_SIZE:
        obj, depth = queue.popleft()
        if id(obj) in seen or depth > _SEARCH_DEPTH or isinstance(obj, type | ModuleType):
            continue
        seen.add(id(obj))
        if type(obj) in (list, tuple, dict) and isinstance(obj, list | tuple | dict):
            if len(obj) <= _SEARCH_WIDTH:  # A longer container holds data.
                items = list(obj.values() if isinstance(obj, dict) else obj)
                queue.extend((item, depth + 1) for item in items)
            continue
        for name, value in attributes_of(obj).items():
            if type(value) in (int, float):
                found[id(obj), name] = "count", repr(value)
                continue
            if isinstance(value, list | dict | set | deque):
                found[id(obj), f"len({name})"] = "count", len(value)
            found[id(obj), name] = "object", id(value)
            queue.append((value, depth + 1))
    return found


def counted(before: Attributes, after: Attributes) -> bool:
    """Return whether a number or a length differs between two results of `attributes`.

    A new object does not count, because many datasets open their files at the first load.
    """
    return any(was[0] == "count" and after.get(key, was) != was for key, was in before.items())


def always_differs(expected: int, fingerprints: Iterator[int | None]) -> bool:
    """Return whether repeated loads of one batch agree with each other, but not with `expected`.

    Loads that vary come from an RNG that keepstep cannot seed. Its draws may rarely have an
    effect, so a difference is confirmed by as many loads as fit into a short time.
    """
    first = next(fingerprints, None)
    if first in (None, expected):
        return False
    deadline = time.monotonic() + _LOAD_SECONDS
    for count, found in enumerate(islice(fingerprints, _MOST_LOADS - 1), 2):
        if found != first:
            return False
        if count >= _FEWEST_LOADS and time.monotonic() > deadline:
            break
    return True
