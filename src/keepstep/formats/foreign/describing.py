"""Converts the Python values that a foreign format holds into graph entries."""

from collections.abc import Callable
from typing import Any

from keepstep.graph.adapter import ArrayAdapter
from keepstep.graph.capture import Capture
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Body, Entry

_Place = Callable[[Any, ArrayInfo], ArrayRef]


class _Describer(Capture):
    """A `Capture` that adds nodes to an existing body, and lets the format locate each array."""

    def __init__(self, body: Body, place: _Place | None) -> None:
        super().__init__()
        self.nodes, self._place = body.nodes, place

    def _array(self, adapter: ArrayAdapter, obj: object, path: str) -> Entry:
        view = adapter.view(obj)
        assert self._place is not None
        return self._place(
            obj, ArrayInfo(path, view.dtype, view.shape or (), view.origin, view.role)
        )


def describe(tree: object, body: Body, array: _Place | None = None) -> Entry:
    """Add a tree's containers to `body`, and return its root. `array` is called on each array."""
    return _Describer(body, array).walk(tree)
