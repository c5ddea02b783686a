"""Each real resume is compared with the interrupted run, and says whether it is exact."""

import json
import logging
import os
import shutil
import signal
import threading
import uuid
from unittest import mock

import numpy as np
import pytest
import torch

import keepstep
from keepstep import Checkpoint, CheckpointManager, KeepstepWarning, Mirror
from keepstep.policies import EverySteps
from keepstep.proof import files
from keepstep.run.mirror.copier import Copier
from keepstep.storage.local import LocalStore
from tests.support import codes
from tests.support.command import keepstep_command
from tests.support.files import data_files, flip
from tests.support.forgetful import recorded, train
from tests.support.history import wait_for_history
from tests.support.processes import JAX, TENSORFLOW, TORCH, run_python
from tests.support.ranks import on_ranks
from tests.support.warns import ignoring, warns

FORGETTABLE = ["optimizer", "warmup", "noise", "data", "average"]


def history(run, kind):
    return sorted((run / ".keepstep").glob(f"*-{kind}-*"))


def count(run, stop, step_of=lambda ckpt: ckpt.step, **as_manager):
    ckpt = Checkpoint(weights=np.zeros(3), step=0)
    with CheckpointManager(ckpt, run, **{"when": EverySteps(10)} | as_manager) as manager:
        manager.restore_or_initialize()
        while ckpt.step < stop:
            ckpt.weights += np.random.rand(3)
            ckpt.step += 1
            manager.save(step_of(ckpt))
    return manager


@pytest.mark.parametrize("how", [{}, {"blocking": False}, {"overlap": True}, {"incremental": True}])
def test_an_intact_run_is_exact_up_to_the_last_probe(run, how):
    assert train(run, 19, **how)[0].resume_check.verdict == "unchecked"
    manager, weights = train(run, 25, **how)
    check = manager.resume_check
    assert (check.verdict, check.step, check.paths) == ("exact", 18, ())
    assert weights == train(run.with_name("unbroken"), 25)[1]


@pytest.mark.parametrize("name", FORGETTABLE)
def test_a_forgotten_object_is_named_early_and_once_after_the_resume(run, name):
    with warns("untracked-object", f"{name}={name}", paths=[name]) as early:
        train(run, 15, name)
    with recorded() as found:
        manager, weights = train(run, 19, name)
    check = manager.resume_check
    assert (len(early), check.verdict, check.step) == (1, "differs", 11)
    assert f"{name}={name}" in check.reason
    assert not any(f"{other}={other}" in check.reason for other in set(FORGETTABLE) - {name})
    assert [(w.code, w.paths) for w in found] == [("resume-differs", check.paths)]
    assert weights != train(run.with_name("unbroken"), 19)[1]


def test_seeding_after_the_restore_is_found(run):
    train(run, 15)
    with warns("resume-differs", "global RNG", "torch"):
        train(run, 15, after_restore=lambda _: torch.manual_seed(0))


def test_seeding_an_rng_that_training_does_not_use_is_no_difference(run):
    train(run, 15)
    manager, _ = train(run, 15, after_restore=lambda _: np.random.seed(5))
    assert manager.resume_check.verdict == "exact"


def test_a_step_counter_that_starts_over_is_named(run):
    def start():
        ckpt, updates = Checkpoint(weights=np.zeros(3)), 0
        manager = CheckpointManager(ckpt, run, when=EverySteps(10))
        manager.restore_or_initialize()
        for _ in range(12):
            ckpt.weights += 1
            updates = updates + 1
            manager.save(updates)

    start()
    with warns("resume-differs", "updates=updates", paths=["step"]):
        start()


def test_the_verdict_is_in_the_log_and_the_history(run):
    count(run, 15)
    logging.getLogger("keepstep").addHandler(handler := logging.Handler())
    handler.emit, lines = lambda record: lines.append(record.getMessage()), []
    logging.getLogger("keepstep").setLevel(logging.INFO)
    try:
        count(run, 19)
    finally:
        logging.getLogger("keepstep").removeHandler(handler)
        logging.getLogger("keepstep").setLevel(logging.NOTSET)
    assert sum("exact" in line for line in lines) == 1
    [record] = (json.loads(path.read_text()) for path in history(run, "verdict"))
    assert (record["verdict"], record["step"]) == ("exact", 14)


def test_a_reader_writes_nothing(run):
    count(run, 15)
    before = sorted(run.rglob("*"))
    count(run, 0)
    assert sorted(run.rglob("*")) == before


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"restore": {"keep_live": "optimizer"}}, "keep_live"),
        ({"restore": {"keep_live": "rng"}}, "keep_live"),
        ({"after_restore": lambda manager: manager.rollback()}, "rolled back"),
    ],
)
def test_a_deliberate_change_is_unchecked(run, change, reason):
    train(run, 15)
    check = train(run, 15, **change)[0].resume_check
    assert check.verdict == "unchecked"
    assert reason in check.reason


def test_a_restart_that_follows_a_rollback_and_a_restore_of_an_older_step_are_unchecked(run):
    manager = count(run, 25)
    manager.rollback(before=20)
    assert "rolled back" in count(run, 12).resume_check.reason
    manager = count(run.with_name("other"), 25)
    manager = CheckpointManager(Checkpoint(weights=np.zeros(3), step=0), manager.directory)
    manager.checkpoint.restore(manager.checkpoints[0])
    assert "rolled back" in manager.resume_check.reason


def test_a_second_manager_may_count_other_steps(run):
    def start(stop):
        ckpt = Checkpoint(weights=np.zeros(3), step=0)
        best = CheckpointManager(ckpt, run / "best")
        latest = CheckpointManager(ckpt, run / "latest", when=EverySteps(10))
        latest.restore_or_initialize()
        while ckpt.step < stop:
            ckpt.weights += 1
            ckpt.step += 1
            latest.save(ckpt.step)
            if ckpt.step % 7 == 0:
                best.save(ckpt.step // 14)
        return latest.resume_check.verdict, best.resume_check.verdict

    start(13)
    assert start(15) == ("exact", "unchecked")


def test_partial_is_no_change_if_nothing_is_missing(run):
    train(run, 15)
    assert train(run, 15, restore={"partial": True})[0].resume_check.verdict == "exact"


def test_a_job_that_stopped_at_its_save_leaves_nothing_to_compare(run):
    count(run, 10)
    assert count(run, 15).resume_check.verdict == "unchecked"


def test_a_second_crash_is_compared_with_the_first_job(run):
    count(run, 19)
    count(run, 12)
    assert count(run, 19).resume_check.step == 18


def test_saves_without_step_numbers_are_compared(run):
    count(run, 15, lambda _: None)
    assert count(run, 15, lambda _: None).resume_check.verdict == "exact"


def test_a_fallback_from_a_damaged_checkpoint_is_checked(run):
    count(run, 20)
    flip(data_files(run / "ckpt-20")[0], -1)
    with warns("damaged-checkpoint"):
        assert count(run, 20).resume_check.verdict == "exact"


def test_a_restore_without_the_manager_is_checked(run):
    def start(*, tracks_rng):
        ckpt = Checkpoint(weights=np.zeros(3), step=0)
        vars(ckpt).update({"rng": keepstep.RandomState()} if tracks_rng else {})
        manager = CheckpointManager(ckpt, run / str(tracks_rng), when=EverySteps(10))
        ckpt.restore(manager.latest_checkpoint)
        while ckpt.step < 13:
            ckpt.step += 1
            ckpt.weights += np.random.rand(3)
            manager.save(ckpt.step)
        return manager.resume_check.verdict

    assert [start(tracks_rng=True), start(tracks_rng=True)] == ["unchecked", "exact"]
    start(tracks_rng=False)
    with warns("resume-differs", "numpy"):
        start(tracks_rng=False)


@pytest.mark.parametrize("is_numbered", [True, False])
def test_a_loop_that_saves_at_its_top_is_exact(run, is_numbered):
    def start():
        ckpt = Checkpoint(weights=np.zeros(3), step=0)
        manager = CheckpointManager(ckpt, run, when=EverySteps(10))
        manager.restore_or_initialize()
        while ckpt.step < 15:
            manager.save(ckpt.step if is_numbered else None)
            ckpt.weights += np.random.rand(3)
            ckpt.step += 1
        return manager.resume_check.verdict

    assert [start(), start()] == ["unchecked", "exact"]


def test_a_script_that_asks_should_save_is_checked_and_stale_values_prove_nothing(run):
    def start(*, is_current):
        ckpt = Checkpoint(weights=np.zeros(3), step=0)
        manager = CheckpointManager(ckpt, run / str(is_current), when=EverySteps(10))
        manager.restore_or_initialize()
        weights = ckpt.weights
        while ckpt.step < 15:
            ckpt.step += 1
            weights = weights + np.random.rand(3)
            if is_current:
                ckpt.weights = weights
            if manager.should_save(ckpt.step):
                ckpt.weights = weights
                manager.save(ckpt.step)
        return manager.resume_check.verdict

    assert [start(is_current=True), start(is_current=True)][1] == "exact"
    assert [start(is_current=False), start(is_current=False)][1] == "unchecked"


def test_a_job_that_saves_at_other_steps_is_still_compared(run):
    count(run, 19)
    assert count(run, 19, when=EverySteps(3)).resume_check.step == 18


@ignoring("untracked-object")
@pytest.mark.parametrize(
    ("harmless", "verdict"), [("average", "exact"), ("resume-differs", "differs")]
)
def test_harmless_takes_a_variable_or_the_code(run, harmless, verdict):
    train(run, 15, "average")
    assert train(run, 15, "average", harmless=harmless)[0].resume_check.verdict == verdict


@ignoring("untracked-object")
def test_a_warning_that_is_an_error_costs_no_checkpoint(run):
    train(run, 15, "noise")
    with pytest.raises(KeepstepWarning, match=codes.pattern("resume-differs")):
        train(run, 15, "noise", when=None)
    assert keepstep.latest_checkpoint(run).endswith("ckpt-11")


def test_a_run_in_a_bucket_is_checked():
    bucket = f"memory://{uuid.uuid4().hex}/run"
    count(bucket, 15)
    assert count(bucket, 15).resume_check.verdict == "exact"


@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_resume_from_the_mirror_on_a_new_disk_is_checked(tmp_path, in_bucket):
    place = f"memory://{uuid.uuid4().hex}/run" if in_bucket else tmp_path / "mirror"
    count(tmp_path / "disk", 15, mirror=Mirror(place))
    shutil.rmtree(tmp_path / "disk")
    assert count(tmp_path / "disk", 15, mirror=Mirror(place)).resume_check.verdict == "exact"


def count_with_a_late_mirror(rank, disk, mirror):
    """The mirror's folder is created only after the last probe, as with a large first copy."""
    released, choose = threading.Event(), Copier.choose
    ckpt = Checkpoint(weights=np.zeros(3), step=0)
    with (
        mock.patch.object(Copier, "choose", lambda *a, **k: released.wait(60) and choose(*a, **k)),
        CheckpointManager(ckpt, disk, when=EverySteps(10), mirror=Mirror(mirror)) as manager,
    ):
        if manager.restore_or_initialize():
            released.set()
        while ckpt.step < 15:
            ckpt.weights += 1
            ckpt.step += 1
            manager.save(ckpt.step)
        wait_for_history()
        assert rank or released.is_set() or not mirror.exists()
        released.set()
    return manager.resume_check.verdict


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_probes_reach_a_mirror_whose_folder_is_created_after_them(tmp_path, ranks):
    folders = tmp_path / "disk", tmp_path / "mirror"
    assert on_ranks(ranks, count_with_a_late_mirror, *folders) == ["unchecked"] * ranks
    shutil.rmtree(tmp_path / "disk")
    assert on_ranks(ranks, count_with_a_late_mirror, *folders) == ["exact"] * ranks


def test_a_copy_of_a_run_is_checked_and_deleting_a_run_deletes_its_probes(run):
    run_id = count(run, 15).run_id
    keepstep_command("copy", run, run.with_name("copy"))
    assert count(run.with_name("copy"), 15).resume_check.verdict == "exact"
    keepstep_command("rm", run, "--run", run_id)
    assert not (run / ".keepstep").exists()


def test_the_history_stays_small(run):
    for stop in (95, 195, 215):
        count(run, stop, max_to_keep=None)
    assert len(history(run, "probes")) == 5


def test_no_variable_is_written_to_the_history(run):
    def start(token="hunter2-secret", pin=987654321):
        return count(run, 15), token, pin

    start()
    [text] = (path.read_text() for path in history(run, "probes"))
    assert "pin" in text
    assert "hunter2" not in text
    assert "987654321" not in text


DAMAGE = {
    "empty": lambda data: b"",
    "garbage": lambda data: os.urandom(len(data)),
    "nested": lambda data: b"[" * 10**6,
    "other dtype": lambda data: data.replace(b"float64", b"nothing"),
    "other number": lambda data: data.replace(b'"position":1', b'"position":"1"'),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_probes_cost_only_the_check(run, damage):
    count(run, 15)
    [path] = history(run, "probes")
    path.write_bytes(damage(path.read_bytes()))
    manager = count(run, 20)
    assert (manager.resume_check.verdict, manager.last_save.step) == ("unchecked", 20)


def test_a_probe_that_was_cut_short_costs_only_itself(run):
    count(run, 15)
    [path] = history(run, "probes")
    path.write_bytes(path.read_bytes()[:-20])
    assert count(run, 19).resume_check.step == 12


def test_a_failing_write_does_not_fail_training(run, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(LocalStore, "put", fail)
    assert count(run, 25).last_save.step == 20


def test_a_hanging_write_does_not_hold_up_training(run, monkeypatch):
    released, calls = threading.Event(), []
    monkeypatch.setattr(LocalStore, "put", lambda *_: (calls.append(1), released.wait(60)))
    monkeypatch.setattr(files, "_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(files, "_FLUSH_SECONDS", 0.01)
    try:
        assert (count(run, 45).last_save.step, len(calls)) == (40, 1)
    finally:
        released.set()


def test_a_state_dict_that_raises_between_saves_does_not_fail_training(run):
    class Picky:
        def state_dict(self):
            assert ckpt.step % 10 == 0
            return {}

        load_state_dict = print

    ckpt = Checkpoint(picky=Picky(), step=0)
    manager = CheckpointManager(ckpt, run, when=EverySteps(10))
    assert [bool(manager.save(ckpt.step)) for ckpt.step in range(1, 21)].count(True) == 2


def test_probes_come_at_powers_of_two(run):
    steps = []

    class Watched:
        def state_dict(self):
            steps.append(ckpt.step)
            return {}

        load_state_dict = print

    ckpt = Checkpoint(watched=Watched(), step=100)
    manager = CheckpointManager(ckpt, run, when=EverySteps(100))
    for ckpt.step in range(100, 200):
        manager.save(ckpt.step)
    assert sorted(set(steps)) == [100, 101, 102, 104, 108, 116, 132, 164]


def resume_on_rank(rank, run, forgotten_on_rank_1):
    forgotten = forgotten_on_rank_1 if rank == 1 else ()
    with recorded() as found:
        check = train(run, 15, rank=rank, after_restore=lambda _: forgotten and torch.rand(1))[0]
    return check.resume_check.verdict, [warning.code for warning in found]


def train_as_a_replica(_, run):
    train(run, 15)


@pytest.mark.slow
def test_each_rank_checks_its_own_state_and_another_world_size_is_unchecked(run):
    assert on_ranks(2, resume_on_rank, run, ()) == [("unchecked", [])] * 2
    assert on_ranks(2, resume_on_rank, run, ()) == [("exact", [])] * 2
    differing = on_ranks(2, resume_on_rank, run, ("rng",))
    assert differing == [("exact", []), ("differs", ["resume-differs"])]
    on_ranks(2, train_as_a_replica, run.with_name("replicas"))
    with recorded():
        check = train(run.with_name("replicas"), 15)[0].resume_check
    assert (check.verdict, "world size" in check.reason) == ("unchecked", True)


SET_UP = {
    "torch": """
import torch
weights, noise = torch.nn.Parameter(torch.zeros(40)), torch.Generator().manual_seed(0)
def update(ckpt): weights.data.add_(torch.rand(40, generator=noise))
""",
    "jax": """
import jax, numpy
weights, noise = jax.numpy.zeros(40), numpy.random.default_rng(0)
def update(ckpt): ckpt.weights = ckpt.weights + noise.random(40)
""",
    "tensorflow": """
import tensorflow as tf
weights, noise = tf.Variable(tf.zeros(40)), tf.random.Generator.from_seed(0)
def update(ckpt): weights.assign_add(noise.uniform([40]))
""",
    "keras": """
import keras
weights, noise = keras.Variable(keras.ops.zeros(40)), keras.random.SeedGenerator(0)
def update(ckpt): weights.assign_add(keras.random.uniform([40], seed=noise))
""",
}
LOOP = """
import signal, sys, keepstep
from tests.support.history import allow_for_slow_writes
allow_for_slow_writes()
ckpt = keepstep.Checkpoint(weights=weights, step=0)
if sys.argv[2] == "intact":
    ckpt.noise = noise
manager = keepstep.CheckpointManager(ckpt, sys.argv[1], when=keepstep.policies.EverySteps(4))
is_resumed = manager.restore_or_initialize()
while ckpt.step < 7:
    update(ckpt)
    ckpt.step += 1
    manager.save(ckpt.step)
if not is_resumed:
    signal.raise_signal(signal.SIGKILL)
print(manager.resume_check.verdict, manager.resume_check.reason)
"""


@pytest.mark.slow
@pytest.mark.parametrize("framework", SET_UP)
def test_a_killed_process_leaves_its_probes(tmp_path, framework):
    script = SET_UP[framework] + LOOP
    preload = {"torch": TORCH, "jax": JAX}.get(framework, TENSORFLOW)
    for variant, wanted in (("intact", "exact"), ("forgetful", "differs noise (")):
        arguments = script, tmp_path / variant, variant
        run_python(*arguments, status=-signal.SIGKILL, preload=preload)
        assert run_python(*arguments, preload=preload).stdout.startswith(wanted)


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("kind", ["StatefulDataLoader", "Loader"])
def test_the_checks_start_no_pass_over_a_loader_of_torchdata(run, kind):
    from torchdata import nodes
    from torchdata.stateful_dataloader import StatefulDataLoader

    passes = []

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            passes.append(torch.rand(1))
            return iter(range(4))

    is_node = kind == "Loader"
    idle = (
        nodes.Loader(nodes.IterableWrapper(Stream())) if is_node else StatefulDataLoader(Stream())
    )
    count(run, 15)
    assert count(run, 20).resume_check.verdict == "exact"
    assert passes == []
    assert len(list(idle)) == 4
