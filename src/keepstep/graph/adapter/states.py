"""Adapters for objects that return and load their state whole, as with `state_dict`."""

from abc import abstractmethod
from typing import Any, NamedTuple

from keepstep.graph.adapter.base import Adapter
from keepstep.manifest import ranks


class IncompatibleKeys(NamedTuple):
    """What `set_state` reports when a saved state does not match the object.

    Attributes:
        missing: The paths below the object that it needed, and that the state lacked.
        unused: The paths that the state had, and that the object did not use.
        took_nothing: Whether the object loaded none of its arrays.
    """

    missing: list[str]
    unused: list[str]
    took_nothing: bool = False


class StateAdapter(Adapter):
    """Teaches keepstep a type that returns and loads its state whole, as with `state_dict`.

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

    # The kind of manifest node that the object is stored as.
    kind = "object"
    # For a built-in type, the name that is stored in place of its class.
    name = ""
    # Whether the arrays in the state are the user's, so that `transform=` and `framework=` apply.
    holds_user_arrays = True
    # Whether two runs that do the same have equal states, which a prefetching iterator has not.
    is_comparable = True

    @property
    def stateful(self) -> bool:
        return self.kind != "data"

    @abstractmethod
    def get_state(self, obj: Any) -> Any:
        """Return the state, as anything that keepstep can track. Do not change the object."""

    @abstractmethod
    def set_state(self, obj: Any, state: Any) -> IncompatibleKeys | None:
        """Load a state into the object. If the restore fails, this is called with the old state."""

    def create(self, state: Any) -> Any:
        """Return a new object with this state, for a restore that has no live object to load into.

        By default it returns the state itself, which then comes back as plain data.
        """
        return state

    def scope(self, obj: Any) -> str:
        """Return how the state maps to ranks when the world size changes. See `manifest.ranks`."""
        return ""


class InlineState(StateAdapter):
    """Optional protocol for objects that are saved as just their state, with no node around it."""


class SavesInnerObjects(StateAdapter):
    """Optional protocol for objects whose state has all attributes of the objects below them."""

    @abstractmethod
    def inner_ids(self, state: Any) -> set[int]:
        """Return the `id` of each live object that a state from `get_state` describes."""


class ReadsUntyped(StateAdapter):
    """Optional protocol for built-in types that also load from formats that store no types."""


class RandomGenerator(StateAdapter):
    """Optional protocol for RNGs. They load last, since loading other objects may use them."""

    @abstractmethod
    def reseed(self, obj: Any, seed: int) -> None:
        """Seed the generator."""

    def scope(self, obj: Any) -> str:
        return ranks.STREAM


class RunsUserCodeLater(StateAdapter):
    """Optional protocol for objects that check a restore later, by running the user's code."""

    @abstractmethod
    def protect_rngs(self, obj: Any, rngs: list[object]) -> None:
        """Tell the object which RNGs were restored with it. Its check must not advance them."""


class Scheduler(StateAdapter):
    """Optional protocol for schedulers, which keep one entry for each group of an optimizer."""

    @abstractmethod
    def optimizer_of(self, obj: Any) -> object:
        """Return the optimizer whose settings the scheduler changes, or `None`."""

    @abstractmethod
    def regroup(self, state: Any, saved: Any, live: Any, order: list[int | None]) -> Any:
        """Return `state` with its per-group lists in the order of the live parameter groups.

        Group `i` gets entry `order[i]` of the `saved` state, or its `live` entry if that is `None`.
        """


class MayBeOptimizer(StateAdapter):
    """Optional protocol for objects that may be optimizers, or may wrap optimizers."""

    @abstractmethod
    def inner_optimizers(self, obj: Any, state: Any) -> dict[str, Any]:
        """Return the optimizers that the object wraps, by name. They are saved beside `state`."""

    @abstractmethod
    def parameters(self, obj: Any) -> list[Any]:
        """Return the parameters that the object trains, if it is an optimizer that wraps none."""


def wrapped_optimizers(adapter: StateAdapter, obj: object, state: object) -> dict[str, Any]:
    """Return the optimizers that an object wraps, by name. See `MayBeOptimizer`."""
    return adapter.inner_optimizers(obj, state) if isinstance(adapter, MayBeOptimizer) else {}
