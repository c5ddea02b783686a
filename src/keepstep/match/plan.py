"""What a restore is going to do, written down before any of it is done."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from msgspec import Struct

from keepstep.graph import registry
from keepstep.graph.adapter import (
    ArrayAdapter,
    Children,
    Info,
    Rebuildable,
    StateAdapter,
    View,
)
from keepstep.manifest import dtypes
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo, Box
from keepstep.runtime.errors import CorruptError, KeepstepError, MismatchError, UnsupportedError
from keepstep.runtime.warnings import DeferredWarning

# What built-in types raise when they are made from parts that do not go together.
MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RuntimeError)


class Fetch(Protocol):
    """The bytes of a checkpoint's arrays. The floor above provides it."""

    def transformed(self, array: int, path: str, slot: str | None) -> int:
        """The array to use for a live path. A transformed one is added to the graph's."""

    def window(self, array: int, box: Box) -> int:
        """A box of an array, which is added to the graph's as an array of its own."""

    def joined(self, info: ArrayInfo, pieces: list[tuple[int, Box]]) -> int:
        """An array that is made of others, and is added to the graph's."""

    def variant(self, array: int, values: dtypes.Array) -> int:
        """An array that has been computed from another, and is added to the graph's."""

    def agree(self) -> None:
        """In a restore that ranks make together, raise if any of them has failed so far."""

    def same(self, first: int, second: int) -> bool:
        """Whether two arrays are equal."""

    def readable(self, array: int) -> bool:
        """Whether the array can still be read."""

    def verify(self, arrays: list[int]) -> None:
        """Check arrays, and the files as a whole."""

    def load(self, targets: list[tuple[int, Payload]], *, verified: bool) -> None:
        """Read arrays into their targets, and check them unless `verify` has just done so."""

    def read_box(self, array: int, box: Box, out: memoryview) -> None:
        """Read part of an array."""

    def release(self, wanted: list[int]) -> None:
        """Stop holding files open. `wanted` are the arrays that may yet be read."""

    def close(self) -> None:
        """Let go of all files."""


class Recipe:
    """A value that can be made once all arrays have been read."""

    def make(self) -> Any:
        """The value, which is the same object every time."""
        raise AssertionError(f"{type(self).__name__} does not say how it is made")


def make(value: Any) -> Any:
    """A recipe's value, or the value itself."""
    return value.make() if isinstance(value, Recipe) else value


def make_all(children: Children) -> Children:
    """The children with their recipes made."""
    if isinstance(children, list):
        return list(map(make, children))
    return dict(zip(children, map(make, children.values()), strict=True))


@dataclass(eq=False)
class NewArray(Recipe):
    """A new array with the values of a saved one. `info` has the dtype that it is to have."""

    adapter: ArrayAdapter
    array: int
    info: ArrayInfo
    like: Any = None
    device: Any = None
    value: Any = None

    def make(self) -> Any:
        return self.value


@dataclass(eq=False)
class NewContainer(Recipe):
    """A new container. It may be among its own descendants."""

    adapter: Rebuildable
    like: Any
    cls: Any
    info: Info
    children: Children
    _made: list[Any] = field(default_factory=list)

    def make(self) -> Any:
        if self._made:
            return self._made[0]
        adapter = self.adapter
        if adapter.mutable:
            self._made.append(adapter.create(self.like, self.cls, self.info, type(self.children)()))
            adapter.reset(self._made[0], make_all(self.children))
        else:
            children = make_all(self.children)
            if not self._made:  # A cycle through a mutable child has made it by now.
                self._made.append(adapter.create(self.like, self.cls, self.info, children))
        return self._made[0]


@dataclass(eq=False)
class Derived(Recipe):
    """A function of another value or recipe."""

    function: Callable[[Any], Any]
    source: Any = None
    _made: list[Any] = field(default_factory=list)

    def make(self) -> Any:
        if not self._made:
            self._made.append(self.function(make(self.source)))
        return self._made[0]


@dataclass(eq=False)
class Deferred(Recipe):
    """Stands for a value or a recipe that is chosen when matching is over."""

    value: Any = None

    def make(self) -> Any:
        return make(self.value)


class Undecided(Deferred):
    """Stands for a live object until it is known whether that stays or is replaced."""


def stays(result: object, live: object) -> bool:
    """Whether the result of matching a live object is that object, once all has been decided."""
    while isinstance(result, Undecided):
        result = result.value
    return result is live


def make_checked(value: Any) -> Any:
    """Make a value. A class that refuses its saved parts is a mismatch, and never damage."""
    try:
        return make(value)
    except RecursionError:
        raise UnsupportedError("The saved values are nested too deeply to be rebuilt.") from None
    except MALFORMED as error:
        is_clear = isinstance(error, KeepstepError) and not isinstance(error, CorruptError)
        if is_clear or registry.is_out_of_memory(error):
            raise
        raise MismatchError(
            f"A saved value could not be rebuilt: {error!r}. Nothing has changed. If its class "
            "has changed since the save, make it accept the saved value, or pass its path as "
            "keep_live=."
        ) from error


class InPlace(Struct, gc=False):
    """A live array to fill with a saved one.

    Attributes:
        view: The array as it was matched. The user's code may move it before it is filled.
        same_as: For another object that has the same memory, the fill that covers both.
    """

    path: str
    adapter: ArrayAdapter
    obj: object
    array: int
    view: View
    same_as: "InPlace | None" = None


@dataclass
class Load:
    """An opaque object to hand its state to.

    Attributes:
        old: The state that it has now.
        is_model: Whether it is a module that is part of no other.
    """

    path: str
    adapter: StateAdapter
    obj: Any
    state: Any
    old: Any
    is_model: bool = False


@dataclass
class Change:
    """A step that cannot fail by any fault of the checkpoint, such as setting a number."""

    path: str
    act: Callable[[Any], None]
    value: Any = None


@dataclass
class Plan:
    """The steps of a restore, by kind.

    Attributes:
        fresh: New arrays to read.
        loads: Opaque objects to hand their state. These can fail, and are then rolled back.
        fills: Live arrays to write to.
        changes: All other steps, which come last.
        runs_user_code: Whether matching has called code that may have moved an array.
    """

    fresh: list[NewArray] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    fills: list[InPlace] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    warnings: list[DeferredWarning] = field(default_factory=list)
    runs_user_code: bool = False
