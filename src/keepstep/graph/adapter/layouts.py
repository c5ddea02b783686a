"""Optional protocols for objects that also load checkpoints in their own library's layout.

`match/dialects/` calls them before an object is matched, so the matcher needs no knowledge of
any library.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

from keepstep.graph.adapter.base import Adapter
from keepstep.graph.adapter.containers import Children, ContainerAdapter
from keepstep.manifest import dtypes
from keepstep.manifest.saved import Edge, SavedGraph
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Box, Entry, Node


class ModelFile(Protocol):
    """A model as its own library saved it, which a live model is about to be restored from.

    Attributes:
        graph: The whole saved graph. A translation may add nodes to it.
        node: The model's node in that graph.
    """

    graph: SavedGraph
    node: Node

    def entries(self) -> dict[str, Entry]:
        """Return the model's saved values.

        If the model was saved as a state dict, the keys are its dotted keys. Otherwise they are
        paths.
        """

    def joined(self, info: ArrayInfo, pieces: list[tuple[int, Box]]) -> ArrayRef:
        """Add an array that is assembled from saved arrays.

        `pieces` has each saved array's index and the slice of the new array that it fills. A slice
        may have extra leading axes of length 1, as when one matrix per expert is stacked.
        """

    def read(self, array: ArrayRef) -> dtypes.Array:
        """Read a saved array, and verify it as far as its format allows."""

    def variant(self, array: ArrayRef, values: dtypes.Array) -> ArrayRef:
        """Add an array whose `values` were computed from a saved array."""

    def add_mismatch(self, text: str, remedy: str) -> None:
        """Make the restore fail with a `MismatchError` that has this text and remedy."""


class ReadsModelFiles(Adapter):
    """Optional protocol for models whose library writes files with other names than keepstep's."""

    @abstractmethod
    def translate(self, obj: Any, saved: ModelFile) -> Entry:
        """Return the file's contents as keepstep would have saved them, or `None` to leave them."""


class PairsChildren(ContainerAdapter):
    """Optional protocol for containers whose children may have been saved under other keys."""

    def pair_children(
        self, obj: Any, children: Children, graph: SavedGraph, node: int
    ) -> Mapping[str, Edge | None]:
        """Return the saved edge for each child that is not to be looked up by its own key.

        The result is keyed by the child's path segment. `None` means that it was not saved.
        `node` is the index of the container's saved node in `graph`.
        """
        return {}

    def omitted_children(self, obj: Any, graph: SavedGraph) -> Mapping[Any, bool]:
        """Return the keys of children that the tool which wrote `graph` never saves.

        They keep their live values. Each key comes with whether to warn about that.
        """
        return {}
