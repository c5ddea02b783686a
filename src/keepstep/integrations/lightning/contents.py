"""Lightning's checkpoint dict, as it is stored: with notes for what a plain tree would lose."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from keepstep import UnsupportedError
from keepstep.expert import ROOT, SavedGraph, paths, set_state_dict_metadata, state_dict_metadata
from keepstep.integrations.lightning import hyperparameters, optimizer_states
from keepstep.integrations.lightning.packages import ATTRIBUTE_DICT

# What modules note about themselves hangs on a state dict as an attribute, and is no item of it.
_VERSIONS = "state_dict_metadata"
_NOTES = "hyper_parameter_notes"
_DEVICES = "tensor_devices"
_OPTIMIZERS = "optimizer_states"
# In the place of `state_dict`, where the module itself was saved by all ranks.
MODULE = "module"
# Those of the module and of the data module, each with the key under which its class goes.
HYPERPARAMETERS = {
    "hyper_parameters": "hparams_type",
    "datamodule_hyper_parameters": "datamodule_hparams_type",
}


def to_stored(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The tree to save for a checkpoint."""
    stored, notes, devices = dict(checkpoint), {}, {}
    for key, type_key in HYPERPARAMETERS.items():
        if key in stored:
            stored.pop(type_key, None)
            stored[key], notes[key] = hyperparameters.flatten(stored[key])
    if _OPTIMIZERS in stored:
        stored[_OPTIMIZERS] = optimizer_states.pack(stored[_OPTIMIZERS])

    def note_device(path: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != "cpu":
            devices[path] = str(tensor.device)
        return tensor

    _map_tensors(stored, note_device)
    versions = dict(state_dict_metadata(checkpoint.get("state_dict")))
    return stored | {_VERSIONS: versions, _NOTES: notes, _DEVICES: devices}


def from_stored(
    stored: dict[str, Any], cls: type | None = None, moves: Mapping[Any, Any] | None = None
) -> dict[str, Any]:
    """Undo `to_stored`.

    Args:
        stored: The tree that was loaded.
        cls: The class that the hyperparameters are for.
        moves: For the devices that tensors were saved from, those that they go to.
    """
    devices, targets = stored.pop(_DEVICES, {}), {str(k): v for k, v in (moves or {}).items()}
    if targets:
        stored = _map_tensors(
            stored, lambda path, tensor: tensor.to(targets.get(devices.get(path, "cpu"), "cpu"))
        )
    if _OPTIMIZERS in stored:
        stored[_OPTIMIZERS] = optimizer_states.unpack(stored[_OPTIMIZERS])
    known = hyperparameters.known_to(cls) | {"attributes": ATTRIBUTE_DICT}
    for key, note in stored.pop(_NOTES, {}).items():
        stored[key] = hyperparameters.rebuild(stored[key], note, known)
        if note and note.get("kind") == "config":
            stored[HYPERPARAMETERS[key]] = type(stored[key])
    if "state_dict" not in stored and MODULE in stored and "loops" in stored:
        stored["state_dict"] = _dotted(stored.pop(MODULE))
    if versions := stored.pop(_VERSIONS, None):
        stored["state_dict"] = OrderedDict(stored["state_dict"])
        set_state_dict_metadata(stored["state_dict"], versions)
    return stored


def without_pickled_hyperparameters(graph: SavedGraph, read: Callable[..., Any]) -> dict[str, Any]:
    """One of Lightning's own files, with a placeholder for each hyperparameter that is code."""

    def children(path: str) -> dict[Any, str]:
        route = graph.route(path) or []
        node = graph.node(graph.at(route[-1] if route else ROOT))
        if node is None or node.keys is None:
            return {}
        below = (paths.join(path, segment) for segment in paths.segments_of(node))
        return dict(zip(node.keys, below, strict=True))

    def hyperparameter(path: str) -> Any:
        try:
            return read(select=path)
        except UnsupportedError:
            parts = {key: hyperparameter(below) for key, below in children(path).items()}
            return parts or hyperparameters.NotLoaded("a pickled object")

    return {
        key: hyperparameter(path) if key in HYPERPARAMETERS else read(select=path)
        for key, path in children("").items()
        if key not in HYPERPARAMETERS.values()
    }


def _map_tensors(tree: Any, change: Callable[[str, torch.Tensor], Any], path: str = "") -> Any:
    if isinstance(tree, dict):
        return {key: _map_tensors(part, change, f"{path}/{key}") for key, part in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_map_tensors(part, change, f"{path}/{i}") for i, part in enumerate(tree))
    return change(path, tree) if isinstance(tree, torch.Tensor) else tree


def _dotted(module: Any, prefix: str = "") -> dict[str, Any]:
    """A module that was loaded as nested dicts and lists, as a state dict."""
    found: dict[str, Any] = {}
    for name, part in module.items() if isinstance(module, dict) else enumerate(module):
        if isinstance(part, dict | list) and name != "_extra_state":
            found |= _dotted(part, f"{prefix}{name}.")
        else:
            found[f"{prefix}{name}"] = part
    return found
