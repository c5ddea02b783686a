"""Restoring a model of either Keras from Keras's own files, whose variables have only numbers.

The live model tells which number is which variable, as it does when Keras loads the file. The
result is the graph that keepstep would have saved, with the file's arrays in it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from keepstep.adapters.slots import SlotMaker
from keepstep.graph import registry, values
from keepstep.graph.capture import Capture, Holder
from keepstep.graph.translation import ModelFile
from keepstep.manifest import paths
from keepstep.manifest.copying import GraphCopier, renumbered
from keepstep.manifest.schema import ABSENT, LOST, UNBUILT, Body, ChunkTable, Entry, Node, NodeRef

_CURRENT, _OLDER = "keras", "keras.h5"
# The key for what the file has and the model lacks. No attribute can be called so.
_UNUSED = "not in the model"
_TOP_LEVEL = "top_level_model_weights"
_BUILD = (
    "Build the model first, as by calling it once. Only its variables tell what the file's are."
)

# Saved values by their names in one group of the file.
_Group = dict[str, Entry]


@dataclass(frozen=True)
class Keras:
    """How one of the two packages saves a model.

    Attributes:
        attributes: Gives the names and values under an object, or `None` if it is not saved.
        own_variables: Gives what a layer stores, by the names that it stores it under.
        snake_case: Turns the name of a class into that of a group.
    """

    attributes: Callable[[Any], Iterator[tuple[str, Any]] | None]
    own_variables: Callable[[Any], dict[str, Any]]
    snake_case: Callable[[str], str]


def translate(keras: Keras, model: Any, saved: ModelFile) -> Entry:
    """See `Adapter.translate`."""
    layout = (saved.node.info or {}).get(paths.LAYOUT)
    if layout not in (_CURRENT, _OLDER):
        return None
    pairing = _Pairing(model, saved)
    if layout == _OLDER:
        _pair_by_order(pairing, model)
    else:
        for path, part in _parts(keras, model, "", {}, _with_parents(pairing.groups)):
            pairing.paths[id(part)] = path
            if _is_optimizer(part):
                pairing.optimizer(part, paths.join(path, "vars"))
            else:
                pairing.layer(part, keras.own_variables(part), paths.join(path, "vars"))
    return pairing.graph()


def _with_parents(groups: Iterable[str]) -> set[str]:
    split = [group.split("/") for group in groups]
    return {"/".join(parts[: end + 1]) for parts in split for end in range(len(parts))}


def _parts(
    keras: Keras, obj: Any, path: str, seen: dict[int, Any], in_file: set[str]
) -> Iterator[tuple[str, Any]]:
    """The layers and optimizers under an object, with the paths of their groups."""
    is_container = isinstance(obj, list | tuple | dict)
    if id(obj) in seen:
        return
    if is_container:
        below = _numbered(keras, obj.values() if isinstance(obj, dict) else obj)
    elif (attributes := keras.attributes(obj)) is not None:
        below = attributes
        yield path, obj
    else:
        return
    seen[id(obj)] = obj
    for name, child in below:
        inner = paths.join(path, name)
        # Keras 2 and 3.10 pass over a list in a list, and come to its layers by another way.
        if inner in in_file or not (is_container and isinstance(child, list | tuple | dict)):
            yield from _parts(keras, child, inner, seen, in_file)


def _numbered(keras: Keras, items: Any) -> Iterator[tuple[str, Any]]:
    counts = Counter[str]()
    for item in items:
        is_container = isinstance(item, list | tuple | dict)
        if is_container or keras.attributes(item) is not None:
            name = "container" if is_container else keras.snake_case(type(item).__name__)
            yield f"{name}_{counts[name]}" if counts[name] else name, item
            counts[name] += 1


def _pair_by_order(pairing: "_Pairing", model: Any) -> None:
    """In an `.h5` file, the layers that have weights go by their order."""
    layers = [
        (layer, layer.trainable_weights + layer.non_trainable_weights) for layer in model.layers
    ]
    layers = [(layer, weights) for layer, weights in layers if weights]
    top = [g for g in pairing.groups if g.rpartition("/")[2] == _TOP_LEVEL]
    groups = [g for g in pairing.groups if g not in top and not g.startswith("optimizer_weights")]
    if len(groups) != len(layers):
        text = f"live {len(layers)} layers with weights, saved {len(groups)}"
        pairing.saved.misfit(text, "" if model.built else _BUILD)
        return
    inner = {id(weight) for _, weights in layers for weight in weights}
    rest = [w for w in model.trainable_weights + model.non_trainable_weights if id(w) not in inner]
    for (layer, weights), group in zip([*layers, (model, rest)], groups + top, strict=False):
        pairing.layer(
            layer, dict(zip(pairing.groups[group], weights, strict=False)), group, len(weights)
        )
    if _is_optimizer(getattr(model, "optimizer", None)):
        pairing.optimizer(model.optimizer, "optimizer_weights")


def _is_optimizer(obj: object) -> bool:
    return isinstance(registry.adapter_for_class(type(obj)), SlotMaker)


class _Pairing:
    """Which saved entry each of a model's variables gets.

    Attributes:
        groups: What has not been paired yet, by the path of its group.
        paths: By its `id`, the path of each layer in the file.
    """

    def __init__(self, model: Any, saved: ModelFile) -> None:
        self._model, self.saved = model, saved
        self.groups: dict[str, _Group] = defaultdict(dict)
        for path, entry in saved.entries().items():
            group, _, name = path.rpartition("/")
            if not group.startswith("metrics/"):  # Those of `compile`, which `fit` resets.
                self.groups[group][name] = entry
        self.paths: dict[int, str] = {}
        self._variables: list[tuple[Any, Entry]] = []
        # Optimizers that the file lacks or does not fit, and twins for those in another stage.
        self._unpaired: list[tuple[Any, Entry]] = []
        self._twins: list[tuple[Any, Any]] = []
        self._goes_on_training = False

    def layer(self, layer: Any, own: dict[str, Any], path: str, count: int | None = None) -> None:
        """Pair a layer's own variables with a group."""
        group, count = self.groups.pop(path, {}), len(own) if count is None else count
        if group and not count and not getattr(layer, "built", True):
            self.saved.misfit(f"its layer {layer.name} has not been built", _BUILD)
        elif group and (count != len(group) or own.keys() != group.keys()):
            text = f"its layer {layer.name} has {count} variables, and {path} has {len(group)}"
            self.saved.misfit(text, "Make the layer with the arguments that it had.")
        else:
            self._variables += [(own[name], entry) for name, entry in group.items()]

    def optimizer(self, optimizer: Any, path: str) -> None:
        """Pair an optimizer's variables with a group, in their order."""
        entries = list(self.groups.pop(path, {}).values())
        if not entries:
            self._unpaired.append((optimizer, LOST))
            return
        adapter = registry.adapter_for_class(type(optimizer))
        assert isinstance(adapter, SlotMaker)
        for stage in self._stages(adapter, optimizer):
            if len(variables := adapter.variables(stage) or []) == len(entries):
                self._variables += zip(variables, entries, strict=True)
                self._twins += [] if stage is optimizer else [(optimizer, stage)]
                self._goes_on_training = True
                return
        what = f"{len(entries)} variables, of another kind of optimizer or for other weights"
        misfit = self.saved.graph.add_node(Node("data", entries, None, {"signature": what}))
        self._unpaired.append((optimizer, misfit))

    def graph(self) -> Entry:
        """The model's graph, with saved entries in the place of its variables."""
        capture = Capture(listing=True)
        capture.walk({"model": self._model, "twins": [twin for _, twin in self._twins]})
        body = Body(None, capture.nodes, capture.arrays, ChunkTable([], []))
        with self.saved.graph.growing() as nodes:
            root = self._copy(
                capture, GraphCopier(renumbered(body, self._arrays(capture)).nodes, nodes)
            )
            unused = {
                paths.join(path, k): e
                for path, group in self.groups.items()
                for k, e in group.items()
            }
            if unused:
                top = nodes[root.index]
                top.keys = [*(top.keys or ()), _UNUSED]
                top.values.append(NodeRef(len(nodes)))
                nodes.append(Node(paths.FLAT, list(unused.values()), list(unused)))
        return root

    def _copy(self, capture: Capture, copier: GraphCopier) -> NodeRef:
        others = self._unpaired + [(h.obj, e) for h in capture.holders if (e := self._adapted(h))]
        for obj, entry in others:
            if capture.has(obj):
                copier.copies[capture.node_of(obj).index] = entry
        for optimizer, twin in self._twins:
            if capture.has(optimizer):
                copier.copies[capture.node_of(optimizer).index] = copier.copy(capture.node_of(twin))
        root = copier.copy(capture.node_of(self._model))
        assert type(root) is NodeRef
        return root

    def _stages(self, adapter: SlotMaker, optimizer: Any) -> Iterator[Any]:
        """An optimizer as it is, as it is before its first step, and as `fit` would build it."""
        yield optimizer
        yield type(optimizer).from_config(optimizer.get_config())
        yield adapter.twin(optimizer, self._model.trainable_variables)

    def _arrays(self, capture: Capture) -> list[Entry]:
        # Keras saves no seeds and no metrics. Anything else that the file lacks is missing.
        seeds = LOST if self._goes_on_training else ABSENT
        arrays: list[Entry] = [
            seeds if re.search("seed|random_generator", info.key) else ABSENT
            for info in capture.arrays
        ]
        for variable, entry in [*((w, UNBUILT) for w in self._model.weights), *self._variables]:
            if (index := capture.index_of(variable)) is not None:
                arrays[index] = entry
        return arrays

    def _adapted(self, holder: Holder) -> Entry:
        """For what a layer has from `adapt`. Keras's files have a vocabulary only as text."""
        layer = getattr(holder.obj, "layer", None)
        if not getattr(holder.adapter, "takes_untyped", False) or layer is None:
            return None
        path = self.paths.get(id(layer), "")
        self.groups.pop(f"assets/{path.rpartition('/')[0]}", None)  # `TextVectorization`'s copy.
        text = self.groups.pop(f"assets/{path}", {}).get("vocabulary.txt")
        if text is None:
            return LOST if getattr(layer, "input_vocabulary", None) is None else ABSENT
        if values.plain(text) != "\n".join(map(str, layer.get_vocabulary())):
            remedy = "Adapt it to the data that it had, or load the model with Keras."
            self.saved.misfit(f"its layer {layer.name} has another vocabulary", remedy)
        return ABSENT
