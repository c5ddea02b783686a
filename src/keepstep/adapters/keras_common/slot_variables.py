"""The shared adapter for Keras and TensorFlow optimizers, which create their own slot variables."""

import threading
import weakref
from abc import abstractmethod
from collections.abc import Collection, Iterable

from keepstep.adapters.host import assign
from keepstep.adapters.keras_common import Optimizer, Variable
from keepstep.graph import registry
from keepstep.graph.adapter import (
    ArrayAdapter,
    CreatesSlots,
    Group,
    HasNamedVariables,
)

# Each weight of an optimizer, with its slot variables by name.
Slots = list[tuple[Variable, dict[str, Variable]]]


class SlotVariablesAdapter(CreatesSlots, HasNamedVariables):
    """The base of the adapters for Keras and TensorFlow optimizers.

    These optimizers have a single parameter group. A hyperparameter is saved only if it is a
    variable.
    """

    def __init__(self) -> None:
        self._last = threading.local()  # One adapter instance is shared by saves on all threads.

    @abstractmethod
    def all_slots(self, obj: Optimizer) -> Slots:
        """Return each weight with its slots by name, in the optimizer's order."""

    @abstractmethod
    def fresh_clone(self, obj: Optimizer, weights: list[Variable]) -> Optimizer:
        """Return a new optimizer with the same settings, built for these weights."""

    def groups(self, obj: Optimizer) -> list[Group]:
        found = self.all_slots(obj)
        # The caller next asks for each weight's slots, so cache them to avoid a search each time.
        self._last.slots = {id(weight): _weakly(slots) for weight, slots in found}
        return [Group([weight for weight, _ in found], None, {})]

    def slots(self, obj: Optimizer, param: Variable) -> dict[str, Variable]:
        return {name: ref() for name, ref in self._last.slots[id(param)].items()}

    def reinitialize(self, obj: Optimizer, keep: Collection[str]) -> None:
        old = self.all_slots(obj)
        clone = self.fresh_clone(obj, [weight for weight, _ in old])
        pairs = [
            (slots, new) for (_, slots), (_, new) in zip(old, self.all_slots(clone), strict=True)
        ]
        own = {name: child for name, child in self.children(obj).items() if name not in keep}
        for variables, fresh in (*pairs, (own, self.children(clone))):
            for name in variables.keys() & fresh.keys():
                if isinstance(registry.adapter_for_class(type(fresh[name])), ArrayAdapter):
                    assign(variables[name], fresh[name].numpy())

    def extras(self, obj: Optimizer) -> dict[str, object]:
        return {}

    def set_extras(self, obj: Optimizer, extras: dict[str, object]) -> None:
        """Do nothing, since these optimizers have no extras."""

    def set_settings(self, obj: Optimizer, group: int, settings: dict[str, object]) -> None:
        """Do nothing, since the settings are variables, which are restored as children."""

    def set_slots(self, obj: Optimizer, param: Variable, slots: dict[str, Variable]) -> None:
        raise AssertionError("its slots are filled, and never replaced")

    def placement(self, obj: Optimizer, param: Variable, group: int, name: object) -> Variable:
        return param

    def is_counter(self, name: object) -> bool:
        return False


def _weakly(slots: dict[str, Variable]) -> dict[str, weakref.ref[Variable]]:
    return {name: weakref.ref(slot) for name, slot in slots.items()}


def parallel_lists(
    attributes: Iterable[tuple[str, object]], weights: list[Variable], variable: type
) -> tuple[Slots, set[str]]:
    """Find an optimizer's slots, in the attributes that list one variable per weight.

    `variable` is the framework's variable class. An item of such a list may also be `None`.

    Returns:
        Each weight with its slots by attribute name, and the names of those attributes.
    """
    lists = {
        name: list(value)
        for name, value in attributes
        if isinstance(value, list)
        and len(value) == len(weights)
        and all(item is None or isinstance(item, variable) for item in value)
    }
    slots = [
        (weight, {name: items[at] for name, items in lists.items() if items[at] is not None})
        for at, weight in enumerate(weights)
    ]
    return slots, set(lists)
