"""HDF5 files on which libhdf5 spins or crashes, and the child process that keeps that away."""

import os
import signal
import subprocess
import sys
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest

import keepstep
from keepstep.formats.foreign.keras import hdf5_process
from tests.support.compare import assert_same
from tests.support.warns import warns

# How an attribute's type begins if it is a list of strings: version 1, and the class "variable".
STRING_TYPE = b"\x19\x01\x01\x00"


def write(path):
    with h5py.File(path, "w") as file:
        file.attrs["layer_names"] = ["head"]
        file.create_group("head").attrs["weight_names"] = ["bias"]
        file["head/bias"] = np.arange(3.0)
    return path


def zero_the_strings(data):
    at = data.index(b"GCOL") + 16
    data[at : at + 256] = bytes(256)


def break_a_string_type(data):
    data[data.index(STRING_TYPE) + 1] ^= 0xFF


def damaged(path, damage):
    damage(data := bytearray(write(path).read_bytes()))
    path.write_bytes(data)
    return path


@pytest.fixture
def children(monkeypatch):
    started = []

    class Recorded(subprocess.Popen):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            started.append(self)

    monkeypatch.setattr(hdf5_process.subprocess, "Popen", Recorded)
    return started


@pytest.mark.slow
@pytest.mark.parametrize("damage", [zero_the_strings, break_a_string_type])
def test_a_file_that_libhdf5_does_not_survive_is_damaged(damage, children, path):
    with pytest.raises(keepstep.CorruptError, match="is damaged: it is not a valid HDF5 file"):
        keepstep.load(damaged(path, damage))
    assert [child.returncode is None for child in children] == [False]


def test_such_a_file_is_found_out_inside_an_archive_too(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.keras", "w") as archive:
        archive.write(damaged(tmp_path / "inner", break_a_string_type), "model.weights.h5")
    with pytest.raises(keepstep.CorruptError, match="m.keras is damaged"):
        keepstep.load(tmp_path / "m.keras")


def test_a_manager_falls_back_past_such_a_file(run):
    run.mkdir()
    write(run / "model_1.h5")
    damaged(run / "model_2.h5", break_a_string_type)
    ckpt = keepstep.Checkpoint(head={"bias": np.zeros(3)})
    with warns("damaged-checkpoint", "model_2.h5"):
        assert keepstep.CheckpointManager(ckpt, run).restore_or_initialize().endswith("model_1.h5")
    assert_same(ckpt.head["bias"], np.arange(3.0))


@pytest.mark.parametrize("frozen", [False, True])
def test_datasets_that_need_decoding_share_a_child(frozen, children, path, monkeypatch):
    monkeypatch.setattr(sys, "frozen", frozen, raising=False)
    saved = {
        "chunked": np.arange(50_000.0).reshape(100, -1),
        "half": np.arange(4).astype(ml_dtypes.bfloat16),
        "swapped": np.arange(3, dtype="int32"),
    }
    with h5py.File(path, "w") as file:
        file.create_dataset("chunked", data=saved["chunked"], compression="gzip")
        file.create_dataset("half", data=saved["half"].view("V2"), chunks=(2,))
        file["half"].attrs["dtype"] = "bfloat16"
        file["swapped"] = saved["swapped"].astype(">i4")
    assert_same(keepstep.load(path), saved)
    assert len(children) == (0 if frozen else 2)  # One lists the datasets, and one decodes them.
    assert None not in [child.returncode for child in children]


def test_a_child_that_is_killed_from_outside_is_no_sign_of_damage(children, path, monkeypatch):
    read_range = hdf5_process.read_range

    def kill_and_read(*args):
        os.kill(children[-1].pid, signal.SIGKILL)
        return read_range(*args)

    monkeypatch.setattr(hdf5_process, "read_range", kill_and_read)
    with pytest.raises(OSError, match="ended by SIGKILL"):
        keepstep.load(write(path))


def test_what_python_prints_at_its_start_does_no_harm(path, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome', end='', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert_same(keepstep.load(write(path)), {"head": {"bias": np.arange(3.0)}})
