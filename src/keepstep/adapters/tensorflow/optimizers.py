"""The adapter for TensorFlow 1 optimizers, and what it shares with those for `tf_keras`."""

from collections.abc import Hashable

import tensorflow as tf

from keepstep.adapters.keras_common.slot_variables import Slots, SlotVariablesAdapter
from keepstep.adapters.python.objects import builtin_optimizer_name
from keepstep.adapters.tensorflow import private, sharded, variables
from keepstep.adapters.tensorflow.trackables import TRACKED_ITEMS


def with_weights(by_key: dict[Hashable, dict[str, tf.Variable]]) -> Slots:
    """Turn slots by weight key into a list of each weight with its slots.

    An optimizer refers to a weight only by a key, such as its unique ID. If the weight no longer
    exists, its first slot stands in for it.
    """
    found = []
    for key, slots in by_key.items():
        weight = variables.by_key(key)
        if weight is not None and private.in_graph_mode(weight):
            # In graph mode the key is only a name, which a variable in another graph may have too.
            graphs = {slot.graph for slot in slots.values() if private.in_graph_mode(slot)}
            weight = weight if graphs <= {weight.graph} else None
        if weight is not None or slots:
            found.append((next(iter(slots.values())) if weight is None else weight, slots))
    return sharded.joined(found)


class V1Adapter(SlotVariablesAdapter):
    """Handles subclasses of `tf.compat.v1.train.Optimizer`."""

    finds_viewed_weights = True

    def signature(self, obj: tf.compat.v1.train.Optimizer) -> str:
        return builtin_optimizer_name(obj, tf.compat.v1.train)

    def all_slots(self, obj: tf.compat.v1.train.Optimizer) -> Slots:
        return with_weights(private.v1_slots(obj))

    def children(self, obj: tf.compat.v1.train.Optimizer) -> dict[str, object]:
        return TRACKED_ITEMS.pick(private.children(obj).items())

    def variables(self, obj: tf.compat.v1.train.Optimizer) -> list[tf.Variable]:
        return list(obj.variables())

    def fresh_clone(
        self, obj: tf.compat.v1.train.Optimizer, weights: list[tf.Variable]
    ) -> tf.compat.v1.train.Optimizer:
        return private.v1_fresh_clone(obj, sharded.split(weights))
