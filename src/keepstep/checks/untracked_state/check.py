"""`UntrackedStateCheck`: which objects to inspect at each save, and the resulting warning."""

import contextlib
import time
from collections.abc import Iterable

from keepstep.checks.base import Check
from keepstep.checks.untracked_state.fingerprints import is_helper
from keepstep.checks.untracked_state.keras_settings import InitialKerasSettings
from keepstep.checks.untracked_state.unsaved_attributes import (
    Attribute,
    AttributeScan,
    AttributeScanner,
)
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


class UntrackedStateCheck(Check):
    """Warns about attributes of tracked objects that change between saves and are not saved.

    Each attribute of a class is reported once, however many instances the class has.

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
        self._scans: dict[str, AttributeScan] = {}
        self._helpers: set[int] = set()
        self._taken: set[tuple[str, str]] = set()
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
            began = time.perf_counter()
            scanner, stateful_objects = (
                AttributeScanner(capture, self._helpers),
                capture.stateful_objects,
            )
            for _ in stateful_objects:
                self._position += 1
                self._inspect_object(
                    scanner, capture, stateful_objects[self._position % len(stateful_objects)]
                )
                if time.perf_counter() - began >= self._budget - self._spent:
                    break
            # Unused budget does not carry over to the next save.
            self._spent = max(self._budget, self._spent + time.perf_counter() - began)

    def inspect_all(self, capture: ReadOnlyCapture) -> None:
        """Inspect all captured objects, however long that takes."""
        scanner = AttributeScanner(capture, self._helpers)
        # Proxies such as `keepstep.Attributes` come last. By then it is known whether the object
        # behind a proxy has already been scanned as part of another object.
        for captured in sorted(
            capture.stateful_objects, key=lambda one: one.subject is not one.obj
        ):
            self._inspect_object(scanner, capture, captured)

    def take(self) -> list[Attribute]:
        """Return the changed, unsaved attributes found since the last call, and clear `found`.

        Each is returned only once: from now on, an attribute of the same name is ignored on every
        object of the same class.
        """
        found, self.found = list(dict.fromkeys(self.found)), []
        self._taken.update((attribute.owner, attribute.name) for attribute in found)
        return found

    def report(self) -> None:
        if found := self.take():
            paths = [attribute.path for attribute in found]
            patterns = generalised(paths)
            self._warnings.warn(
                "untracked-state",
                "These attributes change from save to save and are in no checkpoint, so a resumed "
                f"run would lack them: {listed(patterns, _MAX_PATTERNS)}. {remedy(found[0])} The "
                "first restart after that needs partial=True. If the run does not depend on them, "
                f"pass harmless={patterns[:_MAX_PATTERNS]!r} to the manager.",
                paths=paths,
            )

    def _inspect_object(
        self, scanner: AttributeScanner, capture: ReadOnlyCapture, captured: CapturedObject
    ) -> None:
        """Scan one object, and record the unsaved attributes that changed since its last scan."""
        obj, path, state, subject, _ = captured
        # Unusual objects can raise anything when they are read, and that must not fail the save.
        with contextlib.suppress(Exception):
            if subject is obj and is_helper(obj):
                scan = scanner.scan(obj, path, state)
            elif subject is not obj and not (capture.has(subject) or id(subject) in self._helpers):
                scan = scanner.scan(subject, path, state, depth=0)
            else:
                return
            previous, self._scans[path] = self._scans.get(path, scan), scan
            self._record(scan.lost_since(previous))

    def _record(self, lost: Iterable[Attribute]) -> None:
        """Add attributes to `found`, unless they were already reported or are declared harmless."""
        # Drop harmless paths here. If one reached `take`, the same attribute would be ignored on
        # all other objects of its class, even where it is not harmless.
        self.found += [
            attribute
            for attribute in lost
            if (attribute.owner, attribute.name) not in self._taken
            and not self._warnings.is_harmless("untracked-state", attribute.path)
        ]


def remedy(attribute: Attribute) -> str:
    """A sentence that explains to the user how to save an attribute."""
    return (
        f"Track them too, as in keepstep.Attributes(obj, {attribute.name!r}), where obj is the "
        f"{attribute.owner} at {attribute.path.rpartition('/')[0] or 'the root'}."
    )
