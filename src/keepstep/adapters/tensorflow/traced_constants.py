"""Finds traced functions that still use a preprocessing layer's values from before a restore.

`tf.function` captures the results of `adapt`, such as a mean or bin boundaries, as constants. A
restore cannot change those.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keepstep.adapters.keras_common import Layer
from keepstep.adapters.tensorflow import private
from keepstep.graph.adapter import Refresh
from keepstep.runtime.errors import listed

# The attributes in which the layers of Keras 3 and Keras 2 keep such constants.
_CONSTANTS = ("mean", "variance", "bin_boundaries", "idf_weights_const")


def refresher(layer: Layer, finalize: Callable[[], None] | None) -> Refresh | None:
    """Return the function to call after a layer has been restored, or `None` if none is needed.

    That function calls `finalize`, which recomputes the layer's derived values. It then returns a
    message if any traced function still holds the old values.
    """
    if not hasattr(layer, "adapt"):
        return finalize
    held = {name: getattr(layer, name, None) for name in _CONSTANTS}
    before = {name: value for name, value in held.items() if private.is_constant(value)}

    def refresh() -> str | None:
        if finalize is not None:
            finalize()
        stale = [old for name, old in before.items() if _differs(old, getattr(layer, name))]
        functions = private.functions_holding(stale) if stale else []
        if not functions:
            return None
        return (
            f"these functions were traced with what the layer had before the restore, and keep "
            f"using that: {listed(functions)}. Restore first, and then create your tf.function or "
            "map your dataset"
        )

    return refresh


def _differs(old: tf.Tensor, new: tf.Tensor | None) -> bool:
    return new is None or not np.array_equal(old, new, equal_nan=True)
