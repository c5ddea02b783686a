"""Hooks that restore the TensorFlow objects that are created after a restore.

`watch` delivers pending values, and `on_create` implements `restore_variables_on_create`.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tensorflow as tf

from keepstep import pending
from keepstep.adapters.keras_common.layer_pairing import IgnoresUnderscores
from keepstep.adapters.tensorflow import private
from keepstep.adapters.tensorflow.trackables import TRACKED_ITEMS
from keepstep.graph import registry
from keepstep.graph.registry import Deliver
from keepstep.optim.tensorflow import Optimizer
from keepstep.runtime import patching
from keepstep.runtime.errors import UnsupportedError
from keepstep.runtime.patching import Patch

_STACKED = re.compile(r"layer(_with_weights)?-[0-9]+")
_REPLICA = re.compile(r"/replica_[0-9]+/?(?=:0$)")


def deliver_below(holder: object) -> None:
    """Deliver pending values to an optimizer or a model that may just have gained variables."""
    if pending.has_pending(holder):
        pending.deliver_to_new_objects()


def _on_attach(
    original: Callable[..., None], holder: object, name: object, trackable: object
) -> None:
    """Deliver pending values to `trackable`, which has just become a child of `holder`."""
    original(holder, name=name, trackable=trackable)
    if isinstance(name, str) and pending.has_pending(holder):
        if _STACKED.fullmatch(name):  # A layer's saved counterpart depends on the layers before it.
            pending.deliver_to_new_objects()
            return
        adapter = registry.adapter_for_class(type(holder))
        if name.startswith("_") and isinstance(adapter, IgnoresUnderscores):
            # keepstep's path for this child has no underscore, and Keras 3's own hooks deliver to
            # it.
            return
        for key, child in TRACKED_ITEMS.pick([(name, trackable)]).items():
            pending.offer(holder, key, child)


def _v1_step(
    original: Callable[..., object],
    optimizer: tf.compat.v1.train.Optimizer,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    """Wrap a TF1 optimizer's `apply_gradients`, to restore its slots once it has created them."""
    # Each subclass has its own method to create slots, so it is patched only once it is known.
    makes_slots = Patch(type(optimizer), private.V1_MAKES_SLOTS, patching.after(deliver_below))
    with patching.patched(makes_slots):
        return original(optimizer, *args, **kwargs)


watch = patching.Switch(
    Patch(private.Trackable, private.ON_ATTACH, _on_attach),
    Patch(tf.compat.v1.train.Optimizer, "apply_gradients", _v1_step),
    Patch(Optimizer, "build", patching.after(deliver_below)),
)


@contextmanager
def on_create(deliver: Deliver) -> Iterator[None]:
    """Pass each variable that is created inside the block to `deliver`, by its name."""

    thread = threading.get_ident()

    def arrive(variable: tf.Variable) -> None:
        if patching.creation_hooks_off() or threading.get_ident() != thread:
            return
        if private.in_graph_mode(variable):
            raise UnsupportedError(
                f"Cannot give {variable.name} its value at creation, since in graph mode it "
                "has none yet. Restore it with a Saver, and call run_restore_ops(session)."
            )
        deliver({_REPLICA.sub("", variable.name).removesuffix(":0"): variable}, False)

    def create(make: Callable[..., tf.Variable], **arguments: object) -> tf.Variable:
        variable = patching.without_creation_hooks(make, **arguments)
        arrive(variable)
        return variable

    direct = Patch(private.ResourceVariable, "__init__", patching.after(arrive))
    copies = Patch(private.ResourceVariable, "__deepcopy__", patching.without_creation_hooks)
    with tf.variable_creator_scope(create), patching.patched(direct, copies):
        yield
