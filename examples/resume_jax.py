"""A JAX network with optax, dropout and donation, killed and resumed."""

import functools

import jax
import optax
from kill_and_resume import digits, prove

import keepstep

adam = optax.adam(optax.cosine_decay_schedule(0.01, 60))


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, images, labels):
    key, pick, drop = jax.random.split(state["key"], 3)
    rows = jax.random.choice(pick, len(images), (32,), replace=False)

    def loss(params):
        hidden = jax.nn.relu(images[rows] @ params[0]) * jax.random.bernoulli(drop, 0.8, (32, 32))
        logits = hidden @ params[1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[rows]).mean()

    updates, slots = adam.update(jax.grad(loss)(state["params"]), state["slots"])
    return {"params": optax.apply_updates(state["params"], updates), "slots": slots, "key": key}


def train(folder, tick):
    images, labels = digits()
    params = [0.1 * jax.random.normal(jax.random.key(0), shape) for shape in ((64, 32), (32, 10))]
    state = {"params": params, "slots": adam.init(params), "key": jax.random.key(1)}
    ckpt = keepstep.Checkpoint(state=state, step=0)
    with keepstep.CheckpointManager(ckpt, folder, when=keepstep.policies.EverySteps(10)) as manager:
        manager.restore_or_initialize()
        while ckpt.step < 60:
            ckpt.state = train_step(ckpt.state, images, labels)
            ckpt.step += 1
            manager.save(ckpt.step)
            tick(ckpt.step)
    return ckpt.state["params"]


if __name__ == "__main__":
    prove(train, kill_at=33)
