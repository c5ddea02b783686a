"""The little that tracing, checking and calling have to know about a framework's arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any


class Arrays(ABC):
    """One framework's arrays and distributions."""

    @abstractmethod
    def is_array(self, obj: Any) -> bool:
        """Whether an object is a leaf of inputs or outputs."""

    @abstractmethod
    def dtype(self, array: Any) -> str:
        """The name of an array's dtype."""

    @abstractmethod
    def convert(self, obj: Any, dtype: str | None = None) -> Any:
        """An array for a NumPy array, or for numbers, which get `dtype`."""

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """An array of a dtype of NumPy's or of the framework's."""

    @abstractmethod
    def to_host(self, array: Any) -> Any:
        """The values as a NumPy array, which may be of a wider dtype or have more axes last."""

    @abstractmethod
    def from_host(self, values: Any, like: Any) -> Any:
        """The reverse of `to_host`: a new array with the dtype and the place of `like`."""

    def from_size(self, size: Any) -> Any:
        """A batch size as an array, so that it can be traced. It is the first axis's size."""
        return self.zeros((size, 0), "float32")

    def to_size(self, array: Any) -> Any:
        """The reverse of `from_size`."""
        return array.shape[0]

    def split(self, obj: Any) -> tuple[str, dict[str, Any]] | None:
        """The kind and the constructor's arguments of a distribution that can be rebuilt."""
        return None

    def constructor(self, kind: str) -> Callable[..., Any] | None:
        """What rebuilds a distribution from the result of `split`."""
        return None
