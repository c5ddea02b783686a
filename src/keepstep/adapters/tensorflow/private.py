"""Every use of a private part of TensorFlow and tf_keras. `tests/tensorflow` pins each one."""

import copy
import gc
import random
import re
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.framework.func_graph import FuncGraph
from tensorflow.python.ops import resource_variable_ops, stateful_random_ops
from tensorflow.python.trackable import base, data_structures

Trackable: Any = base.Trackable
# What `tf.Variable` makes. Calling it directly passes by every variable creator.
ResourceVariable: Any = resource_variable_ops.ResourceVariable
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
# How the names of the functions that either Keras traces for itself end.
_TRACED_BY_KERAS = re.compile(
    r"(_step_on_\w+|(train|test|predict)_function|adapt_step|scratch_graph(_\d+)?|keras_graph)$"
)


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


def all_layers(model: Any) -> list[Any]:
    """The layers of a tf_keras model, at any depth."""
    return list(model._flatten_layers())


def layer_generator(layer: Any) -> Any:
    """The `tf.random.Generator` of a tf_keras layer such as dropout, if it has made one."""
    return getattr(vars(layer).get("_random_generator"), "_generator", None)


def serializer(tf_keras: Any) -> tuple[Any, str]:
    """The module and the name of the function that calls itself for each part of a config."""
    return sys.modules[tf_keras.saving.serialize_keras_object.__module__], "serialize_keras_object"


def global_generator() -> Any:
    """The global `tf.random.Generator`, or `None` if nothing has asked for it yet."""
    return stateful_random_ops.global_generator


def first_token_index(lookup: Any) -> int:
    """How many indices a lookup layer gives to its mask and to tokens that it does not know."""
    return int(lookup._token_start_index())


def is_from_file(table: Any) -> bool:
    """Whether a table was read from a file. All that were read from one share their contents."""
    return isinstance(table._initializer, tf.lookup.TextFileInitializer)


def replace_tokens(lookup: Any, tokens: Any) -> None:
    """Give a lookup layer other tokens, in the table that it has.

    `set_vocabulary` would make a new table, and what has been traced, such as a dataset's `map`,
    would go on with the old one. Those refer to the table by a name, which is kept here.
    """
    table, first = lookup.lookup_table, first_token_index(lookup)
    count = int(tf.size(tokens))
    dtype = table.key_dtype if lookup.invert else table.value_dtype
    indices = tf.range(first, first + count, dtype=dtype)
    pair = (indices, tokens) if lookup.invert else (tokens, indices)
    initializer = tf.lookup.KeyValueTensorInitializer(*pair, table.key_dtype, table.value_dtype)
    tf.raw_ops.DestroyResourceOp(resource=table.resource_handle)
    table._initializer = table._track_trackable(initializer, "_initializer", overwrite=True)
    table._create_resource()
    table._initialize()
    lookup._frozen_vocab_size = first + count if count else None
    if lookup.input_vocabulary is not None:  # The layer's config has it.
        given = tokens.numpy().tolist()
        lookup.input_vocabulary = [t.decode() if isinstance(t, bytes) else t for t in given]


def idf_weights(lookup: Any) -> Any:
    """The weights with which a layer in `tf_idf` mode computes, or `None`."""
    return getattr(lookup, "idf_weights_const", None)


def set_idf_weights(lookup: Any, weights: Any) -> None:
    """Put back what `idf_weights` gave."""
    variable = getattr(lookup, "idf_weights", None)
    if variable is not None and variable.shape.is_compatible_with(weights.shape):
        variable.assign(weights)
    else:
        lookup.idf_weights = tf.Variable(weights, trainable=False)
    lookup.idf_weights_const = lookup.idf_weights.value()


def is_constant(value: Any) -> bool:
    """Whether a function that is traced with this value keeps it, as it does no variable."""
    return isinstance(value, ops.EagerTensor | list)


def functions_holding(constants: list[Any]) -> list[str]:
    """The names of the user's traced functions that have captured one of some constants."""
    tensors = {id(constant) for constant in constants}
    bins = [
        np.array(constant, np.float32).tolist()
        for constant in constants
        if isinstance(constant, list)
    ]

    def holds_one(graph: Any) -> bool:
        bucketing = (op for op in graph.get_operations() if op.type == "Bucketize")
        has_bins = any(op.get_attr("boundaries") in bins for op in bucketing)
        return has_bins or not tensors.isdisjoint(map(id, graph.external_captures))

    return [name for name in traced_functions(holds_one) if not _TRACED_BY_KERAS.search(name)]


def traced_functions(test: Callable[[Any], bool]) -> list[str]:
    """The names of the live functions that have a traced graph which passes a test."""
    if not _traced_functions(test):
        return []
    gc.collect()  # A function that is no longer used lingers, since it refers to itself.
    return _traced_functions(test)


def _traced_functions(test: Callable[[Any], bool]) -> list[str]:
    names = set()
    # TensorFlow keeps no list of what has been traced.
    for graph in [obj for obj in gc.get_objects() if issubclass(type(obj), FuncGraph)]:
        if test(graph):
            while graph.is_control_flow_graph and isinstance(graph.outer_graph, FuncGraph):
                graph = graph.outer_graph
            names.add(graph.name)
    return sorted(names)


def eager_seeds() -> random.Random | None:
    """What gives eager random operations their seeds. `tf.random.set_seed` makes a new one."""
    return getattr(context.context(), "_rng", None)


def keras_saving(tf_keras: Any) -> tuple[Callable[[Any], Any], Callable[[str], str]]:
    """How Keras 2 goes through an object to save it, and how it names a group after a class."""
    saving = tf_keras.src.saving.saving_lib

    def attributes(obj: Any) -> Any:
        return saving._walk_trackable(obj) if saving._is_keras_trackable(obj) else None

    return attributes, tf_keras.src.utils.generic_utils.to_snake_case
