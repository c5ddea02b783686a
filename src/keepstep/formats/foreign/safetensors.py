"""Reads and writes safetensors files: a header followed by the arrays, without checksums."""

from collections.abc import Container
from itertools import accumulate, pairwise

import msgspec

from keepstep.formats import chunking, diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign.export_format import ExportFormat
from keepstep.formats.foreign.foreign_checkpoint import ForeignCheckpoint
from keepstep.formats.foreign.origins import Extent, ForeignIndex
from keepstep.formats.foreign.source_files import detected
from keepstep.formats.foreign.state_dicts import FlatNames
from keepstep.formats.foreign.temp_files import TempFiles
from keepstep.formats.foreign.tree_nodes import describe
from keepstep.formats.format import Detected, Probe
from keepstep.formats.safetensors_header import Span, TensorEntry, encode_header
from keepstep.formats.write_plan import WriteJob
from keepstep.manifest import dotted, dtypes, validate
from keepstep.manifest.payload import Payload
from keepstep.manifest.saved import size_of
from keepstep.manifest.schema import ArrayInfo, Body, Entry
from keepstep.runtime.errors import UnsupportedError
from keepstep.storage import write_pipeline
from keepstep.storage.chunk_data import Contents
from keepstep.storage.progress_bar import ProgressListener
from keepstep.storage.store import ReadFile, read_range

Tensors = dict[str, tuple[ArrayInfo, Payload]]

METADATA = "__metadata__"
_MAX_HEADER = 100_000_000

CODES = dtypes.safetensors_codes() | {
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
_NAMES = {code: name for name, code in CODES.items()}


def _looks_like(start: bytes) -> bool:
    """Return whether a file starts with a plausible header size, followed by a JSON object."""
    return start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= _MAX_HEADER


def read(path: str, found: ForeignIndex) -> ForeignCheckpoint:
    """Index the arrays of the files in `found`."""
    entries: dict[str, Entry] = {}
    metadata: dict[str, str] = {}
    for index, source in enumerate(found.sources):
        assert source.file is not None
        with diagnose.reading(source.path):
            start, tensors = _header(source.file, metadata)
            end = 0
            for key, tensor in sorted(tensors.items(), key=lambda item: item[1].data_offsets):
                info = _info(key, tensor)
                if (
                    tensor.data_offsets != Span(end, end + validate.checked_size(info))
                    or key in entries
                ):
                    raise MalformedError(f"{key!r} is out of place, or in another shard too")
                entries[key] = found.add(info, [Extent(index, start + end)])
                end = tensor.data_offsets.end
            if source.file.size != start + end:
                raise MalformedError(diagnose.wrong_size(source.file, start + end))
    found.body.root = dotted.add(found.body.nodes, entries)
    found.body.metadata = describe(metadata, found.body)
    return ForeignCheckpoint(path, "safetensors", found, checksummed=False)


def _header(file: ReadFile, metadata: dict[str, str]) -> tuple[int, dict[str, TensorEntry]]:
    """Return the offset of a file's data and its tensors by key. Also updates `metadata`."""
    first = diagnose.start_of(file)
    if not _looks_like(first):
        raise MalformedError(
            diagnose.describe_wrong_content(first) or "it does not begin as safetensors does"
        )
    size = int.from_bytes(first[:8], "little")
    if 8 + size > file.size:
        raise EOFError
    try:
        raw = msgspec.json.decode(read_range(file, 8, size), type=dict[str, msgspec.Raw])
        if METADATA in raw:
            metadata.update(
                msgspec.json.decode(raw.pop(METADATA), type=dict[str, str] | None) or {}
            )
        decode = msgspec.json.Decoder(TensorEntry).decode
        return 8 + size, {key: decode(text) for key, text in raw.items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MalformedError(f"its header is not laid out as safetensors' is ({error})") from None


def _info(key: str, tensor: TensorEntry) -> ArrayInfo:
    if tensor.dtype == "F4" and tensor.shape and tensor.shape[-1] % 2 == 0:
        pairs = (*tensor.shape[:-1], tensor.shape[-1] // 2)
        return ArrayInfo(key, "float4_e2m1fn_x2", pairs, "numpy")
    if tensor.dtype not in _NAMES:
        raise UnsupportedError(f"{key!r} has the dtype {tensor.dtype!r}, which keepstep lacks")
    return ArrayInfo(key, _NAMES[tensor.dtype], tensor.shape, "numpy")


class SafetensorsFormat(ExportFormat[FlatNames]):
    """Arrays under flat names, as in a state dict."""

    name = title = "safetensors"
    suffixes = (".safetensors",)
    default_name = "model.safetensors"

    def detect_file(self, probe: Probe) -> Detected | None:
        if not _looks_like(probe.start):
            return None
        return detected(self.name, probe.store, probe.file.path, [probe.file.path], read)

    def known_dtypes(self) -> Container[str]:
        return CODES

    def arrange(self, body: Body) -> tuple[FlatNames, list[str]]:
        flat = FlatNames(body, reserved=METADATA)
        return flat, flat.left_out

    def write(
        self,
        files: TempFiles,
        job: WriteJob,
        body: Body,
        arranged: FlatNames,
        payloads: list[Payload],
    ) -> None:
        tensors = {name: (body.arrays[i], payloads[i]) for name, i in arranged.named.items()}
        write(files, job.path, tensors | arranged.numbers, arranged.metadata, job.progress)


FORMAT = SafetensorsFormat()


def write(
    files: TempFiles,
    path: str,
    tensors: Tensors,
    metadata: dict[str, str],
    progress: ProgressListener,
) -> None:
    """Write one safetensors file, with `metadata` in its header."""
    # safetensors allows no padding, so wider dtypes go first to keep every array aligned.
    keys = sorted(tensors, key=lambda key: -dtypes.get(tensors[key][0].dtype).size)
    infos, sources = [tensors[key][0] for key in keys], [tensors[key][1] for key in keys]
    spans = pairwise(accumulate(map(size_of, infos), initial=0))
    # transformers requires the metadata key "format".
    entries: dict[str, object] = {METADATA: {"format": "pt", **metadata}}
    for key, info, span in zip(keys, infos, spans, strict=True):
        entries[key] = TensorEntry(CODES[info.dtype], info.shape, Span(*span))
    header = encode_header(entries, 8)
    if len(header) > _MAX_HEADER:
        raise UnsupportedError(f"safetensors cannot list {len(keys):,} arrays. Select fewer.")
    contents = Contents(chunking.cut(list(range(len(keys))), infos, sources).parts)
    output = write_pipeline.FileJob(path, header, contents)
    write_pipeline.write_files(files.create, [output], progress)
