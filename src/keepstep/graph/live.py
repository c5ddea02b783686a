"""Walks over live objects to answer questions about them, without building a graph to save."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from keepstep.graph import registry, values
from keepstep.graph.adapter import (
    Adapter,
    ArrayAdapter,
    Children,
    CodeAdapter,
    CollectionAdapter,
    ContainerAdapter,
    Fill,
    RefusedError,
    StateAdapter,
    extended_root,
)
from keepstep.manifest import paths
from keepstep.manifest.saved import Holds

# Live objects, each with its path.
Parts = list[tuple[str, object]]


@dataclass(slots=True)
class Resolved:
    """An object together with the adapter to use for it, which its class would not lead to."""

    adapter: Adapter
    obj: object


class _ResolvedAdapter(Adapter):
    def resolve(self, obj: Resolved) -> tuple[Adapter, object]:
        return obj.adapter, obj.obj


registry.add(_ResolvedAdapter(), Resolved)


class Reached(NamedTuple):
    """An object that `walk` has reached. `is_first` is false if another path led to it before."""

    path: str
    adapter: Adapter
    obj: object
    is_first: bool


def walk(
    starts: Parts, expand: Callable[[Adapter, object, str], Parts], *, skip_errors: bool = False
) -> Iterator[Reached]:
    """Yield the objects in `starts` and all those under them, depth first.

    Args:
        starts: The objects to begin with.
        expand: Returns the parts of an object to visit next. It is called once for each object.
        skip_errors: Skip an object that cannot be tracked or expanded, instead of raising.
    """
    seen: dict[int, object] = {}  # It keeps the objects alive, so that no `id` is reused.
    stack = starts[::-1]
    while stack:
        path, given = stack.pop()
        try:
            adapter, obj = registry.resolve(given, path)
            is_first, seen[id(obj)] = id(obj) not in seen, obj
            yield Reached(path, adapter, obj, is_first)
            if is_first:
                stack += reversed(expand(adapter, obj, path))
        except RefusedError as error:
            if not skip_errors:
                raise registry.refusal(path, error) from None
        except Exception:
            if not skip_errors:
                raise


def with_paths(children: Children, kind: str, path: str, *, json_values: bool = False) -> Parts:
    """Return a container's children with their paths.

    Simple values, such as numbers and strings, are left out unless `json_values` is true.
    """
    _, segments, items = values.split(children, kind, path)
    return [
        (paths.join(path, segment), item)
        for segment, item in zip(segments, items, strict=True)
        if json_values or not values.is_json_value(item)
    ]


def extended_object(adapter: Adapter, obj: object, path: str) -> Parts:
    """For a container such as `Checkpoint(root)`, return `[(path, root)]`, and otherwise `[]`."""
    base = extended_root(adapter, obj)
    return [] if base is None else [(path, base)]


def survey(root: object, path: str, *, deep: bool = False) -> Iterator[tuple[Adapter, object]]:
    """Yield the arrays, functions and stateful objects under `root`, each with its adapter.

    With `deep`, also yield containers and other values, and look inside modules.
    """

    def expand(adapter: Adapter, obj: object, path: str) -> Parts:
        if isinstance(adapter, ContainerAdapter) and (deep or not adapter.stateful):
            children = with_paths(adapter.children(obj), adapter.kind, path)
            return extended_object(adapter, obj, path) + children
        if isinstance(adapter, StateAdapter) and not adapter.stateful and not deep:
            return [(path, adapter.get_state(obj))]
        return []

    for _, adapter, obj, is_first in walk([(path, root)], expand):
        if is_first and (
            deep or adapter.stateful or isinstance(adapter, ArrayAdapter | CodeAdapter)
        ):
            yield adapter, obj


def holds(root: object, path: str, *, enough: Holds = Holds.OBJECTS) -> Holds:
    """Return flags for whether there are arrays, and weights or stateful objects, under `root`.

    The search stops at the first find that is in `enough`, so the other flag may be missing.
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
        elif obj is not None:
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
    """Whether `obj` adds its children to another object's, as `Checkpoint(root, step=...)` does."""
    adapter = registry.adapter_for_class(type(obj))
    return extended_root(adapter, obj) is not None
