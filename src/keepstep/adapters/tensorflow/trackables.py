"""Modules, templates and all else that TensorFlow tracks, under the names that it uses itself."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keepstep.adapters.keras_common.tracked_items import HolderAdapter, InPlaceAdapter
from keepstep.adapters.tensorflow import private, resources
from keepstep.graph.adapter import Adapter, RefusedError

_STATELESS = (
    tf.data.Dataset,
    tf.types.experimental.PolymorphicFunction,
    tf.types.experimental.ConcreteFunction,
)


def tracks(obj: Any) -> bool:
    """Whether an attribute is state, or a list or a dict to which state may yet be added."""
    if isinstance(obj, private.WRAPPERS):
        return isinstance(obj, list | Mapping) and not len(obj)
    return isinstance(obj, private.Trackable) and not isinstance(obj, _STATELESS)


HOLDERS = HolderAdapter(tracks)


class TrackableAdapter(InPlaceAdapter):
    """Any object that `tf.train.Checkpoint` would take."""

    def resolve(self, obj: Any) -> tuple[Adapter, object]:
        if isinstance(obj, tf.data.Dataset):
            raise RefusedError("a dataset has no position. Track iter(dataset), and read from that")
        if private.has_own_state(type(obj)):
            return resources.RESOURCES, obj
        if private.has_old_style_state(type(obj)):
            raise RefusedError(
                f"a {type(obj).__name__} hands its state only to TensorFlow's saver. Give it "
                "an adapter with keepstep.register_adapter"
            )
        return self, obj

    def children(self, obj: Any) -> dict[Any, Any]:
        return HOLDERS.pick(private.children(obj).items())
