"""Fingerprints: small values that show whether an attribute has changed between two saves.

A fingerprint keeps no object alive, and taking one never waits for a device. An array that is not
in host memory is identified by its identity and its version counter. Large arrays and long
containers are only sampled.
"""

import itertools
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from keepstep.checks.untracked_state.library_attributes import FRAMEWORKS, is_library_attribute
from keepstep.graph import readonly
from keepstep.graph.introspection import attributes_of, is_code, is_standard, package_of
from keepstep.graph.readonly import ReadOnlyArray, ReadOnlyCapture
from keepstep.manifest.sampling import Samples

# The objects of these packages log, load data or distribute work. A resume needs none of their
# attributes.
_INFRASTRUCTURE = FRAMEWORKS | {
    *("accelerate", "jax", "jaxlib", "lightning_fabric", "numpy", "torchdata"),
    *("loguru", "mlflow", "rich", "tensorboard", "tensorboardX", "tqdm", "wandb"),
}
# The objects of these packages are known to put all their state into their state dicts.
_COMPLETE_STATE = ("accelerate", "grain", "keepstep", "torchdata")
_NUMBERS = (int, float, complex, np.number, np.bool_)
_WINDOWS, _WINDOW_BYTES = 128, 2048
_ITEMS_AT_EACH_END = 32
_DEPTH = 4
_MAX_VALUES = 4096


class _Identity:
    """A weak reference that equals another only while both refer to the same live object."""

    def __init__(self, obj: object) -> None:
        self._ref = weakref.ref(obj)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._ref() is other._ref() is not None

    def __hash__(self) -> int:
        return 0


def is_number(value: object) -> bool:
    """Whether a value is a Python or NumPy scalar number."""
    return issubclass(type(value), _NUMBERS)


def is_helper(value: object) -> bool:
    """Whether a value is a *helper*: an object whose attributes may hold unsaved training state.

    Examples are a module, an optimizer, or an instance of a user's own class. Arrays, built-in
    containers, functions, and the objects of logging libraries are not helpers.
    """
    cls = type(value)
    if not readonly.has_adapter(cls):
        return not (is_standard(cls) or package_of(cls) in _INFRASTRUCTURE or is_code(value))
    if readonly.has_named_fields(cls):
        return True
    return readonly.chooses_own_state(cls) and package_of(cls) not in _COMPLETE_STATE


def candidates(obj: object) -> dict[str, object]:
    """The attributes and members of an object that may hold the state of a run, by name."""
    cls: type = type(obj)
    own = {k: v for k, v in attributes_of(obj).items() if not is_library_attribute(cls, k)}
    members = readonly.members(obj)
    # `weight_norm` and pruning recompute `weight` from `weight_v` or `weight_orig` in each forward
    # pass.
    kept = {k: v for k, v in own.items() if not {f"{k}_v", f"{k}_orig"} & members.keys()}
    return {**kept, **members}


class Fingerprints:
    """Computes fingerprints of the attribute values that one save leaves out.

    Create one instance per save, and call `of` on each value. If an attribute's fingerprints from
    two saves differ, the attribute has changed. Values that `capture` holds get no fingerprint,
    because they are saved.

    Attributes:
        held: The indices of the saved arrays that `is_saved` has matched to a different array
            object with the same memory, as with a parameter and its detached tensor in a state
            dict.
    """

    def __init__(self, capture: ReadOnlyCapture) -> None:
        self._capture = capture
        self._states = {id(captured.state) for captured in capture.stateful_objects}
        self.held: set[int] = set()
        self._values_left = 0

    def is_saved(self, value: object) -> bool:
        """Whether the capture holds this exact object, or an array with the same memory."""
        if self._capture.has(value) or id(value) in self._states:
            return True
        if readonly.is_array(value):
            index = self._capture.index_of(value)
            self.held.update(() if index is None else (index,))
            return index is not None
        return False

    def of(self, value: object) -> Hashable:
        """Return a value's fingerprint, or `None` if the value is saved or is not worth tracking.

        A number is its own fingerprint. A container or a helper object is summarized by the
        fingerprints of its contents.
        """
        self._values_left = _MAX_VALUES
        return self._of(value, _DEPTH)

    def _of(self, value: Any, depth: int) -> Hashable:
        if is_number(value):
            return value if value == value else "nan"
        self._values_left -= 1
        if readonly.is_immutable_value(value) or self._values_left < 0 or self.is_saved(value):
            return None
        if readonly.is_array(value):
            try:
                return _of_array(ReadOnlyArray(value))
            except readonly.UNREADABLE_ARRAY_ERRORS:
                return _Identity(value)
        if not depth:
            return None
        if readonly.is_rng(value):
            return self._of(readonly.rng_state(value), _DEPTH)
        if is_helper(value):
            return self._of_items(0, candidates(value).values(), depth)
        if isinstance(value, set):
            return len(value), sum(hash(item) for item in _ends(value) if is_number(item))
        if readonly.is_resizable_container(value):
            items = _ends(value.values() if isinstance(value, Mapping) else value)
            return self._of_items(len(value), items, depth)
        return None

    def _of_items(self, length: int, items: Iterable[object], depth: int) -> Hashable:
        """Combine the fingerprints of a container's items. Returns `()` if no item has one."""
        found = tuple(self._of(item, depth - 1) for item in items)
        # A container without any state, such as a list of hooks, may change its length freely.
        return (length, found) if any(item not in (None, ()) for item in found) else ()


def _ends(items: Any) -> list[object]:
    """The first and last items of a container. For a set, only the first items."""
    first = list(itertools.islice(items, _ITEMS_AT_EACH_END))
    if len(first) == len(items) or isinstance(items, set):
        return first
    return first + list(itertools.islice(reversed(items), _ITEMS_AT_EACH_END))


def _of_array(array: ReadOnlyArray) -> Hashable:
    """Fingerprint an array by a hash of its bytes in host memory, or else by its identity."""
    if not array.is_dense:
        return _Identity(array.array)
    if array.shape is None:
        return None
    memory = array.host_bytes(max_copy_size=_WINDOWS * _WINDOW_BYTES)
    if memory is None:
        return _Identity(array.array), array.version()
    if len(memory) <= _WINDOWS * _WINDOW_BYTES:
        return array.shape, xxhash.xxh3_64_intdigest(memory)
    samples = Samples.spread(len(memory), _WINDOWS, _WINDOW_BYTES).of(memory)
    return array.shape, xxhash.xxh3_64_intdigest(samples + memory[-_WINDOWS:]), array.version()
