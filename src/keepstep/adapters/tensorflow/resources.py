"""Adapters for TensorFlow state that is not an array of a fixed shape.

That is iterators, lookup tables, variables of strings or of a changing shape, and the global RNG.
"""

import contextlib

import numpy as np
import tensorflow as tf

from keepstep.adapters.tensorflow import private
from keepstep.graph.adapter import RefusedError, SingleValue, StateAdapter
from keepstep.graph.registry import SavedOnly
from keepstep.manifest import dtypes

# A tensor as it is stored. Strings and variants are stored as a dict of arrays.
Encoded = dtypes.Array | dict[str, dtypes.Array]


def encode(tensor: tf.Tensor) -> Encoded:
    """Convert a tensor of any dtype to a NumPy array, or to a dict of them."""
    if tf.is_symbolic_tensor(tensor):
        raise RefusedError("its state can be read only with eager execution. Leave it out")
    if tensor.dtype == tf.variant:
        data = tf.io.serialize_tensor(tensor).numpy()
        return {"variant": np.frombuffer(data, np.uint8)}
    if tensor.dtype != tf.string:
        return np.asarray(tensor.numpy())
    items = tf.reshape(tensor, [-1]).numpy()
    lengths = np.array([len(item) for item in items], np.int64).reshape(tensor.shape)
    return {"lengths": lengths, "bytes": np.frombuffer(b"".join(items), np.uint8)}


def decode(stored: Encoded | bytes | list[bytes]) -> tf.Tensor:
    """Convert a stored array, or the arrays that encode strings or a variant, to a tensor."""
    # TensorFlow's own checkpoint format returns strings like this.
    if isinstance(stored, bytes | list):
        return tf.constant(stored, tf.string)
    if not isinstance(stored, dict):
        return tf.constant(np.asarray(stored))
    if "variant" in stored:
        return tf.io.parse_tensor(np.asarray(stored["variant"]).tobytes(), tf.variant)
    data, lengths = np.asarray(stored["bytes"]).tobytes(), np.asarray(stored["lengths"])
    ends = np.cumsum(lengths)
    items = [data[end - length : end] for end, length in zip(ends, lengths.flat, strict=True)]
    return tf.reshape(tf.constant(items, tf.string), lengths.shape)


class ResourceAdapter(StateAdapter):
    """Handles `tf.data` iterators, mutable tables and other objects that serialize to tensors."""

    name, holds_user_arrays = "tensorflow.Resource", False
    is_comparable = False

    def get_state(self, obj: private.Trackable) -> dict[str, Encoded]:
        try:
            with tf.init_scope():
                tensors = private.own_state(obj)
                return {key: encode(tf.convert_to_tensor(t)) for key, t in tensors.items()}
        except (tf.errors.FailedPreconditionError, tf.errors.UnimplementedError) as error:
            raise RefusedError(
                f"TensorFlow cannot read its state ({error.message.strip().splitlines()[0]}). For "
                "data, wrap the dataset in keepstep.ResumableLoader, which replays it"
            ) from None

    def set_state(self, obj: private.Trackable, state: dict[str, Encoded]) -> None:
        with tf.init_scope():
            private.set_own_state(obj, {key: decode(stored) for key, stored in state.items()})

    def signature(self, obj: private.Trackable) -> str:
        return "iterator" if isinstance(obj, tf.data.Iterator) else "resource"


class _Text(str):
    """A `str` with `decode`, since TensorFlow passes bytes to `deserialize` even for text."""

    __slots__ = ()

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.encode().decode(encoding, errors)


class PythonStateAdapter(ResourceAdapter):
    """Handles `tf.train.experimental.PythonState`.

    The object's `deserialize` is passed text if its `serialize` returns text, and bytes otherwise.
    """

    def set_state(self, obj: tf.train.experimental.PythonState, state: dict[str, Encoded]) -> None:
        [stored] = state.values()
        with tf.init_scope():
            value = decode(stored).numpy()
        if isinstance(obj.serialize(), str):
            with contextlib.suppress(UnicodeDecodeError):
                value = _Text(value.decode())
        obj.deserialize(value)


class DynamicVariableAdapter(StateAdapter, SingleValue):
    """Handles variables of strings, and variables whose shape may change."""

    name, holds_user_arrays = "tensorflow.Variable", False

    def get_state(self, obj: tf.Variable) -> dict[str, Encoded]:
        with tf.init_scope():
            return {self.value_key: encode(obj.value())}

    def set_state(self, obj: tf.Variable, state: dict[str, Encoded]) -> None:
        with tf.init_scope():
            obj.assign(decode(state[self.value_key]))

    def signature(self, obj: tf.Variable) -> str:
        return f"{obj.dtype.name}{obj.shape}"


RESOURCES, DYNAMIC_VARIABLES = ResourceAdapter(), DynamicVariableAdapter()


class GlobalRandom(SavedOnly):
    """The RNG from `tf.random.get_global_generator()`.

    It does not cover ops such as `tf.random.normal`, whose RNG state cannot be read.
    """

    def get_state(self) -> dtypes.Array | None:
        generator = private.global_generator()
        if generator is None or private.in_graph_mode(generator.state):
            return None
        return np.asarray(generator.state.numpy())

    def set_state(self, state: dtypes.Array) -> None:
        with tf.init_scope():
            tf.random.get_global_generator().reset(np.asarray(state))
