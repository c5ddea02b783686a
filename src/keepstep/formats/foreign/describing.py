"""The Python values that another format holds, as entries of a graph."""

from collections.abc import Callable
from typing import Any

from keepstep.graph.adapter import ArrayAdapter
from keepstep.graph.capture import Capture
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Body, Entry

_Place = Callable[[Any, ArrayInfo], ArrayRef]


class _Describer(Capture):
    """A capture that adds to a body, and leaves it to the format to find each array's bytes."""

    def __init__(self, body: Body, place: _Place | None) -> None:
        super().__init__()
        self.nodes, self._place = body.nodes, place

    def _array(self, adapter: ArrayAdapter, obj: Any, path: str) -> Entry:
        view = adapter.view(obj)
        assert self._place is not None
        return self._place(
            obj, ArrayInfo(path, view.dtype, view.shape or (), view.origin, view.role)
        )


def describe(tree: Any, body: Body, array: _Place | None = None) -> Entry:
    """Add a tree's containers to `body`, and hand each array in it to `array`."""
    return _Describer(body, array).walk(tree)
