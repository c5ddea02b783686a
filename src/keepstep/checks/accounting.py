"""Working out which of an object's attributes its saved state accounts for.

An attribute is accounted for if the state holds that very object, or an entry of its name. But a
`state_dict` may also rename and convert what it saves. So each entry that is left over is taken to
stand for one changed attribute, and only the attributes beyond those are reported.
"""

from collections import deque
from collections.abc import Hashable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keepstep.checks.fingerprints import Fingerprints, candidates, is_helper, is_number
from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter, Subtree
from keepstep.graph.attributes import optimizer_states
from keepstep.graph.capture import Capture
from keepstep.manifest import paths

_HELPER_DEPTH = 3
_MOST_HELPERS = 200
_STATE_DEPTH = 4
_SHORT_SEQUENCE = 16
_SHORT_TEXT = 16

Keys = tuple[Hashable, ...]


class Attribute(NamedTuple):
    """One attribute that is not saved. `owner` is the name of the class that has it."""

    path: str
    owner: str
    name: str


@dataclass
class Reading:
    """One object at one save.

    Attributes:
        unsaved: A fingerprint of each attribute that the state does not plainly hold.
        numbers: The state's numbers that are no attribute's, by their keys.
        texts: Likewise the hashes of its strings and bytes.
        others: How many arrays and long containers it has that are no attribute's.
        parts: The readings of the submodules whose state is part of its own.
    """

    unsaved: dict[Attribute, Hashable] = field(default_factory=dict)
    numbers: dict[Keys, Hashable] = field(default_factory=dict)
    texts: dict[Keys, int] = field(default_factory=dict)
    others: int = 0
    parts: dict[str, "Reading"] = field(default_factory=dict)

    def lost_since(self, before: "Reading") -> list[Attribute]:
        """The attributes that have changed, and that no entry of the state can stand for."""
        lost = [
            attribute
            for name, part in self.parts.items()
            if name in before.parts
            for attribute in part.lost_since(before.parts[name])
        ]
        if self.texts != before.texts:  # It may be serialising anything.
            return lost
        changed = {a: now for a, now in self.unsaved.items() if before.unsaved.get(a, now) != now}
        spare = 0
        for keys, number in self.numbers.items():
            if before.numbers.get(keys) != number:
                equal = [a for a, now in changed.items() if is_number(now) and now == number]
                if equal:
                    del changed[equal[0]]
                else:
                    spare += 1
        larger = [a for a, now in changed.items() if not is_number(now)]
        rest = [a for a, now in changed.items() if is_number(now)] + larger[self.others :]
        return lost + rest[spare:]


class _State:
    """The entries of a saved state, from which those that are attributes are struck off."""

    def __init__(self, state: object, shown: Mapping[int, object]) -> None:
        self._entries: dict[Keys, Any] = {}
        self._by_name: dict[str, deque[Keys]] = {}
        self._struck: set[Keys] = set()
        queue: deque[tuple[Keys, Any]] = deque([((), state)])
        while queue:
            keys, value = queue.popleft()
            value = shown.get(id(value), value)
            if keys and isinstance(keys[-1], str):
                self._by_name.setdefault(keys[-1].lstrip("_"), deque()).append(keys)
            self._entries[keys] = value
            queue += [((*keys, key), part) for key, part in _inside(value, len(keys)).items()]

    def entry(self, name: str) -> Any:
        """The nearest entry of an attribute's name that has not been struck off, or `_ABSENT`."""
        found = self._by_name.get(name.lstrip("_"))
        return self._entries[found[0]] if found else _ABSENT

    def strike(self, name: str) -> None:
        """Strike off what `entry` gives, with all that is in it."""
        self._struck.add(self._by_name[name.lstrip("_")].popleft())

    def rest(self, attributes: Set[int]) -> dict[Keys, Any]:
        """The innermost entries that are not struck off, and are none of these objects."""
        struck = self._struck | {k for k, v in self._entries.items() if id(v) in attributes}
        return {
            keys: value
            for keys, value in self._entries.items()
            if not any(keys[:length] in struck for length in range(len(keys) + 1))
            and not _inside(value, len(keys))
        }


_ABSENT = object()


def _inside(value: Any, depth: int) -> dict[Hashable, Any]:
    """The entries of a part of a state, unless that part counts as one."""
    if depth >= _STATE_DEPTH or (depth and type(value) is Subtree):
        return {}
    if isinstance(value, dict) and (not depth or all(type(key) is str for key in value)):
        # An optimizer inside a wrapper is looked at by itself.
        apart = ("state", "param_groups") if optimizer_states(value, 0) else ()
        return {k: v for k, v in value.items() if k not in (*apart, paths.INNER_OPTIMIZERS)} or {
            "": None
        }
    if isinstance(value, list | tuple) and len(value) <= _SHORT_SEQUENCE:
        return dict(enumerate(value))
    return {}


class Reader:
    """Reads the objects of one capture.

    Args:
        helpers: Gets the `id` of each helper object that is found.
    """

    def __init__(self, capture: Capture, helpers: set[int]) -> None:
        self._capture, self._helpers = capture, helpers
        self._fingerprints = Fingerprints(capture)
        self._shown: dict[int, object] = {}
        # By the `id` of an object, the attributes that an `Attributes` saves.
        self._named: dict[int, set[str]] = {}
        for adapter, obj, _, parts in capture.holders:
            if getattr(adapter, "transparent", False):
                self._shown[id(obj)] = parts
            elif (subject := adapter.subject(obj)) is not obj and isinstance(parts, dict):
                self._named.setdefault(id(subject), set()).update(parts)

    def read(self, obj: object, path: str, parts: object, *, depth: int = _HELPER_DEPTH) -> Reading:
        """Read an object and its helpers, so many levels down. `parts` is what was saved of it."""
        reading, state = Reading(), _State(parts, self._shown)
        queue, seen = deque([(obj, path, depth)]), {id(obj)}
        met: set[int] = set()
        while queue:
            owner, path, depth = queue.popleft()
            for name, value in candidates(owner).items():
                below, entry = paths.join(path, paths.spell(name)), state.entry(name)
                is_saved = not is_number(value) and self._fingerprints.is_saved(value)
                goes_on = not is_saved and is_helper(value)
                met.update(() if is_number(value) else (id(value),))
                if goes_on and type(entry) is Subtree:
                    reading.parts[below] = self.read(value, below, entry)
                if entry is not _ABSENT and not (goes_on and _may_be_partial(value, entry)):
                    state.strike(name)
                elif is_saved or name in self._named.get(id(owner), ()):
                    continue
                elif goes_on:
                    if depth and id(value) not in seen and len(seen) < _MOST_HELPERS:
                        seen.add(id(value))
                        queue.append((value, below, depth - 1))
                elif (found := self._fingerprints.of(value)) is not None:
                    reading.unsaved[Attribute(below, type(owner).__name__, name)] = found
        self._helpers.update(seen - {id(obj)})
        if reading.unsaved:
            self._note_rest(reading, state.rest(met))
        return reading

    def _note_rest(self, reading: Reading, rest: dict[Keys, Any]) -> None:
        for keys, value in rest.items():
            adapter = registry.adapter_for_class(type(value))
            if is_number(value):
                reading.numbers[keys] = self._fingerprints.of(value)
            elif isinstance(value, str | bytes):
                reading.texts[keys] = hash(value) if len(value) > _SHORT_TEXT else 0
            elif isinstance(adapter, ArrayAdapter):
                if self._capture.index_of(value) in self._fingerprints.held:
                    continue
                if getattr(value, "ndim", None) == 0:  # It may be a number, and may have changed.
                    reading.numbers[keys] = object()
                else:
                    reading.others += 1
            elif (
                isinstance(value, dict | list | tuple | set | deque) and type(value) is not Subtree
            ):
                reading.others += bool(value)


def _may_be_partial(helper: object, entry: object) -> bool:
    """Whether the entry of a helper's name may have been put together from some of its parts."""
    return isinstance(entry, dict) and not registry.knows(type(helper))
