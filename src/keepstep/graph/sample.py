"""Taking a small sample of live objects' state, at a cost that does not grow with their size.

Which values are sampled depends only on the objects' structure, so two processes in the same state
take equal samples. No module's `state_dict` is called, since that may copy or gather its weights.
"""

import contextlib
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np
import xxhash
from msgspec import Struct, field

from keepstep.graph import array_samples, registry, values
from keepstep.graph.adapter import (
    Adapter,
    ArrayAdapter,
    Children,
    ContainerAdapter,
    HasMembers,
    OptimizerAdapter,
    RandomGenerator,
    StateAdapter,
    ValueAdapter,
    View,
    extended_root,
    wrapped_optimizers,
)
from keepstep.manifest import dtypes, paths
from keepstep.runtime.walking import walking

# The arrays to sample in all. Each top-level object gets its share, and at least `_LEAST_ARRAYS`.
_ARRAYS, _LEAST_ARRAYS = 24, 4
# A container with more children than this is taken for data, and only a few of them are read.
_MOST_CHILDREN = 48
_MOST_SORTED = 2000
_MOST_OBJECTS, _RESERVED_OBJECTS = 600, 16
_SCALARS_PER_OBJECT = 3
_MOST_DEPTH = 24
_SLOW_SECONDS = 0.1

is_comparing = ContextVar("keepstep compares states", default=False)


@contextlib.contextmanager
def comparing(*, enabled: bool = True) -> Iterator[None]:
    """Make each loader's `state_dict` fit for comparing two runs, and not for restoring.

    It then never calls the iterable, which for a save may even have to fetch a batch. It also
    leaves out settings such as `num_workers`, which an exact resume may change.
    """
    token = is_comparing.set(enabled)
    try:
        yield
    finally:
        is_comparing.reset(token)


class Values(Struct, array_like=True, frozen=True):
    """A few values of one array, as bytes."""

    dtype: str
    data: bytes

    def as_floats(self) -> dtypes.Array:
        """Decode the values."""
        with np.errstate(all="ignore"):
            return np.frombuffer(self.data, dtypes.to_numpy(self.dtype)).astype(np.float64)


class Sample(Struct, omit_defaults=True):
    """Some of the values under an object, by path. Strings are never included.

    Attributes:
        discrete: The values that rounding cannot affect: integers, the lengths of long containers,
            and digests of integer arrays such as RNG states. A digest begins with `#`.
        numbers: Python's floats, as text, since JSON has no NaN.
        arrays: Values of the floating-point arrays, and of quantized weights and optimizer state.
        opaque: The paths of the objects whose state can differ between two equal runs.
    """

    discrete: dict[str, int | str] = field(default_factory=dict)
    numbers: dict[str, str] = field(default_factory=dict)
    arrays: dict[str, Values] = field(default_factory=dict)
    opaque: list[str] = field(default_factory=list)

    def leaves(self) -> dict[str, object]:
        """Return all values by path."""
        return {**self.discrete, **self.numbers, **self.arrays}


def take(root: object, slow: set[str] | None = None) -> Sample:
    """Sample the state under `root`. An object that cannot be read is skipped.

    Args:
        slow: The paths of the objects whose `state_dict` takes too long to be called. Any that
            turns out to be slow is added. With `None`, all are called.
    """
    sampler = _Sampler(slow)
    with walking(), comparing():
        sampler.visit_root(root, _ARRAYS)
    return sampler.finish()


def take_each(objects: Mapping[str, object], slow: set[str] | None) -> dict[str, Sample]:
    """Take a small sample of each of several objects, with one transfer from each device."""
    sampler, found = _Sampler(slow), {}
    with walking(), comparing():
        for name, obj in objects.items():
            found[name] = sampler.begin()
            sampler.visit(obj, paths.spell(name), 2 * _LEAST_ARRAYS, 0, False)
            sampler.visit_optimizers()
    sampler.finish()
    return found


def of_arrays(arrays: Iterable[tuple[ArrayAdapter, object]]) -> set[object]:
    """Return the values that a `Sample` would hold for each of some arrays."""
    sampler = _Sampler(None)
    for index, (adapter, array) in enumerate(arrays):
        sampler.add_array(adapter, array, str(index), False)
    return set(sampler.finish().leaves().values())


class _Sampler:
    """One walk. Each visit has a *budget*: about how many arrays it may sample."""

    def __init__(self, slow: set[str] | None) -> None:
        self._slow = slow
        self._arrays: list[tuple[ArrayAdapter, object, View]] = []
        self._destinations: list[tuple[Sample, str, bool]] = []
        self._optimizers: list[tuple[OptimizerAdapter, object, str, int]] = []
        self.begin()

    def begin(self) -> Sample:
        """Start a new sample, which `finish` completes."""
        self._sample = Sample()
        # It holds the objects as well as their paths, so that no `id` is reused.
        self._seen: dict[int, tuple[object, str]] = {}
        self._objects_left = _MOST_OBJECTS
        return self._sample

    def finish(self) -> Sample:
        """Read the arrays that the walk has chosen, and return the last sample."""
        found = array_samples.read(self._arrays)
        for index, data in found.items():
            (sample, path, is_number), view = self._destinations[index], self._arrays[index][2]
            if is_number:
                sample.arrays[path] = Values(view.dtype, data)
            else:
                sample.discrete[path] = "#" + xxhash.xxh3_64_hexdigest(
                    dtypes.canonical(data, view.dtype)
                )
        return self._sample

    def visit_root(self, root: object, budget: int) -> None:
        """Visit each top-level object, so that a small one beside a large one is not missed."""
        adapter, root = registry.resolve(root, "")
        if isinstance(adapter, ContainerAdapter) and adapter.kind in ("checkpoint", "dict"):
            self._visit_children(adapter.children(root), adapter.kind, "", budget, 0, False, True)
            if (base := extended_root(adapter, root)) is not None:
                self.visit_root(base, budget)
        else:
            self.visit(root, "", budget, 0, False)
        self.visit_optimizers()

    def visit(self, obj: object, path: str, budget: int, depth: int, in_model: bool) -> None:
        """Visit one object. `in_model` says that it is below a module or an optimizer."""
        if self._objects_left <= 0 or depth > _MOST_DEPTH:
            return
        self._objects_left -= 1
        # The save itself reports an object that cannot be tracked.
        try:
            adapter, obj = registry.resolve(obj, path)
            if isinstance(adapter, ValueAdapter):
                self._add_scalar(obj, path)
            elif id(obj) not in self._seen:
                self._seen[id(obj)] = obj, path
                self._visit_resolved(adapter, obj, path, budget, depth + 1, in_model)
        except Exception:
            return

    def _visit_resolved(
        self, adapter: Adapter, obj: object, path: str, budget: int, depth: int, in_model: bool
    ) -> None:
        if isinstance(adapter, ArrayAdapter):
            self.add_array(adapter, obj, path, in_model)
        elif isinstance(adapter, OptimizerAdapter):
            self._optimizers.append((adapter, obj, path, budget))
        elif isinstance(adapter, ContainerAdapter):
            if (base := extended_root(adapter, obj)) is not None:
                self.visit(base, path, budget, depth, in_model)
            in_model = in_model or adapter.kind == "module"
            # `children` would copy a replay buffer of any length.
            children: Any = obj if type(obj) in (list, deque) else adapter.children(obj)
            self._visit_children(children, adapter.kind, path, budget, depth, in_model)
        elif isinstance(adapter, HasMembers):
            self._visit_children(adapter.members(obj), "module", path, budget, depth, True)
        elif isinstance(adapter, StateAdapter):
            self._visit_state(adapter, obj, path, budget, depth, in_model)

    def _visit_state(
        self, adapter: StateAdapter, obj: object, path: str, budget: int, depth: int, in_model: bool
    ) -> None:
        if not adapter.is_comparable:
            self._sample.opaque.append(path)
            return
        if self._slow is not None and path in self._slow:
            return
        began = time.monotonic()
        state = adapter.get_state(obj)
        if self._slow is not None and time.monotonic() - began > _SLOW_SECONDS:
            self._slow.add(path)
        if isinstance(adapter, RandomGenerator):
            budget, in_model = _MOST_CHILDREN**2, False
        elif inner := wrapped_optimizers(adapter, obj, state):
            self.visit(inner, paths.join(path, paths.INNER_OPTIMIZERS), budget, depth, True)
        self.visit(state, path, budget, depth, in_model or hasattr(type(obj), "zero_grad"))

    def _visit_children(
        self,
        children: Children,
        kind: str,
        path: str,
        budget: int,
        depth: int,
        in_model: bool,
        is_root: bool = False,
    ) -> None:
        prefix, others = paths.join(path, ""), []
        keys: Any = list(children) if isinstance(children, dict) else range(len(children))
        if len(keys) > _MOST_CHILDREN:
            self._sample.discrete[f"{prefix}[length]"] = len(keys)
            if isinstance(children, dict) and len(keys) <= _MOST_SORTED:
                if any(issubclass(cls, tuple | None) for cls in set(map(type, children.values()))):
                    keys = [key for key in keys if not _is_placeholder(children[key])]
                # The order of the keys can differ in a new process.
                with contextlib.suppress(TypeError):
                    keys = sorted(keys)
            keys, is_root = _spread(keys, min(max(budget, 2), _MOST_CHILDREN), path), False
        for key in keys:
            child = children[key]
            if _is_placeholder(child) or type(child) is str:
                continue
            if not isinstance(children, dict) or kind == paths.FLAT:
                below = prefix + str(key)
            else:
                below = prefix + paths.spell(key if type(key) is str else values.encode(key, path))
            if type(child) in (int, float, bool):
                self._add_scalar(child, below)
            else:
                others.append((below, child))
        self._objects_left -= (len(keys) - len(others)) // _SCALARS_PER_OBJECT
        if is_root:
            for below, child in others:
                self._objects_left = max(self._objects_left, _MOST_OBJECTS // 4)
                self.visit(child, below, max(budget // len(others), _LEAST_ARRAYS), depth, in_model)
        else:
            self._share(others, path, budget, depth, in_model)

    def _share(
        self, children: list[tuple[str, object]], path: str, budget: int, depth: int, in_model: bool
    ) -> None:
        """Divide a budget among children. What one of them leaves goes to those after it."""
        if len(children) > budget:
            first = _spread(range(len(children)), budget, path)
            # The others stand in for a chosen child that has no array, such as a dropout layer.
            order = dict.fromkeys([*first, *range(len(children))])
            children = [children[index] for index in order]
        stop = len(self._arrays) + budget
        for position, (below, child) in enumerate(children):
            if (left := stop - len(self._arrays)) <= 0:
                break
            later = len(children) - position - 1
            # A large child with no arrays, like a frozen part's optax state, must not end the walk.
            reserved = min(max(self._objects_left, 0) // 4, later * _RESERVED_OBJECTS)
            self._objects_left -= reserved
            self.visit(child, below, -(-left // (later + 1)), depth, in_model)
            self._objects_left += reserved

    def visit_optimizers(self) -> None:
        """Visit the optimizers. They come last, since their state is named by parameter path."""
        while self._optimizers:
            with contextlib.suppress(Exception):
                self._objects_left = max(self._objects_left, _MOST_OBJECTS // 4)
                self._visit_optimizer(*self._optimizers.pop(0))

    def _visit_optimizer(
        self, adapter: OptimizerAdapter, obj: object, path: str, budget: int
    ) -> None:
        groups = adapter.groups(obj)
        for index in _spread(range(len(groups)), _LEAST_ARRAYS, path):
            below = paths.join(path, f"param_groups/{index}")
            self._visit_children(groups[index].settings, "dict", below, budget, 1, True)
        self._visit_children(adapter.children(obj), "dict", path, budget, 1, True)
        if inner := adapter.inner_optimizers(obj):
            self.visit(inner, paths.join(path, paths.INNER_OPTIMIZERS), budget, 1, True)
        params = [param for group in groups for param in group.params]
        trained = [at for at, param in enumerate(params) if getattr(param, "requires_grad", True)]
        known = [index for index in trained if id(params[index]) in self._seen]
        count = max(budget // 4, 2)
        # The parameters are sampled through the optimizer too, or a few trained ones could be
        # missed among many frozen ones.
        chosen = [*_spread(known, count // 2, path), *_spread(trained, count, path)]
        for index in dict.fromkeys(chosen):
            name = self._seen.get(id(params[index]), (None, f"[{index}]"))[1]
            below = paths.join(path, f"state/{name}")
            self.visit(params[index], below, 1, 1, True)
            slots = adapter.slots(obj, params[index])
            self._visit_children(slots, "dict", below, _LEAST_ARRAYS, 1, True)

    def _add_scalar(self, value: object, path: str) -> None:
        if isinstance(value, float | np.floating):
            self._sample.numbers[path] = repr(float(value))
        elif isinstance(value, int | np.integer | np.bool_):
            number = int(value)
            self._sample.discrete[path] = number if number.bit_length() < 64 else hex(number)

    def add_array(self, adapter: ArrayAdapter, array: object, path: str, in_model: bool) -> None:
        """Choose an array, which `finish` reads."""
        view = adapter.view(array)
        if view.is_abstract or view.shape is None or 0 in view.shape:
            return
        if view.dtype.startswith("complex"):
            return
        # Rounding changes quantized values, as it does floats.
        is_quantized = in_model and view.dtype in ("int8", "uint8") and bool(view.shape)
        is_number = is_quantized or dtypes.get(view.dtype).floating
        self._arrays.append((adapter, array, view))
        self._destinations.append((self._sample, path, is_number))


def _is_placeholder(child: object) -> bool:
    """Whether a child is `None` or an empty tuple, as optax's state of a frozen parameter is."""
    return child is None or (isinstance(child, tuple) and not child)


def _spread(items: Any, count: int, path: str) -> list[Any]:
    """Choose `count` evenly spaced items. The path shifts them, so that alike layers differ."""
    if len(items) <= count:
        return list(items)
    shift = zlib.crc32(path.encode(errors="replace")) % len(items)
    return [items[(index * len(items) + shift) // count] for index in range(count)]
