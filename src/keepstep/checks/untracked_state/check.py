"""`UntrackedStateCheck`: which objects to inspect at each save, and the resulting warning."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from keepstep.checks.base import Check
from keepstep.checks.untracked_state import callback_state
from keepstep.checks.untracked_state.advice import tracking_code
from keepstep.checks.untracked_state.fingerprints import digest
from keepstep.checks.untracked_state.keras_settings import InitialKerasSettings
from keepstep.checks.untracked_state.unsaved_attributes import (
    Attribute,
    AttributeScanner,
    Link,
    Scan,
)
from keepstep.checks.untracked_state.watching import Watched, watched_with
from keepstep.graph.readonly import CapturedObject, ReadOnlyCapture
from keepstep.manifest.patterns import generalised
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import WarningScope, current_scope

# This many saves inspect all objects. Later saves take turns through the objects, within a time
# budget.
FULL_INSPECTIONS = 5
# That budget, as a fraction of the time for which saves stall training.
_BUDGET_FRACTION = 0.03
_MAX_PATTERNS = 8
# A run may keep creating objects of one class, so the warnings about one attribute are limited.
_MAX_WARNINGS = 5


class UnsavedAttribute(NamedTuple):
    """An attribute below a tracked object that no checkpoint holds.

    Attributes:
        path: Its path, such as `model/blocks/0/calls`.
        owner: A Python expression, such as `model.blocks[0]` or `trainer`.
            `keepstep.Attributes(owner, name)` would save the attribute.
        name: Its name or, for part of an unsaved module or optimizer, the name that holds that.
        digest: A text that is equal in two processes if the values are equal. It is empty if the
            value cannot be read without waiting for a device.
        has_changed: Whether it has been seen to change from one save to another.
        is_state: Whether it is part of a stateful object, or has had a warning.
    """

    path: str
    owner: str
    name: str
    digest: str
    has_changed: bool
    is_state: bool


class UntrackedStateCheck(Check):
    """Warns about attributes of tracked objects that change between saves and are not saved.

    Each path is reported once. An attribute that an installed library defines gets no warning,
    unless it is a stateful object, but `unsaved` lists it.

    Args:
        warnings: The scope whose `harmless=` applies. By default, the current scope.

    Attributes:
        found: The attributes that have changed, and have not been reported yet.
        settings: The initial settings of Keras objects, which the Keras callback records.
    """

    per_manager = True

    def __init__(self, warnings: WarningScope | None = None) -> None:
        self.found: list[Attribute] = []
        self.settings = InitialKerasSettings()
        self._warnings = warnings or current_scope()
        self._scans: dict[Hashable, Scan] = {}
        self._expressions: dict[str, str] = {}
        self._scanned_by: dict[int, Hashable] = {}
        self._changed: set[str] = set()
        self._reported: set[str] = set()
        self._callbacks: list[Callable[[], object]] = []
        self._of_callbacks: set[str] = set()
        self._times_reported: Counter[Link] = Counter()
        self._saves = self._position = 0
        # The seconds allowed for inspections so far, and the seconds used. They need no lock,
        # because only one thread adds to each.
        self._budget = self._spent = 0.0

    def record_stall(self, seconds: float) -> None:
        """Add to the time budget, given how long a save has stalled training."""
        if self._saves > FULL_INSPECTIONS:
            self._budget += _BUDGET_FRACTION * seconds

    def inspect(self, capture: ReadOnlyCapture) -> None:
        """Inspect as many of a save's objects as the time budget allows."""
        self._saves += 1
        self._record(self.settings.changed(capture))
        if self._saves <= FULL_INSPECTIONS:
            self.inspect_all(capture)
        elif self._budget > self._spent:
            began, found_before = time.perf_counter(), len(self.found)
            scanner = AttributeScanner(capture, self._expressions, self._scanned_by)
            objects, new = _in_order(capture), []
            for _ in objects:
                if not (position := self._position % len(objects)):
                    self._scanned_by.clear()  # Other objects may have those ids by now.
                new += self._inspect_object(scanner, objects[position])
                self._position = position + 1
                if time.perf_counter() - began >= self._budget - self._spent:
                    break
            if len(self.found) > found_before:  # The warning must name the other layers too.
                self.inspect_all(capture)
                self._record_alike(new)
            # Unused budget does not carry over to the next save.
            self._spent = max(self._budget, self._spent + time.perf_counter() - began)

    def inspect_all(self, capture: ReadOnlyCapture) -> None:
        """Inspect all captured objects, however long that takes."""
        self._scanned_by.clear()
        self._callbacks = [one.ref for one in watched_with(capture.root) if one.is_callback]
        scanner = AttributeScanner(capture, self._expressions, self._scanned_by)
        objects = _in_order(capture)
        self._record_alike([new for one in objects for new in self._inspect_object(scanner, one)])
        for key in self._scans.keys() - set(map(_key, objects)):
            del self._scans[key]

    def unsaved(self, most: int) -> list[UnsavedAttribute]:
        """Return up to `most` unsaved attributes from the latest scans, whoever defines them.

        Those that have been seen to change come first. An attribute that is `None` or an empty
        container is included, since it may hold state in another process. No live object is read.
        """
        found = [pair for scan in list(self._scans.values()) for pair in scan.values()]
        found.sort(key=lambda pair: pair[0].path not in self._changed)
        return [
            UnsavedAttribute(
                one.path,
                one.owner,
                one.name,
                digest(fingerprint),
                has_changed=one.path in self._changed,
                is_state=one.is_state or one.path in self._reported,
            )
            for one, fingerprint in found[:most]
        ]

    def take(self) -> list[Attribute]:
        """Return the changed, unsaved attributes found since the last call, and clear `found`."""
        found, self.found = self.found, []
        self._times_reported.update({attribute.links[-1] for attribute in found})
        return found

    def report(self) -> None:
        taken = self.take()
        of_callbacks = [one.path for one in taken if one.path in self._of_callbacks]
        self._warnings.warn(
            "untracked-state",
            lambda paths: callback_message(paths, "harmless={} to the manager"),
            paths=of_callbacks,
        )
        if found := [one for one in taken if one.path not in self._of_callbacks]:
            paths = [attribute.path for attribute in found]
            patterns = generalised(paths)
            self._warnings.warn(
                "untracked-state",
                "These attributes change from save to save and are in no checkpoint, so a resumed "
                f"run would lack them: {listed(patterns, _MAX_PATTERNS)}. {remedy(found)} The "
                "first restart after that needs partial=True. If the run does not depend on them, "
                f"pass harmless={patterns[:_MAX_PATTERNS]!r} to the manager.",
                paths=paths,
            )

    def _inspect_object(
        self, scanner: AttributeScanner, one: CapturedObject | Watched
    ) -> list[Attribute]:
        """Scan one object, record what has changed since its last scan, and return what is new."""
        key, changed, new = _key(one), [], []
        # Unusual objects can raise anything when they are read, and that must not fail the save.
        with contextlib.suppress(Exception):
            if isinstance(one, Watched):
                scan = scanner.scan_unsaved(one.ref(), one.path, one.expression, key)
            else:
                scan = scanner.scan(one)
            previous, self._scans[key] = self._scans.get(key, scan), scan
            for path, (attribute, now) in scan.items():
                before = previous[path][1] if path in previous else None
                if before != now:
                    self._changed.add(path)
                    # A cache is also set once, so only a second value shows a change for certain.
                    if before in (None, "None"):
                        new.append(attribute)
                    elif now != "None":
                        changed.append(attribute)
            if isinstance(one, Watched) and one.is_callback:
                callback, new = one.ref(), []
                changed = [a for a in changed if callback_state.matters(callback, a.links[0][1])]
                self._of_callbacks.update(attribute.path for attribute in changed)
            else:
                live = [reference() for reference in self._callbacks]
                changed = [a for a in changed if not callback_state.is_set_by(live, *a.links[-1])]
            self._record(changed)
            return new
        return []

    def _record_alike(self, new: Iterable[Attribute]) -> None:
        """Record those attributes that have been found to change on another object of a class."""
        links = {attribute.links[-1] for attribute in self.found}
        self._record(attribute for attribute in new if attribute.links[-1] in links)

    def _record(self, changed: Iterable[Attribute]) -> None:
        """Add to `found` the attributes that deserve a warning, and have not had one."""
        for attribute in changed:
            if (
                attribute.path not in self._reported
                and self._times_reported[attribute.links[-1]] < _MAX_WARNINGS
                and attribute.deserves_warning()
                and not self._warnings.is_harmless("untracked-state", attribute.path)
            ):
                self._reported.add(attribute.path)
                self.found.append(attribute)


def _in_order(capture: ReadOnlyCapture) -> list[CapturedObject | Watched]:
    """The objects to scan: a trainer, the captured objects, callbacks, and each `Attributes`.

    A helper gets its path from the first scan that reaches it, so its likely owners come first.
    """
    captured, watched = capture.stateful_objects, watched_with(capture.root)
    return [
        *watched[:1],
        *(one for one in captured if one.subject is one.obj),
        *watched[1:],
        *(one for one in captured if one.subject is not one.obj),
    ]


def _key(one: CapturedObject | Watched) -> Hashable:
    """What identifies an object's scan. A watched object may share its path with a captured one."""
    return (one.expression,) if isinstance(one, Watched) else one.path


def callback_message(paths: list[str], keyword: str) -> str:
    """The warning about callbacks' attributes. `keyword` says how to pass `{}` as harmless."""
    patterns = generalised(paths)
    return (
        "These attributes of callbacks change from save to save and are in no checkpoint, so a "
        f"resumed run would lack them: {listed(patterns, _MAX_PATTERNS)}. Return them from the "
        "callback's state_dict, and set them in its load_state_dict. If the run does not depend on "
        f"them, pass {keyword.format(patterns[:_MAX_PATTERNS])}."
    )


def remedy(attributes: Sequence[Attribute]) -> str:
    """A sentence with the code that saves all of the attributes."""
    code = tracking_code((attribute.owner, attribute.name) for attribute in attributes)
    return f"To save them, also track {code}."
