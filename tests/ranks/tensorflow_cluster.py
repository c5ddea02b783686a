"""What the tasks of a TensorFlow cluster do. Run as `-m MODULE FUNCTION FOLDER [ARGUMENTS]`.

The function's result is printed as JSON. Any warning from keepstep is an error.
"""

import json
import os
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import keepstep
from keepstep import Checkpoint, CheckpointManager, CheckpointOptions, policies
from keepstep.integrations.keras import CheckpointManagerCallback

CONFIG = json.loads(os.environ["TF_CONFIG"])
TASKS = [
    (job, i) for job in ("chief", "worker") for i in range(len(CONFIG["cluster"].get(job, ())))
]
TASK = CONFIG["task"]["type"], CONFIG["task"]["index"]
RANK = TASKS.index(TASK) if TASK in TASKS else None


def on_read(aggregation, dtype="float32"):
    return tf.Variable(
        0,
        dtype=dtype,
        trainable=False,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=getattr(tf.VariableAggregation, aggregation),
    )


def count_replicas(strategy):
    """Run an all-reduce, whose result is wrong if it pairs with another worker's other one."""
    return float(strategy.reduce("SUM", strategy.run(lambda: tf.ones(())), None))


def train(strategy, folder, steps, stop_at="", how=""):
    """A loop with all kinds of state. At step `stop_at`, the last worker gets a signal."""
    with strategy.scope():
        weight, optimizer = tf.Variable([1.0, 2.0]), keepstep.optim.tensorflow.Adam(0.1)
        seen, metric = on_read("SUM", "int64"), keras.metrics.Sum()
    data = iter(tf.data.Dataset.range(1000).shard(len(TASKS), RANK).shuffle(9, seed=0))
    rng, own = tf.random.Generator.from_seed(RANK), keepstep.PerRank(0)
    ckpt = Checkpoint(weight=weight, optimizer=optimizer, seen=seen, metric=metric)
    ckpt.data, ckpt.rng, ckpt.own, ckpt.step = data, rng, own, 0

    @tf.function
    def step(number, noise):
        def on_replica():
            seen.assign_add(number)
            metric.update_state(1.0)
            optimizer.minimize(
                lambda: (weight - noise - tf.cast(number, tf.float32)) ** 2, [weight]
            )

        strategy.run(on_replica)

    options = {"when": policies.EverySteps(4), "signals": [signal.SIGTERM]}
    with CheckpointManager(ckpt, folder, 2, blocking=how != "background", **options) as manager:
        manager.restore_or_initialize()
        while ckpt.step < int(steps):
            step(next(data), rng.normal(()))
            own.value += RANK + 1
            ckpt.step += 1
            if str(ckpt.step) == stop_at and TASKS[-1] == TASK:
                signal.raise_signal(signal.SIGTERM)
            manager.save(ckpt.step)
    state = [weight.numpy().tolist(), int(seen.read_value()), float(metric.result()), own.value]
    return {"state": state, "verdict": manager.resume_check.verdict}


def reduced_values(strategy, folder):
    def start():
        with strategy.scope():
            return Checkpoint(total=on_read("SUM"), mean=on_read("MEAN"))

    old, new = start(), start()
    strategy.run(lambda: (old.total.assign(1.0 + RANK), old.mean.assign(1.0 + RANK)))
    new.restore(old.write(folder))
    return [float(new.total.read_value()), float(new.mean.read_value())]


def timed_saves(strategy, folder):
    with strategy.scope():
        metric = on_read("SUM")
    strategy.run(lambda: metric.assign(100.0))
    # Only the first worker's clock ever says that a save is due.
    when = policies.EveryMinutes(1e-9 if RANK == 0 else 1e9)
    sums, saved = set(), []
    with CheckpointManager(Checkpoint(metric=metric), folder, None, when=when) as manager:
        for step in range(12):
            sums.add(count_replicas(strategy))
            time.sleep(0.02 * (step % len(TASKS) == RANK))
            if manager.save(step):
                saved.append(step)
    return {"sums": list(sums), "saved": saved}


def failures(strategy, folder):
    """Make one worker fail in several ways. Return each error's class, and then show health."""
    with strategy.scope():
        first, second = on_read("SUM"), on_read("SUM")
        normalized = tf_keras.Sequential([tf_keras.layers.BatchNormalization(input_shape=(1,))])
    is_odd, live = RANK == 1, Checkpoint(w=tf.Variable([0.0] * (1 + RANK % 2)))
    good = Checkpoint(w=tf.Variable([1.0])).write(folder / "good")
    calls = [
        lambda: Checkpoint(first=first, other=object() if is_odd else 1).write(folder / "a"),
        lambda: keepstep.save(folder / "b", {"xy"[is_odd]: first, "yx"[is_odd]: second}),
        lambda: Checkpoint(first=first).write(folder / "c", CheckpointOptions(local=True)),
        lambda: keepstep.save_snapshot(folder / "d", normalized, (tf.ones((2, 1)),)),
        lambda: live.restore(good),
        lambda: Checkpoint(w=1).write(folder / f"own-{RANK}"),
    ]
    errors = []
    for call in calls:
        try:
            errors.append(repr(call()))
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}")
    if RANK == 0:
        keepstep.save(folder / "alone", live, options=CheckpointOptions(local=True))
    return errors, float(live.w[0]), count_replicas(strategy)


def death(strategy, folder, victim, fate):
    ckpt = Checkpoint(step=1)
    manager = CheckpointManager(ckpt, folder, options=CheckpointOptions(timeout=3))
    manager.save(1)
    count_replicas(strategy)
    if int(victim) == RANK:
        signal.raise_signal(signal.Signals[fate])
    try:
        manager.save(2)
    except (TimeoutError, ConnectionError):
        print(json.dumps("raised"), flush=True)
        os._exit(0)  # TensorFlow would wait for the other worker.


def shared_keys(strategy, _):
    """All workers overwrite one key while they read it. Return how often it seemed unset."""
    store = keepstep.job.all_ranks(None).key_value_store
    large = {f"large/{RANK}": bytes([RANK]) * (2 << 20)}
    assert store.get(["unset"]) == [b""]
    store.put({"shared": b"\xff", **large})
    writer = threading.Thread(target=lambda: [store.put({"shared": b"\xfe"}) for _ in range(200)])
    writer.start()
    unset = sum(store.get(["shared"]) == [b""] for _ in range(400))
    writer.join()
    count_replicas(strategy)
    found = [set(value) for value in store.get([f"large/{r}" for r in range(len(TASKS))])]
    count_replicas(strategy)
    return unset, found == [{rank} for rank in range(len(TASKS))]


def fit(strategy, folder, epochs):
    tf_keras.utils.set_random_seed(0)
    with strategy.scope():
        layers = tf_keras.layers
        model = tf_keras.Sequential(
            [layers.Dense(2, input_shape=(8,)), layers.BatchNormalization()]
        )
        model.compile(keepstep.optim.tensorflow.Adam(0.1), "mse")
    data = tf.data.Dataset.from_tensor_slices((np.eye(8), np.eye(8)[:, :2])).batch(4)
    callback = CheckpointManagerCallback(model, folder)
    given = {"epochs": int(epochs), "initial_epoch": callback.initial_epoch, "verbose": 0}
    model.fit(data, callbacks=[callback], **given)
    return np.hstack([array.ravel() for array in model.get_weights()]).tolist()


def loop(strategy, folder, epochs):
    """A `Run` over a distributed dataset."""
    with strategy.scope():
        total = on_read("SUM", "int64")
    data = strategy.experimental_distribute_dataset(tf.data.Dataset.range(12).batch(4))
    run = keepstep.Run(folder, total=total)
    for _ in run.epochs(int(epochs)):
        for batch in run.batches(data):
            strategy.run(lambda x: total.assign_add(tf.reduce_sum(x)), (batch,))
    return run.step, int(total.read_value())


def traced_saves(strategy, folder):
    with strategy.scope():
        total = on_read("SUM")
    manager = CheckpointManager(Checkpoint(total=total), folder, None)

    @tf.function
    def step():
        strategy.run(lambda: total.assign_add(1.0))
        return manager.save()

    return [float(keepstep.load(step().numpy().decode())["total"]) for _ in range(3)]


def serve():
    job, index = TASK
    tf.distribute.Server(CONFIG["cluster"], job, index, "grpc").join()


def coordinate(folder):
    """Train on parameter servers with two shards, and resume with three shards and with none."""
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    partitioners = tf.distribute.experimental.partitioners

    def start(count, make):
        partitioner = partitioners.FixedShardsPartitioner(count) if count else None
        strategy = tf.distribute.ParameterServerStrategy(resolver, partitioner)
        coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        with strategy.scope():
            layers = [tf_keras.layers.Embedding(7, 3, input_length=1), tf_keras.layers.Dense(2)]
            ckpt = Checkpoint(model=tf_keras.Sequential(layers), optimizer=make(0.1))
        assert len(getattr(layers[0].embeddings, "variables", ())) == count

        def on_worker():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((ckpt.model(tf.constant([[0], [6], [3]])) - 1) ** 2)
            ckpt.optimizer.minimize(loss, ckpt.model.trainable_variables, tape=tape)

        traced = tf.function(lambda: strategy.run(on_worker))

        def step():
            coordinator.schedule(traced)
            coordinator.join()
            return np.hstack([w.numpy().ravel() for w in (layers[0].embeddings, layers[1].kernel)])

        return ckpt, step

    worst = 0.0
    for make in keepstep.optim.tensorflow.Adam, tf_keras.optimizers.Adam:
        old, step = start(2, make)
        step()
        path, expected = old.write(folder / make.__module__), step()
        for count in (3, 0):
            new, step = start(count, make)
            status = new.restore(path)
            worst = max(worst, float(np.abs(step() - expected).max()))
            status.assert_consumed()
    return worst


if __name__ == "__main__":
    warnings.simplefilter("error", keepstep.KeepstepWarning)
    name, folder, *arguments = sys.argv[1:]
    if name != "coordinate":
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        print(json.dumps(globals()[name](strategy, Path(folder), *arguments)))
    elif TASK[0] != "chief":
        serve()
    else:
        print(json.dumps(coordinate(Path(folder))), flush=True)
        os._exit(0)  # The coordinators' threads would keep the process alive.
