"""Hooks that restore the variables that Keras creates after a restore.

`watch` delivers pending values. Creating a variable only sets a flag, since the variable has no
path in the model yet. The values are delivered after a layer has been built or a metric has been
given the variable, and before a layer or an optimizer is used.

`on_create` implements `restore_variables_on_create`.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import keras

from keepstep import pending
from keepstep.adapters.keras import private
from keepstep.graph.registry import Deliver
from keepstep.runtime import patching
from keepstep.runtime.patching import Patch, after, before

_Layer = keras.layers.Layer
_has_new_variables = threading.Event()


def _deliver(_: object) -> None:
    if _has_new_variables.is_set():
        _has_new_variables.clear()
        pending.deliver_to_new_objects()


watch = patching.Switch(
    Patch(private.Tracker, private.TRACKS, after(lambda _: _has_new_variables.set())),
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
    """Pass each variable that is created inside the block to `deliver`, by its path."""
    thread = threading.get_ident()

    def create(
        original: Callable[..., None], variable: keras.Variable, /, *args: object, **kwargs: object
    ) -> None:
        patching.without_creation_hooks(original, variable, *args, **kwargs)
        if threading.get_ident() == thread:
            # Seed state is not among a model's weights, so a checkpoint of weights may lack it.
            deliver({variable.path: variable}, variable.name == "seed_generator_state")

    patches = [
        Patch(private.BaseVariable, "__init__", create),
        Patch(keras.Variable, private.INITIALISES_LATE, patching.without_creation_hooks),
    ]
    if keras.backend.backend() == "torch":
        patches.append(Patch(_Layer, private.MIRRORS_IN_TORCH, patching.without_creation_hooks))
    with patching.patched(*patches):
        yield
