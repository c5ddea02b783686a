import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, struct

import keepstep
from tests.specimens import batch, of_jax
from tests.support.compare import assert_same


def described(tree):
    """All that decides whether a jitted function is compiled again, and the bits."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    kinds = [(jax.typeof(array), array.committed, array.sharding) for array in arrays]
    return structure, kinds, [np.asarray(leaf).tobytes() for leaf in of_jax.leaves(arrays)]


@pytest.mark.slow
@pytest.mark.parametrize("abstract", [False, True])
def test_a_train_state_loads_like_a_fresh_or_abstract_one_and_is_not_compiled_again(path, abstract):
    state = of_jax.linen_state(0, 4)
    for number in range(3):
        state = of_jax.linen_step(state, *batch(number))
    keepstep.save(path, state)
    like = (
        jax.eval_shape(lambda: of_jax.linen_state(1, 4)) if abstract else of_jax.linen_state(1, 4)
    )
    before = described(like)
    loaded = keepstep.load(path, like=like)
    assert described(loaded) == described(state)
    assert described(like) == before
    compiled = of_jax.linen_step._cache_size()
    assert described(of_jax.linen_step(loaded, *batch(3))) == described(
        of_jax.linen_step(state, *batch(3))
    )
    assert of_jax.linen_step._cache_size() == compiled


def test_equinox_keeps_its_functions_and_static_fields(path):
    state = of_jax.equinox_state(0, 4)
    loaded = keepstep.load(keepstep.save(path, state), like=of_jax.equinox_state(1, 4))
    assert described(loaded) == described(state)
    assert loaded["model"].layers[1] is jax.nn.relu
    plain = keepstep.load(path)
    assert_same(plain["model"]["layers"][0]["weight"], np.asarray(state["model"].layers[0].weight))


def test_an_abstract_nnx_model_is_materialised_and_its_state_works_alone(path):
    model = of_jax.Nnx(0, 4)
    abstract = nnx.eval_shape(lambda: of_jax.Nnx(1, 4))
    keepstep.Checkpoint(abstract).restore(keepstep.save(path, model)).assert_consumed()
    assert described(nnx.state(abstract)) == described(nnx.state(model))
    other = of_jax.Nnx(1, 4)
    before = described(nnx.state(other))
    assert described(nnx.state(keepstep.load(path, like=other))) == described(nnx.state(model))
    assert described(keepstep.load(path, like=nnx.state(other))) == described(nnx.state(model))
    assert described(nnx.state(other)) == before


def test_a_part_that_an_nnx_module_gains_later_gets_its_value(path):
    model, fresh = of_jax.Nnx(0, 4), of_jax.Nnx(1, 4)
    model.extra = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    status = keepstep.Checkpoint(fresh).restore(keepstep.save(path, model))
    assert status.pending == ["extra/kernel", "extra/bias"]
    fresh.extra = nnx.Linear(2, 2, rngs=nnx.Rngs(1))
    assert described(nnx.state(fresh)) == described(nnx.state(model))
    status.assert_consumed()


def test_keys_weak_types_and_small_dtypes_survive_with_and_without_an_example(path):
    def tree(seed):
        keys = {
            kind: jax.random.split(jax.random.key(seed, impl=kind))
            for kind in ("rbg", "threefry2x32")
        }
        small = [jnp.full(3, seed, dtype) for dtype in ("bfloat16", "float8_e4m3fn", "int4", bool)]
        return {
            **keys,
            "weak": jnp.asarray(seed + 0.5),
            "small": small,
            "raw": jax.random.PRNGKey(seed),
        }

    keepstep.save(path, tree(1))
    assert described(keepstep.load(path, framework=None)) == described(tree(1))
    assert described(keepstep.load(path, like=tree(0) | {"weak": jnp.float32(0)})) == described(
        tree(1)
    )
    assert_same(keepstep.load(path)["rbg"], np.asarray(jax.random.key_data(tree(1)["rbg"])))


def test_64_bits_are_never_cut_down(path):
    keepstep.save(path, {"count": np.array([2**40]), "rate": np.float32([1])})
    loaded = keepstep.load(path, framework="jax", device="cpu")
    assert_same(loaded["count"], np.array([2**40]))
    assert isinstance(loaded["rate"], jax.Array)
    assert loaded["rate"].committed
    with pytest.raises(keepstep.MismatchError, match=r"live int32\[1\], saved int64\[1\]"):
        keepstep.load(path, like={"count": jnp.zeros(1, "int32")})


@struct.dataclass
class Agent:
    params: dict
    target: dict


@pytest.mark.parametrize(
    "make", [Agent, lambda params, target: {"params": params, "target": target}]
)
def test_a_value_that_is_shared_at_the_start_is_no_tie(path, make):
    saved = make(
        {"w": jnp.ones(2), "b": jnp.ones(2) * 2}, {"w": jnp.ones(2) * 3, "b": jnp.ones(2) * 4}
    )
    start = dict.fromkeys("wb", jnp.zeros(2))
    ckpt = keepstep.Checkpoint(state=make(start, start))
    ckpt.restore(keepstep.save(path, {"state": saved})).assert_consumed()
    assert described(ckpt.state) == described(saved)


@jax.tree_util.register_pytree_node_class
class Custom:
    def __init__(self, a, b, label="label"):
        self.a, self.b, self.label = a, b, label

    def tree_flatten(self):
        return (self.a, self.b), self.label

    @classmethod
    def tree_unflatten(cls, label, children):
        return cls(*children, label)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Mutable:
    weights: jax.Array
    activation: object = dataclasses.field(default=jnp.tanh, metadata={"static": True})


def test_a_users_own_pytrees_need_no_adapter(path):
    keepstep.save(path, {"custom": Custom(jnp.ones(2), [3, 4]), "mutable": Mutable(jnp.ones(2))})
    mutable = Mutable(jnp.zeros(2))
    ckpt = keepstep.Checkpoint(custom=Custom(jnp.zeros(2), []), mutable=mutable)
    ckpt.restore(path).assert_consumed()
    assert (ckpt.custom.a.tolist(), ckpt.custom.b, mutable.weights.tolist()) == (
        [1, 1],
        [3, 4],
        [1, 1],
    )
    with pytest.raises(keepstep.UnsupportedError, match="Give it a name"):
        keepstep.Checkpoint(Custom(jnp.zeros(2), [])).restore(path, rename={"": "custom"})


def test_a_traced_or_donated_array_is_refused_and_a_donated_one_can_be_restored(path):
    with pytest.raises(keepstep.UnsupportedError, match="'w': it is being traced"):
        jax.grad(lambda w: keepstep.save(path, {"w": w}))(1.0)
    ckpt = keepstep.Checkpoint(w=jnp.arange(3.0))
    ckpt.write(path)
    jax.jit(lambda w: w + 1, donate_argnums=0)(ckpt.w)
    with pytest.raises(keepstep.UnsupportedError, match="'w': it has a shape but no values"):
        ckpt.write(path)
    ckpt.restore(path)
    assert ckpt.w.tolist() == [0, 1, 2]


def test_rename_transform_and_cast_apply(path):
    keepstep.save(path, {"old": jnp.arange(6.0).reshape(2, 3)})
    ckpt = keepstep.Checkpoint(new=jnp.zeros((3, 2), "bfloat16"))
    ckpt.restore(path, rename={"new": "old"}, transform=lambda _, a, __: a.T, cast=True)
    assert (ckpt.new.dtype, ckpt.new.tolist()) == (jnp.bfloat16, [[0, 3], [1, 4], [2, 5]])


def test_the_transfer_guard_lets_a_save_and_a_restore_through(path):
    values = np.arange(4, dtype="float32")
    ckpt = keepstep.Checkpoint(x=jax.device_put(values, jax.devices()[0]), key=jax.random.key(0))
    with jax.transfer_guard("disallow"):
        ckpt.restore(ckpt.write(path))
    np.testing.assert_array_equal(ckpt.x, values)
