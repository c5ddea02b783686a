"""keepstep's insides, as far as the command, the integrations and `migrate` need them.

Front ends import the public names and this module, and nothing else. These names can change from
one release to the next, so a program that uses them should pin keepstep's version.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from keepstep.adapters.keras_common.slot_variables import assign
from keepstep.adapters.python.objects import has_state_dict
from keepstep.catalog import lineage
from keepstep.catalog.finding import identify
from keepstep.catalog.lineage import series_of
from keepstep.catalog.listing import Listing, number_of
from keepstep.catalog.public import delete_run
from keepstep.catalog.scanning import inspect as inspect_entry
from keepstep.catalog.scanning import scan, warn_of_fork
from keepstep.checkpoint.checkpoint import restore_into, saves_of
from keepstep.checkpoint.functional import save_tree
from keepstep.checkpoint.reader import check_all
from keepstep.checks.audit import Audit, remedy
from keepstep.convert import items
from keepstep.convert.converting import write_mean
from keepstep.convert.copying import Copied
from keepstep.convert.copying import copy as copy_checkpoints
from keepstep.convert.items import Item, PieceReader
from keepstep.convert.reshaping import Reshaped
from keepstep.data import seeding
from keepstep.data.position import fingerprint
from keepstep.data.samplers import samplers_of
from keepstep.formats import table as format_table
from keepstep.formats.detect import by_path as detect_by_path
from keepstep.formats.entries import NATIVE, EntryState, RunEntry
from keepstep.formats.format import Format
from keepstep.formats.opened import OpenCheckpoint
from keepstep.graph import helpers, registry
from keepstep.graph.adapter import ArrayAdapter, Info, OptimizerAdapter
from keepstep.graph.attributes import attributes_of
from keepstep.graph.capture import Capture
from keepstep.graph.digest import digest
from keepstep.graph.registry import class_name
from keepstep.graph.walking import walking
from keepstep.job import decide
from keepstep.manifest import dtypes, paths
from keepstep.manifest.dtypes import Array
from keepstep.manifest.patterns import PathPatterns, Patterns
from keepstep.manifest.saved import ROOT, SavedGraph, size_of
from keepstep.manifest.schema import ArrayRef, Entry, Node, NodeRef, Shape
from keepstep.match.report import spec
from keepstep.match.rules import Rules
from keepstep.options import alone
from keepstep.restoring.opening import fetch_for, open_listing, open_stored
from keepstep.restoring.pipeline import restore_once
from keepstep.run.retention import MILESTONE
from keepstep.runtime.errors import listed, printable, require
from keepstep.runtime.log import byte_count
from keepstep.runtime.warnings import warn
from keepstep.storage.locate import Location, locate
from keepstep.storage.progress import ProgressBar, ProgressListener
from keepstep.storage.urls import without_secrets

__all__ = [
    "MILESTONE",
    "NATIVE",
    "ROOT",
    "Array",
    "ArrayAdapter",
    "ArrayRef",
    "Audit",
    "Capture",
    "Copied",
    "Entry",
    "EntryState",
    "Format",
    "Info",
    "Item",
    "Listing",
    "Location",
    "Node",
    "NodeRef",
    "OpenCheckpoint",
    "OptimizerAdapter",
    "PathPatterns",
    "Patterns",
    "PieceReader",
    "ProgressBar",
    "ProgressListener",
    "Reshaped",
    "Rules",
    "RunEntry",
    "SavedGraph",
    "Shape",
    "alone",
    "assign",
    "attributes_of",
    "byte_count",
    "check_all",
    "class_name",
    "copy_checkpoints",
    "decide",
    "delete_run",
    "detect_by_path",
    "digest",
    "dtypes",
    "fetch_for",
    "fingerprint",
    "format_table",
    "has_state_dict",
    "helpers",
    "identify",
    "inspect_entry",
    "items",
    "lineage",
    "listed",
    "locate",
    "metric_state",
    "number_of",
    "open_listing",
    "open_stored",
    "paths",
    "printable",
    "registry",
    "remedy",
    "require",
    "restore_into",
    "restore_once",
    "samplers_of",
    "save_tree",
    "saves_of",
    "scan",
    "seeding",
    "series_of",
    "set_metric_state",
    "set_state_dict_metadata",
    "size_of",
    "spec",
    "state_dict_metadata",
    "unwrap_module",
    "walking",
    "warn",
    "warn_of_fork",
    "without_secrets",
    "write_mean",
]

# These import PyTorch, which the others must not.


def unwrap_module(module: Any) -> Any:
    """The module inside wrappers such as `DistributedDataParallel` and `torch.compile`'s."""
    from keepstep.adapters.torch.wrappers import unwrap

    return unwrap(module)


def state_dict_metadata(state_dict: object) -> Mapping[str, Any]:
    """What PyTorch's modules note about themselves on a state dict, such as their versions."""
    from keepstep.adapters.torch import private

    return private.metadata(state_dict)


def set_state_dict_metadata(state_dict: dict[str, Any], metadata: dict[str, Any]) -> None:
    """Put back what `state_dict_metadata` gave."""
    from keepstep.adapters.torch import private

    private.set_metadata(state_dict, metadata)


def metric_state(metric: object) -> Mapping[str, Any]:
    """A copy of what a metric of torchmetrics has added up."""
    from keepstep.adapters.torch import supplements

    return deepcopy(supplements.metric_state(metric))


def set_metric_state(metric: object, state: Mapping[str, Any]) -> None:
    """Put back what `metric_state` gave."""
    from keepstep.adapters.torch import supplements

    supplements.load_metric(metric, state)
