"""The adapter for `tf.Variable`, including distributed variables and those of graph mode."""

import contextlib
import copy
import weakref
from collections.abc import Hashable, Sequence

import numpy as np
import tensorflow as tf

from keepstep.adapters import host
from keepstep.adapters.tensorflow import graph_mode, private, resources, tensors
from keepstep.graph import heap
from keepstep.graph.adapter import Adapter, Fill, NamedVariable, View
from keepstep.manifest import dtypes
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo

# Optimizers refer to their weights only by a key. These are the variables seen so far, by key.
_seen: "weakref.WeakValueDictionary[Hashable, tf.Variable]" = weakref.WeakValueDictionary()
_not_found: set[Hashable] = set()


def by_key(key: Hashable) -> tf.Variable | None:
    """Return the variable that an optimizer refers to by this key, or `None` if it is not found."""
    if (
        key not in _seen and key not in _not_found
    ):  # No tracked object holds it, so search the heap.
        for found in heap.instances(tf.Variable):
            # The variable may still be under construction.
            with contextlib.suppress(AttributeError):
                variable = private.unwrap(found)
                # A distributed variable has the key of its first replica, and takes precedence.
                is_outer = isinstance(variable, tf.distribute.DistributedValues)
                for own in private.keys_of(variable):
                    _seen[own] = variable if is_outer else _seen.get(own, variable)
        if key not in _seen:
            _not_found.add(key)
    return _seen.get(key)


class VariableAdapter(host.HostArrayAdapter, NamedVariable):
    """Handles variables. A restore assigns a new buffer, since tensors may share the old one."""

    def resolve(self, obj: tf.Variable) -> tuple[Adapter, object]:
        variable = private.unwrap(obj)
        regular = variable.shape.is_fully_defined() and tensors.dtype_name(
            variable.dtype.base_dtype
        )
        return (self if regular else resources.DYNAMIC_VARIABLES), variable

    def view(self, obj: tf.Variable) -> View:
        variable = private.unwrap(obj)
        _seen.update(dict.fromkeys(private.keys_of(variable), variable))
        dtype = tensors.dtype_name(variable.dtype.base_dtype) or ""
        role = "trainable" if variable.trainable else "frozen"
        view = View(id(variable), dtype, tuple(variable.shape), "tensorflow", role, fill=Fill.ADOPT)
        view.is_collective = is_collective(variable)
        return view

    def name(self, obj: tf.Variable) -> str:
        return str(obj.name)

    def payloads(self, objs: Sequence[tf.Variable]) -> list[Payload]:
        fetched = iter(graph_mode.read([v for v in objs if private.in_graph_mode(v)]))
        with tf.init_scope():
            values = [
                np.asarray(next(fetched)) if private.in_graph_mode(v) else current_value(v)
                for v in objs
            ]
        return host.payloads_of(values)

    def finish(
        self, new: dtypes.Array, info: ArrayInfo, like: object, device: object
    ) -> dtypes.Array:
        return new  # The array goes to the device only in `adopt`, where the old buffer is freed.

    def adopt(self, obj: tf.Variable, new: dtypes.Array) -> None:
        if private.in_graph_mode(obj):
            graph_mode.write(obj, new)
            return
        # This also works while a function is traced, whose initializer then skips the variable.
        with tf.init_scope():
            value, replicas = tensors.from_host(new), _replicas(obj)
            on_read = obj.synchronization == tf.VariableSynchronization.ON_READ
            summed = on_read and obj.aggregation == tf.VariableAggregation.SUM
            for index, replica in zip(private.replica_ids(obj), replicas, strict=True):
                # For a summed variable, the job's first replica gets the whole value, since equal
                # shares would not add up to the same bits.
                replica.assign(
                    tf.zeros_like(value) if summed and index else value, read_value=False
                )

    def clone(self, obj: tf.Variable, *, values: bool = True) -> tf.Variable:
        return copy.deepcopy(obj)


def current_value(variable: tf.Variable) -> tf.Tensor:
    """Return a variable's value as a tensor, which later assignments do not change."""
    return tf.convert_to_tensor(private.unwrap(variable).value())


def is_collective(variable: tf.Variable) -> bool:
    """Whether reading a variable reduces it over the replicas of several workers."""
    return (
        isinstance(variable, tf.distribute.DistributedValues)
        and variable.synchronization == tf.VariableSynchronization.ON_READ
        and variable.aggregation in (tf.VariableAggregation.SUM, tf.VariableAggregation.MEAN)
        and variable.distribute_strategy.num_replicas_in_sync > len(variable.values)
    )


def _replicas(variable: tf.Variable) -> list[tf.Variable]:
    if isinstance(variable, tf.distribute.DistributedValues):
        return list(variable.values)
    return [variable.get() if hasattr(variable, "distribute_strategy") else variable]


VARIABLES = VariableAdapter()
