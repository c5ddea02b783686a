"""A Hugging Face model's folder: one file of weights, or shards and an index that names them."""

import re

import msgspec

from keepstep.errors import NotFoundError, listed
from keepstep.formats import detect, diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import safetensors
from keepstep.formats.foreign.opened import ForeignIndex
from keepstep.formats.foreign.reading import Read, detected
from keepstep.formats.foreign.torch_save import reader as torch_reader
from keepstep.formats.format import Detected, Format, Probe
from keepstep.formats.opened import OpenCheckpoint
from keepstep.storage.store import Store, read_range

_SHARD_INDEX = re.compile(r".+\.(safetensors|bin)\.index(\.\w+)?\.json|.+\.index\.json")
_WEIGHTS = re.compile(r"[^.].*\.safetensors|.*pytorch_model[^/]*\.bin")
_USUAL = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_MAX_INDEX_BYTES = 100 << 20


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


class HuggingFaceFormat(Format):
    """Finds the files of weights. They are then read as safetensors, or as `torch.save` files."""

    name = "huggingface"

    def detect_file(self, probe: Probe) -> Detected | None:
        store, path = probe.store, probe.file.path
        folder, name = store.split(path)
        if not _SHARD_INDEX.fullmatch(name):
            return None
        places = _read_index(probe)
        shards = sorted(set(places.values()))
        if not shards or any(re.search(r"[/\\\0]|\A\.*\Z|.{256}", shard) for shard in shards):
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
        return detect.in_file(store, store.join(folder, candidates[0])) if candidates else None

    def explain_folder(self, store: Store, folder: str, names: list[str]) -> None:
        diagnose.refuse_unfinished_download(store, store.join(folder, _USUAL[0]))


def _read_index(probe: Probe) -> dict[str, str]:
    """For each key, the name of the shard that holds it."""
    text = read_range(probe.file, 0, min(probe.file.size, _MAX_INDEX_BYTES))
    try:
        return msgspec.json.decode(text.removeprefix(b"\xef\xbb\xbf"), type=_ShardIndex).weight_map
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MalformedError(f"it is not an index of shards ({error})") from None


FORMAT = HuggingFaceFormat()
