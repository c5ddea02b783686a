"""Names for the values that an environment shares with a module or a class.

With `self.goal = GOALS[i]`, a restore must not write the saved goal into the list that is in
`self.goal` now. With `self.config = CONFIG`, it must write into that very dict. To tell the two
apart, a save records which global values the environment holds.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Iterable
from types import ModuleType

from keepstep.graph.introspection import package_of

_DEPTH, _MOST_ITEMS, _MOST_VALUES = 3, 1000, 20_000
_IMMUTABLE = (int, float, str, bytes, type(None), type)
# The classes of these packages share no mutable values with their instances.
_LIBRARIES = frozenset({"abc", "builtins", "gymnasium", "keepstep", "stable_baselines3", "typing"})


def names(classes: Iterable[type]) -> dict[int, str]:
    """Return a name, by `id`, for each value in the classes' attributes and their modules' globals.

    It also covers the items of short collections there. A value with several names gets all of
    them, so that it is not taken for another value that has one of those names for the moment.
    """
    bases = {base for cls in classes for base in cls.__mro__ if package_of(base) not in _LIBRARIES}
    modules = {sys.modules[base.__module__] for base in bases if base.__module__ in sys.modules}
    scopes: list[type | ModuleType] = [*bases, *modules]
    queue = deque(
        (name, value, 0)
        for scope in sorted(scopes, key=lambda scope: scope.__name__)
        for name, value in list(vars(scope).items())
        if not name.startswith("__")
    )
    found: dict[int, set[str]] = defaultdict(set)
    for _ in range(_MOST_VALUES):
        if not queue:
            break
        name, value, depth = queue.popleft()
        if isinstance(value, _IMMUTABLE):
            continue
        found[id(value)].add(name)
        if type(value) in (list, tuple, dict) and depth < _DEPTH and len(value) <= _MOST_ITEMS:
            items = list(value.items() if type(value) is dict else enumerate(value))
            queue += ((f"{name}[{key}]", item, depth + 1) for key, item in items)
    return {key: " ".join(sorted(spellings)) for key, spellings in found.items()}
