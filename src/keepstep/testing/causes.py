"""Finding the likely reason why a resumed run differs from an uninterrupted one."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from keepstep import ResumableLoader, UnsupportedError, list_objects
from keepstep.checks.untracked_state.check import UntrackedStateCheck, remedy
from keepstep.graph import registry
from keepstep.graph.adapter import RandomGenerator, Scheduler
from keepstep.graph.digest import digest
from keepstep.graph.introspection import attributes_of
from keepstep.graph.readonly import ReadOnlyCapture
from keepstep.runtime.errors import listed

UNREPEATABLE = (
    "No checkpoint was involved. Seed every RNG in build, have build create everything "
    "that step changes, and use deterministic operations."
)
INCOMPLETE_LOAD = (
    "those paths are wrong straight after the restore, so a load_state_dict skips them."
)
_GLOBAL = "step draws from a global random generator. Track rng=keepstep.RandomState()."
_SCHEDULER = "a scheduler, or other code that sets the learning rate, is not tracked."
_UNKNOWN = (
    "something that step uses is not tracked: most often the position in a data loader (wrap it "
    "in keepstep.ResumableLoader), a random generator, a counter, or a plain attribute of a module."
)

# The first step at which two runs differ, and the paths that differ there.
Difference = tuple[int, list[str]]


class Untracked(NamedTuple):
    """An object that the step function can reach, but that the checkpoint does not track.

    `state` is a digest of the object's state, or `None` if keepstep cannot read that state.
    """

    advice: str
    state: dict[str, str] | None

    def differs_from(self, other: "Untracked | None") -> bool:
        """Whether the object's state may differ from that of its counterpart in the other run."""
        return self.state is None or other is None or self.state != other.state


def parts(holder: object) -> dict[str, object]:
    """Return an object's items or attributes, keyed by their Python syntax, such as `[0]`."""
    if isinstance(holder, dict):
        return {f"[{key!r}]": value for key, value in holder.items()}
    if isinstance(holder, tuple | list):
        return {f"[{index}]": value for index, value in enumerate(holder)}
    return {f".{name}": value for name, value in attributes_of(holder).items()}


def untracked(built: object, step: object, checkpoint: object) -> dict[str, Untracked]:
    """Find the untracked stateful objects that `build` returned or that `step` closes over."""
    objects = list_objects(checkpoint).values()
    tracked = {id(checkpoint), *map(id, objects)}
    tracked |= {id(obj.iterable) for obj in objects if isinstance(obj, ResumableLoader)}
    found = {}
    for name, obj in _reachable(built, step):
        if id(obj) not in tracked and (entry := _describe(name, obj)) is not None:
            found[name] = entry
    return found


def _reachable(built: object, step: object) -> Iterator[tuple[str, object]]:
    """Yield the objects that `build` returned or that `step` closes over, each with a name."""
    roots = {"build()": built}
    names = getattr(getattr(step, "__code__", None), "co_freevars", ())
    for name, cell in zip(names, getattr(step, "__closure__", None) or (), strict=False):
        with contextlib.suppress(ValueError):  # The variable has not been assigned.
            roots[name] = cell.cell_contents
    for name, root in roots.items():
        plain = isinstance(root, dict | tuple | list) or (root is built and not _stateful(root))
        if plain:
            yield from ((name + suffix, part) for suffix, part in parts(root).items())
        else:
            yield name, root


def _stateful(obj: object) -> bool:
    return registry.adapter_for_class(type(obj)).stateful


def _describe(name: str, obj: object) -> Untracked | None:
    """Return advice and a state digest for an untracked object, or `None` to ignore it."""
    what = f"{name}, a {type(obj).__name__},"
    try:
        state = digest(obj)
    except UnsupportedError:
        if not hasattr(obj, "__iter__") or (
            hasattr(obj, "__getitem__") and hasattr(obj, "__len__")
        ):
            return None
        advice = "Track a keepstep.ResumableLoader around the loader, and take batches from that."
        return Untracked(
            f"{what} may be a data loader whose position is not tracked. {advice}", None
        )
    adapter, obj = registry.resolve(obj, name)
    kind = "data loader" if isinstance(obj, ResumableLoader) else "value"
    if isinstance(adapter, RandomGenerator):
        kind = "random generator"
    elif isinstance(adapter, Scheduler) and adapter.optimizer_of(obj) is not None:
        kind = "scheduler"
    return Untracked(f"{what} is a {kind} that changes and is not tracked. Add it.", state)


def inspect_state(check: UntrackedStateCheck, checkpoint: object) -> None:
    """Run the untracked-state check on all objects of a checkpoint."""
    check.inspect_all(ReadOnlyCapture.of(checkpoint))


def unsaved(check: UntrackedStateCheck) -> list[str]:
    """Return a message about the unsaved attributes that the check has found, if there are any."""
    paths = list(dict.fromkeys(attribute.path for attribute in check.found))
    if not paths:
        return []
    return [f"these change and are in no checkpoint: {listed(paths)}. {remedy(check.found)}"]


def explain(
    with_rng_state: Difference | None,
    lost_rng_state: bool,
    changed: list[Untracked],
    audited: list[str],
) -> list[str]:
    """Return the likely causes of an inexact resume, as messages.

    `with_rng_state` is the first difference in a second resume, which also restored the global RNG
    state, or `None` if that resume was exact. `lost_rng_state` is whether the checkpoint failed to
    restore that state. `changed` lists the untracked objects that may differ after the restore, and
    `audited` has the messages about attributes that change and are not saved.
    """
    if with_rng_state is None:
        return [_GLOBAL]
    reasons = [*(entry.advice for entry in changed), *audited]
    if not reasons and any("param_groups" in path for path in with_rng_state[1]):
        reasons.append(_SCHEDULER)
    return [*(reasons or [_UNKNOWN]), *[_GLOBAL] * lost_rng_state]
