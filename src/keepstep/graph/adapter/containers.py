"""The adapter for objects whose parts are matched one by one."""

from abc import abstractmethod
from collections.abc import Callable, Collection
from typing import Any

from keepstep.graph.adapter.base import Adapter, Info, RefusedError
from keepstep.manifest.schema import Key, Shape

Children = dict[Any, Any] | list[Any]
# Brings an object up to date with its restored children. It returns what to warn of, if anything.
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

    kind = "container"
    # Whether it is only data, which can be made anew. If so, it defines `create`.
    plain = False
    mutable = True
    # Whether it can take the saved keys or length. A mutable one defines `reset`.
    resizable = False
    # Whether a child that is an array has to stay one, so that `None` means "not there".
    typed = False
    # Whether a child may have been saved with an underscore before its name.
    underscored = False
    # Whether a child called "0" may have been saved under the number 0.
    numbered = False
    # For a box around one value, that value's key. It may have been saved without the box.
    boxes = ""
    # If set, the children whose keys are this and a number are layers. See `match.stacks`.
    stack_prefix: str | None = None
    # Whether a child that was not saved stays as it is, and is not missed.
    merges = False

    @property
    def stateful(self) -> bool:
        return not self.plain

    @abstractmethod
    def children(self, obj: Any) -> Children:
        """The parts to track: a dict of them by key, or a list."""

    @abstractmethod
    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        """Replace the children that could not be filled in place, such as numbers."""

    def info(self, obj: Any) -> Info | None:
        """Facts to store beside the children."""
        return None

    def signature(self, obj: Any) -> str:
        """What a saved and a live container must agree on. `info` has to store it."""
        return ""

    def takes(self, obj: Any, key: Any) -> bool:
        """Whether `update` takes any saved data under this key, also if there is no such child."""
        return False

    def unseen(self, obj: Any) -> list[str]:
        """The keys of children that TensorFlow leaves out of its checkpoints, such as seeds."""
        return []

    def adapted(self, obj: Any) -> Collection[str]:
        """The keys of those `unseen` children that were worked out from data, as vocabularies."""
        return ()

    def optional(self, obj: Any) -> Collection[Any]:
        """The keys of children that older checkpoints lack. Those stay as they are."""
        return ()

    def needs_optional(self, obj: Any) -> bool:
        """Whether a run goes on differently without those, so that the user is to be warned."""
        return False

    def may_add_weights(self, obj: Any) -> bool:
        """Whether it is a layer that has not been built, and may make weights when it is."""
        return False

    def flow(self, obj: Any) -> Info:
        """For a stack of layers with branches, the part of `info` that has `paths.FLOW`."""
        return {}

    def base(self, obj: Any) -> Any:
        """An object whose children count as this one's too, or `None`."""
        return None

    def structure(self, obj: Any) -> list[Any]:
        """What it holds that is no state, such as functions, and that a copy has to share."""
        return []

    def reset(self, obj: Any, children: Children) -> None:
        """Replace all children."""
        raise RefusedError(f"a {type(obj).__name__} cannot take other children")

    def room(self, obj: Any, count: int) -> str | None:
        """Say why `reset` could not keep so many children."""
        return None

    def create(self, like: Any, cls: Any, info: Info, children: Children) -> Any:
        """A new container, typed as `like`, or else of class `cls`. Either may be `None`."""
        raise RefusedError(f"a {self.kind} cannot be made from a checkpoint")

    def describes(self, cls: type, keys: list[Key]) -> bool:
        """Whether `create` can make a `cls` from children with exactly these keys."""
        return False

    def check(self, obj: Any, shapes: dict[Any, Shape]) -> str | None:
        """Say what is wrong with giving these shapes to children that had none."""
        return None

    def built(self, obj: Any) -> None:
        """Note that children that had no shape have been given one."""

    def resized(self, obj: Any) -> None:
        """Note that arrays under it have been given another shape."""

    def refresher(self, obj: Any) -> Refresh | None:
        """What to call once children are restored, if the object keeps values made from them."""
        return None

    def untracked_hollow(self, obj: Any) -> list[str]:
        """Children that are never saved and, like `View.hollow` arrays, have no values."""
        return []


class Subtree(dict[Any, Any]):
    """Saved children of an object that is not there, with what is known of that object."""

    def __init__(self, kind: str = "dict", info: Info | None = None) -> None:
        super().__init__()
        self.kind, self.info = kind, info or {}
