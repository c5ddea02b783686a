"""Resizing example inputs, and finding by trial which of their axes can have any size.

Such an axis is called *free*, or dynamic. A *leaf* is one array among the nested arguments.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keepstep.manifest.dtypes import Array
from keepstep.snapshots import nested
from keepstep.snapshots.arrays import Arrays
from keepstep.snapshots.description import TreeNode, UnfaithfulError

Axis = tuple[int, int]
Draw = Callable[[Array], Array]

BATCH = "batch"
_MOST_GUESSES = 24


@dataclass(frozen=True)
class Dim:
    """A dynamic dimension: axes whose sizes vary together, each as (array index, axis).

    Attributes:
        size: The size to trace with. It is never 1, which tracers treat as a special case.
        other: Another size at which the network runs.
    """

    name: str
    axes: tuple[Axis, ...]
    size: int
    other: int


class Example:
    """The user's example arguments for one method, which can be resized for tracing and checks.

    `likes` has the arrays in those arguments as a flat list, and `paths` has a name for each, such
    as `x['image']`.
    """

    def __init__(self, arrays: Arrays, names: Sequence[str], args: tuple[object, ...]) -> None:
        self._arrays = arrays
        self._args = nested.converted(args, arrays)
        self.paths: list[str] = []
        self.likes: list[Any] = []
        nodes = []
        for name, arg in zip(names, self._args, strict=True):
            node, leaves = nested.flatten(arg, arrays, name)
            nodes.append(node)
            self.paths += leaves
            self.likes += leaves.values()
        self._node = TreeNode("dict", keys=tuple(names), children=tuple(nodes))
        if len(nested.leaves(self._args, arrays.is_array)) != len(self.likes):
            raise UnfaithfulError(
                "an input is an object that holds arrays. Pass them in tuples, lists, dicts, named "
                "tuples or dataclasses"
            )
        self._hosts = [arrays.to_host(like) for like in self.likes]

    def leaves(self, sizes: dict[Dim, int], draw: Draw | None = None) -> list[Any]:
        """Return copies of the example's arrays, truncated or repeated to the given `sizes`.

        If `draw` is given, it is called on each resized array and returns the values to use.
        """
        hosts = list(self._hosts)
        for dim, size in sizes.items():
            for leaf, axis in dim.axes:
                hosts[leaf] = np.take(hosts[leaf], range(size), axis, mode="wrap")
        pairs = zip(map(draw, hosts) if draw else hosts, self.likes, strict=True)
        return [self._arrays.from_host(host, like) for host, like in pairs]

    def arguments(self, leaves: Sequence[object]) -> tuple[object, ...]:
        """Return the arguments, with their arrays replaced by `leaves`."""
        given = iter(leaves)
        return tuple(nested.mapped(self._args, self._arrays.is_array, lambda _: next(given)))

    def shapes(self, dims: Sequence[Dim]) -> list[tuple[int | str, ...]]:
        """Each array's shape, with names for its free axes."""
        names = {axis: dim.name for dim in dims for axis in dim.axes}
        return [
            tuple(names.get((leaf, axis), int(size)) for axis, size in enumerate(like.shape))
            for leaf, like in enumerate(self.likes)
        ]

    def signature(self, dims: Sequence[Dim]) -> TreeNode:
        """Return the structure of the arguments, with each array's dtype and shape."""
        specs = zip(map(self._arrays.dtype, self.likes), self.shapes(dims), strict=True)

        def filled(node: TreeNode) -> TreeNode:
            if node.kind == "array":
                return TreeNode("array", *next(specs))
            return dataclasses.replace(node, children=tuple(map(filled, node.children)))

        return filled(self._node)

    def free_dims(self, run: Callable[[tuple[object, ...]], object]) -> list[Dim]:
        """Find the dynamic dimensions, by calling `run` on resized arguments to see if it raises.

        The first dimension in the result is the batch.
        """
        dims: list[Dim] = []
        left = {
            (leaf, axis): int(size)
            for leaf, like in enumerate(self.likes)
            for axis, size in enumerate(like.shape)
            if size
        }

        def runs(dim: Dim, size: int) -> bool:
            try:
                run(self.arguments(self.leaves({d: d.size for d in dims} | {dim: size})))
            except UnfaithfulError:
                raise
            except Exception:
                return False
            return True

        def free(axes: tuple[Axis, ...], size: int) -> Dim | None:
            if not dims or size < 4:
                # Two trials, since a small size may fit by broadcasting.
                dim = Dim("", axes, max(size, 2), size + 2) if dims else Dim("", axes, 2, 3)
                return dim if runs(dim, dim.other) and runs(dim, dim.other - 1) else None
            # Try a smaller size first, since a larger one may exceed a table of position
            # embeddings.
            trials = (Dim("", axes, size, other) for other in (size // 2, size * 2))
            return next((dim for dim in trials if runs(dim, dim.other)), None)

        while left:
            anchor, size = next(iter(left.items()))
            guesses = _guesses(anchor, [axis for axis in left if left[axis] == size])
            if dim := next(filter(None, (free(axes, size) for axes in guesses)), None):
                dims.append(dim)
                left = {axis: size for axis, size in left.items() if axis not in dim.axes}
            left.pop(anchor, None)
        return self._named(dims)

    def _named(self, dims: list[Dim]) -> list[Dim]:
        """Put the batch dimension first, and name the dimensions `batch`, `length` and so on."""
        # In time-major inputs, the batch is recognised as the one dimension that all arrays have.
        arrays = [leaf for leaf, like in enumerate(self.likes) if len(like.shape)]
        dims = sorted(dims, key=lambda dim: [leaf for leaf, _ in dim.axes] != arrays)
        names = [BATCH, "length", *(f"length{number}" for number in range(2, len(dims)))]
        return [dataclasses.replace(dim, name=n) for dim, n in zip(dims, names, strict=False)]


class SizeExample(Example):
    """The argument of `initial_state`: a batch size, as a number."""

    def __init__(self, arrays: Arrays, name: str) -> None:
        super().__init__(arrays, [name], (arrays.from_size(2),))

    def leaves(self, sizes: dict[Dim, int], draw: Draw | None = None) -> list[Any]:
        return [self._arrays.from_size(size) for size in sizes.values()]

    def arguments(self, leaves: Sequence[object]) -> tuple[object, ...]:
        return (self._arrays.to_size(leaves[0]),)

    def signature(self, dims: Sequence[Dim]) -> TreeNode:
        return dataclasses.replace(self._node, children=(TreeNode("size"),))

    def free_dims(self, run: Callable[[tuple[object, ...]], object]) -> list[Dim]:
        return [Dim(BATCH, ((0, 0),), 2, 3)]


def _guesses(anchor: Axis, equal: list[Axis]) -> Iterator[tuple[Axis, ...]]:
    """Yield the sets of equally sized axes that may have to be resized together with `anchor`."""
    by_leaf = [
        sorted(axes, key=lambda axis: axis[1] != anchor[1])
        for leaf, axes in itertools.groupby(equal, key=lambda axis: axis[0])
        if leaf != anchor[0]
    ]
    one_each = itertools.product(*([*axes, None] for axes in by_leaf))
    shifted = [
        [axis for axis in equal if axis[0] != anchor[0] and axis[1] == position]
        for position in (anchor[1], *range(3))
    ]
    # Larger sets come first, since broadcasting or padding may let too small a set run.
    mixed = itertools.islice(one_each, _MOST_GUESSES)
    guesses: list[Sequence[Axis | None]] = [*mixed, *filter(None, shifted), [], equal]
    yield from dict.fromkeys(tuple(sorted({anchor, *filter(None, axes)})) for axes in guesses)
