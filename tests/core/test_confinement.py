"""Pending values concern only their own objects, and let go of files and hooks on request."""

import os

import numpy as np
import pytest

import keepstep
from keepstep import Checkpoint, CheckpointManager, CheckpointOptions
from keepstep.runtime import patching
from tests.support.files import held_under
from tests.support.hooks import installed_hooks
from tests.support.processes import TORCH, run_python
from tests.support.warns import ignoring, warns


@pytest.fixture
def waiting(path):
    """A checkpoint for whose `s["late"]` a value is pending, and its status."""
    Checkpoint(s={"w": np.ones(2), "late": np.ones(2)}).write(path)
    ckpt = Checkpoint(s={"w": np.zeros(2)})
    status = ckpt.restore(path)
    yield ckpt, status
    ckpt.s.pop("late", None)
    status.close()


SAVES = {
    "function": lambda path: keepstep.save(path, {"x": np.ones(1)}),
    "manager": lambda path: CheckpointManager(Checkpoint(x=1), path).save(1),
    "saver": lambda path: keepstep.Saver({"x": np.ones(1)}).save(path),
}


@pytest.mark.parametrize("size", [2, 3], ids=["fits", "misfits"])
@pytest.mark.parametrize("save", SAVES)
def test_a_save_of_other_objects_neither_delivers_nor_fails(waiting, tmp_path, save, size):
    waiting[0].s["late"] = late = np.full(size, 5.0)
    SAVES[save](tmp_path / "other")
    assert (late == 5).all()


@pytest.mark.parametrize("root", ["same", "above", "below"])
def test_a_save_of_the_objects_themselves_delivers_first(waiting, tmp_path, root):
    ckpt = waiting[0]
    ckpt.s["late"] = late = np.zeros(2)
    with warns("restored-late", "s/late"):
        keepstep.save(tmp_path / "new", {"same": ckpt, "above": [ckpt], "below": ckpt.s}[root])
    assert late.tolist() == [1, 1]


def test_after_expect_partial_no_file_is_held_and_a_late_object_still_gets_its_value(waiting, path):
    ckpt, status = waiting
    assert held_under(path)
    status.expect_partial()
    assert held_under(path) == []
    keepstep.delete(path)
    ckpt.s["late"] = np.zeros(2)
    status.assert_consumed()
    assert ckpt.s["late"].tolist() == [1, 1]


@pytest.mark.parametrize("deleted", [True, False])
def test_large_unwanted_values_are_read_from_their_file_while_it_lasts(path, monkeypatch, deleted):
    monkeypatch.setattr("keepstep.restoring.fetch._MOST_COPIED", 8)
    ckpt = Checkpoint()
    ckpt.restore(Checkpoint(late=np.ones(2)).write(path)).expect_partial()
    if deleted:
        keepstep.delete(path)
        with warns("pending-values-lost", "expect_partial", "late"):
            ckpt.late = np.zeros(2)
    else:
        ckpt.late = np.zeros(2)
    assert (ckpt.late.tolist(), held_under(path)) == ([float(not deleted)] * 2, [])


def test_after_close_nothing_is_held_delivered_or_saved_again(waiting, path, tmp_path):
    ckpt, status = waiting
    status.close()
    assert (held_under(path), installed_hooks()) == ([], [])
    assert (status.restored, status.pending) == (["s/w"], ["s/late"])
    assert list(keepstep.load(ckpt.write(tmp_path / "new"))["s"]) == ["w"]
    ckpt.s["late"] = np.zeros(2)
    assert status.missing == ["s/late"]


@ignoring("unclaimed-values")
def test_two_managers_can_carry_pending_values_at_once(waiting, tmp_path):
    managers = [CheckpointManager(waiting[0], tmp_path / n, 1, blocking=n == "a") for n in "ab"]
    for step in range(20):
        for manager in managers:
            manager.save(step)
    for manager in managers:
        assert keepstep.load(manager.directory)["s"]["late"].tolist() == [1, 1]


def test_another_librarys_patch_outlives_ours():
    class Layer:
        def call(self):
            return ["original"]

    def ours(original, self):
        return [*original(self), "ours"]

    with patching.patched(patching.Patch(Layer, "call", ours)):
        wrapped = Layer.call
        Layer.call = lambda self: [*wrapped(self), "theirs"]
        assert Layer().call() == ["original", "ours", "theirs"]
        assert installed_hooks() == ["Layer.call"]
    assert (Layer().call(), installed_hooks()) == (["original", "theirs"], [])
    Layer.call = wrapped  # They take theirs off, and the next of ours clears up.
    assert installed_hooks() == ["Layer.call"]
    with patching.patched(patching.Patch(Layer, "call", ours)):
        assert Layer().call() == ["original", "ours"]
    assert (Layer().call(), installed_hooks()) == (["original"], [])


@pytest.mark.parametrize("source", ["npz", "safetensors", "save"])
def test_a_file_without_a_counter_leaves_the_counter_alone(tmp_path, source):
    path = tmp_path / f"pretrained.{source}"
    if source == "npz":
        np.savez(path, w=np.ones(2))
    else:
        options = CheckpointOptions("keepstep" if source == "save" else source)
        keepstep.save(path, {"w": np.ones(2)}, options=options)
    ckpt = Checkpoint(w=np.zeros(2))
    first, _ = ckpt.save(tmp_path / "ckpt"), ckpt.save(tmp_path / "ckpt")
    ckpt.restore(path)
    assert os.path.basename(ckpt.save(tmp_path / "ckpt")) == "ckpt-3"
    ckpt.restore(first)
    assert ckpt.save_counter == 1


@pytest.mark.slow
def test_hooks_that_are_still_in_place_at_the_exit_print_nothing(path):
    script = """
        import sys, keepstep, torch
        from flax import nnx
        tree = {"nnx": nnx.Linear(2, 2, rngs=nnx.Rngs(0)), "torch": torch.nn.Linear(2, 2)}
        ckpt = keepstep.Checkpoint(**tree)
        status = ckpt.restore(keepstep.save(sys.argv[1], tree | {"late": 1})).expect_partial()
    """
    assert run_python(script, path, preload=TORCH).stderr == ""
