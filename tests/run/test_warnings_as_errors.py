"""A warning that a filter makes an error is raised only once a save or a restore is recorded."""

import warnings

import numpy as np
import pytest

import keepstep
from keepstep import KeepstepWarning
from tests.support import codes


@pytest.mark.parametrize("blocking", [True, False])
def test_the_save_is_counted(run, blocking):
    def save():
        ckpt.save(run / "ckpt", blocking=blocking)
        ckpt.wait()

    ckpt = keepstep.Checkpoint(weights=np.ones(2))
    save()
    ckpt.weights[:] = np.nan
    with pytest.raises(KeepstepWarning, match=codes.pattern("not-finite")):
        save()
    save()
    assert ckpt.save_counter == len(keepstep.list_checkpoints(run)) == 3


def test_a_save_that_is_interrupted_after_its_commit_is_counted(run):
    def interrupt(report):
        raise KeyboardInterrupt

    ckpt = keepstep.Checkpoint(step=1)
    with pytest.raises(KeyboardInterrupt):
        keepstep.CheckpointManager(ckpt, run, on_save=interrupt).save()
    assert ckpt.save_counter == 1


def test_a_manager_does_not_save_the_same_multiple_again(run):
    ckpt = keepstep.Checkpoint(weights=np.ones(2))
    manager = keepstep.CheckpointManager(ckpt, run, when=keepstep.policies.EverySteps(10))
    manager.save(10)
    ckpt.weights[:] = np.nan
    with pytest.raises(KeepstepWarning, match=codes.pattern("not-finite")):
        manager.save(20)
    assert manager.save(21) is None


@pytest.mark.parametrize("blocking", [True, False])
def test_a_preempted_run_still_exits_as_one(run, blocking):
    ckpt = keepstep.Checkpoint(weights=np.ones(2))
    manager = keepstep.CheckpointManager(ckpt, run, blocking=blocking)
    manager.save(1)
    ckpt.weights[:] = np.nan
    manager.preempt()
    with warnings.catch_warnings(record=True) as shown, pytest.raises(SystemExit) as leaving:
        manager.save(2)
    assert leaving.value.code == 143
    assert shown[0].message.code == "not-finite"


def test_the_restored_objects_continue_their_run(run):
    first = keepstep.CheckpointManager(keepstep.Checkpoint(seen={"a": 1}), run)
    first.save(1)
    ckpt = keepstep.Checkpoint(seen={"b": 2})
    manager = keepstep.CheckpointManager(ckpt, run)
    with pytest.raises(KeepstepWarning, match=codes.pattern("keys-removed")):
        manager.restore_or_initialize()
    assert (ckpt.seen, ckpt.save_counter, manager.run_id) == ({"a": 1}, 1, first.run_id)
