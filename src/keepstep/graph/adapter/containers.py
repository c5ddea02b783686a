"""Adapters for containers, whose children are saved and restored one by one."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from keepstep.graph.adapter.base import Adapter, Info
from keepstep.manifest.schema import Key, Shape

Children = dict[Any, Any] | list[Any]
# Recomputes what an object caches from its children. It returns a warning's text, or `None`.
Refresh = Callable[[], str | None]


class ContainerAdapter(Adapter):
    """Teaches keepstep a type whose parts are matched one by one, by their keys.

    Arrays among the children are filled in place, with their shapes and dtypes checked.
    Define `children` and `update`, and pass an instance to `register_adapter`.

    Examples:
        >>> class Mean:
        ...     def __init__(self, count=0):
        ...         self.total, self.count = np.zeros(3), count
        >>> class MeanAdapter(keepstep.ContainerAdapter):
        ...     def children(self, obj):
        ...         return {"total": obj.total, "count": obj.count}
        ...     def update(self, obj, changes):
        ...         vars(obj).update(changes)
        >>> keepstep.register_adapter(Mean, MeanAdapter())
        >>> keepstep.load(keepstep.save("runs/mean", Mean(5)))
        {'total': array([0., 0., 0.]), 'count': 5}
    """

    # The kind of manifest node that the object is stored as.
    kind = "container"
    # Whether `update` can change the object. If not, a restore replaces it in its parent.
    mutable = True
    # Whether children that are arrays must stay arrays, as a module's parameters must. A child
    # that is `None` is then not saved.
    fixed_types = False

    @property
    def stateful(self) -> bool:
        return True

    @abstractmethod
    def children(self, obj: Any) -> Children:
        """Return the parts to track, as a dict by key or as a list."""

    @abstractmethod
    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        """Replace the children that could not be filled in place, such as numbers."""

    def info(self, obj: Any) -> Info | None:
        """Return facts about the object to store beside its children."""
        return None


class Rebuildable(ContainerAdapter):
    """Optional protocol for containers that a restore can create from their saved children."""

    @abstractmethod
    def create(self, like: Any, cls: Any, info: Info, children: Any) -> Any:
        """Return a new container of the same type as `like`, or else of the class `cls`.

        Either of the two may be `None`. A mutable container is created with no children, and
        then filled by `reset`, so that it can contain itself.
        """

    def reset(self, obj: Any, children: Any) -> None:
        """Replace all children of a mutable container."""
        self.update(obj, children)


class DataAdapter(Rebuildable):
    """Handles containers that are only data, such as dataclasses and pytrees.

    A restore needs no live object for them, and may replace them.
    """

    @property
    def stateful(self) -> bool:
        return False

    def can_create(self, cls: type, keys: list[Key]) -> bool:
        """Whether `create` can build a `cls` from children with exactly these keys."""
        return False

    def static_parts(self, obj: Any) -> list[object]:
        """Return the parts that are not state, such as functions. A copy must share them."""
        return []


class CollectionAdapter(DataAdapter):
    """Handles data whose keys or length a restore can change, such as dicts and lists."""

    def capacity_error(self, obj: Any, count: int) -> str | None:
        """Return a message if `count` items do not fit into the collection, else `None`."""
        return None


class AcceptsNewKeys(ContainerAdapter):
    """Optional protocol for containers that take saved values for which they have no child."""

    @abstractmethod
    def accepts_key(self, obj: Any, key: object) -> bool:
        """Whether `update` can set this key to any saved data, even if there is no such child."""


class SettingsAdapter(DataAdapter, AcceptsNewKeys):
    """Handles a script's settings. A restore sets the saved keys, and leaves the others alone."""


class HasOptionalChildren(ContainerAdapter):
    """Optional protocol for containers with children that older checkpoints may lack."""

    @abstractmethod
    def optional_children(self, obj: Any) -> Mapping[Any, bool]:
        """Return the keys of those children, each with whether to warn if it was not saved.

        A child that was not saved keeps its live value.
        """


class ExtendsRoot(ContainerAdapter):
    """Optional protocol for containers that add children to another object, like `Checkpoint`."""

    @abstractmethod
    def base(self, obj: Any) -> object:
        """Return the object whose children are saved beside this one's own, or `None`."""


class HasLazyArrays(ContainerAdapter):
    """Optional protocol for modules whose arrays may lack a shape or values until a restore."""

    @abstractmethod
    def shape_error(self, obj: Any, shapes: dict[Any, Shape]) -> str | None:
        """Return a message if the lazy children cannot take these shapes, else `None`."""

    @abstractmethod
    def on_built(self, obj: Any) -> None:
        """Update the module after a restore has given its lazy children their shapes."""

    @abstractmethod
    def on_resized(self, obj: Any) -> None:
        """Update the module after a restore has changed the shape of arrays in it."""

    @abstractmethod
    def unsaved_abstract_arrays(self, obj: Any) -> list[str]:
        """Return the names of arrays that have no values, and that no checkpoint includes."""


class CachesValues(ContainerAdapter):
    """Optional protocol for objects that keep values computed from their children."""

    @abstractmethod
    def refresher(self, obj: Any) -> Refresh | None:
        """Return a function to call once children are restored, or `None` if none is needed."""


def extended_root(adapter: Adapter, obj: object) -> object:
    """Return the object to which a container adds its children, or `None`. See `ExtendsRoot`."""
    return adapter.base(obj) if isinstance(adapter, ExtendsRoot) else None


class Subtree(dict[Any, Any]):
    """A dict that is saved as another kind of node, such as one module's part of a state dict."""

    def __init__(self, kind: str = "dict", info: Info | None = None) -> None:
        super().__init__()
        self.kind, self.info = kind, info or {}
