"""What TensorFlow's spellings do where its own classes are no reference."""

import copy
import pickle
import threading
import time

import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from flax import nnx
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

import keepstep
from keepstep import Checkpoint, CheckpointManager, Saver

STEPS = {
    "tf.Variable": lambda: tf.Variable(3, dtype=tf.int64),
    "a float tf.Variable": lambda: tf.Variable(3.0),
    "tf.Tensor": lambda: tf.constant([3]),
    "keras.Variable": lambda: keras.Variable(3, dtype="int32"),
    "torch.Tensor": lambda: torch.tensor(3),
    "the step of PyTorch's Adam": lambda: torch.tensor(3.0),
    "jax.Array": lambda: jnp.array(3),
    "nnx.Variable": lambda: nnx.Variable(jnp.array(3)),
    "numpy": lambda: np.array([3]),
}


@pytest.mark.parametrize("kind", STEPS)
def test_any_variable_or_tensor_is_a_step(kind, run):
    step, w = STEPS[kind](), np.ones(2)
    assert CheckpointManager(Checkpoint(w=w), run).save(step).endswith("ckpt-3")
    assert Saver({"w": w}).save(f"{run}/flat", global_step=step).endswith("flat-3")


@pytest.mark.parametrize(
    "step", [3.0, "3", np.array([1, 2]), torch.tensor(2.5), jnp.array(jnp.nan)]
)
def test_what_is_no_whole_number_is_no_step(step, run):
    with pytest.raises(TypeError, match="step must be a whole number"):
        CheckpointManager(Checkpoint(), run).save(step)


def test_a_step_in_a_session(run):
    with tf.Graph().as_default():
        step, session = tf.Variable(4), tf.compat.v1.Session()
        session.run(step.initializer)
        ckpt = Checkpoint(step=step)
        manager = CheckpointManager(ckpt, run, step_counter=step, checkpoint_interval=2)
        with pytest.raises(TypeError, match="Cannot read step.*session="):
            manager.save(step)
        assert manager.save(step, session=session).endswith("ckpt-4")
        assert manager.save(step, session=session) is None
        assert Saver([step]).save(f"{run}/flat", step, session=session).endswith("flat-4")
        session.close()


def test_the_counter_is_still_a_plain_number(run):
    ckpt = Checkpoint()
    ckpt.save_counter += 4
    ckpt.n = ckpt.save_counter
    path = ckpt.save(f"{run}/c", metadata={"n": ckpt.save_counter})
    assert keepstep.load(path) == keepstep.load_checkpoint(ckpt_dir_or_file=path).metadata
    assert pickle.loads(pickle.dumps(ckpt)).save_counter.numpy() == 5


def test_both_names_of_one_argument_are_refused(path):
    with pytest.raises(TypeError, match="path= or file_prefix=, not both"):
        Checkpoint().write(path=path, file_prefix=path)


@pytest.mark.parametrize("lib", [tf.train, keepstep])
def test_an_asynchronous_save_is_written_in_the_background(lib, run):
    threads = []
    manager = CheckpointManager(
        Checkpoint(w=np.ones(2)), run, on_save=lambda _: threads.append(threading.get_ident())
    )
    manager.save(options=lib.CheckpointOptions(enable_async=True))
    manager.save()
    manager.sync()
    assert [thread == threading.get_ident() for thread in threads] == [False, True]


@pytest.mark.parametrize("lib", [tf.train, keepstep])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("experimental_write_callbacks", [lambda: None]),
        ("experimental_skip_slot_variables", True),
        ("experimental_sharding_callback", tf.train.experimental.ShardByTaskPolicy()),
    ],
)
def test_other_options_are_refused_by_name(lib, name, value, path):
    with pytest.raises(keepstep.UnsupportedError, match=rf"CheckpointOptions\({name}="):
        Checkpoint().write(path, lib.CheckpointOptions(**{name: value}))


def test_another_jobs_device_is_refused(path):
    options = tf.train.CheckpointOptions(experimental_io_device="/job:worker/task:1")
    with pytest.raises(keepstep.UnsupportedError, match="experimental_io_device"):
        Checkpoint().write(path, options)


def test_options_in_the_wrong_place_are_refused(run):
    with pytest.raises(TypeError, match="keepstep.CheckpointOptions"):
        keepstep.save(run, {}, options=tf.train.CheckpointOptions())
    with pytest.raises(TypeError, match="keepstep.CheckpointOptions"):
        Checkpoint().write(run, False)
    with pytest.raises(ValueError, match="Give the other CheckpointOptions to the"):
        CheckpointManager(Checkpoint(), run).save(options=keepstep.CheckpointOptions("tensorflow"))


@pytest.mark.parametrize("counter", [None, 0, Checkpoint().save_counter, jnp.array(0)])
def test_a_counter_that_could_never_move_is_refused(counter, run):
    with pytest.raises(ValueError, match="step_counter=lambda"):
        CheckpointManager(Checkpoint(), run, step_counter=counter, checkpoint_interval=2)


def test_a_function_can_count_and_force_overrides_the_interval(run):
    ckpt = Checkpoint(step=0)
    manager = CheckpointManager(ckpt, run, step_counter=lambda: ckpt.step, checkpoint_interval=2)
    saved = []
    for ckpt.step in range(4):
        saved.append(manager.save() is not None)
    assert saved == [True, False, True, False]
    assert manager.save(force=True)
    with pytest.raises(ValueError, match="not both"):
        CheckpointManager(ckpt, run, when=keepstep.policies.EverySteps(2), checkpoint_interval=2)


def test_what_was_kept_for_its_hour_outlives_a_restart(run, monkeypatch):
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])
    for _ in range(3):
        now[0] += 1
        manager = CheckpointManager(Checkpoint(n=0), run, 1, keep_checkpoint_every_n_hours=1)
        manager.restore_or_initialize()
        for _ in range(3):
            now[0] += 31 * 60
            manager.save()
    assert [path[-1] for path in manager.checkpoints] == list("24689")


class Gain(ResourceVariable):
    pass


MAKERS = {
    "tf.Variable": lambda: tf.Variable(0.0, name="gain"),
    "ResourceVariable": lambda: ResourceVariable(0.0, name="gain"),
    "a subclass": lambda: Gain(0.0, name="gain"),
    "TensorFlow 1's": lambda: tf.compat.v1.Variable(0.0, name="gain"),
    "get_variable": lambda: tf.compat.v1.get_variable("gain", ()),
}


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("traced", [False, True])
def test_variables_get_their_values_however_they_are_made(kind, traced, path):
    Saver([tf.Variable(7.0, name="gain")]).save(path)
    made = []

    def use():
        if not made:
            made.append(MAKERS[kind]())
        return made[0] + 0

    with keepstep.restore_variables_on_create(path):
        assert (tf.function(use, autograph=False) if traced else use)() == 7
    assert ResourceVariable(0.0, name="gain").numpy() == 0


def test_a_copy_keeps_the_value_that_it_was_copied_with(path):
    Saver([tf.Variable(7.0, name="gain")]).save(path)
    gain = tf.Variable(1.0, name="gain")
    with keepstep.restore_variables_on_create(path):
        assert copy.deepcopy(gain).numpy() == 1


def test_the_later_restore_wins_for_all_kinds_of_state(run):
    def build(value):
        model = torch.nn.Linear(1, 1)
        torch.nn.init.constant_(model.weight, value)
        sgd = torch.optim.SGD(model.parameters(), value, momentum=0.5)
        model(torch.full((1,), value)).backward()
        sgd.step()
        return Checkpoint(model=model, sgd=sgd, rng=np.random.default_rng(int(value)), step=value)

    old, new = (Checkpoint(part=build(v)).write(f"{run}/{v}") for v in (1.0, 2.0))
    waiting, live, expected = Checkpoint(), build(3.0), build(2.0)
    status = waiting.restore(old)
    Checkpoint(part=live).restore(new)
    waiting.part = live
    status.assert_consumed()
    assert (live.step, live.sgd.param_groups[0]["lr"]) == (2, 2)
    assert live.model.weight == expected.model.weight
    assert live.sgd.state[live.model.weight]["momentum_buffer"] == 2
    assert live.rng.random() == expected.rng.random()
