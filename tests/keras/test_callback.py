import os
import signal

import numpy as np
import pytest

import keepstep
from keepstep.integrations.keras import CheckpointManagerCallback, build_checkpoint_callback
from tests.keras.fitting import Killed, X, Y, assert_same_run, kill_at, model_of, state_of
from tests.support.compare import assert_same
from tests.support.files import data_files, entries, flip, names
from tests.support.warns import ignoring, warns

pytestmark = pytest.mark.slow
IN_ORDER = {"batch_size": 8, "shuffle": False, "verbose": 0}


def contents(path):
    with keepstep.load_checkpoint(path) as reader:
        return {key: reader.get_tensor(key) for key in sorted(reader.keys())}, reader.metadata


@pytest.mark.parametrize("method", ["call", "__call__"])
@ignoring("unclaimed-values")
def test_an_unbuilt_model_resumes_at_the_saved_epoch_and_ends_as_an_unbroken_run(K, run, method):
    model = model_of(K, method=method)
    callback, epoch = build_checkpoint_callback(model, (X, Y), run, save_period=5, ckpt_path="")
    assert epoch == 0
    model.fit(X, Y, epochs=10, callbacks=[callback], **IN_ORDER)
    assert entries(run / "save") == ["ckpt-10", "ckpt-5"]

    os.rename(run / "save/ckpt-10", run / "ckpt-99")  # The name does not give the epoch.
    resumed = model_of(K, seed=1, method=method)
    callback, epoch = build_checkpoint_callback(resumed, (X, Y), run / "b", 5, run / "ckpt-99")
    assert (epoch, int(resumed.optimizer.iterations.numpy())) == (10, 30)
    assert_same(resumed.get_weights(), model.get_weights())
    assert_same(contents(callback.manager.save()), contents(run / "ckpt-99"))
    assert contents(run / "ckpt-99")[1] == {"epoch": 10, "batch": 0}

    resumed.fit(X, Y, epochs=20, initial_epoch=epoch, callbacks=[callback], **IN_ORDER)
    unbroken = model_of(K, method=method)
    unbroken.fit(X, Y, epochs=20, **IN_ORDER)
    assert_same_run(resumed, unbroken)
    assert build_checkpoint_callback(model_of(K), None, run / "b", 5, "")[1] == 20


def noisy(batch, rng):
    return batch[0] + rng.normal(size=batch[0].shape).astype("float32"), batch[1]


@pytest.mark.parametrize(("stop", "per_call"), [((2, None), 1), ((1, 3), 1), ((1, 4), 2)])
def test_a_shuffled_augmented_feed_resumes_exactly_also_within_an_epoch(K, run, stop, per_call):
    def fit(folder, seed, *more):
        model = model_of(K, seed, steps_per_execution=per_call)
        callback = CheckpointManagerCallback(model, folder, every_n_batches=per_call)
        feed = callback.feed(X, Y, batch_size=4, augment=noisy)
        return model, model.fit(**feed, epochs=3, verbose=0, callbacks=[callback, *more]).history

    unbroken, expected = fit(run / "a", 0)
    with pytest.raises(Killed):
        fit(run / "b", 0, kill_at(K, *stop))
    assert names([keepstep.latest_checkpoint(run / "b")]) == [
        f"ckpt-{stop[0] * 6 + (stop[1] or 0)}"
    ]
    resumed, history = fit(run / "b", 1)
    assert_same_run(resumed, unbroken)
    assert history == {name: values[stop[0] :] for name, values in expected.items()}


def test_a_resume_names_the_dropout_of_tf_keras_that_has_no_generator(run):
    import tf_keras

    def fit(epochs, **arguments):
        model = model_of(tf_keras)
        callback = CheckpointManagerCallback(model, run, **arguments)
        model.fit(X, Y, epochs=epochs, callbacks=[callback], **IN_ORDER)

    with warns("untracked-rng", paths=["rng"]):
        fit(1)
    with warns("untracked-rng", "train_function"), warns("untracked-rng", "dropout"):
        fit(2)
    fit(3, harmless="fit/generators")
    fit(4, harmless="rng")


def test_a_feed_gives_each_sample_once_an_epoch_in_a_new_order(K, run):
    seen = []
    model = model_of(K)
    callback = CheckpointManagerCallback(model, run)
    callback.feed(
        np.arange(22), batch_size=4, augment=lambda batch, _: seen.append(batch[0]) or batch
    )
    seen.clear()
    for position in range(12):
        callback._feed[position]
    first, second = np.concatenate(seen[:6]), np.concatenate(seen[6:])
    assert sorted(first) == sorted(second) == list(range(22))
    assert list(first) != list(second)
    with pytest.raises(ValueError, match=r"one length.*\[3, 22\]"):
        callback.feed(X, Y[:3])
    with pytest.raises(ValueError, match="sample_weight needs y"):
        callback.feed(X, sample_weight=Y)
    with pytest.raises(ValueError, match="steps_per_execution=4 would run past"):
        CheckpointManagerCallback(model_of(K, steps_per_execution=4), run).feed(X, batch_size=4)


def test_a_signal_saves_within_the_epoch_and_fit_resumes_without_being_told_where(K, run):
    def fit(folder, seed, *more):
        model = model_of(K, seed)
        callback = CheckpointManagerCallback(model, folder, 5, signals=[signal.SIGTERM])
        try:
            return model, model.fit(X, Y, epochs=3, callbacks=[*more, callback], **IN_ORDER).history
        finally:
            callback.manager.close()

    class Preempt(K.callbacks.Callback):
        count = 0

        def on_train_batch_begin(self, batch, logs=None):
            self.count += 1
            if self.count == 6:  # The last batch of the second epoch.
                signal.raise_signal(signal.SIGTERM)

    unbroken, expected = fit(run / "a", 0)
    with pytest.raises(SystemExit, match="143"):
        fit(run / "b", 0, Preempt())
    assert contents(run / "b/ckpt-2")[1] == {"epoch": 1, "batch": 3}
    resumed, history = fit(run / "b", 1, counter := Preempt())
    assert counter.count == 3
    assert_same_run(resumed, unbroken)
    assert history["mae"] == expected["mae"][1:]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_the_other_callbacks_go_on_counting(K, run):
    def fit(folder, seed, *more):
        model = model_of(K, seed)
        callbacks = [
            CheckpointManagerCallback(model, folder / "save", period=3),
            K.callbacks.EarlyStopping("loss", 10, patience=6, restore_best_weights=True),
            K.callbacks.ReduceLROnPlateau("loss", 0.5, 2, min_delta=10, cooldown=2),
            K.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) * 0.9),
            K.callbacks.CSVLogger(f"{folder}.csv", append=True),
            K.callbacks.TensorBoard(folder / "board"),
        ]
        try:
            return model, model.fit(
                X, Y, epochs=20, callbacks=[*callbacks, *more], **IN_ORDER
            ).history
        except Killed:
            for callback in callbacks[-2:]:  # They hold files open.
                callback.on_train_end()
            raise

    run.mkdir()
    unbroken, expected = fit(run / "a", 0)
    assert 3 < len(expected["loss"]) < 20
    with pytest.raises(Killed):
        fit(run / "b", 0, kill_at(K, 4))
    resumed, history = fit(run / "b", 1)
    assert history == {name: values[3:] for name, values in expected.items()}
    assert_same_run(resumed, unbroken)  # Both end on the best weights, from the first epoch.
    assert names(keepstep.list_checkpoints(run / "b/save")) == ["ckpt-3", "ckpt-6", "ckpt-7"]


def test_the_last_epoch_is_saved_once_with_the_training_weights_and_not_their_average(K, run):
    model, seen = model_of(K, optimizer=K.optimizers.Adam(0.1, use_ema=True)), []
    watch = K.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(model.get_weights()))
    swap = [K.callbacks.SwapEMAWeights(swap_on_epoch=True)] if K.__name__ == "keras" else []
    callback = CheckpointManagerCallback(model, run, period=2)
    model.fit(X, Y, epochs=3, callbacks=[watch, *swap, callback], **IN_ORDER)
    assert names(callback.manager.checkpoints) == ["ckpt-2", "ckpt-3"]
    assert not np.array_equal(model.get_weights()[0], seen[-1][0])
    callback.restore().assert_consumed()
    assert_same(model.get_weights(), seen[-1])

    model.fit(X, Y, epochs=4, callbacks=[callback], **IN_ORDER)
    assert callback.manager.checkpoint.save_counter == 3
    model = model_of(K)
    quiet = CheckpointManagerCallback(model, run / "b", 2, save_on_train_end=False)
    model.fit(X, Y, epochs=3, callbacks=[quiet], **IN_ORDER)
    assert names(quiet.manager.checkpoints) == ["ckpt-2"]


def test_weights_and_epoch_fall_back_together_past_damage(K, run):
    model, seen = model_of(K), []
    watch = K.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(state_of(model)))
    best = keepstep.policies.Best("loss", "max")
    callback = CheckpointManagerCallback(model, run, max_to_keep=2, keep=best, blocking=False)
    model.fit(X, Y, epochs=4, callbacks=[callback, watch], **IN_ORDER)
    assert names(callback.manager.checkpoints)[-2:] == ["ckpt-3", "ckpt-4"]
    assert callback.manager.best_checkpoint is not None
    flip(data_files(run / "ckpt-4")[0], 20)
    model.set_weights([weight + 1 for weight in model.get_weights()])  # Or they could stand in.
    with warns("damaged-checkpoint", "ckpt-3"):
        assert CheckpointManagerCallback(model, run).initial_epoch == 3
    assert_same(state_of(model), seen[2])


def test_what_is_no_model_or_no_period_is_refused(K, run):
    with pytest.raises(TypeError, match="needs a model of keras or tf_keras, not a dict"):
        CheckpointManagerCallback({}, run)
    with pytest.raises(ValueError, match="period must be at least 1"):
        CheckpointManagerCallback(model_of(K), run, 0)
    assert isinstance(CheckpointManagerCallback(model_of(K), run), K.callbacks.Callback)


def test_a_second_fit_continues_the_run_and_a_stray_costs_it_nothing(K, run):
    callback = CheckpointManagerCallback(model := model_of(K), run, max_to_keep=1)
    for epochs in (2, 3):
        model.fit(X, Y, epochs=epochs, initial_epoch=epochs - 2, callbacks=[callback], **IN_ORDER)
    assert entries(run) == ["ckpt-3"]
    with warns("not-resumed"):
        keepstep.CheckpointManager(keepstep.Checkpoint(step=1), run, 1).save(1)
    again = CheckpointManagerCallback(model_of(K, seed=1), run)
    with pytest.raises(keepstep.KeepstepError, match="more than one run"):
        again.restore()
    again.restore(run_id=callback.manager.run_id)
    assert again.initial_epoch == 3
