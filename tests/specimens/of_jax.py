import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx
from flax.core import freeze
from flax.training.train_state import TrainState

import keepstep
from tests.specimens import Run, specimen
from tests.support.versions import has

TX = optax.chain(
    optax.clip(1.0), optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0.01, 9))
)


def leaves(tree):
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return [jax.random.key_data(a) if "key" in str(a.dtype) else a for a in arrays]


def functional(state, step):
    ckpt = keepstep.Checkpoint(state=state)

    def advance(x, y):
        ckpt.state = step(ckpt.state, x, y)

    return Run(ckpt, advance, lambda: leaves(ckpt.state))


class Linen(linen.Module):
    width: int

    @linen.compact
    def __call__(self, x):
        hidden = linen.Dropout(0.3, deterministic=False)(linen.Dense(self.width)(x))
        return linen.Dense(2)(hidden)


class KeyedState(TrainState):
    key: jax.Array


@functools.partial(jax.jit, donate_argnums=0)
def linen_step(state, x, y):
    key, used = jax.random.split(state.key)

    def loss(params):
        return jnp.mean((state.apply_fn(params, x, rngs={"dropout": used}) - y) ** 2)

    return state.apply_gradients(grads=jax.grad(loss)(state.params), key=key)


@functools.cache
def linen_apply(width):
    return Linen(width).apply


def linen_state(seed, width):
    params = freeze(Linen(width).init(jax.random.key(seed), jnp.zeros((1, 3))))
    key = jax.random.key(seed + 100)
    return KeyedState.create(apply_fn=linen_apply(width), params=params, tx=TX, key=key)


@specimen
def flax_linen(seed, width):
    return functional(linen_state(seed, width), linen_step)


class Equinox(eqx.Module):
    layers: list
    norm: eqx.nn.BatchNorm
    label: str = eqx.field(static=True, default="net")

    def __init__(self, key, width):
        first, second = jax.random.split(key)
        self.norm = eqx.nn.BatchNorm(3, "batch", mode="ema")
        self.layers = [
            eqx.nn.Linear(3, width, key=first),
            jax.nn.relu,
            eqx.nn.MLP(width, 2, 3, 1, key=second),
        ]

    def __call__(self, x, state):
        x, state = self.norm(x, state)
        for layer in self.layers:
            x = layer(x)
        return x, state


@eqx.filter_jit
def equinox_step(run, x, y):
    def loss(model):
        out, state = jax.vmap(model, (0, None), (0, None), "batch")(x, run["state"])
        return jnp.mean((out - y) ** 2), state

    grads, state = eqx.filter_grad(loss, has_aux=True)(run["model"])
    updates, slots = TX.update(grads, run["slots"])
    return {"model": eqx.apply_updates(run["model"], updates), "state": state, "slots": slots}


def equinox_state(seed, width):
    model, state = eqx.nn.make_with_state(Equinox)(jax.random.key(seed), width)
    return {
        "model": model,
        "state": state,
        "slots": TX.init(eqx.filter(model, eqx.is_inexact_array)),
    }


@specimen
def equinox(seed, width):
    return functional(equinox_state(seed, width), equinox_step)


class Nnx(nnx.Module):
    def __init__(self, seed, width):
        rngs = nnx.Rngs(seed)
        blocks = [nnx.Linear(3, width, rngs=rngs), nnx.BatchNorm(width, rngs=rngs)]
        self.blocks = nnx.List(blocks) if has("flax", "0.12") else blocks
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.head = nnx.Linear(width, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(self.blocks[1](self.blocks[0](x))))


@nnx.jit
def nnx_step(model, optimizer, x, y):
    grads = nnx.grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
    optimizer.update(*((model, grads) if has("flax", "0.11") else (grads,)))


@specimen
def flax_nnx(seed, width):
    model = Nnx(seed, width)
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    ckpt = keepstep.Checkpoint(model=model, optimizer=optimizer)
    step = functools.partial(nnx_step, model, optimizer)
    return Run(ckpt, step, lambda: leaves(nnx.state((model, optimizer))))
