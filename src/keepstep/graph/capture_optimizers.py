"""Captures optimizers. They come last in a walk, since their state is named by parameter path."""

from collections.abc import Container, Sequence
from typing import Protocol

from keepstep.graph import optimizer_helpers, registry
from keepstep.graph.adapter import (
    ArrayAdapter,
    Children,
    CreatesSlots,
    Group,
    OptimizerAdapter,
    Subtree,
)
from keepstep.graph.coverage import Coverage
from keepstep.manifest import paths, ranks
from keepstep.manifest.schema import ArrayRef, Entry, Node, Owner, Shape


class Walk(Protocol):
    """The part of `Capture` that this module needs."""

    containers: dict[int, tuple[Node, str]]
    met: list[tuple[ArrayAdapter, object, str]]

    def visit(self, obj: object, path: str, depth: int) -> Entry: ...

    def has(self, obj: object) -> bool: ...

    def find_array(self, obj: object, path: str) -> tuple[ArrayRef | None, Shape | None]: ...

    def modules_with_own_state(self) -> list[object]: ...

    def fill_with_state(
        self,
        node: Node,
        state: Children,
        path: str,
        depth: int,
        classes: optimizer_helpers.HelperClasses | None,
    ) -> None: ...


class OptimizerCapture:
    """Captures the optimizers of one walk.

    Args:
        saves_parameters: Whether to save the parameters that only an optimizer holds.

    Attributes:
        slots: Each parameter's live state dict that was captured, by its `id`.
    """

    def __init__(self, *, saves_parameters: bool) -> None:
        self.slots: dict[int, object] = {}
        self._saves_parameters = saves_parameters
        self._coverage: Coverage | None = None

    def fill(
        self, walk: Walk, adapter: OptimizerAdapter, obj: object, node: Node, path: str, depth: int
    ) -> dict[str, object]:
        """Fill an optimizer's node with its parameter records and children.

        Return the adapter's `extras`: the state that belongs to no parameter and no group.
        """
        groups = adapter.groups(obj)
        node.info = {"class": registry.class_name(type(obj))}
        if signature := adapter.signature(obj):
            node.info["signature"] = signature
        if any(group.elsewhere is not None for group in groups):
            node.info[ranks.SCOPE] = ranks.SPREAD
        params = [] if adapter.optional else [param for g in groups for param in g.params]
        # A slot may stand in for a weight that cannot be found.
        stand_ins: set[int] = set()
        if isinstance(adapter, CreatesSlots) and adapter.finds_viewed_weights:
            stand_ins = {id(slot) for p in params for slot in adapter.slots(obj, p).values()}
        unsaved = self._unsaved(walk, params, path, depth, stand_ins)
        node.owners, state = self._owners(walk, adapter, obj, groups, path)
        children: dict[str, object] = {
            "param_groups": [dict(g.settings) for g in groups],
            "state": state,
            **adapter.children(obj),
        }
        if extras := adapter.extras(obj):
            children["extras"] = extras
        if inner := adapter.inner_optimizers(obj):
            children[paths.INNER_OPTIMIZERS] = inner
        if unsaved:
            children[paths.PARAMETER_VALUES] = unsaved
        walk.fill_with_state(
            node, children, path, depth, optimizer_helpers.HelperClasses([type(obj)])
        )
        # A helper object may refer to a parameter or to a group, and must get the live one back.
        for owner, param in zip(node.owners, params, strict=False):
            is_met = owner.array is None and id(param) not in stand_ins and walk.has(param)
            if is_met and (ref := walk.find_array(param, path)[0]):
                owner.array = ref.index
        _mark_groups(walk, groups, path)
        return extras

    def _owners(
        self, walk: Walk, adapter: OptimizerAdapter, obj: object, groups: list[Group], path: str
    ) -> tuple[list[Owner], Subtree]:
        """Return an `Owner` record for each parameter, and the optimizer state by parameter.

        A parameter's key in that state is its path, or else its name, or else its position.
        """
        owners: list[Owner] = []
        state = Subtree(paths.FLAT)
        for position, group in enumerate(groups):
            for index, param in enumerate(group.params):
                ref, shape = walk.find_array(param, path)
                name, label = group.names[index] if group.names else None, None
                if slots := adapter.slots(obj, param):
                    label = name and paths.spell(name)
                    if ref and paths.PARAMETER_VALUES not in walk.met[ref.index][2]:
                        label = walk.met[ref.index][2]
                    if not label or label in state:
                        label = f"[{len(owners)}]"
                    state[label], self.slots[id(slots)] = dict(slots), slots
                owners.append(Owner(ref.index if ref else None, name, shape, position, label))
        return owners, state

    def add_parameters(self, walk: Walk, obj: object, params: list[object], depth: int) -> None:
        """For an optimizer saved through `state_dict`, add the parameters that only it holds."""
        node, path = walk.containers[id(obj)]
        if (unsaved := self._unsaved(walk, params, path, depth)) and node.keys is not None:
            added = Node("dict", [])
            walk.fill_with_state(added, {paths.PARAMETER_VALUES: unsaved}, path, depth, None)
            node.keys, node.values = (
                [*node.keys, paths.PARAMETER_VALUES],
                node.values + added.values,
            )

    def _unsaved(
        self,
        walk: Walk,
        params: Sequence[object],
        path: str,
        depth: int,
        excluded: Container[int] = (),
    ) -> dict[str, object]:
        """Capture the parameters that only an optimizer holds, and return them by position."""
        found = {}
        for position, param in enumerate(params if self._saves_parameters else ()):
            if (
                id(param) in excluded
                or walk.has(param)
                or walk.find_array(param, path)[0] is not None
            ):
                continue
            if self._coverage is None:
                arrays = (met[:2] for met in walk.met)
                self._coverage = Coverage(arrays, walk.modules_with_own_state())
            if self._coverage.lacks(param):
                below = f"{paths.join(path, paths.PARAMETER_VALUES)}/{position}"
                walk.visit(param, below, depth + 2)
                found[str(position)] = param
        return found


def _mark_groups(walk: Walk, groups: list[Group], path: str) -> None:
    """Mark each parameter group that the optimizer's own state refers to with its position."""
    for position, group in enumerate(groups):
        if (known := walk.containers.get(id(group.live))) and paths.is_under(known[1], path):
            known[0].info = {optimizer_helpers.GROUP: position}
