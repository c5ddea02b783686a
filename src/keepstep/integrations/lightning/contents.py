"""Converting Lightning's checkpoint dict to and from the tree that keepstep stores.

The stored tree has extra keys for what plain data would lose: the types of hyperparameters, the
devices of tensors, and the version metadata of modules.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from keepstep import MismatchError, UnsupportedError
from keepstep.adapters.torch import private as torch_private
from keepstep.integrations.common import live_objects
from keepstep.integrations.common.storage import (
    SavedTree,
)
from keepstep.integrations.lightning import hyperparameters
from keepstep.integrations.lightning.packages import attribute_dict

# PyTorch keeps the modules' versions in an attribute of the state dict, not in an item.
_VERSIONS = "state_dict_metadata"
_NOTES = "hyper_parameter_notes"
_DEVICES = "tensor_devices"
OPTIMIZERS = "optimizer_states"
# The schedulers' states, and the key of the one in the state of `StochasticWeightAveraging`.
_SCHEDULERS, _OF_AVERAGING = "lr_schedulers", "scheduler_state"
# `_pack_helpers` replaces an object by a dict, and stores the object's class name under this key.
_CLASS = "_keepstep_class"
# This key replaces `state_dict` if all ranks have saved the module itself.
MODULE = "module"
# The keys for the hyperparameters of the module and of the data module, each with the key under
# which Lightning stores their container's class.
HYPERPARAMETERS = {
    "hyper_parameters": "hparams_type",
    "datamodule_hyper_parameters": "datamodule_hparams_type",
}


def to_stored(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the tree to save for Lightning's checkpoint dict."""
    stored, notes, devices = dict(checkpoint), {}, {}
    for key, type_key in HYPERPARAMETERS.items():
        if key in stored:
            stored.pop(type_key, None)
            stored[key], notes[key] = hyperparameters.flatten(stored[key])
    if OPTIMIZERS in stored:
        stored[OPTIMIZERS] = _pack_helpers(stored[OPTIMIZERS])

    if _SCHEDULERS in stored:
        stored[_SCHEDULERS] = [_without_functions(state) for state in stored[_SCHEDULERS]]
    if isinstance(callbacks := stored.get("callbacks"), dict):
        stored["callbacks"] = {
            name: state | {_OF_AVERAGING: _without_functions(state[_OF_AVERAGING])}
            if isinstance(state, dict) and _OF_AVERAGING in state
            else state
            for name, state in callbacks.items()
        }

    def record_device(path: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != "cpu":
            devices[path] = str(tensor.device)
        return tensor

    _map_tensors(stored, record_device)
    versions = dict(torch_private.metadata(checkpoint.get("state_dict")))
    return stored | {_VERSIONS: versions, _NOTES: notes, _DEVICES: devices}


def from_stored(
    stored: dict[str, Any], cls: type | None = None, device_map: Mapping[Any, Any] | None = None
) -> dict[str, Any]:
    """Return Lightning's checkpoint dict for a tree that `to_stored` has created.

    Args:
        stored: The tree that was loaded.
        cls: The module class whose constructor will get the hyperparameters.
        device_map: For each device that tensors were saved from, the device to load them on to.
    """
    devices, targets = stored.pop(_DEVICES, {}), {str(k): v for k, v in (device_map or {}).items()}
    if targets:
        stored = _map_tensors(
            stored, lambda path, tensor: tensor.to(targets.get(devices.get(path, "cpu"), "cpu"))
        )
    if OPTIMIZERS in stored:
        stored[OPTIMIZERS] = _unpack_helpers(stored[OPTIMIZERS])
    known = hyperparameters.allowed_for(cls) | {"attributes": attribute_dict()}
    for key, note in stored.pop(_NOTES, {}).items():
        stored[key] = hyperparameters.rebuild(stored[key], note, known)
        if note and note.get("kind") == "config":
            stored[HYPERPARAMETERS[key]] = type(stored[key])
    if "state_dict" not in stored and MODULE in stored and "loops" in stored:
        stored["state_dict"] = _dotted(stored.pop(MODULE))
    if versions := stored.pop(_VERSIONS, None):
        stored["state_dict"] = OrderedDict(stored["state_dict"])
        torch_private.set_metadata(stored["state_dict"], versions)
    return stored


def without_pickled_hyperparameters(saved: SavedTree, read: Callable[..., Any]) -> dict[Any, Any]:
    """Read a `.ckpt` file in Lightning's format, with `NotLoaded` for pickled hyperparameters.

    `read(select=path)` must load the value at one path of the checkpoint.
    """

    def hyperparameter(path: str) -> object:
        try:
            return read(select=path)
        except UnsupportedError:
            parts = {key: hyperparameter(below) for key, below in saved.children(path).items()}
            return parts or hyperparameters.NotLoaded("a pickled object")

    return {
        key: hyperparameter(path) if key in HYPERPARAMETERS else read(select=path)
        for key, path in saved.children("").items()
        if key not in HYPERPARAMETERS.values()
    }


def _without_functions(state: object) -> object:
    """Drop the functions in a scheduler's state, as an older `SWALR` has. The live ones stay."""
    if not isinstance(state, dict):
        return state
    return {name: value for name, value in state.items() if not inspect.isroutine(value)}


def _pack_helpers(states: object) -> object:
    """Copy the optimizers' state dicts, with each helper object replaced by its attributes.

    A helper is a Python object in an optimizer's state, such as GaLore's projector. Lightning reads
    a checkpoint before it creates its optimizers, so there are no live helpers to restore into.
    """
    helpers, seen = (
        live_objects.HelperObjects(torch.optim.Optimizer),
        dict[int, tuple[object, object]](),
    )

    def pack(path: str, part: object) -> object:
        if (attributes := helpers.attributes(part)) is None:
            return part
        if any(isinstance(value, torch.nn.Parameter) for value in attributes.values()):
            raise UnsupportedError(
                f"The {type(part).__name__} in an optimizer's state holds a parameter, of which a "
                "resumed run would give it only a copy. Pass it the parameter at each step instead."
            )
        return {_CLASS: live_objects.class_name(type(part))} | _map_tree(
            attributes, pack, path, seen
        )

    return _map_tree(states, pack, "", seen)


def _unpack_helpers(states: object) -> object:
    """Copy the optimizers' loaded state dicts, and rebuild the Python objects inside them.

    `_pack_helpers` has stored each such object, for example GaLore's projector, as a dict of its
    class name and attributes. Raises `MismatchError` if the class has not been imported.
    """
    helpers, seen = (
        live_objects.HelperObjects(torch.optim.Optimizer),
        dict[int, tuple[object, object]](),
    )

    def unpack(path: str, part: object) -> object:
        if not (type(part) is dict and _CLASS in part):
            return part
        attributes = {name: value for name, value in part.items() if name != _CLASS}
        helper = helpers.rebuild(str(part[_CLASS]), _map_tree(attributes, unpack, path, seen))
        if helper is None:
            raise MismatchError(
                f"The saved optimizer holds a {part[_CLASS]}, and that class cannot be found. "
                "Import the optimizer's module before calling fit."
            )
        return helper

    return _map_tree(states, unpack, "", seen)


def _map_tensors(tree: object, change: Callable[[str, torch.Tensor], torch.Tensor]) -> Any:
    """Return a copy of `tree` in which each tensor is replaced by `change(path, tensor)`."""
    return _map_tree(
        tree, lambda path, part: change(path, part) if isinstance(part, torch.Tensor) else part
    )


def _map_tree(
    tree: object,
    change: Callable[[str, object], object],
    path: str = "",
    seen: dict[int, tuple[object, object]] | None = None,
) -> Any:
    """Copy nested dicts, lists and tuples, with `change(path, part)` applied to every part.

    The parts of a container are visited only if `change` returns that container unchanged.

    Args:
        tree: The container or leaf to copy.
        change: Returns the replacement for a part, or the part itself.
        path: The path of `tree`.
        seen: Pass a dict for a faithful copy, in which shared parts stay shared and instances of
            dict subclasses are leaves. Without it, every path is visited, and all dicts are copied
            as plain dicts.
    """
    if seen is not None and id(tree) in seen:
        return seen[id(tree)][1]
    new = change(path, tree)
    if new is tree and isinstance(tree, dict) and (seen is None or type(tree) is dict):
        new = {key: _map_tree(part, change, f"{path}/{key}", seen) for key, part in tree.items()}
    elif new is tree and (type(tree) is list or type(tree) is tuple):
        parts = (_map_tree(part, change, f"{path}/{i}", seen) for i, part in enumerate(tree))
        new = type(tree)(parts)
    if seen is not None:
        seen[id(tree)] = tree, new  # Holding `tree` keeps its id from being reused.
    return new


def _dotted(module: Any, prefix: str = "") -> dict[str, Any]:
    """Flatten a module that was loaded as nested dicts and lists into a state dict."""
    found: dict[str, Any] = {}
    for name, part in module.items() if isinstance(module, dict) else enumerate(module):
        if isinstance(part, dict | list) and name != "_extra_state":
            found |= _dotted(part, f"{prefix}{name}.")
        else:
            found[f"{prefix}{name}"] = part
    return found
