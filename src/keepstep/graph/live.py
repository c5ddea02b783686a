"""Questions about live objects that need no checkpoint."""

from collections.abc import Iterator
from typing import Any

from keepstep.graph import registry, values
from keepstep.graph.adapter import (
    Adapter,
    ArrayAdapter,
    CodeAdapter,
    CollectionAdapter,
    ContainerAdapter,
    Fill,
    StateAdapter,
    base_of,
)
from keepstep.manifest import paths
from keepstep.manifest.saved import Holds


def survey(root: object, path: str, *, deep: bool = False) -> Iterator[tuple[Adapter, Any]]:
    """Yield the arrays, functions and stateful objects under `root`, each with its adapter.

    With `deep`, it yields data containers too, and also enters modules.
    """
    seen: dict[int, Any] = {}
    stack = [(path, root)]
    while stack:
        path, obj = stack.pop()
        adapter, obj = registry.resolve(obj, path)
        if id(obj) in seen:
            continue
        seen[id(obj)] = obj
        if deep or adapter.stateful or isinstance(adapter, ArrayAdapter | CodeAdapter):
            yield adapter, obj
        if isinstance(adapter, ContainerAdapter) and (deep or not adapter.stateful):
            _, segments, items = values.split(adapter.children(obj), adapter.kind, path)
            pairs = [
                pair
                for pair in zip(segments, items, strict=True)
                if not values.is_json_value(pair[1])
            ]
            stack.extend((paths.join(path, segment), item) for segment, item in reversed(pairs))
            stack.append((path, base_of(adapter, obj)))
        elif isinstance(adapter, StateAdapter) and not adapter.stateful and not deep:
            stack.append((path, adapter.get_state(obj)))


def holds(root: object, path: str, *, enough: Holds = Holds.OBJECTS) -> Holds:
    """Return whether there are arrays or stateful objects under `root`.

    The search stops as soon as it has found any of `enough`.
    """
    found = Holds.NOTHING
    for adapter, obj in survey(root, path):
        if isinstance(adapter, ArrayAdapter):
            found |= Holds.ARRAYS | Holds.OBJECTS if adapter.view(obj).role else Holds.ARRAYS
        elif adapter.stateful:
            found |= Holds.OBJECTS
        if found & enough:
            break
    return found


def is_empty(root: object, path: str) -> bool:
    """Whether a collection holds nothing but other empty collections."""
    for adapter, obj in survey(root, path, deep=True):
        if isinstance(adapter, CollectionAdapter):
            items = values.split(adapter.children(obj), adapter.kind, path)[2]
            if any(map(values.is_json_value, items)):
                return False
        elif obj is not None:  # A container that extends no other object has `None` as its base.
            return False
    return True


def only_replaceable(root: object, path: str) -> bool:
    """Whether a container holds arrays, all of which a restore would replace, not fill."""
    found = [
        isinstance(adapter, ArrayAdapter) and adapter.view(obj).fill is Fill.REPLACE
        for adapter, obj in survey(root, path)
    ]
    return bool(found) and all(found)


def extends_another(obj: object) -> bool:
    """Whether a container shares its path with another object, as a `Checkpoint` may."""
    adapter = registry.adapter_for_class(type(obj))
    return base_of(adapter, obj) is not None
