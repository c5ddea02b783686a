"""Cheap fingerprints of batches, by which a resumed loader knows that it is where it was."""

import contextlib
import dataclasses
from collections.abc import Mapping
from itertools import islice
from math import prod
from typing import Any, NamedTuple

import numpy as np
import xxhash

from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter, RefusedError
from keepstep.manifest import dtypes
from keepstep.manifest.schema import Box

_MOST_PARTS = 64
_MOST_ITEMS = 16
_WINDOWS, _WINDOW_BYTES = 4, 1024
_CORNER = 8


class DataPosition(NamedTuple):
    """How far an epoch has come.

    Attributes:
        batches: How many have been drawn.
        order: A hash of them all, or of their indices. `None` if that is not known.
        first: The fingerprint of the first one, where a feed needs it.
        last: Likewise that of the last one.
    """

    batches: int = 0
    order: int | None = 0
    first: int | None = None
    last: int | None = None


def fingerprint(batch: object) -> int | None:
    """A hash of samples of a batch, the same in any process. `None` if none could be read.

    It never waits for a device, so of an array that is on one it reads nothing.
    """
    hasher, has_values = xxhash.xxh3_64(), False
    stack = [batch]
    for _ in range(_MOST_PARTS):
        if not stack:
            break
        value = stack.pop()
        # Odd objects may raise anything when they are looked at, and that must not stop a run.
        with contextlib.suppress(Exception):
            if (data := _bytes_of(value)) is not None:
                has_values = True
                _add_windows(hasher, data)
            else:
                stack += reversed(_parts_of(value))
    return hasher.intdigest() >> 1 if has_values else None


def _add_windows(hasher: xxhash.xxh3_64, data: bytes | memoryview) -> None:
    if len(data) <= _WINDOWS * _WINDOW_BYTES:
        hasher.update(data)
        return
    for window in range(_WINDOWS):
        start = (len(data) - _WINDOW_BYTES) * window // (_WINDOWS - 1)
        hasher.update(data[start : start + _WINDOW_BYTES])


def _bytes_of(value: Any) -> bytes | memoryview | None:
    if isinstance(value, bytes):
        return value
    if isinstance(value, str | int | float | np.generic):
        return str(value).encode(errors="replace")
    adapter = registry.adapter_for_class(type(value))
    if not isinstance(adapter, ArrayAdapter):
        return None
    try:
        adapter, array = adapter.resolve(value)
        return _array_bytes(adapter, array) if isinstance(adapter, ArrayAdapter) else None
    except RefusedError:  # Such as an array of strings or of objects.
        return None


def _array_bytes(adapter: ArrayAdapter, array: object) -> memoryview | None:
    view = adapter.view(array)
    if view.memory is not None or view.shape is None or not adapter.on_host(array):
        return view.memory
    payload = adapter.payloads([array])[0]
    if isinstance(payload, memoryview):
        return payload
    corner = Box((0,) * len(view.shape), tuple(min(size, _CORNER) for size in view.shape))
    data = memoryview(bytearray(prod(corner.shape) * dtypes.get(view.dtype).size))
    payload(corner, data)
    return data


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(islice(value.values(), _MOST_ITEMS))
    if isinstance(value, list | tuple):
        return list(value[:_MOST_ITEMS])
    if isinstance(value, np.ndarray):
        return list(value.flat[:_MOST_ITEMS])
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if getattr(getattr(value, "dtype", None), "name", "") == "string" and hasattr(value, "numpy"):
        return [value.numpy()]  # TensorFlow's strings are always on the host.
    return []
