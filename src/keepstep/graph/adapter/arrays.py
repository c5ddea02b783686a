"""The adapter for a framework's arrays."""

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
        axes: As in `ArrayInfo`.
        base: Equal for arrays that lie in the same allocation, if the framework has views.
        owns: Whether it is known to be all of that allocation. If not, `locate` tells more.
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
    hollow: bool = False
    accepts: tuple[str, ...] = ()
    axes: str = ""


class Placement(NamedTuple):
    """Where an array lies in its base, which is the allocation that it views. All is in bytes.

    Attributes:
        base: As in `View`.
        strides: Those of the axes that are longer than 1, or none if it is in C order.
        address: Of its first element, if it is on the host.
        is_borrowed: Whether the base may itself be a part of some NumPy array.
        file: The file that the base maps for writing, if that is known.
        file_offset: Where in that file the base begins.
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
        """Whether the array is all of its base."""
        return self.size >= self.base_size


class ArrayAdapter(Adapter):
    """For a framework's arrays. `read` and `write` run on worker threads."""

    # How an array takes another shape, or `None` if it cannot.
    resizes: Fill | None = None
    # Whether an optimizer's slot is an array like any, named as its parameter is.
    may_be_slot = False
    # The key under which the framework's own tools may have put an array in a dict by itself.
    boxed_as = ""
    # Whether its arrays never change, and whether it defines `before_step`. Either lets a save
    # copy them while training goes on.
    immutable = hooks_steps = False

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

    def takes_all(self, objs: Sequence[Any]) -> bool:
        """Whether `resolve` is sure to leave all of some arrays of its classes as they are."""
        return False

    def views(self, objs: Sequence[Any]) -> list[View]:
        """`view` for many arrays. A view may keep the memory of the others alive too."""
        return list(map(self.view, objs))

    def locate(self, obj: Any) -> Placement | None:
        """Where an array lies, if its view has a `base`."""
        return None

    def with_axes(self, new: Any, axes: Sequence[int]) -> Any:
        """A new array's values, laid out in memory with its axes in this order."""
        return new

    def variables_in_process(self) -> Set[Hashable]:
        """The `View.identity` of each view that any model or optimizer holds, tracked or not."""
        return frozenset()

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
        """On the caller's thread: have what other threads do to the arrays follow its work."""

    def payloads(self, objs: Sequence[Any]) -> list[Payload]:
        """For a save, the bytes of arrays that have no `View.memory`, or ways to read them."""
        self.prepare(objs)
        return [partial(self.read, obj) for obj in objs]

    def targets(self, objs: Sequence[Any], dtypes: Sequence[str]) -> list[Payload]:
        """For a restore, ways to write bytes of some dtypes into arrays."""
        self.prepare(objs)
        return [partial(self.write, obj, dtype) for obj, dtype in zip(objs, dtypes, strict=True)]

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

    def is_parameter(self, obj: Any) -> bool:
        """Whether it is a weight, which as a rule only an optimizer's step changes."""
        return False

    def before_step(self, action: Callable[[], None]) -> Callable[[], None]:
        """Have an action called before any optimizer's next step. The result cancels that."""
        raise AssertionError("its framework has no such hook")

    def has_gradient(self, obj: Any) -> bool:
        """Whether a weight shows that training has begun."""
        return False

    def set_trainable(self, obj: Any, trainable: bool) -> bool:
        """Thaw or freeze a weight. Returns whether that could be done."""
        return False

    def on_host(self, obj: Any) -> bool:
        """Whether `read` works on the array at once, with no device to wait for."""
        return False

    def version(self, obj: Any) -> int:
        """A number that changes when the array is written to, if the framework keeps one."""
        return 0
