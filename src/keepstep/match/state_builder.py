"""Planning an optimizer's state, with the helper objects in it and all that its parts share."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from keepstep.graph import helpers, registry
from keepstep.graph.adapter import (
    ArrayAdapter,
    ContainerAdapter,
    CreatesFromState,
    Group,
    HasViews,
    StateAdapter,
)
from keepstep.graph.attributes import attributes_of
from keepstep.manifest import paths
from keepstep.manifest.saved import PLAIN, Edge
from keepstep.manifest.schema import CODE, Node
from keepstep.match import filling, report, views
from keepstep.match.build_like import LikeBuilder, try_resolve
from keepstep.match.plan import Change, Derived, NewContainer, make_all
from keepstep.match.report import Problem
from keepstep.match.state import MatchState, Visit


class OptimizerStateBuilder(LikeBuilder):
    """Builds the state of one optimizer.

    Args:
        saved: The optimizer's node.
        groups: If given, the state is written straight into the optimizer that has these groups.
            Its live arrays and helpers are then filled, and what the state shared with the other
            tracked objects is shared again. Otherwise all is new, for `load_state_dict`.
    """

    def __init__(
        self,
        m: MatchState,
        visit: Visit,
        classes: helpers.HelperClasses,
        saved: Node,
        groups: Sequence[Group] = (),
    ) -> None:
        super().__init__(m, visit)
        self._classes, self._groups = classes, groups
        self._knows_origins = "class" in (saved.info or ())  # Other formats store no frameworks.
        self._filled: set[int] = set()
        # By their saved arrays, the live parameters. State that referred to one does so again.
        self.parameters: dict[int, Any] = {}
        if groups:
            self.made_nodes = m.made_nodes
            if m.rules.transform is None:  # It may change a slot, and not its other uses.
                self.made_arrays = m.made_arrays

    def array(self, index: int, like: Any, path: str) -> Any:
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
        self, saved: int, source: int, dtype: str, old: Any, path: str, *, is_slot: bool = False
    ) -> Any:
        """The live array if it can take the saved values, or else the recipe for a new one.

        Args:
            is_slot: Whether it was laid out as its parameter was, and so is to be as that is now.
        """
        m, info, (adapter, old) = self.m, self.graph.arrays[source], try_resolve(old)
        like = None if self._knows_origins and info.origin == "numpy" else self.beside
        if isinstance(adapter, ArrayAdapter) and not self._groups:
            like = old
        elif isinstance(adapter, ArrayAdapter):
            live = adapter.view(old)
            fits = (live.dtype, live.shape) == (dtype, info.shape)
            is_free = live.identity not in m.arrays.pairs
            if fits and is_free and views.may_write(m, adapter, old, live):
                m.arrays.pair(old, live, saved, path)
                return filling.fill(m, adapter, old, live, source, path)
        is_on_host = bool(self._groups) and self.beside is None
        new = self.new_array(source, like, dtype, host=is_on_host)
        # A matrix product rounds differently if an operand is transposed, as one from an SVD is.
        axes = [int(axis) for axis in info.axes.split() if axis.isdecimal() and len(axis) < 3]
        is_permutation = bool(axes) and sorted(axes) == list(range(len(info.shape)))
        if is_slot or not is_permutation or not isinstance(maker := new.adapter, HasViews):
            return new
        return Derived(lambda made: maker.with_axes(made, axes), new)

    def node(self, edge: Edge, index: int, like: Any, path: str) -> Any:
        node = self.graph.nodes[index]
        info, name = node.info or {}, str((node.info or {}).get("class", ""))
        if type(group := info.get(helpers.GROUP)) is int and 0 <= group < len(self._groups):
            return self._groups[group].live
        if info.get(helpers.HELPER) and node.keys is not None:
            return self._helper(index, name, like, path)
        adapter, _ = try_resolve(like)
        if node.kind == "dataclass" and (cls := self._classes.find(name)) is not None:
            self.m.classes.met.add(cls)
        if node.kind in PLAIN or "type" in info or (adapter is not None and adapter.stateful):
            return super().node(edge, index, like, path)
        if (cls := registry.classes.get(name)) is None or not registry.is_registered(cls):
            if not self._groups or paths.is_dotted(node):  # `load_state_dict` may want a dict.
                return super().node(edge, index, like, path)
            return self._unbuildable(path, f"a saved {report.describe_node(node)}")
        recipe = self.made_nodes[index] = Derived(partial(_registered_object, cls))
        recipe.source = self.state(index, None, path)
        return recipe

    def _helper(self, index: int, name: str, like: Any, path: str) -> Any:
        node = self.graph.nodes[index]
        is_alike = helpers.is_candidate(like) and type(like).__name__ == name.rpartition(".")[2]
        cls = type(like) if is_alike else self._classes.find(name)
        held = attributes_of(like) if is_alike else {}
        if cls is None or not all(type(key) is str for key in node.keys or ()):
            return self._unbuildable(path, f"a saved {name}, whose class cannot be found,")
        for key, entry in zip(node.keys or (), node.values, strict=True):
            if entry == CODE and key not in held:
                return self._unbuildable(path, f"a saved {name}, whose {key} is a function,")
        recipe = NewContainer(helpers.ADAPTER, None, cls, {}, {})
        stays = is_alike and self._groups and id(like) not in self._filled
        self.made_nodes[index] = like if stays else recipe
        self._filled.add(id(like))
        likes = {paths.spell(key): (key, value) for key, value in held.items()}
        recipe.children = self.children(index, likes, path)
        if stays:  # The optimizer may refer to it from elsewhere too.
            reset = partial(helpers.ADAPTER.reset, like)
            self.plan.changes.append(Change(path, reset, Derived(make_all, recipe.children)))
        return self.made_nodes[index]

    def _unbuildable(self, path: str, what: str) -> None:
        text = f"{what} has no live object to go into"
        self.m.problems.append(Problem(path, text, report.STEP_FIRST))


def _registered_object(cls: type, state: Any) -> object:
    """An object of a class for which the user has registered an adapter."""
    adapter = registry.adapter_for_class(cls)
    if isinstance(adapter, CreatesFromState):
        return adapter.create(state)
    new: object = object.__new__(cls)
    if isinstance(adapter, StateAdapter):
        adapter.set_state(new, state)
    elif isinstance(adapter, ContainerAdapter):
        adapter.update(new, state if isinstance(state, dict) else dict(enumerate(state)))
    return new
