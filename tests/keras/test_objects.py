import contextlib
import copy
import os
import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest

import keepstep
from tests.specimens import CATALOGUE, of_keras
from tests.support.compare import assert_same
from tests.support.processes import ROOT
from tests.support.versions import has
from tests.support.warns import warns

X = np.ones((2, 3), "float32")
STOCK = [
    cls
    for name, cls in sorted(vars(keras.optimizers).items())
    if isinstance(cls, type)
    and name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer", "OptimizerMap")
    and (name != "Muon" or has("keras", "3.12"))  # Before, it cannot step on TensorFlow.
]


def step(optimizer, weights):
    optimizer.apply([weight.value * weight.value + 1 for weight in weights], weights)
    return [weight.numpy() for weight in weights]


@pytest.mark.parametrize("cls", STOCK, ids=lambda cls: cls.__name__)
def test_every_optimizers_slots_follow_their_weights_into_an_unbuilt_one(path, cls):
    def build():
        weights = [keras.Variable(np.full((2, 2), start, "float32")) for start in (1, -3)]
        return keepstep.Checkpoint(
            weights=weights, optimizer=cls(0.1, gradient_accumulation_steps=2)
        )

    saved, fresh = build(), build()
    for _ in range(3):
        step(saved.optimizer, saved.weights)
    status = fresh.restore(saved.write(path))
    for _ in range(3):
        found = step(fresh.optimizer, fresh.weights[::-1])[::-1]
        assert_same(found, step(saved.optimizer, saved.weights))
    status.assert_consumed()


def test_paths_have_no_generated_names(path):
    keepstep.save(path, CATALOGUE["keras3_subclassed"](0, 4).train(0, 1).ckpt)
    with keepstep.load_checkpoint(path) as reader:
        keys = set(reader.keys())
    assert {
        "model/blocks/0/kernel",
        "model/dropout/seed_generator/state",
        "model/parts/scale/0/part-0",
        "model/optimizer/iterations",
        "model/optimizer/state/model/head/bias/momentums",
    } <= keys
    assert not [key for key in keys if "dense" in key or "variable" in key]


@pytest.mark.parametrize("symbolic", [False, True])
def test_the_first_call_of_an_unbuilt_model_has_the_saved_weights(path, symbolic):
    model, fresh = of_keras.Subclassed(), of_keras.Subclassed(seed=1)
    expected = keras.ops.convert_to_numpy(model(X))
    status = keepstep.Checkpoint(fresh).restore(keepstep.save(path, model))
    with pytest.raises(AssertionError, match="head/kernel"):
        status.assert_consumed()
    if symbolic:
        fresh(keras.Input((3,)))
    assert_same(keras.ops.convert_to_numpy(fresh(X)), expected)
    status.assert_consumed()


if keras.backend.backend() == "torch":

    def test_a_torch_module_inside_keeps_its_buffers_and_slots(path):
        import torch

        def build():
            layer = keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(3))
            return keepstep.Checkpoint(layer=layer, optimizer=keras.optimizers.Adam(0.1))

        saved, fresh = build(), build()
        saved.layer(torch.rand(4, 3), training=True)
        step(saved.optimizer, saved.layer.weights)
        status = fresh.restore(saved.write(path))
        for ckpt in (saved, fresh):
            step(ckpt.optimizer, ckpt.layer.weights)
        assert_same(dict(fresh.layer.module.state_dict()), dict(saved.layer.module.state_dict()))
        status.assert_consumed()


def test_a_model_with_pending_values_can_be_copied_and_pickled(path):
    model, fresh = (keras.Sequential([keras.layers.Dense(2)]) for _ in range(2))
    model(X)
    keepstep.Checkpoint(fresh).restore(keepstep.save(path, model))
    for twin in (copy.deepcopy(fresh), pickle.loads(pickle.dumps(fresh))):
        twin(X)
        assert not np.array_equal(twin.get_weights()[0], model.get_weights()[0])
    fresh(X)
    assert_same(fresh.get_weights(), model.get_weights())


def test_metrics_and_seed_generators_go_on(path):
    def make(seed):
        seeds, rng = keras.random.SeedGenerator(seed), keepstep.RandomState()
        return keepstep.Checkpoint(
            auc=keras.metrics.AUC(), f1=keras.metrics.F1Score(), seeds=seeds, rng=rng
        )

    def advance(ckpt):
        for metric in (ckpt.auc, ckpt.f1):
            metric.update_state(
                np.eye(3, dtype="float32"), keras.random.uniform((3, 3), seed=ckpt.seeds)
            )
        found = ckpt.auc.result(), ckpt.f1.result(), keras.random.normal((2,))
        return list(map(keras.ops.convert_to_numpy, found))

    saved, fresh = make(1), make(2)
    advance(saved)
    saved.write(path)
    expected = advance(saved)
    status = fresh.restore(path)
    assert_same(advance(fresh), expected)
    status.assert_consumed()


def test_variables_are_saved_and_made_by_their_paths(path):
    def build():
        layers = [keras.layers.Dense(2, name="dense"), keras.layers.Dropout(0.5)]
        model = keras.Sequential(layers, name="net")
        model(X)
        return model

    model, optimizer = build(), keras.optimizers.Adam(0.1, name="adam")
    step(optimizer, model.weights)
    saver = keepstep.Saver(model.weights + keepstep.get_optimizer_variables(optimizer))
    saver.save(path)
    assert {"net/dense/kernel", "adam/iteration"} <= keepstep.load(path).keys()
    with keepstep.restore_variables_on_create(path):
        assert_same(build().get_weights(), model.get_weights())
        with pytest.raises(keepstep.NotFoundError, match="other not found in checkpoint"):
            keras.Variable(1.0, name="other")
    expected = step(optimizer, model.weights)
    saver.restore(path)
    assert_same(step(optimizer, model.weights), expected)


def test_a_count_that_this_backend_cannot_hold_is_a_mismatch(path):
    count = keras.Variable(0, dtype="int32", trainable=False)
    keepstep.Checkpoint(count=count).restore(keepstep.save(path, {"count": np.array(7)}))
    with pytest.raises(keepstep.MismatchError, match="do not fit into the int32"):
        keepstep.Checkpoint(count=count).restore(keepstep.save(path, {"count": np.array(2**40)}))
    assert count.numpy() == 7


EXCHANGE = "KEEPSTEP_TEST_EXCHANGE"
if EXCHANGE in os.environ:

    def test_checkpoints_of_the_other_backends_restore_here():
        exchange(os.environ[EXCHANGE])

else:

    @pytest.mark.slow
    @pytest.mark.timeout(900)
    def test_all_holds_on_the_other_backends_and_they_read_each_others_checkpoints(tmp_path):
        tests = ["tests/keras", "tests/test_conformance.py", "-k", "keras3 or not test_conformance"]
        exchange(tmp_path)
        for backend in ("jax", "torch"):
            environment = os.environ | {"KERAS_BACKEND": backend, EXCHANGE: str(tmp_path)}
            command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
            done = subprocess.run(
                command, env=environment, cwd=ROOT, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stdout
        assert len(exchange(tmp_path)) == 3


def exchange(folder):
    """Leave a checkpoint and its values in a folder, and restore each one that is there."""
    run = CATALOGUE["keras3_subclassed"](0, 4).train(0, 2)
    run.ckpt.write(
        f"{folder}/{keras.backend.backend()}",
        metadata={"values": [v.tolist() for v in run.values()]},
    )
    found = keepstep.list_checkpoints(folder)
    assert found
    for path in found:
        fresh = CATALOGUE["keras3_subclassed"](1, 4)
        status = fresh.ckpt.restore(path)
        fresh.build()
        fresh.ckpt.model.optimizer.build(fresh.ckpt.model.trainable_variables)
        with keepstep.load_checkpoint(path) as reader:
            assert [value.tolist() for value in fresh.values()] == reader.metadata["values"]
        status.assert_consumed()
    return found


@pytest.mark.parametrize("is_built", [True, False])
def test_a_variable_that_only_the_optimizer_holds_is_restored(path, is_built):
    def build(value):
        layer, scale = keras.layers.Dense(1), keras.Variable(float(value))
        layer.build((1, 1))
        optimizer = keras.optimizers.Adam(0.1)
        return keepstep.Checkpoint(layer=layer, optimizer=optimizer), [*layer.weights, scale]

    def step(ckpt, weights):
        ckpt.optimizer.apply([keras.ops.ones(weight.shape) for weight in weights], weights)
        return [weight.numpy().tolist() for weight in weights]

    old, new = build(1), build(2)
    step(*old)
    if is_built:
        new[0].optimizer.build(new[1])
    status = new[0].restore(old[0].write(path))
    late = warns("untracked-parameter")
    with contextlib.nullcontext() if is_built else late:
        assert step(*new) == step(*old)
    status.assert_consumed()
