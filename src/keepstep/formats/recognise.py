"""Telling from its contents which other format a path is in, and opening it."""

import contextlib
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec

from keepstep.errors import NotFoundError, UnsupportedError, listed
from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import safetensors
from keepstep.formats.foreign.opened import Describe, ForeignIndex
from keepstep.formats.foreign.tensorflow import names as tf_names
from keepstep.formats.native.names import by_save
from keepstep.formats.opened import OpenCheckpoint, OpenFile
from keepstep.storage.store import ReadFile, Store, read_range

# How a file from before PyTorch 1.6 begins: a pickled number.
_OLD_TORCH = re.compile(rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", re.DOTALL)
_SHARD_INDEX = re.compile(r".+\.(safetensors|bin)\.index(\.\w+)?\.json|.+\.index\.json")
_WEIGHTS = re.compile(r"[^.].*\.safetensors|.*pytorch_model[^/]*\.bin")
_USUAL = [
    f"{stem}{ending}"
    for stem in ("model.safetensors", "pytorch_model.bin")
    for ending in ("", ".index.json")
]
_V1_SHARD = re.compile(r".+-0+-of-[0-9]+")
ENDING = re.compile(r"(\.(pt|pth|ckpt|bin|tar|safetensors|npz))+\Z")
_MAX_INDEX_BYTES = 100 << 20

_BY_NAME = {
    ".metadata": "torch.distributed.checkpoint, whose index is a pickle. Turn it into one file "
    "with: python -m torch.distributed.checkpoint.format_utils dcp_to_torch SOURCE FILE",
    **dict.fromkeys(
        ("_CHECKPOINT_METADATA", "manifest.ocdbt"),
        "Orbax. Restore it with Orbax once, and pass the tree to keepstep.save",
    ),
}
_KERAS = "Keras's own format. Load it with Keras once, and save the model with keepstep"


class Found(NamedTuple):
    """A checkpoint that has been recognised, and not yet read."""

    format: str
    path: str
    open: Callable[[Describe], OpenCheckpoint]


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


def bundle(store: Store, prefix: str) -> Found | None:
    """The TensorFlow checkpoint with a prefix, if there is one."""
    if not store.exists(prefix + tf_names.INDEX):
        return None
    return Found("tensorflow", prefix, partial(_open, _read_bundle, store, prefix, []))


def file(store: Store, path: str) -> Found | None:
    """The checkpoint that a file is, or is part of. Raises if it is a known kind of wreck."""
    folder, name = store.split(path)
    prefix = tf_names.prefix_of(name)
    if prefix and (found := bundle(store, store.join(folder, prefix))):
        return found
    if prefix and tf_names.DATA.fullmatch(name):
        index = store.join(folder, prefix + tf_names.INDEX)
        raise diagnose.damaged(index, f"{diagnose.absence(store, index)}, though its data is there")
    with diagnose.reading(path), contextlib.closing(store.open(path)) as opened:
        start = diagnose.start_of(opened)
        if cause := diagnose.stand_in(start):
            raise MalformedError(cause)
        if _SHARD_INDEX.fullmatch(name):
            return _sharded(store, path, opened)
        if (format := _format_of(opened, start)) is None:
            return None
    return Found(format, path, partial(_open, _READERS[format], store, path, [path]))


def model_folder(store: Store, folder: str, names: list[str]) -> Found | None:
    """The checkpoint in a SavedModel's folder, or in a Hugging Face model's."""
    for inner in ([store.join(folder, "variables")] if "variables" in names else []) + [folder]:
        if found := bundle(store, store.join(inner, "variables")):
            return found
    if by_save(names):  # What an unfinished save of ours left is no model.
        return None
    candidates = [name for name in _USUAL if name in names][:1]
    candidates = candidates or sorted(filter(_SHARD_INDEX.fullmatch, names))
    candidates = candidates or sorted(filter(_WEIGHTS.fullmatch, names))
    if len(candidates) > 1:
        raise NotFoundError(
            f"{folder} has several files of weights ({listed(candidates)}), and no index that "
            "joins them. Name one, or fetch the index."
        )
    return file(store, store.join(folder, candidates[0])) if candidates else None


def refuse_known(store: Store, path: str, names: list[str]) -> None:
    """Say what a folder that cannot be opened is, if that is known."""
    for name, what in _BY_NAME.items():
        if name in names:
            raise UnsupportedError(f"Cannot read {path}: it is from {what}.")
    for name in ("model.safetensors", "variables.index"):
        explain_absence(store, store.join(path, name))
    for name in sorted(filter(_V1_SHARD.fullmatch, names))[:1]:
        with contextlib.suppress(IsADirectoryError):
            file(store, store.join(path, name))
    if files := sorted(filter(ENDING.search, names)):
        raise NotFoundError(
            f"There is no checkpoint at {path}. Did you mean {listed(files)} in it?"
        )


def explain_absence(store: Store, path: str) -> None:
    """Say why nothing is at a path, if what lies beside it tells."""
    for wanted in (path, path + tf_names.INDEX):
        if diagnose.download_beside(store, wanted):
            raise diagnose.damaged(wanted, diagnose.absence(store, wanted))
    folder, name = store.split(path)
    beside = re.compile(re.escape(name) + r"(\.data)?-0+-of-[0-9]+")
    try:
        others = sorted(filter(beside.fullmatch, store.names(folder)))
    except OSError:
        others = []
    if others:
        file(store, store.join(folder, others[0]))  # Which names a lost index, or the V1 format.


def is_table(opened: ReadFile) -> bool:
    """Whether a file ends as TensorFlow's index does."""
    size = len(tf_names.MAGIC)
    return opened.size > size and read_range(opened, opened.size - size, size) == tf_names.MAGIC


def _format_of(opened: ReadFile, start: bytes) -> str | None:
    if safetensors.looks_like(start):
        return "safetensors"
    if _OLD_TORCH.match(start):
        return "torch"
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        from keepstep.formats.foreign import zips

        members = zips.open_archive(opened).namelist()
        if any(member.endswith("/data.pkl") for member in members):
            return "torch"
        if all(member.endswith(".npy") for member in members):
            return "npz"
        if "model.weights.h5" in members:
            raise UnsupportedError(f"it is in {_KERAS}")
    if start.startswith(b"\x89HDF"):
        raise UnsupportedError(f"it is an HDF5 file, as in {_KERAS}")
    if is_table(opened):
        raise UnsupportedError(
            "it is in TensorFlow's single-file V1 format of before 2017, or is an index that has "
            "been renamed. Load a V1 file with tf.compat.v1.train.Saver and save it again"
        )
    if start == bytes(len(start)):
        raise MalformedError(f"it begins with nothing but zeros, {diagnose.CUT_SHORT}")
    return None


def _sharded(store: Store, path: str, opened: ReadFile) -> Found:
    text = read_range(opened, 0, min(opened.size, _MAX_INDEX_BYTES)).removeprefix(b"\xef\xbb\xbf")
    try:
        places = msgspec.json.decode(text, type=_ShardIndex).weight_map
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MalformedError(f"it is not an index of shards ({error})") from None
    shards = sorted(set(places.values()))
    if not shards or any(re.search(r"[/\\\0]|\A\.*\Z|.{256}", name) for name in shards):
        raise MalformedError("it names no shards, or one that is not in its folder")
    format = "torch" if shards[0].endswith(".bin") else "safetensors"

    def read(store: Store, path: str, found: ForeignIndex, describe: Describe) -> OpenCheckpoint:
        stored = _READERS[format](store, path, found, describe)
        if lost := [name for name in places if stored.graph.route(name) is None]:
            raise diagnose.damaged(path, f"its shards lack {listed(lost)}")
        return stored

    paths = [store.join(store.split(path)[0], name) for name in shards]
    return Found(format, path, partial(_open, read, store, path, paths))


_Read = Callable[[Store, str, ForeignIndex, Describe], OpenCheckpoint]


def _open(
    read: _Read, store: Store, path: str, files: list[str], describe: Describe
) -> OpenCheckpoint:
    found = ForeignIndex()
    try:
        for name in files:
            try:
                found.sources.append(OpenFile(name, store.open(name)))
            except (FileNotFoundError, IsADirectoryError):
                raise diagnose.damaged(name, diagnose.absence(store, name)) from None
        return read(store, path, found, describe)
    except BaseException:
        found.close()
        raise


# A format's code is imported when it is met, which keeps `import keepstep` quick.
def _read_bundle(
    store: Store, path: str, found: ForeignIndex, describe: Describe
) -> OpenCheckpoint:
    from keepstep.formats.foreign.tensorflow import reader

    return reader.Bundle(store, path, found, describe)


def _read_torch(_: Store, path: str, found: ForeignIndex, describe: Describe) -> OpenCheckpoint:
    from keepstep.formats.foreign.torch_save import reader

    return reader.read(path, found, describe)


def _read_npz(_: Store, path: str, found: ForeignIndex, __: Describe) -> OpenCheckpoint:
    from keepstep.formats.foreign import npz

    with diagnose.reading(path):
        return npz.read(found)


_READERS: dict[str, _Read] = {
    "safetensors": lambda _, path, found, describe: safetensors.read(path, found, describe),
    "torch": _read_torch,
    "npz": _read_npz,
}
