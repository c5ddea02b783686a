"""Carrying out a plan. `verify` does all that can fail for the files' sake, and changes nothing."""

from collections import defaultdict
from collections.abc import Iterable

from keepstep.graph import registry
from keepstep.graph.adapter import (
    ArrayAdapter,
    Fill,
    HasViews,
    IncompatibleKeys,
    RefusedError,
    local_shards,
)
from keepstep.graph.walking import walking
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo
from keepstep.match import report
from keepstep.match.loading import Loading
from keepstep.match.plan import Fetch, InPlace, Plan, make, make_checked
from keepstep.runtime.errors import PartialRestoreError, listed


def verify(
    plan: Plan, arrays: list[ArrayInfo], fetch: Fetch, also: Iterable[int] = ()
) -> frozenset[int]:
    """Check the arrays that the plan fills in place, and `also` others, and make all new values.

    Returns:
        The arrays that have been checked.
    """
    checked = [*(fill.array for fill in _held_here(plan.fills, fetch)), *also]
    fetch.verify(checked)
    _read_fresh(plan, arrays, fetch)
    with walking():
        for value in (*(load.state for load in plan.loads), *(c.value for c in plan.changes)):
            make_checked(value)
    return frozenset(checked)


def apply(
    plan: Plan,
    arrays: list[ArrayInfo],
    fetch: Fetch,
    checked: frozenset[int],
    *,
    partial_ok: bool = False,
) -> IncompatibleKeys:
    """Change the live objects, after `verify`. Returns what opaque ones lacked or did not use."""
    loading = Loading(plan.loads)
    fetch.agree()
    leftovers = loading.run(partial_ok)
    try:
        # The user's code has now run for the last time before the fills.
        if plan.runs_user_code or plan.loads or plan.changes:
            _refresh(plan.fills)
        fills = _held_here(_without_repeats(plan.fills), fetch)
        fetch.agree()
    except BaseException as error:
        loading.roll_back(error)
        raise
    verified = checked.issuperset([fill.array for fill in fills])
    _change(plan, fills, arrays, fetch, verified)
    for warning in plan.warnings:
        warning.issue()
    return leftovers


def _refresh(fills: list[InPlace]) -> None:
    """Give each fill a view of where its array is now."""
    for fill in fills:
        before = fill.view
        try:
            if isinstance(fill.adapter, HasViews):
                now = fill.view = fill.adapter.refresh(fill.obj, before)
            else:
                now = fill.view = fill.adapter.view(fill.obj)
        except RefusedError as error:
            raise _changed_meanwhile(fill.path, str(error)) from None
        if now is before:
            continue
        if (now.dtype, now.shape) != (before.dtype, before.shape):
            specs = report.spec(before.dtype, before.shape), report.spec(now.dtype, now.shape)
            raise _changed_meanwhile(fill.path, "it was {} and is now {}".format(*specs))
        if now.fill is not Fill.IN_PLACE:
            raise _changed_meanwhile(fill.path, "it can no longer be written to")


def _without_repeats(fills: list[InPlace]) -> list[InPlace]:
    """The fills, with just one for memory that several objects still share."""
    return [f for f in fills if f.same_as is None or f.same_as.view.identity != f.view.identity]


def _changed_meanwhile(path: str, how: str) -> PartialRestoreError:
    return PartialRestoreError(
        f"Code that ran during the restore, such as a state_dict or load_state_dict, changed "
        f"{path!r}: {how}. The restore has changed nothing else. Restore the object that does "
        "this first, with a Checkpoint of its own."
    )


def _held_here(fills: list[InPlace], fetch: Fetch) -> list[InPlace]:
    """The fills, with one for each box held here in place of an array that is sharded."""
    held = []
    for fill in fills:
        shards = None if fill.view.memory is not None else local_shards(fill.adapter, fill.obj)
        if shards is None:
            held.append(fill)
        else:
            held += [_fill_of(part, fetch.window(fill.array, box)) for box, part in shards]
    return held


def _fill_of(obj: object, array: int) -> InPlace:
    adapter = registry.array_adapter(obj)
    return InPlace("", adapter, obj, array, adapter.view(obj))


def _targets(fills: list[InPlace], arrays: list[ArrayInfo]) -> list[tuple[int, Payload]]:
    """Where the bytes of each fill go, made ready for other threads."""
    indirect: dict[ArrayAdapter, list[InPlace]] = defaultdict(list)
    targets: list[tuple[int, Payload]] = []
    for fill in fills:
        view, dtype = fill.view, arrays[fill.array].dtype
        if view.memory is None or view.dtype != dtype:
            indirect[fill.adapter].append(fill)
        else:
            targets.append((fill.array, view.memory))
    for adapter, some in indirect.items():
        indices = [fill.array for fill in some]
        ways = adapter.targets([fill.obj for fill in some], [arrays[at].dtype for at in indices])
        targets += zip(indices, ways, strict=True)
    return targets


def _read_fresh(plan: Plan, arrays: list[ArrayInfo], fetch: Fetch) -> None:
    for new in plan.fresh:
        new.value = new.adapter.allocate(new.info, new.like, new.device)
    fills = _held_here([_fill_of(new.value, new.array) for new in plan.fresh], fetch)
    fetch.load(_targets(fills, arrays), verified=False)
    for new in plan.fresh:
        new.value = new.adapter.finish(new.value, new.info, new.like, new.device)


def _change(
    plan: Plan, fills: list[InPlace], arrays: list[ArrayInfo], fetch: Fetch, verified: bool
) -> None:
    """Take the steps that cannot be rolled back."""
    filled: dict[ArrayAdapter, list[object]] = defaultdict(list)
    for fill in plan.fills:
        filled[fill.adapter].append(fill.obj)
    done = 0
    try:
        try:
            fetch.load(_targets(fills, arrays), verified=verified)
        finally:
            for adapter, objs in filled.items():
                adapter.written(objs)
        for change in plan.changes:
            done += 1
            change.act(make(change.value))
    except BaseException as error:
        changed = [step.path for step in plan.loads] + [step.path for step in plan.fills]
        changed += [step.path for step in plan.changes[:done]]
        message = (
            f"These may have changed: {listed(list(dict.fromkeys(changed)), 20)}. "
            "Restore again before using them."
        )
        if not isinstance(error, Exception):
            error.add_note(f"keepstep was part of the way through a restore. {message}")
            raise
        raise PartialRestoreError(f"The restore failed part-way: {error} {message}") from error
