"""Plans an optimizer's new state, including its helper objects and the values that it shares."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from keepstep.graph import optimizer_helpers, registry
from keepstep.graph.adapter import (
    ArrayAdapter,
    ContainerAdapter,
    Group,
    HasViews,
    StateAdapter,
)
from keepstep.graph.introspection import attributes_of
from keepstep.manifest import paths
from keepstep.manifest.saved import PLAIN, Edge
from keepstep.manifest.schema import CODE, Node
from keepstep.match import filling, mismatch, views
from keepstep.match.build_like import LikeBuilder, try_resolve
from keepstep.match.match_state import MatchState, Visit
from keepstep.match.mismatch import Problem
from keepstep.match.plan import Change, Derived, NewContainer, make_all


class OptimizerStateBuilder(LikeBuilder):
    """Builds the state of one optimizer.

    Args:
        saved: The optimizer's saved node.
        groups: The optimizer's live groups, if the state is written straight into it. Its live
            arrays and helper objects are then filled in place, and values that it shared with other
            tracked objects are shared again. Without groups, a new state is built for
            `load_state_dict`.
    """

    def __init__(
        self,
        m: MatchState,
        visit: Visit,
        classes: optimizer_helpers.HelperClasses,
        saved: Node,
        groups: Sequence[Group] = (),
    ) -> None:
        super().__init__(m, visit)
        self._classes, self._groups = classes, groups
        self._knows_origins = "class" in (saved.info or ())  # Other formats store no frameworks.
        self._filled: set[int] = set()
        # The live parameters by their saved array's index. State that referred to a parameter gets
        # the live one.
        self.parameters: dict[int, object] = {}
        if groups:
            self.made_nodes = m.made_nodes
            # A transform may change a slot but not the array's other uses.
            if m.rules.transform is None:
                self.made_arrays = m.made_arrays

    def array(self, index: int, like: object, path: str) -> object:
        if index in self.parameters:
            return self.parameters[index]
        if self.graph.arrays[index].role and index in self.m.made_arrays and not self._groups:
            return self.m.made_arrays[index]
        if index not in self.made_arrays:
            source = self.converted(index, path)
            new = self.fill_or_make(index, source, self.graph.arrays[source].dtype, like, path)
            self.made_arrays[index] = new
        return self.made_arrays[index]

    def fill_or_make(
        self,
        saved: int,
        source: int,
        dtype: str,
        old: object,
        path: str,
        *,
        follows_parameter: bool = False,
    ) -> object:
        """Plan to fill the live array `old` if it fits, and otherwise to create a new array.

        `saved` is the saved array's index, and `source` is its index after the user's `transform=`.

        Args:
            follows_parameter: Whether the array had its parameter's memory layout. If so, it gets
                the parameter's current layout instead of the saved one.
        """
        m, info, (adapter, old) = self.m, self.graph.arrays[source], try_resolve(old)
        like = None if self._knows_origins and info.origin == "numpy" else self.beside
        if isinstance(adapter, ArrayAdapter) and not self._groups:
            like = old
        elif isinstance(adapter, ArrayAdapter):
            live = adapter.view(old)
            fits = (live.dtype, live.shape) == (dtype, info.shape)
            is_unclaimed = live.identity not in m.arrays.pairs
            if fits and is_unclaimed and views.may_write(m, adapter, old, live):
                m.arrays.pair(old, live, saved, path)
                return filling.fill(m, adapter, old, live, source, path)
        is_on_host = bool(self._groups) and self.beside is None
        new = self.new_array(source, like, dtype, host=is_on_host)
        # A matrix product rounds differently if an operand is transposed, as one from an SVD is.
        axes = [int(axis) for axis in info.axes.split() if axis.isdecimal() and len(axis) < 3]
        is_permutation = bool(axes) and sorted(axes) == list(range(len(info.shape)))
        if (
            follows_parameter
            or not is_permutation
            or not isinstance(maker := new.adapter, HasViews)
        ):
            return new
        return Derived(lambda made: maker.with_axes(made, axes), new)

    def node(self, edge: Edge, index: int, like: object, path: str) -> object:
        node = self.graph.nodes[index]
        info, name = node.info or {}, str((node.info or {}).get("class", ""))
        if type(group := info.get(optimizer_helpers.GROUP)) is int and 0 <= group < len(
            self._groups
        ):
            return self._groups[group].live
        if info.get(optimizer_helpers.HELPER) and node.keys is not None:
            return self._helper(index, name, like, path)
        adapter, _ = try_resolve(like)
        if node.kind == "dataclass" and (cls := self._classes.find(name)) is not None:
            self.m.classes.met.add(cls)
        if node.kind in PLAIN or "type" in info or (adapter is not None and adapter.stateful):
            return super().node(edge, index, like, path)
        if (cls := registry.classes.get(name)) is None or not registry.is_registered(cls):
            if not self._groups or paths.is_dotted(node):  # `load_state_dict` may want a dict.
                return super().node(edge, index, like, path)
            return self._unbuildable(path, f"a saved {mismatch.describe_node(node)}")
        recipe = self.made_nodes[index] = Derived(partial(_registered_object, cls))
        recipe.source = self.state(index, None, path)
        return recipe

    def _helper(self, index: int, name: str, like: object, path: str) -> object:
        """Plan a helper object such as GaLore's projector, reusing the live one where possible."""
        node = self.graph.nodes[index]
        is_alike = (
            optimizer_helpers.is_candidate(like) and type(like).__name__ == name.rpartition(".")[2]
        )
        cls = type(like) if is_alike else self._classes.find(name)
        held = attributes_of(like) if is_alike else {}
        if cls is None or not all(type(key) is str for key in node.keys or ()):
            return self._unbuildable(path, f"a saved {name}, whose class cannot be found,")
        for key, entry in zip(node.keys or (), node.values, strict=True):
            if entry == CODE and key not in held:
                return self._unbuildable(path, f"a saved {name}, whose {key} is a function,")
        recipe = NewContainer(optimizer_helpers.ADAPTER, None, cls, {}, {})
        stays = is_alike and self._groups and id(like) not in self._filled
        self.made_nodes[index] = like if stays else recipe
        self._filled.add(id(like))
        likes = {paths.spell(key): (key, value) for key, value in held.items()}
        recipe.children = self.children(index, likes, path)
        if stays:  # The optimizer may refer to it from elsewhere too.
            reset = partial(optimizer_helpers.ADAPTER.reset, like)
            self.plan.changes.append(Change(path, reset, Derived(make_all, recipe.children)))
        return self.made_nodes[index]

    def _unbuildable(self, path: str, what: str) -> object:
        """Record a mismatch for a saved object that cannot be created, and return `None`."""
        text = f"{what} has no live object to go into"
        self.m.problems.append(Problem(path, text, mismatch.STEP_FIRST))
        return None


def _registered_object(cls: type, state: Any) -> object:
    """Create an object of a class for which the user has registered an adapter."""
    adapter = registry.adapter_for_class(cls)
    if isinstance(adapter, StateAdapter) and (created := adapter.create(state)) is not state:
        return created
    new: object = object.__new__(cls)
    if isinstance(adapter, StateAdapter):
        adapter.set_state(new, state)
    elif isinstance(adapter, ContainerAdapter):
        adapter.update(new, state if isinstance(state, dict) else dict(enumerate(state)))
    return new
