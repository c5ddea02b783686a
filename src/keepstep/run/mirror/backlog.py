"""Tracking which saves still have to be copied to a mirror. Nothing here does I/O.

Not every local save is copied. A save is *due* if the mirror's `when` policies select it, and a
newer due save takes its place. A save is *wanted* if it is due, or if the mirror would keep it
because of a `keep` policy or a pin (see `run/retention.py`). Only wanted saves are copied, and the
local folder does not prune them until then.

The saving thread adds to the backlog while the mirror's thread takes from it. There is no lock,
since a signal handler could deadlock on it. Instead, each change is a single assignment or a single
operation on a dict.
"""

import bisect
import itertools
import time
from collections.abc import Sequence
from dataclasses import replace

from keepstep.catalog.lineage import head_of
from keepstep.formats.entries import RunEntry
from keepstep.policies import Moment, When
from keepstep.run.retention import Retention, step_of
from keepstep.saving.report import MirrorStatus


class Backlog:
    """The local checkpoints of one run that are waiting to be copied to its mirror.

    Args:
        retention: The mirror's retention rules.
        when: The policies that decide which saves are due to be copied. If empty, all saves are.
        inherits_pins: Whether a checkpoint that is pinned in the local folder is also kept in the
            mirror.

    Attributes:
        last: The last local save.
        copy_seconds: How long the last copy took.
    """

    def __init__(self, retention: Retention, when: Sequence[When], *, inherits_pins: bool) -> None:
        self._retention, self._when, self._inherits_pins = retention, when, inherits_pins
        self._mirrored: list[RunEntry] = []
        self.last: RunEntry | None = None
        self.copy_seconds: float | None = None
        self._last_finite: RunEntry | None = None
        self._waiting: dict[str, RunEntry] = {}
        self._due: set[str] = set()
        self._copying: RunEntry | None = None
        self._lost: set[str] = set()
        self._began = self._due_at = time.time()
        self._took_newest = False
        # The sequence number of each save that is newer than the newest checkpoint in the mirror.
        self._unmirrored: dict[int, None] = {}
        # `wanted` is cached until the version changes, since computing it visits every checkpoint.
        self._versions = itertools.count(1)
        self._version = 0
        self._wanted: tuple[int, dict[str, RunEntry]] = 0, {}

    @property
    def mirrored(self) -> list[RunEntry]:
        """The run's valid checkpoints in the mirror, oldest first, as they were last seen."""
        return self._mirrored

    @mirrored.setter
    def mirrored(self, entries: list[RunEntry]) -> None:
        self._mirrored = entries
        self._invalidate()

    def start_from(self, local: list[RunEntry], mirrored: list[RunEntry]) -> None:
        """After a resume, queue the checkpoints that an earlier process did not get to copy.

        `local` and `mirrored` are the run's checkpoints in each location, oldest first. If the
        backlog already has a save, only `mirrored` is updated.
        """
        self.mirrored = mirrored
        if self.last is not None:
            return
        if mirrored:
            self._due_at = _time(mirrored[-1])
        for entry in local:
            if not self._inherits_pins:
                entry = replace(entry, pins=frozenset())
            if mirrored and _order(entry) <= _order(mirrored[-1]):
                # It is older than the mirror's newest, so only a `keep` policy can want it.
                self._waiting[entry.save_id] = entry
            else:
                self._began = min(self._began, _time(entry))
                self._append(entry)
        # If the mirror is empty, copy the last save now. Otherwise a job that always ends before
        # its first copy is due would never be mirrored.
        if not mirrored:
            self.make_last_due()
        self._invalidate()

    def add(self, saved: RunEntry) -> None:
        """Record a local save, which replaces any waiting save of the same name."""
        replaced = [old.save_id for old in list(self._waiting.values()) if old.name == saved.name]
        was_due = not self._due.isdisjoint(replaced)
        self._append(saved)
        for save_id in replaced:
            self._waiting.pop(save_id, None)
        if was_due:
            self.make_last_due()
        self._invalidate()

    def _append(self, saved: RunEntry) -> None:
        """Queue a save as the newest one, and make it due if the `when` policies select it."""
        is_due = self._is_due(saved)
        if self._last_finite is not None and self._last_finite.name == saved.name:
            self._last_finite = None
        if head_of(saved).finite is not False:
            self._last_finite = saved
        self.last = self._waiting[saved.save_id] = saved
        self._unmirrored[_order(saved)] = None
        if is_due:
            self.make_last_due()

    def make_last_due(self) -> None:
        """Make the last save due, and also the last finite save, which a rollback would need.

        Any other save that was due stops being due.
        """
        if self.last is not None:
            due = [entry for entry in (self._last_finite, self.last) if entry]
            self._due, self._due_at = {entry.save_id for entry in due}, _time(self.last)
            self._waiting.update({entry.save_id: entry for entry in due})
            self._invalidate()

    def wanted(self) -> dict[str, RunEntry]:
        """Return the checkpoints that still have to be copied, by save id and oldest first.

        Each entry's `pins` are the pins that its copy should get in the mirror.
        """
        version, (known, wanted) = self._version, self._wanted
        if known != version:
            wanted = self._compute_wanted()
            self._wanted = version, wanted
        return wanted

    def needed(self) -> set[str]:
        """Return the ids of the saves that the local folder must not prune yet.

        Those are the wanted saves and the one being copied. Waiting saves that are not wanted are
        removed from the backlog.
        """
        wanted = set(self.wanted())
        for save_id in set(self._waiting) - wanted:
            self._waiting.pop(save_id, None)
        copying = self._copying
        return wanted if copying is None else wanted | {copying.save_id}

    def take(self, *, newest: bool) -> RunEntry | None:
        """Return the next checkpoint to copy and mark it as being copied, or return `None`.

        This alternates between the newest and the oldest wanted checkpoint, so that neither waits
        long. With `newest`, it always takes the newest. The checkpoint stays in the backlog until
        its copy has succeeded, so a failed copy is tried again.
        """
        while wanted := self.wanted():
            takes_newest = newest or not self._took_newest or len(wanted) == 1
            self._copying = entry = wanted[next(reversed(wanted) if takes_newest else iter(wanted))]
            if entry.save_id in self._waiting:
                self._took_newest = takes_newest
                return entry
            wanted.pop(entry.save_id, None)  # The saving thread has just dropped it.
        self._copying = None
        return None

    def end_copy(self) -> None:
        """Record that the copy which `take` began has ended, whether or not it succeeded."""
        self._copying = None

    def record_arrival(self, entry: RunEntry, replaced: RunEntry | None) -> None:
        """Record that a checkpoint has reached the mirror, and stop tracking its local copy.

        `entry` is the copy in the mirror, and `replaced` is what was at its path before, if
        anything.
        """
        mirrored = list(self._mirrored)
        if replaced is not None:
            mirrored = [other for other in mirrored if other.path != replaced.path]
        bisect.insort(mirrored, entry, key=_order)
        self._mirrored = mirrored
        self._waiting.pop(entry.save_id, None)
        self._wanted[1].pop(entry.save_id, None)
        if self._last_finite is not None and self._last_finite.save_id == entry.save_id:
            self._last_finite = None

    def record_loss(self, entry: RunEntry) -> None:
        """Give up on a damaged or missing checkpoint. If it was due, the next save will be."""
        self._lost = self._lost | {entry.save_id}
        self._invalidate()

    def clear(self) -> None:
        """Drop all waiting checkpoints."""
        self.last = self._last_finite = None
        self._waiting, self._unmirrored = {}, {}
        self._invalidate()

    def status(self, error: str | None) -> MirrorStatus:
        """Return how far the mirror is behind. `error` is why the last copy failed, if it did."""
        newest, last = self._mirrored[-1] if self._mirrored else None, self.last
        for order in list(self._unmirrored):
            if newest is not None and order <= _order(newest):
                self._unmirrored.pop(order, None)
        behind, since = len(self._unmirrored), self._began if newest is None else _time(newest)
        return MirrorStatus(
            None if newest is None else newest.path,
            None if newest is None else step_of(newest),
            behind,
            max(_time(last) - since, 0.0) if behind and last else 0.0,
            error,
        )

    def _compute_wanted(self) -> dict[str, RunEntry]:
        """Select the waiting saves that are due, or that the mirror's policies would keep."""
        mirrored = self._mirrored
        settled = self._lost | {entry.save_id for entry in mirrored}
        waiting = [entry for entry in list(self._waiting.values()) if entry.save_id not in settled]
        replaced = {entry.name for entry in waiting}
        every = sorted([*(e for e in mirrored if e.name not in replaced), *waiting], key=_order)
        return {
            entry.save_id: replace(entry, pins=verdict.pins)
            for entry, verdict in zip(every, self._retention.review(every), strict=True)
            if entry.save_id not in settled and (verdict.is_kept or entry.save_id in self._due)
        }

    def _invalidate(self) -> None:
        """Make the next call to `wanted` compute its result again."""
        self._version = next(self._versions)

    def _is_due(self, saved: RunEntry) -> bool:
        """Whether a new save should be copied to the mirror.

        It should if there is no `when` policy, if a policy selects it, or if the last save that was
        chosen turned out to be damaged or missing.
        """
        if not self._when or not self._due.isdisjoint(self._lost):
            return True
        idle, busy = _time(saved) - self._due_at, self._copying is not None
        moment = Moment(step_of(saved), idle, self.copy_seconds, busy, head_of(saved).previous_step)
        return any(policy.due(moment) for policy in self._when)


def _order(entry: RunEntry) -> int:
    return head_of(entry).order


def _time(entry: RunEntry) -> float:
    return head_of(entry).time
