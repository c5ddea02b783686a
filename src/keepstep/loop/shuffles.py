"""Taking back an in-place shuffle, so that the replayed top of an epoch does not shuffle twice.

This covers the lists and the NumPy vectors of integers that a `Run` tracks directly.
"""

from typing import Any, TypeAlias

import numpy as np

Vector: TypeAlias = np.ndarray[Any, Any]

_MOST_ITEMS = 10_000_000


def copies(tracked: dict[str, object]) -> dict[str, list[object] | Vector]:
    """Return a shallow copy of each value that the script might shuffle."""
    return {name: value.copy() for name, value in _sequences(tracked).items()}


def since(earlier: dict[str, list[object] | Vector], tracked: dict[str, object]) -> dict[str, Any]:
    """Return the indices that put each value back in the order of its copy, if it was shuffled."""
    orders = {}
    for name, value in _sequences(tracked).items():
        if name in earlier and len(earlier[name]) == len(value):
            then, now = _keys(earlier[name]), _keys(value)
            if not np.array_equal(then, now):
                order = np.empty(len(now), np.int32)
                order[np.argsort(then)] = np.argsort(now)
                if np.array_equal(now[order], then):
                    orders[name] = order
    return orders


def take_back(orders: dict[str, Any], tracked: dict[str, object]) -> None:
    """Reorder the values in place by a result of `since`."""
    for name, value in _sequences(tracked).items():
        if name in orders and len(order := orders[name]) == len(value):
            value[:] = [value[i] for i in order] if isinstance(value, list) else value[order]


def _sequences(tracked: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in tracked.items()
        if (type(value) is list or _is_index_vector(value)) and len(value) <= _MOST_ITEMS
    }


def _is_index_vector(value: Any) -> bool:
    is_vector = type(value) is np.ndarray and value.ndim == 1
    return is_vector and value.dtype.kind in "iu" and value.flags.writeable


def _keys(value: list[object] | Vector) -> Vector:
    return np.fromiter(map(id, value), np.uint64) if isinstance(value, list) else value
