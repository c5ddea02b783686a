"""Every use of a private part of TensorFlow and tf_keras. `tests/tensorflow` pins each one."""

import copy
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import stateful_random_ops
from tensorflow.python.trackable import base, data_structures

Trackable: Any = base.Trackable
# What TensorFlow puts in the place of the lists, dicts and tuples that a module is given.
WRAPPERS = (data_structures.List, data_structures._DictWrapper, data_structures._TupleWrapper)

# The methods to hook. The first is called for each new child of a trackable object.
ON_ATTACH = "_handle_deferred_dependencies"
V1_MAKES_SLOTS = "_create_slots"
LEGACY_MAKES_SLOTS = "_create_all_weights"
BEFORE_UPDATE = "_clip_gradients"
LAYER_BUILDS = "_maybe_build"

# Lists in a tf_keras optimizer that hold no slots, whatever their length.
NOT_SLOTS = ("_variables",)


def let_through(error: type[Exception]) -> None:
    """Keep `tf.function` from raising one of its own errors in the place of these."""
    error.ag_pass_through = True  # type: ignore[attr-defined]


def children(obj: Any) -> dict[Any, Any]:
    """What TensorFlow's own checkpoints hold below an object, by name."""
    return dict(obj._trackable_children())


def has_own_state(cls: Any) -> bool:
    """Whether objects of a class hold state that is in no variable, as iterators do."""
    return cls._serialize_to_tensors is not Trackable._serialize_to_tensors


def has_old_style_state(cls: Any) -> bool:
    """Whether a class hands its state only to TensorFlow's own saver."""
    return cls._gather_saveables_for_checkpoint is not Trackable._gather_saveables_for_checkpoint


def own_state(obj: Any) -> dict[str, Any]:
    """That state, as tensors by name."""
    return dict(obj._serialize_to_tensors())


def set_own_state(obj: Any, tensors: dict[str, Any]) -> None:
    """Put back what `own_state` gave."""
    obj._restore_from_tensors(tensors)


def shared_memory(tensor: Any) -> Any:
    """A tensor on the host as a NumPy array, without a copy."""
    return np.asarray(tensor._numpy())


def in_graph_mode(variable: Any) -> bool:
    """Whether a variable has its value only in a session."""
    return bool(variable._in_graph_mode)


def unwrap(variable: Any) -> Any:
    """The variable behind one that casts itself for mixed precision."""
    return variable._variable if type(variable).__name__ == "AutoCastVariable" else variable


def keys_of(variable: Any) -> list[Hashable]:
    """The keys under which optimizers file a variable's slots."""
    if in_graph_mode(variable):
        return [variable._shared_name, (id(variable.graph), variable._shared_name)]
    return [variable._unique_id]


def v1_slots(optimizer: Any) -> dict[Hashable, dict[str, Any]]:
    """The slots of a TensorFlow 1 optimizer, by their weight's key and then by name."""
    found: dict[Hashable, dict[str, Any]] = {}
    for name, by_key in optimizer._slots.items():
        for key, slot in by_key.items():
            if isinstance(key, tuple) and key[0] is not tf.compat.v1.get_default_graph():
                continue  # One optimizer may serve several graphs.
            found.setdefault((id(key[0]), key[1]) if isinstance(key, tuple) else key, {})[name] = (
                slot
            )
    return found


def v1_twin(optimizer: Any, weights: list[Any]) -> Any:
    """A copy of a TensorFlow 1 optimizer, with new slots for the weights."""
    twin = copy.copy(optimizer)
    twin._slots, twin._non_slot_dict = {}, {}
    twin._create_slots(weights)
    return twin


def legacy_slots(optimizer: Any) -> dict[Hashable, dict[str, Any]]:
    """The slots of a legacy tf_keras optimizer, by their weight's key and then by name."""
    return {key: dict(slots) for key, slots in optimizer._slots.items()}


def make_legacy_slots(optimizer: Any, weights: list[Any]) -> None:
    """Have a legacy optimizer make its variables, without a step."""
    optimizer._create_all_weights(weights)


def weight_keys(optimizer: Any) -> list[Hashable]:
    """The keys of the weights that a current tf_keras optimizer was built for, in its order."""
    return list(getattr(optimizer, "_index_dict", ()))


def loss_scaling(optimizer: Any) -> dict[str, Any]:
    """The parts of a `LossScaleOptimizer`, which passes itself off as the one that it wraps."""
    scale = optimizer._loss_scale
    counters = (
        {"loss_scale": scale.current_loss_scale, "good_steps": scale.counter}
        if optimizer.dynamic
        else {}
    )
    return {"inner_optimizer": optimizer.inner_optimizer, **counters}


def own_weights(layer: Any) -> list[Any]:
    """The weights that a tf_keras layer made itself."""
    weights = (*layer._trainable_weights, *layer._non_trainable_weights)
    return [weight for weight in weights if isinstance(weight, tf.Variable)]


def layer_generator(layer: Any) -> Any:
    """The `tf.random.Generator` of a tf_keras layer such as dropout, if it has made one."""
    return getattr(vars(layer).get("_random_generator"), "_generator", None)


def serializer(tf_keras: Any) -> tuple[Any, str]:
    """The module and the name of the function that calls itself for each part of a config."""
    return sys.modules[tf_keras.saving.serialize_keras_object.__module__], "serialize_keras_object"


def global_generator() -> Any:
    """The global `tf.random.Generator`, or `None` if nothing has asked for it yet."""
    return stateful_random_ops.global_generator
