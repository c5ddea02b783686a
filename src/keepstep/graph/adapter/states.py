"""The adapter for objects that give and take their state whole."""

from abc import abstractmethod
from typing import Any, NamedTuple

from keepstep.graph.adapter.base import Adapter, RefusedError
from keepstep.manifest import ranks


class Leftovers(NamedTuple):
    """The paths, below an object, that `set_state` lacked and that it had no use for."""

    missing: list[str]
    unused: list[str]
    # Whether it has taken none of its arrays.
    took_nothing: bool = False


class StateAdapter(Adapter):
    """Teaches keepstep a type that gives and takes its state whole, as with `state_dict`.

    Define `get_state` and `set_state`, and pass an instance to `register_adapter`.

    Examples:
        >>> class Clock:
        ...     ticks = 0
        >>> class ClockAdapter(keepstep.StateAdapter):
        ...     def get_state(self, obj):
        ...         return {"ticks": obj.ticks}
        ...     def set_state(self, obj, state):
        ...         obj.ticks = state["ticks"]
        >>> keepstep.register_adapter(Clock, ClockAdapter())
        >>> old, new = Clock(), Clock()
        >>> old.ticks = 5
        >>> path = keepstep.save("runs/clock", {"clock": old})
        >>> status = keepstep.Checkpoint(clock=new).restore(path)
        >>> new.ticks
        5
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
    # Whether it also takes its state from a format that stores no types, such as safetensors.
    takes_untyped = False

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

    def inner_optimizers(self, obj: Any, state: Any) -> dict[str, Any]:
        """The optimizers that it wraps, by name. They are saved and matched beside its state."""
        return {}

    def parameters(self, obj: Any) -> list[Any]:
        """If it is an optimizer that wraps no other, the parameters that it trains."""
        return []

    def regroup(self, state: Any, saved: Any, live: Any, order: list[int | None]) -> Any:
        """`state` with item `order[i]` of the saved lists for group `i`, or else the live item."""
        return state
