"""The result of scanning a run folder, and what can be computed from it without I/O.

A checkpoint's `order` is the sequence number in its manifest header. `lineage.py` explains runs,
forks and decisions.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from keepstep.catalog import lineage
from keepstep.formats import table
from keepstep.formats.entries import EntryState, RunEntry
from keepstep.formats.leases import UNKNOWN_ID
from keepstep.runtime.errors import CorruptError, KeepstepError

_MOST_DIGITS = 18


@dataclass(frozen=True)
class Listing:
    """The entries of a run folder at one moment.

    Attributes:
        path: The run folder.
        entries: The files and folders that were inspected. Other tools' checkpoints are listed
            oldest first.
        other_order: The highest sequence number among the entries that were not inspected.
        decisions: The latest rollbacks and choices between runs, from the folder's history.
        run_id: Set if the checkpoints of all other runs have been left out.
    """

    path: str
    entries: Sequence[RunEntry] = ()
    other_order: int = 0
    decisions: lineage.Decisions = ()
    run_id: str | None = None

    @cached_property
    def checkpoints(self) -> list[RunEntry]:
        """The checkpoints, damaged ones included, oldest first."""
        found = [entry for entry in self.entries if entry.is_checkpoint]
        ours = _by_order([entry for entry in found if entry.ours])
        return _merge(ours, [entry for entry in found if not entry.ours])

    @property
    def valid(self) -> list[RunEntry]:
        """The checkpoints that are not known to be damaged, oldest first."""
        return [entry for entry in self.checkpoints if entry.state is EntryState.COMMITTED]

    @cached_property
    def runs(self) -> lineage.Runs:
        """keepstep's checkpoints with a readable manifest header, grouped by run id.

        A folder can also hold another manager's checkpoints, or saves made without a manager. Only
        the checkpoints that are named like the last save are included (see `lineage.series_of`).
        """
        known = _with_heads(self.checkpoints)
        if self.run_id is not None:
            return {self.run_id: known} if known else {}
        return lineage.by_run(_last_series(known))

    @property
    def all_runs(self) -> lineage.Runs:
        """Like `runs`, but including the checkpoints that are not named like the last save.

        A group of similarly named checkpoints is left out if none of them has a lineage or a step.
        """
        by_series: dict[str, list[RunEntry]] = {}
        for entry in _with_heads(self.checkpoints):
            by_series.setdefault(lineage.series_of(entry.name), []).append(entry)
        runs: lineage.Runs = {}
        for entries in by_series.values():
            if any(head.lineage or head.step is not None for head in map(lineage.head_of, entries)):
                for run_id, of_run in lineage.by_run(entries).items():
                    runs.setdefault(run_id, []).extend(of_run)
        return runs

    def of_run(self, run_id: str, entries: Sequence[RunEntry] | None = None) -> "Listing":
        """Return a listing without the checkpoints of keepstep's other runs.

        `entries` are the checkpoints of the run to keep, by default `runs[run_id]`. Other
        libraries' checkpoints and entries without a manifest header stay too.
        """
        own = set(map(id, self.runs[run_id] if entries is None else entries))
        others = {id(entry) for entry in _with_heads(self.entries)} - own
        return replace(
            self, entries=[e for e in self.entries if id(e) not in others], run_id=run_id
        )

    def choose_run(self, runs: lineage.Runs) -> str:
        """Return the id of the run that a restart takes. `runs` is a subset of `self.runs`.

        Raises:
            KeepstepError: The run that was saved last is behind another run, or behind another
                library's checkpoint.
        """
        run_id = lineage.choose(self.path, runs, self.decisions)
        if (ahead := self.other_library_ahead_of(run_id)) is not None:
            raise KeepstepError(
                f"{self.path} holds more than one run, and the one that was saved last is behind: "
                f"run {run_id} is at {runs[run_id][-1].name}, and began without restoring "
                f"{ahead.name}, which another library wrote. Nothing has changed. To continue "
                f"from {ahead.name}, restore it by its path, or delete the new run with `keepstep "
                f"rm {self.path} --run {run_id}`. To continue the new run, pass run_id={run_id!r} "
                "to restore_or_initialize."
            )
        return run_id

    def other_library_ahead_of(self, run_id: str) -> RunEntry | None:
        """Return another library's checkpoint that is ahead of a run that did not restore it."""
        if not self.checkpoints[-1].ours:  # That library has saved since, so a restart takes it.
            return None
        own = self.runs[run_id]
        # Files left on a local disk must not count as ahead of a run in the mirror.
        tier = max(entry.tier for entry in own)
        others = (entry for entry in self.of_other_libraries if entry.tier >= tier)
        return lineage.unrestored_foreign_ahead(own, others, self.decisions)

    def candidates(self) -> Iterator[RunEntry]:
        """The checkpoints in the order in which a restart tries them, damaged ones included.

        Raises:
            KeepstepError: There are several runs, and the user has to choose.
        """
        left = self.checkpoints
        if self.run_id is None and (runs := self.runs):
            chosen = self.choose_run(runs)
            others = {id(entry) for other in runs.keys() - {chosen} for entry in runs[other]}
            left = [entry for entry in left if id(entry) not in others]
        while left:
            yield (first := self._first_of(left))
            left = [entry for entry in left if entry is not first]

    def latest(self, *, past_damage: bool = True) -> RunEntry | None:
        """The valid checkpoint that a restart takes, or `None` if there are no checkpoints.

        Args:
            past_damage: Whether to skip any newer checkpoint that is damaged. If false, such a
                checkpoint is an error unless it has already been flagged as damaged.

        Raises:
            CorruptError: There are checkpoints, and none can be used.
            KeepstepError: There are several runs, and the user has to choose.
        """
        errors = []
        for entry in self.candidates():
            if entry.state is EntryState.COMMITTED:
                return entry
            if not (past_damage or entry.flagged):
                raise CorruptError(entry.error)
            errors.append(entry.error)
        if errors:
            raise all_damaged(self.path, errors)
        return None

    def damaged_before(self, latest: RunEntry) -> list[RunEntry]:
        """The damaged checkpoints that a restart tries before it falls back to `latest`."""
        return list(takewhile(lambda entry: entry is not latest, self.candidates()))

    def other_branches(self, latest: RunEntry) -> list[RunEntry]:
        """If the run of `latest` has forked, return the newest checkpoint of each other branch."""
        for entries in self.runs.values():
            if any(entry is latest for entry in entries):
                valid = [entry for entry in entries if entry.state is EntryState.COMMITTED]
                ends = lineage.branch_ends(valid, self.decisions)
                return [end for end in ends if end.save_id != latest.save_id]
        return []

    def _first_of(self, left: list[RunEntry]) -> RunEntry:
        """Return the checkpoint that a restart tries first, among the untried ones in `left`."""
        if left[-1].head is None or not left[-1].ours:
            return left[-1]
        known = _last_series(_with_heads(left))
        if (decision := lineage.decision_for(known, self.decisions)) is not None:
            # Another library's checkpoint has no save id, so it is found by name.
            for entry in left:
                if not entry.ours and entry.name == decision.restored_name:
                    return entry
        return lineage.branch_ends(known, self.decisions)[-1]

    def next_order(self, restored: int, now: float) -> int:
        """Return the sequence number for a new save.

        It is higher than every sequence number in the folder, and than `restored`, which is that of
        the checkpoint that the objects were restored from. It is also at least `now` in
        milliseconds. So a checkpoint that is later copied here from another folder, or that could
        not be read, still sorts by when it was saved.
        """
        orders = [entry.head.order for entry in self.entries if entry.head is not None]
        return max(max(self.other_order, restored, *orders) + 1, int(now * 1000))

    @property
    def own(self) -> list[RunEntry]:
        """The valid checkpoints that keepstep wrote, oldest first."""
        return [entry for entry in self.valid if entry.ours]

    @property
    def of_other_libraries(self) -> list[RunEntry]:
        """The valid checkpoints that other libraries wrote, oldest first."""
        return [entry for entry in self.valid if not entry.ours]

    def with_saved(self, saved: RunEntry) -> "Listing":
        """Return the listing after a save, which replaces any entry at the same path."""
        there = [entry for entry in self.entries if entry.path == saved.path]
        replaced = {entry.save_id for entry in there} - {UNKNOWN_ID}
        pins = saved.pins.union(*(entry.pins for entry in there if entry.is_checkpoint))
        others = [
            entry
            for entry in self.entries
            if entry.path != saved.path and not (entry.alias and entry.save_id in replaced)
        ]
        return replace(self, entries=[*others, replace(saved, pins=pins)])

    def without(self, paths: Collection[str]) -> "Listing":
        """The listing after some entries have been deleted."""
        return replace(self, entries=[entry for entry in self.entries if entry.path not in paths])

    def with_damage(self, errors: Mapping[tuple[str, str], str]) -> "Listing":
        """Return the listing with some checkpoints marked as damaged.

        This records damage that only shows when the data is read. The argument maps a checkpoint's
        path and save id to the error message.
        """
        entries = [
            replace(entry, state=EntryState.DAMAGED, error=errors[entry.path, entry.save_id])
            if entry.is_checkpoint and (entry.path, entry.save_id) in errors
            else entry
            for entry in self.entries
        ]
        return replace(self, entries=entries)


def _with_heads(entries: Sequence[RunEntry]) -> list[RunEntry]:
    """Return the entries that keepstep wrote and that have a readable manifest header."""
    return [entry for entry in entries if entry.ours and entry.head is not None]


def _last_series(entries: list[RunEntry]) -> list[RunEntry]:
    """Return the entries that are named like the last one, according to `lineage.series_of`."""
    series = [lineage.series_of(entry.name) for entry in entries]
    return [entry for entry, own in zip(entries, series, strict=True) if own == series[-1]]


def all_damaged(run: str, errors: list[str]) -> CorruptError:
    """The error for a run that has checkpoints, none of which can be used."""
    return CorruptError(
        f"Every checkpoint in {run} is damaged, so the run cannot be resumed. Nothing was "
        "deleted. Repair one, or move them away to start from scratch.\n" + "\n".join(errors[:10])
    )


# A regular expression for the words that trainers and other libraries put before a step number.
STEP_WORDS = "ckpt|checkpoint|model|weights|epoch|step|iter"


def number_of(name: str) -> int | None:
    """Return the number that a checkpoint's name ends in, ignoring suffixes such as `.pt`."""
    stem = table.suffix_pattern().sub("", name)
    digits = stem[len(stem.rstrip("0123456789")) :][-_MOST_DIGITS:]
    return int(digits) if digits else None


def _by_order(ours: list[RunEntry]) -> list[RunEntry]:
    """Sort keepstep's checkpoints oldest first, and drop symlinks to those that are listed."""
    by_save: dict[tuple[int, str], list[RunEntry]] = {}
    for entry in ours:
        if entry.head is not None:
            by_save.setdefault((entry.head.order, entry.save_id), []).append(entry)
    ordered = []
    for _, same in sorted(by_save.items()):
        # A symlink such as `latest` does not count as another checkpoint. Among copies of one save,
        # the original sorts last.
        real = [entry for entry in same if not entry.alias] or same[:1]
        ordered += sorted(real, key=lambda entry: (-entry.tier, -len(entry.path), entry.path))
    for entry in sorted(ours, key=lambda entry: entry.save_id):
        if entry.head is None:
            # The manifest header is unreadable, so there is no sequence number. Sort by the save id
            # instead, which encodes when the save began.
            older = [i for i, other in enumerate(ordered) if other.save_id <= entry.save_id]
            unknown = entry.save_id == UNKNOWN_ID
            ordered.insert(len(ordered) if unknown else max(older, default=-1) + 1, entry)
    return ordered


def _merge(ours: list[RunEntry], others: list[RunEntry]) -> list[RunEntry]:
    """Combine keepstep's checkpoints and other tools' into one list, oldest first.

    Another tool's checkpoints count as older, as they are when a run has migrated to keepstep. The
    exception is when both their time and their step show that the other tool has continued the run
    since. The time alone could come from a wrong clock, and the step alone from a rollback.
    """
    last = next((entry.head for entry in reversed(ours) if entry.head), None)
    for index, entry in enumerate(others):
        head = entry.head
        if head and last and head.time > last.time and (head.step or 0) > (last.step or 0):
            return [*others[:index], *ours, *others[index:]]
    return [*others, *ours]
