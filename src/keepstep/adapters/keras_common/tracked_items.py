"""The lists and dicts among a module's attributes, of which only the tracked items are state."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from keepstep.graph import registry
from keepstep.graph.adapter import Adapter, Children, ContainerAdapter, RefusedError


class InPlaceAdapter(ContainerAdapter):
    """For an object all of whose children are filled in place."""

    kind, fixed_types = "module", True

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        raise RefusedError(f"its part {next(iter(changes))!r} would have to be replaced")


@dataclass
class _Held:
    adapter: "HolderAdapter"
    container: Any


class _HeldAdapter(Adapter):
    def resolve(self, obj: Any) -> tuple[Adapter, object]:
        return obj.adapter, obj.container


registry.add(_HeldAdapter(), _Held)


class HolderAdapter(InPlaceAdapter):
    """Sees, in a list, a tuple or a dict, only the items that a framework tracks."""

    fixed_types = False  # `None` keeps the place of an item that is not tracked.

    def __init__(self, tracks: Callable[[Any], bool]) -> None:
        self._tracks = tracks

    def children(self, obj: Any) -> Children:
        if isinstance(obj, Mapping):
            return self.pick(obj.items())
        if hasattr(obj, "_fields"):
            return self.pick(zip(obj._fields, obj, strict=True))
        found = self.pick(enumerate(obj))
        return [found.get(index) for index in range(max(found, default=-1) + 1)]

    def pick(self, items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        """Those of some keys and values that are tracked, or hold anything that is."""
        return {
            key: _Held(self, item) if isinstance(item, list | tuple | Mapping) else item
            for key, item in items
            if self._holds(item, ())
        }

    def _holds(self, item: Any, above: tuple[int, ...]) -> bool:
        if self._tracks(item):
            return True
        if not isinstance(item, list | tuple | Mapping) or id(item) in above:
            return False
        inside = item.values() if isinstance(item, Mapping) else item
        return any(self._holds(part, (*above, id(item))) for part in inside)
