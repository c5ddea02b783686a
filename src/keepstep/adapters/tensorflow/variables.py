"""`tf.Variable`: plain, distributed by a strategy, or living in a session."""

import contextlib
import copy
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keepstep.adapters import host
from keepstep.adapters.tensorflow import graph_mode, private, resources, tensors
from keepstep.graph import heap
from keepstep.graph.adapter import Adapter, Fill, NamedVariable, View
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo

# Optimizers know their weights only by a key. These are the variables that walks have met.
_met: "weakref.WeakValueDictionary[Hashable, Any]" = weakref.WeakValueDictionary()
_not_found: set[Hashable] = set()


def by_key(key: Hashable) -> Any:
    """The variable that an optimizer knows by this key, or `None` if it cannot be found."""
    if key not in _met and key not in _not_found:  # No tracked object holds it.
        for found in heap.instances(tf.Variable):
            with contextlib.suppress(AttributeError):  # It is still being made.
                variable = private.unwrap(found)
                # One with replicas has the key of the first of them, and stands for all.
                is_outer = isinstance(variable, tf.distribute.DistributedValues)
                for own in private.keys_of(variable):
                    _met[own] = variable if is_outer else _met.get(own, variable)
        if key not in _met:
            _not_found.add(key)
    return _met.get(key)


class VariableAdapter(host.HostArrayAdapter, NamedVariable):
    """Variables take a new buffer: tensors that were read from one may share its old one."""

    def resolve(self, obj: Any) -> tuple[Adapter, object]:
        variable = private.unwrap(obj)
        regular = variable.shape.is_fully_defined() and tensors.dtype_name(
            variable.dtype.base_dtype
        )
        return (self if regular else resources.LOOSE), variable

    def view(self, obj: Any) -> View:
        variable = private.unwrap(obj)
        _met.update(dict.fromkeys(private.keys_of(variable), variable))
        dtype = tensors.dtype_name(variable.dtype.base_dtype) or ""
        role = "trainable" if variable.trainable else "frozen"
        return View(id(variable), dtype, tuple(variable.shape), "tensorflow", role, fill=Fill.ADOPT)

    def name(self, obj: Any) -> str:
        return str(obj.name)

    def payloads(self, objs: Sequence[Any]) -> list[Payload]:
        fetched = iter(graph_mode.read([v for v in objs if private.in_graph_mode(v)]))
        with tf.init_scope():
            values = [
                np.asarray(next(fetched)) if private.in_graph_mode(v) else _value(v) for v in objs
            ]
        return host.payloads_of(values)

    def finish(self, new: Any, info: ArrayInfo, like: Any, device: Any) -> Any:
        return new  # It goes to the device only in `adopt`, where the old buffer is freed.

    def adopt(self, obj: Any, new: Any) -> None:
        if private.in_graph_mode(obj):
            graph_mode.write(obj, new)
            return
        # Also while a function is traced, whose own initializer then leaves the variable alone.
        with tf.init_scope():
            value, replicas = tensors.from_host(new), _replicas(obj)
            on_read = obj.synchronization == tf.VariableSynchronization.ON_READ
            summed = on_read and obj.aggregation == tf.VariableAggregation.SUM
            for index, replica in enumerate(replicas):
                # Equal shares would not add up to the same bits again.
                replica.assign(
                    tf.zeros_like(value) if summed and index else value, read_value=False
                )

    def clone(self, obj: Any, *, values: bool = True) -> Any:
        return copy.deepcopy(obj)


def _value(variable: Any) -> Any:
    return tf.convert_to_tensor(private.unwrap(variable).value())


def _replicas(variable: Any) -> list[Any]:
    if isinstance(variable, tf.distribute.DistributedValues):
        return list(variable.values)
    return [variable.get() if hasattr(variable, "distribute_strategy") else variable]


VARIABLES = VariableAdapter()
