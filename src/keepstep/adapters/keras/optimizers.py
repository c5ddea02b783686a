"""Keras 3 optimizers. A slot is an item of a list that has one for each weight."""

import weakref
from typing import Any

import keras
import numpy as np

from keepstep.adapters import host
from keepstep.adapters.keras import layers, private
from keepstep.adapters.keras_common.slot_variables import SlotMaker, Slots, parallel_lists
from keepstep.adapters.python.objects import builtin_optimizer_name
from keepstep.graph.adapter import Fill, View
from keepstep.manifest.payload import Payload


class KerasOptimizerAdapter(SlotMaker):
    """Any of them, also those that wrap others."""

    def signature(self, obj: Any) -> str:
        return builtin_optimizer_name(obj, keras.optimizers)

    def all_slots(self, obj: Any) -> Slots:
        return _lists(obj)[0]

    def children(self, obj: Any) -> dict[str, Any]:
        slots, lists = _lists(obj)
        attributes = {k: v for k, v in _attributes(obj).items() if k not in lists}
        children = layers.HOLDERS.pick(attributes.items())
        named = {id(part) for name in children for part in layers.inside(attributes[name])}
        named |= {id(slot) for _, held in slots for slot in held.values()}
        rest = [variable for variable in private.own_variables(obj) if id(variable) not in named]
        if isinstance(obj, keras.optimizers.LossScaleOptimizer) and not obj.built:
            children["dynamic_scale"] = FirstScale(obj)
        return children | {f"part-{index}": variable for index, variable in enumerate(rest)}

    def variables(self, obj: Any) -> list[Any]:
        return list(obj.variables)

    def twin(self, obj: Any, weights: list[Any]) -> Any:
        twin = type(obj).from_config(obj.get_config())
        twin.build(weights)
        return twin


def _attributes(optimizer: Any) -> dict[str, Any]:
    return layers.public(private.attributes(optimizer))


def _lists(optimizer: Any) -> tuple[Slots, set[str]]:
    weights = private.weights_of(optimizer)
    return parallel_lists(_attributes(optimizer).items(), weights, keras.Variable)


class FirstScale:
    """Stands for the scale of an unbuilt `LossScaleOptimizer`, which it uses before it builds."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = weakref.proxy(optimizer)


class FirstScaleAdapter(host.HostArrayAdapter):
    """Reads and sets `initial_scale`, with which the variable then starts."""

    def view(self, obj: Any) -> View:
        return View(id(obj), "float32", (), "numpy", fill=Fill.ADOPT)

    def payloads(self, objs: Any) -> list[Payload]:
        return host.payloads_of([np.array(obj.optimizer.initial_scale, "float32") for obj in objs])

    def adopt(self, obj: Any, new: Any) -> None:
        obj.optimizer.initial_scale = float(new)

    def clone(self, obj: Any, *, values: bool = True) -> Any:
        return obj
