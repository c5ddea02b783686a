"""Every use of a private API of TensorFlow and `tf_keras`.

The tests in `tests/tensorflow` fail if one of them changes.
"""

import copy
import gc
import random
import re
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.python.client import session
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.framework.func_graph import FuncGraph
from tensorflow.python.ops import resource_variable_ops, stateful_random_ops
from tensorflow.python.trackable import base, data_structures

from keepstep.adapters.keras_common import Layer
from keepstep.graph import heap
from keepstep.manifest import dtypes
from keepstep.optim.tensorflow.private import ShardedVariable as ShardedVariable
from keepstep.optim.tensorflow.private import in_graph_mode as in_graph_mode
from keepstep.optim.tensorflow.private import is_sharded as is_sharded
from keepstep.optim.tensorflow.private import sharded_container as sharded_container
from keepstep.optim.tensorflow.private import sharded_variable as sharded_variable
from keepstep.optim.tensorflow.private import unwrap as unwrap

if TYPE_CHECKING:
    import tf_keras

Trackable: TypeAlias = base.Trackable
# The class that `tf.Variable` instantiates. Calling it directly bypasses every variable creator.
ResourceVariable: TypeAlias = resource_variable_ops.ResourceVariable
# The classes with which TensorFlow replaces lists, dicts and tuples that are assigned to a module.
WRAPPERS = (data_structures.List, data_structures._DictWrapper, data_structures._TupleWrapper)

# The names of the methods to patch. The first is called for each new child of a trackable object.
ON_ATTACH = "_handle_deferred_dependencies"
V1_MAKES_SLOTS = "_create_slots"
LEGACY_MAKES_SLOTS = "_create_all_weights"
BEFORE_UPDATE = "_clip_gradients"
LAYER_BUILDS = "_maybe_build"

# Lists in a tf_keras optimizer that hold no slots, whatever their length.
NOT_SLOTS = ("_variables",)
# Matches the names of the functions that Keras 3 and Keras 2 trace for their own use.
_TRACED_BY_KERAS = re.compile(
    r"(_step_on_\w+|(train|test|predict)_function|adapt_step|scratch_graph(_\d+)?|keras_graph)$"
)


def let_through(error: type[Exception]) -> None:
    """Stop `tf.function` from replacing errors of this class with its own."""
    error.ag_pass_through = True  # type: ignore[attr-defined]


def let_sessions_fetch(cls: type, convert: Callable[[Any], object]) -> None:
    """Make `Session.run` accept instances of `cls`, and return `convert(instance)` for them."""

    def fetch(obj: object) -> tuple[list[tf.Tensor], Callable[[object], object]]:
        # A fetch of no tensor gives `None`. The graph may be finalized, so reuse a constant.
        graph = tf.compat.v1.get_default_graph()
        constants = (op.outputs[0] for op in graph.get_operations() if op.type == "Const")
        found = next((c for c in constants if c.shape.rank == 0 and graph.is_fetchable(c)), None)
        return [tf.constant(0) if found is None else found], lambda _: convert(obj)

    session.register_session_run_conversion_functions(cls, fetch)


class _Attributes(base.Trackable):  # type: ignore[misc]
    """Holds what TensorFlow records about a `TrackedByAttributes`, outside of its attributes."""

    def __init__(self, owner: "TrackedByAttributes") -> None:
        self._owner = weakref.ref(owner)
        # TensorFlow tells children apart by identity, so each container is wrapped only once.
        self._wrappers: dict[str, object] = {}

    def _trackable_children(
        self, save_type: str = "checkpoint", **kwargs: object
    ) -> dict[str, Any]:
        owner: Any = self._owner()
        root = root_of(owner)
        found = {}
        if isinstance(root, base.Trackable):
            found = dict(root._trackable_children(save_type, **kwargs))
        for name, value in vars(owner).items():
            if isinstance(child := self._wrapped(name, value), base.Trackable):
                found[name] = child
        if save_type != base.SaveType.CHECKPOINT:  # A SavedModel cannot hold an iterator.
            return {n: c for n, c in found.items() if not isinstance(c, tf.data.Iterator)}
        return found

    def _lookup_dependency(self, name: str, *_: object, **__: object) -> object:
        return self._trackable_children().get(name)

    def _wrapped(self, name: str, value: object) -> object:
        if isinstance(value, base.Trackable) or not isinstance(value, list | tuple | dict):
            return value
        parts = _leaves(value)
        if not any(isinstance(part, base.Trackable) for part in parts):
            return None
        old = self._wrappers.get(name)
        if old is None or list(map(id, _leaves(old))) != list(map(id, parts)):
            # A wrapper changes the container that it wraps, so it gets a copy.
            self._wrappers[name] = data_structures.wrap_or_unwrap(_copied(value))
        return self._wrappers[name]


def _leaves(value: object) -> list[object]:
    if not isinstance(value, list | tuple | dict):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [leaf for item in items for leaf in _leaves(item)]


def _copied(value: Any) -> object:
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if hasattr(value, "_fields"):
        return type(value)(*map(_copied, value))
    return list(map(_copied, value)) if isinstance(value, list | tuple) else value


# By the `id` of their owner, which a subclass may have made unhashable.
_records: dict[int, _Attributes] = {}


class TrackedByAttributes(tf.__internal__.tracking.DelegatingTrackableMixin, base.Trackable):  # type: ignore[misc]
    """A trackable object whose children are its `root`'s, and its own trackable attributes."""

    @property
    def _trackable(self) -> _Attributes:
        if id(self) not in _records:
            _records[id(self)] = _Attributes(self)
            _records[id(self)]._maybe_initialize_trackable()
            weakref.finalize(self, _records.pop, id(self))
        return _records[id(self)]

    def _after_assignment(self, name: str) -> None:
        """Give a new attribute the values that `tf.train.Checkpoint` is holding for it."""
        is_waiting = id(self) in _records and name in self._deferred_dependencies
        if is_waiting and (child := self._lookup_dependency(name)) is not None:
            self._handle_deferred_dependencies(name, child)


def root_of(checkpoint: TrackedByAttributes) -> object:
    """Return a `Checkpoint`'s root, which may have been given as a weak reference."""
    return checkpoint.root() if isinstance(checkpoint.root, weakref.ref) else checkpoint.root


def children(obj: Trackable) -> dict[str, object]:
    """Return what TensorFlow's own checkpoints save below an object, by name."""
    return dict(obj._trackable_children())


def has_own_state(cls: type[Trackable]) -> bool:
    """Whether objects of a class hold state outside variables, as iterators do."""
    return cls._serialize_to_tensors is not Trackable._serialize_to_tensors


def has_old_style_state(cls: type[Trackable]) -> bool:
    """Whether a class exposes its state only through the legacy `SaveableObject` API."""
    return cls._gather_saveables_for_checkpoint is not Trackable._gather_saveables_for_checkpoint


def own_state(obj: Trackable) -> dict[str, tf.Tensor]:
    """Return the state that an object holds outside variables, as tensors by name."""
    return dict(obj._serialize_to_tensors())


def set_own_state(obj: Trackable, tensors: dict[str, tf.Tensor]) -> None:
    """Load the state that an object holds outside variables, from tensors by name."""
    obj._restore_from_tensors(tensors)


def shared_memory(tensor: tf.Tensor) -> dtypes.Array:
    """Return a host tensor as a NumPy array, without a copy."""
    return np.asarray(tensor._numpy())


def replica_ids(variable: tf.Variable) -> range:
    """Return the positions, among all workers' replicas, of those that this process runs."""
    count = len(variable.values) if isinstance(variable, tf.distribute.DistributedValues) else 1
    extended = getattr(getattr(variable, "distribute_strategy", None), "extended", None)
    first = getattr(extended, "_id_in_cluster", 0) * count
    return range(first, first + count)


def resource_handles(obj: Any) -> list[tf.Tensor]:
    """Return the handles of a variable, an iterator or a table, and none for any other object."""
    if is_sharded(obj):
        return [handle for shard in obj.variables for handle in resource_handles(shard)]
    if isinstance(obj, tf.distribute.DistributedValues) and isinstance(obj, tf.Variable):
        return [part.handle for part in obj.values]
    if isinstance(obj, tf.Variable):
        return [obj.handle]
    if isinstance(obj, tf.data.Iterator):
        return [obj._iterator_resource]
    if isinstance(obj, tf.saved_model.experimental.TrackableResource):
        return [obj.resource_handle]
    is_keras_variable = isinstance(obj, base.Trackable) and hasattr(obj, "regularizer")
    return resource_handles(obj.value) if is_keras_variable and hasattr(obj, "value") else []


def is_compiled_by_xla() -> bool:
    """Whether the function that is being traced has `jit_compile=True`, or is called by one."""
    return tf.__internal__.get_enclosing_xla_context() is not None


@dataclass(frozen=True)
class ConfigStore:
    """The key-value store of the coordination service that a multi-worker strategy starts."""

    _context: Any

    def insert(self, key: str, text: str) -> None:
        """Set a key. Raises `tf.errors.AlreadyExistsError` if it is set."""
        self._context.set_config_key_value(key, text)

    def get(self, key: str, milliseconds: int) -> str:
        """Wait until a key is set, and return its value."""
        return str(self._context.get_config_key_value(key, milliseconds))

    def delete(self, key: str) -> None:
        """Delete a key, if it is set."""
        self._context.delete_config_key_value(key)


def coordinated_job() -> tuple[ConfigStore, int, int] | None:
    """Return a multi-worker job's store, this task's position among its tasks, and their number.

    Return `None` outside such a job. That includes an evaluator, and the coordinator of parameter
    servers, which is the only process that runs the script.
    """
    current = context.context_safe()
    server = None if current is None else current._collective_ops_server_def
    if server is None or current.coordination_service is None:
        return None
    jobs = current.coordination_service.coordinated_job_list  # The chief comes first.
    tasks = [(job.name, index) for job in jobs for index in range(job.num_tasks)]
    task = server.job_name, server.task_index
    return (ConfigStore(current), tasks.index(task), len(tasks)) if task in tasks else None


def keys_of(variable: tf.Variable) -> list[Hashable]:
    """Return the keys under which optimizers store a variable's slots."""
    if in_graph_mode(variable):
        return [variable._shared_name, (id(variable.graph), variable._shared_name)]
    return [variable._unique_id]


def v1_slots(optimizer: tf.compat.v1.train.Optimizer) -> dict[Hashable, dict[str, tf.Variable]]:
    """Return the slots of a TensorFlow 1 optimizer, by their weight's key and then by name."""
    found: dict[Hashable, dict[str, tf.Variable]] = {}
    for name, by_key in optimizer._slots.items():
        for key, slot in by_key.items():
            if isinstance(key, tuple) and key[0] is not tf.compat.v1.get_default_graph():
                continue  # One optimizer may serve several graphs.
            found.setdefault((id(key[0]), key[1]) if isinstance(key, tuple) else key, {})[name] = (
                slot
            )
    return found


def v1_fresh_clone(
    optimizer: tf.compat.v1.train.Optimizer, weights: list[tf.Variable]
) -> tf.compat.v1.train.Optimizer:
    """Return a copy of a TensorFlow 1 optimizer, with new slots for the weights."""
    clone = copy.copy(optimizer)
    clone._slots, clone._non_slot_dict = {}, {}
    clone._create_slots(weights)
    return clone


def legacy_slots(
    optimizer: "tf_keras.optimizers.legacy.Optimizer",
) -> dict[Hashable, dict[str, tf.Variable]]:
    """Return the slots of a legacy `tf_keras` optimizer, by their weight's key and then by name."""
    # It also lists each `ShardedVariable`, with the variable itself in place of its slots.
    return {
        key: dict(slots)
        for key, slots in optimizer._slots.items()
        if all(isinstance(slot, tf.Variable) for slot in slots.values())
    }


def make_legacy_slots(
    optimizer: "tf_keras.optimizers.legacy.Optimizer", weights: list[tf.Variable]
) -> None:
    """Make a legacy optimizer create its variables, without taking a step."""
    optimizer._create_all_weights(weights)


def weight_keys(optimizer: "tf_keras.optimizers.Optimizer") -> list[Hashable]:
    """Return the keys of the weights that a non-legacy `tf_keras` optimizer was built for."""
    return list(getattr(optimizer, "_index_dict", ()))


def loss_scaling(optimizer: "tf_keras.mixed_precision.LossScaleOptimizer") -> dict[str, object]:
    """Return the inner optimizer and the counters of a `LossScaleOptimizer`.

    They are read directly, since it presents itself as the optimizer that it wraps.
    """
    scale = optimizer._loss_scale
    counters = (
        {"loss_scale": scale.current_loss_scale, "good_steps": scale.counter}
        if optimizer.dynamic
        else {}
    )
    return {"inner_optimizer": optimizer.inner_optimizer, **counters}


def own_weights(layer: "tf_keras.layers.Layer") -> list[tf.Variable]:
    """Return the weights that a `tf_keras` layer has created itself."""
    weights = (*layer._trainable_weights, *layer._non_trainable_weights)
    return [weight for weight in weights if isinstance(weight, tf.Variable)]


def all_layers(model: "tf_keras.Model") -> list["tf_keras.layers.Layer"]:
    """Return the layers of a `tf_keras` model, at any depth."""
    return list(model._flatten_layers())


def layer_generator(layer: "tf_keras.layers.Layer") -> tf.random.Generator | None:
    """Return the `tf.random.Generator` of a `tf_keras` layer such as dropout, or `None`."""
    return getattr(vars(layer).get("_random_generator"), "_generator", None)


def serializer(package: ModuleType) -> tuple[Any, str]:
    """Return the module and the name of the function that serializes a config recursively."""
    return sys.modules[package.saving.serialize_keras_object.__module__], "serialize_keras_object"


def global_generator() -> tf.random.Generator | None:
    """Return the global `tf.random.Generator`, or `None` if it has not been created yet."""
    return stateful_random_ops.global_generator


def first_token_index(lookup: Layer) -> int:
    """Return how many indices a lookup layer reserves for its mask and out-of-vocabulary tokens."""
    return int(lookup._token_start_index())


def is_from_file(table: tf.lookup.StaticHashTable) -> bool:
    """Whether a table was read from a file. Tables read from the same file share their contents."""
    return isinstance(table._initializer, tf.lookup.TextFileInitializer)


def replace_tokens(lookup: Layer, tokens: tf.Tensor) -> None:
    """Replace the tokens of a lookup layer, and keep its table.

    `set_vocabulary` would create a new table, and traced functions such as a dataset's `map` would
    keep using the old one. They refer to the table by its name, which this function preserves.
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
    if lookup.input_vocabulary is not None:  # The layer's config includes this attribute.
        given = tokens.numpy().tolist()
        lookup.input_vocabulary = [t.decode() if isinstance(t, bytes) else t for t in given]


def idf_weights(lookup: Layer) -> tf.Tensor | None:
    """Return the IDF weights that a lookup layer in `tf_idf` mode uses, or `None`."""
    return getattr(lookup, "idf_weights_const", None)


def set_idf_weights(lookup: Layer, weights: dtypes.Array) -> None:
    """Set the IDF weights of a lookup layer in `tf_idf` mode."""
    variable = getattr(lookup, "idf_weights", None)
    if variable is not None and variable.shape.is_compatible_with(weights.shape):
        variable.assign(weights)
    else:
        lookup.idf_weights = tf.Variable(weights, trainable=False)
    lookup.idf_weights_const = lookup.idf_weights.value()


def is_constant(value: object) -> bool:
    """Whether a traced function would capture this value as a constant, unlike a variable."""
    return isinstance(value, ops.EagerTensor | list)


def functions_holding(constants: Sequence[object]) -> list[str]:
    """Return the names of the user's traced functions that have captured any of these constants."""
    tensors = {id(constant) for constant in constants}
    bins = [
        np.array(constant, np.float32).tolist()
        for constant in constants
        if isinstance(constant, list)
    ]

    def holds_one(graph: FuncGraph) -> bool:
        bucketing = (op for op in graph.get_operations() if op.type == "Bucketize")
        has_bins = any(op.get_attr("boundaries") in bins for op in bucketing)
        return has_bins or not tensors.isdisjoint(map(id, graph.external_captures))

    return [name for name in traced_functions(holds_one) if not _TRACED_BY_KERAS.search(name)]


def traced_functions(test: Callable[[FuncGraph], bool]) -> list[str]:
    """Return the names of the live functions that have a traced graph for which `test` is true."""
    if not _traced_functions(test):
        return []
    gc.collect()  # An unused function is in a reference cycle, so it exists until it is collected.
    return _traced_functions(test)


def _traced_functions(test: Callable[[FuncGraph], bool]) -> list[str]:
    names = set()
    # TensorFlow keeps no list of what has been traced.
    for graph in heap.instances(FuncGraph):
        if test(graph):
            while graph.is_control_flow_graph and isinstance(graph.outer_graph, FuncGraph):
                graph = graph.outer_graph
            names.add(graph.name)
    return sorted(names)


def eager_seeds() -> random.Random | None:
    """Return the RNG that seeds eager random ops. `tf.random.set_seed` replaces it."""
    return getattr(context.context(), "_rng", None)


def keras_saving(
    package: ModuleType,
) -> tuple[Callable[[object], Iterator[tuple[str, object]] | None], Callable[[str], str]]:
    """Return two functions that tell how Keras 2 lays out a model in its files.

    The first returns the attributes that Keras saves for an object, or `None` if it does not save
    the object. The second converts a class name to snake case.
    """
    saving = package.src.saving.saving_lib

    def attributes(obj: object) -> Iterator[tuple[str, object]] | None:
        return saving._walk_trackable(obj) if saving._is_keras_trackable(obj) else None

    return attributes, package.src.utils.generic_utils.to_snake_case
