"""Layers, models, metrics and seed generators. Their parts go by attribute, or else by position.

Keras's own names are no use here: it counts them up for the whole process, as in `dense_7`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from keepstep.adapters import configs
from keepstep.adapters.holders import HolderAdapter, InPlaceAdapter
from keepstep.adapters.keras import private
from keepstep.graph.adapter import Info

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


class PartAdapter(InPlaceAdapter):
    """Metrics and seed generators, and the base for layers."""

    underscored = True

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


class LayerAdapter(PartAdapter):
    """Layers and models. A compiled model has its optimizer as a child."""

    def children(self, obj: Any) -> dict[Any, Any]:
        if isinstance(obj, keras.layers.TorchModuleWrapper):  # Keras knows only its parameters.
            return super().children(obj) | {"module": obj.module}
        return super().children(obj)

    def refresher(self, obj: Any) -> Callable[[], None] | None:
        # `Normalization` computes with copies of its variables. Layers that have none would
        # work their state out again from no data.
        finalize = getattr(obj, "finalize_state", None)
        return finalize if finalize and obj.built and obj.variables else None

    def attributes(self, obj: Any) -> dict[str, Any]:
        if isinstance(obj, keras.Model):
            private.take_back_state(obj)
        attributes = private.attributes(obj)
        return {"layers": obj.layers} | attributes if private.is_graph(obj) else attributes

    def unseen(self, obj: Any) -> list[str]:
        held = {name: list(inside(v)) for name, v in public(private.attributes(obj)).items()}
        return [name for name, parts in held.items() if parts and all(map(_is_unseen, parts))]

    def info(self, obj: Any) -> Info | None:
        info: Info = {"unseen": names} if (names := " ".join(self.unseen(obj))) else {}
        if not isinstance(obj, keras.Model):
            return info or None
        private.take_back_state(obj)
        info |= configs.describe("keras", obj, keras.saving.serialize_keras_object)
        # Where TensorFlow's format has the layers.
        if isinstance(obj, keras.Sequential):
            info["operations"] = "sequential"
        elif private.is_graph(obj):
            places = (i for i, op in enumerate(obj.operations) if isinstance(op, keras.Layer))
            info["operations"] = " ".join(map(str, places))
        return info
