"""Pairs the layers of a live Keras model with saved ones, since layers have no stable names.

The nth layer that has weights is paired with the nth saved layer that has weights, so adding or
removing a dropout or an activation shifts nothing. A layer that has only other state, such as RNG
seeds or a vocabulary, is paired with a similar layer between the same two layers with weights.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

from keepstep.adapters.keras_common import Layer, SymbolicTensor, private
from keepstep.graph import registry, values
from keepstep.graph.adapter import (
    CachesValues,
    Children,
    ContainerAdapter,
    HasOptionalChildren,
    Info,
    PairsChildren,
    ValueAdapter,
)
from keepstep.manifest import paths
from keepstep.manifest.saved import Edge, SavedGraph
from keepstep.manifest.schema import Entry, NodeRef


class _Layer(NamedTuple):
    """What pairing needs to know about a live or a saved layer.

    Attributes:
        non_weights: The keys of its children that are state but not weights, such as seed
            generators.
        may_add_weights: Whether it has no weights yet, but may create some when it is built.
    """

    segment: str
    has_weights: bool
    non_weights: frozenset[object]
    may_add_weights: bool = False


class IgnoresUnderscores(PairsChildren):
    """Finds a child `x` under `_x`, since Keras 3 adds and drops underscores between versions."""

    def pair_children(
        self, obj: object, children: Children, graph: SavedGraph, node: int
    ) -> dict[str, Edge | None]:
        saved = graph.positions(node)
        moved = (key for key in children if key not in saved and f"_{key}" in saved)
        return {key: Edge(node, saved[f"_{key}"]) for key in moved}


class KerasLayerAdapter(HasOptionalChildren, PairsChildren, CachesValues):
    """The base of the layer adapters of both Keras versions."""

    @abstractmethod
    def non_weights(self, obj: Layer) -> list[str]:
        """Return the keys of children that are state but not weights, such as seed generators."""

    @abstractmethod
    def may_add_weights(self, obj: Layer) -> bool:
        """Whether the layer has not been built yet, and may create weights when it is."""

    def omitted_children(self, obj: Layer, graph: SavedGraph) -> dict[str, bool]:
        if not graph.by_object:
            return {}
        # TensorFlow's checkpoints have only weights. Warn about missing state only if `adapt`
        # computed it from data.
        is_given = getattr(obj, "input_vocabulary", None) is not None
        adapted = () if is_given else self.optional_children(obj)
        return {key: key in adapted for key in self.non_weights(obj)}


def pair(
    graph: SavedGraph, node: int, children: Children, prefix: str, flow: Callable[[], Info]
) -> dict[str, Edge | None]:
    """Map the key of each of a model's live layers to the saved layer that it is restored from.

    A layer maps to `None` if it has no saved counterpart, or if that is not known until the layer
    is built. An empty result means that the layers are simply matched by key.

    Args:
        node: The index of the saved node that holds the layers.
        children: The live children. The layers are those whose key is `prefix` and a number.
        flow: Returns the order in which data flows through the live layers, as from `flow_info`.
    """
    if not graph.by_object and (
        graph.nodes[node].kind != "module" or paths.is_dotted(graph.nodes[node])
    ):
        return {}  # A state dict or a plain tree does not say which of its arrays are weights.
    _, segments, items = values.split(children, "module", "")
    live = [_live(s, item) for s, item in zip(segments, items, strict=True) if _is_layer(s, prefix)]
    edges = {s: Edge(node, at) for s, at in graph.positions(node).items() if _is_layer(s, prefix)}
    saved = [_saved(graph, segment, graph.at(edge)) for segment, edge in edges.items()]
    if not live or _is_unbuilt_and_unchanged(live, saved, complete=not graph.by_object):
        return {}
    saved_info = graph.nodes[node].info or {}
    same_count = len(_with_weights(live)) == len(_with_weights(saved))
    # With branches, a new layer can change the order in which Keras lists the others.
    if same_count and paths.FLOW in saved_info and (info := flow()):
        live, saved = _by_flow(live, info, prefix), _by_flow(saved, saved_info, prefix)
    by_place = {place: edges[layer.segment] for place, layer in _places(saved).items()}
    # A layer that may add weights is not paired yet. When it is built, all earlier layers are too.
    return {
        layer.segment: None if layer.may_add_weights else by_place.get(place)
        for place, layer in _places(live).items()
    }


def _is_layer(segment: str, prefix: str) -> bool:
    return segment.startswith(prefix) and segment.removeprefix(prefix).isdecimal()


def _with_weights(layers: list[_Layer]) -> list[str]:
    return [layer.segment for layer in layers if layer.has_weights]


def _is_unbuilt_and_unchanged(live: list[_Layer], saved: list[_Layer], *, complete: bool) -> bool:
    """Whether a model is not fully built, and shows no sign of having changed since the save.

    Args:
        complete: Whether the saved layers include those without any state.
    """
    if not any(layer.may_add_weights for layer in live) or (complete and len(live) != len(saved)):
        return False
    known, unbuilt = (
        set(_with_weights(live)),
        {one.segment for one in live if one.may_add_weights},
    )
    return known == set(_with_weights(saved)) - unbuilt


def _by_flow(layers: list[_Layer], info: Info, prefix: str) -> list[_Layer]:
    """Sort layers in the order in which data flows through them, which `info` records."""
    order = {prefix + number: at for at, number in enumerate(str(info[paths.FLOW]).split())}
    return sorted(layers, key=lambda layer: order.get(layer.segment, -1))


def _places(layers: list[_Layer]) -> dict[Hashable, _Layer]:
    """Key the layers so that a live layer and its saved counterpart get the same key.

    A layer that has weights, or may add some, is keyed by its number among such layers. Any other
    is keyed by the preceding such number, the state that it has, and a count of similar layers.
    """
    places: dict[Hashable, _Layer] = {}
    weighted, seen = 0, Counter[Hashable]()
    for layer in layers:
        if layer.has_weights or layer.may_add_weights:
            weighted += 1
            places[weighted] = layer
        else:
            seen[weighted, layer.non_weights] += 1
            places[weighted, layer.non_weights, seen[weighted, layer.non_weights]] = layer
    return places


def _live(segment: str, given: object) -> _Layer:
    adapter, layer = registry.resolve(given, segment)
    if (has_weights := _live_has_weights(layer, set())) or not isinstance(
        adapter, KerasLayerAdapter
    ):
        return _Layer(segment, has_weights, frozenset())
    non_weights = frozenset(
        key for key in adapter.non_weights(layer) if key in adapter.children(layer)
    )
    return _Layer(segment, False, non_weights, adapter.may_add_weights(layer))


def _live_has_weights(given: object, seen: set[int]) -> bool:
    adapter, obj = registry.resolve(given, "")
    if not isinstance(adapter, ContainerAdapter):
        return not isinstance(adapter, ValueAdapter)
    if id(obj) in seen:
        return False
    children = adapter.children(obj)
    skipped = adapter.non_weights(obj) if isinstance(adapter, KerasLayerAdapter) else ()
    if isinstance(children, dict):
        children = [child for key, child in children.items() if key not in skipped]
    return any(_live_has_weights(child, seen | {id(obj)}) for child in children)


def _saved(graph: SavedGraph, segment: str, entry: Entry) -> _Layer:
    node = graph.node(entry)
    non_weights = _saved_non_weights(node.info) if node is not None else frozenset()
    return _Layer(segment, _saved_has_weights(graph, entry), non_weights)


def _saved_has_weights(graph: SavedGraph, root: Entry) -> bool:
    seen, stack = set[int](), [root]
    while stack:
        entry = stack.pop()
        if type(entry) is not NodeRef:
            if entry is not None:
                return True
        elif entry.index not in seen:
            seen.add(entry.index)
            node = graph.nodes[entry.index]
            named, skipped = (
                zip(paths.segments_of(node), node.values, strict=True),
                _saved_non_weights(node.info),
            )
            stack += [child for key, child in named if key not in skipped]
    return False


def _saved_non_weights(info: Info | None) -> frozenset[object]:
    """Return the keys of a saved layer's state that is not weights."""
    return frozenset(str((info or {}).get("unseen", "")).split())


def flow_info(outputs: list[SymbolicTensor], layers: list[Layer]) -> Info:
    """Return the positions of a functional model's layers, ordered so that each follows its inputs.

    Unlike the order of `model.layers`, this order is stable when a layer is inserted between two
    others. `pair` uses it for models with branches.
    """
    positions = {id(layer): position for position, layer in enumerate(layers)}
    order: dict[int, None] = {}
    seen: set[tuple[int, int]] = set()
    stack = [(tensor, False) for tensor in reversed(outputs)]
    while stack:
        tensor, inputs_done = stack.pop()
        layer, call, inputs = private.producer_of(tensor)
        if inputs_done and id(layer) in positions:
            order.setdefault(positions[id(layer)])
        elif not inputs_done and (id(layer), call) not in seen and layer is not None:
            seen.add((id(layer), call))
            stack += [(tensor, True), *((part, False) for part in reversed(inputs))]
    return {paths.FLOW: " ".join(map(str, order))}
