"""A new format takes one module, `toy_format.py`, and one line of the table."""

import numpy as np
import pytest
import torch

import keepstep
from keepstep import Checkpoint, CheckpointOptions
from keepstep.formats import table
from tests.support.compare import assert_same
from tests.support.files import entries
from tests.support.processes import run_python

LINE = "tests.foreign.toy_format"


@pytest.fixture
def toy(monkeypatch):
    with pytest.raises(keepstep.UnsupportedError, match="Cannot write the format 'toy'"):
        CheckpointOptions("toy")
    monkeypatch.setattr(table, "MODULES", [*table.MODULES, LINE])
    return CheckpointOptions("toy")


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("place", ["disk", "memory"])
def test_it_is_saved_listed_and_restored(tmp_path, toy, place, blocking):
    run = tmp_path if place == "disk" else f"memory://toy/{blocking}"
    old, new = torch.nn.Linear(2, 3), torch.nn.Linear(2, 3)
    ckpt = Checkpoint(model=old)
    ckpt.write(f"{run}/ckpt-2", options=toy)
    for _ in range(2):
        ckpt.write(f"{run}/ckpt-10", blocking=blocking, options=toy)
    Checkpoint(model=new).restore(run).assert_consumed()
    assert_same(new.state_dict(), old.state_dict())
    assert keepstep.list_checkpoints(run) == [f"{run}/ckpt-2", f"{run}/ckpt-10"]
    with keepstep.load_checkpoint(run) as reader:
        assert reader.format == "toy"
    if place == "disk":
        assert entries(run) == ["ckpt-10", "ckpt-2"]
        assert_same(np.load(run / "ckpt-10/model.bias.npy"), old.bias.detach().numpy())


def test_errors_and_checks_know_of_it(tmp_path, toy):
    (tmp_path / "notes.txt").write_text("no checkpoint")
    with pytest.raises(keepstep.NotFoundError, match=" or toy"):
        keepstep.load(tmp_path / "notes.txt")
    with pytest.raises(keepstep.UnsupportedError, match="'huggingface', 'toy'"):
        CheckpointOptions("other")
    with pytest.raises(keepstep.UnsupportedError, match="toy format cannot hold step"):
        keepstep.save(tmp_path / "a", {"step": 1}, options=toy)
    with pytest.raises(keepstep.UnsupportedError, match="int64, which the toy format lacks"):
        keepstep.save(tmp_path / "a", {"w": np.arange(2)}, options=toy)
    with pytest.raises(FileExistsError, match="other than a toy checkpoint"):
        keepstep.save(tmp_path, {}, options=toy)
    with pytest.raises(ValueError, match="cannot keep a run in the toy format"):
        keepstep.CheckpointManager(Checkpoint(), tmp_path, options=toy)


def test_the_command_offers_it(path, tmp_path):
    script = f"""
        import sys
        from keepstep.formats import table
        table.MODULES.append("{LINE}")
        from keepstep.cli import main
        main()
    """
    keepstep.save(path, {"w": np.ones(2)})
    assert "|toy" in run_python(script, "convert", "--help").stdout
    assert ": toy, 1 array" in run_python(script, "convert", path, tmp_path / "a.toy").stdout
    run_python(script, "diff", path, tmp_path / "a.toy")
