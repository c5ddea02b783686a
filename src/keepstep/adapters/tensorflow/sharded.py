"""`ShardedVariable`, which parameter servers split along its first axis.

It is saved as one array, and so are its slots. The number of shards can then change.
"""

import copy
from collections.abc import Sequence
from functools import partial
from math import prod

import tensorflow as tf

from keepstep.adapters import host
from keepstep.adapters.keras_common.slot_variables import Slots
from keepstep.adapters.tensorflow import private, tensors
from keepstep.adapters.tensorflow.private import ShardedVariable
from keepstep.adapters.tensorflow.variables import VARIABLES, current_value
from keepstep.graph.adapter import Fill, NamedVariable, RefusedError, View
from keepstep.manifest import dtypes
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import Box


class ShardedVariableAdapter(host.HostArrayAdapter, NamedVariable):
    """Handles `ShardedVariable`. Its shards are never concatenated."""

    def view(self, obj: ShardedVariable) -> View:
        if tensors.dtype_name(obj.dtype.base_dtype) is None:
            raise RefusedError(f"it is sharded, and of {obj.dtype.name}. Track its `variables`")
        if private.in_graph_mode(obj.variables[0]):
            raise RefusedError("it is sharded, which needs eager execution. Track its `variables`")
        # Viewing each shard lets the optimizers find it by its key.
        first, *_ = map(VARIABLES.view, obj.variables)
        shape = tuple(obj.shape)
        return View(id(obj), first.dtype, shape, first.origin, first.role, fill=Fill.ADOPT)

    def name(self, obj: ShardedVariable) -> str:
        return str(obj.name)

    def payloads(self, objs: Sequence[ShardedVariable]) -> list[Payload]:
        with tf.init_scope():
            return [partial(_read, list(map(current_value, obj.variables))) for obj in objs]

    def adopt(self, obj: ShardedVariable, new: dtypes.Array) -> None:
        start = 0
        for shard in obj.variables:
            # A tensor can use only aligned memory, and a slice need not be aligned.
            rows = host.aligned(dtypes.name_of(new.dtype) or "", tuple(shard.shape))
            rows[...] = new[start : start + len(rows)]
            VARIABLES.adopt(private.unwrap(shard), rows)
            start += len(rows)

    def clone(self, obj: ShardedVariable, *, values: bool = True) -> ShardedVariable:
        return ShardedVariable(list(map(copy.deepcopy, obj.variables)), obj.name)


def _read(shards: list[tf.Tensor], box: Box, out: memoryview) -> None:
    """Copy one slice of the whole array into `out`, from the shards that it overlaps."""
    row_size = prod(box.shape[1:]) * shards[0].dtype.size
    start = 0
    for shard in shards:
        first = max(start, box.start[0])
        end = min(start + shard.shape[0], box.start[0] + box.shape[0])
        if first < end:
            part = Box((first - start, *box.start[1:]), (end - first, *box.shape[1:]))
            into = out[(first - box.start[0]) * row_size : (end - box.start[0]) * row_size]
            tensors.TENSORS.read(shard, part, into)
        start += shard.shape[0]


def whole_of(variable: tf.Variable) -> tf.Variable | ShardedVariable:
    """Return the `ShardedVariable` that a variable is a shard of, or else the variable."""
    whole = private.sharded_container(variable)
    return variable if whole is None else whole


def split(weights: list[tf.Variable]) -> list[tf.Variable]:
    """Replace each `ShardedVariable` by its shards, which are what an optimizer updates."""
    return [v for w in weights for v in (w.variables if private.is_sharded(w) else [w])]


def joined(found: Slots) -> Slots:
    """Replace the shards among an optimizer's weights by their whole, with sharded slots."""
    by_id = {id(private.unwrap(weight)): slots for weight, slots in found}
    result = {}
    for weight, slots in found:
        whole = whole_of(weight)
        parts = [by_id.get(id(private.unwrap(shard))) for shard in getattr(whole, "variables", ())]
        if whole is weight or None in parts:  # The optimizer may train only some of the shards.
            result[id(weight)] = weight, slots
        elif id(whole) not in result:
            shards = {name: [part[name] for part in parts if part] for name in slots}
            named = {
                n: private.sharded_variable(some, f"{whole.name}/{n}") for n, some in shards.items()
            }
            result[id(whole)] = whole, named
    return list(result.values())


SHARDED_VARIABLES = ShardedVariableAdapter()
