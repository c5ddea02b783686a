"""Helper objects in an optimizer's state, such as GaLore's projector.

An optimizer creates them at its first step, so a restore has no live ones to fill. They are saved
as their attributes, and rebuilt without calling `__init__`. Only classes that the optimizer's own
code uses can be rebuilt, and none is ever imported.
"""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

from keepstep.graph import registry
from keepstep.graph.adapter import (
    ContainerAdapter,
    Info,
    Rebuildable,
    StateAdapter,
    wrapped_optimizers,
)
from keepstep.graph.introspection import attributes_of, is_code, is_standard, package_of

# Keys in a node's `info`: one marks a helper, the other a parameter group that a helper refers to.
HELPER, GROUP = "helper", "param_group"
_FRAMEWORKS = ("builtins", "keepstep", "numpy", "torch")


class _HelperAdapter(Rebuildable):
    def children(self, obj: object) -> dict[Any, object]:
        return attributes_of(obj)

    def info(self, obj: object) -> Info:
        return {"class": registry.class_name(type(obj)), HELPER: True}

    def update(self, obj: object, changes: dict[Any, object]) -> None:
        cls: type = type(obj)
        for name, value in changes.items():
            # Avoid `setattr`, since a name from a file must not trigger a property.
            slot: Any = getattr(cls, name, None)
            if inspect.ismemberdescriptor(slot) and not name.startswith("__"):
                slot.__set__(obj, value)
            else:
                vars(obj)[name] = value

    def reset(self, obj: Any, children: Any) -> None:
        for name in attributes_of(obj).keys() - children.keys():
            object.__delattr__(obj, name)
        self.update(obj, children)

    def create(self, like: Any, cls: Any, info: Info, children: Any) -> Any:
        return object.__new__(cls)


ADAPTER = _HelperAdapter()


def is_candidate(obj: object) -> bool:
    """Whether an object could be a helper: it is no function, and has no adapter made for its type.

    An object that is trackable only through its `state_dict` or `get_state` is a candidate too.
    """
    cls = type(obj)
    if not registry.knows(cls):
        return not is_code(obj)
    adapter = registry.adapter_for_class(cls)
    return isinstance(adapter, StateAdapter) and not (adapter.name or registry.is_registered(cls))


class HelperClasses:
    """Decides which helper classes a restore may instantiate for the given optimizer classes."""

    def __init__(self, optimizers: Iterable[type]) -> None:
        self._bases = {base for optimizer in optimizers for base in optimizer.__mro__}
        self._packages: set[str] | None = None
        self._found: dict[str, type | None] = {}

    def allows(self, cls: type) -> bool:
        """Whether a class is registered or from the optimizer's packages, and is safe to create.

        It is safe if creating and deleting an instance runs none of the class's code.
        """
        is_registered = registry.classes.get(registry.class_name(cls)) is cls
        return is_inert(cls) and (is_registered or package_of(cls) in self._own_packages())

    def find(self, name: str) -> type | None:
        """Return the class with a stored name, if the program has defined it and it is allowed."""
        if name not in self._found:
            short = name.rpartition(".")[2]
            defined = [cls for cls in _all_classes() if cls.__name__ == short and self.allows(cls)]
            exact = [cls for cls in defined if registry.class_name(cls) == name]
            # A script's classes have another module's name when it is imported.
            candidates = exact or (defined if len(defined) == 1 else [])
            registered = registry.classes.get(name)
            latest = next(reversed(candidates), None)
            self._found[name] = registered if registered in defined else latest
        return self._found[name]

    def _own_packages(self) -> set[str]:
        """Return the optimizer's packages, and those of the classes that its modules import."""
        if self._packages is None:
            own = [base for base in self._bases if package_of(base) not in _FRAMEWORKS]
            modules = (sys.modules.get(base.__module__) for base in own)
            named = [value for module in modules if module for value in vars(module).values()]
            classes = own + [value for value in named if issubclass(type(value), type)]
            self._packages = {package_of(cls) for cls in classes if not is_standard(cls)}
            self._packages.difference_update(_FRAMEWORKS)
        return self._packages


def has_plain_attributes(obj: object, classes: HelperClasses) -> bool:
    """Whether a helper that has a `state_dict` can be saved as its attributes instead.

    That is preferred, since attributes can be set on a new object without calling `__init__`.
    """
    seen: set[int] = set()
    stack = list(attributes_of(obj).values())
    while stack:
        part = stack.pop()
        adapter = registry.adapter_for_class(type(part))
        if id(part) in seen:
            continue
        seen.add(id(part))
        if is_candidate(part) and classes.allows(type(part)):
            stack += attributes_of(part).values()
        elif not registry.knows(type(part)):
            return False
        elif isinstance(part, dict | list | tuple) and isinstance(adapter, ContainerAdapter):
            stack += part.values() if isinstance(part, dict) else part
    return True


def classes_for(adapter: StateAdapter, obj: object, state: object) -> HelperClasses | None:
    """Return the `HelperClasses` for a `state_dict` object that is or wraps an optimizer.

    Return `None` for any other object.
    """
    inner = wrapped_optimizers(adapter, obj, state).values()
    is_optimizer = adapter.kind != "module" and hasattr(type(obj), "zero_grad")
    return HelperClasses(map(type, (obj, *inner))) if inner or is_optimizer else None


def is_inert(cls: Any) -> bool:
    """Whether creating and deleting an instance of a class runs none of the class's code."""
    if cls.__new__ is not object.__new__ or hasattr(cls, "__del__"):
        return False
    try:
        object.__new__(cls)
    except TypeError:  # It is abstract, or is written in C.
        return False
    return True


def _all_classes() -> list[type]:
    found: dict[int, type] = {}
    stack: list[type] = [object]
    while stack:
        direct: list[type] = type.__subclasses__(stack.pop())
        for cls in direct:
            if id(cls) not in found:
                found[id(cls)] = cls
                stack.append(cls)
    return list(found.values())


def refusal(obj: object) -> str:
    """Return why an object in an optimizer's state cannot be saved, and what to do about it."""
    name = type(obj).__qualname__
    if is_inert(type(obj)):
        remedy = f"Call keepstep.register_adapter({name}) to have its attributes saved"
    else:
        remedy = "Register a keepstep.StateAdapter for it that defines `create`"
    return f"an optimizer's state holds a {name}, which a restore could not rebuild. {remedy}"
