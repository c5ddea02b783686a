"""What each release stored, from every framework, comes back with the values that went in."""

import os
import shutil

import numpy as np
import pytest

import keepstep
from tests.format import released
from tests.format.released import expected
from tests.support.compare import assert_same
from tests.support.files import data_files, manifest, names
from tests.support.ranks import on_ranks
from tests.support.warns import warns

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize(
        "release", sorted(released.STORED.glob("release-*")), ids=os.path.basename
    ),
]


def resumed(run, folder):
    manager = keepstep.CheckpointManager(run.ckpt, folder)
    assert manager.restore_or_initialize()
    manager.restore_status.assert_consumed()
    return run


@pytest.mark.parametrize("folder", [*released.RUNS, "tensorflow-format"])
def test_each_frameworks_run_resumes(release, folder):
    name = folder.removesuffix("-format")
    run = released.RUNS[name](1).train(5, 6)
    assert_same(resumed(run, release / folder).values(), expected(release, name))


def test_state_that_was_not_tracked_then_stays_as_it_is_and_needs_no_partial(release):
    ckpt = released.libraries(1)
    ckpt.mean.update(3.0)
    manager = keepstep.CheckpointManager(ckpt, release / "libraries")
    manager.restore_or_initialize()
    manager.restore_status.assert_consumed()
    assert ckpt.mean.compute() == 3
    # This takes a step, whose last bits depend on the processor that the release ran on.
    found = released.step_with_libraries(ckpt)
    np.testing.assert_allclose(found, expected(release, "libraries"), rtol=1e-5)


def resume_on_rank(rank, folder):
    run = resumed(released.sharded_run(1, rank), folder)
    return run.values(), run.ckpt.own.value.tolist()


def test_the_shards_and_own_values_of_two_ranks_go_back_to_two(release):
    values = expected(release, "ranks")
    found = on_ranks(2, resume_on_rank, release / "ranks")
    assert_same(found, [(values, [0, 0]), (values, [1, 1])])


def test_the_shards_of_two_ranks_make_whole_arrays_in_one_process(release):
    with warns("world-size-changed", "own", "rank 0"):
        run = resumed(released.sharded_run(1), release / "ranks")
    assert_same(run.values(), expected(release, "ranks"))
    assert keepstep.load(release / "ranks", rank=1)["own"]["value"].tolist() == [1, 1]


def test_incremental_saves_open_alone_and_are_built_on(release, run):
    shutil.copytree(release / "incremental", run)
    for step in (2, 3):
        live = released.frozen_base_run(1)
        live.ckpt.restore(run / f"ckpt-{step}").assert_consumed()
        assert_same(live.values(), expected(release, f"incremental-{step}"))
    manager = keepstep.CheckpointManager(live.train(4, 5).ckpt, run, 2, incremental=True)
    manager.save(4)
    assert names(manager.checkpoints) == ["ckpt-3", "ckpt-4"]
    assert data_files(run / "ckpt-4")[0].samefile(data_files(run / "ckpt-3")[0])


def test_loaders_go_on_mid_epoch_and_keep_their_stored_class_name(release, path):
    ckpt = released.loaders(1)
    ckpt.restore(release / "loaders").assert_consumed()
    nodes = [
        manifest(folder)["body"]["nodes"] for folder in (release / "loaders", ckpt.write(path))
    ]
    then, now = ([node["info"] for node in each if node["kind"] == "object"] for each in nodes)
    assert then == now == [{"class": "keepstep.run.loader.ResumableLoader"}] * 2
    assert_same(released.two_more_epochs(ckpt), expected(release, "loaders"))


@pytest.mark.parametrize("name", released.NETWORKS)
def test_snapshots_give_their_networks_outputs(release, name):
    found = keepstep.load_snapshot(release / name)(released.X)
    np.testing.assert_allclose(found, expected(release, name)[0], rtol=1e-5, atol=1e-6)
