"""The adapter for optimizers, whose slots follow their parameters."""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from keepstep.graph.adapter.base import Adapter, RefusedError
from keepstep.graph.adapter.states import StateAdapter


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
    # The optimizer's own object for the group, to which its state may refer.
    live: Any = None


class OptimizerAdapter(Adapter):
    """For an optimizer, whose state follows its parameters wherever they are in the graph."""

    # How to hand it a state that was saved whole, without edges to its parameters.
    whole: StateAdapter | None = None
    # Whether it makes its slots itself, as variables that can be filled but not replaced.
    makes_slots = False
    # Whether the optimizer holds only keys of its weights, so that `groups` can find just those
    # weights that their own adapter has viewed.
    finds_viewed_weights = False
    # Whether a checkpoint that lacks it is no mismatch.
    optional = False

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

    def inner_optimizers(self, obj: Any) -> dict[str, Any]:
        """The optimizers that it wraps, by name, if they have slots of their own."""
        return {}

    def has_stepped(self, obj: Any) -> bool:
        """Whether it shows that it has taken a step."""
        return any(self.slots(obj, param) for group in self.groups(obj) for param in group.params)

    def watch_steps(self, obj: Any) -> None:
        """From now on, note which gradients its steps have used."""

    def unused_gradient(self, obj: Any) -> Any:
        """One of its parameters' gradients that no step has used yet, or `None`."""
        return None

    def start_over(self, obj: Any, keep: Collection[str]) -> None:
        """If it `makes_slots`, give them, and the children not kept, their first values."""
        raise RefusedError(f"a {type(obj).__name__} cannot go back to before its first step")

    def variables(self, obj: Any) -> list[Any] | None:
        """All its variables, if they have names of their own."""
        return None

    def bind(self, obj: Any, group: int, params: list[tuple[str | None, Any]]) -> None:
        """Add parameters, each with its saved name, to a group that is `open`."""
        raise RefusedError(f"a {type(obj).__name__} cannot take more parameters")
