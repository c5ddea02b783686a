"""The `Format` for `.keras` files, sharded or single `.weights.h5` files, and legacy `.h5` files.

These files number their variables instead of naming them, so only a live model can identify which
variable is which.
"""

import zipfile
from collections.abc import Iterable
from contextlib import closing
from functools import partial

import msgspec

from keepstep.formats import detect, diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import source_files, tree_nodes, zips
from keepstep.formats.foreign.foreign_checkpoint import WINDOW, ForeignCheckpoint
from keepstep.formats.foreign.keras import hdf5
from keepstep.formats.foreign.keras.hdf5_process import Hdf5Process
from keepstep.formats.foreign.origins import ForeignIndex
from keepstep.formats.format import Detected, Format, Probe
from keepstep.formats.open_checkpoint import OpenFile
from keepstep.graph import values
from keepstep.manifest import paths
from keepstep.manifest.schema import Entry, NodeRef
from keepstep.runtime.errors import UnsupportedError
from keepstep.storage.spool import Spool
from keepstep.storage.store import ReadFile, Store

NAME, _WEIGHTS, _SHARDS = "keras", "model.weights.h5", ".weights.json"

_Leaves = list[tuple[tree_nodes.Keys, Entry]]


class _WeightsIndex(msgspec.Struct):
    weight_map: dict[str, str | list[str]]


class KerasFormat(Format):
    """An HDF5 file, an index of several HDF5 files, or a zip archive that contains them."""

    name, title = NAME, "Keras"
    suffixes, other_suffixes = (".keras", ".h5", ".hdf5"), (".weights.h5", _SHARDS)

    def detect_file(self, probe: Probe) -> Detected | None:
        store, path = probe.store, probe.file.path
        members = zips.member_names(probe) or []
        if probe.start.startswith(hdf5.SIGNATURE):
            found = source_files.detected(NAME, store, path, [path], _read_files)
        elif _WEIGHTS in members or f"model{_SHARDS}" in members:
            found = source_files.detected(NAME, store, path, [path], _read_archive)
        elif path.endswith(_SHARDS):
            index = source_files.read_json(probe.file, _WeightsIndex, "an index of shards")
            named = ([one] if isinstance(one, str) else one for one in index.weight_map.values())
            shards = [
                source_files.beside(store, path, name) for name in sorted(set().union(*named))
            ]
            found = source_files.detected(NAME, store, path, shards, _read_files)
        else:
            return None
        return found._replace(is_step=True)

    def detect_folder(self, store: Store, folder: str, names: list[str]) -> Detected | None:
        is_unzipped = {_WEIGHTS, "config.json"} <= set(names)
        return detect.in_file(store, store.join(folder, _WEIGHTS)) if is_unzipped else None

    def explain_file(self, probe: Probe) -> None:
        if "model.weights.npz" in (zips.member_names(probe) or []):
            raise UnsupportedError("Keras has pickled its weights. Load it, and save it again")


FORMAT = KerasFormat()


class _KerasCheckpoint(ForeignCheckpoint):
    """An open Keras file. Closing it also stops the h5py process that decodes its datasets."""

    process: Hdf5Process

    def close(self) -> None:
        self.process.close()
        super().close()

    def release_files(self, keep: Iterable[int]) -> None:
        super().release_files(keep)
        self.process.close()


def _read_files(path: str, found: ForeignIndex) -> ForeignCheckpoint:
    leaves: _Leaves = []
    layout = NAME
    with closing(Hdf5Process()) as process:
        for number, source in enumerate(found.sources):
            assert source.file is not None
            with diagnose.reading(source.path):
                layout, more = hdf5.leaves(process, found, number, 0, source.file.size)
            leaves += more
    return _checkpoint(path, found, process, layout, leaves, checksummed=False)


def _read_archive(path: str, found: ForeignIndex) -> ForeignCheckpoint:
    file, leaves = found.sources[0].file, _Leaves()
    assert file is not None
    with diagnose.reading(path), closing(Hdf5Process()) as process:
        archive = zips.open_archive(file)
        for member in archive.infolist():
            check = partial(_check, path, archive, member)
            if member.filename.endswith(".h5") and "/" not in member.filename:
                found.checks.append(check)
                try:
                    leaves += hdf5.leaves(process, found, *_place(found, file, archive, member))[1]
                except (MalformedError, UnsupportedError):
                    check()  # A checksum error would be the better explanation.
                    raise
            elif member.filename.endswith("/vocabulary.txt"):
                with zips.converting_errors():
                    text = archive.read(member).decode(errors="surrogateescape")
                leaves.append((member.filename.split("/"), values.encode(text, member.filename)))
            else:
                found.other_checks.append(check)
    return _checkpoint(path, found, process, NAME, leaves, checksummed=True)


def _check(path: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    with diagnose.reading(path):
        zips.check(archive, member)


def _place(
    found: ForeignIndex, file: ReadFile, archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> tuple[int, int, int]:
    """Return a member's source index, offset and size. A compressed member is unpacked first."""
    if member.compress_type == zipfile.ZIP_STORED:
        return 0, zips.data_offset(file, member), member.file_size
    found.sources.append(OpenFile(file.path, spool := Spool()))
    with zips.converting_errors(), archive.open(member) as stream:
        while block := stream.read(WINDOW):
            spool.append(memoryview(block))
    return len(found.sources) - 1, 0, spool.size


def _checkpoint(
    path: str,
    found: ForeignIndex,
    process: Hdf5Process,
    layout: str,
    leaves: _Leaves,
    *,
    checksummed: bool,
) -> ForeignCheckpoint:
    with diagnose.reading(path):
        root = found.body.root = tree_nodes.unflatten(found.body.nodes, leaves)
    assert type(root) is NodeRef
    found.body.nodes[root.index].info = {paths.LAYOUT: layout}
    stored = _KerasCheckpoint(path, NAME, found, checksummed=checksummed)
    stored.process = process
    stored.is_one_object = True
    return stored
