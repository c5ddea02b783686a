"""The base of all adapters, the optional protocols that any adapter can add, and value adapters."""

from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from keepstep.manifest.schema import Atom, Key

# Facts about an object that are stored in its manifest node, beside its children.
Info = dict[str, Key]


class _FastInstanceCheck(ABCMeta):
    # A walk tests every object's adapter with `isinstance`, and `ABCMeta` makes that slow.
    __instancecheck__ = type.__instancecheck__


class Adapter(metaclass=_FastInstanceCheck):
    """The base of all adapters. Subclass one of the five kinds that this package's docstring lists.

    Methods take the object as `Any` so that a subclass can narrow it to the type that it serves.
    """

    @property
    def stateful(self) -> bool:
        """Whether a restore needs a live object to load into, as for a module but not a dict."""
        return False

    def resolve(self, obj: Any) -> "tuple[Adapter, Any]":
        """Return the adapter and the object to really use, such as a wrapper's inner module."""
        return self, obj

    def signature(self, obj: Any) -> str:
        """Return a description that must be equal for a saved object and the one it restores into.

        An empty string, the default, accepts any saved object. A `ContainerAdapter` that has a
        signature must also return it from `info`, under the key `"signature"`.
        """
        return ""


class RefusedError(Exception):
    """Raised by an adapter that cannot handle a particular object. The caller adds the path."""


class HasMembers(Adapter):
    """Optional protocol for objects that keep parts outside their attributes, as modules do."""

    @abstractmethod
    def members(self, obj: Any) -> dict[str, Any]:
        """Return those parts by name, such as a module's parameters, buffers and submodules."""


class HasCompanions(Adapter):
    """Optional protocol for models that own their optimizer. See `graph/companions.py`."""

    @abstractmethod
    def companions(self, obj: Any) -> dict[str, Any]:
        """Return the objects to save beside the model, by name. They are restored in place."""


class Proxy(Adapter):
    """Optional protocol for wrappers that save another object's attributes, like `Attributes`."""

    @abstractmethod
    def subject(self, obj: Any) -> object:
        """Return the object whose attributes are saved."""

    @abstractmethod
    def excluded(self, obj: Any) -> Iterable[str]:
        """Return the names of the attributes that the user has chosen not to save."""


class SingleValue(Adapter):
    """Optional protocol for objects whose state is one value, which other tools save directly.

    keepstep saves such an object as a node with one child, whose key is `value_key`.
    """

    value_key = "value"


class ValueAdapter(Adapter):
    """Handles an immutable value, which is stored in the manifest and can be a dict's key."""

    @abstractmethod
    def encode(self, obj: Any, encode: Callable[[object], Key]) -> Key:
        """Return the value's stored form. Call `encode` for the values that it contains."""

    @abstractmethod
    def decode(self, atom: Atom, parts: list[Any], find_class: Callable[[str], Any]) -> object:
        """Rebuild the value. `find_class` returns the class with a stored name, or `None`."""


class CodeAdapter(ValueAdapter):
    """Handles functions and classes, which are skipped in a state dict and an error elsewhere."""

    refusal = (
        "it is a function or a class, which is code and not state, and keepstep never pickles. "
        "Leave it out. If it remembers something, keep that in an object with state_dict"
    )

    def encode(self, obj: object, encode: Callable[[object], Key]) -> Key:
        raise RefusedError(self.refusal)

    def decode(self, atom: Atom, parts: list[Any], find_class: Callable[[str], Any]) -> object:
        raise AssertionError("code is never stored")
