"""A format in one module: a folder with a `.npy` file for each array, and a list of those."""

import io
import json

import numpy as np

from keepstep.formats.chunking import SequentialChunkReader
from keepstep.formats.foreign.export_format import ExportFormat
from keepstep.formats.foreign.file_streams import as_stream
from keepstep.formats.foreign.foreign_checkpoint import ForeignCheckpoint
from keepstep.formats.foreign.source_files import detected
from keepstep.formats.foreign.state_dicts import FlatNames
from keepstep.manifest import dotted
from keepstep.manifest.schema import ArrayInfo

LIST = "toy.json"


class ToyFormat(ExportFormat):
    name = title = "toy"
    suffixes = (".toy",)

    def detect_folder(self, store, folder, names):
        if LIST not in names:
            return None
        files = [LIST, *(name for name in names if name.endswith(".npy"))]
        return detected(self.name, store, folder, [store.join(folder, f) for f in files], read)

    def known_dtypes(self):
        return {"float32", "float64"}

    def arrange(self, body):
        flat = FlatNames(body, reserved=LIST)
        return flat.named, [*flat.left_out, *flat.numbers]

    def write(self, files, job, body, arranged, payloads):
        chunks = SequentialChunkReader(body.arrays, payloads).chunks
        for name, index in arranged.items():
            info, data = body.arrays[index], b"".join(map(bytes, chunks(index)))
            np.save(stream := io.BytesIO(), np.frombuffer(data, info.dtype).reshape(info.shape))
            files.put(job.store.join(job.path, f"{name}.npy"), stream.getvalue())
        files.put(job.store.join(job.path, LIST), json.dumps(list(arranged)).encode())


def read(path, found):
    streams = {source.path[len(path) + 1 :]: as_stream(source.file) for source in found.sources}
    entries = {}
    for name in json.load(streams[LIST]):
        values = np.load(streams[f"{name}.npy"])
        info = ArrayInfo(name, values.dtype.name, values.shape, "numpy")
        entries[name] = found.add(info, values.copy)
    found.body.root = dotted.add(found.body.nodes, entries)
    return ForeignCheckpoint(path, "toy", found, checksummed=False)


FORMAT = ToyFormat()
