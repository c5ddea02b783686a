"""Small values that tell whether an attribute has changed. They keep nothing alive.

No device is waited for: an array that is not in host memory is known by its identity and by the
count of its writes. Large arrays and long containers are sampled.
"""

import itertools
import weakref
from collections.abc import Hashable, Iterable, Mapping
from math import prod
from typing import Any

import numpy as np
import xxhash

from keepstep.checks.bookkeeping import FRAMEWORKS, is_bookkeeping
from keepstep.graph import registry
from keepstep.graph.adapter import (
    ArrayAdapter,
    ContainerAdapter,
    OptimizerAdapter,
    RefusedError,
    StateAdapter,
    ValueAdapter,
    View,
)
from keepstep.graph.attributes import attributes_of, is_code, is_standard, package_of
from keepstep.graph.capture import Capture
from keepstep.manifest import boxes, dtypes
from keepstep.runtime.errors import UnsupportedError

# The objects of these packages log, load or distribute, and hold nothing that a resume needs.
_INFRASTRUCTURE = FRAMEWORKS | {
    *("accelerate", "jax", "jaxlib", "lightning_fabric", "numpy", "torchdata"),
    *("loguru", "mlflow", "rich", "tensorboard", "tensorboardX", "tqdm", "wandb"),
}
_NUMBERS = (int, float, complex, np.number, np.bool_)
_WINDOWS, _WINDOW_BYTES = 128, 2048
_ITEMS_AT_EACH_END = 32
_DEPTH = 4
_MOST_VALUES = 4096


class _Identity:
    """Equal to another while both stand for one object that is still alive."""

    def __init__(self, obj: object) -> None:
        self._ref = weakref.ref(obj)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._ref() is other._ref() is not None

    def __hash__(self) -> int:
        return 0


def is_number(value: object) -> bool:
    """Whether a value is a number of Python's or NumPy's."""
    return issubclass(type(value), _NUMBERS)


def is_generator(value: object) -> bool:
    """Whether a value is a random generator."""
    adapter = registry.adapter_for_class(type(value))
    return isinstance(adapter, StateAdapter) and adapter.generator


def is_helper(value: object) -> bool:
    """Whether a value is an object whose attributes may be state, rather than state itself."""
    cls = type(value)
    adapter = registry.adapter_for_class(cls)
    if not registry.knows(cls):
        return not (is_standard(cls) or package_of(cls) in _INFRASTRUCTURE or is_code(value))
    if isinstance(adapter, ContainerAdapter):
        return adapter.kind in ("module", "dataclass", "container") or adapter.merges
    is_object = isinstance(adapter, StateAdapter) and not adapter.name
    is_complete = package_of(cls) in ("accelerate", "grain", "keepstep", "torchdata")
    return (is_object or isinstance(adapter, OptimizerAdapter)) and not is_complete


def candidates(obj: object) -> dict[str, Any]:
    """The attributes and members of an object that may be a run's state."""
    cls: type = type(obj)
    own = {k: v for k, v in attributes_of(obj).items() if not is_bookkeeping(cls, k)}
    members = registry.adapter_for_class(cls).members(obj)
    # `weight_norm` and pruning compute `weight` from `weight_v` or `weight_orig` in each pass.
    return {k: v for k, v in own.items() if not {f"{k}_v", f"{k}_orig"} & members.keys()} | members


class Fingerprints:
    """Takes fingerprints of what a capture does not hold.

    Attributes:
        held: The indices of the captured arrays that it has come across under another identity.
    """

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._states = {id(holder.parts) for holder in capture.holders}
        self.held: set[int] = set()
        self._values_left = 0

    def is_saved(self, value: object) -> bool:
        """Whether the capture has this very object, or an array of the same memory."""
        if self._capture.has(value) or id(value) in self._states:
            return True
        if isinstance(registry.adapter_for_class(type(value)), ArrayAdapter):
            index = self._capture.index_of(value)
            self.held.update(() if index is None else (index,))
            return index is not None
        return False

    def of(self, value: object) -> Hashable:
        """A fingerprint, or `None` for what is saved, or is not the kind of thing to be state."""
        self._values_left = _MOST_VALUES
        return self._of(value, _DEPTH)

    def _of(self, value: Any, depth: int) -> Hashable:
        if is_number(value):
            return value if value == value else "nan"
        adapter = registry.adapter_for_class(type(value))
        self._values_left -= 1
        if isinstance(adapter, ValueAdapter) or self._values_left < 0 or self.is_saved(value):
            return None
        if isinstance(adapter, ArrayAdapter):
            try:
                return _of_array(value)
            except (UnsupportedError, RefusedError):
                return _Identity(value)
        if not depth:
            return None
        if isinstance(adapter, StateAdapter) and is_generator(value):
            return self._of(adapter.get_state(value), _DEPTH)
        if is_helper(value):
            return self._of_items(0, candidates(value).values(), depth)
        if isinstance(value, set):
            return len(value), sum(hash(item) for item in _ends(value) if is_number(item))
        if isinstance(adapter, ContainerAdapter) and adapter.resizable:
            items = _ends(value.values() if isinstance(value, Mapping) else value)
            return self._of_items(len(value), items, depth)
        return None

    def _of_items(self, length: int, items: Iterable[Any], depth: int) -> Hashable:
        found = tuple(self._of(item, depth - 1) for item in items)
        # The length of a container of other things, such as hooks, is of no interest.
        return (length, found) if any(item not in (None, ()) for item in found) else ()


def _ends(items: Any) -> list[Any]:
    first = list(itertools.islice(items, _ITEMS_AT_EACH_END))
    if len(first) == len(items) or isinstance(items, set):
        return first
    return first + list(itertools.islice(reversed(items), _ITEMS_AT_EACH_END))


def _of_array(array: Any) -> Hashable:
    adapter, array = registry.resolve(array, "")
    if not isinstance(adapter, ArrayAdapter):  # Such as a sparse tensor.
        return _Identity(array)
    view = adapter.view(array)
    if view.hollow or view.shape is None:
        return None
    memory = view.memory
    if memory is None and adapter.on_host(array):
        memory = _copy_if_small(adapter, array, view)
    if memory is None:
        return _Identity(array), adapter.version(array)
    if len(memory) <= _WINDOWS * _WINDOW_BYTES:
        return view.shape, xxhash.xxh3_64_intdigest(memory)
    hasher, last = xxhash.xxh3_64(), len(memory) - _WINDOW_BYTES
    for window in range(_WINDOWS):
        start = last * window // (_WINDOWS - 1)
        hasher.update(memory[start : start + _WINDOW_BYTES])
    return view.shape, hasher.intdigest(), adapter.version(array)


def _copy_if_small(adapter: ArrayAdapter, array: object, view: View) -> memoryview | None:
    assert view.shape is not None
    size = prod(view.shape) * dtypes.get(view.dtype).size
    if size > _WINDOWS * _WINDOW_BYTES:
        return None
    memory = memoryview(bytearray(size))
    adapter.read(array, boxes.whole(view.shape), memory)
    return memory
