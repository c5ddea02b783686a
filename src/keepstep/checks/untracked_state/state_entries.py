"""Matching the entries of an object's saved state with its attributes."""

from collections import deque
from collections.abc import Callable, Hashable, Mapping

from keepstep.graph import readonly
from keepstep.graph.introspection import optimizer_states
from keepstep.manifest import paths

ABSENT = object()
_DEPTH = 4
_SHORT_SEQUENCE = 16

_Keys = tuple[Hashable, ...]


class StateEntries:
    """The entries of a saved state, at any depth, and which of them attributes have *claimed*.

    `substitutes` maps the `id` of an object in the state to the value that is saved in its place.
    """

    def __init__(self, state: object, substitutes: Mapping[int, object]) -> None:
        self._entries: dict[_Keys, object] = {}
        self._leaves: list[_Keys] = []
        self._by_name: dict[str, deque[_Keys]] = {}
        self._claimed: set[_Keys] = set()
        queue: deque[tuple[_Keys, object]] = deque([((), state)])
        while queue:
            keys, value = queue.popleft()
            value = substitutes.get(id(value), value)
            if keys and isinstance(keys[-1], str):
                self._by_name.setdefault(keys[-1].lstrip("_"), deque()).append(keys)
            self._entries[keys] = value
            if (children := _children(value, len(keys))) is None:
                self._leaves.append(keys)
            else:
                queue += [((*keys, key), part) for key, part in children.items()]

    def claim(self, name: str) -> object:
        """Claim and return the shallowest unclaimed entry called `name`, or return `ABSENT`.

        Leading underscores are ignored, so the attribute `_step` matches the key `"step"`.
        """
        if not (found := self._by_name.get(name.lstrip("_"))):
            return ABSENT
        self._claimed.add(keys := found.popleft())
        return self._entries[keys]

    def has_unclaimed(self, is_attribute: Callable[[object], bool]) -> bool:
        """Whether some value is in no claimed entry, and is not itself one of the attributes."""
        claimed = self._claimed | {k for k, value in self._entries.items() if is_attribute(value)}
        return any(
            self._entries[keys] is not None
            and not readonly.is_subtree(self._entries[keys])
            and not any(keys[:length] in claimed for length in range(len(keys) + 1))
            for keys in self._leaves
        )


def _children(value: object, depth: int) -> dict[Hashable, object] | None:
    """The entries inside one part of a state, or `None` if that part counts as a leaf."""
    if depth >= _DEPTH or (depth and readonly.is_subtree(value)):
        return None
    if isinstance(value, dict) and (not depth or all(type(key) is str for key in value)):
        # An optimizer inside a wrapper is inspected separately.
        skipped = ("state", "param_groups") if optimizer_states(value, 0) else ()
        return {k: v for k, v in value.items() if k not in (*skipped, paths.INNER_OPTIMIZERS)}
    if isinstance(value, list | tuple) and len(value) <= _SHORT_SEQUENCE:
        return dict(enumerate(value))
    return None
