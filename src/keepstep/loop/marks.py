"""Marks: copies of the RNG states and counters, taken where code begins that a resume replays.

A mark maps paths to plain values. It has the global RNG states, and the RNGs, numbers and tiny
arrays (such as JAX keys, but no weights) near the top of the tracked objects.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from keepstep.checkpoint import global_rngs
from keepstep.data import seeding
from keepstep.graph import registry
from keepstep.graph.adapter import (
    ArrayAdapter,
    CollectionAdapter,
    ContainerAdapter,
    Fill,
    RandomGenerator,
    Rebuildable,
)
from keepstep.manifest import boxes, dtypes, paths
from keepstep.manifest.schema import ArrayInfo

Mark = dict[str, Any]

_GLOBAL = "%global/"  # No path has a bare percent sign.
# A mark is taken in every epoch, so its cost must not grow with the model.
_MOST_VISITS, _MOST_ITEMS, _MOST_ELEMENTS = 100, 32, 4
_NUMBERS = (bool, int, float)


def take(root: object) -> Mark:
    """Return a mark of the global RNGs and of the objects under `root`."""
    mark = {_GLOBAL + name: state for name, state in global_rngs.live_states().items()}
    for path, obj in nearest_objects(root):
        # An array may have been donated, or be spread over other processes.
        with contextlib.suppress(Exception):
            if (value := read(obj)) is not None:
                mark[path] = value
    return mark


def apply(mark: Mark, root: object) -> None:
    """Set the global RNGs and the objects under `root` to their values in a mark."""
    for name, generator in seeding.global_rngs().items():
        # The devices may have changed. The restore reports that, and any other mismatch.
        with contextlib.suppress(Exception):
            if _GLOBAL + name in mark:
                generator.set_state(mark[_GLOBAL + name])
    _set(mark, root, "")


def clear(cleared: list[str], root: object) -> None:
    """Put `None` at some paths under `root`, so that a restore creates the values there anew."""
    _set(dict.fromkeys(cleared), root, "")


def tracked_rngs(root: object) -> list[object]:
    """Return the RNG objects that a mark of `root` covers."""
    return [
        obj
        for _, obj in nearest_objects(root)
        if isinstance(registry.adapter_for_class(type(obj)), RandomGenerator)
    ]


def nearest_objects(root: object) -> Iterator[tuple[str, object]]:
    """Yield the objects nearest to `root`, each with its path."""
    queue, visits = deque([("", root)]), _MOST_VISITS
    while queue and visits:
        path, obj = queue.popleft()
        visits -= 1
        yield path, obj
        for key, child in _children(obj).items() if len(queue) < visits else ():
            if type(child) in _NUMBERS:  # A config's many numbers must not crowd out an RNG.
                yield _join(path, key), child
            elif child is not None and type(child) is not str:
                queue.append((_join(path, key), child))


def _join(path: str, key: object) -> str:
    return paths.join(path, str(key))


def _children(obj: Any) -> dict[Any, Any]:
    adapter = registry.adapter_for_class(type(obj))
    if not isinstance(adapter, ContainerAdapter):
        return {}
    with contextlib.suppress(Exception):  # The first save reports an object that cannot be read.
        if not isinstance(adapter, CollectionAdapter) or len(obj) <= _MOST_ITEMS:
            children = adapter.children(obj)
            return children if isinstance(children, dict) else dict(enumerate(children))
    return {}


def read(obj: object, *, with_floats: bool = False) -> Any:
    """Return a copy of a number, an RNG's state or a tiny array, and otherwise `None`.

    A floating-point variable or vector counts only `with_floats`, and never if it is trainable.
    """
    if type(obj) in _NUMBERS:
        return obj
    if isinstance(obj, np.integer | np.floating):
        return [obj.dtype.name, float(obj) if isinstance(obj, np.floating) else int(obj)]
    adapter, obj = registry.resolve(obj, "")
    if isinstance(adapter, RandomGenerator):
        return adapter.get_state(obj)
    if not isinstance(adapter, ArrayAdapter):
        return None
    view = adapter.view(obj)
    if view.shape is None or prod(view.shape) > _MOST_ELEMENTS or view.is_collective:
        return None
    is_left_out = view.role == "trainable" if with_floats else view.shape or view.role
    if "int" not in view.dtype and is_left_out:
        return None
    data = np.empty(prod(view.shape) * dtypes.get(view.dtype).size, np.uint8)
    payload = view.memory or adapter.payloads([obj])[0]
    if isinstance(payload, memoryview):
        data.data[:] = payload
    else:
        payload(boxes.whole(view.shape), data.data)
    return data


def _set(mark: Mark, obj: Any, path: str) -> object:
    """Apply a mark below `path`. Return `obj`, or its replacement if it is immutable."""
    if path in mark:
        with contextlib.suppress(Exception):  # The script has another kind of object here by now.
            return write(obj, mark[path])
        return obj
    if path and not any(marked.startswith(path + "/") for marked in mark):
        return obj
    children = _children(obj)
    new = {key: _set(mark, child, _join(path, key)) for key, child in children.items()}
    changes = {key: child for key, child in new.items() if child is not children[key]}
    adapter = registry.adapter_for_class(type(obj))
    if changes and isinstance(adapter, ContainerAdapter) and adapter.mutable:
        adapter.update(obj, changes)
    elif changes and isinstance(adapter, Rebuildable):
        is_list = isinstance(adapter.children(obj), list)
        parts = list(new.values()) if is_list else new
        return adapter.create(obj, type(obj), adapter.info(obj) or {}, parts)
    return obj


def write(given: object, value: Any, *, with_floats: bool = False) -> object:
    """Load a result of `read`. Return the object, or its replacement if it is immutable."""
    if value is None:
        return None
    if type(given) in _NUMBERS or isinstance(given, np.number):
        if type(value) is list:
            return np.dtype(value[0]).type(value[1])
        return value if type(value) in _NUMBERS else given
    adapter, obj = registry.resolve(given, "")
    if isinstance(adapter, RandomGenerator):
        adapter.set_state(obj, value)
    elif isinstance(adapter, ArrayAdapter):
        if np.array_equal(read(obj, with_floats=with_floats), value):
            return given
        view = adapter.view(obj)
        assert view.shape is not None
        if view.fill is Fill.IN_PLACE:
            adapter.write(obj, view.dtype, boxes.whole(view.shape), value.data)
            adapter.written([obj])
            return given
        info = ArrayInfo(key="", dtype=view.dtype, shape=view.shape, origin=view.origin)
        new = adapter.allocate(info, obj, None)
        new.reshape(-1).view(np.uint8)[:] = value
        new = adapter.finish(new, info, obj, None)
        if view.fill is Fill.REPLACE:
            return new
        adapter.adopt(obj, new)
    return given
