"""State that is no array, and trees as Flax's and Orbax's own tools lay them out."""

import equinox as eqx
import flax.serialization
import grain
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import keepstep
from keepstep import Checkpoint, CheckpointManager
from tests.support.versions import needs


class Counting(nnx.Module):
    def __init__(self, start):
        self.data, self.variable = nnx.data(start), nnx.Variable(start)
        self.history, self.static = nnx.data([float(start)]), start
        self.activation, self.nothing = nnx.data(jax.nn.relu), nnx.data(None)

    def numbers(self):
        return int(self.data), int(self.variable.get_value()), float(self.history[0])


def with_arrays(start):
    """As a jitted step leaves it."""
    module = Counting(start)
    module.data, module.history = jnp.array(start), nnx.data([jnp.array(float(start))])
    module.variable.set_value(jnp.array(start))
    return module


@needs("flax", "0.12")
@pytest.mark.parametrize("saved", [Counting, with_arrays])
@pytest.mark.parametrize("live", [Counting, with_arrays])
def test_numbers_that_nnx_counts_as_state(saved, live, path):
    module = live(0)
    Checkpoint(module).restore(keepstep.save(path, saved(5))).assert_consumed()
    assert (module.numbers(), module.static) == ((5, 5, 5.0), 0)


@needs("flax", "0.12")
def test_a_checkpoint_without_those_numbers_leaves_them(path):
    module = Counting(1)
    Checkpoint(module).restore(keepstep.save(path, {"variable": {"value": 5}})).assert_consumed()
    assert module.numbers() == (1, 5, 1.0)


def network(seed):
    rngs = nnx.Rngs(seed)
    layers = nnx.Linear(2, 2, rngs=rngs), jax.nn.relu, nnx.Dropout(0.5, rngs=rngs)
    return nnx.Sequential(*layers, nnx.Linear(2, 2, rngs=rngs))


def as_orbax_has_it(tree):
    if isinstance(tree, dict):
        return {str(key): as_orbax_has_it(value) for key, value in tree.items()}
    return {"value": tree}


def pure(module):
    return nnx.to_pure_dict(nnx.state(module))


LAYOUTS = {
    "module": lambda module: module,
    "state": nnx.state,
    "pure": pure,
    "orbax": lambda module: as_orbax_has_it(pure(module)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_fits_the_module(layout, path):
    old, new = network(0), network(1)
    Checkpoint(new).restore(keepstep.save(path, LAYOUTS[layout](old))).assert_consumed()
    assert (new(jnp.ones((8, 2))) == old(jnp.ones((8, 2)))).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_loads_as_a_state(layout, path):
    keepstep.save(path, LAYOUTS[layout](network(0)))
    loaded = keepstep.load(path, like=nnx.state(network(1)))
    assert eqx.tree_equal(nnx.to_pure_dict(loaded), pure(network(0)))


def test_a_module_loads_as_a_pure_dict(path):
    loaded = keepstep.load(keepstep.save(path, network(0)), like=pure(network(1)))
    assert eqx.tree_equal(loaded, pure(network(0)))


def test_a_wrong_shape_in_a_box_is_still_a_mismatch(path):
    keepstep.save(path, {"w": {"value": jnp.ones(3)}})
    with pytest.raises(keepstep.MismatchError, match=r"w.*\[2\].*\[3\]"):
        keepstep.load(path, like={"w": jnp.ones(2)})


def test_weights_that_equinox_ties(path):
    def build(seed):
        pair = [eqx.nn.Linear(2, 2, key=key) for key in jax.random.split(jax.random.key(seed))]
        return eqx.nn.Shared(pair, lambda p: p[1].weight, lambda p: p[0].weight)

    ckpt = Checkpoint(model=build(1))
    ckpt.restore(Checkpoint(model=build(0)).write(path)).assert_consumed()
    for model in (ckpt.model, keepstep.load(path, like=build(1), select="model")):
        assert eqx.tree_equal(model(), build(0)())


def without_types(tree):
    """As Orbax gives it back with no target: an empty state is `None`."""
    if hasattr(tree, "_asdict"):
        return without_types(tree._asdict()) or None
    if isinstance(tree, dict):
        return {key: without_types(value) for key, value in tree.items()}
    return list(map(without_types, tree)) if isinstance(tree, tuple) else tree


@pytest.mark.parametrize("strip", [without_types, flax.serialization.to_state_dict, lambda s: s])
@pytest.mark.parametrize(
    "rule",
    [
        optax.sgd(0.1),
        optax.chain(optax.clip(1.0), optax.adamw(0.1)),
        optax.masked(optax.sgd(0.1, 0.9), {"a": True, "b": False}),
    ],
)
def test_empty_optax_states_keep_their_types(rule, strip, path):
    params = {"a": jnp.ones(2), "b": jnp.ones(2)}
    _, stepped = rule.update(params, rule.init(params), params)
    loaded = keepstep.load(keepstep.save(path, strip(stepped)), like=rule.init(params))
    assert eqx.tree_equal(loaded, stepped)


def test_load_casts_when_it_is_told_to(path):
    keepstep.save(path, [jnp.full(2, 1.5)])
    like = [jnp.zeros(2, jnp.bfloat16)]
    with pytest.raises(keepstep.MismatchError, match="cast=True"):
        keepstep.load(path, like=like)
    assert eqx.tree_equal(keepstep.load(path, like=like, cast=True), [like[0] + 1.5])
    with pytest.raises(ValueError, match="like="):
        keepstep.load(path, cast=True)


SOURCE = grain.MapDataset.range(40).shuffle(seed=1)
PIPELINES = {
    "batched": lambda: SOURCE.to_iter_dataset().batch(3).map(sum),
    "mixed": lambda: grain.experimental.WindowShuffleIterDataset(
        grain.IterDataset.mix([SOURCE.to_iter_dataset(), SOURCE.to_iter_dataset()]),
        window_size=5,
        seed=1,
    ),
    "loader": lambda: grain.DataLoader(
        data_source=list(range(40)),
        sampler=grain.samplers.IndexSampler(40, shuffle=True, num_epochs=2, seed=1),
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_grains_iterators_resume(name, run):
    old, new = iter(PIPELINES[name]()), iter(PIPELINES[name]())
    manager = CheckpointManager(Checkpoint(data=old), run)
    for _ in range(7):
        next(old)
        manager.save()
    CheckpointManager(Checkpoint(data=new), run).restore_or_initialize()
    assert list(new) == list(old) != []
