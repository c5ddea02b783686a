"""Inspects the attributes of objects that keepstep has no adapter for."""

import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Sequence
from itertools import repeat
from types import FrameType
from typing import Any

from keepstep.graph import registry
from keepstep.graph.adapter import OptimizerAdapter

# Longer containers hold data, and are not searched for optimizers.
_MOST_OPTIMIZERS = 1000


def attributes_of(obj: object) -> dict[str, Any]:
    """Return an object's own attributes, including `__slots__`, without running its code."""
    cls: type = type(obj)
    try:
        found = dict(object.__getattribute__(obj, "__dict__")) if cls.__dictoffset__ else {}
    except AttributeError:  # A class written in C may have a dict that it hides.
        found = {}
    for name, slot in _slots(cls).items():
        try:
            found[name] = slot.__get__(obj)
        except AttributeError:  # It has not been set.
            continue
    return found


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Return a frame's local variables, and leave the frame no extra references to them."""
    variables = frame.f_locals
    found = dict(variables)
    # Before Python 3.13 this is a copy that the frame keeps, and with it every value, such as
    # a batch on a GPU. The three references are the frame's, this variable and the argument.
    is_copy = type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(variables) <= 3:
        variables.clear()
    return found


def read_at_once(obj: object, names: Sequence[str]) -> dict[str, object]:
    """Read some attributes in one call, so that no other thread can change one in between."""
    return dict(zip(names, map(getattr, repeat(obj), names), strict=False))


@functools.lru_cache(maxsize=4096)
def _slots(cls: type) -> dict[str, Any]:
    return {
        name: slot
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if inspect.ismemberdescriptor(slot)
    }


def is_code(obj: object) -> bool:
    """Whether an object is a function or a class, rather than an object with state of its own."""
    if not callable(obj):
        return False
    if inspect.isroutine(obj) or isinstance(obj, type | functools.partial):
        return True
    if registry.knows(type(obj)):
        return False
    held = attributes_of(obj)
    return not held or "__wrapped__" in held or registry.module_name(type(obj)) == "numpy"


def package_of(cls: type) -> str:
    """Return the name of the top-level package that defines a class."""
    return registry.module_name(cls).partition(".")[0]


def is_standard(cls: type) -> bool:
    """Whether a class is from Python's standard library, as a lock, a file or a logger is."""
    return package_of(cls) in sys.stdlib_module_names


@functools.lru_cache(maxsize=4096)
def is_installed(file: str) -> bool:
    """Whether a source file is part of an installed package, the standard library or keepstep.

    A script, a notebook's cell, `<string>` and a project that is installed as editable are not.
    """
    if file.startswith("<"):
        return file.startswith("<frozen ")
    path = os.path.abspath(file)
    if {"site-packages", "dist-packages"} & set(path.split(os.sep)):
        return True
    folders = sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__))
    real = os.path.realpath(path)
    return any(real.startswith(os.path.realpath(folder) + os.sep) for folder in folders)


def is_installed_class(cls: type) -> bool:
    """Whether a class is defined in a file for which `is_installed` is true, or is built in."""
    file = getattr(sys.modules.get(registry.module_name(cls)), "__file__", None)
    return is_installed(file) if isinstance(file, str) else is_standard(cls)


def held_optimizers(obj: object) -> dict[str, Any]:
    """Return the PyTorch optimizers in an object's attributes, lists and dicts, by name."""
    found: dict[str, object] = {}
    for name, value in attributes_of(obj).items():
        candidates = {name: value}
        if type(value) in (list, tuple, dict) and len(value) <= _MOST_OPTIMIZERS:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            candidates = {f"{name}.{key}": item for key, item in items if type(key) in (str, int)}
        found |= {key: item for key, item in candidates.items() if _is_optimizer(item)}
    return {name: optimizer for name, optimizer in found.items() if optimizer is not obj}


def _is_optimizer(obj: object) -> bool:
    adapter = registry.adapter_for_class(type(obj))
    return isinstance(adapter, OptimizerAdapter) and adapter.state_dict_adapter is not None


def optimizer_states(state: object, depth: int = 2) -> list[dict[Any, Any]]:
    """Return the parts of a state that look like an optimizer's `state_dict`."""
    if isinstance(state, dict) and "state" in state and "param_groups" in state:
        return [state]
    if not depth or not isinstance(state, dict | list | tuple) or len(state) > _MOST_OPTIMIZERS:
        return []
    parts = state.values() if isinstance(state, dict) else state
    return [found for part in parts for found in optimizer_states(part, depth - 1)]
