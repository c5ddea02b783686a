"""How pending values reach what Keras builds later, and how new variables are named.

Making a variable only raises a flag, since it has no place yet. The values are delivered when a
layer has been built or a metric has been given it, and before a layer or an optimizer is used.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras

from keepstep import pending
from keepstep.adapters.keras import private
from keepstep.graph.registry import Deliver
from keepstep.runtime import patching
from keepstep.runtime.patching import Patch, after, before

_Layer = keras.layers.Layer
_made = threading.Event()


def _deliver(_: Any) -> None:
    if _made.is_set():
        _made.clear()
        pending.look_around()


watch = patching.Switch(
    Patch(private.Tracker, private.TRACKS, after(lambda _: _made.set())),
    Patch(_Layer, private.AFTER_BUILD, after(_deliver)),
    Patch(_Layer, "__call__", before(_deliver)),
    Patch(keras.metrics.Metric, "__setattr__", after(_deliver)),
    Patch(keras.Model, "compile", after(_deliver)),
    Patch(private.BaseOptimizer, "variables", before(_deliver)),
    Patch(private.BaseOptimizer, private.BEFORE_UPDATE, before(_deliver)),
    Patch(keras.optimizers.LossScaleOptimizer, "check_finite", before(_deliver)),
)


@contextmanager
def on_create(deliver: Deliver) -> Iterator[None]:
    """Pass each variable that is made inside the block to `deliver`, by its path."""
    thread = threading.get_ident()

    def create(original: Callable[..., None], variable: Any, /, *args: Any, **kwargs: Any) -> None:
        patching.on_behalf(original, variable, *args, **kwargs)
        if threading.get_ident() == thread:
            # Seeds are not among a model's weights, so a list of those does not have them.
            deliver({variable.path: variable}, variable.name == "seed_generator_state")

    patches = [
        Patch(private.BaseVariable, "__init__", create),
        Patch(keras.Variable, private.INITIALISES_LATE, patching.on_behalf),
    ]
    if keras.backend.backend() == "torch":
        patches.append(Patch(_Layer, private.MIRRORS_IN_TORCH, patching.on_behalf))
    with patching.patched(*patches):
        yield
