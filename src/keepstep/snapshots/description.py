"""The records that describe a snapshot. `docs/format.md` specifies their stored form."""

from dataclasses import dataclass, field
from typing import Any, Literal

VERSION = 1
CALL = "__call__"
INITIAL_STATE = "initial_state"

# A `fixed` weight is one that the network does not count as its state, such as a mask.
Role = Literal["trainable", "frozen", "state", "fixed"]


@dataclass(frozen=True)
class TreeNode:
    """One level of nested inputs or outputs.

    Attributes:
        kind: `array`, `size` (a batch size as a number), `constant`, `tuple`, `list`, `dict`,
            `record` (a named tuple), or the name of one of a framework's distributions.
        name: An input array's dtype, or a record's class.
        shape: For an input array, each axis's size, or the name of a size that may vary.
    """

    kind: str
    name: str = ""
    shape: tuple[int | str, ...] = ()
    value: bool | int | float | str | None = None
    keys: tuple[int | str, ...] = ()
    children: "tuple[TreeNode, ...]" = ()


@dataclass(frozen=True)
class Weight:
    """An array that all methods share. A tied weight has several names, and is stored once.

    Attributes:
        dtype: The framework's name for its dtype.
    """

    names: tuple[str, ...]
    role: Role
    dtype: str


@dataclass(frozen=True)
class Method:
    """One traced method.

    Attributes:
        mode: `train` or `eval` if the framework has such modes, and otherwise empty.
        inputs: The arguments, as a `dict` node that is keyed by their names.
        file: The name of the program's file that holds this method's graph.
        reads: The names of the weights that the graph takes, before the input arrays.
        writes: The names of the weights for which the graph returns new values, after the outputs.
    """

    name: str
    mode: str
    inputs: TreeNode
    outputs: TreeNode
    file: str = ""
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Description:
    """Everything about a snapshot except its files and the values of its weights.

    Attributes:
        mode: The mode that the network was in.
        lacking: For a mode that could not be traced, the reason.
        distributions: Whether its files need TensorFlow Probability.
    """

    version: int
    framework: Literal["torch", "jax", "tensorflow"]
    weights: tuple[Weight, ...]
    methods: tuple[Method, ...]
    mode: str = ""
    lacking: dict[str, str] = field(default_factory=dict)
    distributions: bool = False


@dataclass(eq=False)
class Program:
    """The result of tracing, which is reused from one save to the next.

    Attributes:
        constants: The tensors that the traced code uses but that are not the network's own weights.
        live: Any live object that the framework needs to read the weights at each save.
    """

    description: Description
    files: dict[str, bytes]
    constants: dict[str, Any] = field(default_factory=dict)
    live: Any = None


class UnfaithfulError(Exception):
    """A snapshot would not behave like its network. The caller adds the network's name."""
