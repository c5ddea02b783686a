"""The protocols through which keepstep saves and restores objects.

An adapter tells keepstep how to handle one type. It subclasses one of five classes:

- `ValueAdapter`, for immutable values such as numbers and enums.
- `ArrayAdapter`, for a framework's arrays.
- `ContainerAdapter`, for objects whose children are restored one by one.
- `StateAdapter`, for objects that return and load their state whole, as with `state_dict`.
- `OptimizerAdapter`, for optimizers, whose state follows their parameters.

Those five have only what is general. An ability that few types have is a small optional protocol,
defined below the class that it extends. An adapter opts in by subclassing that protocol too, and
callers test for it with `isinstance`.

A quirk of one library does not belong here. `adapters/__init__.py` says where it goes,
or see `match/dialects/` if it is about how another tool lays out its checkpoints.
"""

from keepstep.graph.adapter.arrays import (
    ArrayAdapter,
    Fill,
    HasViews,
    NamedVariable,
    Placement,
    PytreeLeaf,
    Shardable,
    TakesMarks,
    Trainable,
    View,
    ViewsInBulk,
    local_shards,
    locate,
    version_of,
)
from keepstep.graph.adapter.base import (
    Adapter,
    CodeAdapter,
    HasCompanions,
    HasMembers,
    Info,
    Proxy,
    RefusedError,
    SingleValue,
    ValueAdapter,
)
from keepstep.graph.adapter.bulk import BulkArrays, BulkRecords, RowType
from keepstep.graph.adapter.containers import (
    AcceptsNewKeys,
    CachesValues,
    Children,
    CollectionAdapter,
    ContainerAdapter,
    DataAdapter,
    ExtendsRoot,
    HasLazyArrays,
    HasOptionalChildren,
    Rebuildable,
    Refresh,
    SettingsAdapter,
    Subtree,
    extended_root,
)
from keepstep.graph.adapter.layouts import ModelFile, PairsChildren, ReadsModelFiles
from keepstep.graph.adapter.optimizers import (
    BindsParameters,
    CreatesSlots,
    Group,
    HasMasterWeights,
    HasNamedVariables,
    HidesGradients,
    OptimizerAdapter,
    WatchesGradients,
)
from keepstep.graph.adapter.states import (
    IncompatibleKeys,
    InlineState,
    MayBeOptimizer,
    RandomGenerator,
    ReadsUntyped,
    RunsUserCodeLater,
    SavesInnerObjects,
    Scheduler,
    StateAdapter,
    wrapped_optimizers,
)

__all__ = [
    "AcceptsNewKeys",
    "Adapter",
    "ArrayAdapter",
    "BindsParameters",
    "BulkArrays",
    "BulkRecords",
    "CachesValues",
    "Children",
    "CodeAdapter",
    "CollectionAdapter",
    "ContainerAdapter",
    "CreatesSlots",
    "DataAdapter",
    "ExtendsRoot",
    "Fill",
    "Group",
    "HasCompanions",
    "HasLazyArrays",
    "HasMasterWeights",
    "HasMembers",
    "HasNamedVariables",
    "HasOptionalChildren",
    "HasViews",
    "HidesGradients",
    "IncompatibleKeys",
    "Info",
    "InlineState",
    "MayBeOptimizer",
    "ModelFile",
    "NamedVariable",
    "OptimizerAdapter",
    "PairsChildren",
    "Placement",
    "Proxy",
    "PytreeLeaf",
    "RandomGenerator",
    "ReadsModelFiles",
    "ReadsUntyped",
    "Rebuildable",
    "Refresh",
    "RefusedError",
    "RowType",
    "RunsUserCodeLater",
    "SavesInnerObjects",
    "Scheduler",
    "SettingsAdapter",
    "Shardable",
    "SingleValue",
    "StateAdapter",
    "Subtree",
    "TakesMarks",
    "Trainable",
    "ValueAdapter",
    "View",
    "ViewsInBulk",
    "WatchesGradients",
    "extended_root",
    "local_shards",
    "locate",
    "version_of",
    "wrapped_optimizers",
]
