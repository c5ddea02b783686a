"""A classifier with dropout, trained with Flax linen and optax."""

import jax
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState

import keepstep

num_steps, batch_size = 60, 16

data_rng = np.random.default_rng(0)
labels = data_rng.integers(4, size=256)
points = data_rng.normal(np.eye(4)[labels], 0.3).astype(np.float32)


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Dropout(0.2, deterministic=not train)(nn.relu(nn.Dense(32)(x)))
        return nn.Dense(4)(x)


@jax.jit
def train_step(state, key, x, y):
    key, dropout_key = jax.random.split(key)

    def loss_fn(params):
        logits = state.apply_fn(params, x, train=True, rngs={"dropout": dropout_key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), key, loss


model = MLP()
key, init_key = jax.random.split(jax.random.key(0))
tx = optax.adamw(optax.cosine_decay_schedule(0.02, num_steps))
state = TrainState.create(apply_fn=model.apply, params=model.init(init_key, points[:1]), tx=tx)
run = keepstep.Run("runs/flax", state=state, key=key, data_rng=data_rng)

for step in run.steps(num_steps):
    rows = data_rng.integers(len(points), size=batch_size)
    run.state, run.key, loss = train_step(run.state, run.key, points[rows], labels[rows])
    if step % 10 == 0:
        print(f"step {step}: loss {loss:.4f}")

predictions = model.apply(run.state.params, points).argmax(-1)
print(f"final accuracy {(predictions == labels).mean():.4f}")
