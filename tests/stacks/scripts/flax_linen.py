"""Flax linen with optax. The state and the key are values, which the loop replaces at each step."""

import sys

import jax
import numpy as np
import optax
from digest import print_digest
from flax import linen as nn
from flax.training.train_state import TrainState

import keepstep
from keepstep.policies import EverySteps


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dropout(0.2, deterministic=not train)(nn.relu(nn.Dense(8)(x)))
        return nn.Dense(1)(x)


@jax.jit
def train_step(state, key, x, y):
    key, dropout_key = jax.random.split(key)

    def loss_fn(params):
        prediction = state.apply_fn(params, x, train=True, rngs={"dropout": dropout_key})
        return optax.l2_loss(prediction, y).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), key, loss


def main(workdir):
    data_rng = np.random.default_rng(0)
    model, key = MLP(), jax.random.key(1)
    params = jax.jit(model.init, static_argnums=2)(jax.random.key(0), np.zeros((1, 4)), False)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.01))

    ckpt = keepstep.Checkpoint(
        state=state,
        key=key,  # tracked: key
        data_rng=data_rng,  # tracked: data_rng
        step=0,
    )
    manager = keepstep.CheckpointManager(ckpt, workdir, when=EverySteps(5))
    manager.restore_or_initialize()
    state = ckpt.state
    key = ckpt.key  # tracked: key

    for step in range(ckpt.step + 1, 25):
        x = data_rng.normal(size=(8, 4)).astype(np.float32)
        state, key, loss = train_step(state, key, x, x.sum(1, keepdims=True))
        ckpt.state = state  # tracked: state
        ckpt.key = key  # tracked: key
        ckpt.step = step
        manager.save(step, metrics={"loss": loss})
    print_digest(state.params)


if __name__ == "__main__":
    main(sys.argv[1])
