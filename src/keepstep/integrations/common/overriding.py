"""Checking that a trainer has the methods that keepstep relies on, and overriding them."""

import importlib
import inspect
import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from keepstep.runtime.errors import UnsupportedError


def check_hooks(obj: object, hooks: Mapping[str, Iterable[str]], package: str, tested: str) -> None:
    """Raise `UnsupportedError` if a library lacks an attribute or argument that keepstep uses.

    Args:
        obj: The library's object, class or module to inspect.
        hooks: For each attribute's dotted name, the arguments that it must take if it is a method.
        package: The library's name.
        tested: A version of the library that has them all.
    """
    lacking = []
    for name, arguments in hooks.items():
        try:
            found = operator.attrgetter(name)(obj)
        except AttributeError:
            lacking.append(name)
            continue
        lacking += [
            f"{name}({a}=)" for a in arguments if a not in inspect.signature(found).parameters
        ]
    if lacking:
        version = importlib.import_module(package).__version__
        raise UnsupportedError(
            f"keepstep cannot resume a run with {package} {version}, which lacks "
            f"{', '.join(lacking)}. Install {package}=={tested}, or a newer keepstep."
        )


@contextmanager
def shadowed(obj: object, **attributes: object) -> Iterator[None]:
    """Override methods or attributes of one object inside a block, without changing its class."""
    held = vars(obj)
    earlier = {name: held[name] for name in attributes if name in held}
    held.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            held.pop(name, None)
        held.update(earlier)


def overrides(cls: type, base: type, method: str) -> bool:
    """Return whether `cls` overrides the `method` of its base class `base`."""
    return getattr(cls, method, None) is not getattr(base, method, None)
