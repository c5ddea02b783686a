"""Matching opaque objects, which are handed their saved state whole."""

from functools import partial
from typing import TYPE_CHECKING, Any

from keepstep.graph import report
from keepstep.graph.adapter import OptimizerAdapter, StateAdapter
from keepstep.graph.build import is_level
from keepstep.graph.build_like import LikeBuilder, ModuleStateBuilder
from keepstep.graph.ledger import Settled
from keepstep.graph.live import independent_copy
from keepstep.graph.plan import Change, Derived, Load
from keepstep.graph.registry import class_name, resolve
from keepstep.manifest.saved import DONE, Edge
from keepstep.manifest.schema import Node, NodeRef

if TYPE_CHECKING:
    from keepstep.graph.match import Matcher


def match(m: "Matcher", adapter: StateAdapter, obj: Any, edge: Edge | None, path: str) -> None:
    """Plan to hand an object the state under the edge."""
    entry = None if edge is None else m.graph.at(edge)
    node = m.graph.node(entry)
    if adapter.kind == "module" and (node is None or _fits(adapter, obj, node)):
        _match_module(m, adapter, obj, edge, path)
    elif edge is None or node is None or type(entry) is not NodeRef:
        m.miss(path, adapter.signature(obj) or type(obj).__name__)
    elif not _fits(adapter, obj, node):
        m.misfit(path, adapter.signature(obj) or type(obj).__name__, entry)
    else:
        m.claim(edge, path)
        m.after_walk(lambda: _plan_load(m, adapter, obj, entry.index, path))


def match_transparent(
    m: "Matcher", adapter: StateAdapter, obj: Any, edge: Edge | None, path: str
) -> Any:
    """Plan to hand an object whatever the edge leads to, and return the object."""

    def plan(edge: Edge) -> None:
        old = adapter.get_state(obj)
        m.plan.loads.append(Load(path, adapter, obj, LikeBuilder(m).build(edge, old, path), old))

    if edge is None:
        m.miss(path, "state")
    else:
        m.claim(edge, path)
        m.after_walk(partial(plan, edge))
    return obj


def _fits(adapter: StateAdapter, obj: Any, node: Node) -> bool:
    info = node.info or {}
    if adapter.name or "type" in info:
        same_type = info.get("type") == adapter.name
        return same_type and info.get("signature", "") == adapter.signature(obj)
    return node.keys is not None and node.kind != "optimizer"


def _match_module(
    m: "Matcher", adapter: StateAdapter, obj: Any, edge: Edge | None, path: str
) -> None:
    old = adapter.get_state(obj)
    assert is_level(old)
    builder = ModuleStateBuilder(m, old, path)
    if edge is None and not builder.has_moves:
        m.visit(old, None, path)  # Which reports each of its arrays as missing.
        return
    if edge is not None:
        m.claims.mark(edge, DONE)
    m.whole.append(path)
    m.after_walk(
        lambda: m.plan.loads.append(Load(path, adapter, obj, builder.level(edge, old, path), old))
    )


def _plan_load(m: "Matcher", adapter: StateAdapter, obj: Any, index: int, path: str) -> None:
    old, node = adapter.get_state(obj), m.graph.nodes[index]
    saved_class = (node.info or {}).get("class")
    other = node.kind == "object" and saved_class not in (None, class_name(type(obj)))
    if other and isinstance(old, dict) and set(old) != set(node.keys or ()):
        m.plan.warnings.append(report.other_class(path, type(obj).__name__, str(saved_class)))
    builder = LikeBuilder(m, transform=adapter.holds_user_arrays)
    state = builder.state(index, old, path)
    if (optimizer := adapter.follows(obj)) is not None:
        state = Derived(lambda state: _regrouped(m, adapter, optimizer, state), state)
        if m.late:
            m.plan.changes.append(Change(path, lambda _: _put_settings_back(m, optimizer)))
    m.plan.loads.append(Load(path, adapter, obj, state, old))


def _settled(m: "Matcher", optimizer: Any) -> Settled | None:
    known = (m.ledger.optimizers | m.optimizers).values()
    return next((settled for settled in known if settled.optimizer() is optimizer), None)


def _regrouped(m: "Matcher", adapter: StateAdapter, optimizer: Any, state: Any) -> Any:
    settled = _settled(m, optimizer)
    groups = settled.groups if settled else {}
    order = [groups.get(position, -1) for position in range(len(groups))]
    reordered = order != sorted(order) == list(range(len(order)))
    return adapter.regroup(state, order) if reordered else state


def _put_settings_back(m: "Matcher", optimizer: Any) -> None:
    # Making a scheduler sets its optimizer's rate to that of the first step.
    if (settled := _settled(m, optimizer)) is not None:
        adapter, _ = resolve(optimizer, "")
        if isinstance(adapter, OptimizerAdapter):
            for group, settings in settled.settings.items():
                adapter.set_settings(optimizer, group, independent_copy(settings))
