"""The position in an epoch, and cheap hashes of batches that verify it after a resume."""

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
    """How far an epoch has progressed. The field names are keys of the loader's saved state.

    Attributes:
        batches: How many batches have been loaded.
        order: A hash of all those batches or of their sample indices, or `None` if it is unknown.
        first: The fingerprint of the first batch, if the strategy needs it.
        last: The fingerprint of the most recent batch, if the strategy needs it.
    """

    batches: int = 0
    order: int | None = 0
    first: int | None = None
    last: int | None = None


def fingerprint(batch: object) -> int | None:
    """Hash small parts of a batch. Return `None` if no part could be read.

    The hash is the same in every process. Arrays on an accelerator are not read, so this function
    never waits for a device.
    """
    hasher, has_values = xxhash.xxh3_64(), False
    stack = [batch]
    for _ in range(_MOST_PARTS):
        if not stack:
            break
        value = stack.pop()
        # Inspecting an arbitrary object may raise anything, and that must not stop training.
        with contextlib.suppress(Exception):
            if (data := _bytes_of(value)) is not None:
                has_values = True
                _add_windows(hasher, data)
            else:
                stack += reversed(_parts_of(value))
    return hasher.intdigest() >> 1 if has_values else None


def _add_windows(hasher: xxhash.xxh3_64, data: bytes | memoryview) -> None:
    """Hash all of short data, and a few evenly spaced byte ranges of long data."""
    if len(data) <= _WINDOWS * _WINDOW_BYTES:
        hasher.update(data)
        return
    for window in range(_WINDOWS):
        start = (len(data) - _WINDOW_BYTES) * window // (_WINDOWS - 1)
        hasher.update(data[start : start + _WINDOW_BYTES])


def _bytes_of(value: object) -> bytes | memoryview | None:
    """Return the bytes to hash for a scalar, a string or an array on the host, or else `None`."""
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


def _parts_of(value: Any) -> list[object]:
    """Return the items or fields to hash for a container. A long one gives only its first few."""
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
