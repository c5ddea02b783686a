"""Strategies on two logical CPUs, which have to be set up before TensorFlow starts."""

import contextlib
import itertools
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import keepstep

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
DEVICES = ["CPU:0", "CPU:1"]
STRATEGIES = [
    tf.distribute.MirroredStrategy(DEVICES),
    tf.distribute.experimental.CentralStorageStrategy(DEVICES, "CPU:0"),
]
LEGACY = [tf_keras.optimizers.legacy.Adam, keepstep.optim.tensorflow.Adam]
OPTIMIZERS = [*LEGACY, tf_keras.optimizers.Adam, keras.optimizers.Adam]


def build(strategy, make, start):
    with strategy.scope():
        weight = (
            keras.Variable([start, 2.0])
            if make is keras.optimizers.Adam
            else tf.Variable([start, 2.0])
        )
        on_read = {"synchronization": tf.VariableSynchronization.ON_READ, "trainable": False}
        seen = tf.Variable(int(start), aggregation=tf.VariableAggregation.SUM, **on_read)
        ckpt = keepstep.Checkpoint(weight=weight, optimizer=make(0.1), seen=seen)

    def on_replica():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        seen.assign_add(replica + 1)
        ckpt.optimizer.apply_gradients([(tf.square(weight) + tf.cast(replica, "float32"), weight)])

    def values():
        listed = ckpt.optimizer.variables
        variables = [weight, *(listed() if callable(listed) else listed)]
        raw = [v.value if isinstance(v, keras.Variable) else v for v in variables]
        parts = [strategy.experimental_local_results(variable) for variable in raw]
        return [
            [(type(v).__name__, p.device, p.numpy().tobytes()) for p in some]
            for v, some in zip(raw, parts, strict=True)
        ], seen.numpy()

    return ckpt, tf.function(lambda: strategy.run(on_replica)), values


for strategy, make in itertools.product(STRATEGIES, OPTIMIZERS):
    if make not in LEGACY and strategy is STRATEGIES[1]:
        continue  # Only legacy optimizers train under this one.
    saved, step, values = build(strategy, make, 1.0)
    step()
    total = saved.seen.numpy()
    path = saved.write(sys.argv[1])
    assert keepstep.load(path)["seen"] == total
    step()
    for scope in (strategy.scope, contextlib.nullcontext):
        fresh, fresh_step, fresh_values = build(strategy, make, 5.0)
        with scope():
            status = fresh.restore(path)
        assert fresh.seen.numpy() == total
        fresh_step()
        assert fresh_values() == values(), (strategy, make, fresh_values(), values())
        status.assert_consumed()


def trained(strategy, library, name, arguments, traced):
    """Each copy of the weights and slots, after steps with dense and sparse gradients."""
    with strategy.scope():
        weights = [tf.Variable([1.0, 2.0]), tf.Variable([[1.0], [2.0], [3.0]])]
    optimizer = getattr(library, name)(0.1, **arguments)

    def on_replica():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        loss = lambda: (weights[0] * tf.gather(weights[1], [replica, 0])) ** 2  # noqa: E731
        optimizer.minimize(loss, weights)

    step = (
        tf.function(lambda: strategy.run(on_replica))
        if traced
        else lambda: strategy.run(on_replica)
    )
    step(), step()
    copies = strategy.experimental_local_results
    return [part for v in (*weights, *optimizer.variables()) for part in copies(v)]


RULES = [("Adam", {}), ("SGD", {"momentum": 0.5}), ("RMSprop", {})]
CASES = [(s, rule, t) for s in STRATEGIES for rule in RULES for t in (False, True)]
for strategy, rule, traced in (*CASES, (STRATEGIES[0], ("SGD", {"global_clipnorm": 1}), True)):
    libraries = keepstep.optim.tensorflow, tf_keras.optimizers.legacy
    for ours, theirs in zip(
        *(trained(strategy, one, *rule, traced) for one in libraries), strict=True
    ):
        assert ours.device == theirs.device
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-5)

with pytest.raises(keepstep.UnsupportedError, match="Save after strategy.run"):
    tf.function(lambda: STRATEGIES[0].run(lambda: saved.write(path)), autograph=False)()

with tf.Graph().as_default():
    in_graph = tf.distribute.MirroredStrategy(DEVICES)
    with in_graph.scope():
        mirrored, sgd = tf.Variable(4.0), keepstep.optim.tensorflow.SGD(1.0)
    update = in_graph.group(in_graph.run(lambda: sgd.apply_gradients([(1.0, mirrored)])))
    with tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(device_count={"CPU": 2})) as session:
        session.run(tf.compat.v1.global_variables_initializer())
        sgd.lr = 0.25
        session.run(update)
        assert session.run([mirrored.values, sgd.lr.values]) == [(3.5, 3.5), (0.25, 0.25)]

with STRATEGIES[0].scope():
    named = tf.Variable(3.0, name="named")
keepstep.Saver([named]).save(path)
with keepstep.restore_variables_on_create(path), STRATEGIES[0].scope():
    assert np.all([part.numpy() == 3 for part in tf.Variable(0.0, name="named").values])
print("restored")
