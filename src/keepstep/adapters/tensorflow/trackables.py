"""The adapter for `tf.Module` and other trackable objects. It uses TensorFlow's child names."""

from collections.abc import Mapping

import tensorflow as tf

from keepstep.adapters.keras_common.tracked_items import InPlaceAdapter, TrackedItemsAdapter
from keepstep.adapters.tensorflow import private, resources
from keepstep.graph.adapter import Adapter, HasOptionalChildren, RefusedError

_STATELESS = (
    tf.data.Dataset,
    tf.types.experimental.PolymorphicFunction,
    tf.types.experimental.ConcreteFunction,
)


def tracks(obj: object) -> bool:
    """Whether an attribute is state, or an empty list or dict to which state may be added later."""
    if isinstance(obj, private.WRAPPERS):
        return isinstance(obj, list | Mapping) and not len(obj)
    return isinstance(obj, private.Trackable) and not isinstance(obj, _STATELESS)


TRACKED_ITEMS = TrackedItemsAdapter(tracks)


class TrackableAdapter(InPlaceAdapter, HasOptionalChildren):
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
        named = private.children(obj).items()
        return TRACKED_ITEMS.pick((name, child) for name, child in named if not _saves(child, obj))

    def optional_children(self, obj: private.Trackable) -> dict[str, bool]:
        # Checkpoints from keepstep 0.1 lack the `Checkpoint`s among an object's attributes. That
        # loses nothing if one tracks only other attributes of the object.
        named = private.children(obj)
        siblings = set(map(id, named.values()))
        return {
            name: not siblings.issuperset(map(id, _tracked_by(child)))
            for name, child in named.items()
            if isinstance(child, private.TrackedByAttributes)
        }


def _tracked_by(checkpoint: private.TrackedByAttributes) -> list[object]:
    root = private.root_of(checkpoint)
    return [*([] if root is None else [root]), *vars(checkpoint).values()]


def _saves(child: object, holder: object) -> bool:
    """Whether an attribute is a `Checkpoint` that saves its holder, and so is no part of it."""
    if not isinstance(child, private.TrackedByAttributes):
        return False
    return any(tracked is holder for tracked in _tracked_by(child))
