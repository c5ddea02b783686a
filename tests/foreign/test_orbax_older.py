"""What older versions of Orbax wrote, with what today's version restores as the reference."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import msgpack_utils

import keepstep
from keepstep.storage.locate import locate
from keepstep.storage.store import write_whole
from tests.support.compare import assert_same
from tests.support.warns import warns

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Sharding info")


def tree(seed=1):
    return {
        "params": {"half": np.full(3, seed, jnp.bfloat16), "kernel": np.full((2, 3), seed + 0.5)},
        "moments": [np.full(5, seed), {"count": np.array(seed)}, None],
        "empty": {"dict": {}, "list": []},
        "name": f"é{seed}",
        "rate": seed / 4,
        "step": seed,
    }


def write_older(folder, aggregated, *, index, ocdbt=True):
    """Save a tree, and then move the leaves whose names `aggregated` is true of, as Orbax did."""
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt)) as orbax:
        orbax.save(folder, tree())
    (folder / "_CHECKPOINT_METADATA").unlink()

    def leaf(keys, value):
        name = jax.tree_util.keystr(keys, simple=True, separator=".")
        if not (aggregated(name) or isinstance(value, str)):
            return f"PLACEHOLDER://{name}"
        shutil.rmtree(folder / name, ignore_errors=True)
        return value

    (folder / "checkpoint").write_bytes(
        msgpack_utils.msgpack_serialize(jax.tree_util.tree_map_with_path(leaf, tree()))
    )
    (folder / "_strings.json").unlink()
    leaves = json.loads((folder / "_METADATA").read_text())["tree_metadata"]
    for one in leaves.values():
        name = ".".join(part["key"] for part in one["key_metadata"])
        one["value_metadata"]["skip_deserialize"] |= aggregated(name) or name == "name"
    (folder / "_METADATA").write_text(json.dumps({"tree_metadata": leaves}))
    if not index:
        (folder / "_METADATA").unlink()
    return folder


def small(name):
    return not name.startswith("params")


def assert_as_in_orbax(path, folder=None):
    found, expected = keepstep.load(path), ocp.PyTreeCheckpointer().restore(folder or path)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert_same(jax.tree.leaves(found), jax.tree.leaves(expected))


@pytest.mark.parametrize("ocdbt", [True, False])
@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("aggregated", [bool, small, str.isupper], ids=["all", "some", "none"])
def test_values_come_from_the_aggregate_file_and_from_zarr(aggregated, index, ocdbt, path):
    write_older(path, aggregated, index=index, ocdbt=ocdbt)
    assert_as_in_orbax(path)
    assert_as_in_orbax(path / "checkpoint", path)
    keepstep.Checkpoint(live := tree(2)).restore(path).assert_consumed()
    assert_same(*(list(map(np.asarray, jax.tree.leaves(one))) for one in (live, tree())))


@pytest.mark.parametrize("index", [True, False])
def test_large_arrays_come_from_their_pieces(index, path, monkeypatch):
    monkeypatch.setattr(msgpack_utils, "MAX_CHUNK_SIZE", 16)
    assert b"chunked" in (write_older(path, bool, index=index) / "checkpoint").read_bytes()
    assert_as_in_orbax(path)


def test_the_root_may_be_a_list_and_hold_tuples(path):
    path.mkdir()
    (path / "checkpoint").write_bytes(msgpack_utils.msgpack_serialize([np.ones(2), (1j, "a")]))
    assert_same(*(jax.tree.leaves(t) for t in (keepstep.load(path), [np.ones(2), 1j, "a"])))


DAMAGE = {
    "missing": lambda file: file.unlink(),
    "empty": lambda file: file.write_bytes(b""),
    "zeros": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:-9]),
}


@pytest.mark.parametrize("ocdbt", [True, False])
@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_aggregate_file_is_an_error(damage, index, ocdbt, run):
    item = write_older(run / "3/state", small, index=index, ocdbt=ocdbt)
    DAMAGE[damage](item / "checkpoint")
    for path in (item, item.parent, run):
        with pytest.raises(keepstep.CorruptError, match="checkpoint"):
            keepstep.load(path)
    with pytest.raises(keepstep.CorruptError), keepstep.load_checkpoint(item) as reader:
        reader.verify()
    with pytest.raises(keepstep.CorruptError):
        keepstep.CheckpointManager(keepstep.Checkpoint(state=tree()), run).restore_or_initialize()


def test_an_aggregate_file_that_lacks_a_value_is_an_error(path):
    write_older(path, bool, index=True)
    (path / "checkpoint").write_bytes(msgpack_utils.msgpack_serialize({"step": 1}))
    with pytest.raises(keepstep.CorruptError, match="checkpoint is damaged: it lacks 'moments"):
        keepstep.load(path)


def test_a_name_that_is_not_utf8_is_damage(path):
    file = write_older(path, small, index=False) / "checkpoint"
    file.write_bytes(file.read_bytes().replace(b"params", b"\xffarams", 1))
    with pytest.raises(keepstep.CorruptError, match="not UTF-8"):
        keepstep.load(path)


def test_a_run_is_read_from_a_bucket(run):
    write_older(run / "3/state", small, index=False, ocdbt=False)
    store, top = locate("memory://older-orbax/run")
    for file in filter(Path.is_file, run.rglob("*")):
        write_whole(store, f"{top}/{file.relative_to(run)}", file.read_bytes())
    assert_same(keepstep.load("memory://older-orbax/run"), keepstep.load(run))


def test_placeholders_are_not_taken_for_values_in_a_copy_of_the_file(path, tmp_path):
    shutil.copy(write_older(path, small, index=False) / "checkpoint", tmp_path / "copy")
    with pytest.raises(keepstep.UnsupportedError, match="Give the folder that Orbax wrote"):
        keepstep.load(tmp_path / "copy")


@pytest.mark.parametrize(
    "naming",
    [{}, {"step_prefix": "checkpoint"}, {"step_prefix": "gpt2", "step_format_fixed_length": 6}],
    ids=str,
)
def test_a_manager_resumes_from_steps_without_an_index(naming, run):
    with ocp.CheckpointManager(run, options=ocp.CheckpointManagerOptions(**naming)) as orbax:
        for step in (9, 10):
            items = {"state": ocp.args.PyTreeSave(tree(step)), "data": ocp.args.JsonSave([step])}
            orbax.save(step, args=ocp.args.Composite(**items))
    for index in run.glob("*/_CHECKPOINT_METADATA"):
        index.unlink()
    (latest,) = run.glob("*10")
    shutil.copytree(latest, f"{str(latest)[:-1]}1.orbax-checkpoint-tmp-17")
    ckpt = keepstep.Checkpoint(state=tree(), data=[0])
    manager = keepstep.CheckpointManager(ckpt, run)
    assert manager.restore_or_initialize() == str(latest)
    assert_same(jax.tree.leaves([ckpt.state, ckpt.data]), jax.tree.leaves([tree(10), 10]))
    assert keepstep.load(shutil.copytree(latest, run.parent / "best"))["data"] == [10]
    assert manager.save() == keepstep.CheckpointManager(ckpt, run).restore_or_initialize()


def test_a_step_whose_item_is_unfinished_is_passed_over(run):
    write_older(run / "1/state", small, index=False)
    shutil.copytree(run / "1/state", run / "2/state.orbax-checkpoint-tmp-17")
    manager = keepstep.CheckpointManager(keepstep.Checkpoint(state=tree()), run)
    with warns("damaged-checkpoint", run / "2"):
        assert manager.restore_or_initialize() == str(run / "1")


@pytest.mark.parametrize("name", ["run", "7"])
def test_a_folder_of_numbered_trees_is_a_run_and_not_a_step(name, tmp_path):
    for child in ("checkpoint_9", "checkpoint_10", "best"):
        write_older(tmp_path / name / child, small, index=False)
    with keepstep.load_checkpoint(tmp_path / name) as reader:
        assert reader.step == 10


def test_trees_under_an_unusual_prefix_are_pointed_out(run):
    write_older(run / "seed_1", small, index=True)
    with warns("unrecognized-checkpoints", "seed_1"):
        keepstep.CheckpointManager(keepstep.Checkpoint(state=tree()), run).restore_or_initialize()


@pytest.mark.parametrize("ocdbt", [True, False])
def test_an_array_item_has_no_index(ocdbt, run):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt)) as orbax:
        orbax.save(item := run / "1/table", {"checkpoint": np.arange(3)})
    for name in ("_METADATA", "_CHECKPOINT_METADATA"):
        (item / name).unlink()
    assert_same(keepstep.load(run), {"table": np.arange(3)})
