"""Layers, models, metrics and seed generators. Their parts go by attribute, or else by position.

Keras's own names are no use here: it counts them up for the whole process, as in `dense_7`.
"""

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np

from keepstep.adapters.keras import dry_run, private
from keepstep.adapters.keras_common import keras_files, layer_pairing, models
from keepstep.adapters.keras_common.tracked_items import HolderAdapter, InPlaceAdapter
from keepstep.graph.adapter import (
    Children,
    Info,
    ModelFile,
    PairsChildren,
    ReadsModelFiles,
    ReadsUntyped,
    Refresh,
)
from keepstep.manifest.saved import Edge, SavedGraph
from keepstep.manifest.schema import Entry

_TRACKED = (
    keras.Variable,
    keras.layers.Layer,
    keras.metrics.Metric,
    keras.random.SeedGenerator,
    private.BaseOptimizer,
)
HOLDERS = HolderAdapter(lambda obj: isinstance(obj, _TRACKED))


def public(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Attributes without their leading underscore, which Keras adds and drops between versions."""
    return {
        name if name.lstrip("_") in ("", *attributes) else name.lstrip("_"): value
        for name, value in attributes.items()
    }


def inside(value: Any) -> Iterator[Any]:
    """The tracked objects in a value, however it nests them."""
    if isinstance(value, _TRACKED):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from inside(part)


def _is_unseen(part: Any) -> bool:
    return isinstance(part, keras.metrics.Metric | keras.random.SeedGenerator)


class Stack(list[Any]):
    """The layers of a sequential or a functional model, and the outputs of a functional one."""

    __slots__ = ("outputs",)
    outputs: list[Any]


class StackAdapter(HolderAdapter, PairsChildren):
    """Has those layers paired by more than their position."""

    def __init__(self) -> None:
        super().__init__(lambda obj: isinstance(obj, _TRACKED))

    def pair_children(
        self, obj: Any, children: Children, graph: SavedGraph, node: int
    ) -> dict[str, Edge | None]:
        return layer_pairing.pair(graph, node, children, "", partial(self._flow, obj))

    def _flow(self, obj: Any) -> Info:
        return layer_pairing.flow_info(obj.outputs, obj) if obj.outputs else {}

    def info(self, obj: Any) -> Info | None:
        return self._flow(obj) or None


@dataclass(eq=False)
class Boundaries:
    """Stands for the bins that a `Discretization` has from `adapt`."""

    layer: Any


class BoundariesAdapter(ReadsUntyped):
    """The state has them as an array, which is empty before `adapt`."""

    name, holds_user_arrays = "keras.Boundaries", False

    def get_state(self, obj: Any) -> Any:
        return {"values": np.array(obj.layer.bin_boundaries or [], np.float64)}

    def set_state(self, obj: Any, state: Any) -> None:
        before = obj.layer.bin_boundaries
        obj.layer.bin_boundaries = np.asarray(state["values"]).tolist() or None
        if before is not None and before != obj.layer.bin_boundaries:
            _forget_traces()


def _adapted(layer: Any) -> dict[str, Any]:
    """What `adapt` gives a layer, where that is in none of its variables."""
    if isinstance(layer, keras.layers.StringLookup | keras.layers.IntegerLookup):
        # These layers need TensorFlow on every backend. The others must not import it.
        from keepstep.adapters.tensorflow.vocabularies import Vocabulary

        return {"vocabulary": Vocabulary(layer)}
    if isinstance(layer, keras.layers.Discretization) and layer.num_bins is not None:
        return {"bin_boundaries": Boundaries(layer)}
    return {}


class PartAdapter(InPlaceAdapter, layer_pairing.IgnoresUnderscores):
    """Metrics and seed generators, and the base for layers."""

    def children(self, obj: Any) -> dict[Any, Any]:
        attributes = self.attributes(obj)
        children = HOLDERS.pick(attributes.items())
        named = {id(part) for name in children for part in inside(attributes[name])}
        rest = {id(part): part for part in private.tracked(obj) if id(part) not in named}
        parts = [part for part in rest.values() if not isinstance(part, keras.layers.InputLayer)]
        return public(children) | {f"part-{index}": part for index, part in enumerate(parts)}

    def attributes(self, obj: Any) -> dict[str, Any]:
        """The candidates for being children."""
        return private.attributes(obj)


def _stored_variables(part: Any) -> dict[str, Any]:
    if isinstance(part, keras.layers.TorchModuleWrapper):  # It would give copies.
        return dict(part.module.state_dict(keep_vars=True))
    store: dict[str, Any] = {}
    if hasattr(part, "save_own_variables"):
        part.save_own_variables(store)
    return store


def _finalize_for_jit(layer: Any) -> None:
    """Have a layer on the JAX backend copy its variables again."""
    import jax

    before = {name: held for name, held in vars(layer).items() if isinstance(held, jax.Array)}
    layer.finalize_state()
    if any(not np.array_equal(old, getattr(layer, name)) for name, old in before.items()):
        _forget_traces()


def _forget_traces() -> None:
    """`jax.jit` keeps what `adapt` has worked out as constants, and does not see them change."""
    if keras.backend.backend() == "jax":
        sys.modules["jax"].clear_caches()


_KERAS = keras_files.Keras(
    private.saved_attributes,
    _stored_variables,
    private.snake_case,
    dry_run.is_needed,
    dry_run.assignments,
)


class LayerAdapter(PartAdapter, layer_pairing.KerasLayerAdapter, ReadsModelFiles):
    """Layers and models. A compiled model has its optimizer as a child."""

    def translate(self, obj: Any, saved: ModelFile) -> Entry:
        if not isinstance(obj, keras.Model):
            return None
        private.take_back_state(obj)
        return keras_files.translate(_KERAS, obj, saved)

    def children(self, obj: Any) -> dict[Any, Any]:
        if isinstance(obj, keras.layers.TorchModuleWrapper):  # Keras knows only its parameters.
            return super().children(obj) | {"module": obj.module}
        children = super().children(obj) | _adapted(obj)
        if private.is_graph(obj) and "layers" in children:
            stack = children["layers"] = Stack(obj.layers)
            stack.outputs = [] if isinstance(obj, keras.Sequential) else obj.outputs
        return children

    def optional_children(self, obj: Any) -> dict[str, bool]:
        return dict.fromkeys(_adapted(obj), False)

    def may_add_weights(self, obj: Any) -> bool:
        return not obj.built

    def refresher(self, obj: Any) -> Refresh | None:
        if isinstance(obj, keras.Model):
            return models.step_retracer(obj, private.all_layers(obj))
        # `Normalization` computes with copies of its variables. Layers that have none would
        # work their state out again from no data.
        finalize = getattr(obj, "finalize_state", None)
        finalize = finalize if obj.built and obj.variables else None
        if finalize is not None and keras.backend.backend() == "jax":
            finalize = partial(_finalize_for_jit, obj)
        if not (hasattr(obj, "adapt") and "tensorflow" in sys.modules):
            return finalize
        from keepstep.adapters.tensorflow import (
            traced_constants,  # `tf.data` traces on any backend.
        )

        return traced_constants.refresher(obj, finalize)

    def attributes(self, obj: Any) -> dict[str, Any]:
        if isinstance(obj, keras.Model):
            private.take_back_state(obj)
        attributes = private.attributes(obj)
        return {"layers": obj.layers} | attributes if private.is_graph(obj) else attributes

    def non_weights(self, obj: Any) -> list[str]:
        held = {name: list(inside(v)) for name, v in public(private.attributes(obj)).items()}
        unseen = [name for name, parts in held.items() if parts and all(map(_is_unseen, parts))]
        return [*unseen, *self.optional_children(obj)]

    def info(self, obj: Any) -> Info | None:
        info: Info = {"unseen": names} if (names := " ".join(self.non_weights(obj))) else {}
        # A model's config lacks these for a layer inside another, as in `MultiHeadAttention`.
        if all(getattr(obj, name, None) for name in ("lora_enabled", "lora_rank", "lora_alpha")):
            info["lora"] = json.dumps([int(obj.lora_rank), float(obj.lora_alpha)])
        if not isinstance(obj, keras.Model):
            return info or None
        private.take_back_state(obj)
        info |= models.config_info("keras", obj, keras.saving.serialize_keras_object)
        # Where TensorFlow's format has the layers.
        if isinstance(obj, keras.Sequential):
            info["operations"] = "sequential"
        elif private.is_graph(obj):
            places = (i for i, op in enumerate(obj.operations) if isinstance(op, keras.Layer))
            info["operations"] = " ".join(map(str, places))
        return info
