"""Which saves a mirror still has to get. Nothing here touches a file.

The thread that saves adds to it while another takes from it. There is no lock, since a signal
handler could find that held: each change is one assignment, or one operation on a dict.
"""

import time

from keepstep.formats.entries import RunEntry
from keepstep.policies import Moment, When
from keepstep.run.folder import RunFolder
from keepstep.saving.report import MirrorStatus


class Backlog:
    """The local checkpoints that are waiting for a mirror.

    Attributes:
        mirrored: The mirror's sound checkpoints, oldest first, as they were last seen.
        last: The last local save.
        copy_seconds: How long the last copy took.
    """

    def __init__(self, folder: RunFolder, when: When | None) -> None:
        self._folder, self._when = folder, when
        self.mirrored: list[RunEntry] = []
        self.last: RunEntry | None = None
        self.copy_seconds: float | None = None
        self._last_finite: RunEntry | None = None
        self._waiting: dict[str, RunEntry] = {}
        self._due: set[str] = set()
        self._copying: RunEntry | None = None
        self._lost: set[str] = set()
        self._began = self._due_at = time.time()
        self._took_newest = False
        # The order of each save since the newest that has arrived.
        self._unmirrored: dict[int, None] = {}

    def start_from(self, local: list[RunEntry], mirrored: list[RunEntry]) -> None:
        """Take up what an earlier process has left undone."""
        self.mirrored = mirrored
        if self.last is not None:
            return
        if mirrored:
            self._due_at = _time(mirrored[-1])
        for entry in local:
            if mirrored and _order(entry) <= _order(mirrored[-1]):
                self._waiting[entry.save_id] = entry  # Only `keep` can want it now.
            else:
                self._began = min(self._began, _time(entry))
                self.add(entry)
        if not mirrored:  # Or a job that never lives until the first copy is due would have none.
            self.want_last()

    def add(self, saved: RunEntry) -> None:
        """Note a local save."""
        is_due = self._is_due(saved)
        for old in list(self._waiting.values()):
            if old.name == saved.name:
                self._waiting.pop(old.save_id, None)
                is_due |= old.save_id in self._due
        if self._last_finite is not None and self._last_finite.name == saved.name:
            self._last_finite = None
        if saved.head is not None and saved.head.finite is not False:
            self._last_finite = saved
        self.last = self._waiting[saved.save_id] = saved
        self._unmirrored[_order(saved)] = None
        if is_due:
            self.want_last()

    def want_last(self) -> None:
        """Make the last save due, and with it the last finite one, to roll back to."""
        if self.last is not None:
            due = {entry.save_id: entry for entry in (self._last_finite, self.last) if entry}
            self._due, self._due_at = set(due), _time(self.last)
            self._waiting.update(due)

    def wanted(self) -> list[RunEntry]:
        """The checkpoints to copy, oldest first."""
        mirrored = self.mirrored
        settled = self._lost | {entry.save_id for entry in mirrored}
        waiting = [e for e in list(self._waiting.values()) if e.save_id not in settled]
        replaced = {entry.name for entry in waiting}
        every = sorted([*(e for e in mirrored if e.name not in replaced), *waiting], key=_order)
        saved = self._folder.saved(every)
        kept = {every[at].save_id for policy in self._folder.keep for at in policy.spare(saved)}
        return [e for e in every if e.save_id in (kept | self._due) - settled]

    def needed(self) -> set[str]:
        """Forget the saves that are skipped. Returns the ids of those that must not be pruned."""
        wanted = {entry.save_id for entry in self.wanted()}
        for save_id in set(self._waiting) - wanted:
            self._waiting.pop(save_id, None)
        copying = self._copying
        return wanted if copying is None else wanted | {copying.save_id}

    def take(self, *, newest: bool) -> RunEntry | None:
        """The next to copy. The newest and the oldest take turns, so that neither waits long."""
        while wanted := self.wanted():
            self._copying = entry = wanted[-1 if newest or not self._took_newest else 0]
            if entry.save_id in self._waiting:  # Or it has been let go of just now.
                self._took_newest = entry is wanted[-1]
                return entry
        self._copying = None
        return None

    def put_back(self) -> None:
        """Note that no copy is going on."""
        self._copying = None

    def note_arrival(self, entry: RunEntry) -> None:
        """Note that a checkpoint is in the mirror, from where it may be pruned at any time."""
        self._waiting.pop(entry.save_id, None)
        if self._last_finite is not None and self._last_finite.save_id == entry.save_id:
            self._last_finite = None

    def note_loss(self, entry: RunEntry) -> None:
        """Give up a checkpoint that is damaged or gone. The next save is due in its place."""
        self._lost = self._lost | {entry.save_id}

    def status(self, error: str | None) -> MirrorStatus:
        """How far the mirror is behind."""
        newest, last = self.mirrored[-1] if self.mirrored else None, self.last
        for order in list(self._unmirrored):
            if newest is not None and order <= _order(newest):
                self._unmirrored.pop(order, None)
        behind, since = len(self._unmirrored), self._began if newest is None else _time(newest)
        return MirrorStatus(
            None if newest is None else newest.path,
            None if newest is None else self._folder.step_of(newest),
            behind,
            max(_time(last) - since, 0.0) if behind and last else 0.0,
            error,
        )

    def _is_due(self, saved: RunEntry) -> bool:
        if self._when is None or not self._due.isdisjoint(self._lost):
            return True
        idle, busy = _time(saved) - self._due_at, self._copying is not None
        return self._when.due(Moment(self._folder.step_of(saved), idle, self.copy_seconds, busy))


def _order(entry: RunEntry) -> int:
    return entry.head.order if entry.head else 0


def _time(entry: RunEntry) -> float:
    return entry.head.time if entry.head else 0.0
