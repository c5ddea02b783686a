"""Reads an integer, such as a step, from a number or from any framework's scalar array."""

import operator
from math import prod
from typing import Any

import numpy as np

from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter, RefusedError
from keepstep.manifest import boxes, dtypes


def whole_number(name: str, value: Any) -> int:
    """Return the argument called `name` as an `int`. It may be an array of one element."""
    try:
        return operator.index(value)
    except TypeError:
        pass
    try:
        number = _only_element(value)
    except RefusedError as error:
        raise TypeError(f"Cannot read {name}: {error}.") from None
    if type(number) is int or (type(number) is float and number.is_integer()):
        return int(number)
    raise TypeError(f"{name} must be a whole number, not {value!r}.")


def _only_element(value: object) -> object:
    """Return the only element of an array, or `None` for anything else."""
    adapter = registry.adapter_for_class(type(value))
    if not isinstance(adapter, ArrayAdapter):
        return None
    adapter, array = adapter.resolve(value)
    if not isinstance(adapter, ArrayAdapter):
        return None
    view = adapter.view(array)
    if view.shape is None or prod(view.shape) != 1:
        return None
    data = adapter.payloads([array])[0] if view.memory is None else view.memory
    if not isinstance(data, memoryview):
        read, data = data, memoryview(bytearray(dtypes.get(view.dtype).size))
        read(boxes.whole(view.shape), data)
    return np.frombuffer(data, dtypes.to_numpy(view.dtype)).item()
