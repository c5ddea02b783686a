"""Any registered pytree is restored, however it flattens itself."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import tree_util
from jax.example_libraries import optimizers

import keepstep

STATIC = object()


class ScaledDict(dict):
    def __init__(self, scale, **items):
        super().__init__(items)
        self.scale = scale


class WithFunction(tuple):
    def __new__(cls, array, function):
        return super().__new__(cls, (array, function))


@dataclasses.dataclass
class Swapped:
    a: object
    b: object


@dataclasses.dataclass
class Renamed:
    a: object


class SameKeys:
    def __init__(self, *parts):
        self.parts = parts


Tagged = collections.namedtuple("Tagged", "array tag")

register, key = tree_util.register_pytree_node, tree_util.GetAttrKey("value")
register(ScaledDict, lambda d: ((d.scale, d["x"]), None), lambda _, c: ScaledDict(c[0], x=c[1]))
register(WithFunction, lambda t: (t[:1], t[1]), lambda aux, c: WithFunction(*c, aux))
register(Tagged, lambda t: (t[:1], t.tag), lambda aux, c: Tagged(*c, aux))
register(Swapped, lambda s: ((s.b, s.a), None), lambda _, c: Swapped(c[1], c[0]))
tree_util.register_pytree_with_keys(
    Renamed, lambda r: ([(key, r.a)], None), lambda _, c: Renamed(*c)
)
tree_util.register_pytree_with_keys(
    SameKeys, lambda s: ([(key, part) for part in s.parts], None), lambda _, c: SameKeys(*c)
)


def stepped(optimizer, x):
    init, update, _ = optimizer
    params = {"w": x, "layers": [(x + 1, x + 2), ()]}
    return update(0, params, init(params))


TREES = {
    "adam": lambda x: stepped(optimizers.adam(0.1), x),
    "sm3": lambda x: stepped(optimizers.sm3(0.1), x),
    "dict with more": lambda x: ScaledDict(x, x=x + 1),
    "tuple with a function": lambda x: WithFunction(x, len),
    "tagged": lambda x: Tagged(x, STATIC),
    "tagged by a string": lambda x: Tagged(x, "tag"),
    "swapped": lambda x: Swapped(x, x + 1),
    "renamed": Renamed,
    "same keys": lambda x: SameKeys(x, None, x + 1),
    "partial": lambda x: tree_util.Partial(jnp.add, x),
    "nested": lambda x: SameKeys(Renamed([Tagged(x, STATIC), ScaledDict(x + 1, x=x + 2)])),
}


@pytest.mark.parametrize("make", TREES.values(), ids=TREES)
def test_it_comes_back_with_its_leaves_and_its_structure(path, make):
    saved, ckpt = make(jnp.ones(2)), keepstep.Checkpoint(tree=make(jnp.full(2, 5.0)))
    like = {"tree": make(jnp.full(2, 7.0))}
    ckpt.restore(keepstep.Checkpoint(tree=saved).write(path)).assert_consumed()
    for found in (ckpt.tree, keepstep.load(path, like=like)["tree"]):
        assert jax.tree.structure(found) == jax.tree.structure(saved)
        assert jax.tree.all(jax.tree.map(np.array_equal, found, saved))


def test_a_view_that_a_module_holds_as_data_is_not_written_through(path):
    class Environment(nnx.Module):
        def __init__(self, at):
            self.observation = getattr(nnx, "data", lambda value: value)(prices[at : at + 2])

    prices = np.arange(6.0)
    live = Environment(0)
    keepstep.Checkpoint(env=live).restore(keepstep.save(path, {"env": Environment(4)}))
    assert (live.observation.tolist(), prices.tolist()) == ([4, 5], [0, 1, 2, 3, 4, 5])
