"""Storing hyperparameters of any type as plain values, with type notes for rebuilding them.

keepstep never imports a name that it finds in a checkpoint. A class or function is rebuilt only if
it is one of PyTorch's layers, optimizers or schedulers, or if the module's constructor mentions it
in a default or an annotation.
"""

import argparse
import dataclasses
import enum
import functools
import inspect
import sys
import types
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from keepstep import UnsupportedError, list_objects
from keepstep.integrations.common import live_objects

# The original type of a plain value: its `kind`, for some kinds a `name`, and the notes of its
# `parts`.
TypeNote = dict[str, Any]

_NAMESPACES = {"Namespace": argparse.Namespace, "SimpleNamespace": types.SimpleNamespace}
_NAMED_VALUES = (torch.dtype, torch.memory_format)


@dataclasses.dataclass(frozen=True)
class NotLoaded:
    """A placeholder for a hyperparameter that cannot be rebuilt without running stored code."""

    name: str


def flatten(value: object) -> tuple[object, TypeNote | None]:
    """Return a plain form of `value` that can be saved, and a note if its type was lost."""
    if (inside := _container_parts(value)) is None:
        return _flatten_single(value)
    note, parts = inside
    keyed = parts if isinstance(parts, dict) else dict(enumerate(parts))
    flat = {key: flatten(part) for key, part in keyed.items()}
    plain = {key: pair[0] for key, pair in flat.items()}
    if notes := {key: pair[1] for key, pair in flat.items() if pair[1]}:
        note["parts"] = notes
    return plain if isinstance(parts, dict) else type(parts)(plain.values()), note or None


def _container_parts(value: Any) -> tuple[TypeNote, Any] | None:
    """Return the note and the contents of a container, or `None` for any other value."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and isinstance(value, omegaconf.Container):
        # Resolve interpolations now, since they may refer to parts of a config that are not saved.
        with suppress(omegaconf.errors.OmegaConfBaseException):
            return {"kind": "config"}, omegaconf.OmegaConf.to_container(value, resolve=True)
        return {"kind": "config"}, omegaconf.OmegaConf.to_container(value)
    if isinstance(value, tuple(_NAMESPACES.values())):
        is_simple = isinstance(value, types.SimpleNamespace)
        return {"kind": "SimpleNamespace" if is_simple else "Namespace"}, dict(vars(value))
    if isinstance(value, functools.partial):
        parts = {"function": value.func, "args": value.args, "keywords": value.keywords}
        return {"kind": "partial"}, parts
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
        return {"kind": "record", "name": _name(type(value))}, parts
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return {"kind": "record", "name": _name(type(value))}, value._asdict()
    if isinstance(value, dict):
        return {"kind": "attributes"} if hasattr(value, "__getattr__") else {}, dict(value)
    return ({}, value) if type(value) in (list, tuple) else None


def _flatten_single(value: object) -> tuple[object, TypeNote | None]:
    if isinstance(value, enum.Enum):
        return value, {"kind": "member", "name": _name(type(value))}
    if isinstance(value, torch.device):
        return str(value), {"kind": "device"}
    if isinstance(value, (type, *_NAMED_VALUES)) or inspect.isroutine(value):
        return _name(value), {"kind": "named", "name": _name(value)}
    is_plain = type(value).__module__.partition(".")[0] in (*sys.stdlib_module_names, "numpy")
    if is_plain or isinstance(value, torch.Tensor):
        with suppress(UnsupportedError):
            list_objects({"value": value})
            return value, None
    # Weights, vocabularies and the like are not saved a second time.
    return _name(type(value)), {"kind": "object", "name": _name(type(value))}


def _name(value: object) -> str:
    if isinstance(value, type):
        return live_objects.class_name(value)
    return f"{value.__module__}.{value.__qualname__}" if inspect.isroutine(value) else str(value)


def rebuild(plain: Any, note: TypeNote | None, known: Mapping[str, Any]) -> Any:
    """Rebuild a value from a result of `flatten`, using only the `known` classes and functions."""
    if note is None:
        return plain
    if notes := note.get("parts"):
        keyed = plain if isinstance(plain, dict) else dict(enumerate(plain))
        parts = {key: rebuild(part, notes.get(key), known) for key, part in keyed.items()}
        plain = parts if isinstance(plain, dict) else type(plain)(parts.values())
    if (kind := note.get("kind")) is None:
        return plain
    if lost := next(not_loaded(plain), None):
        return plain if kind == "attributes" else lost
    return _create(kind, note.get("name", ""), plain, known)


def _create(kind: str, name: str, plain: Any, known: Mapping[str, Any]) -> object:
    """Create a value of some kind from its rebuilt parts, or return `NotLoaded`."""
    if kind in _NAMESPACES:
        return _NAMESPACES[kind](**plain)
    if kind == "config":
        return _config(plain)
    if kind == "attributes":
        return known["attributes"](plain)
    if kind == "device":
        return torch.device(plain)
    if kind == "partial":
        return functools.partial(plain["function"], *plain["args"], **plain["keywords"])
    found = known.get(name)
    if kind == "member" and isinstance(found, enum.EnumType):
        return found(plain)
    if kind == "record" and (dataclasses.is_dataclass(found) or hasattr(found, "_fields")):
        taken = inspect.signature(found).parameters  # type: ignore[arg-type]
        return found(**{key: value for key, value in plain.items() if key in taken})  # type: ignore[misc,operator]
    return found if kind == "named" and found is not None else NotLoaded(name)


def _config(plain: object) -> object:
    try:
        from omegaconf import OmegaConf
    except ImportError:
        return NotLoaded("omegaconf.DictConfig")
    # Interpolations were resolved at the save, so any that remain are literal text. Resolving them
    # could run code.
    return OmegaConf.create(_escaped(plain), flags={"allow_objects": True})


def _escaped(plain: Any) -> Any:
    """Escape `${` in all nested strings, so that OmegaConf treats them as literal text."""
    if isinstance(plain, dict):
        return {key: _escaped(part) for key, part in plain.items()}
    if isinstance(plain, list):
        return [_escaped(part) for part in plain]
    return plain.replace("${", "\\${") if isinstance(plain, str) else plain


def not_loaded(value: object) -> Iterator[NotLoaded]:
    """Yield the `NotLoaded` placeholders inside a result of `rebuild`."""
    if isinstance(value, NotLoaded):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from not_loaded(part)


def allowed_for(cls: type | None) -> dict[str, Any]:
    """Return, by name, the classes and functions that may be rebuilt for the module class `cls`."""
    homes = (torch.nn, torch.nn.functional, torch.optim, torch.optim.lr_scheduler)
    found = [
        value
        for home in homes
        for name, value in vars(home).items()
        if not name.startswith("_") and _is_building_block(value, home)
    ]
    found += [torch.relu, torch.sigmoid, torch.tanh]
    found += [value for value in vars(torch).values() if isinstance(value, _NAMED_VALUES)]
    known = {_name(value): value for value in found}
    _add_mentioned(cls, known)
    return known


def _is_building_block(value: object, home: types.ModuleType) -> bool:
    """Return whether a member of the module `home` is a layer, optimizer or scheduler class.

    In `torch.nn.functional`, the module's own functions count instead.
    """
    if home is torch.nn.functional:  # Exclude the helpers that this module imports.
        source = getattr(value, "__module__", None)
        is_helper = getattr(value, "__name__", "").endswith("torch_function")
        return inspect.isroutine(value) and not is_helper and source in (home.__name__, *_NATIVE)
    bases = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
    return isinstance(value, type) and issubclass(value, bases)


_NATIVE = ("torch", "torch._C._nn")


def _add_mentioned(cls: type | None, known: dict[str, Any]) -> None:
    """Add to `known` what the constructors of `cls` mention in defaults and annotations.

    Dataclasses and named tuples among those are searched in the same way.
    """
    mentioned: list[Any] = []
    for base in cls.__mro__ if cls else ():
        if inspect.isfunction(constructor := vars(base).get("__init__") or base.__new__):
            mentioned += [p.default for p in inspect.signature(constructor).parameters.values()]
            with suppress(NameError, TypeError):  # An annotation may exist only for type checkers.
                mentioned += typing.get_type_hints(constructor).values()
                mentioned += typing.get_type_hints(base).values() if _is_record(base) else ()
    while mentioned:
        value = mentioned.pop()
        mentioned += [*typing.get_args(value), *_partial_parts(value)]
        if isinstance(value, enum.Enum) or _is_record(type(value)):
            value = type(value)
        # An annotation such as `type` or `str` is not meant as a value.
        is_builtin = getattr(value, "__module__", "builtins") == "builtins"
        is_code = isinstance(value, type) or inspect.isroutine(value)
        if is_code and not is_builtin and _name(value) not in known:
            known[_name(value)] = value
            _add_mentioned(value if _is_record(value) else None, known)


def _is_record(cls: object) -> bool:
    return isinstance(cls, type) and (dataclasses.is_dataclass(cls) or hasattr(cls, "_fields"))


def _partial_parts(value: object) -> list[object]:
    return [value.func, *value.keywords.values()] if isinstance(value, functools.partial) else []
