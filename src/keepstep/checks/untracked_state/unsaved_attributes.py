"""Finding the attributes of an object that its saved state omits.

An attribute counts as saved if the state holds that exact object, or an entry with the attribute's
name. The attribute then *claims* that entry. But a `state_dict` may also rename or convert what it
saves, for example `self._count` as `"step"`. So each unclaimed entry of the state is assumed to
cover one changed attribute, and only the attributes beyond that count are reported.
"""

from collections import deque
from collections.abc import Hashable, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from keepstep.checks.untracked_state.fingerprints import (
    Fingerprints,
    candidates,
    is_helper,
    is_number,
)
from keepstep.graph import readonly
from keepstep.graph.introspection import optimizer_states
from keepstep.graph.readonly import ReadOnlyCapture
from keepstep.manifest import paths

_HELPER_DEPTH = 3
_MAX_HELPERS = 200
_STATE_DEPTH = 4
_SHORT_SEQUENCE = 16
_SHORT_TEXT = 16

Keys = tuple[Hashable, ...]


class Attribute(NamedTuple):
    """An attribute that is not saved. `owner` is the name of the class that has the attribute."""

    path: str
    owner: str
    name: str


@dataclass
class AttributeScan:
    """The unsaved attributes of one object at one save, and the state entries that may cover them.

    An entry of the saved state is *unclaimed* if it matches no attribute by name or by identity.

    Attributes:
        unsaved: A fingerprint of each attribute that matches no entry of the state.
        numbers: The unclaimed numbers in the state, by their keys.
        texts: The hashes of the unclaimed strings and bytes, by their keys. Short ones hash to 0.
        others: The count of unclaimed arrays and long containers.
        submodules: The scans of the submodules whose state is part of this object's state dict.
    """

    unsaved: dict[Attribute, Hashable] = field(default_factory=dict)
    numbers: dict[Keys, Hashable] = field(default_factory=dict)
    texts: dict[Keys, int] = field(default_factory=dict)
    others: int = 0
    submodules: dict[str, "AttributeScan"] = field(default_factory=dict)

    def lost_since(self, previous: "AttributeScan") -> list[Attribute]:
        """Return the attributes that have changed since `previous`, and that a resume would lose.

        `previous` is an earlier scan of the same object. A changed attribute is left out if an
        unclaimed entry of the state may hold it under another name.
        """
        lost = [
            attribute
            for name, part in self.submodules.items()
            if name in previous.submodules
            for attribute in part.lost_since(previous.submodules[name])
        ]
        if self.texts != previous.texts:  # A changed string may hold any attribute.
            return lost
        changed = {a: now for a, now in self.unsaved.items() if previous.unsaved.get(a, now) != now}
        unpaired_numbers = 0
        for keys, number in self.numbers.items():
            if previous.numbers.get(keys) != number:
                equal = [a for a, now in changed.items() if is_number(now) and now == number]
                if equal:
                    del changed[equal[0]]
                else:
                    unpaired_numbers += 1
        non_numbers = [a for a, now in changed.items() if not is_number(now)]
        unpaired = [a for a, now in changed.items() if is_number(now)] + non_numbers[self.others :]
        return lost + unpaired[unpaired_numbers:]


class _StateEntries:
    """The entries of a saved state, at any depth, and which of them attributes have claimed.

    `substitutes` maps the `id` of an object in the state to the value that is saved in its place.
    """

    def __init__(self, state: object, substitutes: Mapping[int, object]) -> None:
        self._entries: dict[Keys, object] = {}
        self._by_name: dict[str, deque[Keys]] = {}
        self._claimed: set[Keys] = set()
        queue: deque[tuple[Keys, object]] = deque([((), state)])
        while queue:
            keys, value = queue.popleft()
            value = substitutes.get(id(value), value)
            if keys and isinstance(keys[-1], str):
                self._by_name.setdefault(keys[-1].lstrip("_"), deque()).append(keys)
            self._entries[keys] = value
            queue += [((*keys, key), part) for key, part in _children(value, len(keys)).items()]

    def entry(self, name: str) -> object:
        """Return the shallowest unclaimed entry called `name`, or `_ABSENT` if there is none.

        Leading underscores are ignored, so the attribute `_step` matches the key `"step"`.
        """
        found = self._by_name.get(name.lstrip("_"))
        return self._entries[found[0]] if found else _ABSENT

    def claim(self, name: str) -> None:
        """Mark the entry that `entry(name)` returns as claimed, with everything inside it."""
        self._claimed.add(self._by_name[name.lstrip("_")].popleft())

    def unclaimed(self, attributes: Set[int]) -> dict[Keys, object]:
        """The leaf entries that no name has claimed, and whose `id` is not in `attributes`."""
        claimed = self._claimed | {k for k, v in self._entries.items() if id(v) in attributes}
        return {
            keys: value
            for keys, value in self._entries.items()
            if not any(keys[:length] in claimed for length in range(len(keys) + 1))
            and not _children(value, len(keys))
        }


_ABSENT = object()


def _children(value: object, depth: int) -> dict[Hashable, object]:
    """The entries inside one part of a state. It is empty if that part counts as a leaf."""
    if depth >= _STATE_DEPTH or (depth and readonly.is_subtree(value)):
        return {}
    if isinstance(value, dict) and (not depth or all(type(key) is str for key in value)):
        # An optimizer inside a wrapper is inspected separately.
        optimizer_keys = ("state", "param_groups") if optimizer_states(value, 0) else ()
        return {
            k: v for k, v in value.items() if k not in (*optimizer_keys, paths.INNER_OPTIMIZERS)
        } or {"": None}
    if isinstance(value, list | tuple) and len(value) <= _SHORT_SEQUENCE:
        return dict(enumerate(value))
    return {}


class AttributeScanner:
    """Scans the attributes of the objects in one capture.

    Args:
        helpers: A set to which the scanner adds the `id` of each helper object that it finds.
    """

    def __init__(self, capture: ReadOnlyCapture, helpers: set[int]) -> None:
        self._capture, self._helpers = capture, helpers
        self._fingerprints = Fingerprints(capture)
        self._substitutes: dict[int, object] = {}
        # For the `id` of each object, the attributes that a `keepstep.Attributes` saves for it.
        self._named: dict[int, set[str]] = {}
        for obj, _, state, subject, is_transparent in capture.stateful_objects:
            if is_transparent:
                self._substitutes[id(obj)] = state
            elif subject is not obj and isinstance(state, dict):
                self._named.setdefault(id(subject), set()).update(state)

    def scan(
        self, obj: object, path: str, saved: object, *, depth: int = _HELPER_DEPTH
    ) -> AttributeScan:
        """Find the attributes of `obj` that `saved`, its saved state, omits.

        Unsaved helper objects in its attributes (see `is_helper`) are scanned too, `depth` levels
        deep.
        """
        scan, state = AttributeScan(), _StateEntries(saved, self._substitutes)
        queue, seen = deque([(obj, path, depth)]), {id(obj)}
        attribute_ids: set[int] = set()
        while queue:
            owner, path, depth = queue.popleft()
            for name, value in candidates(owner).items():
                child_path, entry = paths.join(path, paths.spell(name)), state.entry(name)
                is_saved = not is_number(value) and self._fingerprints.is_saved(value)
                is_unsaved_helper = not is_saved and is_helper(value)
                attribute_ids.update(() if is_number(value) else (id(value),))
                if is_unsaved_helper and readonly.is_subtree(entry):
                    scan.submodules[child_path] = self.scan(value, child_path, entry)
                if entry is not _ABSENT and not (
                    is_unsaved_helper and _may_be_partial(value, entry)
                ):
                    state.claim(name)
                elif is_saved or name in self._named.get(id(owner), ()):
                    continue
                elif is_unsaved_helper:
                    if depth and id(value) not in seen and len(seen) < _MAX_HELPERS:
                        seen.add(id(value))
                        queue.append((value, child_path, depth - 1))
                elif (found := self._fingerprints.of(value)) is not None:
                    scan.unsaved[Attribute(child_path, type(owner).__name__, name)] = found
        self._helpers.update(seen - {id(obj)})
        if scan.unsaved:
            self._record_unclaimed(scan, state.unclaimed(attribute_ids))
        return scan

    def _record_unclaimed(self, scan: AttributeScan, unclaimed: dict[Keys, object]) -> None:
        """Summarize the unclaimed state entries in the scan's `numbers`, `texts` and `others`."""
        for keys, value in unclaimed.items():
            if is_number(value):
                scan.numbers[keys] = self._fingerprints.of(value)
            elif isinstance(value, str | bytes):
                scan.texts[keys] = hash(value) if len(value) > _SHORT_TEXT else 0
            elif readonly.is_array(value):
                if self._capture.index_of(value) in self._fingerprints.held:
                    continue
                # A scalar array may be a converted number that has changed.
                if getattr(value, "ndim", None) == 0:
                    scan.numbers[keys] = object()
                else:
                    scan.others += 1
            elif isinstance(value, dict | list | tuple | set | deque) and not readonly.is_subtree(
                value
            ):
                scan.others += bool(value)


def _may_be_partial(helper: object, entry: object) -> bool:
    """Whether the state entry named after a helper may hold only some of the helper's fields."""
    return isinstance(entry, dict) and not readonly.has_adapter(type(helper))
