"""The `Format` for Hugging Face model folders, whose weights are safetensors or torch files."""

import errno
import re
from collections.abc import Container, Iterator

import msgspec

from keepstep.formats import detect, diagnose, table
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import safetensors, source_files
from keepstep.formats.foreign.export_format import ExportFormat
from keepstep.formats.foreign.huggingface import trainer_files, writer
from keepstep.formats.foreign.origins import ForeignIndex
from keepstep.formats.foreign.source_files import Read, detected
from keepstep.formats.foreign.temp_files import TempFiles
from keepstep.formats.foreign.torch_save import reader as torch_reader
from keepstep.formats.format import Detected, Probe
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.formats.write_plan import WriteJob
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import Body
from keepstep.runtime.errors import NotFoundError, listed
from keepstep.storage.store import Store

_SHARD_INDEX = re.compile(r".+\.(safetensors|bin)\.index(\.\w+)?\.json|.+\.index\.json")
_WEIGHTS = re.compile(r"[^.].*\.safetensors|.*pytorch_model[^/]*\.bin|adapter_model\.bin")
_USUAL = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


class HuggingFaceFormat(ExportFormat[writer.Folder]):
    """A folder with one weights file or with shards and an index, and perhaps a trainer's files."""

    name = "huggingface"

    def detect_file(self, probe: Probe) -> Detected | None:
        store, path = probe.store, probe.file.path
        folder, name = store.split(path)
        if not _SHARD_INDEX.fullmatch(name):
            return None
        places = source_files.read_json(probe.file, _ShardIndex, "an index of shards").weight_map
        shards = sorted(set(places.values()))
        if not shards or any(
            re.search(r"[/\\\0]|\A\.*\Z|.{256}", s) or not s.isprintable() for s in shards
        ):
            raise MalformedError("it names no shards, or one that is not in its folder")
        pickled = shards[0].endswith(".bin")
        read_shards: Read = torch_reader.read if pickled else safetensors.read

        def read(path: str, found: ForeignIndex) -> OpenCheckpoint:
            stored = read_shards(path, found)
            if lost := [key for key in places if stored.graph.route(key) is None]:
                raise diagnose.damaged(path, f"its shards lack {listed(lost)}")
            return stored

        files = [store.join(folder, shard) for shard in shards]
        return detected("torch" if pickled else "safetensors", store, path, files, read)

    def detect_folder(self, store: Store, folder: str, names: list[str]) -> Detected | None:
        candidates = [name for name in _USUAL if name in names][:1]
        candidates = candidates or sorted(filter(_SHARD_INDEX.fullmatch, names))
        candidates = candidates or sorted(filter(_WEIGHTS.fullmatch, names))
        if len(candidates) > 1:
            raise NotFoundError(
                f"{folder} has several files of weights ({listed(candidates)}), and no index that "
                "joins them. Name one, or fetch the index."
            )
        weights = detect.in_file(store, store.join(folder, candidates[0])) if candidates else None
        return trainer_files.with_parts(store, folder, names, weights)

    def explain_folder(self, store: Store, folder: str, names: list[str]) -> None:
        diagnose.refuse_unfinished_download(store, store.join(folder, _USUAL[0]))

    def check_target(self, store: Store, path: str) -> None:
        try:
            names = store.names(path)
        except FileNotFoundError:
            return
        except NotADirectoryError:
            names = None
        if (
            names is None
            or trainer_files.find_training_files(names)
            or self._has_another_format(store, path, names)
        ):
            cause = "Not saving here, since it holds something other than a model's folder"
            raise FileExistsError(errno.EEXIST, f"{cause}. Choose a new path", path)

    def known_dtypes(self) -> Container[str]:
        return safetensors.CODES

    def arrange(self, body: Body) -> tuple[writer.Folder, list[str]]:
        return writer.arrange(body)

    def write(
        self,
        files: TempFiles,
        job: WriteJob,
        body: Body,
        arranged: writer.Folder,
        payloads: list[Payload],
    ) -> None:
        writer.write(files, job, body, arranged, payloads)

    def replaced_weights(self, store: Store, path: str) -> Iterator[str]:
        for name in store.names(path) if store.exists(path) else ():
            if _WEIGHTS.fullmatch(name) or name in _USUAL:
                yield store.join(path, name)

    def commit(self, files: TempFiles, job: WriteJob) -> None:
        super().commit(files, job)
        writer.remove_replaced(job.store, job.path, files.paths)

    def _has_another_format(self, store: Store, path: str, names: list[str]) -> bool:
        others = (format for format in table.formats() if format is not self)
        return any(
            f.detect_path(store, path) or f.detect_folder(store, path, names) for f in others
        )


FORMAT = HuggingFaceFormat()
