"""The adapter for TensorFlow's eager tensors, which are immutable, so a restore replaces them."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keepstep.adapters import host
from keepstep.adapters.tensorflow import private
from keepstep.graph.adapter import Fill, RefusedError, View
from keepstep.manifest import dtypes
from keepstep.manifest.payload import Gatherable, Payload
from keepstep.manifest.sampling import Samples
from keepstep.manifest.schema import ArrayInfo

# From this size in bytes, a tensor shares an array's memory instead of copying it.
_WORTH_SHARING = 1 << 16


def dtype_name(dtype: tf.DType) -> str | None:
    """Return the stored name of a dtype, or `None` for strings, variants and quantized types."""
    numeric = dtype.is_numpy_compatible and dtype != tf.string
    return dtypes.name_of(np.dtype(dtype.as_numpy_dtype)) if numeric else None


def from_host(array: dtypes.Array) -> tf.Tensor:
    """Return a host tensor with an array's values. It may share the array's memory."""
    with tf.init_scope(), tf.device("CPU:0"):
        common = array.dtype.kind in "fiu" and array.dtype.type.__module__ == "numpy"
        if common and array.nbytes >= _WORTH_SHARING:
            return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
        return tf.constant(array)


def _gather(tensors: Sequence[tuple[tf.Tensor, Samples]]) -> bytes:
    with tf.init_scope(), tf.device(tensors[0][0].device):
        parts = [tf.reshape(tensor, [-1])[pattern.elements] for tensor, pattern in tensors]
        parts = [tf.cast(part, tf.uint8) if part.dtype.is_bool else part for part in parts]
        joined = tf.concat([tf.reshape(tf.bitcast(part, tf.uint8), [-1]) for part in parts], 0)
    return bytes(joined.numpy().tobytes())


class TensorAdapter(host.HostArrayAdapter):
    """Handles eager tensors on any device."""

    def view(self, obj: tf.Tensor) -> View:
        if tf.is_symbolic_tensor(obj):
            raise RefusedError("it is a symbolic tensor, which has no values. Track a tf.Variable")
        if (dtype := dtype_name(obj.dtype)) is None:
            raise RefusedError(
                f"it is a tensor of {obj.dtype.name}. Put it in a tf.Variable, or call numpy()"
            )
        return View(id(obj), dtype, tuple(obj.shape), "tensorflow", fill=Fill.REPLACE)

    def payloads(self, objs: Sequence[tf.Tensor]) -> list[Payload]:
        return [
            host.payloads_of([private.shared_memory(tensor)])[0]
            if self.on_host(tensor)
            else Gatherable(
                host.by_slices(tensor, self.view(tensor).dtype), tensor, tensor.device, _gather
            )
            for tensor in objs
        ]

    def on_host(self, obj: tf.Tensor) -> bool:
        return ":CPU:" in obj.backing_device

    def supports(self, dtype: str) -> bool:
        try:
            return dtype_name(tf.as_dtype(dtypes.to_numpy(dtype))) == dtype
        except TypeError:
            return False

    def finish(
        self, new: dtypes.Array, info: ArrayInfo, like: tf.Tensor | None, device: str | None
    ) -> tf.Tensor:
        tensor, device = from_host(new), device if like is None else like.device
        if not device or device == tensor.device:
            return tensor
        with tf.init_scope(), tf.device(device):
            return tf.identity(tensor)

    def clone(self, obj: tf.Tensor, *, values: bool = True) -> tf.Tensor:
        return obj


TENSORS = TensorAdapter()
