"""`Attributes`, which makes the attributes of any object trackable."""

import re
from dataclasses import dataclass
from typing import Any

from keepstep.graph import registry
from keepstep.graph.adapter import (
    AcceptsNewKeys,
    Adapter,
    HasOptionalChildren,
    Proxy,
)
from keepstep.graph.introspection import attributes_of, is_code, is_standard, read_at_once
from keepstep.state.framework_attributes import internal_names


class Attributes:
    """Tracks the attributes of an object that has no `state_dict`, or an incomplete one.

    A restore fills arrays in place, and sets other values on the object. An attribute that is
    itself a plain object is tracked with all of its own attributes.

    Args:
        obj: Any object.
        *names: The attributes to track. By default all attributes are tracked, except functions and
            the hooks, caches and flags of a framework's own classes, such as `training`.

    Raises:
        AttributeError: The object lacks one of the names.

    Examples:
        >>> class Stopper:
        ...     def __init__(self):
        ...         self.best, self.bad_epochs, self.patience = 0.5, 2, 10
        >>> tracked = keepstep.Attributes(Stopper(), "best", "bad_epochs")
        >>> keepstep.load(keepstep.save("runs/stopper", tracked))
        {'best': 0.5, 'bad_epochs': 2}
    """

    def __init__(self, obj: object, *names: str) -> None:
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
        self.obj, self.names = obj, names

    def __repr__(self) -> str:
        return f"Attributes({', '.join([type(self.obj).__name__, *map(repr, self.names)])})"


@dataclass
class _Plain:
    """Wraps an attribute that is a plain object, so that its own attributes are tracked."""

    obj: object


class _PlainAdapter(AcceptsNewKeys, HasOptionalChildren, Proxy):
    """Saves an object as a container of its attributes."""

    def resolve(self, obj: Any) -> tuple[Adapter, object]:
        # Return the object itself, so that an object with two paths is saved only once.
        return self, obj.obj

    def subject(self, obj: Any) -> object:
        return obj

    def names(self, obj: Any) -> tuple[str, ...]:
        return ()

    def children(self, obj: object) -> dict[str, object]:
        subject, names = self.subject(obj), self.names(obj)
        if names:
            return {name: _as_child(value) for name, value in read_at_once(subject, names).items()}
        internal = _internal_names(subject)
        return {
            name: _as_child(value)
            for name, value in attributes_of(subject).items()
            if not is_code(value) and not (internal and internal.match(name))
        }

    def optional_children(self, obj: object) -> dict[str, bool]:
        # Which attributes a framework's object has depends on that framework's version.
        subject = self.subject(obj)
        is_optional = _internal_names(subject) and not self.names(obj)
        return dict.fromkeys(attributes_of(subject), False) if is_optional else {}

    def accepts_key(self, obj: object, key: object) -> bool:
        if names := self.names(obj):
            return key in names
        # A name from a checkpoint must not shadow a method or trigger a property.
        cls = type(self.subject(obj))
        return (
            isinstance(key, str)
            and not hasattr(getattr(cls, key, None), "__get__")
            and not key.startswith("__")
            and not is_code(getattr(self.subject(obj), key, None))
        )

    def update(self, obj: object, changes: dict[str, object]) -> None:
        for name, value in changes.items():
            setattr(self.subject(obj), name, value)


class _AttributesAdapter(_PlainAdapter):
    def resolve(self, obj: Any) -> tuple[Adapter, object]:
        return self, obj

    def subject(self, obj: Attributes) -> object:
        return obj.obj

    def names(self, obj: Any) -> tuple[str, ...]:
        return tuple(obj.names)


def _internal_names(obj: object) -> re.Pattern[str] | None:
    cls: type = type(obj)
    return internal_names(cls)


def _as_child(value: object) -> object:
    """Wrap an object that has no adapter in `_Plain`, so that its attributes are tracked too."""
    cls = type(value)
    is_plain = not (registry.knows(cls) or is_standard(cls) or hasattr(value, "state_dict"))
    # An object without visible attributes may keep its state elsewhere, so it is not wrapped.
    return _Plain(value) if is_plain and not is_code(value) and attributes_of(value) else value


registry.add(_PlainAdapter(), _Plain)
registry.add(_AttributesAdapter(), Attributes)
