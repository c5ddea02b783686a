"""The optimizers of TensorFlow 1, and what those of tf_keras share with them."""

from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from keepstep.adapters.keras_common.slot_variables import SlotMaker, Slots
from keepstep.adapters.python.objects import builtin_optimizer_name
from keepstep.adapters.tensorflow import private, variables
from keepstep.adapters.tensorflow.trackables import HOLDERS


def with_weights(by_key: dict[Hashable, dict[str, Any]]) -> Slots:
    """Slots beside their weights. For a weight that no longer exists, a slot stands in."""
    found = []
    for key, slots in by_key.items():
        weight = variables.by_key(key)
        if weight is not None and private.in_graph_mode(weight):
            # Its key is then only a name, which a variable in another graph may have too.
            graphs = {slot.graph for slot in slots.values() if private.in_graph_mode(slot)}
            weight = weight if graphs <= {weight.graph} else None
        if weight is not None or slots:
            found.append((next(iter(slots.values())) if weight is None else weight, slots))
    return found


class V1Adapter(SlotMaker):
    """Subclasses of `tf.compat.v1.train.Optimizer`."""

    finds_viewed_weights = True

    def signature(self, obj: Any) -> str:
        return builtin_optimizer_name(obj, tf.compat.v1.train)

    def all_slots(self, obj: Any) -> Slots:
        return with_weights(private.v1_slots(obj))

    def children(self, obj: Any) -> dict[str, Any]:
        return HOLDERS.pick(private.children(obj).items())

    def variables(self, obj: Any) -> list[Any]:
        return list(obj.variables())

    def twin(self, obj: Any, weights: list[Any]) -> Any:
        return private.v1_twin(obj, weights)
