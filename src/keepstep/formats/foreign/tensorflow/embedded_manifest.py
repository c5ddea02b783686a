"""The data that keepstep adds to the header of an index file, in a field that TensorFlow ignores.

TensorFlow's graph holds only variables. keepstep stores its own graph as well, so that it can read
back everything that was saved.
"""

import msgspec
from msgspec import structs

from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign.tensorflow.object_graph import Tensors
from keepstep.formats.leases import is_id
from keepstep.manifest import codec, validate
from keepstep.manifest.graph_copy import renumbered
from keepstep.manifest.schema import ArrayRef, Body, Head


class EmbeddedManifest(msgspec.Struct):
    """keepstep's manifest header and body, and the TensorFlow key of each array."""

    head: Head
    keys: list[str]
    body: msgspec.Raw

    @staticmethod
    def of(raw: bytes) -> "EmbeddedManifest | None":
        """Parse the notes field of an index header. Returns `None` if the field is empty."""
        if not raw:
            return None
        embedded = codec.decode(raw, EmbeddedManifest)
        odd = [v for v in embedded.head.metrics.values() if type(v) is str]
        if not is_id(embedded.head.save_id) or not set(odd) <= {"nan", "inf", "-inf"}:
            raise MalformedError("keepstep's data in its header is invalid")
        return embedded

    def put_graph(self, tensors: Tensors, body: Body) -> None:
        """Fill in the saved graph of `body`, which so far only lists the index's arrays."""
        saved = codec.decode(memoryview(self.body), Body)
        validate.check_graph(saved)
        refs = [ref for key in self.keys if isinstance(ref := tensors.get(key), ArrayRef)]
        if not len(refs) == len(self.keys) == len(saved.arrays):
            raise MalformedError("keepstep's data in its header names arrays that it does not hold")
        for ref, info in zip(refs, saved.arrays, strict=True):
            body.arrays[ref.index] = structs.replace(
                body.arrays[ref.index], origin=info.origin, role=info.role, device=info.device
            )
        saved = renumbered(saved, refs)
        body.root, body.metadata, body.nodes = saved.root, saved.metadata, saved.nodes
