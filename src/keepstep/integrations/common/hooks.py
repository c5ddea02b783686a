"""Checking that a trainer has the methods that keepstep relies on, and overriding them."""

import importlib
import inspect
import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from keepstep.runtime.errors import UnsupportedError


def check_hooks(obj: object, hooks: Mapping[str, Iterable[str]], package: str, tested: str) -> None:
    """Raise unless an object has some attributes, and those that are methods take some arguments.

    Args:
        obj: An object or a class of the package.
        hooks: For each attribute, which may have dots in it, the names of the arguments.
        package: The package's name.
        tested: A version of it that has them all.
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
    """Give one object other methods or attributes for a block. Its class is left alone."""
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
    """Whether a class has another method of some name than one of its bases."""
    return getattr(cls, method, None) is not getattr(base, method, None)
