"""Random streams that depend only on a seed and a position, and disturb no other stream."""

import inspect
from collections import deque
from contextlib import suppress
from typing import Any

import xxhash

from keepstep.graph import registry
from keepstep.graph.adapter import StateAdapter
from keepstep.graph.attributes import attributes_of
from keepstep.graph.values import stands_as_is
from keepstep.runtime.errors import UnsupportedError

_SEARCH_DEPTH = 5
_SEARCH_WIDTH = 64
_SEARCH_SIZE = 2000
_METHODS = ("__getitem__", "__getitems__", "__call__")


def global_rngs() -> dict[str, registry.GlobalGenerator]:
    """The global generators of Python, NumPy and each framework that has been imported."""
    registry.load_imported_frameworks()
    return {name: c.generator for name, c in registry.capabilities.items() if c.generator}


def mix(*parts: object) -> int:
    """A 63-bit seed that depends on every part."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def held_rngs(*roots: Any, besides: Any = None) -> list[Any]:
    """The generator objects that are held, not too deep down, by the attributes of some objects."""
    found, seen = [], {id(besides)}
    queue = deque((root, 0) for root in roots)
    while queue and len(seen) < _SEARCH_SIZE:
        obj, depth = queue.popleft()
        if id(obj) in seen or stands_as_is(obj) or isinstance(obj, type | type(registry)):
            continue
        seen.add(id(obj))
        if _rng_adapter(obj) is not None:
            found.append(obj)
        elif depth < _SEARCH_DEPTH:
            is_container = isinstance(obj, list | tuple | dict)
            held = obj if is_container else attributes_of(obj)
            if not is_container or len(held) <= _SEARCH_WIDTH:  # A longer one holds data.
                items = held.values() if isinstance(held, dict) else held
                queue.extend((item, depth + 1) for item in items)
    return found


def referenced_rngs(*users: Any) -> list[Any]:
    """The generators that functions, or objects' methods, name as global or enclosed variables."""
    found: dict[int, Any] = {}
    for user in users:
        methods = (getattr(type(user), name, None) for name in _METHODS)
        for function in filter(inspect.isfunction, (user, *methods)):
            named = [function.__globals__.get(name) for name in function.__code__.co_names]
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # The variable has no value yet.
                    named.append(cell.cell_contents)
            found |= {id(obj): obj for obj in named if _rng_adapter(obj) is not None}
    return list(found.values())


def without(rngs: list[Any], others: list[Any]) -> list[Any]:
    """Those generators that are not among the others."""
    return [one for one in rngs if not any(one is other for other in others)]


def states_of(rngs: list[Any]) -> list[Any]:
    """The state of each of some generators."""
    return [adapter.get_state(obj) for obj in rngs if (adapter := _rng_adapter(obj))]


def set_states(rngs: list[Any], states: list[Any]) -> None:
    """Put back what `states_of` gave, unless it was for another number of generators."""
    for obj, state in zip(rngs, states, strict=True) if len(states) == len(rngs) else ():
        if (adapter := _rng_adapter(obj)) is not None:
            adapter.set_state(obj, state)


def _rng_adapter(obj: Any) -> StateAdapter | None:
    adapter = registry.adapter_for_class(type(obj))
    if not (isinstance(adapter, StateAdapter) and adapter.generator):
        return None
    try:
        registry.resolve(obj, "")
    except UnsupportedError:
        return None
    return adapter


class Seeded:
    """A block for which all global generators and the `rngs` ones are seeded, and then put back.

    `seeds` has a base seed for each global generator by name, and one under `""` for the rest.
    """

    def __init__(self, seeds: dict[str, int], position: object, rngs: list[Any]) -> None:
        self._seeds, self._position, self._rngs = seeds, position, rngs

    def __enter__(self) -> None:
        seeds, position, shared = self._seeds, self._position, global_rngs()
        self._global_states = [(generator, generator.host_state()) for generator in shared.values()]
        adapters = [(adapter, obj) for obj in self._rngs if (adapter := _rng_adapter(obj))]
        self._rng_states = [(adapter, obj, adapter.get_state(obj)) for adapter, obj in adapters]
        try:
            for index, (adapter, obj) in enumerate(adapters):
                adapter.reseed(obj, mix(seeds[""], index, position))
            for name, generator in shared.items():
                generator.seed(mix(seeds.get(name, seeds[""]), name, position))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        for adapter, obj, state in self._rng_states:
            adapter.set_state(obj, state)
        for generator, state in self._global_states:
            generator.set_host_state(state)
