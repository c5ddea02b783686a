"""What the callbacks of all trainers have in common: their names, their hooks and their state."""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

from keepstep.checks.untracked_state.watching import Watched
from keepstep.graph.introspection import package_of

_TRAINERS = ("keepstep", "keras", "lightning", "pytorch_lightning", "tf_keras", "transformers")


def by_name(callbacks: Iterable[object]) -> dict[str, Any]:
    """Return the callbacks by class name. Duplicates get the suffixes `_1`, `_2` and so on."""
    named, seen = {}, Counter[str]()
    for callback in callbacks:
        name = type(callback).__name__
        named[f"{name}_{seen[name]}" if seen[name] else name] = callback
        seen[name] += 1
    return named


def is_stock(callback: object) -> bool:
    """Return whether a callback's class is one of the trainer's own, or of keepstep's."""
    return package_of(type(callback)) in _TRAINERS


def has_own_hook(obj: object, hook: str) -> bool:
    """Return whether a callback or a module has code for a hook that is not the trainer's own."""
    classes = [cls for cls in type(obj).__mro__ if package_of(cls) not in _TRAINERS]
    return hook in vars(obj) or any(hook in vars(cls) for cls in classes)


def watched(callbacks: Iterable[object]) -> list[Watched]:
    """Return the user's callbacks, so that the saves report any state that those do not save."""
    return [
        Watched(weakref.ref(callback), name, name, is_callback=True)
        for name, callback in by_name(callbacks).items()
        if not is_stock(callback)
    ]
