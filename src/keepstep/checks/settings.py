"""The settings of Keras's objects, which a callback may change at any time during `fit`.

A setting that changes only once, before the first save, looks constant from save to save. So
these are compared with what they were when `fit` began.
"""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from keepstep.checks.accounting import Attribute
from keepstep.graph.capture import Capture
from keepstep.manifest import paths

_SIMPLE = (type(None), int, float, str, np.number)
# How far below a layer or an optimizer to look, for a regularizer, a loss or a schedule.
_DEPTH = 2
_SET_BY_FIT = ("built", "training", "stop_training", "stop_evaluating", "stop_predicting")


class _Setting(NamedTuple):
    owner: "weakref.ref[Any]"
    attribute: Attribute
    value: object


class FirstSettings:
    """The settings as they were first seen."""

    def __init__(self) -> None:
        self._settings: list[_Setting] = []
        self._seen: dict[int, weakref.ref[Any]] = {}

    def record(self, root: object) -> None:
        """Note the settings of the objects under a root that are built, and are new here."""
        capture = Capture(listing=True)
        capture.walk(root)
        for path, obj in (capture.objects or {}).items():
            self._record(capture, obj, path, _DEPTH)

    def changed(self, capture: Capture) -> Iterator[Attribute]:
        """The settings that have another value now, and that a save does not hold."""
        for owner, attribute, first in self._settings:
            obj = owner()
            now = _plain(getattr(obj, attribute.name, first))
            differs = isinstance(now, _SIMPLE) and now != first and now == now
            if differs and not _is_saved(capture, obj, attribute.name):
                yield attribute

    def _record(self, capture: Capture, obj: Any, path: str, depth: int) -> None:
        is_new = id(obj) not in self._seen or self._seen[id(obj)]() is not obj
        if not (is_new and hasattr(type(obj), "get_config") and hasattr(obj, "__dict__")):
            return
        if hasattr(obj, "call") and not getattr(obj, "built", True):
            return  # Building may work some of its settings out.
        owner = self._seen[id(obj)] = weakref.ref(obj)
        held = {k: v for k, v in vars(obj).items() if k[0] != "_" and k not in _SET_BY_FIT}
        if hasattr(obj, "trainable"):
            held["trainable"] = obj.trainable
        for name, value in held.items():
            below = paths.join(path, paths.spell(name))
            if isinstance(value := _plain(value), _SIMPLE):
                attribute = Attribute(below, type(obj).__name__, name)
                self._settings.append(_Setting(owner, attribute, value))
            elif depth and not capture.has(value):
                self._record(capture, value, below, depth - 1)


def _plain(value: object) -> object:
    return value.item() if type(value) is np.ndarray and value.shape == () else value


def _is_saved(capture: Capture, obj: object, name: str) -> bool:
    return any(
        adapter.subject(holder) is obj and isinstance(parts, dict) and name in parts
        for adapter, holder, _, parts in capture.holders
    )
