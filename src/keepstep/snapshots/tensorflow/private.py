"""The private parts of TensorFlow that snapshots use. `tests/snapshots/` pins them."""

from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.framework import op_def_registry

# The base of all that `tf.function` can take apart into tensors and put together again.
CompositeTensor = tf.__internal__.CompositeTensor
# Unlike a `tf.Module`, it lets `variables` and `trainable_variables` be assigned.
Holder = tf.__internal__.tracking.AutoTrackable


def parse(data: bytes) -> Any:
    """The message in a `saved_model.pb`."""
    try:
        return saved_model_pb2.SavedModel.FromString(data)
    except DecodeError as error:
        raise ValueError(f"its graph cannot be read: {error}") from None


def is_stateful(operation: str) -> bool | None:
    """Whether an operation is marked as having side effects, or `None` if there is no such one."""
    definition = op_def_registry.get(operation)
    return None if definition is None else bool(definition.is_stateful)
