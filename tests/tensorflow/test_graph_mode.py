import contextlib

import pytest
import tensorflow as tf
import tf_keras

import keepstep
from tests.support.warns import warns

v1 = tf.compat.v1


def build(make_optimizer=v1.train.AdamOptimizer, resource=True):
    with v1.variable_scope("", use_resource=resource):
        start = tf.constant([1.0, 2.0])
        weights = [v1.Variable(start, name=name) for name in "ab"]
        step, optimizer = v1.train.get_or_create_global_step(), make_optimizer(0.1)
        loss = tf.reduce_sum(weights[0] ** 2 + 3 * weights[1] ** 3)
        pairs = list(zip(tf.gradients(loss, weights), weights, strict=True))
        train = tf.group(optimizer.apply_gradients(pairs), v1.assign_add(step, 1))
    return keepstep.Checkpoint(weights=weights, optimizer=optimizer, step=step), train


@pytest.mark.parametrize("by_default", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        (v1.train.AdamOptimizer, True),
        (v1.train.AdamOptimizer, False),
        (tf_keras.optimizers.legacy.Adam, True),
    ],
)
def test_a_run_goes_on_in_one_new_graph_after_another(run, by_default, kind):
    def leg(folder, steps):
        with tf.Graph().as_default() as graph, contextlib.closing(v1.Session()) as session:
            ckpt, train = build(*kind)
            graph.finalize()
            given = {} if by_default else {"session": session}
            manager = keepstep.CheckpointManager(ckpt, folder, max_to_keep=2)
            with session.as_default() if by_default else contextlib.nullcontext():
                ckpt.restore(manager.latest_checkpoint).initialize_or_restore(**given)
                for _ in range(steps):
                    session.run(train)
                manager.save(**given)
                ckpt.write(run / "again", **given)
            values = session.run(ckpt.weights)
            return session.run(ckpt.step), ckpt.save_counter, [v.tobytes() for v in values]

    legs = [leg(run / "a", 10) for _ in range(3)]
    assert [found[:2] for found in legs] == [(10, 1), (20, 2), (30, 3)]
    assert legs[-1][2] == leg(run / "b", 30)[2]


def test_restored_values_wait_for_a_session_and_outlast_the_initializers(path):
    with tf.Graph().as_default(), contextlib.closing(v1.Session()) as session:
        ckpt, train = build()
        with pytest.raises(
            keepstep.UnsupportedError, match="only in a session of its graph. Pass session="
        ):
            ckpt.write(path)
        with pytest.raises(keepstep.UnsupportedError, match="Call initialize_or_restore"):
            ckpt.write(path, session=session)
        session.run(v1.global_variables_initializer())
        session.run(train)
        saver = keepstep.Saver([ckpt.step])
        saver.save(path, session=session)

        status = saver.restore(path)
        session.run(v1.global_variables_initializer())
        with pytest.raises(ValueError, match="Pass session="):
            status.run_restore_ops()
        status.run_restore_ops(session)
        assert session.run(ckpt.step) == 1

        session.run(train)
        saver.restore(path)
        with warns("restored-late", "global_step"):
            saver.save(path, session=session)
        assert session.run(ckpt.step) == 1
