"""Detecting settings of Keras objects that a callback has changed during `fit`.

A setting that changes only once, before the first save, is the same at every save. So settings are
compared with the values that they had when `fit` began.
"""

import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keepstep.checks.untracked_state.expressions import Expressions
from keepstep.checks.untracked_state.unsaved_attributes import Attribute
from keepstep.graph.readonly import ReadOnlyCapture
from keepstep.manifest import paths

_SIMPLE = (type(None), int, float, str, np.number)
# How many levels below a layer or an optimizer to search for a regularizer, a loss or a schedule.
_DEPTH = 2
_SET_BY_FIT = ("built", "training", "stop_training", "stop_evaluating", "stop_predicting")


class _Setting(NamedTuple):
    """One attribute of a Keras object, with a weak reference to the object and its first value."""

    owner: "weakref.ref[object]"
    owner_path: str
    name: str
    value: object


class InitialKerasSettings:
    """The settings of Keras objects, with the values that they had when they were first seen."""

    def __init__(self) -> None:
        self._settings: list[_Setting] = []
        self._expressions: dict[str, str] = {}
        self._seen: dict[int, weakref.ref[object]] = {}

    def record(self, root: object) -> None:
        """Record the settings of the objects under `root` that are built and not yet recorded."""
        capture = ReadOnlyCapture.of(root, listing=True)
        for path, obj in capture.objects_by_path.items():
            self._record(capture, obj, path, _DEPTH)

    def changed(self, capture: ReadOnlyCapture) -> Iterator[Attribute]:
        """Yield the settings that have changed since `record`, and that this save does not store.

        An example is a dropout rate that a callback has changed. `capture` has the save's objects.
        """
        expressions = Expressions(capture, self._expressions)
        for owner, path, name, initial in self._settings:
            obj = owner()
            now = _unwrap_scalar(getattr(obj, name, initial))
            differs = isinstance(now, _SIMPLE) and now != initial and now == now
            if differs and not _is_saved(capture, obj, name):
                expression, links = expressions.of(obj, path), ((type(obj), name),)
                yield Attribute(paths.join(path, paths.spell(name)), expression, name, links, True)

    def _record(self, capture: ReadOnlyCapture, obj: object, path: str, depth: int) -> None:
        """Record the simple public attributes of `obj` and of objects up to `depth` below it."""
        is_new = id(obj) not in self._seen or self._seen[id(obj)]() is not obj
        if not (is_new and hasattr(type(obj), "get_config") and hasattr(obj, "__dict__")):
            return
        if hasattr(obj, "call") and not getattr(obj, "built", True):
            return  # Building the layer may still compute some of its settings.
        owner = self._seen[id(obj)] = weakref.ref(obj)
        public = {k: v for k, v in vars(obj).items() if k[0] != "_" and k not in _SET_BY_FIT}
        if hasattr(obj, "trainable"):
            public["trainable"] = obj.trainable
        for name, value in public.items():
            if isinstance(value := _unwrap_scalar(value), _SIMPLE):
                self._settings.append(_Setting(owner, path, name, value))
            elif depth and not capture.has(value):
                self._record(capture, value, paths.join(path, paths.spell(name)), depth - 1)


def _unwrap_scalar(value: object) -> object:
    return value.item() if type(value) is np.ndarray and value.shape == () else value


def _is_saved(capture: ReadOnlyCapture, obj: object, name: str) -> bool:
    """Whether the state that a save stores for `obj` has an entry called `name`."""
    return any(
        captured.subject is obj and isinstance(captured.state, dict) and name in captured.state
        for captured in capture.stateful_objects
    )
