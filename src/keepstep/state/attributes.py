"""`Attributes`, which makes the attributes of any object trackable."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

from keepstep.adapters.environments import EnvironmentAdapter
from keepstep.graph import registry
from keepstep.graph.adapter import (
    AcceptsNewKeys,
    Adapter,
    Children,
    CollectionAdapter,
    HasOptionalChildren,
    Info,
    Proxy,
)
from keepstep.graph.attributes import (
    accepts_attribute,
    is_environment,
    is_plain,
    tracked_attributes,
)
from keepstep.graph.framework_attributes import internal_names
from keepstep.graph.introspection import attributes_of, is_code, read_at_once
from keepstep.graph.live import Resolved
from keepstep.manifest import paths
from keepstep.manifest.patterns import PathPatterns, Patterns

_COLLECTIONS = (list, tuple, deque, dict)
# How many values are looked at to learn whether a collection holds objects. The limit keeps a
# replay buffer cheap. An object that the search misses is refused at the save, by its path.
_MOST_SEARCHED = 2000


class Attributes:
    """Tracks the attributes of an object that has no `state_dict`, or an incomplete one.

    A restore fills arrays in place, and sets other values on the object. A plain object in an
    attribute, or in a list or a dict there, is tracked with all of its own attributes. Functions
    are left alone.

    Args:
        obj: Any object.
        *names: The attributes to track. By default all attributes are tracked, except functions and
            the hooks, caches and flags of a framework's own classes, such as `training`.
        exclude: What to leave out: names of attributes, or paths below the object such as
            `"workers/*/lock"`. For an RL environment, a name also applies inside its wrappers.

    Raises:
        AttributeError: The object lacks one of the names.

    Examples:
        >>> class Stopper:
        ...     def __init__(self):
        ...         self.best, self.bad_epochs, self.patience = 0.5, 2, 10
        >>> tracked = keepstep.Attributes(Stopper(), "best", "bad_epochs")
        >>> keepstep.load(keepstep.save("runs/stopper", tracked))
        {'best': 0.5, 'bad_epochs': 2}
        >>> list(keepstep.list_objects(keepstep.Attributes(Stopper(), exclude=["patience"])))
        ['best', 'bad_epochs']
    """

    def __init__(self, obj: object, *names: str, exclude: PathPatterns = ()) -> None:
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"Attributes takes each name as a string of its own, not {name!r}.")
            if not hasattr(obj, name):
                raise AttributeError(
                    f"The {type(obj).__name__} has no attribute {name!r} to track. If it gets one "
                    "later, set it to None first."
                )
        if not names and not (hasattr(obj, "__dict__") or hasattr(obj, "__slots__")):
            raise TypeError(
                f"A {type(obj).__name__} does not list its attributes. Name those to track."
            )
        self.obj, self.names, self._exclude = obj, names, Patterns(exclude, "exclude")

    def __repr__(self) -> str:
        exclude = [f"exclude={self._exclude.texts}"] if self._exclude else []
        return (
            f"Attributes({', '.join([type(self.obj).__name__, *map(repr, self.names), *exclude])})"
        )


@dataclass(frozen=True)
class _Place:
    """Where a value lies below the object that was passed to `Attributes`.

    Attributes:
        is_item: Whether it is in a collection, or below an item of one.
    """

    exclude: Patterns
    path: str = ""
    is_item: bool = False

    def excludes(self, key: object) -> bool:
        return bool(self.exclude and self.exclude.covering(paths.join(self.path, str(key))))

    def child(self, key: object, value: object, *, is_item: bool = False) -> object:
        """Return a child as it is to be tracked: with an adapter for any plain objects in it."""
        cls: type = type(value)
        is_collection = _is_collection(value)
        if registry.knows(cls) and not is_collection:
            return value
        place = _Place(self.exclude, paths.join(self.path, str(key)), self.is_item or is_item)
        if is_collection:
            is_followed = self.exclude_reaches(place.path) or _holds_objects(value)
            return Resolved(_CollectionOfObjects(place, cls), value) if is_followed else value
        if is_environment(cls):
            return Resolved(EnvironmentAdapter(self.exclude, place.path), value)
        return Resolved(_PlainAdapter(place), value) if is_plain(value) else value

    def exclude_reaches(self, path: str) -> bool:
        return any(text.startswith(f"{path}/") for text in self.exclude.texts)


def _is_collection(value: object) -> bool:
    return isinstance(value, _COLLECTIONS) and isinstance(
        registry.adapter_for_class(type(value)), CollectionAdapter
    )


def _holds_objects(collection: object) -> bool:
    """Whether there is a function, or an object with no adapter, near a collection's start."""
    found = [collection]
    for value in found:
        if not registry.knows(type(value)):
            return True
        if isinstance(value, _COLLECTIONS) and len(found) < _MOST_SEARCHED:
            items = value.values() if isinstance(value, dict) else value
            found += list(islice(items, (_MOST_SEARCHED - len(found)) // 2 + 1))
    return False


class _PlainAdapter(AcceptsNewKeys, HasOptionalChildren, Proxy):
    """Saves an object as a container of its attributes.

    An item of a collection is stored like a dataclass, so that a restore can create it.
    """

    def __init__(self, place: _Place, names: tuple[str, ...] = ()) -> None:
        self._place, self._names = place, names
        self.kind = "dataclass" if place.is_item else "container"

    @property
    def stateful(self) -> bool:
        return not self._place.is_item

    def subject(self, obj: Any) -> object:
        return obj.obj if type(obj) is Attributes else obj

    def excluded(self, obj: object) -> Iterable[str]:
        return filter(self._place.excludes, attributes_of(self.subject(obj)))

    def info(self, obj: object) -> Info | None:
        return {"class": registry.class_name(type(obj))} if self._place.is_item else None

    def children(self, obj: object) -> dict[str, object]:
        subject, place = self.subject(obj), self._place
        found = read_at_once(subject, self._names) if self._names else tracked_attributes(subject)
        return {
            name: place.child(name, value)
            for name, value in found.items()
            if not place.excludes(name)
        }

    def optional_children(self, obj: object) -> dict[str, bool]:
        # Which attributes a framework's object has depends on that framework's version.
        cls: type = type(subject := self.subject(obj))
        is_optional = internal_names(cls) and not self._names
        return dict.fromkeys(attributes_of(subject), False) if is_optional else {}

    def accepts_key(self, obj: object, key: object) -> bool:
        if self._place.excludes(key):
            return False
        return key in self._names if self._names else accepts_attribute(self.subject(obj), key)

    def update(self, obj: object, changes: dict[str, object]) -> None:
        for name, value in changes.items():
            setattr(self.subject(obj), name, value)


class _CollectionOfObjects(CollectionAdapter):
    """Handles a list, a tuple, a deque or a dict that holds plain objects or functions.

    Functions and excluded items are not saved, and a restore leaves them at their positions.
    """

    def __init__(self, place: _Place, cls: type) -> None:
        self._place = place
        self._usual = cast("CollectionAdapter", registry.adapter_for_class(cls))
        self.kind, self.mutable = self._usual.kind, self._usual.mutable

    def info(self, obj: object) -> Info | None:
        return self._usual.info(obj)

    def capacity_error(self, obj: object, count: int) -> str | None:
        return self._usual.capacity_error(obj, count)

    def children(self, obj: object) -> Children:
        tracked = self._split(obj)[0]
        children = {k: self._place.child(k, item, is_item=True) for k, item in tracked.items()}
        return children if isinstance(obj, dict) else list(children.values())

    def update(self, obj: object, changes: dict[Any, object]) -> None:
        if not isinstance(obj, dict):
            positions = list(self._split(obj)[0])
            changes = {positions[index]: item for index, item in changes.items()}
        self._usual.update(obj, changes)

    def reset(self, obj: object, children: Children) -> None:
        self._usual.reset(obj, self._joined(obj, children))

    def create(self, like: object, cls: object, info: Info, children: Children) -> object:
        return self._usual.create(like, cls, info, self._joined(like, children))

    def _split(self, obj: object) -> tuple[dict[Any, object], dict[Any, object]]:
        """Return the items to track, and those to leave alone, by their keys or positions."""
        items = self._usual.children(obj)
        tracked: dict[Any, object] = {}
        others: dict[Any, object] = {}
        for key, item in items.items() if isinstance(items, dict) else enumerate(items):
            (others if is_code(item) or self._place.excludes(key) else tracked)[key] = item
        return tracked, others

    def _joined(self, obj: object, children: Children) -> Children:
        """Return restored children together with the items that were left alone."""
        others = self._split(obj)[1]
        if isinstance(children, dict):
            return {key: _unwrapped(child) for key, child in children.items()} | others
        items = list(map(_unwrapped, children))
        for position, item in others.items():
            items.insert(position, item)
        return items


def _unwrapped(child: object) -> object:
    return child.obj if type(child) is Resolved else child


class _AttributesAdapter(Adapter):
    @property
    def stateful(self) -> bool:
        return True

    def resolve(self, obj: Attributes) -> tuple[Adapter, object]:
        cls: type = type(obj.obj)
        if is_environment(cls) and not obj.names:
            return EnvironmentAdapter(obj._exclude), obj.obj
        return _PlainAdapter(_Place(obj._exclude), obj.names), obj


registry.add(_AttributesAdapter(), Attributes)
