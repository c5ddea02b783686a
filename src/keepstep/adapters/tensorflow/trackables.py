"""The adapter for `tf.Module` and other trackable objects. It uses TensorFlow's child names."""

from collections.abc import Mapping

import tensorflow as tf

from keepstep.adapters.keras_common.tracked_items import InPlaceAdapter, TrackedItemsAdapter
from keepstep.adapters.tensorflow import private, resources
from keepstep.graph.adapter import Adapter, RefusedError

_NOT_STATE = (
    tf.data.Dataset,
    tf.types.experimental.PolymorphicFunction,
    tf.types.experimental.ConcreteFunction,
    # A `keepstep.Checkpoint` among a module's attributes is what saves the module.
    private.TrackedByAttributes,
)


def tracks(obj: object) -> bool:
    """Whether an attribute is state, or an empty list or dict to which state may be added later."""
    if isinstance(obj, private.WRAPPERS):
        return isinstance(obj, list | Mapping) and not len(obj)
    return isinstance(obj, private.Trackable) and not isinstance(obj, _NOT_STATE)


TRACKED_ITEMS = TrackedItemsAdapter(tracks)


class TrackableAdapter(InPlaceAdapter):
    """Handles any object that `tf.train.Checkpoint` accepts."""

    def resolve(self, obj: private.Trackable) -> tuple[Adapter, object]:
        if isinstance(obj, tf.data.Dataset):
            raise RefusedError("a dataset has no position. Track iter(dataset), and read from that")
        if private.has_own_state(type(obj)):
            return resources.RESOURCES, obj
        if private.has_old_style_state(type(obj)):
            raise RefusedError(
                f"a {type(obj).__name__} exposes its state only to TensorFlow's saver. Give it "
                "an adapter with keepstep.register_adapter"
            )
        return self, obj

    def children(self, obj: private.Trackable) -> dict[str, object]:
        return TRACKED_ITEMS.pick(private.children(obj).items())
