"""Adapters for a framework's arrays."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence, Set
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct

from keepstep.graph.adapter.base import Adapter, RefusedError
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo, Box, Shape


class Fill(Enum):
    """How a live array receives saved values."""

    IN_PLACE = "in place"  # The values are written into its memory.
    ADOPT = "adopt"  # It stays the same object, and takes over a new array's memory.
    REPLACE = "replace"  # A new array replaces it in its parent.


class View(Struct, gc=False):
    """An adapter's description of one live array. Despite the name, the array need not be a view.

    Attributes:
        identity: A key that is equal for arrays that are the same elements of the same memory.
        shape: The shape, or `None` for a lazy array that has not been built.
        memory: The bytes, if they are on the host, in C order and little-endian. It must keep
            that memory alive, even if the array is later given other memory.
        base: A key that is equal for arrays in the same allocation, if the framework has views.
        owns: Whether the array is known to cover all of that allocation. If not, see
            `HasViews.locate`.
        is_abstract: Whether the array has a shape but no values, as on PyTorch's meta device.
        accepts: Other dtypes that may be restored into it. `finish` converts them.
        axes: The order of the axes in memory, as in `ArrayInfo`.
        is_collective: Whether reading the array runs a collective, so that all ranks must read it
            together. Only a save and `keepstep check` do that.
        is_sharded: Whether this process may hold only part of the array.
    """

    identity: Hashable
    dtype: str
    shape: Shape | None
    origin: str
    role: str = ""
    device: str = ""
    memory: memoryview | None = None
    base: Hashable = None
    owns: bool = True
    fill: Fill = Fill.IN_PLACE
    is_abstract: bool = False
    accepts: tuple[str, ...] = ()
    axes: str = ""
    is_collective: bool = False
    is_sharded: bool = False


class Placement(NamedTuple):
    """Where an array lies in its *base*, the underlying buffer that it views. Sizes are in bytes.

    Attributes:
        base: As in `View`.
        strides: The strides of the axes that are longer than 1. It is empty for C order.
        address: The address of the first element, if the array is on the host.
        is_borrowed: Whether the buffer may itself be part of a NumPy array, as after
            `torch.from_numpy`.
        file: The file that the base maps for writing, if that is known.
        file_offset: Where the base begins in that file.
    """

    base: Hashable
    base_size: int
    offset: int
    size: int
    strides: tuple[int, ...]
    address: int
    is_borrowed: bool = False
    file: str = ""
    file_offset: int = 0

    @property
    def covers_base(self) -> bool:
        """Whether the array is as large as its whole underlying buffer."""
        return self.size >= self.base_size


class ArrayAdapter(Adapter):
    """Handles a framework's arrays. `read` and `write` are called on worker threads."""

    # How an array takes on another shape, or `None` if it cannot.
    resizes: Fill | None = None
    # Whether the arrays never change, so that a save can copy them while training goes on.
    immutable = False

    @abstractmethod
    def view(self, obj: Any) -> View:
        """Describe an array, without copying or changing it."""

    @abstractmethod
    def read(self, obj: Any, box: Box, out: memoryview) -> None:
        """Copy one slice of an array into `out`. A save does so only without a `View.memory`."""

    @abstractmethod
    def write(self, obj: Any, dtype: str, box: Box, data: memoryview) -> None:
        """Set one box of an array from bytes of the given dtype, converting them if needed."""

    @abstractmethod
    def allocate(self, info: ArrayInfo, like: Any, device: Any) -> Any:
        """Return an uninitialized array, placed as `like` is, or else on `device`.

        A framework with immutable arrays returns a NumPy array, which `finish` converts.
        """

    @abstractmethod
    def clone(self, obj: Any, *, values: bool = True) -> Any:
        """Return a copy of `obj` that shares no memory. `values=False` may leave it unfilled."""

    def finish(self, new: Any, info: ArrayInfo, like: Any, device: Any) -> Any:
        """Turn an array from `allocate`, which has been filled, into what the user gets."""
        return new

    def adopt(self, obj: Any, new: Any) -> None:
        """Make `obj` take over the contents of `new`. Needed for arrays with `Fill.ADOPT`."""
        raise RefusedError(f"a {type(obj).__name__} cannot take over another's memory")

    def backup(self, obj: Any) -> Callable[[], Any]:
        """Copy the values to the host. Return a function that puts a copy on `obj`'s device."""
        copy = self.clone(obj)
        return lambda: copy

    def supports(self, dtype: str) -> bool:
        """Whether the framework has arrays of this dtype."""
        return True

    def on_host(self, obj: Any) -> bool:
        """Whether `read` can copy the array without waiting for a device."""
        return False

    def prepare(self, objs: Sequence[Any]) -> None:
        """Make later reads and writes on other threads wait for this thread's device work."""

    def payloads(self, objs: Sequence[Any]) -> list[Payload]:
        """Return the bytes of arrays that have no `View.memory`, or functions that read them."""
        self.prepare(objs)
        return [partial(self.read, obj) for obj in objs]

    def targets(self, objs: Sequence[Any], dtypes: Sequence[str]) -> list[Payload]:
        """Return functions that write bytes of the given dtypes into the arrays."""
        self.prepare(objs)
        return [partial(self.write, obj, dtype) for obj, dtype in zip(objs, dtypes, strict=True)]

    def written(self, objs: Sequence[Any]) -> None:
        """Let the framework know that a restore has changed these arrays in place."""


class ViewsInBulk(ArrayAdapter):
    """Optional protocol for describing many arrays at once, faster than one by one."""

    @abstractmethod
    def handles_all(self, objs: Sequence[Any]) -> bool:
        """Whether `resolve` would return this adapter and the same object for all of `objs`."""

    @abstractmethod
    def views(self, objs: Sequence[Any]) -> list[View]:
        """Call `view` on many arrays. Each result may keep all of their memory alive."""


class HasViews(ArrayAdapter):
    """Optional protocol for frameworks in which an array can be a strided view of another."""

    @abstractmethod
    def locate(self, obj: Any) -> Placement | None:
        """Return where an array lies in its underlying buffer, or `None` without `View.base`."""

    @abstractmethod
    def with_axes(self, new: Any, axes: Sequence[int]) -> Any:
        """Return a copy of a new array whose axes lie in memory in the given order."""

    def variables_in_process(self) -> Set[Hashable]:
        """Return the `View.identity` of each view in any model or optimizer, tracked or not."""
        return frozenset()

    def refresh(self, obj: Any, view: View) -> View:
        """Describe an array again after user code has run. Return `view` if it is still right."""
        return self.view(obj)


class Trainable(ArrayAdapter):
    """Optional protocol for arrays that an optimizer trains in place, as PyTorch's tensors are."""

    @abstractmethod
    def is_parameter(self, obj: Any) -> bool:
        """Whether the array is a parameter, which normally only an optimizer's step changes."""

    @abstractmethod
    def before_step(self, action: Callable[[], None]) -> Callable[[], None]:
        """Call `action` before any optimizer's next step. Return a function that cancels that."""

    @abstractmethod
    def has_gradient(self, obj: Any) -> bool:
        """Whether a parameter has a gradient, which shows that training has begun."""

    @abstractmethod
    def set_trainable(self, obj: Any, trainable: bool) -> None:
        """Freeze or unfreeze a parameter."""

    @abstractmethod
    def version(self, obj: Any) -> int:
        """Return a counter that changes whenever the array is modified in place."""


class Shardable(ArrayAdapter):
    """Optional protocol for arrays that can be sharded over processes."""

    @abstractmethod
    def shards(self, obj: Any) -> list[tuple[Box, Any]] | None:
        """Return each local shard as a box and a writable array, or `None` if it is not sharded."""


class TakesMarks(Shardable):
    """Optional protocol for arrays that `mark_shard` can declare to be part of a larger one."""

    @abstractmethod
    def can_mark(self, obj: Any) -> bool:
        """Whether this array is plain enough to take a mark."""

    @abstractmethod
    def mark(self, obj: Any, shape: Shape, offset: Shape | int) -> None:
        """Mark an array. Raise `ValueError` if it does not fit at that place."""


class NamedVariable(ArrayAdapter):
    """Optional protocol for variables that have a name of their own, which `Saver` uses."""

    @abstractmethod
    def name(self, obj: Any) -> str | None:
        """Return the variable's name, or `None` if it has none."""


class PytreeLeaf(ArrayAdapter):
    """Optional protocol for arrays whose optimizer state is an ordinary tree of arrays, as in JAX.

    Nothing links such state to its parameter, except that the two have the same name and shape.
    """

    @abstractmethod
    def origin(self, live: str, saved: str) -> str:
        """Return the `ArrayInfo.origin` of a new array, given the live and the saved array's."""


def locate(adapter: ArrayAdapter, array: object) -> Placement | None:
    """Return where an array lies in its underlying buffer, or `None` if that is not known."""
    return adapter.locate(array) if isinstance(adapter, HasViews) else None


def local_shards(adapter: Adapter, array: object) -> list[tuple[Box, Any]] | None:
    """Return this process's shards of an array, or `None` if it is not sharded."""
    return adapter.shards(array) if isinstance(adapter, Shardable) else None


def version_of(adapter: ArrayAdapter, array: object) -> int:
    """Return an array's count of in-place changes, or 0 if its framework keeps none."""
    return adapter.version(array) if isinstance(adapter, Trainable) else 0
