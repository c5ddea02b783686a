"""Turns an environment into a tree of plain data.

An object becomes a dict of its attributes, with the name of its class under `CLASS`. What two
attributes share in the environment, they also share in the tree. Arrays are not copied.
"""

import dataclasses
import functools
import io
import logging
import re
import threading
from collections import deque
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from keepstep.adapters.environments import global_values, settings, workers
from keepstep.graph import registry, sample
from keepstep.graph.adapter import (
    CollectionAdapter,
    MayBeOptimizer,
    RefusedError,
    StateAdapter,
    ValueAdapter,
)
from keepstep.graph.attributes import is_environment, is_plain, tracked_attributes
from keepstep.graph.introspection import is_code, is_installed_class, package_of
from keepstep.manifest import paths
from keepstep.manifest.patterns import Patterns
from keepstep.manifest.schema import MAX_DEPTH
from keepstep.runtime.walking import walking

# The keys that are not attributes. `docs/format.md` describes them.
CLASS, TYPE, STATE, GLOBALS, WORKERS = "__class", "__type", "__state", "__globals", "__workers"
SETTINGS = "__settings"
OBJECT_ARRAY = "numpy.object_array"
SCALARS = frozenset({int, float, bool, str, type(None)})

# These only show or record what happens, so a resumed run can use its own.
_OUTPUT_TYPES = (
    logging.Logger,
    ModuleType,
    re.Pattern,
    type(threading.Lock()),
    type(threading.RLock()),
)
_OUTPUT_PACKAGES = frozenset({"matplotlib", "pygame", "pyglet", "tqdm"})
_OUTPUT_CLASSES = frozenset(
    {
        "gymnasium.envs.mujoco.mujoco_rendering.MujocoRenderer",
        "stable_baselines3.common.monitor.ResultsWriter",
    }
)
# The durations that the libraries' episode statistics hold. Two equal runs differ in them.
_DURATIONS, _EPISODE_RECORD = ("episode_times", "time_queue"), {"r", "l", "t"}


def left_alone() -> None:
    """Stands in a tree for an item that is not state. As a function, it is not stored."""


class Tree(dict[str, Any]):
    """An environment's state.

    Attributes:
        ids: The `id` of each live object and collection that the tree describes.
    """

    ids: set[int]


class Place(NamedTuple):
    """A value's path from the root, and its path from the innermost environment that holds it."""

    path: str
    inner: str = ""

    def below(self, key: object) -> "Place":
        """Return the place of an attribute or an item."""
        return Place(paths.join(self.path, str(key)), paths.join(self.inner, str(key)))


class Reader:
    """One walk over an environment. A subclass can leave more out."""

    def __init__(self, exclude: Patterns) -> None:
        self.exclude = exclude
        self.classes: set[type] = set()
        self.trees: dict[int, object] = {}
        self._alive: list[object] = []
        self._unreachable: dict[str, str] = {}
        self._is_comparing = sample.is_comparing.get()
        self._is_survey = False

    def read(self, root: object, path: str = "") -> Tree:
        """Return the state of an environment.

        Raises:
            RefusedError: It holds something whose state cannot be reached.
        """
        tree = Tree()
        with walking():
            self._fill(tree, root, Place(path), 0)
        if self._unreachable:
            raise RefusedError(_refusal(self._unreachable))
        if not self._is_comparing:
            names = global_values.names(self.classes)
            if shared := {names[key]: self.trees[key] for key in names.keys() & self.trees.keys()}:
                tree[GLOBALS] = dict(sorted(shared.items()))
        tree.ids = set(self.trees)
        return tree

    def survey(self, root: object, path: str) -> None:
        """Fill `classes` and `trees`, without asking any worker or simulator for its state."""
        self._is_survey = True
        with walking():
            self._fill({}, root, Place(path), 0)

    def attributes(self, obj: object, place: Place) -> dict[str, Any]:
        """Return the attributes of an object that belong to its state."""
        return {
            name: value
            for name, value in (spaces_of_class(obj) | tracked_attributes(obj)).items()
            if not self.leaves_alone(value, place.below(name))
        }

    def leaves_alone(self, value: object, place: Place) -> bool:
        """Whether a value is neither saved nor changed by a restore."""
        if self.exclude and any(map(self.exclude.covering, place)):
            return True
        cls: type = type(value)
        if cls in SCALARS:
            return False
        is_written_file = isinstance(value, io.IOBase) and (value.closed or not value.readable())
        return _is_output(cls) or is_written_file or is_code(value)

    def refuse(self, value: object, place: Place) -> object:
        """Record a value whose state cannot be reached, and return what stands for it."""
        cls = type(value)
        name = re.sub(r"(/\d+)+$", "", place.inner)
        self._unreachable.setdefault(name, f"{package_of(cls)}.{cls.__name__}")
        return left_alone

    def tree_of(self, value: Any, place: Place, depth: int = 0) -> object:
        """Return the tree for any value."""
        cls: type = type(value)
        if cls in SCALARS or isinstance(registry.adapter_for_class(cls), ValueAdapter):
            return value
        if id(value) in self.trees:
            return self.trees[id(value)]
        if depth > MAX_DEPTH:
            raise RefusedError(f"its {place.inner!r} is nested too deeply. Flatten it")
        self._alive.append(value)
        if is_object(value):
            return self._object(value, place, depth)
        if (own := own_state(value)) is not None:
            tree = self.trees[id(value)] = {TYPE: own.name, STATE: self._state_of(own, value)}
            return tree
        if isinstance(value, np.ndarray) and value.dtype == object:
            items = self._collection(value.ravel().tolist(), place, depth)
            tree = {TYPE: OBJECT_ARRAY, STATE: {"shape": value.shape, "items": items}}
            return self.trees.setdefault(id(value), tree)
        if is_collection(value):
            return self._collection(value, place, depth)
        if not registry.knows(cls):
            return self.refuse(value, place)
        return self.trees.setdefault(id(value), value)

    def _object(self, obj: object, place: Place, depth: int) -> object:
        cls: type = type(obj)
        before, tree = dict(self._unreachable), dict[str, Any]()
        self._fill(tree, obj, place, depth)
        is_simulator = is_installed_class(cls) and not is_environment(cls)
        if is_simulator and self._unreachable != before:  # Its inner parts mean nothing to a user.
            self._unreachable = before
            del self.trees[id(obj)]  # Each attribute that holds it has to be named.
            return self.refuse(obj, place)
        return tree

    def _fill(self, tree: dict[str, Any], obj: Any, place: Place, depth: int) -> None:
        cls: type = type(obj)
        self.classes.add(cls)
        self.trees[id(obj)], tree[CLASS] = tree, registry.class_name(cls)
        place = Place(place.path) if is_environment(cls) else place
        own = registry.adapter_for_class(cls)
        if isinstance(own, StateAdapter):
            tree[STATE] = self._state_of(own, obj)
        if left_out := settings.unchanged(obj):
            tree[SETTINGS] = left_out
        for name, value in self.attributes(obj, place).items():
            if name in left_out or (self._is_comparing and name in _DURATIONS):
                continue
            # The class's own state method has the last word on what else to save.
            is_wanted = STATE not in tree or name == "_np_random" or is_environment(type(value))
            if is_wanted:
                tree[name] = self.tree_of(value, place.below(name), depth + 1)
        if workers.has_workers(obj) and not self._is_survey:
            work = functools.partial(_read_worker, self.exclude, self._is_comparing)
            tree[WORKERS] = workers.run(obj, [work] * obj.num_envs)

    def _state_of(self, adapter: StateAdapter, obj: object) -> object:
        return None if self._is_survey else adapter.get_state(obj)

    def _collection(self, value: Any, place: Place, depth: int) -> object:
        self._alive.append(value)

        def item_tree(key: object, item: object) -> object:
            if type(item) in SCALARS and not self.exclude:
                return item
            if self.leaves_alone(item, below := place.below(key)):
                return left_alone
            return self.tree_of(item, below, depth + 1)

        if isinstance(value, tuple):
            return same_tuple(value, [item_tree(*pair) for pair in enumerate(value)])
        tree = self.trees[id(value)] = empty_like(value)
        if not isinstance(value, dict):
            tree.extend([item_tree(*pair) for pair in enumerate(list(value))])
            return tree
        for key, item in list(value.items()):
            if not (self._is_comparing and key == "t" and value.keys() >= _EPISODE_RECORD):
                tree[key] = item_tree(key, item)
        return tree


class _SettingsRecorder(Reader):
    """Records the settings of the environments below an object, and those of their helpers."""

    def attributes(self, obj: Any, place: Place) -> dict[str, Any]:
        found = super().attributes(obj, place)
        # A restore may have to create an item of a list, and then needs all of its attributes.
        if is_environment(type(obj)) or not re.search(r"/\d+(/|$)", place.inner):
            settings.record(obj, found)
        if workers.has_workers(obj):
            workers.run(obj, [functools.partial(record_settings, self.exclude)] * obj.num_envs)
        return found


def record_settings(exclude: Patterns, env: object) -> None:
    """Leave an environment's paths and tokens out of its state while they do not change."""
    _SettingsRecorder(exclude).survey(env, "")


def _read_worker(exclude: Patterns, is_comparing: bool, worker: workers.Worker) -> Tree:
    token = sample.is_comparing.set(is_comparing)
    try:
        return Reader(exclude).read(worker)
    finally:
        sample.is_comparing.reset(token)


def spaces_of_class(obj: object) -> dict[str, Any]:
    """Return the spaces that an environment's class defines. Each has an RNG of its own."""
    found = {name: getattr(type(obj), name, None) for name in ("observation_space", "action_space")}
    return {name: space for name, space in found.items() if is_environment(type(space))}


def is_object(value: object) -> bool:
    """Whether a value becomes a dict of its attributes."""
    cls: type = type(value)
    if is_environment(cls) or is_plain(value):
        return True
    return dataclasses.is_dataclass(cls) and not registry.adapter_for_class(cls).stateful


def is_collection(value: object) -> bool:
    """Whether a value is a list, a tuple, a deque or a dict with no state methods of its own."""
    return isinstance(value, list | tuple | deque | dict) and not (
        registry.adapter_for_class(type(value)).stateful
    )


def own_state(value: object) -> StateAdapter | None:
    """Return the adapter of an RNG, a simulator or another object that hands over its state.

    Modules and optimizers have none. They stay in the tree as they are, and a restore fills them.
    """
    adapter = registry.adapter_for_class(type(value))
    if not isinstance(adapter, StateAdapter) or adapter.kind != "object":
        return None
    is_optimizer = isinstance(adapter, MayBeOptimizer) and hasattr(type(value), "zero_grad")
    return None if is_optimizer else adapter


def empty_like(collection: Any) -> Any:
    """Return an empty list, deque or dict of the same kind as `collection`."""
    adapter = registry.adapter_for_class(type(collection))
    assert isinstance(adapter, CollectionAdapter)
    return adapter.create(None, None, adapter.info(collection) or {}, None)


def same_tuple(like: tuple[object, ...], items: list[object]) -> tuple[object, ...]:
    """Return a tuple of `items`. It is a named tuple if `like` is one."""
    return tuple.__new__(type(like), items) if hasattr(like, "_fields") else tuple(items)


@functools.lru_cache(maxsize=4096)
def _is_output(cls: type) -> bool:
    return (
        issubclass(cls, _OUTPUT_TYPES)
        or package_of(cls) in _OUTPUT_PACKAGES
        or not _OUTPUT_CLASSES.isdisjoint(registry.mro_names(cls))
    )


def _refusal(unreachable: dict[str, str]) -> str:
    name, kind = next(iter(unreachable.items()))
    return (
        f"its {name!r} is a {kind}, whose state keepstep cannot reach. To go on without that "
        f"state, track keepstep.Attributes(env, exclude={list(unreachable)}). The rest is then "
        "restored, and those parts stay as your script has set them up, so a resume in the middle "
        "of an episode is not exact. To save them, give the environment state_dict and "
        "load_state_dict methods"
    )
