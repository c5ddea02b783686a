"""Matches objects that load their state whole, through `set_state`."""

import functools
import weakref
from functools import partial
from typing import Any
from urllib.parse import unquote

from keepstep.graph import live, optimizer_helpers
from keepstep.graph.adapter import (
    IncompatibleKeys,
    MayBeOptimizer,
    SavesInnerObjects,
    Scheduler,
    StateAdapter,
    wrapped_optimizers,
)
from keepstep.graph.registry import array_adapter, class_name
from keepstep.manifest import paths, ranks
from keepstep.manifest.saved import DONE, OPEN, Edge, Holds
from keepstep.manifest.schema import Node, NodeRef
from keepstep.match import inner_optimizers, mismatch, parameter_values
from keepstep.match.build import is_module_state
from keepstep.match.build_like import LikeBuilder, ModuleStateBuilder
from keepstep.match.build_optimizer_state import OptimizerStateBuilder
from keepstep.match.ledger import OptimizerPairing
from keepstep.match.match_state import MatchState, Visit
from keepstep.match.plan import Change, Derived, Load
from keepstep.match.schedulers import SchedulerState
from keepstep.runtime.warnings import DeferredWarning


def match(
    m: MatchState, visit: Visit, adapter: StateAdapter, obj: object, edge: Edge | None, path: str
) -> None:
    """Plan to load the state under the edge into an object."""
    entry = None if edge is None else m.graph.at(edge)
    node = m.graph.node(entry)
    if adapter.kind == "module" and (node is None or _fits(adapter, obj, node)):
        _match_module(m, visit, adapter, obj, edge, path)
    elif edge is None or node is None or type(entry) is not NodeRef:
        m.add_missing(path, adapter.signature(obj) or type(obj).__name__)
    elif not _fits(adapter, obj, node):
        m.add_mismatch(path, adapter.signature(obj) or type(obj).__name__, entry)
    else:
        if _is_split(m, node, path):
            m.claims.mark(edge, OPEN)
            m.restored.append(path)
        else:
            m.claim(edge, path)
        m.after_walk(lambda: _plan_load(m, visit, adapter, obj, entry.index, path))


def _is_split(m: MatchState, node: Node, path: str) -> bool:
    """Whether a saved state dict has the keys of several pipeline stages."""
    return ranks.SPLIT in (node.info or ()) or path in m.ledger.divided


def _claim_own_keys(m: MatchState, state: object, index: int) -> None:
    """Of a state dict that has the keys of several stages, take only the keys that `state` has.

    An empty live `state` shows nothing, and gets all keys.
    """
    added = paths.INNER_OPTIMIZERS, paths.PARAMETER_VALUES
    own = {*state, *added} if isinstance(state, dict) and state else None
    for position, key in enumerate(m.graph.nodes[index].keys or ()):
        if own is None or m.value(key) in own:
            m.claims.mark(Edge(index, position), DONE)
        else:
            m.reserved.add(Edge(index, position))


def match_inline(
    m: MatchState, visit: Visit, adapter: StateAdapter, obj: object, edge: Edge | None, path: str
) -> object:
    """Plan to load whatever the edge leads to into an `InlineState` object. Return the object."""

    def plan(edge: Edge) -> None:
        old = adapter.get_state(obj)
        m.plan.loads.append(
            Load(path, adapter, obj, LikeBuilder(m, visit).build(edge, old, path), old)
        )

    if edge is None:
        m.add_missing(path, "state")
    else:
        m.claim(edge, path)
        m.after_walk(partial(plan, edge))
    return obj


def _fits(adapter: StateAdapter, obj: object, node: Node) -> bool:
    """Whether a saved node has a type and signature that this object can load."""
    info = node.info or {}
    if adapter.name or "type" in info:
        same_type = info.get("type") == adapter.name
        return same_type and info.get("signature", "") == adapter.signature(obj)
    return node.keys is not None and node.kind != "optimizer"


def _match_module(
    m: MatchState, visit: Visit, adapter: StateAdapter, obj: object, edge: Edge | None, path: str
) -> None:
    old = adapter.get_state(obj)
    assert is_module_state(old)
    builder = ModuleStateBuilder(m, visit, old, path)
    if edge is None and not builder.has_moves:
        visit(old, None, path)  # This records each of its arrays as missing.
        return
    if edge is not None:
        m.claims.mark(edge, DONE)
    m.settled.append(path)

    def plan() -> None:
        state = builder.level(edge, old, path)
        loader = _Resizing(adapter, builder.resized) if builder.resized else adapter
        is_model = not m.kind.late and path in m.models
        m.plan.loads.append(Load(path, loader, obj, state, old, is_model))
        # A library may have derived values from the old weights, as torchao does its scales.
        for of_arrays, arrays in builder.filled.items():
            m.plan.changes.append(Change(path, of_arrays.written, arrays))

    m.after_walk(plan)


class _Resizing(StateAdapter):
    """Wraps a module's adapter, and resizes some arrays before the module loads its state."""

    def __init__(self, adapter: StateAdapter, arrays: dict[str, object]) -> None:
        self._adapter, self._arrays = adapter, arrays

    def get_state(self, obj: object) -> object:
        return self._adapter.get_state(obj)

    def set_state(self, obj: object, state: Any) -> IncompatibleKeys | None:
        for path, array in self._arrays.items():
            value = functools.reduce(lambda level, key: level[unquote(key)], path.split("/"), state)
            adapter = array_adapter(array)
            adapter.adopt(array, adapter.clone(value))
        return self._adapter.set_state(obj, state)


def _plan_load(
    m: MatchState, visit: Visit, adapter: StateAdapter, obj: object, index: int, path: str
) -> None:
    # Every rank makes exactly one call, since `state_dict` may run a collective.
    old, node = adapter.get_state(obj), m.graph.nodes[index]
    if isinstance(adapter, SavesInnerObjects):
        m.classes.owners.add(type(obj))
    saved_class = (node.info or {}).get("class")
    other = node.kind == "object" and saved_class not in (None, class_name(type(obj)))
    own_keys = set(node.keys or ()) - {*paths.ADDED, paths.PARAMETER_VALUES}
    if is_split := _is_split(m, node, path):
        _claim_own_keys(m, old, index)
    if other and not is_split and isinstance(old, dict) and set(old) != own_keys:
        m.plan.warnings.append(
            DeferredWarning(
                "class-changed",
                mismatch.other_class(path, type(obj).__name__, str(saved_class)),
                paths=[path],
            )
        )
    inner = wrapped_optimizers(adapter, obj, old)
    if is_split and inner and Holds.ARRAYS in live.holds(old, path):
        # The stages have moved, so an optimizer's position in its wrapper means nothing.
        inner_optimizers.leave_to_wrapper(m, inner, index, path)
    elif not inner_optimizers.match(m, visit, inner, index, path):
        inner_optimizers.check_not_sharded(m, old, index, path)
    params = adapter.parameters(obj) if isinstance(adapter, MayBeOptimizer) else []
    parameter_values.match_by_position(m, visit, params, index, path)
    builder = LikeBuilder(m, visit, transform=adapter.holds_user_arrays)
    if (classes := optimizer_helpers.classes_for(adapter, obj, old)) is not None:
        builder = OptimizerStateBuilder(m, visit, classes, node)
    state = builder.state(index, old, path)
    if isinstance(adapter, Scheduler) and adapter.optimizer_of(obj) is not None:
        scheduler = SchedulerState(adapter, weakref.ref(obj))
        m.schedulers.append(scheduler)
        state = Derived(lambda saved: scheduler.first_state(saved, old, _optimizers(m)), state)
        if m.kind.late:
            m.plan.changes.append(
                Change(path, lambda _: scheduler.reapply_settings(_optimizers(m)))
            )
    m.plan.loads.append(Load(path, adapter, obj, state, old))


def _optimizers(m: MatchState) -> dict[str, OptimizerPairing]:
    return m.ledger.optimizers | m.optimizers
