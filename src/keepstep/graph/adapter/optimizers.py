"""Adapters for optimizers, whose per-parameter state is saved under its parameter's path.

A *slot* is one named entry of that state, such as Adam's `exp_avg` for one parameter.
"""

from abc import abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from keepstep.graph.adapter.base import Adapter
from keepstep.graph.adapter.states import StateAdapter


@dataclass
class Group:
    """A parameter group: some of an optimizer's parameters, and the settings that they share.

    Attributes:
        local: The settings that choose an implementation, such as `fused`. A restore keeps them.
        ordered: Whether the state is one vector over all parameters, so that their order matters.
        open: Whether the group gains parameters as they appear. A restore then adds the saved ones.
        elsewhere: If the optimizer state is sharded, the `id` of each parameter whose state is
            on another rank.
        live: The optimizer's own object for the group, which its state may refer to.
    """

    params: list[Any]
    names: list[str] | None
    settings: dict[Any, Any]
    local: frozenset[str] = field(default_factory=frozenset)
    ordered: bool = False
    open: bool = False
    elsewhere: frozenset[int] | None = None
    live: object = None


class OptimizerAdapter(Adapter):
    """Handles an optimizer, whose state follows its parameters wherever they are in the graph."""

    # The adapter that loads a plain `state_dict`, which has no references to the parameters.
    state_dict_adapter: StateAdapter | None = None
    # Whether the object may be missing from a checkpoint without that being a mismatch.
    optional = False

    @property
    def stateful(self) -> bool:
        return True

    @abstractmethod
    def groups(self, obj: Any) -> list[Group]:
        """Return the parameter groups."""

    @abstractmethod
    def slots(self, obj: Any, param: Any) -> dict[Any, Any]:
        """Return one parameter's state by slot name. It is empty before the first step."""

    @abstractmethod
    def extras(self, obj: Any) -> dict[str, Any]:
        """Return any state that belongs to no parameter and no group. Usually there is none."""

    @abstractmethod
    def set_extras(self, obj: Any, extras: dict[str, Any]) -> None:
        """Load what `extras` returned. It is called before `set_slots` and `set_settings`."""

    @abstractmethod
    def set_slots(self, obj: Any, param: Any, slots: dict[Any, Any]) -> None:
        """Replace one parameter's state."""

    @abstractmethod
    def set_settings(self, obj: Any, group: int, settings: dict[Any, Any]) -> None:
        """Set some of a group's settings, such as its learning rate."""

    @abstractmethod
    def placement(self, obj: Any, param: Any, group: int, name: Any) -> Any:
        """Return an array on the device where a new slot belongs, or `None` for the host."""

    def placement_as_saved(
        self, obj: Any, param: Any, group: int, name: Any, *, was_on_host: bool
    ) -> Any:
        """Like `placement`, for a parameter that was saved from its current type of device."""
        return self.placement(obj, param, group, name)

    @abstractmethod
    def is_counter(self, name: Any) -> bool:
        """Whether a slot is a counter, whose dtype and shape do not depend on its parameter's."""

    def children(self, obj: Any) -> dict[str, Any]:
        """Return the optimizer's own variables, such as a step count, to restore in place."""
        return {}

    def inner_optimizers(self, obj: Any) -> dict[str, Any]:
        """Return the optimizers that this one wraps, by name, if they have state of their own."""
        return {}

    def has_stepped(self, obj: Any) -> bool:
        """Whether the optimizer's state shows that it has taken a step."""
        return any(self.slots(obj, param) for group in self.groups(obj) for param in group.params)


class CreatesSlots(OptimizerAdapter):
    """Optional protocol for optimizers that create their own slot variables, as Keras's do.

    A restore fills those variables, and never replaces them.
    """

    # Whether the optimizer refers to its weights only by key. `groups` can then find a weight only
    # after `ArrayAdapter.view` has been called on that weight.
    finds_viewed_weights = False

    @abstractmethod
    def reinitialize(self, obj: Any, keep: Collection[str]) -> None:
        """Reset the slots, and the children that are not in `keep`, to their initial values."""


class HasMasterWeights(OptimizerAdapter):
    """Optional protocol for optimizers that update a copy of each weight, usually in float32.

    If that copy has another dtype than its weight, `slots` has it under `paths.MASTER_WEIGHT`. A
    restore fills it in place, and never passes it to `set_slots`.
    """

    @abstractmethod
    def master(self, obj: Any, param: Any) -> Any:
        """Return the array that is a parameter's master copy, or `None` if it has none."""


class HasNamedVariables(OptimizerAdapter):
    """Optional protocol for optimizers whose variables have names, which `Saver` saves them by."""

    @abstractmethod
    def variables(self, obj: Any) -> list[Any] | None:
        """Return all of the optimizer's variables, or `None` if they have no names."""


class BindsParameters(OptimizerAdapter):
    """Optional protocol for optimizers whose groups gain parameters over time. See `Group.open`."""

    @abstractmethod
    def bind(self, obj: Any, group: int, params: list[tuple[str | None, Any]]) -> None:
        """Add parameters to an open group, each with the name that it was saved under."""


class WatchesGradients(OptimizerAdapter):
    """Optional protocol for optimizers that can tell whether gradients are being accumulated."""

    @abstractmethod
    def watch_steps(self, obj: Any) -> None:
        """From now on, record which gradients the optimizer's steps have used."""

    def gradient_holders(self, obj: Any) -> list[Any]:
        """Return the arrays whose gradients the optimizer's steps use."""
        return [param for group in self.groups(obj) for param in group.params]

    @abstractmethod
    def unused_gradient(self, obj: Any, tracked: Iterable[object]) -> object:
        """Return a gradient of one of its parameters that no step has used yet, or `None`.

        `tracked` are the objects that are saved with it, such as a scaler that may skip its steps.
        """


class HidesGradients(Adapter):
    """Optional protocol for modules that may hide their accumulated gradients, as FSDP does."""

    @abstractmethod
    def hides_gradients(self, obj: Any) -> bool:
        """Whether the module now holds gradients that no step has used and no save can reach."""
