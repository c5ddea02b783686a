"""Finding the modules inside a network of any framework, and the signatures of their methods."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from keepstep.snapshots.description import CALL, INITIAL_STATE

# The base classes of networks, by package and name, so that no framework has to be imported.
_BASES = {
    ("keras", "Layer"): "keras",
    ("torch", "Module"): "torch",
    ("tensorflow", "Module"): "tensorflow",
    ("flax", "Module"): "jax",
    ("equinox", "Module"): "jax",
    ("keepstep", "Snapshot"): "jax",  # The snapshots of the other frameworks match an entry above.
}
_LONGEST_LIST = 4096


@functools.lru_cache(maxsize=4096)
def _family(cls: type) -> str | None:
    names = {(str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__}
    return next((family for name, family in _BASES.items() if name in names), None)


def family(obj: object) -> str | None:
    """Return a module's framework: `keras`, `torch`, `tensorflow` or `jax`. Otherwise `None`."""
    cls: type = type(obj)
    return _family(cls)


def _children(obj: object) -> dict[Any, object]:
    if family(obj):
        return dict(vars(obj))
    if isinstance(obj, dict):
        return dict(obj) if len(obj) <= _LONGEST_LIST else {}
    if isinstance(obj, list | tuple):
        return dict(enumerate(obj)) if len(obj) <= _LONGEST_LIST else {}
    if isinstance(obj, functools.partial):
        return {"func": obj.func, **dict(enumerate(obj.args)), **obj.keywords}
    if inspect.ismethod(obj):
        return {"self": obj.__self__}
    if inspect.isfunction(obj):
        try:
            names = inspect.getclosurevars(obj)
        except ValueError:  # One of its variables has no value yet.
            return {}
        return {k: v for k, v in names.globals.items() if family(v)} | dict(names.nonlocals)
    return {}


def walk(
    root: object, stop: Callable[[object], object] = lambda _: False
) -> Iterator[tuple[tuple[object, ...], Any]]:
    """Yield the root and the modules that it holds or closes over, each once and with its path.

    They come in the order of their definition. If `stop` is true for a module, its children are
    skipped.
    """
    seen: dict[int, object] = {}
    stack: list[tuple[tuple[object, ...], object]] = [((), root)]
    while stack:
        path, obj = stack.pop()
        if id(obj) in seen:
            continue
        seen[id(obj)] = obj
        if not path or family(obj):
            yield path, obj
            if stop(obj):
                continue
        stack += [((*path, key), child) for key, child in reversed(_children(obj).items())]


def method(root: object, name: str) -> Any:
    """Return the network's method `name`, or `None` if it has none.

    If the network has no `initial_state` and exactly one submodule has, that one is returned.
    """
    if name == CALL:
        return root

    def has(obj: object) -> bool:
        return callable(getattr(obj, name, None))

    if has(root) or name != INITIAL_STATE:
        return getattr(root, name) if has(root) else None
    owners = [part for _, part in walk(root, has) if has(part)]
    return getattr(owners[0], name) if len(owners) == 1 else None


def signature(function: Any) -> inspect.Signature:
    """The parameters of a function, or of the method that calling a module runs."""
    inner = {"torch": "forward", "keras": "call"}.get(family(function) or "")
    if inner is None and family(function):
        inner = "call" if family(function) == "tensorflow" and hasattr(function, "call") else CALL
    try:
        return inspect.signature(getattr(function, inner) if inner else function)
    except (TypeError, ValueError, AttributeError):
        return inspect.signature(lambda *inputs: None)


def takes(parameters: inspect.Signature, count: int) -> bool:
    """Whether a function can be called with `count` positional arguments."""
    try:
        parameters.bind(*range(count))
    except TypeError:
        return False
    return True


def argument_names(parameters: inspect.Signature, count: int) -> list[str]:
    """Return names for the first `count` arguments. Unnamed ones become `input0` and so on."""
    names = [p.name for p in parameters.parameters.values() if p.kind < p.VAR_POSITIONAL][:count]
    for position in range(len(names), count):
        name = f"input{position}"
        names.append(f"{name}_" if name in names else name)
    return names


def distinct(names: list[str]) -> list[str]:
    """Make names unique, by adding `_1`, `_2` and so on to each repeat."""
    used: dict[str, None] = {}
    for name in names:
        unique, count = name, 0
        while unique in used:
            count += 1
            unique = f"{name}_{count}"
        used[unique] = None
    return list(used)
