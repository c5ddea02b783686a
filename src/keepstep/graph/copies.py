"""Copies live state: to keep it, to roll back to it, or to restore into the copy."""

import copy
import inspect
from collections.abc import Callable
from typing import TypeVar

from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter, CodeAdapter, DataAdapter
from keepstep.graph.live import survey
from keepstep.runtime.walking import walking

T = TypeVar("T")


def independent_copy(state: T) -> T:
    """Copy a state's containers and arrays. Modules and the like in it are not copied."""
    return _copy(state, lambda adapter, array: adapter.clone(array))[0]


class Backup:
    """A copy of a state, with the values of its arrays in host memory.

    Attributes:
        complete: Whether all of the state could be copied. If not, the backup is a shallow copy
            that shares parts with the original.
    """

    def __init__(self, state: object) -> None:
        self._rebuilders: dict[int, tuple[object, Callable[[], object]]] = {}
        self._containers, self.complete = _copy(state, self._keep)

    def state(self) -> object:
        """Return a copy of the backed-up state, with each array on its original device."""
        return _copy(self._containers, self._rebuild)[0]

    def _keep(self, adapter: ArrayAdapter, array: object) -> object:
        self._rebuilders[id(array)] = array, adapter.backup(array)
        return array  # From now on the array is only a key into `_rebuilders`.

    def _rebuild(self, _: ArrayAdapter, array: object) -> object:
        known = self._rebuilders.get(id(array))
        return array if known is None else known[1]()


def _copy(state: T, copy_array: Callable[[ArrayAdapter, object], object]) -> tuple[T, bool]:
    """Return a deep copy and `True`, or a shallow copy and `False` if a part cannot be copied."""
    try:
        with walking():
            parts = list(survey(state, ""))
            memo = {
                id(part): copy_array(adapter, part) if isinstance(adapter, ArrayAdapter) else part
                for adapter, part in parts
            }
            return copy.deepcopy(state, memo), True
    except Exception as error:
        if registry.is_out_of_memory(error):
            raise
        return copy.copy(state), False


def blank_copy(like: T) -> T:
    """Return a copy to restore into. Its arrays keep dtype, shape and device, but not values."""
    memo: dict[int, object] = {}
    parts = list(survey(like, "", deep=True))
    for adapter, obj in parts:
        if isinstance(adapter, ArrayAdapter):
            memo[id(obj)] = adapter.clone(obj, values=False)
        elif isinstance(adapter, CodeAdapter):
            memo[id(obj)] = obj
        elif isinstance(adapter, DataAdapter):
            memo |= {id(part): part for part in adapter.static_parts(obj)}
    with walking():
        for _, obj in reversed(parts):
            # `deepcopy` would call such a class with the items, whatever arguments it takes.
            is_custom = inspect.isfunction(type(obj).__new__)
            if (
                isinstance(obj, tuple)
                and is_custom
                and not hasattr(obj, "_fields")
                and id(obj) not in memo
            ):
                new = memo[id(obj)] = tuple.__new__(type(obj), copy.deepcopy(list(obj), memo))
                getattr(new, "__dict__", {}).update(
                    copy.deepcopy(getattr(obj, "__dict__", {}), memo)
                )
        return copy.deepcopy(like, memo)
