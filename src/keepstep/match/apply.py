"""Carrying out a plan: verify, load opaque objects, and only then change anything else."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

from keepstep.errors import CorruptError, MismatchError, PartialRestoreError, listed, warn
from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter, Leftovers
from keepstep.graph.digest import digest
from keepstep.graph.live import independent_copy
from keepstep.manifest import paths
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo
from keepstep.match.plan import MALFORMED, Fetch, InPlace, Load, Plan, make, make_checked


def apply(
    plan: Plan,
    arrays: list[ArrayInfo],
    fetch: Fetch,
    *,
    partial_ok: bool = False,
    pending: Iterable[int] = (),
) -> Leftovers:
    """Carry out the plan, and return what opaque objects lacked or had no use for."""
    fills = [part for fill in plan.fills for part in _held_here(fill, fetch)]
    fetch.verify([*(fill.array for fill in fills), *pending])
    _read_fresh(plan, arrays, fetch)
    for value in (*(load.state for load in plan.loads), *(c.value for c in plan.changes)):
        make_checked(value)
    fetch.agree()
    leftovers = _load_or_roll_back(plan.loads, partial_ok, fetch)
    _change(plan, fills, arrays, fetch)
    for message in plan.warnings:
        warn(message)
    return leftovers


def _held_here(fill: InPlace, fetch: Fetch) -> list[InPlace]:
    """The fill itself, or for an array that is spread over processes, one for each box held."""
    shards = None if fill.memory is not None else fill.adapter.shards(fill.obj)
    if shards is None:
        return [fill]
    return [_fill_of(fill.path, part, fetch.window(fill.array, box)) for box, part in shards]


def _fill_of(path: str, obj: Any, array: int) -> InPlace:
    adapter = registry.array_adapter(obj)
    view = adapter.view(obj)
    return InPlace(path, adapter, obj, array, view.memory, view.dtype)


def _targets(fills: list[InPlace], arrays: list[ArrayInfo]) -> list[tuple[int, Payload]]:
    """Where the bytes of each fill go, made ready for other threads."""
    indirect: dict[ArrayAdapter, list[Any]] = defaultdict(list)
    targets: list[tuple[int, Payload]] = []
    for fill in fills:
        dtype = arrays[fill.array].dtype
        if fill.memory is None or fill.dtype not in ("", dtype):
            indirect[fill.adapter].append(fill.obj)
            targets.append((fill.array, partial(fill.adapter.write, fill.obj, dtype)))
        else:
            targets.append((fill.array, fill.memory))
    for adapter, objs in indirect.items():
        adapter.prepare(objs)
    return targets


def _read_fresh(plan: Plan, arrays: list[ArrayInfo], fetch: Fetch) -> None:
    fills = []
    for new in plan.fresh:
        new.value = new.adapter.allocate(new.info, new.like, new.device)
        fills += _held_here(_fill_of("", new.value, new.array), fetch)
    fetch.load(_targets(fills, arrays), verified=False)
    for new in plan.fresh:
        new.value = new.adapter.finish(new.value, new.info, new.like, new.device)


def _load_or_roll_back(loads: list[Load], partial_ok: bool, fetch: Fetch) -> Leftovers:
    loads = sorted(loads, key=lambda load: load.adapter.generator)
    # A state often shares memory with its object, which loading would overwrite.
    backups = [independent_copy(load.old) for load in loads]
    leftovers = Leftovers([], [])
    for count, load in enumerate(loads, 1):
        try:
            left = load.adapter.set_state(load.obj, make(load.state))
            if isinstance(left, Leftovers) and any(left):
                _note_leftovers(load.path, left, leftovers, partial_ok)
        except BaseException as error:
            _roll_back(loads[:count], backups[:count], error)
            if load.adapter.name and isinstance(error, MALFORMED):
                raise CorruptError(
                    f"The saved state of {load.path!r} is not that of a {load.adapter.name} "
                    f"({error!r}). Nothing has changed."
                ) from error
            error.add_note(f"keepstep was restoring {load.path or 'the root'!r}. Nothing changed.")
            raise
    try:
        fetch.agree()
    except BaseException as error:
        _roll_back(loads, backups, error)
        raise
    return leftovers


def _note_leftovers(path: str, left: Leftovers, total: Leftovers, partial_ok: bool) -> None:
    missing, unused = ([paths.join(path, name) for name in names] for names in left)
    if not partial_ok:
        raise MismatchError(
            f"{path or 'The root'} loads its own state dict, and the saved one does not fit. "
            f"Not saved: {listed(missing) or 'nothing'}. Not used: {listed(unused) or 'nothing'}. "
            "Pass rename= for what has moved, or partial=True to restore the rest."
        )
    total.missing.extend(missing)
    total.unused.extend(unused)


def _roll_back(loads: list[Load], backups: list[Any], cause: BaseException) -> None:
    stuck = []
    for load, backup in zip(reversed(loads), reversed(backups), strict=True):
        try:
            load.adapter.set_state(load.obj, backup)
        except Exception:
            if not _has_state(load, backup):
                stuck.append(load.path)
    if stuck:
        raise PartialRestoreError(
            f"Restoring {loads[-1].path!r} failed ({cause!r}), and the old state could not be put "
            f"back into {listed(stuck)}. Nothing else has changed. Build those objects again."
        ) from cause


def _has_state(load: Load, state: Any) -> bool:
    """Whether an object that refuses every state has at least kept the one that it had."""
    try:
        return digest(load.adapter.get_state(load.obj)) == digest(state)
    except Exception:
        return False


def _change(plan: Plan, fills: list[InPlace], arrays: list[ArrayInfo], fetch: Fetch) -> None:
    filled: dict[ArrayAdapter, list[Any]] = defaultdict(list)
    for fill in plan.fills:
        filled[fill.adapter].append(fill.obj)
    done = 0
    try:
        try:
            fetch.load(_targets(fills, arrays), verified=True)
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
