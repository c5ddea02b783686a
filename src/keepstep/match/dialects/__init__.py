"""Rewrites other tools' checkpoints into keepstep's layout, which is all that the matcher knows.

Other tools save the same objects in other shapes: Orbax wraps an array in a dict, Flax turns a
tuple into a dict, and so on. Often only the live object shows what such a node means, so the
matcher passes each saved node through here just before it matches that node. Only the in-memory
graph changes, never a file.

To support another layout, write a `Rewrite` in a module named after the tool and list it below.
`orbax.unwrap_array` is an example that steps into a wrapper. The rewrites run in order, on every
checkpoint, so each must act only where the saved node could not fit the live object as it is.

`load`, `show` and `convert` have no live objects, and see the layout as it was saved. What can be
undone without a live object therefore belongs in the format's reader, in `formats/foreign/`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from keepstep.graph.adapter import (
    Adapter,
    CollectionAdapter,
    ContainerAdapter,
    OptimizerAdapter,
    PytreeLeaf,
    ReadsModelFiles,
    ReadsUntyped,
    SingleValue,
)
from keepstep.manifest.saved import Edge
from keepstep.match.dialects import flax, model_files, orbax, tensorflow, torch_distributed, untyped
from keepstep.match.match_state import MatchState

# Is given a live object, its adapter, its saved edge and its path. It may change what the edge
# leads to, and returns another edge if the object is to be matched with that one instead.
Rewrite = Callable[[MatchState, Any, object, Edge, str], Edge | None]

# Each rewrite, after the kind of adapter whose objects it applies to.
_REWRITES: tuple[tuple[type[Adapter], Rewrite], ...] = (
    (ReadsModelFiles, model_files.translate),
    (PytreeLeaf, orbax.unwrap_array),
    (ContainerAdapter, orbax.restore_empty_record),
    (CollectionAdapter, flax.restore_empty_tuple),
    (ContainerAdapter, untyped.restore_int_keys),
    (SingleValue, untyped.wrap_single_value),
    (ReadsUntyped, untyped.add_type),
)
# These run after all models have been matched, since they need to know the saved parameters.
_OPTIMIZER_REWRITES = (torch_distributed.rewrite_optimizer, tensorflow.rewrite_optimizer)
# The ways to find a child that was not saved under its own key.
_CHILD_LOOKUPS = (model_files.find_dotted_child, flax.find_numbered_child)


def rewrite(m: MatchState, adapter: Adapter, obj: object, edge: Edge, path: str) -> Edge:
    """Rewrite what was saved for a live object, and return the edge to match the object with."""
    cls: type = type(adapter)
    for step in _rewrites_for(cls):
        edge = step(m, adapter, obj, edge, path) or edge
    return edge


@cache
def _rewrites_for(cls: type) -> list[Rewrite]:
    return [step for kind, step in _REWRITES if issubclass(cls, kind)]


def rewrite_optimizer(m: MatchState, adapter: OptimizerAdapter, obj: object, edge: Edge) -> None:
    """Turn another tool's optimizer state into an optimizer node."""
    for step in _OPTIMIZER_REWRITES:
        step(m, adapter, obj, edge)


def find_child(m: MatchState, parent: Edge, node: int, key: object, segment: str) -> Edge | None:
    """Look for a live child that the saved node does not have under the child's own key."""
    found = (lookup(m, parent, node, key, segment) for lookup in _CHILD_LOOKUPS)
    return next((edge for edge in found if edge is not None), None)
