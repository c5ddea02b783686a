"""TensorFlow's state that is no array of a fixed shape: iterators, tables, strings, generators."""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from keepstep.adapters.tensorflow import private
from keepstep.graph.adapter import RefusedError, SingleValue, StateAdapter
from keepstep.graph.registry import SavedOnly


def encode(tensor: Any) -> Any:
    """A tensor of any dtype, as NumPy arrays."""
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


def decode(stored: Any) -> Any:
    """The tensor for what `encode` gave."""
    if isinstance(stored, bytes | list):  # As TensorFlow's own format gives strings.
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
    """Iterators of `tf.data`, mutable tables, and all else that gives its state as tensors."""

    name, holds_user_arrays = "tensorflow.Resource", False

    def get_state(self, obj: Any) -> Any:
        try:
            with tf.init_scope():
                tensors = private.own_state(obj)
                return {key: encode(tf.convert_to_tensor(t)) for key, t in tensors.items()}
        except (tf.errors.FailedPreconditionError, tf.errors.UnimplementedError) as error:
            raise RefusedError(
                f"TensorFlow cannot give its state ({error.message.strip().splitlines()[0]}). For "
                "data, wrap the dataset in keepstep.ResumableLoader, which replays it"
            ) from None

    def set_state(self, obj: Any, state: Any) -> None:
        with tf.init_scope():
            private.set_own_state(obj, {key: decode(stored) for key, stored in state.items()})

    def signature(self, obj: Any) -> str:
        return "iterator" if isinstance(obj, tf.data.Iterator) else "resource"


class _Text(str):
    """Text that can still be decoded, since TensorFlow hands `deserialize` bytes even for text."""

    __slots__ = ()

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.encode().decode(encoding, errors)


class PythonStateAdapter(ResourceAdapter):
    """A `PythonState`, which gets back text or bytes, whichever its `serialize` gives."""

    def set_state(self, obj: Any, state: Any) -> None:
        [stored] = state.values()
        with tf.init_scope():
            value = decode(stored).numpy()
        if isinstance(obj.serialize(), str):
            with contextlib.suppress(UnicodeDecodeError):
                value = _Text(value.decode())
        obj.deserialize(value)


class LooseVariableAdapter(StateAdapter, SingleValue):
    """Variables of strings, and those whose shape may change."""

    name, holds_user_arrays = "tensorflow.Variable", False

    def get_state(self, obj: Any) -> Any:
        with tf.init_scope():
            return {self.value_key: encode(obj.value())}

    def set_state(self, obj: Any, state: Any) -> None:
        with tf.init_scope():
            obj.assign(decode(state[self.value_key]))

    def signature(self, obj: Any) -> str:
        return f"{obj.dtype.name}{obj.shape}"


RESOURCES, LOOSE = ResourceAdapter(), LooseVariableAdapter()


class GlobalRandom(SavedOnly):
    """`tf.random.get_global_generator()`. The streams of `tf.random.normal` cannot be read."""

    def get_state(self) -> Any:
        generator = private.global_generator()
        usable = generator is not None and not private.in_graph_mode(generator.state)
        return generator.state.numpy() if usable else None

    def set_state(self, state: Any) -> None:
        with tf.init_scope():
            tf.random.get_global_generator().reset(np.asarray(state))
