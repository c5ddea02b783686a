"""Seeds RNGs from a base seed and a position for one block, and then restores their state."""

import inspect
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import xxhash

from keepstep.graph import registry
from keepstep.graph.adapter import RandomGenerator
from keepstep.graph.introspection import attributes_of
from keepstep.graph.values import is_json_value
from keepstep.runtime.errors import UnsupportedError

_SEARCH_DEPTH = 5
_SEARCH_WIDTH = 64
_SEARCH_SIZE = 2000
_METHODS = ("__getitem__", "__getitems__", "__call__")


def global_rngs() -> dict[str, registry.GlobalGenerator]:
    """Return the global RNGs of Python, NumPy and each imported framework, by name."""
    registry.load_imported_frameworks()
    return {name: c.generator for name, c in registry.capabilities.items() if c.generator}


def mix(*parts: object) -> int:
    """Return a 63-bit seed that depends on every argument."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def held_rngs(*roots: object, besides: object = None) -> list[object]:
    """Find the RNG objects in the attributes of `roots`, without looking inside `besides`.

    The search is limited in depth and size, so that it stays cheap for a large dataset.
    """
    found, seen = [], {id(besides)}
    queue = deque((root, 0) for root in roots)
    while queue and len(seen) < _SEARCH_SIZE:
        obj, depth = queue.popleft()
        if id(obj) in seen or is_json_value(obj) or isinstance(obj, type | type(registry)):
            continue
        seen.add(id(obj))
        if _rng_adapter(obj) is not None:
            found.append(obj)
        elif depth < _SEARCH_DEPTH:
            is_container = isinstance(obj, list | tuple | dict)
            held: Any = obj if is_container else attributes_of(obj)
            if not is_container or len(held) <= _SEARCH_WIDTH:  # A longer container holds data.
                items = held.values() if isinstance(held, dict) else held
                queue.extend((item, depth + 1) for item in items)
    return found


def referenced_rngs(*users: object) -> list[object]:
    """Find the RNG objects that some callables or datasets use as globals or closure variables.

    For an object, this inspects its `__getitem__`, `__getitems__` and `__call__`.
    """
    found: dict[int, object] = {}
    for user in users:
        methods = (getattr(type(user), name, None) for name in _METHODS)
        for function in filter(inspect.isfunction, (user, *methods)):
            named = [function.__globals__.get(name) for name in function.__code__.co_names]
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # The variable has no value yet.
                    named.append(cell.cell_contents)
            found |= {id(obj): obj for obj in named if _rng_adapter(obj) is not None}
    return list(found.values())


def without(rngs: list[object], others: list[object]) -> list[object]:
    """Return the RNGs in `rngs` that are not in `others`, compared by identity."""
    return [one for one in rngs if not any(one is other for other in others)]


def states_of(rngs: list[object]) -> list[object]:
    """Return the state of each RNG."""
    return [adapter.get_state(obj) for obj in rngs if (adapter := _rng_adapter(obj))]


def set_states(rngs: list[object], states: list[object]) -> None:
    """Load a result of `states_of`. Do nothing if the number of RNGs has changed."""
    for obj, state in zip(rngs, states, strict=True) if len(states) == len(rngs) else ():
        if (adapter := _rng_adapter(obj)) is not None:
            adapter.set_state(obj, state)


@contextmanager
def preserved(rngs: list[object]) -> Iterator[None]:
    """Undo all draws that a block makes from `rngs` and from the global RNGs, on any device."""
    states = states_of(rngs)
    shared = [(generator, generator.get_state()) for generator in global_rngs().values()]
    try:
        yield
    finally:
        set_states(rngs, states)
        for generator, state in shared:
            if state is not None:
                generator.set_state(state)


def _rng_adapter(obj: object) -> RandomGenerator | None:
    adapter = registry.adapter_for_class(type(obj))
    if not (isinstance(adapter, RandomGenerator)):
        return None
    try:
        registry.resolve(obj, "")
    except UnsupportedError:
        return None
    return adapter


class Seeded:
    """A context manager that seeds all global RNGs and `rngs`, and restores their state on exit.

    Args:
        seeds: A base seed for each global RNG by name. The one under `""` serves all other RNGs.
        position: A value that is mixed into each seed, such as the epoch and the batch's index.
        rngs: More RNG objects to seed.
    """

    def __init__(self, seeds: dict[str, int], position: object, rngs: list[object]) -> None:
        self._seeds, self._position, self._rngs = seeds, position, rngs

    def __enter__(self) -> None:
        seeds, position, shared = self._seeds, self._position, global_rngs()
        self._global_states = [
            (generator, generator.seeded_state()) for generator in shared.values()
        ]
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
            generator.set_seeded_state(state)
