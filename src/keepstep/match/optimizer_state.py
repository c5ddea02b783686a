"""Matches an optimizer's state and settings.

Each parameter gets the state that was saved for the same parameter. Each group gets the settings of
the saved group that its parameters were in.
"""

import weakref
from functools import partial
from typing import Any

from msgspec import structs

from keepstep.graph import optimizer_helpers, registry
from keepstep.graph.adapter import (
    ArrayAdapter,
    BindsParameters,
    CreatesSlots,
    Group,
    HasMasterWeights,
    OptimizerAdapter,
    RefusedError,
    StateAdapter,
    WatchesGradients,
)
from keepstep.graph.copies import independent_copy
from keepstep.manifest import dtypes, paths
from keepstep.manifest.saved import DONE, OPEN, Edge
from keepstep.manifest.schema import ArrayRef, Node, NodeRef, Owner
from keepstep.match import arrays, filling, inner_optimizers, mismatch, parameter_values
from keepstep.match.arrays import is_number
from keepstep.match.build_like import LikeBuilder, try_resolve
from keepstep.match.build_optimizer_state import OptimizerStateBuilder
from keepstep.match.ledger import MatchedContainer, OptimizerPairing
from keepstep.match.match_state import MatchState, Visit
from keepstep.match.mismatch import Problem
from keepstep.match.parameter_pairing import Param, live_parameters, pair_parameters
from keepstep.match.plan import Change, Derived, Load, make_all
from keepstep.runtime.errors import UnsupportedError
from keepstep.runtime.warnings import DeferredWarning


class _Extras(StateAdapter):
    """Presents an optimizer's `extras` as a state, so that it is loaded and rolled back as one."""

    def __init__(self, optimizer: OptimizerAdapter) -> None:
        self._optimizer = optimizer

    def get_state(self, obj: object) -> object:
        return self._optimizer.extras(obj)

    def set_state(self, obj: object, state: Any) -> None:
        self._optimizer.set_extras(obj, state)


def _has_its_value(m: MatchState, param: Param) -> bool:
    """Whether a parameter already equals its saved value."""
    adapter = registry.adapter_for_class(type(param.obj))
    if not isinstance(adapter, ArrayAdapter) or param.array is None:
        return False
    try:
        return filling.holds_saved_values(m, adapter, param.obj, param.array)
    except (UnsupportedError, RefusedError):  # As in graph mode, where it has no value yet.
        return False


class OptimizerMatch:
    """Pairs a live optimizer's parameters and groups with the saved ones."""

    def __init__(
        self,
        m: MatchState,
        visit: Visit,
        adapter: OptimizerAdapter,
        obj: object,
        edge: Edge,
        path: str,
    ) -> None:
        self.m, self.visit = m, visit
        self.adapter, self.obj, self.edge, self.path = adapter, obj, edge, path
        self.index, node = self._node_at(edge)
        self.owners: list[Owner] = node.owners or []
        self.groups: list[Group] = adapter.groups(obj)
        self.saved_groups, self.saved_state = self._part("param_groups"), self._part("state")
        self._values = parameter_values.by_owner(m, self.index)
        classes = optimizer_helpers.HelperClasses([type(obj)])
        self._builder = OptimizerStateBuilder(m, visit, classes, node, self.groups)
        self._extras_builder = OptimizerStateBuilder(m, visit, classes, node)

    def _part(self, name: str) -> int:
        """Return the node index of the saved `param_groups` or `state`, and mark it `OPEN`."""
        edge = self.m.graph.child(self.index, name)
        assert edge is not None
        self.m.claims.mark(edge, OPEN)
        return self._node_at(edge)[0]

    def _node_at(self, edge: Edge) -> tuple[int, Node]:
        entry = self.m.graph.at(edge)
        assert type(entry) is NodeRef  # The manifest's validation guarantees this.
        return entry.index, self.m.graph.nodes[entry.index]

    def plan(self, before: OptimizerPairing | None) -> None:
        """Plan to restore the parts of the optimizer that earlier passes have not restored.

        `before` is how those passes paired its parameters and groups, or `None` if none has reached
        it.
        """
        m, edge = self.m, self.edge
        if not self._same_kind():
            m.add_mismatch(self.path, type(self.obj).__name__, m.graph.at(edge))
            return
        m.claims.mark(edge, OPEN)
        m.containers.append(MatchedContainer(self.obj, edge, self.path))
        pairing = m.optimizers[self.path] = (
            before.copy() if before else OptimizerPairing(weakref.ref(self.obj))
        )
        if before is None:
            self._extras()
            m.after_builds(self._watch_steps)
        inner_optimizers.match(
            m, self.visit, self.adapter.inner_optimizers(self.obj), self.index, self.path
        )
        for position, group in enumerate(self.groups):
            if group.open:
                self._bind(position, group)
        params, pairing.group_count = live_parameters(m, self.groups, self.path), len(self.groups)
        params = self._begin(params, first=before is None)
        unkept = [param for param in params if not param.kept]
        waiting = pair_parameters(m, unkept, self.owners, self._values.keys(), pairing)
        self._builder.parameters |= self._by_saved_array(params)
        for position, param in enumerate(params):
            if param.kept:
                continue
            if param.owner is None:
                self._unsaved_parameter(param, first=before is None, waiting=waiting)
            elif pairing.owners.get(id(param.obj)) != param.owner:
                pairing.owners[id(param.obj)] = param.owner
                if (value := self._values.get(param.owner)) is not None:
                    self._value(param, value, parameter_values.path_of(self.path, position))
                self._slots(param, self.owners[param.owner])
        for position in range(len(self.groups)):
            self._group(position, [p for p in params if p.group == position], pairing, waiting)
        if before is None and not self.adapter.optional:
            parameter_values.report_unsaved(m, params, self.index, self._values.keys(), self.path)

    def _by_saved_array(self, params: list[Param]) -> dict[int, object]:
        """Return the live parameters by the index of their saved array."""
        paired = ((self.owners[p.owner].array, p.obj) for p in params if p.owner is not None)
        return {array: obj for array, obj in paired if array is not None}

    def _unsaved_parameter(self, param: Param, *, first: bool, waiting: bool) -> None:
        """Handle a live parameter that the saved optimizer did not have."""
        m = self.m
        # It joined the optimizer after the save, or it is frozen and DeepSpeed has left it out.
        had_no_state = self.groups[param.group].open or param.view.role == "frozen"
        if had_no_state and param.array is not None:
            if first:
                clear = partial(self.adapter.set_slots, self.obj, param.obj)
                m.plan.changes.append(Change(self.path, clear, {}))
        elif not waiting and param.view.identity not in m.arrays.unpaired:
            m.add_missing(f"{paths.join(self.path, 'state')}/{param.label}", "parameter")

    def _value(self, param: Param, edge: Edge, path: str) -> None:
        """Plan to restore a parameter that only the optimizer held."""
        m = self.m
        parameter_values.match(m, self.visit, param.obj, edge, path)
        if param.path is None:  # From here on it is treated like a model's parameter.
            shape = m.arrays.resized.get(param.view.identity, param.view.shape)
            param.array, param.view = (
                m.graph.array_at(edge),
                structs.replace(param.view, shape=shape),
            )
            if (
                m.kind.late
                and isinstance(self.adapter, CreatesSlots)
                and not _has_its_value(m, param)
            ):
                m.plan.warnings.append(
                    DeferredWarning(
                        "untracked-parameter", mismatch.late_parameter(path), paths=[path]
                    )
                )

    def _watch_steps(self) -> None:
        if isinstance(self.adapter, WatchesGradients):
            self.m.plan.changes.append(Change(self.path, self.adapter.watch_steps, self.obj))

    def _begin(self, params: list[Param], *, first: bool) -> list[Param]:
        """A hook for subclasses, which runs before the per-parameter state is matched.

        Return the parameters whose state is to be restored.
        """
        return params

    def _takes_own_settings(self, position: int) -> bool:
        """Whether a group with no saved parameters is paired by its position."""
        return self.groups[position].open

    def _same_kind(self) -> bool:
        """Whether the saved state suits the live optimizer's class.

        A different class is accepted if all its settings were saved, as with a subclass or a
        renamed class.
        """
        graph = self.m.graph
        info = graph.nodes[self.index].info or {}
        if "signature" in info and (signature := self.adapter.signature(self.obj)):
            return info["signature"] == signature
        name = str(info.get("class", ""))
        if (
            name.rpartition(".")[2] == type(self.obj).__name__
            or not graph.nodes[self.saved_groups].values
        ):
            return True
        saved = set(self._node_at(Edge(self.saved_groups, 0))[1].keys or ())
        return all(group.settings.keys() - group.local <= saved for group in self.groups[:1])

    def _extras(self) -> None:
        """Plan to load the optimizer state that belongs to no parameter and no group."""
        m, old = self.m, self.adapter.extras(self.obj)
        edge, path = m.graph.child(self.index, "extras"), paths.join(self.path, "extras")
        if edge is not None:
            m.claim(edge, path)
        if (edge is not None or old) and not m.keeps_live_value(path):
            state = {} if edge is None else self._extras_builder.build(edge, old, path)
            m.plan.loads.append(Load(self.path, _Extras(self.adapter), self.obj, state, old))

    def _bind(self, position: int, group: Group) -> None:
        """Plan to add the saved group's parameters to a live group that gains them lazily."""
        m = self.m
        live = {array: ref() for ref, _, array in m.ledger.arrays.values()}
        live |= {pair.array: pair.obj for pair in m.arrays.pairs.values()}
        held = {id(param) for each in self.groups for param in each.params}
        new = []
        for owner in self.owners:
            param = None if owner.array is None else live.get(owner.array)
            if owner.group == position and param is not None and id(param) not in held:
                held.add(id(param))
                new.append((owner.name, param))
        if new:
            assert isinstance(self.adapter, BindsParameters)
            group.params += [param for _, param in new]
            group.names = group.names and group.names + [name or "" for name, _ in new]
            bind = partial(self.adapter.bind, self.obj, position)
            m.plan.changes.append(Change(self.path, bind, new))

    def _slots(self, param: Param, owner: Owner) -> None:
        """Plan to replace one parameter's state."""
        m, view = self.m, param.view
        path = f"{paths.join(self.path, 'state')}/{param.label}"
        by_array = param.array is not None and param.array == owner.array
        if not by_array and None not in (owner.shape, view.shape) and owner.shape != view.shape:
            text = f"live parameter {list(view.shape or ())}, saved for {list(owner.shape or ())}"
            m.problems.append(Problem(path, text, mismatch.TRACK_MODEL))
            return
        slots: dict[Any, object] = {}
        edge = None if owner.slots is None else m.graph.child(self.saved_state, owner.slots)
        if edge is not None:
            m.claims.mark(edge, DONE)
        if id(param.obj) in (self.groups[param.group].elsewhere or ()) or m.keeps_live_value(path):
            return
        state_dtype = self._master(param, owner, path)
        if edge is not None:
            (index, node), builder = self._node_at(edge), self._builder
            existing = self.adapter.slots(self.obj, param.obj)
            for position, segment in enumerate(paths.segments_of(node)):
                name = builder.value((node.keys or [])[position])
                if name == paths.MASTER_WEIGHT:
                    continue
                builder.slot = param.label, str(name)
                builder.beside = self.adapter.placement(self.obj, param.obj, param.group, name)
                slot, below = Edge(index, position), f"{path}/{segment}"
                if builder.stays(slot, below):
                    slots |= {name: existing[name]} if name in existing else {}
                    continue
                m.restored.append(below)
                if (array := m.graph.array_at(slot)) is None:
                    slots[name] = builder.build(slot, existing.get(name), below)
                else:
                    slots[name] = self._slot(
                        builder, array, name, existing.get(name), param, below, state_dtype
                    )
        set_slots = partial(self.adapter.set_slots, self.obj, param.obj)
        m.plan.changes.append(Change(self.path, set_slots, Derived(make_all, slots)))

    def _master(self, param: Param, owner: Owner, path: str) -> str:
        """Plan to fill the parameter's master copy, if it has one. Return the dtype of its state.

        If no master copy was saved, the saved weight takes its place.
        """
        m, adapter = self.m, self.adapter
        live = (
            adapter.master(self.obj, param.obj) if isinstance(adapter, HasMasterWeights) else None
        )
        if owner.array is None:
            return param.view.dtype
        saved = m.graph.masters.get(owner.array, owner.array)
        if live is None:
            loses_bits = saved != owner.array and param.view.dtype != m.graph.arrays[saved].dtype
            if loses_bits and not m.rules.cast:
                text = f"live weight {param.view.dtype}, saved with a master copy"
                m.problems.append(Problem(path, text, mismatch.NO_MASTER))
            return param.view.dtype
        of_master = registry.array_adapter(live)
        view, source = of_master.view(live), m.fetch.transformed(saved, param.label, None)
        if m.graph.arrays[source].shape == view.shape:  # If not, its weight is a mismatch.
            filling.fill(m, of_master, live, view, source, f"{path}/{paths.MASTER_WEIGHT}")
        return view.dtype

    def _slot(
        self,
        builder: OptimizerStateBuilder,
        saved: int,
        name: object,
        old: object,
        param: Param,
        path: str,
        state_dtype: str,
    ) -> object:
        """Plan one array of a parameter's state, with the parameter's current dtype and layout."""
        m, view, owner = self.m, param.view, self.owners[param.owner or 0]
        if saved in builder.parameters:
            return builder.parameters[saved]
        if saved in builder.made_arrays:
            return builder.made_arrays[saved]  # Such as one step count for all parameters.
        array = builder.converted(saved, path)
        info, counter = m.graph.arrays[array], self.adapter.is_counter(name)
        follows = m.graph.arrays[saved].shape == owner.shape and not counter
        if follows and view.shape is not None and info.shape != view.shape:
            remedy = (
                f"{mismatch.RESIZE}\n{mismatch.TRANSFORM}" if param.path else mismatch.TRANSFORM
            )
            m.add_mismatch(path, f"parameter {list(view.shape)}", ArrayRef(array), remedy)
        if (
            view.device
            and owner.array is not None
            and m.graph.arrays[owner.array].device == view.device
        ):
            builder.beside = self.adapter.placement_as_saved(
                self.obj, param.obj, param.group, name, was_on_host=not m.graph.arrays[saved].device
            )
        dtype = info.dtype
        if m.rules.cast and owner.array is not None and not counter and state_dtype:
            was = m.graph.arrays[m.graph.masters.get(owner.array, owner.array)].dtype
            if dtype == was and dtypes.get(dtype).floating and dtypes.get(state_dtype).floating:
                dtype = state_dtype
        follows_parameter = follows and (
            owner.array is None or m.graph.arrays[owner.array].axes == info.axes
        )
        new = builder.fill_or_make(
            saved, array, dtype, old, path, follows_parameter=follows_parameter
        )
        builder.made_arrays[saved] = new
        return new

    def _group(
        self, position: int, params: list[Param], pairing: OptimizerPairing, waiting: bool
    ) -> None:
        """Plan to restore the settings of one live group."""
        m, path = self.m, f"{paths.join(self.path, 'param_groups')}/{position}"
        order = [p.owner for p in params if p.owner is not None]
        if self.groups[position].ordered and order != sorted(order):
            m.problems.append(
                Problem(path, "its parameters are in another order", mismatch.REGROUP)
            )
        all_kept = bool(params) and all(param.kept for param in params)
        sources = self._saved_groups_for(position, params, all_kept=all_kept)
        if not sources:
            if all_kept or m.is_kept_live(path):
                m.settled.append(path)
            elif not waiting:
                m.add_missing(path, "parameter group")
            return
        edges = [Edge(self.saved_groups, source) for source in sources]
        if any(m.differ(m.graph.at(edges[0]), m.graph.at(edge)) for edge in edges[1:]):
            text = f"its parameters were saved in groups {sources}, whose settings differ"
            m.problems.append(Problem(path, text, mismatch.REGROUP))
            return
        for edge in edges:
            m.claims.mark(edge, DONE)
        if pairing.groups.get(position) not in sources:
            pairing.groups[position] = sources[0]
            settings = self._settings(self.groups[position], edges[0], path)
            m.restored.append(path)
            m.plan.changes.append(
                Change(path, partial(self._set, position, pairing), Derived(make_all, settings))
            )

    def _saved_groups_for(self, position: int, params: list[Param], *, all_kept: bool) -> list[int]:
        """Return the positions of the saved groups that a live group takes its settings from."""
        if all_kept:
            skipped = {o.group for o in self.owners if o.array in self.m.ledger.skipped_arrays}
            return sorted(skipped & {position} or skipped)[:1]
        sources = sorted({self.owners[p.owner].group for p in params if p.owner is not None})
        is_empty = not params and all(owner.group != position for owner in self.owners)
        by_position = is_empty or (self._takes_own_settings(position) and not sources)
        was_saved = position < len(self.m.graph.nodes[self.saved_groups].values)
        return [position] if by_position and was_saved else sources

    def _settings(self, group: Group, edge: Edge, path: str) -> dict[Any, object]:
        m, (index, node) = self.m, self._node_at(edge)
        builder, settings = LikeBuilder(m, self.visit, transform=False), {}
        for position, segment in enumerate(paths.segments_of(node)):
            key = builder.value((node.keys or [])[position])
            old, saved, below = group.settings.get(key), Edge(index, position), f"{path}/{segment}"
            if builder.stays(saved, below) or key in group.local:
                continue
            array = m.graph.array_at(saved)
            adapter, _ = try_resolve(old)
            if isinstance(adapter, ArrayAdapter):
                settings[key] = arrays.match(m, adapter, old, saved, below, fixed_types=True)
            elif array is not None and is_number(old) and m.graph.arrays[array].shape == ():
                settings[key] = Derived(lambda new: new.item(), builder.new_array(array))
            else:
                settings[key] = builder.build(saved, old, below)
        return settings

    def _set(self, position: int, pairing: OptimizerPairing, settings: dict[Any, object]) -> None:
        """Apply a group's settings, and keep a copy in case a new scheduler resets them."""
        self.adapter.set_settings(self.obj, position, settings)
        pairing.settings[position] = independent_copy(settings)
