"""Checking that a trainer has the methods that keepstep relies on, and overriding them."""

import importlib
import inspect
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from keepstep.runtime.errors import UnsupportedError

# For each trainer's package, the oldest version that works and the newest that has been tested.
VERSIONS = {
    "accelerate": ("1.6", "1.16"),
    "keras": ("3.10", "3.16"),
    "lightning": ("2.5", "2.6"),
    "pytorch_lightning": ("2.5", "2.6"),
    "stable_baselines3": ("2.6", "2.9"),
    "transformers": ("5.3", "5.27"),
}


def check_version(package: str) -> None:
    """Raise `UnsupportedError` if the installed version of a trainer's package is too old."""
    version, (oldest, newest) = importlib.import_module(package).__version__, VERSIONS[package]
    if release_of(version) < release_of(oldest):
        raise UnsupportedError(
            f"{package} {version} is too old for keepstep, which works with versions {oldest} to "
            f'{newest}. Upgrade it with: pip install "{package}>={oldest}"'
        )


def release_of(version: str) -> list[int]:
    """Return the major and the minor number of a version."""
    return [int(number) for number in re.findall("[0-9]+", version)[:2]]


def check_hooks(obj: object, hooks: Mapping[str, Iterable[str]], package: str) -> None:
    """Raise `UnsupportedError` if a library lacks an attribute or argument that keepstep uses.

    Args:
        obj: The library's object, class or module to inspect.
        hooks: For each attribute's dotted name, the arguments that it must take if it is a method.
        package: The library's name.
    """
    check_version(package)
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
        version, (oldest, newest) = importlib.import_module(package).__version__, VERSIONS[package]
        raise UnsupportedError(
            f"keepstep cannot resume a run with {package} {version}, which lacks "
            f"{', '.join(lacking)}. It works with versions {oldest} to {newest}. Install "
            f"{package}=={newest}.*, or a newer keepstep."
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
