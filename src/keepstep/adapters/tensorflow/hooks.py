"""How pending values reach what TensorFlow makes later, and how new variables are named."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from keepstep import pending
from keepstep.adapters import patching
from keepstep.adapters.patching import Patch
from keepstep.adapters.tensorflow import private
from keepstep.adapters.tensorflow.trackables import HOLDERS
from keepstep.errors import UnsupportedError
from keepstep.graph import registry
from keepstep.graph.adapter import ContainerAdapter
from keepstep.graph.registry import Deliver

_REPLICA = re.compile(r"/replica_[0-9]+/?(?=:0$)")


def deliver_slots(optimizer: Any) -> None:
    """Give pending values to an optimizer that may just have made its variables."""
    if pending.awaits(optimizer):
        pending.look_around()


def _on_attach(original: Callable[..., None], holder: Any, name: Any, trackable: Any) -> None:
    original(holder, name=name, trackable=trackable)
    if isinstance(name, str) and pending.awaits(holder):
        adapter = registry.adapter_for_class(type(holder))
        if name.startswith("_") and isinstance(adapter, ContainerAdapter) and adapter.underscored:
            return  # Its path has another name, and Keras 3's own hooks deliver to that.
        for key, child in HOLDERS.pick([(name, trackable)]).items():
            pending.offer(holder, key, child)


def _v1_step(original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Each subclass has its own way to make slots, so it is wrapped only when it is known.
    makes_slots = Patch(type(optimizer), private.V1_MAKES_SLOTS, patching.after(deliver_slots))
    with patching.patched(makes_slots):
        return original(optimizer, *args, **kwargs)


watch = patching.Switch(
    Patch(private.Trackable, private.ON_ATTACH, _on_attach),
    Patch(tf.compat.v1.train.Optimizer, "apply_gradients", _v1_step),
)


@contextmanager
def on_create(deliver: Deliver) -> Iterator[None]:
    """Pass each variable that is made inside the block to `deliver`, by its name."""

    def create(make: Callable[..., Any], **arguments: Any) -> Any:
        variable = make(**arguments)
        if not patching.is_on_behalf():
            if private.in_graph_mode(variable):
                raise UnsupportedError(
                    f"Cannot give {variable.name} its value as it is made, since in graph mode it "
                    "has none yet. Restore it with a Saver, and call run_restore_ops(session)."
                )
            deliver({_REPLICA.sub("", variable.name).removesuffix(":0"): variable}, False)
        return variable

    with tf.variable_creator_scope(create):
        yield
