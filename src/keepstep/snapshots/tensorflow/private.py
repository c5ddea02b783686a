"""The private parts of TensorFlow that snapshots use. `tests/snapshots/` pins them."""

from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.framework import op_def_registry

# The base class of the values that `tf.function` can split into tensors and rebuild.
CompositeTensor = tf.__internal__.CompositeTensor
# A trackable object. Unlike in a `tf.Module`, `variables` and `trainable_variables` can be
# assigned.
StatefulObject = tf.__internal__.tracking.AutoTrackable


def parse(data: bytes) -> Any:
    """Parse the contents of a `saved_model.pb` into its protocol buffer message."""
    try:
        return saved_model_pb2.SavedModel.FromString(data)
    except DecodeError as error:
        raise ValueError(f"its graph cannot be read: {error}") from None


def is_stateful(operation: str) -> bool | None:
    """Whether TensorFlow marks an operation as having side effects, or `None` if it is unknown."""
    definition = op_def_registry.get(operation)
    return None if definition is None else bool(definition.is_stateful)
