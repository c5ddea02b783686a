"""Adapters for layers, models, metrics and seed generators.

Their parts are matched by attribute name, or else by position. Keras's own names, such as
`dense_7`, are not used, since they come from a counter for the whole process.
"""

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import keras
import numpy as np

from keepstep.adapters.keras import dry_run, private
from keepstep.adapters.keras_common import keras_files, layer_pairing, models
from keepstep.adapters.keras_common.tracked_items import InPlaceAdapter, TrackedItemsAdapter
from keepstep.graph.adapter import (
    Children,
    Info,
    ModelFile,
    PairsChildren,
    ReadsModelFiles,
    ReadsUntyped,
    Refresh,
)
from keepstep.manifest import dtypes
from keepstep.manifest.saved import Edge, SavedGraph
from keepstep.manifest.schema import Entry

_TRACKED = (
    keras.Variable,
    keras.layers.Layer,
    keras.metrics.Metric,
    keras.random.SeedGenerator,
    private.BaseOptimizer,
)
TRACKED_ITEMS = TrackedItemsAdapter(lambda obj: isinstance(obj, _TRACKED))


def without_underscores(attributes: Mapping[str, object]) -> dict[str, object]:
    """Strip leading underscores from names, since Keras adds and drops them between versions."""
    return {
        name if name.lstrip("_") in ("", *attributes) else name.lstrip("_"): value
        for name, value in attributes.items()
    }


def tracked_in(value: object) -> Iterator[object]:
    """Yield the variables, layers and other Keras objects in a value's nested lists and dicts."""
    if isinstance(value, _TRACKED):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tracked_in(part)


def _is_non_weight(part: object) -> bool:
    return isinstance(part, keras.metrics.Metric | keras.random.SeedGenerator)


class Stack(list[keras.Layer]):
    """A list of the layers of a sequential or a functional model.

    `outputs` holds a functional model's output tensors, and is empty for a sequential model.
    """

    __slots__ = ("outputs",)
    outputs: list[keras.KerasTensor]


class StackAdapter(TrackedItemsAdapter, PairsChildren):
    """Handles a `Stack`, whose layers are paired by `layer_pairing` rather than by position."""

    def __init__(self) -> None:
        super().__init__(lambda obj: isinstance(obj, _TRACKED))

    def pair_children(
        self, obj: Stack, children: Children, graph: SavedGraph, node: int
    ) -> dict[str, Edge | None]:
        return layer_pairing.pair(graph, node, children, "", partial(self._flow, obj))

    def _flow(self, obj: Stack) -> Info:
        """Return the order in which data flows through the layers, or `{}` for a `Sequential`."""
        return layer_pairing.flow_info(obj.outputs, obj) if obj.outputs else {}

    def info(self, obj: Stack) -> Info | None:
        return self._flow(obj) or None


@dataclass(eq=False)
class Boundaries:
    """A proxy for the bin boundaries that `adapt` has computed for a `Discretization` layer."""

    layer: keras.layers.Discretization


class BoundariesAdapter(ReadsUntyped):
    """Saves the boundaries as an array, which is empty before `adapt` has been called."""

    name, holds_user_arrays = "keras.Boundaries", False

    def get_state(self, obj: Boundaries) -> dict[str, dtypes.Array]:
        return {"values": np.array(obj.layer.bin_boundaries or [], np.float64)}

    def set_state(self, obj: Boundaries, state: dict[str, dtypes.Array]) -> None:
        before = obj.layer.bin_boundaries
        obj.layer.bin_boundaries = np.asarray(state["values"]).tolist() or None
        if before is not None and before != obj.layer.bin_boundaries:
            _forget_traces()


def _adapted(layer: keras.Layer) -> dict[str, object]:
    """Return stand-ins that save and restore a layer's vocabulary or bin boundaries.

    Keras's `adapt` keeps those outside the layer's variables.
    """
    if isinstance(layer, keras.layers.StringLookup | keras.layers.IntegerLookup):
        # These layers need TensorFlow on every backend. Other layers must not import it.
        from keepstep.adapters.tensorflow.vocabularies import Vocabulary

        return {"vocabulary": Vocabulary(layer)}
    if isinstance(layer, keras.layers.Discretization) and layer.num_bins is not None:
        return {"bin_boundaries": Boundaries(layer)}
    return {}


class PartAdapter(InPlaceAdapter, layer_pairing.IgnoresUnderscores):
    """Handles metrics and seed generators. It is also the base of the adapter for layers."""

    def children(
        self, obj: keras.Layer | keras.Metric | keras.random.SeedGenerator
    ) -> dict[str, object]:
        attributes = self.attributes(obj)
        children = TRACKED_ITEMS.pick(attributes.items())
        named = {id(part) for name in children for part in tracked_in(attributes[name])}
        rest = {id(part): part for part in private.tracked(obj) if id(part) not in named}
        parts = [part for part in rest.values() if not isinstance(part, keras.layers.InputLayer)]
        return without_underscores(children) | {
            f"part-{index}": part for index, part in enumerate(parts)
        }

    def attributes(
        self, obj: keras.Layer | keras.Metric | keras.random.SeedGenerator
    ) -> dict[str, object]:
        """Return the attributes among which to search for children."""
        return private.attributes(obj)


def _stored_variables(part: keras.Layer) -> dict[str, keras.Variable]:
    """Return the variables that Keras would save for a layer, by their names in its file."""
    # This wrapper's `save_own_variables` would store copies, and not the live tensors.
    if isinstance(part, keras.layers.TorchModuleWrapper):
        return dict(part.module.state_dict(keep_vars=True))
    store: dict[str, keras.Variable] = {}
    if hasattr(part, "save_own_variables"):
        part.save_own_variables(store)
    return store


def _finalize_for_jit(layer: keras.Layer) -> None:
    """Make a layer on the JAX backend recompute the values that it derives from its variables."""
    import jax

    before = {name: held for name, held in vars(layer).items() if isinstance(held, jax.Array)}
    layer.finalize_state()
    if any(not np.array_equal(old, getattr(layer, name)) for name, old in before.items()):
        _forget_traces()


def _forget_traces() -> None:
    """Clear JAX's caches, since `jax.jit` holds the results of `adapt` as constants."""
    if keras.backend.backend() == "jax":
        sys.modules["jax"].clear_caches()


_FILE_CONVENTIONS = keras_files.FileConventions(
    private.saved_attributes,
    _stored_variables,
    private.snake_case,
    dry_run.is_needed,
    dry_run.assignments,
)


class LayerAdapter(PartAdapter, layer_pairing.KerasLayerAdapter, ReadsModelFiles):
    """Handles layers and models. A compiled model has its optimizer as a child."""

    def translate(self, obj: keras.Layer, saved: ModelFile) -> Entry:
        if not isinstance(obj, keras.Model):
            return None
        private.take_back_state(obj)
        return keras_files.translate(_FILE_CONVENTIONS, obj, saved)

    def children(self, obj: keras.Layer) -> dict[str, object]:
        # Keras tracks only the module's parameters.
        if isinstance(obj, keras.layers.TorchModuleWrapper):
            return super().children(obj) | {"module": obj.module}
        children = super().children(obj) | _adapted(obj)
        if private.is_graph(obj) and "layers" in children:
            stack = children["layers"] = Stack(obj.layers)
            stack.outputs = [] if isinstance(obj, keras.Sequential) else obj.outputs
        return children

    def optional_children(self, obj: keras.Layer) -> dict[str, bool]:
        return dict.fromkeys(_adapted(obj), False)

    def may_add_weights(self, obj: keras.Layer) -> bool:
        return not obj.built

    def refresher(self, obj: keras.Layer) -> Refresh | None:
        if isinstance(obj, keras.Model):
            return models.step_retracer(obj, private.all_layers(obj))
        # `Normalization` computes with copies of its variables, which `finalize_state` renews. In a
        # layer without variables, that method would recompute the state from no data.
        finalize = getattr(obj, "finalize_state", None)
        finalize = finalize if obj.built and obj.variables else None
        if finalize is not None and keras.backend.backend() == "jax":
            finalize = partial(_finalize_for_jit, obj)
        if not (hasattr(obj, "adapt") and "tensorflow" in sys.modules):
            return finalize
        from keepstep.adapters.tensorflow import (
            traced_constants,  # `tf.data` traces layers on any backend.
        )

        return traced_constants.refresher(obj, finalize)

    def attributes(self, obj: keras.Layer) -> dict[str, object]:
        if isinstance(obj, keras.Model):
            private.take_back_state(obj)
        attributes = private.attributes(obj)
        return {"layers": obj.layers} | attributes if private.is_graph(obj) else attributes

    def non_weights(self, obj: keras.Layer) -> list[str]:
        held = {
            name: list(tracked_in(v))
            for name, v in without_underscores(private.attributes(obj)).items()
        }
        names = [name for name, parts in held.items() if parts and all(map(_is_non_weight, parts))]
        return [*names, *self.optional_children(obj)]

    def info(self, obj: keras.Layer) -> Info | None:
        info: Info = {"unseen": names} if (names := " ".join(self.non_weights(obj))) else {}
        # A model's config omits the LoRA settings of a nested layer, as in `MultiHeadAttention`.
        if all(getattr(obj, name, None) for name in ("lora_enabled", "lora_rank", "lora_alpha")):
            info["lora"] = json.dumps([int(obj.lora_rank), float(obj.lora_alpha)])
        if not isinstance(obj, keras.Model):
            return info or None
        private.take_back_state(obj)
        info |= models.config_info("keras", obj, keras.saving.serialize_keras_object)
        # Record the layers' positions, which TensorFlow's checkpoint format uses.
        if isinstance(obj, keras.Sequential):
            info["operations"] = "sequential"
        elif private.is_graph(obj):
            places = (i for i, op in enumerate(obj.operations) if isinstance(op, keras.Layer))
            info["operations"] = " ".join(map(str, places))
        return info
