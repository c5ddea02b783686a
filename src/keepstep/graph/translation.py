"""What an adapter is given to put a model's file, in its library's own layout, into keepstep's."""

from typing import Protocol

from keepstep.manifest import dtypes
from keepstep.manifest.saved import SavedGraph
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Box, Entry, Node


class ModelFile(Protocol):
    """The saved node that a live model has met.

    Attributes:
        graph: The saved graph, to which nodes may be added.
        node: That node.
    """

    graph: SavedGraph
    node: Node

    def entries(self) -> dict[str, Entry]:
        """The saved values by their keys in a state dict, or by their paths in any other node."""

    def joined(self, info: ArrayInfo, pieces: list[tuple[int, Box]]) -> ArrayRef:
        """An array that saved ones make up. Each fills a box, which may have more axes in front."""

    def read(self, array: ArrayRef) -> dtypes.Array:
        """The values of a saved array, checked as far as its format allows."""

    def variant(self, array: ArrayRef, values: dtypes.Array) -> ArrayRef:
        """An array that has been computed from a saved one."""

    def misfit(self, text: str, remedy: str) -> None:
        """Have the restore fail, with these words."""
