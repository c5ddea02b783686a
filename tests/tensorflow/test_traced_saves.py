"""A save inside `tf.function` happens at each call, and sees what the code before it has done."""

import numpy as np
import pytest
import tensorflow as tf

import keepstep
from keepstep import Checkpoint, CheckpointManager, Saver, UnsupportedError
from keepstep.policies import EverySteps
from tests.support.processes import TENSORFLOW, run_python

SAVES = {
    "write": lambda ckpt, run: ckpt.write(f"{run}/c"),
    "save": lambda ckpt, run: ckpt.save(file_prefix=f"{run}/c"),
    "in the background": lambda ckpt, run: ckpt.save(f"{run}/c", blocking=False),
    "Saver.save": lambda ckpt, run: Saver({"w": ckpt.w}).save(f"{run}/c"),
    "keepstep.save": lambda ckpt, run: keepstep.save(f"{run}/c", {"w": ckpt.w}),
}


def slowly(value):
    """The same value, after enough work that an op which does not wait for it comes first."""
    return value + 0 * tf.reduce_sum(tf.sort(tf.random.stateless_uniform([200_000], [0, 0])))


@pytest.mark.parametrize("call", SAVES)
def test_each_call_saves_between_the_assignments_around_it(call, run):
    ckpt = Checkpoint(w=tf.Variable(0.0))

    @tf.function
    def step(value):
        ckpt.w.assign(slowly(value))
        path = SAVES[call](ckpt, run)
        ckpt.w.assign(-1.0)
        return path

    for value in (1.0, 2.0, 3.0):
        path = step(tf.constant(value)).numpy().decode()
        ckpt.wait()
        assert keepstep.load(path)["w"] == value
    assert step.experimental_get_tracing_count() == 1
    assert ckpt.save_counter == (3 if call in ("save", "in the background") else 0)


def test_tensors_can_be_the_path_and_the_values(run):
    @tf.function
    def save(path, x):
        keepstep.save(path, {"x": [x * 2], "name": "text"})

    for name in "ab":
        save(tf.constant(f"{run}/{name}"), tf.constant(ord(name)))
        assert keepstep.load(run / name) == {"x": [2 * ord(name)], "name": "text"}


def test_a_whole_training_loop_in_one_function_resumes_exactly(tmp_path):
    def train(folder, steps):
        optimizer, weight = keepstep.optim.tensorflow.Adam(0.1), tf.Variable([1.0, 2.0])
        data = iter(tf.data.Dataset.range(100, output_type=tf.float32).shuffle(9, seed=0))
        ckpt = Checkpoint(weight=weight, optimizer=optimizer, data=data)

        @tf.function
        def loop():
            while optimizer.iterations < steps:
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum((weight - next(data)) ** 2)
                optimizer.minimize(loss, [weight], tape=tape)
                manager.save(optimizer.iterations, metrics={"loss": loss})

        with CheckpointManager(ckpt, tmp_path / folder, None, when=EverySteps(3)) as manager:
            manager.restore_or_initialize()
            loop()
        return weight.numpy().tolist(), len(manager.checkpoints), manager.resume_check.verdict

    train("broken", 8)
    assert train("broken", 10) == (*train("whole", 10)[:2], "exact")


def test_a_save_in_a_branch_happens_only_when_it_is_taken(path):
    ckpt = Checkpoint(w=tf.Variable(0.0))

    @tf.function
    def step():
        ckpt.w.assign_add(slowly(1.0))
        if ckpt.w == 2:
            ckpt.write(path)
        ckpt.w.assign_add(0.0)

    step()
    assert not path.exists()
    step(), step()
    assert keepstep.load(path) == {"w": 2}


def test_a_failed_save_fails_the_call(path):
    path.write_text("not a checkpoint")
    with pytest.raises(tf.errors.OpError, match=str(path)):
        tf.function(lambda: keepstep.save(path, np.ones(1)))()
    assert path.read_text() == "not a checkpoint"


def test_what_cannot_be_saved_is_refused_while_tracing(path):
    with pytest.raises(UnsupportedError, match="Cannot track 'lock'"):
        tf.function(lambda: Checkpoint(lock=object()).write(path)).get_concrete_function()
    with pytest.raises(UnsupportedError, match="jit_compile=True cannot save"):
        tf.function(lambda: Checkpoint(w=1).write(path), jit_compile=True)()


@pytest.mark.slow
def test_a_signal_ends_the_process_with_its_usual_status(run):
    script = """
        import signal, sys
        import tensorflow as tf
        import keepstep

        ckpt = keepstep.Checkpoint(step=tf.Variable(0))
        when = keepstep.policies.EverySteps(100)
        manager = keepstep.CheckpointManager(ckpt, sys.argv[1], when=when, signals=[signal.SIGTERM])
        step = tf.function(lambda: manager.save(ckpt.step.assign_add(1)))
        assert step() == ""
        signal.raise_signal(signal.SIGTERM)
        step()
    """
    run_python(script, run, status=143, preload=TENSORFLOW)
    assert keepstep.load(run) == {"step": 2}
