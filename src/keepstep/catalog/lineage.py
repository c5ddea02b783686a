"""Which run each checkpoint belongs to, which supersedes which, and which one a restart takes.

An *attempt* is the part of a run from one start or restore to the next. A checkpoint's `Lineage`
names its run and its attempt, and says which checkpoints that attempt had seen when it began. A
checkpoint's `order` is the sequence number in its manifest header (`Head`).

A checkpoint is *superseded* by the later saves of its own attempt, and by the saves of an attempt
that had seen it when it resumed. A run's *latest* checkpoints are those that nothing supersedes.
There is only one, unless the run has *forked*: two jobs continued it without seeing each other's
saves. A *decision* is a recorded rollback, or a recorded choice between the runs in a folder.

Nothing here does I/O. Unless a function says otherwise, the entries that it takes are checkpoints
that keepstep wrote, have a manifest header, and are sorted oldest first.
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

# The part of a checkpoint's name after the prefix. If a save's usual name is taken, the name gets
# the `-alt` tag.
NAME_ENDING = "(?:-alt[0-9a-f]{6})?-(?P<step>-?[0-9]+)"
_NAME = re.compile(f"(?P<prefix>.+?){NAME_ENDING}", re.DOTALL)
# A lineage lists at most this many attempts. `Lineage.seen_up_to` covers the older ones.
_MOST_ATTEMPTS = 32

Runs = dict[str, list[RunEntry]]
Decision = Literal["", "rollback", "choice"]


class AttemptRecord(Struct, frozen=True, omit_defaults=True):
    """The record in a run's history of how an attempt began.

    Attributes:
        time: When it was recorded, in seconds since the epoch.
        decision: Set if the attempt restored a different checkpoint than a restart would have.
            Restarts follow the decision until the checkpoints that it had seen are superseded.
        order: The decision's sequence number, which sorts it among the folder's saves and
            decisions.
        restored_name: The checkpoint that was restored. `lineage.resumed_from` has its id.
        restored_order: The sequence number of the restored checkpoint.
    """

    lineage: Lineage
    time: float
    decision: Decision = ""
    order: int = 0
    restored_name: str = ""
    restored_order: int = 0


Decisions = Sequence[AttemptRecord]


def head_of(entry: RunEntry) -> Head:
    """Return the manifest header of an entry that is known to have one."""
    assert entry.head is not None
    return entry.head


def lineage_of(entry: RunEntry) -> Lineage:
    """Return the `Lineage` in an entry's manifest header. The entry must have one."""
    own = head_of(entry).lineage
    assert own is not None
    return own


def series_of(name: str) -> str:
    """Return the part of a name that all checkpoints of one manager or one trainer share.

    That *series* is the prefix before the step, such as `ckpt` for `ckpt-10`. For a name of any
    other form it is the file extension, or the whole name if there is no extension.
    """
    found = _NAME.fullmatch(name)
    return found["prefix"] if found else os.path.splitext(name)[1] or name


def step_in(name: str) -> int | None:
    """Return the step in a name such as `ckpt-10`, or else `None`. A step may be negative."""
    return int(found["step"]) if (found := _NAME.fullmatch(name)) else None


def new_run(run_id: str | None = None) -> Lineage:
    """Return the lineage for the first attempt of a new run."""
    return Lineage(run_id or os.urandom(6).hex(), leases.new_id())


def resumed(
    run_id: str,
    restored: Head,
    seen: Iterable[Head],
    passed_over: dict[str, int],
    before: Lineage | None = None,
) -> Lineage:
    """Return the lineage of a new attempt that has restored the checkpoint `restored`.

    `seen` has the manifest headers of the run's checkpoints that the attempt knows about, all of
    which its saves will supersede. `passed_over` describes the other runs in the folder, in the
    form that `latest_orders_of_other_runs` returns. `before` is the previous attempt of the same
    live objects in this run, if there was one.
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
        # Only another library's checkpoint has the sequence number 0. Rolling back to one continues
        # that library's run, so the run no longer counts as having ignored it.
        began_beside=before.began_beside if before and restored.order else "",
    )


def latest_orders_of_other_runs(run_id: str, runs: Runs) -> dict[str, int]:
    """Return how far each run other than `run_id` has got, as `{attempt id: sequence number}`.

    The result has one item for each latest checkpoint of those runs. An attempt that continues
    `run_id` stores it as `Lineage.passed_over`, so that later restarts know which runs it rejected.
    """
    others = (entries for other, entries in runs.items() if other != run_id)
    latest = (head_of(entry) for entries in others for entry in latest_entries(entries))
    return {_attempt(head): head.order for head in latest}


def belongs_to(lineage: Lineage, entry: RunEntry) -> bool:
    """Whether an entry is known to belong to the run of `lineage`. Any entry may be passed."""
    if entry.head is None or not entry.ours:
        return False
    own = entry.head.lineage
    return _short_id(entry.head) in lineage.adopted if own is None else own.run == lineage.run


def supersedes(lineage: Lineage, entry: RunEntry) -> bool:
    """Whether the next save with this lineage supersedes an entry. Any entry may be passed."""
    if not belongs_to(lineage, entry):
        return False
    head = head_of(entry)
    if head.lineage is None or head.lineage.attempt == lineage.attempt:
        return True
    return head.order <= max(lineage.seen.get(head.lineage.attempt, 0), lineage.seen_up_to)


def by_run(entries: Sequence[RunEntry]) -> Runs:
    """Group checkpoints by run id. The run that was saved last comes last.

    A checkpoint may have no lineage, for example if no manager saved it. It then belongs to the run
    that has *adopted* it, which means that the run saw it when resuming. Those that no run has
    adopted form one run together. That run's id is derived from its newest checkpoint, so every
    process computes the same id.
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


def latest_entries(entries: Sequence[RunEntry]) -> list[RunEntry]:
    """Return the checkpoints of one run that no other supersedes, sorted by training progress."""
    newest = {head.lineage and head.lineage.attempt: e for e in entries if (head := head_of(e))}
    orders, up_to, adopted = _merged(filter(None, (head_of(e).lineage for e in newest.values())))

    def is_superseded(head: Head) -> bool:
        if head.lineage is None:
            return _short_id(head) in adopted
        return head.order <= max(orders.get(head.lineage.attempt, 0), up_to)

    found = [entry for entry in newest.values() if not is_superseded(head_of(entry))]
    return _by_progress(found or entries[-1:])  # Only edited manifests can supersede each other.


def decision_for(entries: Sequence[RunEntry], decisions: Decisions) -> AttemptRecord | None:
    """Return the latest decision that still applies to these checkpoints of one run, if any.

    A decision applies only if it was made after seeing every one of the checkpoints.
    """
    valid = (one for one in decisions if all(_overrules(one, entry) for entry in entries))
    return max(valid, key=lambda one: one.order, default=None)


def branch_ends(entries: Sequence[RunEntry], decisions: Decisions) -> list[RunEntry]:
    """Return the checkpoint to resume from on each branch of a run, sorted by training progress.

    That is the branch's latest checkpoint, or the checkpoint that the branch was rolled back to. A
    run has one branch unless it has forked. A restart takes the last item of the result.
    """
    ends: dict[str, RunEntry] = {}
    for end in latest_entries(entries):
        if (decision := decision_for([end], decisions)) is not None:
            seen = [entry for entry in entries if _overrules(decision, entry)]
            restored = [entry for entry in seen if entry.save_id == decision.lineage.resumed_from]
            earlier = [entry for entry in seen if head_of(entry).order < decision.restored_order]
            end = latest_entries(restored or earlier or seen)[-1]
        ends[end.save_id] = end
    return _by_progress(list(ends.values()))


def contenders(runs: Runs, decisions: Decisions) -> dict[str, RunEntry]:
    """Return the runs that a restart could continue, as `{run id: latest checkpoint}`.

    The first is the run that was saved last, unless another run was chosen over it. Any further
    runs have trained further than the first, and are sorted by progress. If the result has more
    than one run, the user has to choose.
    """
    latest_of = {run_id: latest_entries(entries)[-1] for run_id, entries in runs.items()}
    for decision in sorted(decisions, key=lambda one: -one.order) if len(runs) > 1 else ():
        chosen, others = decision.lineage.run, dict(runs)
        is_current = chosen in runs and decision_for(others.pop(chosen), [decision]) is not None
        if is_current and all(_had_skipped(decision.lineage, e) for e in others.values()):
            return {chosen: latest_of[chosen]}
    last_id, last = list((_not_skipped(latest_of, latest_of.values()) or latest_of).items())[-1]
    rivals = _not_skipped(latest_of, [last]).items()
    ahead = [(run, latest) for run, latest in rivals if _is_further_on(latest, last)]
    by_step = _have_steps(latest for _, latest in ahead)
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
    others = " and ".join(f"run {run_id} is at {latest.name}" for run_id, latest in ahead[-5:])
    raise KeepstepError(
        f"{folder} holds more than one run, and the one that was saved last is behind another: run "
        f"{last_id} is at {last.name}, and {others}. A script may have saved here without "
        f"resuming. Nothing has changed. To choose a run, pass run_id={ahead[-1][0]!r} or the "
        "other id to restore_or_initialize, or resume from a checkpoint by its path. To delete a "
        f"run, use `keepstep rm {folder} --run ID`."
    )


def unrestored_foreign_ahead(
    entries: Sequence[RunEntry], others: Iterable[RunEntry], decisions: Decisions
) -> RunEntry | None:
    """Return another library's checkpoint that a run did not restore and has not caught up with.

    For example, a folder holds another library's `checkpoint-900`, and a keepstep run starts there
    from scratch and reaches step 100. Resuming that run would silently lose training. The result is
    `None` if there is no such checkpoint, or if a restart has already chosen to continue this run.

    `entries` are the run's checkpoints, and `others` are the other library's.
    """
    latest, decision = latest_entries(entries)[-1], decision_for(entries, decisions)
    own = decision.lineage if decision else head_of(latest).lineage
    reached = _progress(latest, _have_steps([latest]))
    ignored = (entry for entry in others if own and entry.name == own.began_beside)
    return next((entry for entry in ignored if (head_of(entry).step or 0) > reached), None)


def no_such_run(folder: str, run_id: str, known: list[str]) -> NotFoundError:
    """Return the error for a run id that the user passed and that the folder does not have."""
    return NotFoundError(
        f"{folder} has no checkpoint of a run with the id {run_id!r}. Nothing has changed. The "
        f"runs there are: {listed(known) or 'none'}. Check the id, and that the folder is mounted."
    )


def _overrules(decision: AttemptRecord, entry: RunEntry) -> bool:
    """Whether a decision was made after seeing a checkpoint, and so takes precedence over it.

    That is never true of the checkpoints that the decision's own attempt went on to save.
    """
    own = decision.lineage
    return _attempt(head_of(entry)) != own.attempt and supersedes(own, entry)


def _not_skipped(latest_of: dict[str, RunEntry], by: Iterable[RunEntry]) -> dict[str, RunEntry]:
    """Filter `latest_of`, which maps run ids to their latest checkpoints.

    A run is dropped if the attempt that wrote any checkpoint in `by` had rejected it.
    """
    lineages = filter(None, (head_of(entry).lineage for entry in by))
    skipped = {attempt for lineage in lineages for attempt in lineage.passed_over}
    return {run: last for run, last in latest_of.items() if _attempt(head_of(last)) not in skipped}


def _had_skipped(lineage: Lineage, entries: Sequence[RunEntry]) -> bool:
    """Whether `lineage` rejected the run of `entries`, and that run has not saved since."""
    heads = map(head_of, latest_entries(entries))
    return all(head.order <= lineage.passed_over.get(_attempt(head), -1) for head in heads)


def _merged(lineages: Iterable[Lineage]) -> tuple[dict[str, int], int, set[str]]:
    """Combine what several attempts had seen. Returns `(seen, seen_up_to, adopted)`."""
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
    """Whether all entries have real training steps, by which their progress can be compared.

    A save without a step is numbered after the highest so far, which says nothing about progress.
    """
    return all(head.step is not None and not head.auto_numbered for head in map(head_of, entries))


def _progress(entry: RunEntry, by_step: bool) -> int:
    """Return how far training had got: the step if `by_step`, and otherwise the save counter."""
    head = head_of(entry)
    return head.step if by_step and head.step is not None else head.save_counter


def _attempt(head: Head) -> str:
    """Return the id of a checkpoint's attempt, or its short save id if it has no lineage."""
    return _short_id(head) if head.lineage is None else head.lineage.attempt


def _short_id(head: Head) -> str:
    """Return the second half of a save id, the form in which `Lineage.adopted` stores it."""
    return head.save_id[12:]
