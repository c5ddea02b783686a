"""The protocol through which keepstep sees objects.

Every type has one of five shapes: a value, an array, a container, a whole state or an optimizer.
"""

from keepstep.graph.adapter.arrays import ArrayAdapter, Fill, Placement, View
from keepstep.graph.adapter.base import Adapter, CodeAdapter, Info, RefusedError, ValueAdapter
from keepstep.graph.adapter.containers import Children, ContainerAdapter, Refresh, Subtree
from keepstep.graph.adapter.optimizers import Group, OptimizerAdapter
from keepstep.graph.adapter.states import Leftovers, StateAdapter

__all__ = [
    "Adapter",
    "ArrayAdapter",
    "Children",
    "CodeAdapter",
    "ContainerAdapter",
    "Fill",
    "Group",
    "Info",
    "Leftovers",
    "OptimizerAdapter",
    "Placement",
    "Refresh",
    "RefusedError",
    "StateAdapter",
    "Subtree",
    "ValueAdapter",
    "View",
]
