"""Traced functions hold as constants what `adapt` has worked out, so no restore reaches them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keepstep.adapters.tensorflow import private
from keepstep.graph.adapter import Refresh
from keepstep.runtime.errors import listed

# The attributes in which the layers of either Keras keep such constants.
_CONSTANTS = ("mean", "variance", "bin_boundaries", "idf_weights_const")


def refresher(layer: Any, finalize: Callable[[], None] | None) -> Refresh | None:
    """What calls `finalize`, and then names the functions that still have the old constants."""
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
            f"these functions were traced with what the layer had before the restore, and go on "
            f"using that: {listed(functions)}. Restore first, and then make your tf.function or "
            "map your dataset"
        )

    return refresh


def _differs(old: Any, new: Any) -> bool:
    return new is None or not np.array_equal(old, new, equal_nan=True)
