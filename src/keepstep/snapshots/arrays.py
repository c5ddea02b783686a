"""The interface to a framework's arrays that tracing, checking and calling a snapshot need."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from keepstep.manifest.dtypes import Array


class Arrays(ABC):
    """Operations on one framework's arrays and distributions."""

    @abstractmethod
    def is_array(self, obj: object) -> bool:
        """Whether an object is one of the framework's arrays, and not a container or a constant."""

    @abstractmethod
    def dtype(self, array: Any) -> str:
        """The name of an array's dtype."""

    @abstractmethod
    def convert(self, obj: object, dtype: str | None = None) -> Any:
        """Convert a NumPy array or Python numbers to the framework's array type.

        `dtype` applies only to Python numbers.
        """

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """Create an array of zeros. `dtype` is one of NumPy's or one of the framework's."""

    @abstractmethod
    def to_host(self, array: Any) -> Array:
        """Convert to NumPy. The result may have a wider dtype, or additional trailing axes."""

    @abstractmethod
    def from_host(self, values: Array, like: Any) -> Any:
        """The reverse of `to_host`: create an array with the dtype and the device of `like`."""

    def from_size(self, size: Any) -> Any:
        """Encode a batch size as the first axis of an empty array, so that it can be traced."""
        return self.zeros((size, 0), "float32")

    def to_size(self, array: Any) -> Any:
        """The reverse of `from_size`."""
        return array.shape[0]

    def split(self, obj: object) -> tuple[str, dict[str, object]] | None:
        """Return a distribution's class name and constructor arguments.

        Returns `None` for any object that `constructor` cannot rebuild.
        """
        return None

    def constructor(self, kind: str) -> Callable[..., object] | None:
        """Return the function that rebuilds a distribution from the result of `split`."""
        return None
