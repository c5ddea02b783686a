"""Checkpoints that many versions of TensorFlow wrote, if `KEEPSTEP_TF_CORPUS` names some.

Each folder under it has an `expected.json`: by key, TensorFlow's dtype, shape and a hash.
"""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest

import keepstep

ROOT = os.environ.get("KEEPSTEP_TF_CORPUS")
FOLDERS = sorted(file.parent for file in Path(ROOT).rglob("expected.json")) if ROOT else []


def digest(value):
    if isinstance(value, bytes) or value.dtype == object:
        items = np.array(value, object).ravel()
        return hashlib.sha256(b"".join(len(s).to_bytes(8, "little") + s for s in items)).hexdigest()
    return hashlib.sha256(value.tobytes()).hexdigest()


def numpy_name(name):
    return "object" if name in ("string", "variant") else name.removeprefix("q")


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_real_checkpoint_reads_as_it_does_in_tensorflow(folder):
    expected = json.loads((folder / "expected.json").read_text())
    if not list(folder.rglob("*.index")):
        (file,) = folder.glob("*-of-*")
        for path in (folder, file, str(file).removesuffix("-00000-of-00001")):
            with pytest.raises(keepstep.UnsupportedError, match="single-file V1 format"):
                keepstep.load_checkpoint(path)
        return
    with keepstep.load_checkpoint(folder) as reader:
        assert sorted(reader.keys()) == sorted(expected)
        shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
        for key, facts in expected.items():
            assert dtypes[key].name == numpy_name(facts["dtype"])
            assert shapes[key] == facts.get("shape", shapes[key])
            if "sha256" in facts:
                assert digest(reader.get_tensor(key)) == facts["sha256"], key
        if not list(folder.rglob("*.data-*")):
            with pytest.raises(keepstep.CorruptError, match="data-00000.*missing"):
                reader.verify()
            return
        reader.verify()
    # Following the graph must lead to every variable, and to nothing else.
    loaded = {
        digest(leaf)
        for leaf in keepstep.list_objects(keepstep.load(folder)).values()
        if isinstance(leaf, np.ndarray)
    }
    assert loaded == {
        facts["sha256"]
        for key, facts in expected.items()
        if numpy_name(facts["dtype"]) != "object" and not key.startswith("save_counter/")
    }
