"""Restores a Keras 3 or Keras 2 model from Keras's own files, such as `.keras` and `.h5`.

Those files keep each layer's variables in an HDF5 *group*, by position and not by name. As in
Keras, the live model determines which position is which variable. The result is the graph that
keepstep would have saved, with the file's arrays in it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from keepstep.adapters.keras_common import Layer, Model, Optimizer, Variable
from keepstep.adapters.keras_common.slot_variables import SlotVariablesAdapter
from keepstep.graph import registry, values
from keepstep.graph.adapter import ModelFile, ReadsUntyped
from keepstep.graph.capture import Capture, StatefulObject
from keepstep.manifest import dtypes, paths
from keepstep.manifest.graph_copy import GraphCopier, renumbered
from keepstep.manifest.schema import (
    ABSENT,
    LOST,
    UNBUILT,
    ArrayRef,
    Body,
    ChunkTable,
    Entry,
    Node,
    NodeRef,
)

_CURRENT, _OLDER = "keras", "keras.h5"
# The key for saved values that the model has no variable for. It is not a valid attribute name.
_UNUSED = "not in the model"
_TOP_LEVEL = "top_level_model_weights"
_BUILD = "Build the model first, as by calling it once. The file does not name its variables."
_SAME_ARGUMENTS = "Create the layer with the arguments that it had."
_USE_KERAS = "Load the file with Keras, and then save the model with keepstep."

# The saved values in one HDF5 group of the file, by name.
_Group = dict[str, Entry]
# Returns the variables that a layer would assign if it loaded some arrays, with their new values.
_DryRun = Callable[[Layer, Mapping[str, dtypes.Array]], list[tuple[Variable, dtypes.Array]]]


class CannotLoadError(Exception):
    """Raised if a restore cannot reproduce a layer's own `load_own_variables`.

    The message continues a sentence that starts with the layer's name.
    """


def has_custom_storage(layer: Layer) -> bool:
    """Whether code from outside Keras decides how a layer's variables are saved or loaded."""
    methods = (getattr(layer, f"{verb}_own_variables", None) for verb in ("save", "load"))
    modules = (getattr(method, "__module__", None) or "" for method in methods if method)
    return any(module.partition(".")[0] not in ("keras", "tf_keras") for module in modules)


def _no_dry_run(
    layer: Layer, store: Mapping[str, dtypes.Array]
) -> list[tuple[Variable, dtypes.Array]]:
    raise CannotLoadError("saves or loads its variables in its own way")


@dataclass(frozen=True)
class FileConventions:
    """How one version of Keras lays out a model in its files.

    Attributes:
        attributes: Returns the names and values that Keras saves below an object, or `None` if
            Keras does not save the object.
        own_variables: Returns the variables that a layer stores, by their names in the file.
        snake_case: Converts a class name to the name of its group.
        needs_dry_run: Whether a layer's `load_own_variables` has to run to find out which value
            each variable gets.
        dry_run: Runs that method without changing the layer, and returns what it would assign.
    """

    attributes: Callable[[object], Iterator[tuple[str, object]] | None]
    own_variables: Callable[[Layer], dict[str, Variable]]
    snake_case: Callable[[str], str]
    needs_dry_run: Callable[[Layer], bool] = has_custom_storage
    dry_run: _DryRun = _no_dry_run


def translate(conventions: FileConventions, model: Model, saved: ModelFile) -> Entry:
    """Return a Keras file's contents, arranged as keepstep would have saved this model.

    Return `None` if `saved` is not a Keras file.
    """
    layout = (saved.node.info or {}).get(paths.LAYOUT)
    if layout not in (_CURRENT, _OLDER):
        return None
    pairing = _Pairing(model, saved)
    if layout == _OLDER:
        _pair_by_order(pairing, model)
    else:
        for path, part in _parts(conventions, model, "", {}, _with_parents(pairing.groups)):
            pairing.paths[id(part)] = path
            if _is_optimizer(part):
                pairing.optimizer(part, paths.join(path, "vars"))
            elif conventions.needs_dry_run(part):
                pairing.loaded(part, conventions.dry_run, paths.join(path, "vars"))
            else:
                pairing.layer(part, conventions.own_variables(part), paths.join(path, "vars"))
    return pairing.graph()


def _with_parents(groups: Iterable[str]) -> set[str]:
    """Return the groups' paths and all their ancestors, such as `a` and `a/b` for `a/b`."""
    split = [group.split("/") for group in groups]
    return {"/".join(parts[: end + 1]) for parts in split for end in range(len(parts))}


def _parts(
    conventions: FileConventions, obj: object, path: str, seen: dict[int, object], in_file: set[str]
) -> Iterator[tuple[str, object]]:
    """Yield the layers and optimizers below an object, each with the path of its group."""
    if id(obj) in seen:
        return
    is_container = isinstance(obj, list | tuple | dict)
    if isinstance(obj, list | tuple | dict):
        below = _numbered(conventions, obj.values() if isinstance(obj, dict) else obj)
    elif (attributes := conventions.attributes(obj)) is not None:
        below = attributes
        yield path, obj
    else:
        return
    seen[id(obj)] = obj
    for name, child in below:
        inner = paths.join(path, name)
        # Keras 2 and Keras 3.10 skip a list inside a list, and reach its layers by another path.
        if inner in in_file or not (is_container and isinstance(child, list | tuple | dict)):
            yield from _parts(conventions, child, inner, seen, in_file)


def _numbered(
    conventions: FileConventions, items: Iterable[object]
) -> Iterator[tuple[str, object]]:
    """Yield a container's items under Keras's names for them, such as `dense` and `dense_1`."""
    counts = Counter[str]()
    for item in items:
        is_container = isinstance(item, list | tuple | dict)
        if is_container or conventions.attributes(item) is not None:
            name = "container" if is_container else conventions.snake_case(type(item).__name__)
            yield f"{name}_{counts[name]}" if counts[name] else name, item
            counts[name] += 1


def _pair_by_order(pairing: "_Pairing", model: Model) -> None:
    """Pair the layers that have weights with the groups of an `.h5` file, in order."""
    layers = [
        (layer, layer.trainable_weights + layer.non_trainable_weights) for layer in model.layers
    ]
    layers = [(layer, weights) for layer, weights in layers if weights]
    top = [g for g in pairing.groups if g.rpartition("/")[2] == _TOP_LEVEL]
    groups = [g for g in pairing.groups if g not in top and not g.startswith("optimizer_weights")]
    if len(groups) != len(layers):
        text = f"live {len(layers)} layers with weights, saved {len(groups)}"
        pairing.saved.add_mismatch(text, "" if model.built else _BUILD)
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
    return isinstance(registry.adapter_for_class(type(obj)), SlotVariablesAdapter)


def _is_cast(saved: dtypes.Array, new: dtypes.Array) -> bool:
    """Whether `new` has the same bits as `saved` does after a cast to the dtype of `new`."""
    if saved.shape != new.shape:
        return False
    with np.errstate(all="ignore"):
        return saved.astype(new.dtype, copy=False).tobytes() == new.tobytes()


def _restores_as_saved(saved: dtypes.Array, new: dtypes.Array) -> bool:
    """Whether to restore the array `saved` itself, in place of the `new` that a layer loaded.

    That is so if the two are identical. It is also so if Keras has only cast quantized integers to
    another dtype, so that the restore reports the dtype mismatch that Keras would hide.
    """
    is_quantized = saved.dtype.kind in "iu" and bool(saved.any())
    return (saved.dtype == new.dtype or is_quantized) and _is_cast(saved, new)


class _Store(Mapping[str, dtypes.Array]):
    """A group's arrays, in the form that Keras passes to a layer. It records which are read."""

    def __init__(self, arrays: dict[str, dtypes.Array]) -> None:
        self.arrays = arrays
        self.used: set[str] = set()

    def __getitem__(self, name: str) -> dtypes.Array:
        self.used.add(name)
        return self.arrays[name].copy()  # The layer may change it.

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)


class _Pairing:
    """Decides which saved entry each of a model's variables is restored from.

    Attributes:
        groups: The saved values that have not been paired yet, by the path of their group.
        paths: The path of each layer in the file, by the layer's `id`.
    """

    def __init__(self, model: Model, saved: ModelFile) -> None:
        self._model, self.saved = model, saved
        self.groups: dict[str, _Group] = defaultdict(dict)
        for path, entry in saved.entries().items():
            group, _, name = path.rpartition("/")
            # These are the metrics from `compile`, which `fit` resets.
            if not group.startswith("metrics/"):
                self.groups[group][name] = entry
        self.paths: dict[int, str] = {}
        self._variables: list[tuple[Variable, Entry]] = []
        # The optimizers whose state the file lacks, or holds in a form that does not fit.
        self._unpaired: list[tuple[object, Entry]] = []
        # Optimizers whose saved state fits only an unbuilt or a newly built clone, each with that
        # clone.
        self._clones: list[tuple[Optimizer, Optimizer]] = []
        self._resumes_training = False

    def layer(
        self, layer: Layer, own: dict[str, Variable], path: str, count: int | None = None
    ) -> None:
        """Pair a layer's `own` variables with the saved values in the group at `path`, by name.

        `count` is the number of variables that the layer has, by default `len(own)`.
        """
        group, count = self.groups.pop(path, {}), len(own) if count is None else count
        if group and not count and not getattr(layer, "built", True):
            self.saved.add_mismatch(f"its layer {layer.name} has not been built", _BUILD)
        elif group and (count != len(group) or own.keys() != group.keys()):
            text = f"its layer {layer.name} has {count} variables, and {path} has {len(group)}"
            self.saved.add_mismatch(text, _SAME_ARGUMENTS)
        else:
            for name, entry in group.items():
                if not isinstance(own[name], np.ndarray):
                    self._variables.append((own[name], self._widened(layer, own[name], entry)))
                elif not self._holds(entry, own[name]):  # An example is tf-idf weights.
                    text = f"its layer {layer.name} has other {name}, which are not a variable"
                    self.saved.add_mismatch(text, _USE_KERAS)

    def loaded(self, layer: Layer, dry_run: _DryRun, path: str) -> None:
        """Pair a layer's variables with what its `load_own_variables` makes of a saved group."""
        if not (group := self.groups.pop(path, {})):
            return
        if not getattr(layer, "built", True):
            self.saved.add_mismatch(f"its layer {layer.name} has not been built", _BUILD)
            return
        refs = {name: entry for name, entry in group.items() if type(entry) is ArrayRef}
        store = _Store({name: self.saved.read(ref) for name, ref in refs.items()})
        try:
            assigned = dry_run(layer, store)
        except CannotLoadError as error:
            remedy = _USE_KERAS if has_custom_storage(layer) else _SAME_ARGUMENTS
            self.saved.add_mismatch(f"its layer {layer.name} {error}", remedy)
            return
        if store.used < group.keys() and not has_custom_storage(layer):
            # With LoRA, Keras does not count the arrays, and would mistake a scale for a bias.
            text = f"its layer {layer.name} loads {len(store.used)} arrays, and {path} has more"
            self.saved.add_mismatch(text, _SAME_ARGUMENTS)
            return
        for variable, new in assigned:
            same = (
                refs[name] for name, array in store.arrays.items() if _restores_as_saved(array, new)
            )
            entry = next(same, None)
            if entry is None and refs:
                entry = self.saved.variant(next(iter(refs.values())), new)
            self._variables.append((variable, UNBUILT if entry is None else entry))

    def optimizer(self, optimizer: Optimizer, path: str) -> None:
        """Pair an optimizer's variables with the values in the group at `path`, by position."""
        entries = list(self.groups.pop(path, {}).values())
        if not entries:
            self._unpaired.append((optimizer, LOST))
            return
        adapter = registry.adapter_for_class(type(optimizer))
        assert isinstance(adapter, SlotVariablesAdapter)
        for stage in self._stages(adapter, optimizer):
            if len(variables := adapter.variables(stage) or []) == len(entries):
                self._variables += zip(variables, entries, strict=True)
                self._clones += [] if stage is optimizer else [(optimizer, stage)]
                self._resumes_training = True
                return
        what = f"{len(entries)} variables, of another kind of optimizer or for other weights"
        unfitting = self.saved.graph.add_node(Node("data", entries, None, {"signature": what}))
        self._unpaired.append((optimizer, unfitting))

    def graph(self) -> Entry:
        """Return the model's graph, with a saved entry in place of each variable."""
        capture = Capture(listing=True)
        capture.walk({"model": self._model, "clones": [clone for _, clone in self._clones]})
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

    def _widened(self, layer: Layer, variable: Variable, entry: Entry) -> Entry:
        """Return a layer's saved entry, cast to float32 if Keras has saved it in 16 bits.

        Under mixed precision, Keras does that to a kernel into which it has merged LoRA factors.
        """
        if type(entry) is not ArrayRef or not hasattr(layer, "enable_lora"):
            return entry
        dtype = self.saved.graph.arrays[entry.index].dtype
        if dtype != layer.compute_dtype or "16" not in dtype or variable.dtype != "float32":
            return entry
        return self.saved.variant(entry, self.saved.read(entry).astype(np.float32))

    def _holds(self, entry: Entry, array: dtypes.Array) -> bool:
        """Whether a saved entry is an array that equals `array` once it is cast to that dtype."""
        return type(entry) is ArrayRef and _is_cast(self.saved.read(entry), array)

    def _copy(self, capture: Capture, copier: GraphCopier) -> NodeRef:
        """Copy the live model's structure into the saved graph, and return its root.

        Vocabularies, and optimizers that do not fit the file as they are, get substitute entries.
        """
        others = self._unpaired + [(h.obj, e) for h in capture.holders if (e := self._adapted(h))]
        for obj, entry in others:
            if capture.has(obj):
                copier.copies[capture.node_of(obj).index] = entry
        for optimizer, clone in self._clones:
            if capture.has(optimizer):
                copier.copies[capture.node_of(optimizer).index] = copier.copy(
                    capture.node_of(clone)
                )
        root = copier.copy(capture.node_of(self._model))
        assert type(root) is NodeRef
        return root

    def _stages(self, adapter: SlotVariablesAdapter, optimizer: Optimizer) -> Iterator[Optimizer]:
        """Yield an optimizer as it is, then an unbuilt clone, then a clone built as `fit` would."""
        yield optimizer
        yield type(optimizer).from_config(optimizer.get_config())
        yield adapter.fresh_clone(optimizer, self._model.trainable_variables)

    def _arrays(self, capture: Capture) -> list[Entry]:
        """Return the saved entry, or a placeholder, for each of the live model's arrays."""
        # Keras saves neither RNG seeds nor metrics. Any weight that the file lacks is missing.
        seeds = LOST if self._resumes_training else ABSENT
        arrays: list[Entry] = [
            seeds if re.search("seed|random_generator", info.key) else ABSENT
            for info in capture.arrays
        ]
        for variable, entry in [*((w, UNBUILT) for w in self._model.weights), *self._variables]:
            if (index := capture.index_of(variable)) is not None:
                arrays[index] = entry
        return arrays

    def _adapted(self, holder: StatefulObject) -> Entry:
        """Return a placeholder for state that `adapt` computes, or `None` for any other state.

        Keras's files hold a vocabulary only as text, so it is compared with the live one and not
        restored.
        """
        layer = getattr(holder.obj, "layer", None)
        if not isinstance(holder.adapter, ReadsUntyped) or layer is None:
            return None
        path = self.paths.get(id(layer), "")
        # `TextVectorization` saves a second copy of the vocabulary.
        self.groups.pop(f"assets/{path.rpartition('/')[0]}", None)
        text = self.groups.pop(f"assets/{path}", {}).get("vocabulary.txt")
        if text is None:
            return LOST if getattr(layer, "input_vocabulary", None) is None else ABSENT
        if values.plain(text) != "\n".join(map(str, layer.get_vocabulary())):
            remedy = "Adapt it to the data that it had, or load the model with Keras."
            self.saved.add_mismatch(f"its layer {layer.name} has another vocabulary", remedy)
        return ABSENT
