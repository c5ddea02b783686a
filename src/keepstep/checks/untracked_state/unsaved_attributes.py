"""Finding the attributes of an object that its saved state omits.

An attribute counts as saved if the state holds that exact object, or an entry with the attribute's
name. But a `state_dict` may also rename or convert what it saves, for example `self._count` as
`"step"`. So if the state has entries that match no attribute, the attributes that the `state_dict`
reads count as saved too.
"""

import sys
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from keepstep.checks.untracked_state import expressions, reads
from keepstep.checks.untracked_state.expressions import Expressions
from keepstep.checks.untracked_state.fingerprints import (
    Fingerprints,
    candidates,
    is_helper,
    is_number,
)
from keepstep.checks.untracked_state.library_attributes import is_library_attribute
from keepstep.checks.untracked_state.state_entries import ABSENT, StateEntries
from keepstep.graph import readonly
from keepstep.graph.introspection import attributes_of, is_installed_class
from keepstep.graph.readonly import CapturedObject, ReadOnlyCapture
from keepstep.manifest import paths

_HELPER_DEPTH = 3
# A longer list of helpers holds data. It is sampled as one attribute, and not scanned item by item.
_MAX_ITEMS = 1000

# A class, and the name of an attribute of its instances.
Link = tuple[type, str]


class Attribute(NamedTuple):
    """An attribute that is not saved.

    Attributes:
        path: Its path.
        owner: A Python expression. `keepstep.Attributes(owner, name)` would save the attribute.
        name: Its name or, for part of an unsaved module or optimizer, the name that holds that.
        links: The attributes that lead to it from the nearest saved object, ending with itself.
        is_state: Whether it is training state whoever defines it, as a weight or an RNG is.
    """

    path: str
    owner: str
    name: str
    links: tuple[Link, ...]
    is_state: bool

    def deserves_warning(self) -> bool:
        """Whether a change is likely to matter: it is training state, or the user's own."""
        return self.is_state or not all(is_library_attribute(*link) for link in self.links)


# The unsaved attributes of an object and of its helpers, by path, each with its fingerprint.
Scan = dict[str, tuple[Attribute, Hashable]]


@dataclass
class _Visit:
    """An object to scan, and what is known of it from the way to it.

    Attributes:
        depth: How many more levels of helpers to scan below it.
        state: The part of the saved state that is this object's.
        entries: The entries of `state`, or of its holder's state if it has no part of its own.
        read: What the code that saves the object reads from it.
        is_converted: Whether the state of an object above it has entries that match no attribute.
        reads_all_it_saves: Whether `read` is complete, so that a matching name proves nothing.
        lost: For a stateful object that is not saved, which of its attributes are training state.
        whole: The `owner` and `name` that would track that stateful object.
    """

    obj: object
    path: str
    expression: str
    depth: int = _HELPER_DEPTH
    links: tuple[Link, ...] = ()
    state: object = None
    entries: StateEntries | None = None
    read: reads.Reads = reads.NOTHING
    is_converted: bool = False
    reads_all_it_saves: bool = False
    lost: Literal["", "members", "all"] = ""
    whole: tuple[str, str] | None = None


class AttributeScanner:
    """Scans the attributes of the objects in one capture.

    Args:
        known_expressions: The `Expressions` that earlier scanners have found.
        scanned_by: For the `id` of each unsaved object, the key of the scan that covers it. Other
            scans skip the object, so that each attribute has one path. The scanner updates it.
    """

    def __init__(
        self,
        capture: ReadOnlyCapture,
        known_expressions: dict[str, str],
        scanned_by: dict[int, Hashable],
    ) -> None:
        self._capture, self._scanned_by = capture, scanned_by
        self._fingerprints = Fingerprints(capture)
        self._expressions = Expressions(capture, known_expressions)
        self._substitutes: dict[int, object] = {}
        # For the `id` of each object, the attributes that a `keepstep.Attributes` saves for it.
        self._named: dict[int, set[str]] = {}
        for obj, _, state, subject, is_transparent in capture.stateful_objects:
            if is_transparent:
                self._substitutes[id(obj)] = state
            elif subject is not obj and isinstance(state, dict):
                self._named.setdefault(id(subject), set()).update(state)

    def scan(self, captured: CapturedObject) -> Scan:
        """Find the unsaved attributes of a captured object, and of the helpers that it holds."""
        obj, path, state, subject, _ = captured
        if subject is sys.modules.get("__main__"):
            return {}  # The check of the script's variables covers those, without temporaries.
        if subject is not obj:
            proxy = self._expressions.of(obj, path)
            visit = _Visit(subject, path, f"{proxy}.obj", lost=self._lost(subject))
            visit.whole = (proxy, "obj") if _is_saved_whole(subject) else None
            return self._scan(visit, path) if self._takes(subject, path) else {}
        if not is_helper(obj) or self._capture.describes(obj):
            return {}
        cls, expression = type(obj), self._expressions.of(obj, path)
        visit = _Visit(obj, path, expression, state=state, read=reads.of_state(cls))
        visit.reads_all_it_saves = bool(visit.read) and not (
            is_installed_class(cls) or readonly.is_container_or_optimizer(cls)
        )
        return self._scan(visit, path)

    def scan_unsaved(self, obj: object, path: str, expression: str, key: Hashable) -> Scan:
        """Find the unsaved attributes of an object that is not captured, such as a trainer."""
        return self._scan(_Visit(obj, path, expression), key) if self._takes(obj, key) else {}

    def _takes(self, obj: object, key: Hashable) -> bool:
        """Whether it falls to the scan `key` to cover an object."""
        return not self._capture.has(obj) and self._scanned_by.setdefault(id(obj), key) == key

    def _scan(self, first: _Visit, key: Hashable) -> Scan:
        scan: Scan = {}
        queue, seen = deque([first]), {id(first.obj)}
        while queue:
            for visit in self._visit(queue.popleft(), scan):
                if visit.depth >= 0 and id(visit.obj) not in seen and self._takes(visit.obj, key):
                    seen.add(id(visit.obj))
                    queue.append(visit)
        return scan

    def _visit(self, visit: _Visit, scan: Scan) -> Iterator[_Visit]:
        """Add one object's unsaved attributes to `scan`, and yield its helpers."""
        members = readonly.members(visit.obj)
        unmatched, is_converted = self._unmatched(visit, candidates(visit.obj, members))
        read = visit.read if is_converted else reads.NOTHING
        if is_converted and not read and readonly.is_subtree(visit.state):
            read = reads.EVERYTHING  # A hook has added the entries, from attributes unknown.
        for name, value, entry in unmatched:
            is_member = name in members
            if not is_number(value) and is_helper(value):
                if helper := self._helper(visit, name, value, is_member, entry, is_converted):
                    yield helper
                continue
            if entry is not ABSENT or (read and reads.includes(read, name)):
                continue
            path = paths.join(visit.path, paths.spell(name))
            found: Hashable
            if items := self._helpers_in(value):
                yield from self._items(visit, name, items)
                # The helpers report their own changes, which leaves their number.
                found = len(value) if self._fingerprints.of([*items.values()][:1]) else ()
            else:
                found = "None" if value is None else self._fingerprints.of(value)
            if found is not None and not (is_member and found in ((), "None")):
                is_lost = visit.lost == "all" or (is_member and bool(visit.lost))
                owner, held = (is_lost and visit.whole) or (visit.expression, name)
                links = (*visit.links, (type(visit.obj), name))
                scan[path] = Attribute(path, owner, held, links, is_lost or _has_rng(value)), found

    def _unmatched(
        self, visit: _Visit, attributes: dict[str, object]
    ) -> tuple[list[tuple[str, Any, object]], bool]:
        """The name, value and state entry of each attribute that is not itself in the checkpoint.

        The flag is whether the state has other entries, which may be attributes in another form.
        """
        entries = visit.entries = visit.entries or StateEntries(visit.state, self._substitutes)
        unmatched, named = [], self._named.get(id(visit.obj), ())
        for name, value in attributes.items():
            is_unread = visit.reads_all_it_saves and not reads.includes(visit.read, name)
            entry = ABSENT if is_unread else entries.claim(name)
            if name not in named and (is_number(value) or not self._fingerprints.is_saved(value)):
                unmatched.append((name, value, entry))
        if visit.is_converted or not (visit.read or readonly.is_subtree(visit.state)):
            return unmatched, visit.is_converted
        # Equal numbers are often one object, so their identity says nothing.
        ids = {id(value) for value in attributes.values() if not is_number(value)}
        is_alias = self._fingerprints.is_alias
        return unmatched, entries.has_unclaimed(lambda value: id(value) in ids or is_alias(value))

    def _helper(
        self,
        parent: _Visit,
        name: str,
        value: object,
        is_member: bool,
        entry: object,
        is_converted: bool,
    ) -> _Visit | None:
        """The visit for the helper in one of the parent's attributes, or `None` if it is saved."""
        cls: type = type(value)
        read = reads.below(parent.read, name)
        expression = expressions.attribute(parent.expression, parent.obj, name)
        visit = _Visit(value, paths.join(parent.path, paths.spell(name)), expression)
        visit.state = None if entry is ABSENT else entry
        if readonly.is_subtree(entry):  # It is a submodule, and the parent's state dict has it.
            visit.read = reads.followed(cls, read - reads.EVERYTHING) | reads.of_state(cls)
            visit.is_converted = is_converted and bool(read - reads.EVERYTHING)
            return visit
        if entry is not ABSENT and not isinstance(entry, dict):
            return None
        visit.read, visit.is_converted = reads.followed(cls, read), is_converted
        if entry is ABSENT and () in read:
            # It may be saved by name, as in `{key: getattr(self.state, key) for key in keys}`.
            visit.entries, visit.is_converted = parent.entries, parent.is_converted
        is_asked = is_converted and any(not c or c[0] in reads.STATE_METHODS for c in read)
        if _is_stateful(value) and (is_asked or entry is not ABSENT):
            visit.read |= reads.of_state(cls)
            return None if _is_saved_whole(value) else visit
        # Which submodules a library's module has is the library's choice, and not the user's.
        is_link = not (is_member and is_installed_class(type(parent.obj)))
        visit.links = (*parent.links, (type(parent.obj), name)) if is_link else parent.links
        visit.lost = "all" if parent.lost == "all" else self._lost(value)
        visit.whole = parent.whole if is_member or parent.lost == "all" else None
        if visit.whole is None and (_is_saved_whole(value) or _is_environment(value)):
            visit.whole = parent.expression, name
        # Models and stacks of environment wrappers are scanned however deep they are.
        is_nested = is_member or _is_environment(value)
        if id(value) not in self._named:
            visit.depth = parent.depth - (not is_nested)
        return visit

    def _helpers_in(self, value: Any) -> dict[Any, object]:
        """The unsaved items of a list, a tuple or a dict that holds only helpers, by their keys."""
        if type(value) not in (list, tuple, dict) or not 0 < len(value) <= _MAX_ITEMS:
            return {}
        items = dict(value if type(value) is dict else enumerate(value))
        if not all(type(key) in (int, str) and is_helper(item) for key, item in items.items()):
            return {}
        return {key: item for key, item in items.items() if not self._fingerprints.is_saved(item)}

    def _items(self, parent: _Visit, name: str, items: dict[Any, object]) -> Iterator[_Visit]:
        """The visits for the helpers in the container that is the parent's attribute `name`."""
        for key, value in items.items():
            if visit := self._helper(parent, name, value, False, ABSENT, False):
                visit.path = paths.join(visit.path, paths.spell(str(key)))
                visit.expression = expressions.item(visit.expression, key)
                yield visit

    def _lost(self, obj: object) -> Literal["", "members", "all"]:
        """Which attributes of an object that is not captured are training state."""
        if readonly.is_module(type(obj)):
            return "members"
        is_lost = _is_stateful(obj) or (_is_environment(obj) and not self._is_tracked(obj, set()))
        return "all" if is_lost else ""

    def _is_tracked(self, environment: object, seen: set[int]) -> bool:
        """Whether the user tracks any part of an environment, or of those that it wraps."""
        if id(environment) in self._named or self._capture.has(environment):
            return True
        seen.add(id(environment))
        held = list(attributes_of(environment).values())
        held += [item for value in held if type(value) is list for item in value[:_MAX_ITEMS]]
        return any(
            _is_environment(e) and id(e) not in seen and self._is_tracked(e, seen) for e in held
        )


def _is_stateful(obj: object) -> bool:
    """Whether an object is a module or an optimizer, or has a `state_dict` or the like."""
    return readonly.is_module(type(obj)) or readonly.chooses_own_state(type(obj))


def _is_saved_whole(obj: object) -> bool:
    """Whether a stateful object is saved by a library's code, which is trusted to omit nothing."""
    cls = type(obj)
    return _is_stateful(obj) and (
        is_installed_class(cls) or readonly.is_container_or_optimizer(cls)
    )


def _is_environment(obj: object) -> bool:
    return hasattr(type(obj), "reset") and hasattr(type(obj), "step")


def _has_rng(value: Any) -> bool:
    return readonly.is_rng(value[0] if type(value) in (list, tuple) and value else value)
