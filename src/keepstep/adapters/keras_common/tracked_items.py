"""Adapters for the lists and dicts among a layer's or a module's attributes.

Only the items that the framework tracks, such as variables and layers, count as state.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from keepstep.graph import registry
from keepstep.graph.adapter import Adapter, Children, ContainerAdapter, RefusedError

K = TypeVar("K")


class InPlaceAdapter(ContainerAdapter):
    """The base for objects whose children are all filled in place, and never replaced."""

    kind, fixed_types = "module", True

    def update(self, obj: object, changes: dict[Hashable, object]) -> None:
        raise RefusedError(f"its part {next(iter(changes))!r} would have to be replaced")


@dataclass
class _Nested:
    """Wraps a nested container, so that it is handled by its parent's adapter."""

    adapter: "TrackedItemsAdapter"
    container: object


class _NestedAdapter(Adapter):
    def resolve(self, obj: _Nested) -> tuple[Adapter, object]:
        return obj.adapter, obj.container


registry.add(_NestedAdapter(), _Nested)


class TrackedItemsAdapter(InPlaceAdapter):
    """Handles a list, a tuple or a dict, and skips the items that the framework does not track."""

    fixed_types = False  # In a list, `None` is the placeholder for an item that is not tracked.

    def __init__(self, tracks: Callable[[object], bool]) -> None:
        self._tracks = tracks

    def children(self, obj: Any) -> Children:
        if isinstance(obj, Mapping):
            return self.pick(obj.items())
        if hasattr(obj, "_fields"):
            return self.pick(zip(obj._fields, obj, strict=True))
        found = self.pick(enumerate(obj))
        return [found.get(index) for index in range(max(found, default=-1) + 1)]

    def pick(self, items: Iterable[tuple[K, object]]) -> dict[K, object]:
        """Return the key-value pairs whose value is tracked, or contains something that is."""
        return {
            key: _Nested(self, item) if isinstance(item, list | tuple | Mapping) else item
            for key, item in items
            if self._holds(item, ())
        }

    def _holds(self, item: object, above: tuple[int, ...]) -> bool:
        """Whether an item is tracked, or contains something that is.

        `above` has the `id`s of the enclosing containers, to detect cycles.
        """
        if self._tracks(item):
            return True
        if not isinstance(item, list | tuple | Mapping) or id(item) in above:
            return False
        inside = item.values() if isinstance(item, Mapping) else item
        return any(self._holds(part, (*above, id(item))) for part in inside)
