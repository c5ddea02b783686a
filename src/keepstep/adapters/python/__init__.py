"""Adapters for Python's own values and containers, and for any object with a `state_dict`."""

import dataclasses
import random
from collections import deque
from collections.abc import Callable
from enum import Enum
from pathlib import PurePath

from keepstep.adapters.python import bulk, configs, containers, objects, values
from keepstep.graph import registry
from keepstep.graph.adapter import Subtree


def _is(*types: type) -> Callable[[type], bool]:
    return lambda cls: issubclass(cls, types)


def _is_frozen_dataclass(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen  # type: ignore[attr-defined]


registry.add(containers.SubtreeAdapter(), Subtree)
registry.add(objects.RandomAdapter(), random.Random, names=("random",))
registry.bulk_records.update(bulk.BY_ADAPTER)
registry.capabilities["python"] = registry.Capabilities(generator=objects.GlobalRandom())

# Earlier rules take precedence. An enum may also be an int, and a dict may have a `state_dict`.
registry.add_rule(values.EnumAdapter(), _is(Enum), "enum")
registry.add_rule(objects.STATE_DICT, objects.has_state_dict)
for _adapter, _rule in configs.RULES:
    registry.add_rule(_adapter, _rule)
registry.add_rule(containers.NamedTupleAdapter(), containers.is_named_tuple, "namedtuple")
registry.add_rule(containers.FrozenDataclassAdapter(), _is_frozen_dataclass)
registry.add_rule(containers.DataclassAdapter(), dataclasses.is_dataclass, "dataclass")
registry.add_rule(containers.DictAdapter(), _is(dict), "dict", "flat")
registry.add_rule(containers.ListAdapter(), _is(list), "list")
registry.add_rule(containers.TupleAdapter(), _is(tuple), "tuple")
registry.add_rule(containers.DequeAdapter(), _is(deque), "deque")
registry.add_rule(objects.SetAdapter(), _is(set), "set")
registry.add_rule(objects.BytearrayAdapter(), _is(bytearray), "bytearray")
registry.add_rule(
    values.ScalarAdapter(), _is(type(None), int, float, complex, str, bytes), *values.SCALAR_KINDS
)
registry.add_rule(values.FrozensetAdapter(), _is(frozenset), "frozenset")
registry.add_rule(values.PathAdapter(), _is(PurePath), *values.PATH_KINDS)
# Subclasses are not matched, since they may have more precision than these classes.
registry.add_rule(
    values.TimeAdapter(), lambda cls: cls in values.TIME_KINDS.values(), *values.TIME_KINDS
)
registry.add_rule(objects.GetStateAdapter(), objects.has_get_state)
registry.add_rule(objects.Unknown(), _is(object))
