"""A manager saves and resumes the global RNG states, even if no `RandomState` is tracked."""

import json
import random
import sys

import numpy as np
import pytest
import torch

import keepstep
from keepstep import Checkpoint, CheckpointManager, CheckpointOptions
from keepstep.integrations.common.managed_run import ManagedRun
from tests.support import processes
from tests.support.command import keepstep_command
from tests.support.files import edit_manifest, manifest
from tests.support.ranks import on_ranks
from tests.support.warns import warns


def seed(number):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


def draws():
    return random.gauss(), np.random.randn(), torch.randn(()).item()


def draws_after(number):
    seed(number)
    return draws()


def managed(run, tracked=None, **settings):
    ckpt = Checkpoint(w=np.zeros(2), loss=float("nan"), **(tracked or {}))
    return CheckpointManager(ckpt, run, **settings)


def saved(run, number=1, **settings):
    seed(number)
    with managed(run, **settings) as manager:
        return manager.save(1)


def root_info(body):
    return next((n["info"] for n in body["nodes"] if "rng" in (n.get("info") or ())), None)


@pytest.mark.parametrize(
    "settings", [{}, {"blocking": False}, {"overlap": True}, {"incremental": True}]
)
def test_the_draws_continue_and_a_save_consumes_none(run, settings):
    seed(1)
    unbroken = [draws() for _ in range(3)]
    seed(1)
    with managed(run, **settings) as manager:
        for expected, step in zip(unbroken, (1, 1, None), strict=True):
            assert draws() == expected
            if step:  # The same step again has the later states.
                manager.save(step)
    seed(2)
    manager = managed(run, **settings)
    manager.restore_or_initialize()
    assert draws() == unbroken[2]
    manager.restore_status.assert_consumed()


def test_they_come_back_from_a_mirror_in_a_bucket(tmp_path):
    mirror = keepstep.Mirror(f"memory://{tmp_path.name}/run")
    saved(tmp_path / "lost", mirror=mirror)
    seed(2)
    with managed(tmp_path / "new", mirror=mirror) as manager:
        manager.restore_or_initialize()
    assert draws() == draws_after(1)


@pytest.mark.parametrize(
    "restore",
    [
        lambda manager: manager.checkpoint.restore(manager.directory),
        lambda manager: manager.rollback(),
        lambda manager: manager.restore_or_initialize(keep_live="rng"),
    ],
)
def test_other_restores_keep_the_live_states(run, restore):
    seed(1)
    manager = managed(run)
    manager.save(1)
    seed(2)
    restore(manager)
    assert draws() == draws_after(2)


def test_a_failed_restore_keeps_the_live_states(run):
    saved(run)
    seed(2)
    with pytest.raises(keepstep.MismatchError):
        CheckpointManager(Checkpoint(w=np.zeros(3)), run).restore_or_initialize()
    assert draws() == draws_after(2)


def test_only_a_manager_without_a_random_state_stores_them(tmp_path):
    path = saved(tmp_path / "a")
    assert root_info(manifest(path)["body"])
    assert keepstep.load(path).keys() == {"w", "loss"}
    tracked = {"other": keepstep.RandomState()}
    assert not root_info(manifest(saved(tmp_path / "b", tracked=tracked))["body"])
    assert not root_info(manifest(Checkpoint(w=1).write(tmp_path / "c"))["body"])
    with warns("pattern-unmatched", paths=["rng"]):
        managed(tmp_path / "b", tracked).restore_or_initialize(keep_live="rng")


@pytest.mark.parametrize(("verb", "is_kept"), [("convert", False), ("copy", True)])
def test_only_a_plain_copy_carries_them_along(tmp_path, verb, is_kept):
    keepstep_command(verb, saved(tmp_path / "run"), tmp_path / "out")
    assert bool(root_info(manifest(tmp_path / "out")["body"])) == is_kept


def with_state(name, **fields):
    def change(text):
        record = json.loads(text)
        record["states"][name] |= fields
        return json.dumps(record)

    return change


@pytest.mark.parametrize(
    "change",
    [
        lambda _: 3,
        lambda text: text[:-9],
        lambda _: "[" * 100_000,
        lambda _: '{"states": {"this": 1, "keras.x": {}}}',
        with_state("torch", cpu={"dtype": "|u1", "base64": "AAAA"}),
        with_state("torch", cpu={"dtype": "O", "base64": "AAAAAAAAAAA="}),
        with_state("torch", cpu={"dtype": "|u1", "base64": 1}),
        with_state("numpy", state={"key": [1], "pos": 10**6}),
        with_state("python", gauss="text"),
    ],
)
def test_an_invalid_record_changes_no_rng(run, change):
    def edit(_, body):
        info = root_info(body)
        info["rng"] = change(info["rng"])

    edit_manifest(saved(run), edit)
    seed(2)
    assert managed(run).restore_or_initialize()
    assert draws() == draws_after(2)
    assert "this" not in sys.modules


def test_no_framework_is_imported_and_no_rng_is_created(run):
    saved(run)
    script = f"""
import random, sys, numpy, keepstep
had = "numpy.random" in sys.modules
manager = keepstep.CheckpointManager(keepstep.Checkpoint(w=numpy.zeros(2), loss=0.0), {str(run)!r})
keepstep.CheckpointManager(keepstep.Checkpoint(w=1), {str(run) + "-other"!r}).save(1)
assert had == ("numpy.random" in sys.modules)
manager.restore_or_initialize()
assert "torch" not in sys.modules and random.random() == random.Random(1).random()
"""
    with processes.start("-c", script) as process:
        assert process.wait() == 0


def save_on_rank(rank, run, alone):
    if not (alone and rank):
        saved(run, 10 + rank, options=CheckpointOptions(local=alone))


def resume_on_rank(rank, run, alone):
    seed(20 + rank)
    managed(run, options=CheckpointOptions(local=alone)).restore_or_initialize()
    return draws()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "alone", "seeds"),
    [(2, False, [10, 11, 22]), (1, False, [10, 21]), (2, True, [10, 21])],
)
def test_each_rank_gets_its_own_states_or_keeps_its_live_ones(run, before, alone, seeds):
    on_ranks(before, save_on_rank, run, alone)
    assert on_ranks(len(seeds), resume_on_rank, run, alone) == list(map(draws_after, seeds))
    assert resume_on_rank(0, run, alone) == draws_after(10)


def test_a_trainer_can_take_them_over(run):
    manager = managed(run)
    ManagedRun(manager).leave_rngs_to_trainer()
    assert not root_info(manifest(manager.save(1))["body"])
