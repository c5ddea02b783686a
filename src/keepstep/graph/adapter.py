"""The protocol through which keepstep sees objects. Every type has one of five shapes."""

from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct

from keepstep.manifest import ranks
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo, Atom, Box, Key, Shape

Children = dict[Any, Any] | list[Any]
Info = dict[str, Key]


class _Shape(ABCMeta):
    # A walk asks every object's adapter for its shape, and the abstract check is slow.
    __instancecheck__ = type.__instancecheck__


class Adapter(metaclass=_Shape):
    """The base of all adapters. Subclass one of its five subclasses."""

    @property
    def stateful(self) -> bool:
        """Whether it is for objects that only their owner can make, as opposed to data."""
        return False

    def resolve(self, obj: Any) -> "tuple[Adapter, Any]":
        """The adapter and the object to use instead, such as a wrapper's inner module."""
        return self, obj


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


class Fill(Enum):
    """How a live array takes a saved one."""

    IN_PLACE = "in place"
    ADOPT = "adopt"  # It has no usable memory, but can take over a new array's.
    REPLACE = "replace"  # It is replaced in its parent.


class View(Struct, gc=False):
    """What an adapter sees in an array.

    Attributes:
        identity: Equal for arrays that are the same elements of the same memory.
        shape: `None` until a lazy array is built.
        memory: The bytes, if they are on the host, in C order and little-endian. It must keep
            that memory alive, even if the array is given other memory.
        hollow: Whether it has a shape and no values, as on PyTorch's meta device.
        accepts: Other dtypes that it takes as they are, leaving it to `finish` to convert.
    """

    identity: Hashable
    dtype: str
    shape: Shape | None
    origin: str
    role: str = ""
    device: str = ""
    memory: memoryview | None = None
    fill: Fill = Fill.IN_PLACE
    hollow: bool = False
    accepts: tuple[str, ...] = ()


class ArrayAdapter(Adapter):
    """For a framework's arrays. `read` and `write` run on worker threads."""

    @abstractmethod
    def view(self, obj: Any) -> View:
        """Describe an array, without copying or changing it."""

    @abstractmethod
    def read(self, obj: Any, box: Box, out: memoryview) -> None:
        """Copy a box of an array that has no `View.memory`."""

    @abstractmethod
    def write(self, obj: Any, dtype: str, box: Box, data: memoryview) -> None:
        """Set a box of an array from bytes of that dtype, converting them if need be."""

    @abstractmethod
    def allocate(self, info: ArrayInfo, like: Any, device: Any) -> Any:
        """A new array, yet to be written, placed as `like` is or else on `device`.

        A framework whose arrays cannot be written gives a NumPy one, for `finish` to convert.
        """

    @abstractmethod
    def clone(self, obj: Any, *, values: bool = True) -> Any:
        """An array like this one that shares no memory with it, with its values or without."""

    def refresh(self, obj: Any, view: View) -> View:
        """The view again, after the user's code has run. It may be `view`, if that still holds."""
        return self.view(obj)

    def backup(self, obj: Any) -> Callable[[], Any]:
        """Keep the values in host memory. The result makes an array of them, placed as `obj` is."""
        copy = self.clone(obj)
        return lambda: copy

    def supports(self, dtype: str) -> bool:
        """Whether the framework has arrays of this dtype."""
        return True

    def prepare(self, objs: Sequence[Any]) -> None:
        """Wait, on the caller's thread, until other threads may touch these arrays."""

    def payloads(self, objs: Sequence[Any]) -> list[Payload]:
        """For a save, the bytes of arrays that have no `View.memory`, or ways to read them."""
        self.prepare(objs)
        return [partial(self.read, obj) for obj in objs]

    def shards(self, obj: Any) -> list[tuple[Box, Any]] | None:
        """For an array that is spread over processes, the boxes held here, as arrays to write."""
        return None

    def origin(self, live: str, saved: str) -> str:
        """The origin of an array that takes the place of a live one."""
        return live

    def name(self, obj: Any) -> str | None:
        """The name of a variable that has one of its own."""
        return None

    def written(self, objs: Sequence[Any]) -> None:
        """Note that these arrays were changed in place."""

    def finish(self, new: Any, info: ArrayInfo, like: Any, device: Any) -> Any:
        """Turn a written array from `allocate` into what the user gets."""
        return new

    def adopt(self, obj: Any, new: Any) -> None:
        """Make `obj`, whose view said `Fill.ADOPT`, take over the contents of `new`."""
        raise RefusedError(f"a {type(obj).__name__} cannot take over another's memory")

    def has_gradient(self, obj: Any) -> bool:
        """Whether a weight shows that training has begun."""
        return False


class ContainerAdapter(Adapter):
    """Teaches keepstep a type whose parts are matched one by one, by their keys.

    Arrays among the children are filled in place, with their shapes and dtypes checked.
    Define `children` and `update`, and pass an instance to `register_adapter`.
    """

    kind = "container"
    # Whether it is only data, which can be made anew. If so, it defines `create`.
    plain = False
    mutable = True
    # Whether it can take the saved keys or length. A mutable one defines `reset`.
    resizable = False
    # Whether a child that is an array has to stay one, so that `None` means "not there".
    typed = False
    # Whether a child may have been saved with an underscore before its name.
    underscored = False

    @property
    def stateful(self) -> bool:
        return not self.plain

    @abstractmethod
    def children(self, obj: Any) -> Children:
        """The parts to track: a dict of them by key, or a list."""

    @abstractmethod
    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        """Replace the children that could not be filled in place, such as numbers."""

    def info(self, obj: Any) -> Info | None:
        """Facts to store beside the children."""
        return None

    def unseen(self, obj: Any) -> list[str]:
        """The keys of children that TensorFlow leaves out of its checkpoints, such as seeds."""
        return []

    def base(self, obj: Any) -> Any:
        """An object whose children count as this one's too, or `None`."""
        return None

    def structure(self, obj: Any) -> list[Any]:
        """What it holds that is no state, such as functions, and that a copy has to share."""
        return []

    def reset(self, obj: Any, children: Children) -> None:
        """Replace all children."""
        raise RefusedError(f"a {type(obj).__name__} cannot take other children")

    def room(self, obj: Any, count: int) -> str | None:
        """Say why `reset` could not keep so many children."""
        return None

    def create(self, like: Any, cls: Any, info: Info, children: Children) -> Any:
        """A new container, typed as `like`, or else of class `cls`. Either may be `None`."""
        raise RefusedError(f"a {self.kind} cannot be made from a checkpoint")

    def describes(self, cls: type, keys: list[Key]) -> bool:
        """Whether `create` can make a `cls` from children with exactly these keys."""
        return False

    def check(self, obj: Any, shapes: dict[Any, Shape]) -> str | None:
        """Say what is wrong with giving these shapes to children that had none."""
        return None

    def built(self, obj: Any) -> None:
        """Note that children that had no shape have been given one."""

    def refresher(self, obj: Any) -> Callable[[], None] | None:
        """What to call once children are restored, if the object keeps values made from them."""
        return None

    def untracked_hollow(self, obj: Any) -> list[str]:
        """Children that are never saved and, like `View.hollow` arrays, have no values."""
        return []


class Leftovers(NamedTuple):
    """The paths, below an object, that `set_state` lacked and that it had no use for."""

    missing: list[str]
    unused: list[str]


class StateAdapter(Adapter):
    """Teaches keepstep a type that gives and takes its state whole, as with `state_dict`.

    Define `get_state` and `set_state`, and pass an instance to `register_adapter`.
    """

    kind = "object"
    # The stored name of a built-in type. Such a type defines `create` if it can.
    name = ""
    # A random generator is restored after other objects, whose loading may draw from it.
    generator = False
    # Whether the arrays in its state are the user's values, rather than its own workings.
    holds_user_arrays = True
    # Whether the state is saved in the object's stead, with no node for the object itself.
    transparent = False
    # Whether it also takes a state that another format holds as one plain value or array.
    takes_bare_value = False

    @property
    def stateful(self) -> bool:
        return self.kind != "data"

    @abstractmethod
    def get_state(self, obj: Any) -> Any:
        """The state, as anything that keepstep can track. Must not change the object."""

    @abstractmethod
    def set_state(self, obj: Any, state: Any) -> Leftovers | None:
        """Put a state into the object. If a restore fails, it gets its old state back."""

    def scope(self, obj: Any) -> str:
        """Whose its state is when the number of ranks changes. See `manifest.ranks`."""
        return ranks.STREAM if self.generator else ""

    def signature(self, obj: Any) -> str:
        """What a saved and a live object must agree on."""
        return ""

    def reseed(self, obj: Any, seed: int) -> None:
        """Seed a random generator. Only adapters that say `generator` are asked to."""
        raise RefusedError(f"a {type(obj).__name__} cannot be seeded")

    def create(self, state: Any) -> Any:
        """A new object with this state, or the state itself if there can be none."""
        return state

    def follows(self, obj: Any) -> Any:
        """The optimizer whose settings this object drives, and resets when it is made."""
        return None

    def regroup(self, state: Any, saved: Any, live: Any, order: list[int | None]) -> Any:
        """`state` with item `order[i]` of the saved lists for group `i`, or else the live item."""
        return state


@dataclass
class Group:
    """Some of an optimizer's parameters, and the settings that they share."""

    params: list[Any]
    names: list[str] | None
    settings: dict[Any, Any]
    # Settings that say how to compute rather than what, and so stay as they are live.
    local: frozenset[str] = field(default_factory=frozenset)
    # Whether the state is one vector over all parameters, so that their order matters.
    ordered: bool = False
    # Whether it takes parameters as they appear, and so those that it had when it was saved.
    open: bool = False
    # If ranks share the slots out, the `id` of each parameter whose slots another rank has.
    elsewhere: frozenset[int] | None = None


class OptimizerAdapter(Adapter):
    """For an optimizer, whose state follows its parameters wherever they are in the graph."""

    # How to hand it a state that was saved whole, without edges to its parameters.
    whole: StateAdapter | None = None
    # Whether it makes its slots itself, as variables that can be filled but not replaced.
    makes_slots = False
    # Whether the optimizer holds only keys of its weights, so that `groups` can find just those
    # weights that their own adapter has viewed.
    finds_viewed_weights = False

    @property
    def stateful(self) -> bool:
        return True

    def signature(self, obj: Any) -> str:
        """The algorithm, if it is a known one. A saved and a live optimizer must agree on it."""
        return ""

    @abstractmethod
    def groups(self, obj: Any) -> list[Group]:
        """The parameter groups."""

    @abstractmethod
    def slots(self, obj: Any, param: Any) -> dict[Any, Any]:
        """A parameter's state by slot name, which may be empty."""

    @abstractmethod
    def extras(self, obj: Any) -> dict[str, Any]:
        """Any state that belongs to no parameter and no group. Usually there is none."""

    @abstractmethod
    def set_extras(self, obj: Any, extras: dict[str, Any]) -> None:
        """Put back what `extras` gave. This comes before slots and settings."""

    @abstractmethod
    def set_slots(self, obj: Any, param: Any, slots: dict[Any, Any]) -> None:
        """Replace a parameter's state."""

    @abstractmethod
    def set_settings(self, obj: Any, group: int, settings: dict[Any, Any]) -> None:
        """Set some of a group's settings."""

    @abstractmethod
    def placement(self, obj: Any, param: Any, group: int, name: Any) -> Any:
        """An array beside which a new slot belongs, or `None` for the host."""

    @abstractmethod
    def is_counter(self, name: Any) -> bool:
        """Whether a slot keeps its dtype whatever that of its parameter."""

    def children(self, obj: Any) -> dict[str, Any]:
        """Variables of its own, such as a step count. They are matched as a module's are."""
        return {}

    def start_over(self, obj: Any, keep: Collection[str]) -> None:
        """If it `makes_slots`, give them, and the children not kept, their first values."""
        raise RefusedError(f"a {type(obj).__name__} cannot go back to before its first step")

    def variables(self, obj: Any) -> list[Any] | None:
        """All its variables, if they have names of their own."""
        return None

    def bind(self, obj: Any, group: int, params: list[tuple[str | None, Any]]) -> None:
        """Add parameters, each with its saved name, to a group that is `open`."""
        raise RefusedError(f"a {type(obj).__name__} cannot take more parameters")


class Subtree(dict[Any, Any]):
    """Saved children of an object that is not there, with what is known of that object."""

    def __init__(self, kind: str = "dict", info: Info | None = None) -> None:
        super().__init__()
        self.kind, self.info = kind, info or {}
