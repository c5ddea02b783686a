"""Describes optimizers that step flat buffers, which hold parts of many parameters.

DeepSpeed and FSDP1 do that. A buffer is either the parameters' own memory, or a *master*: a copy,
usually in float32, that each step updates and then writes to the parameters.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from keepstep.adapters.torch import marks


class Span(NamedTuple):
    """The `count` elements of a parameter from `offset` on, which lie at `start` in a buffer.

    `offset` is `None` if every rank's buffer has the whole parameter.
    """

    param: torch.Tensor
    buffer: torch.Tensor
    start: int
    count: int  # type: ignore[assignment]
    offset: int | None

    def part_of(self, values: torch.Tensor) -> torch.Tensor:
        """Return this parameter's part of the buffer, or of state that has the buffer's layout."""
        shape = mark.shape if (mark := marks.of(self.param)) else tuple(self.param.shape)
        if self.offset is None and values.shape == shape:
            return values.detach()
        part = values.detach().view(-1)[self.start : self.start + self.count]
        if self.offset is None:
            return part.view(shape)
        return marks.Mark(part, shape, self.offset).given_to(part)


_WeakSpan = tuple["weakref.ref[torch.Tensor]", "weakref.ref[torch.Tensor]", int, int, int | None]


@dataclass
class Layout:
    """Where each parameter lies in an optimizer's buffers. It keeps no tensor alive.

    Attributes:
        groups: The `id` of each parameter, by group.
        has_masters: Whether the buffers are masters.
        restored: For each buffer that a restore is filling, by its `id`, the step counts and other
            single values that it has had for each of the parameters so far.
    """

    groups: list[list[int]]
    has_masters: bool
    _spans: dict[int, _WeakSpan]
    sizes: dict[int, int]
    restored: dict[int, dict[int, dict[str, object] | None]] = field(default_factory=dict)

    @classmethod
    def of(cls, groups: Sequence[Sequence[Span]], *, has_masters: bool) -> "Layout":
        """Return the layout of these spans, which are listed by parameter group."""
        layout = cls([[id(span.param) for span in group] for group in groups], has_masters, {}, {})
        for span in (span for group in groups for span in group):
            refs = weakref.ref(span.param), weakref.ref(span.buffer)
            layout._spans[id(span.param)] = *refs, span.start, span.count, span.offset
            layout.sizes[id(span.buffer)] = layout.sizes.get(id(span.buffer), 0) + 1
        return layout

    def span(self, param: int) -> Span | None:
        """Return the span of the parameter with this `id`, or `None` if it has none."""
        if (known := self._spans.get(param)) is None:
            return None
        live, buffer = known[0](), known[1]()
        return None if live is None or buffer is None else Span(live, buffer, *known[2:])


# Functions that return an optimizer's layout, or `None` if it is not of their library.
finders: list[Callable[[torch.optim.Optimizer], Layout | None]] = []
# Whether a parameter has a master.
master_tests: list[Callable[[torch.Tensor], bool]] = []


def layout_of(optimizer: torch.optim.Optimizer) -> Layout | None:
    """Return an optimizer's layout, or `None` if it steps ordinary parameters."""
    return next(filter(None, (find(optimizer) for find in finders)), None)


def overlap(start: int, size: int, first: int, count: int) -> tuple[int, int, int]:
    """Intersect a parameter with a rank's partition, which both are ranges of one flat array.

    Returns:
        A span's `start`, `count` and `offset`, for the parameter of `size` elements at `start`, and
        the partition of `count` elements at `first`.
    """
    low, high = max(start, first), min(start + size, first + count)
    return (low - first, high - low, low - start) if low < high else (0, 0, 0)
