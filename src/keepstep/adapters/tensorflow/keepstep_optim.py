"""The adapter for the optimizers of `keepstep.optim.tensorflow`.

They are saved exactly as Keras 2's legacy optimizers are, so each continues the other's run.
"""

import tensorflow as tf

from keepstep.adapters.keras_common.slot_variables import Slots, SlotVariablesAdapter
from keepstep.adapters.tensorflow import private, sharded
from keepstep.adapters.tensorflow.trackables import TRACKED_ITEMS
from keepstep.optim.tensorflow import Optimizer as Optimizer


class KeepstepOptimizerAdapter(SlotVariablesAdapter):
    """Handles any subclass of `keepstep.optim.tensorflow.Optimizer`."""

    def signature(self, obj: Optimizer) -> str:
        # The variants have the same slots, but use them differently.
        return obj.rule.name if obj.variant == "legacy" else f"{obj.rule.name} ({obj.variant})"

    def all_slots(self, obj: Optimizer) -> Slots:
        return sharded.joined(obj.slots_by_weight())

    def children(self, obj: Optimizer) -> dict[str, object]:
        return TRACKED_ITEMS.pick(private.children(obj).items())

    def variables(self, obj: Optimizer) -> list[tf.Variable]:
        return [] if obj.is_stateless() else obj.variables()

    def fresh_clone(self, obj: Optimizer, weights: list[tf.Variable]) -> Optimizer:
        clone = type(obj).from_config(obj.get_config())
        clone.build(weights)
        return clone
