"""Rewinding objects to the top of an epoch, for as long as the code there runs again.

That code may compute something unsaved from saved state, as when it advances a curriculum and then
tells the dataset the new level. So it must see the values that it saw the first time. `marks.py`
covers the values that are tracked one by one. This module covers the small attributes of objects
that save their own state, and the settings of optimizers. It calls no `state_dict`.

An *owner* is such an object, or a dict whose values are all saved, such as a parameter group.
"""

import contextlib
import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from keepstep.adapters.python.objects import has_state_dict
from keepstep.graph import readonly, registry
from keepstep.graph.adapter import ArrayAdapter, OptimizerAdapter, RandomGenerator, StateAdapter
from keepstep.graph.introspection import attributes_of
from keepstep.loop import marks
from keepstep.manifest import paths, rng_record

Owners = Mapping[str, object]
# For each owner's path, the copies of its small values by name.
Snapshot = dict[str, dict[str, Any]]

_MOST_ITEMS = 64
# A longer string is no name of a phase, and may be a secret that must stay out of a checkpoint.
_MOST_CHARACTERS = 24
_PLAIN, _MARKED = "plain", "marked"


def owners_under(root: object, others: Owners | None = None) -> Owners:
    """Return the owners near the top of `root`, those in `others`, and their stateful helpers."""
    found: dict[str, object] = dict(others or {})
    modules: list[str] = []
    for path, given in marks.nearest_objects(root):
        with contextlib.suppress(Exception):  # A save reports an object that cannot be read.
            adapter, obj = registry.resolve(given, path)
            if isinstance(adapter, OptimizerAdapter):
                found |= _settings_of(adapter, obj, path)
            elif readonly.is_module(type(obj)):
                # A model may have thousands of layers, so only its outermost module counts.
                if not any(path.startswith(f"{outer}/") for outer in modules):
                    found[path] = obj
                    modules.append(path)
            elif isinstance(adapter, StateAdapter) and adapter.holds_user_arrays:
                found[path] = obj
            elif isinstance(adapter, ArrayAdapter):
                found[path] = {"": obj}
    for path, owner in list(found.items()):
        for name, value in attributes_of(owner).items():
            if has_state_dict(value) and not any(value is known for known in found.values()):
                found[paths.join(path, name)] = value
    return found


def read(owners: Owners) -> Snapshot:
    """Return copies of the owners' small values."""
    return {
        path: {
            name: copied
            for name, value in _values(owner).items()
            if (copied := _copy(value)) is not None
        }
        for path, owner in owners.items()
    }


def changes(first: Snapshot, owners: Owners) -> Snapshot:
    """Return the first copy and the current digest of each value that has changed since `first`."""
    found: Snapshot = {}
    for path, owner in owners.items() if first else ():
        values = _values(owner)
        for name, then in first.get(path, {}).items():
            if name in values and _digest(then) != (now := _digest(_copy(values[name]))):
                found.setdefault(path, {})[name] = [then, now]
    return found


class Rewound:
    """Gives restored owners the first values in a result of `changes`, until `forward` is called.

    An attribute that differs from its value at the save has evidently not been restored. It is left
    alone, so that it keeps what the replayed code assigns to it.

    Args:
        owners: Returns the live owners, which the replayed code may replace.
    """

    def __init__(self, changed: Snapshot, owners: Callable[[], Owners]) -> None:
        self._owners = owners
        # For each owner's path, the objects to put back and the copies of their values, by name.
        self._held: dict[str, dict[str, tuple[object, Any]]] = {}
        assignments = []  # They come last, since two owners may share a variable.
        for path, owner in owners().items():
            values, held = _values(owner), self._held.setdefault(path, {})
            is_all_saved = isinstance(owner, dict)
            for name, value in values.items():
                first, saved = changed.get(path, {}).get(name, (None, None))
                if first is None and not is_all_saved:
                    continue
                now = _copy(value)
                is_restored = is_all_saved or _digest(now) == saved
                if is_restored and (first is not None or now is not None):
                    held[name] = value, now
                if is_restored and first is not None:
                    assignments.append((owner, name, value, first))
        for assignment in assignments:
            _assign(*assignment)

    def forward(self) -> None:
        """Put the restored values back."""
        for path, owner in self._owners().items():
            for name, (value, copied) in self._held.get(path, {}).items():
                if copied is None:
                    _bind(owner, name, value)
                else:
                    _assign(owner, name, value, copied, is_own=True)


def _settings_of(adapter: OptimizerAdapter, optimizer: Any, path: str) -> dict[str, object]:
    if isinstance(groups := getattr(optimizer, "param_groups", None), list):
        return {paths.join(path, f"param_groups/{n}"): group for n, group in enumerate(groups)}
    variables = adapter.children(optimizer)
    return {path: {n: variables[n] for n in ("learning_rate", "iterations") if n in variables}}


def _values(owner: object) -> dict[str, Any]:
    if isinstance(owner, dict):
        return {name: value for name, value in owner.items() if type(name) is str}
    # A module's own dicts, such as those of its hooks, must stay the same objects.
    return {n: v for n, v in attributes_of(owner).items() if n[0] != "_" or not isinstance(v, dict)}


def _copy(value: Any) -> Any:
    """Return a copy of a small plain value, a tiny array or an RNG's state, or else `None`."""
    if all(count < _MOST_ITEMS and is_plain for count, is_plain in enumerate(_parts(value))):
        return [_PLAIN, copy.deepcopy(value)]
    if isinstance(registry.adapter_for_class(type(value)), ArrayAdapter | RandomGenerator):
        with contextlib.suppress(Exception):  # An array may have been donated.
            if (marked := marks.read(value, with_floats=True)) is not None:
                return [_MARKED, marked]
    return None


def _parts(value: Any) -> Iterator[bool]:
    """Yield for a value, and for each value inside it, whether JSON would keep it as it is."""
    kind = type(value)
    if kind in (list, dict):
        yield len(value) < _MOST_ITEMS and (kind is list or all(type(k) is str for k in value))
        for item in value if kind is list else value.values():
            yield from _parts(item)
    else:
        is_short_text = kind is str and len(value) <= _MOST_CHARACTERS
        yield is_short_text or value is None or kind in (bool, int, float)


def _digest(copied: object) -> str:
    """The attribute may be one that its owner does not save, so its value must not be stored."""
    return hashlib.blake2b(rng_record.to_text(copied).encode(), digest_size=8).hexdigest()


def _assign(owner: object, name: str, live: Any, copied: Any, *, is_own: bool = False) -> None:
    """Give `owner` a copied value. With `is_own`, that is a copy of `live`, which is kept."""
    kind, value = copied
    if kind == _MARKED:
        with contextlib.suppress(Exception):  # The attribute held another kind of object then.
            _bind(owner, name, marks.write(live, value, with_floats=True))
    else:
        _bind(owner, name, live if is_own and live == value else copy.deepcopy(value))


def _bind(owner: object, name: str, value: object) -> None:
    if isinstance(owner, dict):
        owner[name] = value
    else:
        object.__setattr__(owner, name, value)
