"""Random streams that depend only on a seed and a position, and disturb no other stream."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import xxhash

from keepstep.errors import UnsupportedError
from keepstep.graph import registry
from keepstep.graph.adapter import StateAdapter
from keepstep.graph.values import stands_as_is

_SEARCH_DEPTH = 5
_SEARCH_WIDTH = 64
_SEARCH_SIZE = 2000


class SavedOnly:
    """The base of a `GlobalGenerator` that is not seeded for each batch of a loader.

    Its state is on a device, where a forked worker must not touch it.
    """

    def draw(self) -> int:
        """There is no stream to seed."""
        return 0

    def seed(self, seed: int) -> None:
        """It is left alone."""

    def host_state(self) -> None:
        """There is none."""

    def set_host_state(self, state: None) -> None:
        """There is none."""


def global_generators() -> dict[str, registry.GlobalGenerator]:
    """The global generators of Python, NumPy and each framework that has been imported."""
    registry.load_imported_frameworks()
    return {name: c.generator for name, c in registry.capabilities.items() if c.generator}


def mix(*parts: object) -> int:
    """A 63-bit seed that depends on every part."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def own_generators(*roots: Any, besides: Any = None) -> list[Any]:
    """The generator objects that are held, not too deep down, by the attributes of some objects."""
    found, seen = [], {id(besides)}
    queue = deque((root, 0) for root in roots)
    while queue and len(seen) < _SEARCH_SIZE:
        obj, depth = queue.popleft()
        if id(obj) in seen or stands_as_is(obj) or isinstance(obj, type | type(registry)):
            continue
        seen.add(id(obj))
        if _generator_adapter(obj) is not None:
            found.append(obj)
        elif depth < _SEARCH_DEPTH:
            held = obj if isinstance(obj, list | tuple | dict) else getattr(obj, "__dict__", ())
            if len(held) <= _SEARCH_WIDTH:
                items = held.values() if isinstance(held, dict) else held
                queue.extend((item, depth + 1) for item in items)
    return found


def _generator_adapter(obj: Any) -> StateAdapter | None:
    adapter = registry.adapter_for_class(type(obj))
    if not (isinstance(adapter, StateAdapter) and adapter.generator):
        return None
    try:
        registry.resolve(obj, "")
    except UnsupportedError:
        return None
    return adapter


@contextmanager
def seeded(seeds: dict[str, int], position: object, own: list[Any]) -> Iterator[None]:
    """Seed all global generators and the `own` ones for a block, and then put them back.

    `seeds` has a base seed for each global generator by name, and one under `""` for the rest.
    """
    shared = global_generators()
    adapters = [(adapter, obj) for obj in own if (adapter := _generator_adapter(obj))]
    shared_states = [generator.host_state() for generator in shared.values()]
    own_states = [adapter.get_state(obj) for adapter, obj in adapters]
    try:
        for index, (adapter, obj) in enumerate(adapters):
            adapter.reseed(obj, mix(seeds[""], index, position))
        for name, generator in shared.items():
            generator.seed(mix(seeds.get(name, seeds[""]), name, position))
        yield
    finally:
        for (adapter, obj), state in zip(adapters, own_states, strict=True):
            adapter.set_state(obj, state)
        for generator, state in zip(shared.values(), shared_states, strict=True):
            generator.set_host_state(state)
