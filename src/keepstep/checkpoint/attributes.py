"""A read-only attribute whose name stays free for users."""

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, overload

T = TypeVar("T")


class OverridableProperty(Generic[T]):
    """Like `property`, but a value that a program assigns to the name takes its place.

    Programs may track, or keep in a subclass, something of their own under the same name.
    """

    def __init__(self, getter: Callable[[Any], T]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...

    @overload
    def __get__(self, instance: object, owner: type) -> T: ...

    def __get__(self, instance: object, owner: type) -> Self | T:
        return self if instance is None else self._getter(instance)
