"""What keepstep adds to the header of an index that it writes, where TensorFlow skips it.

TensorFlow's graph holds only variables. With its own graph beside it, keepstep loses nothing.
"""

import msgspec
from msgspec import structs

from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign.tensorflow.object_graph import Tensors
from keepstep.formats.leases import is_id
from keepstep.manifest import codec, validate
from keepstep.manifest.copying import renumbered
from keepstep.manifest.schema import ArrayRef, Body, Head


class Notes(msgspec.Struct):
    """A manifest's head, the key of each array, and the body."""

    head: Head
    keys: list[str]
    body: msgspec.Raw

    @staticmethod
    def of(raw: bytes) -> "Notes | None":
        """Parse a header's notes, if it has any."""
        if not raw:
            return None
        notes = codec.decode(raw, Notes)
        odd = [v for v in notes.head.metrics.values() if type(v) is str]
        if not is_id(notes.head.save_id) or not set(odd) <= {"nan", "inf", "-inf"}:
            raise MalformedError("the notes in its header are faulty")
        return notes

    def put_graph(self, tensors: Tensors, body: Body) -> None:
        """Give a body that lists the index's arrays the graph that was saved."""
        saved = codec.decode(memoryview(self.body), Body)
        validate.check_graph(saved)
        refs = [ref for key in self.keys if isinstance(ref := tensors.get(key), ArrayRef)]
        if not len(refs) == len(self.keys) == len(saved.arrays):
            raise MalformedError("the notes in its header name arrays that it does not hold")
        for ref, info in zip(refs, saved.arrays, strict=True):
            body.arrays[ref.index] = structs.replace(
                body.arrays[ref.index], origin=info.origin, role=info.role, device=info.device
            )
        saved = renumbered(saved, refs)
        body.root, body.metadata, body.nodes = saved.root, saved.metadata, saved.nodes
