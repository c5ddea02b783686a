"""Protocols for handling many small arrays or records at once, to store them as columns.

Their methods take and return whole lists, so that they can loop in C. Each must give the result
that the type's ordinary adapter gives one by one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from keepstep.graph.adapter.arrays import Placement
from keepstep.manifest.dtypes import Array
from keepstep.manifest.schema import Shape


class RowType(NamedTuple):
    """What the arrays in one column have in common. The fields are as in `ArrayInfo`.

    Attributes:
        is_view: Whether the arrays may not own their memory, or may be read-only.
    """

    origin: str
    dtype: str
    shape: Shape
    device: str
    is_view: bool


class BulkArrays(ABC):
    """Turns a framework's small arrays into the rows of one NumPy array, and back."""

    # The `ArrayInfo.origin` of the arrays.
    origin: str

    def supports(self, dtype: str) -> bool:
        """Whether `unstack` can create arrays of a dtype."""
        return True

    @abstractmethod
    def traits(self, arrays: list[Any]) -> list[Hashable]:
        """Return a key for each array. Those with equal keys can be stacked, and share a type."""

    @abstractmethod
    def row_type(self, array: Any) -> RowType | None:
        """Describe an array, or return `None` unless it is plain data in C order."""

    @abstractmethod
    def addresses(self, arrays: list[Any]) -> Iterable[int]:
        """Return numbers that tell arrays of one type apart. An owner's is its `View.base`."""

    def places(
        self, arrays: list[Any], one_by_one: Callable[[list[Any]], Iterable[Placement]]
    ) -> tuple[Iterable[Any], Iterable[int], Iterable[int]]:
        """Return the `base`, the `base_size` and the `offset` of each view's `Placement`."""
        bases, sizes, offsets, *_ = zip(*one_by_one(arrays), strict=True)
        return bases, sizes, offsets

    @abstractmethod
    def stack(self, arrays: list[Any], out: Array) -> None:
        """Copy each array into its row of `out`."""

    @abstractmethod
    def unstack(self, like: Any, device: Any, saved_device: str, rows: Array) -> list[Any]:
        """Return a new array for each row, with its own memory. See `ArrayAdapter.allocate`."""

    @abstractmethod
    def fill(self, arrays: list[Any], rows: Array) -> None:
        """Copy each row into its array."""


class BulkRecords(ABC):
    """Takes many containers of one class apart, and puts them together."""

    @abstractmethod
    def read(self, records: list[Any]) -> tuple[list[Hashable], Sequence[Collection[Any]]] | None:
        """Return each record's keys and its values, or `None` if the records do not suit columns.

        The keys are a tuple, or `None` for a sequence. Each record is read at one moment.
        """

    @abstractmethod
    def create(self, cls: Any, keys: Any, fields: list[list[Any]]) -> list[Any]:
        """Return new records, given the values of each of their fields."""

    def fill(self, records: list[Any], keys: Any, fields: list[list[Any]]) -> None:
        """Set the fields of mutable records, which have these keys already."""
        raise AssertionError("these records cannot be changed")
