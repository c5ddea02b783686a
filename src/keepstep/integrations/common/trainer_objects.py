"""`TrainerObjects`: the attributes of a trainer and its callbacks, without their settings.

Such objects mix two kinds of attributes. State, such as a counter, must come back after a restart.
A setting, such as a path, a schedule or an access token, must come from the script, so that an edit
takes effect and no secret reaches a checkpoint. A setting is saved only once training has changed
it, which is measured against its value at the start.
"""

from collections.abc import Callable, Mapping
from typing import Any

from keepstep.adapters.environments import reading, settings
from keepstep.adapters.environments.loading import Loader
from keepstep.adapters.environments.reading import Place, Reader, Tree
from keepstep.graph import registry
from keepstep.graph.adapter import IncompatibleKeys, SavesInnerObjects
from keepstep.graph.attributes import is_environment
from keepstep.graph.digest import digest
from keepstep.graph.introspection import is_installed_class, package_of
from keepstep.manifest import paths, ranks
from keepstep.manifest.patterns import PathPatterns, Patterns

# The key of the list of the settings that training has changed.
_CHANGED = "__changed"


class TrainerObjects:
    """Tracks some objects by name. A restore skips those that only one of the two runs has.

    It follows their attributes into the user's own objects, into those of the trainer's packages,
    and into environments. Other libraries' objects, such as a tracker's client, are left alone.

    Args:
        objects: Returns the objects.
        is_skipped: Takes the name and the value of an attribute, and returns whether to leave it
            alone. For an item of a collection, the name is its key.
        exclude: What the user has left out.
    """

    def __init__(
        self,
        objects: Callable[[], Mapping[str, object]],
        is_skipped: Callable[[str, object], bool],
        exclude: PathPatterns,
    ) -> None:
        self.objects, self.is_skipped = objects, is_skipped
        self.exclude = Patterns(exclude, "exclude")
        # The digest of each setting at the start, by path. It is `None` until then.
        self.at_start: dict[str, str] | None = None
        self.changed: set[str] = set()

    def record_environments(self) -> None:
        """Record the settings of the objects' environments, before they are reset."""
        for value in [value for obj in self.objects().values() for value in vars(obj).values()]:
            if is_environment(type(value)):
                reading.record_settings(self.exclude, value)

    def record_settings(self) -> dict[str, str]:
        """Record the settings now that training is about to start, and return their digests."""
        found: dict[str, str] = {}
        self.at_start = None
        for name, obj in self.objects().items():
            (reader := _Reader(self, name)).survey(obj, "")
            found |= reader.settings
        self.at_start = found
        return found


class _Reader(Reader):
    """Reads one of the objects. Inside an environment, the rules for environments apply."""

    def __init__(self, owner: TrainerObjects, name: str, *, reads_settings: bool = False) -> None:
        super().__init__(owner.exclude)
        self._owner, self._name, self._reads_settings = owner, name, reads_settings
        classes = (base for obj in owner.objects().values() for base in type(obj).__mro__)
        self._packages = set(map(package_of, classes)) - {"abc", "builtins"}
        self.settings: dict[str, str] = {}

    def attributes(self, obj: object, place: Place) -> dict[str, Any]:
        found, cls = super().attributes(obj, place), type(obj)
        if self._reads_settings or _is_in_environment(place):
            return found
        return {
            name: value
            for name, value in found.items()
            if not _is_setting(value, is_argument=settings.is_argument(cls, name))
            or self._has_changed(value, place.below(name))
        }

    def leaves_alone(self, value: object, place: Place) -> bool:
        if super().leaves_alone(value, place):
            return True
        if _is_in_environment(place):
            return False
        cls: type = type(value)
        if self._owner.is_skipped(place.path.rpartition("/")[2], value):
            return True
        if registry.knows(cls) or is_environment(cls):
            return False
        is_foreign = is_installed_class(cls) and package_of(cls) not in self._packages
        return is_foreign or not reading.is_object(value)

    def _has_changed(self, value: object, place: Place) -> bool:
        owner, path = self._owner, paths.join(self._name, place.path)
        if path not in owner.changed:
            tree = _Reader(owner, self._name, reads_settings=True).tree_of(value, place)
            now = self.settings[path] = repr(digest(_State(tree), with_empty=True))
            if owner.at_start is not None and owner.at_start.get(path) != now:
                owner.changed.add(path)
        return path in owner.changed


class _State:
    """Holds a tree as its state, because functions are allowed only inside a state."""

    def __init__(self, tree: object) -> None:
        self._tree = tree

    def state_dict(self) -> dict[str, object]:
        return {"tree": self._tree}

    def load_state_dict(self, state: dict[str, object]) -> None:
        self._tree = state["tree"]


def _is_in_environment(place: Place) -> bool:
    return place.path != place.inner


def _is_setting(value: Any, *, is_argument: bool) -> bool:
    """Whether a value is a schedule, has text in it, or is an argument that holds no object."""
    if any(map(_is_stateful, settings.leaves(value))):
        return False
    return is_argument or settings.has_text(value) or callable(value)


def _is_stateful(value: Any) -> bool:
    cls: type = type(value)
    return registry.adapter_for_class(cls).stateful or (
        reading.is_object(value) and not callable(value)
    )


class _Adapter(SavesInnerObjects):
    def get_state(self, obj: TrainerObjects) -> Tree:
        trees = {name: _Reader(obj, name).read(one) for name, one in obj.objects().items()}
        state = Tree(trees, **{_CHANGED: sorted(obj.changed)})
        state.ids = {id(obj)}.union(*(tree.ids for tree in trees.values()))
        return state

    def set_state(self, obj: TrainerObjects, state: dict[str, Any]) -> IncompatibleKeys:
        obj.changed = set(state[_CHANGED])
        missing = [
            paths.join(name, path)
            for name, one in obj.objects().items()
            if name in state
            for path in Loader(_Reader(obj, name)).load(one, state[name])
        ]
        return IncompatibleKeys(missing, [])

    def inner_ids(self, state: Tree) -> set[int]:
        return state.ids

    def scope(self, obj: object) -> str:
        return ranks.STREAM


registry.add(_Adapter(), TrainerObjects)
