"""Undoes an initializer that runs just after a weight was restored.

In `self.head = Linear(...)` followed by `init.zeros_(self.head.weight)`, attaching the layer
restores it, and the second line overwrites it. Had the model been built before the restore, the
saved values would have won. So such weights are checked once more, before their first use.
"""

import weakref
from collections.abc import Set
from typing import NamedTuple

from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter, Trainable
from keepstep.graph.digest import digest
from keepstep.manifest.saved import SavedGraph
from keepstep.match.apply import apply, verify
from keepstep.match.plan import Fetch, InPlace, Plan
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import warn


class _Weight(NamedTuple):
    ref: "weakref.ref[object]"
    path: str
    array: int
    digest: dict[str, str]


class Provisional:
    """Watches newly restored weights until their first use, in case they are reinitialized."""

    def __init__(self, graph: SavedGraph, fetch: Fetch) -> None:
        self._graph, self._fetch = graph, fetch
        self._weights: list[_Weight] = []

    def __bool__(self) -> bool:
        return bool(self._weights)

    def add(self, weights: list[tuple[object, str, int]]) -> None:
        """Remember restored weights, each with its path and the index of its saved array."""
        self._weights += [
            _Weight(weakref.ref(w), path, array, digest(w)) for w, path, array in weights
        ]

    def confirm(self, stepping: bool, within: Set[int] | None) -> None:
        """Restore again any weight that was overwritten, and stop watching the checked weights.

        Args:
            stepping: Whether an optimizer is about to step.
            within: If given, only the weights with these `id`s are checked.
        """
        weights = [w for w in self._weights if within is None or id(w.ref()) in within]
        self._weights = [w for w in self._weights if not (within is None or id(w.ref()) in within)]
        plan, arrays = Plan(), self._graph.arrays
        for ref, path, array, before in weights:
            adapter, obj = registry.resolve(ref(), path)
            if not isinstance(adapter, ArrayAdapter):
                continue
            view, info = adapter.view(obj), arrays[array]
            converted = not before[""].startswith(f"{view.dtype}{list(info.shape)} ")
            # With a gradient and no optimizer about to step, a change may be training.
            trained = isinstance(adapter, Trainable) and adapter.has_gradient(obj) and not stepping
            if not (converted or trained or view.shape != info.shape) and digest(obj) != before:
                plan.fills.append(InPlace(path, adapter, obj, array, view))
        if plan.fills:
            apply(plan, arrays, self._fetch, verify(plan, arrays, self._fetch))
            warn(
                "reinitialized",
                lambda paths: (
                    f"These were initialised after they were attached and restored, and have their "
                    f"saved values again: {listed(paths)}. Anything "
                    "computed from them in between is wrong. Initialise first, then attach."
                ),
                paths=[fill.path for fill in plan.fills],
            )
