"""Carries out a restore plan in two steps.

`verify` does everything that can fail because of the files, and changes no live object. `apply`
then changes the objects.
"""

from collections import defaultdict
from collections.abc import Iterable

from keepstep.graph import registry
from keepstep.graph.adapter import (
    ArrayAdapter,
    Fill,
    HasViews,
    IncompatibleKeys,
    RefusedError,
    Scheduler,
    local_shards,
)
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo
from keepstep.match import mismatch
from keepstep.match.load_states import StateLoader
from keepstep.match.plan import Fetch, InPlace, Plan, make, make_checked
from keepstep.runtime.errors import PartialRestoreError, listed
from keepstep.runtime.walking import walking


def verify(
    plan: Plan, arrays: list[ArrayInfo], fetch: Fetch, also: Iterable[int] = ()
) -> frozenset[int]:
    """Verify the saved arrays that are filled in place, and build all new values.

    `also` lists more saved arrays to verify.

    Returns:
        The arrays that have been checked.
    """
    checked = [*(fill.array for fill in _local_fills(plan.fills, fetch)), *also]
    fetch.verify(checked)
    _read_new_arrays(plan, arrays, fetch)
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
    """Change the live objects. Call `verify` first.

    Returns the keys that `load_state_dict` calls reported as missing or unused.
    """
    loading = StateLoader(plan.loads)
    adapters = [load.adapter for load in plan.loads if not isinstance(load.adapter, Scheduler)]
    has_user_loads = any(adapter.holds_user_arrays for adapter in adapters)
    with registry.around_restore([fill.obj for fill in plan.fills], has_user_loads):
        fetch.agree()
        incompatible = loading.run(partial_ok)
        try:
            # No more user code runs between here and the fills.
            if plan.runs_user_code or plan.loads or plan.changes:
                _refresh(plan.fills)
            fills = _local_fills(_without_repeats(plan.fills), fetch)
            fetch.agree()
        except BaseException as error:
            loading.roll_back(error)
            raise
        verified = checked.issuperset([fill.array for fill in fills])
        _change(plan, fills, arrays, fetch, verified)
    for warning in plan.warnings:
        warning.issue()
    return incompatible


def _refresh(fills: list[InPlace]) -> None:
    """Describe each target array again, since user code may have moved its memory."""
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
            specs = mismatch.spec(before.dtype, before.shape), mismatch.spec(now.dtype, now.shape)
            raise _changed_meanwhile(fill.path, "it was {} and is now {}".format(*specs))
        if now.fill is not Fill.IN_PLACE:
            raise _changed_meanwhile(fill.path, "it can no longer be written to")


def _without_repeats(fills: list[InPlace]) -> list[InPlace]:
    """Keep only one of the fills that write to the same memory."""
    return [f for f in fills if f.same_as is None or f.same_as.view.identity != f.view.identity]


def _changed_meanwhile(path: str, how: str) -> PartialRestoreError:
    return PartialRestoreError(
        f"Code that ran during the restore, such as a state_dict or load_state_dict, changed "
        f"{path!r}: {how}. The restore has changed nothing else. Restore the object that does "
        "this first, with a Checkpoint of its own."
    )


def _local_fills(fills: list[InPlace], fetch: Fetch) -> list[InPlace]:
    """Replace the fill of each sharded array with one fill for each local shard."""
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
    """Return the index of each saved array with the memory or function that receives its bytes."""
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


def _read_new_arrays(plan: Plan, arrays: list[ArrayInfo], fetch: Fetch) -> None:
    for new in plan.new_arrays:
        new.value = new.adapter.allocate(new.info, new.like, new.device)
    fills = _local_fills([_fill_of(new.value, new.array) for new in plan.new_arrays], fetch)
    fetch.load(_targets(fills, arrays), verified=False)
    for new in plan.new_arrays:
        new.value = new.adapter.finish(new.value, new.info, new.like, new.device)


def _change(
    plan: Plan, fills: list[InPlace], arrays: list[ArrayInfo], fetch: Fetch, verified: bool
) -> None:
    """Fill the arrays and set the values. These steps cannot be rolled back."""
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
