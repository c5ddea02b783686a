"""What all adapters share, and those for plain values."""

from abc import ABCMeta, abstractmethod
from collections.abc import Callable
from typing import Any

from keepstep.graph.translation import ModelFile
from keepstep.manifest.schema import Atom, Entry, Key

Info = dict[str, Key]


class _Shape(ABCMeta):
    # A walk asks every object's adapter for its shape, and the abstract check is slow.
    __instancecheck__ = type.__instancecheck__


class Adapter(metaclass=_Shape):
    """The base of all adapters. Subclass one of its five subclasses."""

    # Whether it defines `translate`.
    translates = False

    @property
    def stateful(self) -> bool:
        """Whether it is for objects that only their owner can make, as opposed to data."""
        return False

    def resolve(self, obj: Any) -> "tuple[Adapter, Any]":
        """The adapter and the object to use instead, such as a wrapper's inner module."""
        return self, obj

    def members(self, obj: Any) -> dict[str, Any]:
        """The parts that an object keeps apart from its attributes, such as a module's buffers."""
        return {}

    def translate(self, obj: Any, saved: ModelFile) -> Entry:
        """A file of the object's own library, as keepstep would have saved it, or else `None`."""
        return None

    def hides_gradients(self, obj: Any) -> bool:
        """Whether it holds gradients that no step has used, where no save can reach them."""
        return False

    def subject(self, obj: Any) -> Any:
        """The object whose attributes are saved, if `obj` only stands for it."""
        return obj


class RefusedError(Exception):
    """An adapter cannot take this particular object. The caller adds the path."""


class ValueAdapter(Adapter):
    """For an immutable value, which is stored in the manifest and can be a dict's key."""

    @abstractmethod
    def encode(self, obj: Any, encode: Callable[[Any], Key]) -> Key:
        """The stored form. `encode` gives that of the value's parts."""

    @abstractmethod
    def decode(self, atom: Atom, parts: list[Any], find_class: Callable[[str], Any]) -> Any:
        """The value again. `find_class` gives a class by its stored name, or `None`."""


class CodeAdapter(ValueAdapter):
    """For a function. Inside an object's state it is passed over, and elsewhere refused."""

    refusal = (
        "it is a function or a class, which is code and not state, and keepstep never pickles. "
        "Leave it out. If it remembers something, keep that in an object with state_dict"
    )

    def encode(self, obj: Any, encode: Callable[[Any], Key]) -> Key:
        raise RefusedError(self.refusal)

    def decode(self, atom: Atom, parts: list[Any], find_class: Callable[[str], Any]) -> Any:
        raise AssertionError("code is never stored")
