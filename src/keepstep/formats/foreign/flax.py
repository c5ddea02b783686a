"""Reads Flax's msgpack files, which have no checksums."""

import re

from keepstep.formats import diagnose
from keepstep.formats.foreign import msgpack_trees
from keepstep.formats.foreign.foreign_checkpoint import ForeignCheckpoint
from keepstep.formats.foreign.orbax import aggregate
from keepstep.formats.foreign.origins import ForeignIndex
from keepstep.formats.foreign.source_files import detected
from keepstep.formats.format import Detected, Format, Probe
from keepstep.runtime.errors import UnsupportedError

# This matches the start of a non-empty msgpack map whose first key is a string.
_START = re.compile(rb"(?:[\x81-\x8f]|\xde..|\xdf....)(?:[\xa1-\xbf]|\xd9.)[ -~]", re.DOTALL)


class FlaxFormat(Format):
    """The output of `flax.serialization.to_bytes`, as saved by `flax.training.checkpoints`."""

    name, title, suffixes = "flax", "Flax's msgpack", (".msgpack",)

    def detect_file(self, probe: Probe) -> Detected | None:
        if not _START.match(probe.start):
            return None
        path = probe.file.path
        return detected(self.name, probe.store, path, [path], _read)._replace(is_step=True)


FORMAT = FlaxFormat()


def _read(path: str, found: ForeignIndex) -> ForeignCheckpoint:
    file = found.sources[0].file
    assert file is not None
    with diagnose.reading(path):
        tree = msgpack_trees.parse(file)
        if any(aggregate.is_placeholder(value) for _, value in aggregate.leaves(tree)):
            raise UnsupportedError(
                "it is one file of an Orbax checkpoint, whose arrays are in other files. Give the "
                "folder that Orbax wrote"
            )
        found.body.root = msgpack_trees.add(found, 0, tree, "")
    stored = ForeignCheckpoint(path, "flax", found, checksummed=False)
    stored.is_one_object = True
    return stored
