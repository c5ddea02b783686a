"""The exporter's interface to a live network. Each framework has one subclass."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from keepstep.manifest.dtypes import Array
from keepstep.snapshots import introspection
from keepstep.snapshots.arrays import Arrays
from keepstep.snapshots.description import Method, Program, TreeNode
from keepstep.snapshots.examples import Dim, Example


@dataclass(frozen=True)
class TraceRequest:
    """One method to trace in one mode, with its example inputs and their dynamic `dims`."""

    name: str
    mode: str
    example: Example
    dims: tuple[Dim, ...]

    def leaves(self) -> list[Any]:
        """The arrays to trace with."""
        return self.example.leaves({dim: dim.size for dim in self.dims})

    def method(self, outputs: TreeNode, **where: Any) -> Method:
        """Return the traced method's description. `where` has further fields of `Method`."""
        return Method(self.name, self.mode, self.example.signature(self.dims), outputs, **where)


class TracedMethod(NamedTuple):
    """One traced method. The type of `code` depends on the framework."""

    method: Method
    code: Any


@dataclass
class Observation:
    """The results of one call, as NumPy arrays, each under a name to show to the user.

    Attributes:
        values: The outputs, and the network's state after the call.
        gradients: The gradients that exist, or the error that prevented computing them.
        coarse: Whether anything was computed in 16 bits or fewer.
        random: Whether the call drew random numbers that a second call cannot reproduce.
    """

    values: dict[str, Array]
    constants: dict[str, object]
    gradients: dict[str, Array] | Exception = field(default_factory=dict)
    coarse: bool = False
    random: bool = False


def cotangent(position: int, shape: Sequence[int]) -> Array:
    """Return reproducible random coefficients for the output at `position`.

    The check differentiates a weighted sum of the outputs, since gradients can cancel in a plain
    sum.
    """
    return np.random.default_rng(position).standard_normal(tuple(shape), np.float32)


class Network(ABC):
    """A live network that is being exported. No method except `build` may change the network.

    Attributes:
        root: The module or the function.
        fixed_state: Messages about state that the network updates in a call, and its trace cannot.
    """

    arrays: Arrays

    def __init__(self, root: Any) -> None:
        self.root = root
        self.fixed_state: list[str] = []

    def modes(self) -> list[str]:
        """Return the network's current mode, followed by any other modes that it has."""
        return [""]

    def signature(self, name: str) -> inspect.Signature | None:
        """A method's parameters, or `None` if there is no such method."""
        function = introspection.method(self.root, name)
        return None if function is None else introspection.signature(function)

    def adapt(self, name: str, example: Example) -> None:  # noqa: B027
        """Choose how to call a method, given its example inputs, before the method is first run."""

    def beside(self, program: Program) -> Iterator[tuple[str, bytes]]:
        """Yield the relative path and bytes of each file that the framework's own loader needs."""
        yield from ()

    @abstractmethod
    def layout(self, program: Program) -> list[object]:
        """Return a summary of the network's structure, such as its weights' shapes.

        `program` can be reused for as long as this summary stays equal.
        """

    @abstractmethod
    def build(self, name: str, args: tuple[object, ...]) -> object:
        """Call a method eagerly, so that it creates its weights."""

    @abstractmethod
    def probe(self, name: str, args: tuple[object, ...]) -> object:
        """Try a method on these arguments without changing the network, and raise if it fails.

        The result is nested like the output and has its shapes and dtypes, but may have no values.
        """

    @abstractmethod
    def trace(self, plan: TraceRequest) -> TracedMethod:
        """Record the operations of the method in `plan` as a graph that runs without the source.

        The graph must accept other sizes in `plan.dims`. If this raises, the exporter tries again
        with fewer dynamic dimensions.
        """

    @abstractmethod
    def pack(self, traces: list[TracedMethod]) -> Program:
        """Combine traced methods into a program."""

    @abstractmethod
    def values(self, program: Program) -> dict[str, Any]:
        """The weights as they are now, by name, as arrays that keepstep can save."""

    @abstractmethod
    def observe(
        self, plan: TraceRequest, leaves: list[Any], program: Program
    ) -> tuple[Observation, Observation | Exception]:
        """Run the live network and the loaded `program` on the input arrays `leaves`.

        Both start from the same state. Returns the network's results, and either the program's
        results or the error that it raised.
        """
