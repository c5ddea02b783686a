"""Orbax's folders and Flax's files, with their own loaders as the reference."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, serialization
from flax.training.train_state import TrainState

import keepstep
from tests.support import files
from tests.support.command import as_json, keepstep_command
from tests.support.compare import assert_same
from tests.support.processes import run_python

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Sharding info")
MODEL, ADAM = (
    linen.Dense(3),
    optax.chain(optax.clip(1), optax.adamw(optax.linear_schedule(1, 0, 9))),
)


def train_state(seed):
    params = MODEL.init(jax.random.key(seed), jnp.ones((1, 2)))
    return TrainState.create(apply_fn=MODEL.apply, params=params, tx=ADAM)


def train(state):
    gradients = jax.grad(lambda p: MODEL.apply(p, jnp.ones((1, 2))).sum() ** 2)(state.params)
    return state.apply_gradients(grads=gradients)


def same_leaves(found, expected):
    def plain(leaf):
        is_key = jax.dtypes.issubdtype(jnp.asarray(leaf).dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert_same(*(list(map(plain, jax.tree.leaves(tree))) for tree in (found, expected)))


def save(path, tree, **options):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as orbax:
        orbax.save(path, tree)


@pytest.mark.parametrize("ocdbt", [True, False])
@pytest.mark.parametrize("zarr3", [True, False])
def test_a_tree_comes_back_in_every_layout(ocdbt, zarr3, path):
    def tree(seed):
        return {
            "state": train(train_state(seed)),
            "key": jax.random.key(seed),
            "half": jnp.full((2, 3), seed, jnp.bfloat16),
            "zeros": np.full(4, seed),
            "by_number": {1: jnp.ones(1) * seed, 10: [seed, 0.5 * seed, None]},
            "name": f"é{seed}",
        }

    save(path, saved := tree(0), use_ocdbt=ocdbt, use_zarr3=zarr3)
    found = keepstep.load(path, like=tree(1))
    assert found.pop("name") == saved.pop("name")
    same_leaves(found, saved)


def test_an_nnx_model_and_its_optimizer_are_restored(path):
    def build(seed):
        model = nnx.Sequential(
            nnx.Linear(2, 3, rngs=(rngs := nnx.Rngs(seed))), nnx.Dropout(0.5, rngs=rngs)
        )
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    model, optimizer = build(0)
    optimizer.update(model, nnx.grad(lambda m: m(jnp.ones((1, 2))).sum())(model))
    save(path, {"model": nnx.state(model), "optimizer": nnx.state(optimizer)})
    live = build(1)
    keepstep.Checkpoint(model=live[0], optimizer=live[1]).restore(path).assert_consumed()
    same_leaves(nnx.state(live), nnx.state((model, optimizer)))


def test_a_manager_resumes_a_run_with_items_and_leaves_it_alone(run):
    state = train_state(0)
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
    with ocp.CheckpointManager(run, options=options) as orbax:
        for step in (9, 10):
            state = train(state)
            items = {"state": ocp.args.StandardSave(state), "data": ocp.args.JsonSave({"at": step})}
            orbax.save(step, args=ocp.args.Composite(**items), metrics={"loss": 0.5})
    shutil.copytree(run / "10", run / "11.orbax-checkpoint-tmp")
    before, ckpt = files.snapshot(run), keepstep.Checkpoint(state=train_state(1), data={"at": 0})
    rows = as_json("ls", run)["checkpoints"]
    assert [(row["step"], row["format"]) for row in rows] == [(9, "orbax"), (10, "orbax")]
    with keepstep.load_checkpoint(run) as reader:
        assert (reader.step, reader.metrics, reader.has_checksums) == (10, {"loss": 0.5}, False)
    manager = keepstep.CheckpointManager(ckpt, run, max_to_keep=1)
    assert manager.restore_or_initialize() == str(run / "10")
    assert ckpt.data == {"at": 10}
    same_leaves(train(ckpt.state), train(state))
    same_leaves(keepstep.load(run / "10/state", like=state), state)
    assert files.names([manager.save(), manager.save()]) == ["ckpt-11", "ckpt-12"]
    assert before.items() <= files.snapshot(run).items()


def test_the_only_item_of_a_step_needs_no_name(run):
    state = train(train_state(0))
    with ocp.CheckpointManager(run) as orbax:
        orbax.save(1, args=ocp.args.StandardSave(state))
    same_leaves(keepstep.load(run, like=train_state(1)), state)
    manager = keepstep.CheckpointManager(ckpt := keepstep.Checkpoint(state=train_state(1)), run)
    for _ in range(2):  # The same call resumes from Orbax's step, and then from keepstep's.
        manager.restore_or_initialize()
        same_leaves(ckpt.state, state)
        manager.save()


def test_neither_orbax_nor_jax_nor_flax_is_imported(path, tmp_path):
    save(path, {"w": jnp.ones(3)})
    (tmp_path / "flax").write_bytes(serialization.to_bytes({"w": jnp.ones(3)}))
    script = """
        import sys, keepstep
        print([keepstep.load(path)["w"].sum().item() for path in sys.argv[1:]])
        assert not {"jax", "orbax", "flax"} & sys.modules.keys()
    """
    assert run_python(script, path, tmp_path / "flax").stdout == "[3.0, 3.0]\n"
    assert "no checksums" in keepstep_command("verify", path).stdout


def test_a_lost_chunk_is_not_read_as_zeros(path):
    save(path, {"w": jnp.ones(3)}, use_ocdbt=False)
    (path / "w/0").unlink()
    with pytest.raises(keepstep.CorruptError, match="'w' cannot be read"):
        keepstep.load(path)


def test_values_that_orbax_has_stored_under_one_name_are_refused(path):
    save(path, {"a.b": jnp.ones(1), "a": {"b": jnp.zeros(1)}})
    with pytest.raises(keepstep.UnsupportedError, match="stored as 'a.b'"):
        keepstep.load(path)


def test_a_link_out_of_the_folder_is_not_followed(path, tmp_path):
    save(path, {"w": jnp.ones(3)}, use_ocdbt=False)
    (path / "w/0").rename(tmp_path / "outside")
    (path / "w/0").symlink_to(tmp_path / "outside")
    with pytest.raises(keepstep.UnsupportedError, match="a link that leaves"):
        keepstep.load(path)


@pytest.mark.parametrize("largest", [1 << 30, 8])
def test_flaxs_files_come_back_whole_or_from_pieces(largest, run, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", largest)
    run.mkdir()
    state = train(train_state(0))
    for step, saved in ((9, train_state(2)), (10, state)):
        (run / f"checkpoint_{step}").write_bytes(serialization.to_bytes(saved))
    ckpt = keepstep.Checkpoint(state=train_state(1))
    keepstep.CheckpointManager(ckpt, run).restore_or_initialize()
    same_leaves(train(ckpt.state), train(state))


def test_flaxs_plain_values_are_those_of_its_own_loader(path):
    values = [
        0,
        -1,
        -200,
        2**40,
        0.5,
        1j,
        None,
        True,
        "é" * 40,
        b"b",
        np.float32(2),
        np.ones((0, 2)),
    ]
    path.write_bytes(
        data := serialization.to_bytes({"values": values, "half": jnp.ones(2, jnp.bfloat16)})
    )
    assert_same(keepstep.load(path), serialization.msgpack_restore(data))
    path.write_bytes(data[:-3])
    with pytest.raises(keepstep.CorruptError, match="ends early"):
        keepstep.load(path)
