"""The plan of a restore, which is complete before any live object changes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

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
from keepstep.graph.columns.stored import StoredColumns
from keepstep.manifest import dtypes
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo, Box
from keepstep.runtime.errors import CorruptError, KeepstepError, MismatchError, UnsupportedError
from keepstep.runtime.warnings import DeferredWarning

# The errors that built-in types raise when they are created from inconsistent parts.
MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RuntimeError)


class Fetch(Protocol):
    """Access to a checkpoint's array data. `restoring/fetch.py` implements it.

    Arrays are given by their index in the saved graph. Methods that derive an array add it to the
    graph and return its index.
    """

    def transformed(self, array: int, path: str, slot: str | None) -> int:
        """Return the array after the user's `transform=`, or the same index if there is none."""

    def window(self, array: int, box: Box) -> int:
        """Add an array that is the slice `box` of a saved array, and return its index."""

    def joined(self, info: ArrayInfo, pieces: list[tuple[int, Box]]) -> int:
        """Derive an array that is assembled from saved arrays, each of which fills a box."""

    def variant(self, array: int, values: dtypes.Array) -> int:
        """Derive an array whose `values` were computed from a saved array."""

    def columns(self, node: int, path: str) -> StoredColumns:
        """Read and verify the columns of the sequence at a node."""

    def expand_along(self, path: str) -> None:
        """Give ordinary entries to the items of the columns into which a saved path leads."""

    def agree(self) -> None:
        """Wait for the other ranks of the restore, and raise if any of them has failed."""

    def same(self, first: int, second: int) -> bool:
        """Whether two saved arrays have equal contents."""

    def readable(self, array: int) -> bool:
        """Whether the array can still be read."""

    def verify(self, arrays: list[int]) -> None:
        """Verify the arrays' checksums, and that the files are complete."""

    def load(self, targets: list[tuple[int, Payload]], *, verified: bool) -> None:
        """Read arrays into their targets.

        Unless they were just `verified`, check them while reading.
        """

    def read_box(self, array: int, box: Box, out: memoryview) -> None:
        """Read one box of an array into `out`."""

    def release(self, wanted: list[int]) -> None:
        """Close the files, but try to keep the `wanted` arrays readable."""

    def close(self) -> None:
        """Close all files."""


class Recipe:
    """A placeholder for a new value, which can be created once all arrays have been read."""

    def make(self) -> object:
        """Create the value. Later calls return the same object."""
        raise AssertionError(f"{type(self).__name__} does not say how it is made")


def make(value: object) -> object:
    """Return a recipe's value. Anything that is not a recipe is returned as it is."""
    return value.make() if isinstance(value, Recipe) else value


def make_all(children: Children | Recipe) -> Children:
    """Call `make` on each child, or on the recipe for a list of them all."""
    if isinstance(children, Recipe):
        return cast("list[Any]", children.make())
    if isinstance(children, list):
        return list(map(make, children))
    return dict(zip(children, map(make, children.values()), strict=True))


@dataclass(eq=False)
class NewArray(Recipe):
    """A recipe for a new array with a saved array's values. `info` has the dtype to give it."""

    adapter: ArrayAdapter
    array: int
    info: ArrayInfo
    like: object = None
    device: object = None
    value: object = None

    def make(self) -> object:
        return self.value


@dataclass(eq=False)
class NewContainer(Recipe):
    """A recipe for a new container, which may contain itself."""

    adapter: Rebuildable
    like: object
    cls: object
    info: Info
    children: Children | Recipe
    _made: list[object] = field(default_factory=list)

    def make(self) -> object:
        if self._made:
            return self._made[0]
        adapter = self.adapter
        if adapter.mutable:
            empty: Children = {} if isinstance(self.children, dict) else []
            self._made.append(adapter.create(self.like, self.cls, self.info, empty))
            adapter.reset(self._made[0], make_all(self.children))
        else:
            children = make_all(self.children)
            if not self._made:  # In a cycle, making a mutable child has already made it.
                self._made.append(adapter.create(self.like, self.cls, self.info, children))
        return self._made[0]


@dataclass(eq=False)
class Derived(Recipe):
    """A recipe that applies a function to another value or recipe."""

    function: Callable[[Any], Any]
    source: object = None
    _made: list[object] = field(default_factory=list)

    def make(self) -> object:
        if not self._made:
            self._made.append(self.function(make(self.source)))
        return self._made[0]


@dataclass(eq=False)
class Deferred(Recipe):
    """A placeholder for a value or a recipe that is chosen at the end of matching."""

    value: object = None

    def make(self) -> object:
        return make(self.value)


class Undecided(Deferred):
    """A placeholder for a live object, until it is known whether it is filled or replaced."""


def stays(result: object, live: object) -> bool:
    """Whether the `result` of matching is the `live` object itself, and not a replacement."""
    while isinstance(result, Undecided):
        result = result.value
    return result is live


def make_checked(value: object) -> object:
    """Call `make`, and raise `MismatchError` if a class rejects its saved parts."""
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
    """A step that writes a saved array into a live array's memory.

    Attributes:
        view: The live array as it was matched. User code may move it before it is filled.
        same_as: The fill of another object with the same memory, which makes this one unnecessary.
    """

    path: str
    adapter: ArrayAdapter
    obj: object
    array: int
    view: View
    same_as: "InPlace | None" = None


@dataclass
class Load:
    """A step that calls `set_state` on an object.

    Attributes:
        old: The object's current state, to roll back to.
        is_model: Whether the object is a module that is not inside another module.
    """

    path: str
    adapter: StateAdapter
    obj: object
    state: object
    old: object
    is_model: bool = False


@dataclass
class Change:
    """A final step that calls `act(value)`, for example to set a number.

    These steps cannot be rolled back, so they must not fail because of what a checkpoint contains.
    """

    path: str
    act: Callable[[Any], None]
    value: object = None


@dataclass
class Plan:
    """The steps of a restore, by kind.

    Attributes:
        new_arrays: The new arrays to read.
        loads: The `set_state` calls. If one fails, all are rolled back.
        fills: The live arrays to write to.
        changes: All other steps, which come last.
        runs_user_code: Whether matching has called user code, which may have moved an array's
            memory.
    """

    new_arrays: list[NewArray] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    fills: list[InPlace] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    warnings: list[DeferredWarning] = field(default_factory=list)
    runs_user_code: bool = False
