"""Run identity in a folder where another library has saved, whose checkpoints have no id."""

import numpy as np
import pytest
import tensorflow as tf
from flax import serialization
from safetensors.numpy import save_file

import keepstep
from keepstep import Checkpoint, CheckpointManager, Mirror
from tests.support.command import keepstep_command
from tests.support.files import names, snapshot


def _as_safetensors(run, step):
    run.mkdir(exist_ok=True)
    save_file({"w": np.full(2, float(step))}, path := run / f"ckpt-{step}.safetensors")
    return str(path)


def _as_flax(run, step):
    """Its names have another prefix than a manager's."""
    run.mkdir(exist_ok=True)
    path = run / f"checkpoint_{step}"
    path.write_bytes(serialization.to_bytes({"w": np.full(2, float(step))}))
    return str(path)


def _as_tensorflow(run, step):
    ckpt = tf.train.Checkpoint(w=tf.Variable(np.full(2, float(step))))
    return tf.train.CheckpointManager(ckpt, str(run), None).save(step)


@pytest.fixture(params=[_as_safetensors, _as_flax, _as_tensorflow])
def write(request):
    return request.param


def manager_for(run, **settings):
    return CheckpointManager(Checkpoint(w=np.zeros(2)), run, 2, **settings)


def save(manager, step, value):
    manager.checkpoint.w[:] = value
    return manager.save(step)


def resumed_value(run, run_id=None, **settings):
    with manager_for(run, **settings) as manager:
        manager.restore_or_initialize(run_id=run_id)
    return manager.checkpoint.w[0]


@pytest.mark.parametrize("steps", [(10, 20, 30), (None, None, None)])
def test_a_restart_does_not_take_a_stray_that_is_behind(run, write, steps):
    real, stray = write(run, 1000), manager_for(run)
    for step in steps:
        save(stray, step, -1)
    stray.rollback()
    save(stray, steps[-1], -1)
    before = snapshot(run)
    for read in (resumed_value, keepstep.latest_checkpoint, keepstep.load):
        with pytest.raises(keepstep.KeepstepError, match=f"{stray.run_id}.*1000.*run_id="):
            read(run)
    assert list(keepstep.checkpoints_iterator(run, timeout=0)) == [real]
    assert snapshot(run) == before
    keepstep_command("rm", run, "--run", stray.run_id)
    assert resumed_value(run) == 1000


def test_nor_one_that_started_before_its_volume_was_mounted(run):
    early = manager_for(run)
    assert early.restore_or_initialize() is None
    _as_tensorflow(run, 1000)
    save(early, 10, -1)
    with pytest.raises(keepstep.KeepstepError, match="ckpt-1000"):
        resumed_value(run)


def test_the_choice_of_the_new_run_is_remembered(run, write):
    write(run, 1000)
    save(new := manager_for(run), 10, 10)
    assert resumed_value(run, new.run_id) == resumed_value(run) == 10
    (resumed := manager_for(run)).restore_or_initialize()
    save(resumed, 11, 11)
    assert resumed_value(run) == 11


@pytest.mark.parametrize("step", [501, None])
@pytest.mark.parametrize("has_stray", [False, True])
def test_a_restore_by_path_continues_the_other_librarys_run(run, write, step, has_stray):
    older, _ = write(run, 500), write(run, 1000)
    if has_stray:
        save(manager_for(run), 10, -1)
    manager = manager_for(run)
    manager.checkpoint.restore(older)
    save(manager, step, 501)
    assert resumed_value(run) == 501


def test_a_new_run_that_is_ahead_is_taken(run, write):
    write(run, 1000)
    save(manager_for(run), 1001, 1001)
    assert resumed_value(run) == 1001


def test_a_runs_own_exports_do_not_stop_its_restart(run):
    manager = manager_for(run)
    manager.restore_or_initialize()
    _as_flax(run, 500)
    save(manager, 1, 1)
    _as_flax(run, 1500)
    assert resumed_value(run) == 1


def test_leftovers_on_the_local_disk_do_not_count_against_the_mirrors_run(run, path, write):
    write(run, 1000)
    with manager_for(run, mirror=Mirror(path)) as manager:
        save(manager, 10, 10)
    assert names(keepstep.list_checkpoints(path)) == ["ckpt-10"]
    assert resumed_value(run, mirror=Mirror(path)) == 10
