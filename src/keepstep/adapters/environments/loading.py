"""Gives an environment the values of a tree that `reading` has made.

Objects, lists and dicts are changed in place where the environment has them, and are created where
it does not. An array is replaced, because the live one may be a start position or a row of a
dataset. It is filled only if other values depend on its memory.
"""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keepstep.adapters.environments import global_values, reading, settings, workers
from keepstep.adapters.environments.reading import (
    CLASS,
    GLOBALS,
    SCALARS,
    SETTINGS,
    STATE,
    TYPE,
    WORKERS,
    Place,
    Reader,
)
from keepstep.graph import optimizer_helpers, registry
from keepstep.graph.adapter import (
    Adapter,
    ArrayAdapter,
    CollectionAdapter,
    SettingsAdapter,
    StateAdapter,
    ValueAdapter,
)
from keepstep.graph.attributes import accepts_attribute, is_environment
from keepstep.graph.framework_attributes import internal_names
from keepstep.graph.introspection import attributes_of, is_code, is_installed_class
from keepstep.manifest import paths
from keepstep.manifest.patterns import Patterns
from keepstep.runtime.errors import MismatchError
from keepstep.runtime.walking import walking


class Loader:
    """One load. It plans every change before it makes any, so that a mismatch changes nothing."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        # The new value for each part of the tree, and the live values that are used up, by `id`.
        self._loaded: dict[int, object] = {}
        self._taken: set[int] = set()
        self._changes: list[Callable[[], object]] = []
        self._view_changes: list[Callable[[], object]] = []
        self._missing: list[str] = []
        self._alive: list[object] = []

    def load(self, root: object, state: dict[str, Any], path: str = "") -> list[str]:
        """Load a state, and return the paths of the user's attributes that it lacks.

        Raises:
            MismatchError: The state is that of another kind of environment.
        """
        self._reader.survey(root, path)
        live = self._reader.trees.values()
        self._bases = {id(base) for array in live for base in _bases_of(array)}
        self._live_names = global_values.names(self._reader.classes)
        self._saved_names = {id(tree): name for name, tree in state.get(GLOBALS, {}).items()}
        self._classes = optimizer_helpers.HelperClasses(self._reader.classes)
        with walking():
            self._check_class(root, state, Place(path))
            self._fill(root, state, Place(path), is_shared=False)
        for change in [*self._changes, *self._view_changes]:
            change()
        return [name.removeprefix(paths.join(path, "")) for name in self._missing]

    def _value(self, live: Any, saved: Any, place: Place, is_shared: bool) -> object:
        """Return what an attribute or an item is to hold.

        With `is_shared`, the live value is a part of a global value, and must not be changed.
        """
        adapter = registry.adapter_for_class(type(saved))
        if type(saved) in SCALARS or isinstance(adapter, ValueAdapter) or saved is live:
            return saved
        if is_code(saved):
            return live
        if id(saved) in self._loaded:
            return self._loaded[id(saved)]
        if name := self._live_names.get(id(live)):
            is_shared = name != self._saved_names.get(id(saved))
        key, tree = id(saved), saved
        if reading.is_object(saved) or reading.own_state(saved):
            # `Attributes` in an earlier release stored these by their types.
            self._alive.append(tree := Reader(Patterns()).tree_of(saved, place))
        new = self._loaded[key] = self._new_value(adapter, live, tree, place, is_shared)
        return new

    def _new_value(
        self, adapter: Adapter, live: Any, saved: Any, place: Place, is_shared: bool
    ) -> object:
        if isinstance(saved, dict) and TYPE in saved:
            return self._typed(live, saved, place)
        if isinstance(saved, dict) and (CLASS in saved or reading.is_object(live)):
            return self._object(live, saved, place, is_shared)
        if is_environment(type(live)):
            raise _mismatch(place, f"a {type(live).__name__}", "none")
        if reading.is_collection(saved):
            return self._collection(live, saved, place, is_shared)
        if isinstance(adapter, ArrayAdapter):
            return self._array(adapter, live, saved, is_shared)
        if type(live) is not type(saved) or is_shared or not self._take(live):
            return saved
        if isinstance(adapter, SettingsAdapter):
            self._plan(adapter.update, live, adapter.children(saved))
        elif isinstance(adapter, StateAdapter) and not adapter.stateful:
            self._plan(adapter.set_state, live, adapter.get_state(saved))
        elif hasattr(live, "load_state_dict"):  # It is a module in a worker.
            self._plan(live.load_state_dict, saved.state_dict())
        else:
            return saved
        return live

    def _object(self, live: Any, saved: dict[str, Any], place: Place, is_shared: bool) -> object:
        cls: type = type(live)
        if is_environment(cls):
            self._check_class(live, saved, place)
            return self._fill(live, saved, place, is_shared=False)
        name = str(saved.get(CLASS, cls.__name__))
        if not (reading.is_object(live) and _is_called(cls, name)):
            found = self._classes.find(name)
            if found is None or is_environment(found):
                raise _mismatch(place, _described(live), f"a {name}")
            return self._fill(object.__new__(found), saved, place, is_shared=False)
        is_frozen = dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen  # type: ignore[attr-defined]
        if (is_shared or is_frozen or not self._take(live)) and optimizer_helpers.is_inert(cls):
            attributes, live = attributes_of(live), object.__new__(cls)
            optimizer_helpers.ADAPTER.update(live, attributes)
            is_shared = True
        return self._fill(live, saved, place, is_shared=is_shared)

    def _check_class(self, live: object, saved: dict[str, Any], place: Place) -> None:
        cls = type(live)
        if not _is_called(cls, name := str(saved.get(CLASS, cls.__name__))):
            raise _mismatch(place, f"a {cls.__name__}", f"a {name.rpartition('.')[2]}")
        shape = attributes_of(live).get("_shape")
        if is_environment(cls) and shape != saved.get("_shape", shape):
            raise _mismatch(place, f"a space of shape {shape}", f"one of shape {saved['_shape']}")

    def _fill(self, obj: Any, saved: dict[str, Any], place: Place, *, is_shared: bool) -> object:
        cls: type = type(obj)
        self._loaded[id(saved)], held = obj, reading.spaces_of_class(obj) | attributes_of(obj)
        place = Place(place.path) if is_environment(cls) else place
        own, internal = registry.adapter_for_class(cls), internal_names(cls)
        if STATE in saved and isinstance(own, StateAdapter):
            self._plan(own.set_state, obj, saved[STATE])
        names = [
            name
            for name in saved
            if (name in held or accepts_attribute(obj, name))
            and not (internal and internal.match(name))
            and not self._reader.leaves_alone(held.get(name), place.below(name))
        ]
        # With `self.level = self.levels[i]`, each live level must go with its place in the list.
        names.sort(key=lambda name: not reading.is_collection(held.get(name)))
        changes = {n: self._value(held.get(n), saved[n], place.below(n), is_shared) for n in names}
        changes |= settings.to_undo(obj, saved.get(SETTINGS, ()))
        self._plan(optimizer_helpers.ADAPTER.update, obj, changes)
        self._keep_views(held, changes, functools.partial(optimizer_helpers.ADAPTER.update, obj))
        if not (is_installed_class(cls) or STATE in saved):
            unsaved = self._reader.attributes(obj, place).items()
            self._missing += [
                place.below(name).path
                for name, value in unsaved
                if name not in (*saved, *saved.get(SETTINGS, ())) and value is not None
            ]
        if workers.has_workers(obj):
            self._plan_workers(obj, saved.get(WORKERS, []), place)
        return obj

    def _plan_workers(self, vector: Any, saved: list[dict[str, Any]], place: Place) -> None:
        if len(saved) != vector.num_envs:
            raise _mismatch(place, f"{vector.num_envs} environments", str(len(saved)))
        loads = [functools.partial(_load_worker, self._reader.exclude, tree) for tree in saved]

        def load() -> None:
            self._missing += [path for found in workers.run(vector, loads) for path in found]

        self._changes.insert(0, load)  # Only this change can fail.

    def _typed(self, live: Any, saved: dict[str, Any], place: Place) -> object:
        """Load an RNG, a simulator, an object with a `state_dict`, or an array of objects."""
        name, state = saved[TYPE], saved[STATE]
        if name == reading.OBJECT_ARRAY:
            held = live.ravel().tolist() if isinstance(live, np.ndarray) else None
            items = [
                self._value(old, new, place, False) for old, new in _pairs(held, state["items"])
            ]
            return np.fromiter(items, object, len(items)).reshape(state["shape"])
        adapter = reading.own_state(live)
        if adapter is not None and adapter.name == name and (self._take(live) or not name):
            self._plan(adapter.set_state, live, state)
            return live
        named = registry.named(name) if name else None
        if not isinstance(named, StateAdapter) or (new := named.create(state)) is state:
            raise _mismatch(place, _described(live), f"a {name or 'stateful object'}")
        return new

    def _collection(self, live: Any, saved: Any, place: Place, is_shared: bool) -> object:
        is_alike = any(isinstance(live, t) and isinstance(saved, t) for t in _COLLECTIONS)
        is_own = is_alike and not (is_shared or isinstance(live, tuple)) and self._take(live)
        if not isinstance(saved, tuple):
            self._loaded[id(saved)] = live if is_own else reading.empty_like(saved)
        is_shared = is_shared or not (is_own or isinstance(saved, tuple))
        if isinstance(saved, dict):
            held, wanted = dict(live if isinstance(live, dict) else {}), saved
        else:
            held = dict(enumerate(live if isinstance(live, list | tuple | deque) else ()))
            wanted = dict(enumerate(saved))
        stays = {k: v for k, v in held.items() if self._reader.leaves_alone(v, place.below(k))}
        if any(
            is_environment(type(held[key])) for key in held.keys() - wanted.keys() - stays.keys()
        ):
            raise _mismatch(place, f"{len(held)} items", str(len(wanted)))
        items = {
            key: self._value(held.get(key), item, place.below(key), is_shared)
            for key, item in wanted.items()
            if key not in stays
        }
        items = {key: (stays if key in stays else items)[key] for key in (*wanted, *stays)}
        if isinstance(saved, tuple):
            return reading.same_tuple(saved, list(items.values()))
        new = self._loaded[id(saved)]
        adapter = registry.adapter_for_class(type(new))
        assert isinstance(adapter, CollectionAdapter)
        self._plan(adapter.reset, new, items if isinstance(new, dict) else list(items.values()))
        self._keep_views(held, items, functools.partial(adapter.update, new))
        return new

    def _array(self, adapter: ArrayAdapter, live: Any, saved: Any, is_shared: bool) -> object:
        if not (isinstance(live, type(saved)) and _has_layout_of(live, saved)):
            return saved
        if isinstance(live, np.ndarray):
            is_global = id(live) in self._live_names
            is_needed = id(live) in self._bases or is_global or workers.is_shared_memory(live)
            if is_needed and live.flags.writeable and not is_shared and self._take(live):
                self._plan(np.copyto, live, saved)
                return live
        elif getattr(live, "requires_grad", False) and live.is_leaf and self._take(live):
            self._plan(live.detach().copy_, saved.detach())  # An optimizer holds it too.
            return live
        return saved

    def _keep_views(
        self, held: dict[Any, Any], new: dict[Any, Any], update: Callable[[Any], object]
    ) -> None:
        """Plan to put back each view that shows the saved values once its base is restored."""

        def put_back(key: object, view: Any) -> None:
            if view.tobytes() == new[key].tobytes():
                update({key: view})

        for key, view in held.items():
            is_view = isinstance(view, np.ndarray) and view.base is not None
            if is_view and isinstance(new.get(key), np.ndarray) and _has_layout_of(view, new[key]):
                self._view_changes.append(functools.partial(put_back, key, view))

    def _take(self, live: object) -> bool:
        """Whether a live value is still free to be filled. It no longer is after this call."""
        is_free = id(live) not in self._taken
        self._taken.add(id(live))
        return is_free

    def _plan(self, function: Callable[..., object], *arguments: object) -> None:
        self._changes.append(functools.partial(function, *arguments))


_COLLECTIONS = (list, tuple, deque, dict)


def _load_worker(exclude: Patterns, state: dict[str, Any], worker: workers.Worker) -> list[str]:
    return Loader(Reader(exclude)).load(worker, state)


def _pairs(live: list[object] | None, saved: list[object]) -> Iterator[tuple[object, object]]:
    held = dict(enumerate(live or ()))
    return ((held.get(position), item) for position, item in enumerate(saved))


def _bases_of(array: object) -> Iterator[object]:
    while isinstance(array, np.ndarray) and array.base is not None:
        yield (array := array.base)


def _has_layout_of(live: Any, saved: Any) -> bool:
    return bool(live.shape == saved.shape and live.dtype == saved.dtype)


def _is_called(cls: type, name: str) -> bool:
    """Whether a stored name is that of a class. The class may have moved to another module."""
    return cls.__name__ == name.rpartition(".")[2]


def _described(live: object) -> str:
    return "nothing" if live is None else f"a {type(live).__name__}"


def _mismatch(place: Place, live: str, saved: str) -> MismatchError:
    where = f" at {place.path!r}" if place.path else ""
    return MismatchError(
        f"The environment has {live}{where}, and the checkpoint has {saved}. Build and reset the "
        "environment as the run did, or pass its name as keep_live=."
    )
