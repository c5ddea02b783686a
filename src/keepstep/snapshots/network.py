"""A live network as the exporter sees it. Each framework has one subclass."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from keepstep.snapshots import parts
from keepstep.snapshots.arrays import Arrays
from keepstep.snapshots.examples import Dim, Example
from keepstep.snapshots.schema import Method, Program, TreeNode


@dataclass(frozen=True)
class TraceRequest:
    """One method to trace, in one mode, with these axes left free."""

    name: str
    mode: str
    example: Example
    dims: tuple[Dim, ...]

    def leaves(self) -> list[Any]:
        """The arrays to trace with."""
        return self.example.leaves({dim: dim.size for dim in self.dims})

    def method(self, outputs: TreeNode, **where: Any) -> Method:
        """The description of what was traced."""
        return Method(self.name, self.mode, self.example.signature(self.dims), outputs, **where)


class Piece(NamedTuple):
    """One traced method. Its `code` is of the framework's choosing."""

    method: Method
    code: Any


@dataclass
class Observation:
    """What one call gave. The arrays are NumPy's, each under a description for the user.

    Attributes:
        values: The outputs, and the state that the call left behind.
        gradients: Those that are not nothing, or the error if there can be none.
        coarse: Whether anything was computed in 16 bits or fewer.
        random: Whether the call drew numbers that another cannot draw again.
    """

    values: dict[str, Any]
    constants: dict[str, Any]
    gradients: dict[str, Any] | Exception = field(default_factory=dict)
    coarse: bool = False
    random: bool = False


def cotangent(position: int, shape: Sequence[int]) -> Any:
    """What to weigh an output with, so that no gradient can cancel out."""
    return np.random.default_rng(position).standard_normal(tuple(shape), np.float32)


class Network(ABC):
    """Nothing but `build` may change the network.

    Attributes:
        root: The module or the function.
        notes: What tracing has found that the user has to be warned of.
    """

    arrays: Arrays

    def __init__(self, root: Any) -> None:
        self.root = root
        self.notes: list[str] = []

    def modes(self) -> list[str]:
        """The mode that it is in, and then any others that it has."""
        return [""]

    def signature(self, name: str) -> inspect.Signature | None:
        """A method's parameters, or `None` if there is no such method."""
        function = parts.method(self.root, name)
        return None if function is None else parts.signature(function)

    def adapt(self, name: str, example: Example) -> None:  # noqa: B027
        """Look at a method's example, before the method is first run."""

    def beside(self, program: Program) -> Iterator[tuple[str, bytes]]:
        """Files that let the framework's own loader open the snapshot, by relative path."""
        yield from ()

    @abstractmethod
    def layout(self, program: Program) -> list[Any]:
        """What must stay equal for a trace to hold: the network, and its weights' shapes."""

    @abstractmethod
    def build(self, name: str, args: tuple[Any, ...]) -> Any:
        """Call a method for real, so that it makes its weights."""

    @abstractmethod
    def probe(self, name: str, args: tuple[Any, ...]) -> Any:
        """Raise unless a method takes these arguments. What it returns has the right shapes."""

    @abstractmethod
    def trace(self, plan: TraceRequest) -> Piece:
        """Trace one method."""

    @abstractmethod
    def pack(self, pieces: list[Piece]) -> Program:
        """Put traced methods together."""

    @abstractmethod
    def values(self, program: Program) -> dict[str, Any]:
        """The weights as they are now, by name, as arrays that keepstep can save."""

    @abstractmethod
    def observe(
        self, plan: TraceRequest, leaves: list[Any], program: Program
    ) -> tuple[Observation, Observation | Exception]:
        """Call the network, and then the program as it would be loaded, from the same state."""
