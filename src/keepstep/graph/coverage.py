"""Finds out whether a save already holds an optimizer's parameter in some other form."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter, RefusedError, locate
from keepstep.runtime.errors import UnsupportedError


class Coverage:
    """The memory and the parameters that the objects of a save cover.

    Args:
        arrays: Each array that the walk has reached, with its adapter.
        modules: The modules with a custom `state_dict`, which may save their parameters converted.
    """

    def __init__(
        self, arrays: Iterable[tuple[ArrayAdapter, object]], modules: list[object]
    ) -> None:
        self._by_base: dict[Hashable, list[tuple[ArrayAdapter, object]]] = defaultdict(list)
        for adapter, array in arrays:
            if (base := adapter.view(array).base) is not None:
                self._by_base[base].append((adapter, array))
        self._spans: dict[Hashable, list[tuple[int, int]]] = {}
        self._in_modules: set[int] = set()
        while modules:
            if id(member := modules.pop()) not in self._in_modules:
                self._in_modules.add(id(member))
                modules += registry.members_of(member).values()

    def lacks(self, param: object) -> bool:
        """Whether a parameter has values that no captured array or module holds in full."""
        try:
            adapter, param = registry.resolve(param, "")
            view = adapter.view(param) if isinstance(adapter, ArrayAdapter) else None
        except (UnsupportedError, RefusedError):  # Such as a parameter whose memory is freed.
            return False
        if id(param) in self._in_modules or (view and (view.is_abstract or view.shape is None)):
            return False
        if view is None or view.base not in self._by_base:
            return True
        assert isinstance(adapter, ArrayAdapter)
        placement = locate(adapter, param)
        if placement is None or placement.strides:
            return True
        start, end = placement.offset, placement.offset + placement.size
        return not any(low <= start and end <= high for low, high in self._spans_of(view.base))

    def _spans_of(self, base: Hashable) -> list[tuple[int, int]]:
        """Return the merged byte ranges that the captured arrays cover in one allocation."""
        if base not in self._spans:
            found = filter(None, (locate(adapter, array) for adapter, array in self._by_base[base]))
            spans: list[tuple[int, int]] = []
            for low, size in sorted((p.offset, p.size) for p in found if not p.strides):
                if spans and low <= spans[-1][1]:
                    spans[-1] = spans[-1][0], max(spans[-1][1], low + size)
                else:
                    spans.append((low, low + size))
            self._spans[base] = spans
        return self._spans[base]
