"""What people type, and what they find in place of a checkpoint."""

import os
import zipfile

import numpy as np
import pytest

import keepstep
from tests.support import files

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def saved(run, format):
    options = keepstep.CheckpointOptions(format)
    ckpt = keepstep.Checkpoint(w=np.arange(100.0))
    if format in ("keepstep", "tensorflow"):
        return ckpt.save(run / "ckpt", options=options)
    name = "model.safetensors" if format == "safetensors" else "pytorch_model.bin"
    return ckpt.write(run / name, options=options)


def parts(run):
    return [file for file in run.rglob("*") if file.is_file()]


every_format = pytest.mark.parametrize("format", ["keepstep", "tensorflow", "safetensors", "torch"])


@every_format
def test_any_file_of_a_checkpoint_or_its_folder_means_that_checkpoint(format, tmp_path):
    path = saved(run := tmp_path / "lr=[1,2] *é", format)
    for typed in (path, f"{path}/", run, f"{run}/", run.as_uri(), *parts(run)):
        with keepstep.load_checkpoint(typed) as reader:
            assert (reader.path, reader.format) == (path, format)
        assert keepstep.load(typed)["w"][99] == 99


@every_format
@pytest.mark.parametrize(
    ("replace", "cause"),
    [
        (lambda _: LFS, "Git LFS pointer.*git lfs pull"),
        (lambda _: b"", "is empty|has 0 bytes"),
        (lambda _: b"<!DOCTYPE html><title>Sign in</title>", "web page"),
        (lambda data: data[: len(data) * 9 // 10], "did not finish|bytes and should have"),
    ],
    ids=["pointer", "empty", "page", "cut short"],
)
def test_a_stand_in_for_any_of_its_files_is_named(format, replace, cause, run):
    path = saved(run, format)
    for file in (file for file in parts(run) if file.name != "checkpoint"):
        whole = file.read_bytes()
        file.write_bytes(replace(whole))
        for typed in (path, run, file):
            with pytest.raises(keepstep.CorruptError, match=f"{file.name} is damaged: .*({cause})"):
                keepstep.load(typed)
        file.write_bytes(whole)
    assert not files.held_under(run)


@pytest.mark.parametrize("format", ["tensorflow", "safetensors"])
def test_a_download_under_its_temporary_name_is_pointed_out(format, run):
    path = saved(run, format)
    for file in (file for file in parts(run) if file.name != "checkpoint"):
        file.rename(unfinished := f"{file}.crdownload")
        for typed in (path, run):
            with pytest.raises(
                keepstep.CorruptError, match="crdownload is a download that did not"
            ):
                keepstep.load(typed)
        os.rename(unfinished, file)


def test_formats_that_cannot_be_read_are_named_with_a_way_out(tmp_path):
    archives = {
        "torch.jit.load": (["m/data.pkl", "m/constants.pkl"], zipfile.ZIP_STORED),
        "save it again": (["model.weights.npz"], zipfile.ZIP_STORED),
        "zip it again": (["m/data.pkl"], zipfile.ZIP_LZMA),
    }
    for way, (members, method) in archives.items():
        with zipfile.ZipFile(tmp_path / "file", "w", method) as archive:
            for member in members:
                archive.writestr(member, "")
        with pytest.raises(keepstep.UnsupportedError, match=way):
            keepstep.load(tmp_path / "file")


def test_a_manager_refuses_formats_that_hold_less_than_a_run(run):
    with pytest.raises(ValueError, match="cannot keep a run in the safetensors format"):
        keepstep.CheckpointManager(
            keepstep.Checkpoint(), run, options=keepstep.CheckpointOptions("safetensors")
        )


def test_a_folder_with_a_file_of_no_usual_name_points_at_it(tmp_path):
    np.savez(tmp_path / "best.npz", w=np.ones(1))
    with pytest.raises(keepstep.NotFoundError, match="Did you mean best.npz in it"):
        keepstep.load(tmp_path)
