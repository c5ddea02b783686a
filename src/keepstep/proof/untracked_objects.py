"""The check for a variable of the script that changes during training and is in no checkpoint."""

import contextlib
import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import xxhash

from keepstep.checks.base import Check
from keepstep.data.loader import ResumableLoader
from keepstep.graph import readonly, sample
from keepstep.graph.introspection import attributes_of
from keepstep.graph.readonly import ReadOnlyCapture
from keepstep.graph.sample import Sample
from keepstep.manifest import paths
from keepstep.proof import variables
from keepstep.proof.records import Unsaved
from keepstep.proof.variables import Tracked, Variable
from keepstep.runtime.warnings import WarningScope

_MOST_RECORDED = 200
_MOST_SHOWN = 6
_HELD_DEPTH = 3


@dataclass
class _Seen:
    """What has been seen of one variable. It keeps the value's sample, and never the value.

    Attributes:
        changed: The paths within the value that have changed.
        at_each_step: Whether it changed from the first step to the second, as the training
            environment does, and the one for evaluation does not.
        was_rebound: Whether the variable has been given another array.
        has_grown: Whether it has gained parts, as a dict of results by step does.
        is_copied: Whether the checkpoint has turned out to hold its values in another object.
    """

    leaves: dict[str, object]
    reference: "weakref.ref[object] | None"
    changed: frozenset[str] = frozenset()
    times: int = 1
    at_each_step: bool = False
    was_rebound: bool = False
    has_grown: bool = False
    is_copied: bool = False


class UntrackedObjectsCheck(Check):
    """Follows the script's variables, and warns once about each stateful one that is not saved.

    Args:
        warnings: The scope whose `harmless=` applies.
        slow: As for `sample.take`.

    Attributes:
        source: Finds the variables.
        advice: Returns a sentence with the code that makes a checkpoint save a variable.
        loaders: Returns the loaders whose positions are saved as a part of another object.
        warns: False inside a trainer, whose integration decides what is tracked.
        unsaved: The variables that the last save lacks.
    """

    def __init__(self, warnings: WarningScope, slow: set[str] | None) -> None:
        self.source: Callable[[Tracked | None], list[Variable]] = variables.of_script
        self.advice: Callable[[Variable], str] = advice_for
        self.loaders: Callable[[], Iterable[object]] = list
        self.warns = True
        self.unsaved: list[Unsaved] = []
        self._warnings, self._slow = warnings, slow
        self._seen: dict[str, _Seen] = {}
        self._changing_roots: set[tuple[str, str, str]] = set()
        self._found: dict[str, str] = {}

    def observe(self, *, is_second_step: bool) -> None:
        """Look at the variables at one of the first two steps, so that the first save can warn."""
        found = variables.search(self.source(None))
        for seen in self._update(found):
            seen.at_each_step = is_second_step and bool(seen.changed)

    def forget(self) -> None:
        """Start from scratch, since a restore has changed the values."""
        self._seen, self.unsaved = {}, []

    def digests(self, *, only_changing: bool = False) -> dict[str, str]:
        """Return a digest of each variable now, or of those that changed before the last save."""
        roots = self.source(None) if self._changing_roots or not only_changing else []
        found = variables.search(
            [root for root in roots if root.root in self._changing_roots or not only_changing]
        )
        if only_changing:
            keys = {one.key for one in self.unsaved if one.changes is not False}
            found = [variable for variable in found if variable.key in keys]
        samples = self._samples(found)
        return {variable.key: digest_of(samples[variable.key].leaves()) for variable in found}

    def entering_loop(self) -> list[str]:
        """Return the keys of the variables that no code touches between this call and the loop."""
        return [root.key for root in self.source(None) if root.enters_loop]

    def inspect(self, capture: ReadOnlyCapture) -> None:
        self.unsaved, self._changing_roots = [], set()
        with contextlib.suppress(Exception):  # A script's odd variable must not fail the save.
            tracked = Tracked(capture)
            found = variables.search(self.source(tracked), tracked)
            for variable, seen in zip(found, self._update(found), strict=True):
                self._judge(variable, seen, tracked)
            self.unsaved.sort(key=lambda one: (not one.matters, not one.changes))
            del self.unsaved[_MOST_RECORDED:]

    def report(self) -> None:
        found, self._found = self._found, {}

        def message(names: list[str]) -> str:
            lines = "".join(f"\n- {found[name]}" for name in names[:_MOST_SHOWN])
            return (
                "The script has state that changes during training and is in no checkpoint, so a "
                f"resumed run would lack it:{lines}\nThe first restart after adding something "
                f"needs partial=True. If the run does not depend on it, pass harmless={names!r} to "
                "the manager."
            )

        self._warnings.warn("untracked-object", message, paths=found, once=True)

    def _samples(self, found: list[Variable]) -> dict[str, Sample]:
        return sample.take_each({variable.key: variable.value for variable in found}, self._slow)

    def _update(self, found: list[Variable]) -> list[_Seen]:
        """Sample the variables, and record which have changed since they were last sampled."""
        samples, updated = self._samples(found), {}
        for variable in found:
            leaves, value = samples[variable.key].leaves(), variable.value
            reference = weakref.ref(value) if readonly.is_array(value) else None
            if (seen := self._seen.get(variable.key)) is None:
                seen = _Seen(leaves, reference)
            else:
                if changed := [k for k, v in leaves.items() if seen.leaves.get(k) != v]:
                    seen.changed = frozenset(changed)
                seen.has_grown |= not leaves.keys() <= seen.leaves.keys()
                seen.was_rebound |= seen.reference is not None and seen.reference() is not value
                seen.leaves, seen.reference, seen.times = leaves, reference, seen.times + 1
            updated[variable.key] = seen
        self._seen = updated
        return [updated[variable.key] for variable in found]

    def _loaders(self, tracked: Tracked) -> Iterator[object]:
        """Yield the loaders whose positions the save holds."""
        objects = (one.obj for one in tracked.capture.stateful_objects)
        yield from (obj for obj in objects if type(obj) is ResumableLoader)
        yield from self.loaders()

    def _judge(self, variable: Variable, seen: _Seen, tracked: Tracked) -> None:
        """Record a variable that the save lacks, and keep a warning for it if it deserves one."""
        is_stateless = variable.is_advancing and not seen.changed
        changes = is_stateless or bool(seen.changed) or (False if seen.times > 1 else None)
        if not is_stateless and _is_irrelevant(variable, seen, changes, self._loaders(tracked)):
            return
        named = _whole_of(variable, tracked)
        matters = bool(changes) and (variable.is_advancing or _is_state(variable, named, seen))
        if matters and not is_stateless and not seen.is_copied:
            seen.is_copied = _is_copied(seen, tracked.capture)
        # A script reads a copied array back by itself. If it fails to load an object, that shows.
        matters &= not (seen.is_copied and variable.kind == "arrays")
        named = named if matters else variable
        what = f"{type(named.value).__name__}, in {os.path.basename(named.root[0])}"
        digest, advice = "" if is_stateless else digest_of(seen.leaves), self.advice(named)
        self.unsaved.append(
            Unsaved(variable.key, named.name, named.kind, what, digest, advice, changes, matters)
        )
        self._changing_roots.update([variable.root] if changes is not False else [])
        # An array that is only written in place may be a buffer that each step fills anew.
        is_buffer = readonly.is_array(variable.value) and not (seen.was_rebound or variable.holder)
        if matters and self.warns and not (variable.is_audited or is_buffer or seen.is_copied):
            self._found[named.name] = f"{named.name} ({what}). {advice}"


def _is_irrelevant(
    variable: Variable, seen: _Seen, changes: bool | None, loaders: Iterable[object]
) -> bool:
    """Whether a variable cannot be the cause of a difference, or a tracked loader covers it."""
    is_rng = readonly.is_rng(variable.value)
    is_in_environment = variable.subject is not None and variable.subject.kind == "environment"
    if not seen.leaves or (changes is False and (is_rng or is_in_environment)):
        return True
    if not (is_rng or variable.kind == "loader"):
        return False
    return _is_held(variable.value, loaders)


def _whole_of(variable: Variable, tracked: Tracked) -> Variable:
    """Return the largest wholly untracked object that the variable is a part of, or itself."""
    whole, subject = variable, variable.subject
    while subject is not None and subject.key not in tracked.partly:
        # A model or an optimizer is tracked by itself, whichever object of the user's holds it.
        if subject.kind == "object" and variable.kind != "arrays":
            break
        whole, subject = subject, subject.subject
    return whole


def _is_state(variable: Variable, named: Variable, seen: _Seen) -> bool:
    """Whether a changing variable is very likely state that the run needs.

    A counter, a metric or a growing list of results is not, since scripts keep those for logging.
    """
    if named.kind in ("environment", "loader"):
        return seen.at_each_step and named.is_public
    if variable.subject is not None and variable.subject.kind != "object":
        # Of a partly tracked environment, only an RNG is certain to matter.
        return readonly.is_rng(variable.value) and seen.at_each_step and not variable.is_audited
    if variable.kind == "object":
        is_metric = any(base.__name__ == "Metric" for base in type(variable.value).__mro__)
        return variable.is_public and not is_metric
    if variable.kind != "arrays" or not variable.is_users:
        return False
    is_log = seen.has_grown and isinstance(variable.value, list | dict) and not variable.holder
    return not is_log and bool(variable.is_carried or variable.holder)


def _is_copied(seen: _Seen, capture: ReadOnlyCapture) -> bool:
    """Whether the save has the values that have changed, as it does in a copy of a state dict."""
    changed = {path: seen.leaves[path] for path in seen.changed if path in seen.leaves}
    if not changed:
        return False
    named_values = capture.named_numbers()
    numbers = {path: value for path, value in changed.items() if _number(value) is not None}
    if any((p.rpartition("/")[2], _number(v)) not in named_values for p, v in numbers.items()):
        return False
    wanted = {value for path, value in changed.items() if path not in numbers}
    return not wanted or wanted <= capture.array_samples


def _number(leaf: object) -> float | None:
    """Return the number that a leaf of a `Sample` stands for, or `None` if it is an array's."""
    if isinstance(leaf, int):
        return leaf
    if isinstance(leaf, str) and not leaf.startswith("#"):
        return int(leaf, 16) if "x" in leaf else float(leaf)
    return None


def _is_held(value: object, holders: Iterable[object]) -> bool:
    level: list[Any] = list(holders)
    for _ in range(_HELD_DEPTH):
        level = [part for holder in level for part in attributes_of(holder).values()]
        level += [item for part in level if type(part) in (list, tuple) for item in part[:8]]
        if any(part is value for part in level):
            return True
    return False


def holds_number(one: Unsaved, number: int) -> bool:
    """Whether a recorded variable was this integer at the save."""
    return one.digest == digest_of({paths.spell(one.key): number})


def digest_of(leaves: dict[str, object]) -> str:
    """Return a digest of the leaves of a `Sample`."""
    return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(leaves, order="sorted"))


def key_for(variable: Variable) -> str:
    """Return a name under which to track a variable."""
    return [word.strip("_") for word in re.findall(r"[^\W\d]\w*", variable.name)][-1] or "state"


def advice_for(variable: Variable) -> str:
    """Return a sentence with the code that makes a checkpoint save a variable."""
    name, cls, key = variable.name, type(variable.value), key_for(variable)
    if variable.kind == "loader" and cls is not ResumableLoader:
        if hasattr(cls, "__next__") and readonly.has_adapter(cls):
            return f"Add {key}={name} to the Checkpoint."
        loader = "loader" if hasattr(cls, "__next__") else name
        return (
            f"Add data=keepstep.ResumableLoader({loader}) to the Checkpoint, and take the batches "
            "from ckpt.data."
        )
    if variable.kind in ("environment", "object") and not readonly.has_adapter(cls):
        return f"Add {key}=keepstep.Attributes({name}) to the Checkpoint."
    if variable.kind in ("environment", "object", "loader"):
        return f"Add {key}={name} to the Checkpoint."
    if variable.holder is not None:
        owner, attribute = variable.holder
        return f'Add {key}=keepstep.Attributes({owner}, "{attribute}") to the Checkpoint.'
    return (
        f"Add {key}={name} to the Checkpoint, write ckpt.{key} = {name} before each save, and "
        f"{name} = ckpt.{key} after the restore."
    )
