"""What the optimizers of Keras and TensorFlow share: they make their slots, as variables."""

import threading
import weakref
from abc import abstractmethod
from collections.abc import Collection, Iterable
from typing import Any

from keepstep.adapters.host import assign
from keepstep.graph import registry
from keepstep.graph.adapter import (
    ArrayAdapter,
    CreatesSlots,
    Group,
    HasNamedVariables,
)

Slots = list[tuple[Any, dict[str, Any]]]


class SlotMaker(CreatesSlots, HasNamedVariables):
    """An optimizer with one group of weights, whose settings are variables or else code."""

    def __init__(self) -> None:
        self._last = threading.local()  # One adapter serves the saves of all threads.

    @abstractmethod
    def all_slots(self, obj: Any) -> Slots:
        """Each weight, in the optimizer's order, with its slots by name."""

    @abstractmethod
    def twin(self, obj: Any, weights: list[Any]) -> Any:
        """A new optimizer with the same settings, that has made its variables for the weights."""

    def groups(self, obj: Any) -> list[Group]:
        found = self.all_slots(obj)
        # A walk asks for the slots of each weight next, which must not cost a search each.
        self._last.slots = {id(weight): _weakly(slots) for weight, slots in found}
        return [Group([weight for weight, _ in found], None, {})]

    def slots(self, obj: Any, param: Any) -> dict[Any, Any]:
        return {name: ref() for name, ref in self._last.slots[id(param)].items()}

    def reinitialize(self, obj: Any, keep: Collection[str]) -> None:
        old = self.all_slots(obj)
        twin = self.twin(obj, [weight for weight, _ in old])
        pairs = [
            (slots, new) for (_, slots), (_, new) in zip(old, self.all_slots(twin), strict=True)
        ]
        own = {name: child for name, child in self.children(obj).items() if name not in keep}
        for variables, fresh in (*pairs, (own, self.children(twin))):
            for name in variables.keys() & fresh.keys():
                if isinstance(registry.adapter_for_class(type(fresh[name])), ArrayAdapter):
                    assign(variables[name], fresh[name].numpy())

    def extras(self, obj: Any) -> dict[str, Any]:
        return {}

    def set_extras(self, obj: Any, extras: dict[str, Any]) -> None:
        """There are none."""

    def set_settings(self, obj: Any, group: int, settings: dict[Any, Any]) -> None:
        """There are none."""

    def set_slots(self, obj: Any, param: Any, slots: dict[Any, Any]) -> None:
        raise AssertionError("its slots are filled, and never replaced")

    def placement(self, obj: Any, param: Any, group: int, name: Any) -> Any:
        return param

    def is_counter(self, name: Any) -> bool:
        return False


def _weakly(slots: dict[str, Any]) -> dict[str, Any]:
    return {name: weakref.ref(slot) for name, slot in slots.items()}


def parallel_lists(
    attributes: Iterable[tuple[str, Any]], weights: list[Any], variable: type
) -> tuple[Slots, set[str]]:
    """The slots in the attributes that have an item for each weight, and those attributes."""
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
