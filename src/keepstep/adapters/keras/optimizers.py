"""Adapters for Keras 3 optimizers.

They keep each kind of slot, such as the momentums, in a list with one variable for each weight.
"""

import weakref
from collections.abc import Sequence

import keras
import numpy as np

from keepstep.adapters import host
from keepstep.adapters.keras import layers, private
from keepstep.adapters.keras_common.slot_variables import (
    Slots,
    SlotVariablesAdapter,
    parallel_lists,
)
from keepstep.adapters.python.objects import builtin_optimizer_name
from keepstep.graph.adapter import Fill, View
from keepstep.manifest import dtypes
from keepstep.manifest.payload import Payload


class KerasOptimizerAdapter(SlotVariablesAdapter):
    """Handles any Keras 3 optimizer, including those that wrap another."""

    def signature(self, obj: keras.Optimizer) -> str:
        return builtin_optimizer_name(obj, keras.optimizers)

    def all_slots(self, obj: keras.Optimizer) -> Slots:
        return _lists(obj)[0]

    def children(self, obj: keras.Optimizer) -> dict[str, object]:
        slots, lists = _lists(obj)
        attributes = {k: v for k, v in _attributes(obj).items() if k not in lists}
        children = layers.TRACKED_ITEMS.pick(attributes.items())
        named = {id(part) for name in children for part in layers.tracked_in(attributes[name])}
        named |= {id(slot) for _, held in slots for slot in held.values()}
        rest = [variable for variable in private.own_variables(obj) if id(variable) not in named]
        if isinstance(obj, keras.optimizers.LossScaleOptimizer) and not obj.built:
            children["dynamic_scale"] = FirstScale(obj)
        return children | {f"part-{index}": variable for index, variable in enumerate(rest)}

    def variables(self, obj: keras.Optimizer) -> list[keras.Variable]:
        return list(obj.variables)

    def fresh_clone(self, obj: keras.Optimizer, weights: list[keras.Variable]) -> keras.Optimizer:
        clone = type(obj).from_config(obj.get_config())
        clone.build(weights)
        return clone


def _attributes(optimizer: keras.Optimizer) -> dict[str, object]:
    return layers.without_underscores(private.attributes(optimizer))


def _lists(optimizer: keras.Optimizer) -> tuple[Slots, set[str]]:
    """Return each weight with its slots, and the names of the attributes that list those slots."""
    weights = private.weights_of(optimizer)
    return parallel_lists(_attributes(optimizer).items(), weights, keras.Variable)


class FirstScale:
    """A proxy for the initial loss scale of a `LossScaleOptimizer` that has not been built.

    The optimizer uses that scale before it creates the variable for it.
    """

    def __init__(self, optimizer: keras.optimizers.LossScaleOptimizer) -> None:
        self.optimizer: keras.optimizers.LossScaleOptimizer = weakref.proxy(optimizer)


class FirstScaleAdapter(host.HostArrayAdapter):
    """Reads and sets `initial_scale`, which becomes the scale variable's first value."""

    def view(self, obj: FirstScale) -> View:
        return View(id(obj), "float32", (), "numpy", fill=Fill.ADOPT)

    def payloads(self, objs: Sequence[FirstScale]) -> list[Payload]:
        return host.payloads_of([np.array(obj.optimizer.initial_scale, "float32") for obj in objs])

    def adopt(self, obj: FirstScale, new: dtypes.Array) -> None:
        obj.optimizer.initial_scale = float(new)

    def clone(self, obj: FirstScale, *, values: bool = True) -> FirstScale:
        return obj
