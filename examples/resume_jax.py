"""A Flax model with optax, dropout and donation, killed and resumed."""

import functools

import jax
import optax
from flax import linen
from flax.training.train_state import TrainState
from kill_and_resume import digits, prove

import keepstep


class Net(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Dropout(0.2, deterministic=False)(linen.relu(linen.Dense(32)(x)))
        return linen.Dense(10)(x)


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, key, images, labels):
    key, pick, drop = jax.random.split(key, 3)
    rows = jax.random.choice(pick, len(images), (32,), replace=False)

    def loss(params):
        logits = state.apply_fn(params, images[rows], rngs={"dropout": drop})
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[rows]).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params)), key


def train(folder, tick):
    images, labels = digits()
    params, adam = (
        Net().init(jax.random.key(0), images),
        optax.adam(optax.cosine_decay_schedule(0.01, 60)),
    )
    state = TrainState.create(apply_fn=Net().apply, params=params, tx=adam)
    ckpt = keepstep.Checkpoint(state=state, key=jax.random.key(1))
    with keepstep.CheckpointManager(ckpt, folder, when=keepstep.policies.EverySteps(10)) as manager:
        manager.restore_or_initialize()
        while ckpt.state.step < 60:
            ckpt.state, ckpt.key = train_step(ckpt.state, ckpt.key, images, labels)
            manager.save(ckpt.state.step)
            tick(int(ckpt.state.step))
    return jax.tree.leaves(ckpt.state)


if __name__ == "__main__":
    prove(train, kill_at=33)
