"""Whatever befalls one rank, all reach the same outcome."""

import errno
import os
import signal
import time
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist

import keepstep
from keepstep import CheckpointManager, CheckpointOptions
from keepstep.storage import local, local_files
from tests.support import codes
from tests.support.files import data_files, flip, names, snapshot
from tests.support.ranks import on_ranks
from tests.support.warns import warns

pytestmark = pytest.mark.slow
SOON = CheckpointOptions(timeout=2)


def state(rank, value=0.0):
    return keepstep.Checkpoint(
        shared=np.full(9, value, float), own=np.full(5, value + rank, float), step=int(value)
    )


def outcome(action):
    try:
        return action()
    except (Exception, SystemExit) as error:
        return type(error).__name__, str(error)


def save_twice(rank, run):
    manager = CheckpointManager(state(rank), run)
    with warnings.catch_warnings():
        codes.ignore("world-size-changed")
        manager.restore_or_initialize()
    for step in (1, 2):
        vars(manager.checkpoint).update(vars(state(rank, step)))
        manager.save(step)


def resume(rank, run):
    ckpt = state(rank)
    asked = outcome(lambda: ckpt.restore(run / "ckpt-2"))[0], ckpt.shared[0], ckpt.own[0] - rank
    with warns("damaged-checkpoint"):
        found = CheckpointManager(ckpt, run).restore_or_initialize()
    return asked, names([found]), ckpt.own[0]


@pytest.mark.parametrize("pattern", ["data-*-100000*", "graph-*", "chunks-*-1.json"])
def test_damage_to_one_ranks_file_changes_nothing_and_all_fall_back(run, pattern):
    on_ranks(2, save_twice, run)
    (file,) = (run / "ckpt-2").glob(pattern)
    flip(file, -2)
    assert on_ranks(2, resume, run) == [
        (("CorruptError", 0, 0), ["ckpt-1"], 1 + rank) for rank in (0, 1)
    ]


class Fussy:
    def __init__(self, value, refuses):
        self.value, self.refuses = value, refuses

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        if state["value"] == self.refuses:
            raise ValueError("no")
        self.value = state["value"]


def add_mismatch(rank, path):
    keepstep.save(path, {"w": np.ones(2), "fussy": Fussy(1, None)})
    ckpt = keepstep.Checkpoint(w=np.zeros(2 + rank), fussy=Fussy(0, None))
    shape = outcome(lambda: ckpt.restore(path))
    ckpt.w, ckpt.fussy.refuses = np.zeros(2), rank or None
    return shape, outcome(lambda: ckpt.restore(path)), ckpt.w.any(), ckpt.fussy.value


def test_a_mismatch_or_a_refusal_on_one_rank_changes_nothing_on_any(path):
    first, second = on_ranks(2, add_mismatch, path)
    assert first[0] == ("MismatchError", f"On rank 1: {second[0][1]}")
    assert (first[1:], second[1:]) == (
        (("ValueError", "On rank 1: no"), False, 0),
        (("ValueError", "no"), False, 0),
    )


def disk_full(rank, run, blocking):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    manager = CheckpointManager(state(rank, 1), run, max_to_keep=1, blocking=blocking)
    manager.save(1), manager.wait()
    before, finish = snapshot(run), local_files.LocalWriteFile.finish
    dist.barrier()
    local_files.LocalWriteFile.finish = refuse if rank == 1 else finish
    with pytest.raises(OSError, match="No space left") as caught:
        manager.save(2), manager.wait()
    dist.barrier()
    assert snapshot(run) == before
    dist.barrier()
    local_files.LocalWriteFile.finish = finish
    manager.checkpoint.bad = object() if rank == 2 else None
    unsupported = outcome(lambda: manager.save(2))[0]
    manager.checkpoint.bad = None
    manager.save(2), manager.wait()
    return caught.value.errno, unsupported, names(manager.checkpoints)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_save_that_fails_on_one_rank_fails_on_all_and_leaves_nothing(run, blocking):
    assert (
        on_ranks(3, disk_full, run, blocking)
        == [(errno.ENOSPC, "UnsupportedError", ["ckpt-2"])] * 3
    )


def one_dies(rank, run, victim):
    manager = CheckpointManager(state(rank, 1), run, options=SOON)
    manager.save(1)
    if rank == victim:
        local_files.LocalWriteFile.finish = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    return outcome(lambda: manager.save(2))


@pytest.mark.parametrize(("victim", "error"), [(1, "TimeoutError"), (0, "ConnectionError")])
def test_when_a_rank_dies_the_others_fail_alike_and_the_run_is_sound(run, victim, error):
    found = on_ranks(3, one_dies, run, victim)
    assert found.pop(victim) == "died"
    assert [kind for kind, _ in found] == [error] * 2
    assert names(keepstep.list_checkpoints(run)) == ["ckpt-1"]
    on_ranks(2, save_twice, run)
    assert len(data_files(run / "ckpt-2")) == 2


def slow_writer(rank, path):
    if rank == 1:
        local_files.LocalWriteFile.finish = lambda _: time.sleep(1)
    return state(rank).write(path, options=CheckpointOptions(timeout=0.8))


def test_a_rank_that_is_only_slow_is_waited_for(path):
    assert on_ranks(2, slow_writer, path) == [str(path)] * 2


def only_one_saves(rank, run, saver):
    ckpt, found = state(rank, 1), None
    if rank == saver:
        found = outcome(lambda: ckpt.write(run / "alone", options=CheckpointOptions(timeout=0.5)))
        ckpt.restore(
            ckpt.write(run / "alone", options=(alone := CheckpointOptions(local=True))),
            options=alone,
        )
    dist.barrier()
    ckpt.write(run / "all")  # The failed attempt has left nothing in the way.
    return (
        found,
        outcome(lambda: ckpt.write(run / f"name-{rank}")),
        outcome(lambda: ckpt.write(run / f"folder-{rank}/a", options=CheckpointOptions(timeout=8))),
    )


@pytest.mark.parametrize("saver", [0, 1])
def test_a_save_on_one_rank_times_out_and_names_the_option(run, saver):
    found = on_ranks(2, only_one_saves, run, saver)
    assert found[saver][0][0] == "TimeoutError"
    for kind, text in (found[saver][0], *found[0][1:], *found[1][1:]):
        assert kind in ("TimeoutError", "RuntimeError", "OSError")
        assert "CheckpointOptions(local=True)" in text
    assert sorted(names(keepstep.list_checkpoints(run))) == ["all", "alone"]


def in_groups(rank, run):
    groups = [dist.new_group([0, 1]), dist.new_group([2])]
    options = CheckpointOptions(process_group=groups[rank // 2])
    ckpt = state(rank, rank // 2 + 1)
    fresh = state(rank)
    fresh.restore(ckpt.write(run / f"group-{rank // 2}", options=options), options=options)
    with pytest.raises(ValueError, match="not in the process_group"):
        ckpt.write(run / "other", options=CheckpointOptions(process_group=groups[1 - rank // 2]))
    dist.barrier()
    return fresh.own[0]


def test_groups_save_apart(run):
    assert on_ranks(3, in_groups, run) == [1, 2, 4]


def preempted(rank, run, signalled):
    when = keepstep.policies.EverySteps(100)
    with CheckpointManager(
        state(rank), run, when=when, signals=[signal.SIGTERM], blocking=False
    ) as manager:
        for step in range(1, 10):
            dist.barrier()  # As a step's collectives would.
            if step == 4 and rank in signalled:
                signal.raise_signal(signal.SIGTERM)
            if isinstance(found := outcome(lambda step=step: manager.save(step)), tuple):
                return found, step, manager.preempted
    return None


@pytest.mark.parametrize(("signalled", "latest"), [([0], 5), ([1], 6), ([0, 1, 2], 4)])
def test_a_signal_to_any_rank_stops_all_at_one_saved_step(run, signalled, latest):
    first, *others = on_ranks(3, preempted, run, signalled)
    assert others == [first] * 2
    assert (first[0], 4 <= first[1] <= latest, first[2]) == (("SystemExit", "143"), True, True)
    assert names(keepstep.list_checkpoints(run)) == [f"ckpt-{first[1]}"]


def one_at_a_time(rank, run):
    """Each rank makes all its calls while the other is in a collective that waits for it."""
    when, options = keepstep.policies.EveryMinutes(30), keepstep.CheckpointOptions(timeout=5)
    manager = CheckpointManager(
        state(rank), run, when=when, signals=signal.SIGTERM, options=options
    )
    for turn in range(2):
        if turn == rank:
            saved = [manager.save(step) or manager.should_save(step) for step in range(20)]
        dist.barrier()
    return any(saved), names([manager.save(20, force=True)])


def test_while_no_save_is_due_no_rank_waits_for_another(run):
    assert on_ranks(2, one_at_a_time, run) == [(False, ["ckpt-20"])] * 2


def diverging(rank, run):
    ckpt = keepstep.Checkpoint(own=torch.nn.Parameter(torch.zeros(2)), shared=np.zeros(2), step=0)
    manager = CheckpointManager(ckpt, run, 1)
    with warns("not-finite", "ckpt-3", "own"):
        for ckpt.step in range(1, 6):
            ckpt.own.data += float("inf") if (rank, ckpt.step) == (1, 3) else rank + 1
            manager.save(ckpt.step)
    return manager.last_save.finite, names([manager.rollback()]), ckpt.step, ckpt.own[0].item()


def test_divergence_on_one_rank_is_seen_and_rolled_back_on_all(run):
    assert on_ranks(2, diverging, run) == [(False, ["ckpt-2"], 2, 2.0 * n) for n in (1, 2)]


def by_the_clock(rank, run, when):
    CheckpointManager(state(rank), run.with_name("warm-up")).save()
    manager, saved = CheckpointManager(state(rank), run, when=when, blocking=False), []
    for step in range(10_000):
        if step >= 60 and len(saved) > 1:  # On a busy machine, a save takes longer to pay for.
            break
        time.sleep(0.002 * (1 + 2 * rank))
        manager.checkpoint.shared += 1
        if manager.save():
            saved.append(step)
        total = torch.tensor([rank + 1.0])
        dist.all_reduce(total)  # While a background save is under way.
        assert total.item() == 3
    manager.close()
    return saved


@pytest.mark.parametrize(
    "when", [keepstep.policies.EveryMinutes(0.001), keepstep.policies.Overhead(0.3)]
)
def test_timed_background_saves_agree_and_leave_training_collectives_alone(run, when):
    first, second = on_ranks(2, by_the_clock, run, when)
    assert first == second
    assert 1 < len(first) < 60
    assert keepstep.load(run, select="shared")[0] == first[-1] + 1


def incremental(rank, run):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    def frozen(tensor):
        return torch.nn.Parameter(tensor, requires_grad=False)

    sharded = distribute_tensor(torch.rand(4, 1 << 18), init_device_mesh("cpu", (2,)), [Shard(0)])
    base = [frozen(sharded), frozen(torch.rand(1 << 18)), frozen(torch.rand(1 << 18))]
    ckpt = keepstep.Checkpoint(base=base, head=torch.zeros(3))
    for step in range(3):
        ckpt.head += 1
        if (step, rank) == (2, 1):
            sharded.to_local().data[0, 0] = -1
        CheckpointManager(ckpt, run, incremental=True).save(step)


def test_each_rank_links_the_files_that_it_has_not_changed(run):
    on_ranks(2, incremental, run)
    large = [
        [f.stat().st_nlink for f in data_files(run / f"ckpt-{s}") if f.stat().st_size > 1 << 20]
        for s in range(3)
    ]
    assert list(map(sorted, large)) == [[2, 3], [2, 3], [1, 1, 3]]
    found = keepstep.load(run)
    assert (found["base"][0][2, 0], found["head"].tolist()) == (-1, [3, 3, 3])


def through_the_first(rank, run, spelling):
    def forbidden(*args, **_):
        raise AssertionError(f"Rank {rank} has touched storage: {args}")

    if rank:
        for name in ("names", "exists", "is_alias", "open", "create", "make_folder", "sync_folder"):
            setattr(local.LocalStore, name, forbidden)
    options = CheckpointOptions(**{spelling: "/job:localhost"})
    run = run if rank == 0 else run.parent / "not-here" / run.name

    def make(value):
        big = np.full(3 << 20, value + rank, "uint8")
        return keepstep.Checkpoint(
            big=big, own=keepstep.PerRank(value + rank), late=np.full(2, value)
        )

    with CheckpointManager(
        make(1), run, 1, blocking=False, incremental=True, options=options
    ) as manager:
        assert manager.restore_or_initialize() is None
        manager.save(), manager.save()
    fresh = make(7)
    del fresh.late
    again = CheckpointManager(fresh, run, options=options)
    fresh.restore(again.latest_checkpoint, options=options).expect_partial()
    again.restore_or_initialize()
    fresh.late = np.zeros(2, int)
    loaded = keepstep.load(run, select="own", options=options)
    return (
        names(manager.checkpoints),
        set(fresh.big.tolist()),
        fresh.own.value,
        fresh.late[0],
        loaded,
    )


@pytest.mark.parametrize("spelling", ["io_device", "experimental_io_device"])
def test_with_an_io_device_only_the_first_rank_touches_storage(run, spelling):
    expected = [(["ckpt-2"], {1 + rank}, 1 + rank, 1, {"value": 1 + rank}) for rank in range(3)]
    assert on_ranks(3, through_the_first, run, spelling) == expected


def carried(rank, run):
    keepstep.save(run / "ckpt-0", {"early": np.full(2, rank), "late": np.full(3, rank + 5)})
    ckpt = keepstep.Checkpoint(early=np.zeros(2, int))
    manager = CheckpointManager(ckpt, run, max_to_keep=1)
    manager.restore_or_initialize()
    with warnings.catch_warnings(action="ignore"):
        manager.save(1), manager.save(2)
    ckpt.late = np.zeros(3, int)
    return ckpt.late.tolist()


def test_pending_values_are_carried_for_each_rank(run):
    assert on_ranks(2, carried, run) == [[5] * 3, [6] * 3]
    assert keepstep.load(run, select="late", rank=1).tolist() == [6] * 3
