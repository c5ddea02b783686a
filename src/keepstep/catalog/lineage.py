"""Which run each checkpoint belongs to, which supersedes which, and which one a restart takes.

A checkpoint is *superseded* by the later saves of its own attempt, and by the saves of an attempt
that had seen it when it resumed. A run's *tips* are the checkpoints that nothing supersedes.

Nothing here touches a file. Entries are keepstep's own, have a head, and come oldest first.
"""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from keepstep.formats import leases
from keepstep.formats.entries import RunEntry
from keepstep.manifest.schema import Head, Lineage
from keepstep.runtime.errors import KeepstepError, NotFoundError, listed

# What follows the prefix in a checkpoint's name. A save whose usual name is taken gets the tag.
NAME_ENDING = "(?:-alt[0-9a-f]{6})?-(?P<step>-?[0-9]+)"
_NAME = re.compile(f"(?P<prefix>.+?){NAME_ENDING}", re.DOTALL)
# A lineage lists this many attempts. It covers older ones with a single number.
_MOST_ATTEMPTS = 32

Runs = dict[str, list[RunEntry]]
Decision = Literal["", "rollback", "choice"]


class AttemptRecord(Struct, frozen=True, omit_defaults=True):
    """How an attempt began, as the run's history has it.

    Attributes:
        time: When it was recorded, in seconds since the epoch.
        decision: Set if the attempt restored another checkpoint than a restart would have. Restarts
            follow it until the checkpoints that it had seen are superseded.
        order: Where the decision comes among the folder's saves and other decisions.
        restored_name: The checkpoint that was restored. `lineage.resumed_from` has its id.
        restored_order: That checkpoint's order.
    """

    lineage: Lineage
    time: float
    decision: Decision = ""
    order: int = 0
    restored_name: str = ""
    restored_order: int = 0


Decisions = Sequence[AttemptRecord]


def head_of(entry: RunEntry) -> Head:
    """The head of an entry that is known to have one."""
    assert entry.head is not None
    return entry.head


def lineage_of(entry: RunEntry) -> Lineage:
    """The lineage of an entry that is known to have one."""
    own = head_of(entry).lineage
    assert own is not None
    return own


def series_of(name: str) -> str:
    """What the names of one manager's or one trainer's checkpoints have in common."""
    found = _NAME.fullmatch(name)
    return found["prefix"] if found else os.path.splitext(name)[1] or name


def step_in(name: str) -> int | None:
    """The step in the name of a manager's checkpoint, which may be negative."""
    return int(found["step"]) if (found := _NAME.fullmatch(name)) else None


def new_run(run_id: str | None = None) -> Lineage:
    """The lineage of objects that begin a run."""
    return Lineage(run_id or os.urandom(6).hex(), leases.new_id())


def resumed(
    run_id: str,
    restored: Head,
    seen: Iterable[Head],
    passed_over: dict[str, int],
    before: Lineage | None = None,
) -> Lineage:
    """The lineage of a new attempt that has restored a checkpoint, and seen some of its run's.

    `before` is the attempt that the same objects were making at the run until now.
    """
    heads = list(seen)
    orders, up_to, _ = _merged(filter(None, [before, *(head.lineage for head in heads)]))
    for head in heads:
        if head.lineage is not None:
            orders[head.lineage.attempt] = max(orders.get(head.lineage.attempt, 0), head.order)
    adopted = frozenset(_short_id(head) for head in heads if head.lineage is None)
    newest_first = sorted(orders.items(), key=lambda item: -item[1])
    return Lineage(
        run_id,
        leases.new_id(),
        restored.save_id,
        dict(newest_first[:_MOST_ATTEMPTS]),
        max([up_to, *(order for _, order in newest_first[_MOST_ATTEMPTS:])]),
        adopted | before.adopted if before else adopted,
        passed_over,
        # Another library's checkpoints have no order. A rollback to one continues that run.
        began_beside=before.began_beside if before and restored.order else "",
    )


def others_than(run_id: str, runs: Runs) -> dict[str, int]:
    """The `passed_over` of an attempt that has chosen one of some runs."""
    others = (entries for other, entries in runs.items() if other != run_id)
    return {_attempt(head_of(tip)): head_of(tip).order for one in others for tip in tips(one)}


def belongs_to(lineage: Lineage, entry: RunEntry) -> bool:
    """Whether any entry is known to be a checkpoint of a lineage's run."""
    if entry.head is None or not entry.ours:
        return False
    own = entry.head.lineage
    return _short_id(entry.head) in lineage.adopted if own is None else own.run == lineage.run


def supersedes(lineage: Lineage, entry: RunEntry) -> bool:
    """Whether the next save with a lineage supersedes an entry of any kind."""
    if not belongs_to(lineage, entry):
        return False
    head = head_of(entry)
    if head.lineage is None or head.lineage.attempt == lineage.attempt:
        return True
    return head.order <= max(lineage.seen.get(head.lineage.attempt, 0), lineage.seen_up_to)


def by_run(entries: Sequence[RunEntry]) -> Runs:
    """Checkpoints by the id of their run. The run that was saved last comes last.

    Those without a lineage belong to the run that has adopted them, and otherwise form one run. Its
    id comes from the newest, so that it is the same for every process that looks.
    """
    heads = [*map(head_of, entries)]
    lineages = {head.lineage.attempt: head.lineage for head in heads if head.lineage}
    adopters = {short: one.run for one in lineages.values() for short in one.adopted}
    ids = [head.lineage.run if head.lineage else adopters.get(_short_id(head)) for head in heads]
    orphans = [_short_id(head) for head, run_id in zip(heads, ids, strict=True) if run_id is None]
    runs: Runs = {}
    for entry, known in zip(entries, ids, strict=True):
        run_id = orphans[-1] if known is None else known
        runs[run_id] = runs.pop(run_id, [])
        runs[run_id].append(entry)
    return runs


def tips(entries: Sequence[RunEntry]) -> list[RunEntry]:
    """Of one run's checkpoints, those that no other supersedes. The one furthest on comes last."""
    newest = {head.lineage and head.lineage.attempt: e for e in entries if (head := head_of(e))}
    orders, up_to, adopted = _merged(filter(None, (head_of(e).lineage for e in newest.values())))

    def is_superseded(head: Head) -> bool:
        if head.lineage is None:
            return _short_id(head) in adopted
        return head.order <= max(orders.get(head.lineage.attempt, 0), up_to)

    found = [entry for entry in newest.values() if not is_superseded(head_of(entry))]
    return _by_progress(found or entries[-1:])  # Only edited manifests can supersede each other.


def decision_for(entries: Sequence[RunEntry], decisions: Decisions) -> AttemptRecord | None:
    """The latest decision that had seen all of some checkpoints of one run."""
    valid = (one for one in decisions if all(_overrules(one, entry) for entry in entries))
    return max(valid, key=lambda one: one.order, default=None)


def branch_ends(entries: Sequence[RunEntry], decisions: Decisions) -> list[RunEntry]:
    """One run's tips, or what a rollback from a tip went back to. A restart takes the last."""
    ends: dict[str, RunEntry] = {}
    for end in tips(entries):
        if (decision := decision_for([end], decisions)) is not None:
            seen = [entry for entry in entries if _overrules(decision, entry)]
            restored = [entry for entry in seen if entry.save_id == decision.lineage.resumed_from]
            earlier = [entry for entry in seen if head_of(entry).order < decision.restored_order]
            end = tips(restored or earlier or seen)[-1]
        ends[end.save_id] = end
    return _by_progress(list(ends.values()))


def contenders(runs: Runs, decisions: Decisions) -> dict[str, RunEntry]:
    """The runs that a restart could mean, each with its tip. Several need the user's choice.

    The first is the run that was saved last, unless another has been chosen over it. Any others are
    further on than that one, and the furthest comes last.
    """
    tip_of = {run_id: tips(entries)[-1] for run_id, entries in runs.items()}
    for decision in sorted(decisions, key=lambda one: -one.order) if len(runs) > 1 else ():
        chosen, others = decision.lineage.run, dict(runs)
        is_current = chosen in runs and decision_for(others.pop(chosen), [decision]) is not None
        if is_current and all(_had_passed_over(decision.lineage, e) for e in others.values()):
            return {chosen: tip_of[chosen]}
    last_id, last = list((_not_passed_over(tip_of, tip_of.values()) or tip_of).items())[-1]
    rivals = _not_passed_over(tip_of, [last]).items()
    ahead = [(run, tip) for run, tip in rivals if _is_further_on(tip, last)]
    by_step = _have_steps(tip for _, tip in ahead)
    return dict([(last_id, last), *sorted(ahead, key=lambda pair: _progress(pair[1], by_step))])


def choose(folder: str, runs: Runs, decisions: Decisions) -> str:
    """The id of the run that a restart takes.

    Raises:
        KeepstepError: The run that was saved last is behind another.
    """
    found = contenders(runs, decisions)
    (last_id, last), *ahead = found.items()
    if not ahead:
        return last_id
    others = " and ".join(f"run {run_id} is at {tip.name}" for run_id, tip in ahead[-5:])
    raise KeepstepError(
        f"{folder} holds more than one run, and the one that was saved last is behind another: run "
        f"{last_id} is at {last.name}, and {others}. A script may have saved here without "
        f"resuming. Nothing has changed. To choose a run, pass run_id={ahead[-1][0]!r} or the "
        "other id to restore_or_initialize, or resume from a checkpoint by its path. To delete a "
        f"run, use `keepstep rm {folder} --run ID`."
    )


def ignored_though_ahead(
    entries: Sequence[RunEntry], others: Iterable[RunEntry], decisions: Decisions
) -> RunEntry | None:
    """Of another library's checkpoints, one that a run began beside and has not yet reached."""
    tip, decision = tips(entries)[-1], decision_for(entries, decisions)
    own = decision.lineage if decision else head_of(tip).lineage
    reached = _progress(tip, _have_steps([tip]))
    ignored = (entry for entry in others if own and entry.name == own.began_beside)
    return next((entry for entry in ignored if (head_of(entry).step or 0) > reached), None)


def no_such_run(folder: str, run_id: str, known: list[str]) -> NotFoundError:
    """The error for an id that the user has given."""
    return NotFoundError(
        f"{folder} has no checkpoint of a run with the id {run_id!r}. Nothing has changed. The "
        f"runs there are: {listed(known) or 'none'}. Check the id, and that the folder is mounted."
    )


def _overrules(decision: AttemptRecord, entry: RunEntry) -> bool:
    """Whether a checkpoint was there when a decision was made, unlike that attempt's own saves."""
    own = decision.lineage
    return _attempt(head_of(entry)) != own.attempt and supersedes(own, entry)


def _not_passed_over(tip_of: dict[str, RunEntry], by: Iterable[RunEntry]) -> dict[str, RunEntry]:
    """The runs, each with its tip, over which the writers of some checkpoints were not chosen."""
    lineages = filter(None, (head_of(entry).lineage for entry in by))
    rejected = {attempt for lineage in lineages for attempt in lineage.passed_over}
    return {run: tip for run, tip in tip_of.items() if _attempt(head_of(tip)) not in rejected}


def _had_passed_over(lineage: Lineage, entries: Sequence[RunEntry]) -> bool:
    """Whether an attempt was chosen over another run as that run is now."""
    heads = map(head_of, tips(entries))
    return all(head.order <= lineage.passed_over.get(_attempt(head), -1) for head in heads)


def _merged(lineages: Iterable[Lineage]) -> tuple[dict[str, int], int, set[str]]:
    """All that some attempts have seen between them: their `seen`, `seen_up_to` and `adopted`."""
    orders: dict[str, int] = {}
    up_to, adopted = 0, set[str]()
    for lineage in {one.attempt: one for one in lineages}.values():
        for attempt, order in lineage.seen.items():
            orders[attempt] = max(orders.get(attempt, 0), order)
        up_to = max(up_to, lineage.seen_up_to)
        adopted |= lineage.adopted
    return orders, up_to, adopted


def _by_progress(entries: Sequence[RunEntry]) -> list[RunEntry]:
    by_step = _have_steps(entries)
    return sorted(entries, key=lambda entry: (_progress(entry, by_step), head_of(entry).order))


def _is_further_on(entry: RunEntry, other: RunEntry) -> bool:
    by_step = _have_steps([entry, other])
    return _progress(entry, by_step) > _progress(other, by_step)


def _have_steps(entries: Iterable[RunEntry]) -> bool:
    """Whether their steps count training. A stray save without one gets the highest number."""
    return all(head.step is not None and not head.auto_numbered for head in map(head_of, entries))


def _progress(entry: RunEntry, by_step: bool) -> int:
    head = head_of(entry)
    return head.step if by_step and head.step is not None else head.save_counter


def _attempt(head: Head) -> str:
    return _short_id(head) if head.lineage is None else head.lineage.attempt


def _short_id(head: Head) -> str:
    return head.save_id[12:]
