"""Checkpoints that somebody has compressed, or has put into an archive."""

import bz2
import gzip
import io
import json
import lzma
import shutil
import tarfile
import zipfile

import cramjam
import numpy as np
import pytest

import keepstep
from tests.support.command import keepstep_command
from tests.support.warns import warns


def tarred(data, mode="w", format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode=mode, format=format) as archive:
        (member := tarfile.TarInfo("model.safetensors")).size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return out.getvalue()


def zipped(data, method=zipfile.ZIP_DEFLATED, beside=()):
    with zipfile.ZipFile(out := io.BytesIO(), "w", method) as archive:
        for name in ("run/model.safetensors", *beside):
            archive.writestr(name, data)
    return out.getvalue()


def encrypted(data):
    archive = bytearray(zipped(data))
    archive[6] |= 1
    archive[archive.index(b"PK\1\2") + 8] |= 1
    return bytes(archive)


PACKERS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "lzma": lambda data: lzma.compress(data, lzma.FORMAT_ALONE),
    "zstd": lambda data: bytes(cramjam.zstd.compress(data)),
    "lz4": lambda data: bytes(cramjam.lz4.compress(data)),
    "7z": lambda data: b"7z\xbc\xaf\x27\x1c\0\4" + data,
    "rar": lambda data: b"Rar!\x1a\x07\1\0" + data,
    "tar": tarred,
    "gnu tar": lambda data: tarred(data, format=tarfile.GNU_FORMAT),
    "tar.gz": lambda data: tarred(data, "w:gz"),
    "zip": zipped,
    "zip with bzip2": lambda data: zipped(data, zipfile.ZIP_BZIP2),
    "zip with a pickle": lambda data: zipped(data, beside=["run/data.pkl"]),
    "encrypted zip": encrypted,
}


@pytest.fixture
def weights(tmp_path):
    options = keepstep.CheckpointOptions("safetensors")
    keepstep.save(tmp_path / "weights", {"w": np.ones(3)}, options=options)
    return (tmp_path / "weights").read_bytes()


def manager(run):
    return keepstep.CheckpointManager(keepstep.Checkpoint(w=np.zeros(3)), run)


@pytest.mark.parametrize("packer", PACKERS)
def test_a_packed_file_of_any_name_has_to_be_unpacked(packer, weights, tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(PACKERS[packer](weights))
    restore = keepstep.Checkpoint(w=np.zeros(3)).restore
    for read in (keepstep.load, keepstep.load_checkpoint, restore):
        for typed in (path, tmp_path):
            with pytest.raises(keepstep.UnsupportedError, match="model.safetensors: .*Unpack"):
                read(typed)


@pytest.mark.parametrize("command", ["show", "verify", "ls"])
def test_the_command_says_so_too(command, weights, path):
    path.write_bytes(gzip.compress(weights))
    assert "gunzip" in keepstep_command(command, path, status=2).output


@pytest.mark.parametrize(
    "name",
    ["ckpt-5", "ckpt-5.tar.gz", "ckpt-5.pt.zst", "checkpoint-5.zip", "5.tgz", "model_05.keras.gz"],
)
def test_a_manager_does_not_start_from_scratch_beside_an_archive(name, weights, run):
    run.mkdir()
    (run / name).write_bytes(tarred(weights, "w:gz"))
    with pytest.raises(keepstep.UnsupportedError, match=f"{name}: .*Unpack"):
        manager(run).restore_or_initialize()


def test_a_run_goes_on_once_its_latest_checkpoint_is_unpacked(run):
    first = manager(run)
    first.save()
    latest = first.save()
    archive = shutil.make_archive(latest, "gztar", run, "ckpt-2")
    shutil.rmtree(latest)
    with pytest.raises(keepstep.UnsupportedError, match="ckpt-2.tar.gz: .*Unpack"):
        manager(run).restore_or_initialize()
    with pytest.raises(keepstep.NotFoundError, match="ckpt-2.tar.gz is beside it. Unpack"):
        keepstep.load(latest)
    with tarfile.open(archive) as packed:
        packed.extractall(run, filter="data")
    # From now on the archive is a backup, which is no reason to warn.
    resumed = manager(run)
    assert resumed.restore_or_initialize() == latest
    resumed.save()


def test_only_archives_that_are_named_as_checkpoints_are_pointed_out(weights, run):
    run.mkdir()
    for name in ("logs.tar.gz", "data.zip", "train.npz.gz", "shard-0001.tar", "00000.tar"):
        (run / name).write_bytes(gzip.compress(weights))
    assert manager(run).restore_or_initialize() is None
    (run / "best.safetensors.gz").write_bytes(gzip.compress(weights))
    with warns("unrecognized-checkpoints", "best.safetensors.gz"):
        manager(run).restore_or_initialize()


def test_a_compressed_part_of_a_checkpoint_is_named(path):
    keepstep.save(path, {"w": np.ones(300)})
    for file in path.iterdir():
        file.write_bytes(gzip.compress(whole := file.read_bytes()))
        with pytest.raises(keepstep.KeepstepError, match=f"{file.name}.*gzip. Unpack"):
            keepstep.load(path)
        file.write_bytes(whole)


def test_a_header_whose_size_reads_as_a_signature_is_still_safetensors(path):
    header = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
    size = int.from_bytes(b"\x1f\x8b\x08", "little")
    path.write_bytes(size.to_bytes(8, "little") + header.ljust(size) + b"\7")
    assert keepstep.load(path)["w"].tolist() == [7]
