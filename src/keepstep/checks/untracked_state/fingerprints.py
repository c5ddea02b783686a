"""Fingerprints: small values that show whether an attribute has changed between two saves.

A fingerprint keeps no object alive. Large arrays and long containers are only sampled. An array
whose values are hard to reach is identified by its identity and its version counter.
"""

import itertools
import weakref
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from keepstep.checks.untracked_state.library_attributes import FRAMEWORKS, is_internal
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


@dataclass(frozen=True)
class _Version:
    """An array's count of in-place writes. It shows a change, but differs between processes."""

    number: int


def digest(fingerprint: Hashable) -> str:
    """A short text that is equal in two processes for the fingerprints of equal values.

    It is empty if the fingerprint could not read the value, as for a sparse tensor.
    """
    if isinstance(fingerprint, _Identity):
        return ""
    if isinstance(fingerprint, tuple | frozenset):
        parts = [digest(part) for part in fingerprint if not isinstance(part, _Version)]
        text = " ".join(parts if isinstance(fingerprint, tuple) else sorted(parts))
        return xxhash.xxh3_64_hexdigest(f"({text})".encode()) if all(parts) else ""
    value: Any = fingerprint
    is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    text = hex(int(value)) if is_whole else repr(value)
    return xxhash.xxh3_64_hexdigest(text.encode())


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


def candidates(obj: object, members: Mapping[str, object]) -> dict[str, object]:
    """The attributes and members of an object that may hold the state of a run, by name."""
    cls: type = type(obj)
    own = {k: v for k, v in attributes_of(obj).items() if not is_internal(cls, k)}
    # `weight_norm` and pruning recompute `weight` from `weight_v` or `weight_orig` in each forward
    # pass.
    kept = {k: v for k, v in own.items() if not {f"{k}_v", f"{k}_orig"} & members.keys()}
    return {**kept, **members}


class Fingerprints:
    """Computes fingerprints of the attribute values that one save leaves out.

    Create one instance per save, and call `of` on each value. If an attribute's fingerprints from
    two saves differ, the attribute has changed. Values that `capture` holds get no fingerprint,
    because they are saved.
    """

    def __init__(self, capture: ReadOnlyCapture) -> None:
        self._capture = capture
        self._states = {id(captured.state) for captured in capture.stateful_objects}
        self._held: set[int] = set()
        self._values_left = 0

    def is_saved(self, value: object) -> bool:
        """Whether the capture holds this exact object, or an array with the same memory."""
        if self._capture.has(value) or id(value) in self._states:
            return True
        if readonly.is_array(value):
            index = self._capture.index_of(value)
            self._held.update(() if index is None else (index,))
            return index is not None
        return False

    def is_alias(self, value: object) -> bool:
        """Whether an array has the memory of another array that `is_saved` was asked about.

        That is how a parameter relates to its detached tensor in a state dict.
        """
        return readonly.is_array(value) and self._capture.index_of(value) in self._held

    def of(self, value: object) -> Hashable:
        """Return a value's fingerprint, or `None` if the value is saved or is not worth tracking.

        A number is its own fingerprint. A container or a helper object is summarized by the
        fingerprints of its contents.
        """
        self._values_left = _MAX_VALUES
        return self._of(value, _DEPTH)

    def _of(self, value: Any, depth: int) -> Hashable:
        if is_number(value):
            return _python_number(value)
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
            return self._of_items(0, candidates(value, readonly.members(value)).items(), depth)
        if isinstance(value, set):  # The order of a set differs between processes.
            numbers = filter(is_number, list(value)) if len(value) <= _MAX_VALUES else ()
            return len(value), sum(map(hash, numbers))
        if isinstance(value, Mapping) and readonly.is_resizable_container(value):
            return self._of_items(len(value), _ends(value.items()), depth)
        if readonly.is_resizable_container(value):
            return self._of_items(len(value), enumerate(_ends(value)), depth)
        return None

    def _of_items(self, length: int, items: Iterable[tuple[Any, Any]], depth: int) -> Hashable:
        """Combine the fingerprints of keys and their values. Returns `()` if no value has one."""
        found = frozenset(
            (key if type(key) in (int, str) else None, fingerprint)
            for key, item in items
            if (fingerprint := self._of(item, depth - 1)) not in (None, ())
        )
        # A container without any state, such as a list of hooks, may change its length freely.
        return (length, found) if found else ()


def _python_number(value: Any) -> Hashable:
    if value != value:
        return "nan"
    number: Hashable = value.item() if isinstance(value, np.generic) else value
    return number


def _ends(items: Any) -> list[Any]:
    """The first and last items of a container."""
    first = list(itertools.islice(items, _ITEMS_AT_EACH_END))
    if len(first) == len(items):
        return first
    return first + list(itertools.islice(reversed(items), _ITEMS_AT_EACH_END))


def _of_array(array: ReadOnlyArray) -> Hashable:
    """Fingerprint an array by a hash of its bytes, or else by its identity."""
    if not array.is_dense:
        return _Identity(array.array)
    if array.shape is None:
        return None
    memory = array.all_bytes(max_copy_size=_WINDOWS * _WINDOW_BYTES)
    if memory is None and (on_device := array.device_samples()) is not None:
        return array.shape, xxhash.xxh3_64_intdigest(on_device), _Version(array.version())
    if memory is None:
        return _Identity(array.array), array.version()
    if len(memory) <= _WINDOWS * _WINDOW_BYTES:
        return array.shape, xxhash.xxh3_64_intdigest(memory)
    samples = Samples.spread(len(memory), _WINDOWS, _WINDOW_BYTES).of(memory)
    sampled = xxhash.xxh3_64_intdigest(samples + memory[-_WINDOWS:])
    return array.shape, sampled, _Version(array.version())
