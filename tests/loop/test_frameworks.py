"""A `Run` resumes loops in JAX, Keras and TensorFlow from each save."""

from functools import partial

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import tensorflow as tf
from flax import linen, nnx
from flax.training.train_state import TrainState

from tests.loop.support import assert_resumes_from_each_save

DATA = np.random.default_rng(0).normal(size=(6, 3)).astype("f")


class State(TrainState):
    key: jax.Array


NET, ADAM = linen.Dense(1), optax.MultiSteps(optax.adam(0.1), 2).gradient_transformation()


@jax.jit
def update(state, batch):
    def loss_of(params):
        noise = jax.random.normal(jax.random.fold_in(state.key, state.step), batch.shape)
        return jnp.mean(NET.apply(params, batch + noise) ** 2)

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


def flax_linen(new_run):
    params = NET.init(jax.random.key(0), DATA)
    state = State.create(apply_fn=NET.apply, params=params, tx=ADAM, key=jax.random.key(1))
    run = new_run(state=state, key=jax.random.PRNGKey(2))
    run.key, first = jax.random.split(run.key)
    for _ in run.epochs(2):
        run.key, outer = jax.random.split(run.key)
        key, inner = jax.random.split(run.state.key)
        run.state = run.state.replace(key=key)
        order = jax.random.permutation(outer, 6)[jax.random.permutation(inner, 6)]
        for indices in run.batches(order.reshape(3, 2)):
            run.state, loss = update(run.state, DATA[indices] + jax.random.normal(first))
            run.log(loss=loss)
    return run


def bare_optax_state(new_run):
    params, adam = {"w": jnp.ones(3)}, optax.adam(0.1)

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, batch):
        updates, state = adam.update(jax.grad(lambda p: (batch @ p["w"]).sum() ** 2)(params), state)
        return optax.apply_updates(params, updates), state

    run = new_run(params=params, state=adam.init(params), temperature=jnp.float32(1))
    for _ in run.epochs(2):
        run.temperature = temperature = run.temperature / 2
        for batch in run.batches(DATA.reshape(3, 2, 3)):
            run.params, run.state = step(run.params, run.state, batch * temperature)
    return run


def flax_nnx(new_run):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    run = new_run(model=model, optimizer=optimizer, rngs=rngs)
    for _ in run.epochs(2):
        for batch in run.batches(jax.random.permutation(rngs(), DATA).reshape(3, 2, 3)):
            optimizer.update(model, nnx.grad(lambda m, x: m(x).sum())(model, batch))
    return run


def keras_on_tensorflow(new_run):
    keras.utils.set_random_seed(0)
    layers = [keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dropout(0.5)]
    model, optimizer = keras.Sequential(layers), keras.optimizers.Adam(0.1)
    dataset = tf.data.Dataset.from_tensor_slices(DATA).shuffle(6, seed=1).batch(2)
    rng = tf.random.Generator.from_seed(3)
    run = new_run(model=model, optimizer=optimizer, rng=rng)
    for _ in run.epochs(2):
        noise = rng.normal((3,))
        optimizer.learning_rate.assign(optimizer.learning_rate * 0.5)
        for batch in run.batches(dataset):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(batch + noise, training=True) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            run.log(loss=loss, rate=optimizer.learning_rate)
    # In a finished run, no step has built the optimizer and fetched its saved state.
    if not optimizer.built:
        optimizer.build(model.trainable_weights)
    run.manager.checkpoint.write(f"{run.manager.directory}-end")
    return run


def tensorflow_function(new_run):
    weights, rng = tf.Variable(tf.ones(3)), tf.random.Generator.from_seed(3)
    step = tf.function(lambda: weights.assign_sub(weights * rng.normal((3,))))
    run = new_run(weights=weights, rng=rng)
    for _ in run.steps(4):
        run.log(first=step()[0])
    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    "script", [flax_linen, bare_optax_state, flax_nnx, keras_on_tensorflow, tensorflow_function]
)
def test_a_script_resumes_from_each_save(script, tmp_path):
    assert_resumes_from_each_save(script, tmp_path)
