"""Objects that the check inspects along with a checkpoint, although that saves nothing of them."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple


class Watched(NamedTuple):
    """An object such as a trainer or a callback.

    Attributes:
        ref: A weak reference to the object.
        path: What the paths of its attributes start with.
        expression: How the user's code reaches it, such as `trainer`.
        is_callback: If so, only the changes that `callback_state` selects are warned about.
    """

    ref: "weakref.ref[object]"
    path: str
    expression: str
    is_callback: bool = False


_BY_ROOT: dict[int, Sequence[Watched]] = {}


def watch(root: object, objects: Sequence[Watched]) -> None:
    """Have every check of the checkpoint `root` inspect these objects too, the trainer first."""
    _BY_ROOT[id(root)] = objects
    weakref.finalize(root, _BY_ROOT.pop, id(root), None)


def watched_with(root: object) -> Sequence[Watched]:
    """The objects that were passed to `watch` for this checkpoint."""
    return _BY_ROOT.get(id(root), ())
