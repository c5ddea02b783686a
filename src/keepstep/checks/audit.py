"""The audit of one manager: when to look at which objects, and what to tell the user."""

import contextlib
import time
from collections.abc import Iterable

from keepstep.checks.accounting import Attribute, Reader, Reading
from keepstep.checks.fingerprints import is_helper
from keepstep.checks.settings import FirstSettings
from keepstep.checks.streams import HiddenStreams
from keepstep.graph.capture import Capture, Holder
from keepstep.manifest.patterns import Patterns, generalised
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import warn

# At so many saves all objects are looked at. After that they take turns.
FULL_LOOKS = 5
# The part of the time that saves hold training up which the turns may take.
_SHARE = 0.03
_MOST_PATTERNS = 8


class Audit:
    """Compares, from save to save, the attributes of tracked objects that no checkpoint holds.

    Args:
        harmless: The paths not to tell of.

    Attributes:
        found: The attributes that have changed, and have not been told of yet.
        settings: Those of Keras's objects, once someone has recorded them.
        streams: Looks for random draws that no checkpoint can repeat.
    """

    def __init__(self, harmless: Patterns | None = None) -> None:
        self.found: list[Attribute] = []
        self.settings = FirstSettings()
        self._harmless = harmless or Patterns()
        self.streams = HiddenStreams(self._harmless)
        self._readings: dict[str, Reading] = {}
        self._helpers: set[int] = set()
        self._told: set[tuple[str, str]] = set()
        self._looks = self._turn = 0
        self._earned = self._spent = 0.0  # In seconds. Each has one thread that adds to it.

    def note_stall(self, seconds: float) -> None:
        """Note for how long a save has held training up."""
        if self._looks > FULL_LOOKS:
            self._earned += _SHARE * seconds

    def look(self, capture: Capture) -> None:
        """Look at the objects of a save, as far as there is time."""
        self._looks += 1
        self._note(self.settings.changed(capture))
        if self._looks <= FULL_LOOKS:
            self.look_at_all(capture)
        elif self._earned > self._spent and capture.holders:
            began = time.perf_counter()
            reader, holders = Reader(capture, self._helpers), capture.holders
            for _ in holders:
                self._turn += 1
                self._examine(reader, capture, holders[self._turn % len(holders)])
                if time.perf_counter() - began >= self._earned - self._spent:
                    break
            # Time that is not used now is not saved up.
            self._spent = max(self._earned, self._spent + time.perf_counter() - began)

    def look_at_all(self, capture: Capture) -> None:
        """Look at all objects of a capture, however long that takes."""
        reader = Reader(capture, self._helpers)
        # Those that only stand for another come last, when it is known whose helpers there are.
        for holder in sorted(capture.holders, key=_stands_for_another):
            self._examine(reader, capture, holder)

    def take(self) -> list[Attribute]:
        """What has been found since the last call. It is not found again."""
        found, self.found = list(dict.fromkeys(self.found)), []
        self._told.update((attribute.owner, attribute.name) for attribute in found)
        return found

    def tell(self) -> None:
        """Warn of what has been found since the last call."""
        if found := self.take():
            patterns = generalised(attribute.path for attribute in found)
            warn(
                "untracked-state",
                f"These change from save to save and are in no checkpoint, so a resumed run would "
                f"lack them: {listed(patterns, _MOST_PATTERNS)}. {remedy(found[0])} The first "
                "restart after that needs partial=True. If the run does not depend on them, pass "
                f"harmless={patterns[:_MOST_PATTERNS]!r} to the manager.",
            )

    def _examine(self, reader: Reader, capture: Capture, holder: Holder) -> None:
        adapter, obj, path, parts = holder
        subject = adapter.subject(obj)
        # Odd objects may raise anything when they are looked at, and that must not cost a save.
        with contextlib.suppress(Exception):
            if subject is obj and is_helper(obj):
                reading = reader.read(obj, path, parts)
            elif subject is not obj and not (capture.has(subject) or id(subject) in self._helpers):
                reading = reader.read(subject, path, parts, depth=0)
            else:
                return
            before, self._readings[path] = self._readings.get(path, reading), reading
            self._note(reading.lost_since(before))

    def _note(self, lost: Iterable[Attribute]) -> None:
        self.found += [
            attribute
            for attribute in lost
            if (attribute.owner, attribute.name) not in self._told
            and not self._harmless.covering(attribute.path)
        ]


def remedy(attribute: Attribute) -> str:
    """How to have an attribute saved."""
    return (
        f"Track them too, as in keepstep.Attributes(obj, {attribute.name!r}), where obj is the "
        f"{attribute.owner} at {attribute.path.rpartition('/')[0] or 'the root'}."
    )


def _stands_for_another(holder: Holder) -> bool:
    return holder.adapter.subject(holder.obj) is not holder.obj
