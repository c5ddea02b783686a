"""An overlapped save equals its step, or is absent and told of."""

import random
import signal
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import keepstep
from keepstep import Checkpoint, CheckpointManager, KeepstepWarning
from keepstep.policies import Overhead
from keepstep.saving.overlapping import SAMPLE_GAP, OverlappedCopy, samples_for
from tests.support import codes
from tests.support.clock import LONG
from tests.support.compare import assert_same
from tests.support.files import entries
from tests.support.hooks import installed_hooks
from tests.support.processes import TORCH, run_python
from tests.support.ranks import on_ranks
from tests.support.warns import warns

WIDTH = 400  # Which makes a weight of 625 KiB.


def remember(module, *_):
    module.memory.add_(1)


def training(seed=0, optimizer=torch.optim.AdamW, wrap=lambda model: model):
    torch.manual_seed(seed)
    layers = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(), nn.Linear(WIDTH, WIDTH)
    model = nn.Sequential(*layers)
    model.register_buffer("memory", torch.zeros(WIDTH, WIDTH))
    model.register_forward_hook(remember)
    model = wrap(model)
    ckpt = Checkpoint(model=model, optimizer=optimizer(model.parameters()))
    ckpt.rng = keepstep.RandomState()
    step(ckpt)
    return ckpt


def backward(ckpt):
    ckpt.optimizer.zero_grad()
    ckpt.model(torch.rand(4, WIDTH)).square().mean().backward()


def step(ckpt):
    backward(ckpt)
    ckpt.optimizer.step()


def values(ckpt):
    slots = [one for some in ckpt.optimizer.state.values() for one in some.values()]
    tensors = [*ckpt.model.state_dict().values(), *slots]
    return [getattr(one, "to_local", one.detach)().clone() for one in tensors]


def saved_values(path, **how):
    (ckpt := training(seed=1, **how)).restore(path)
    return values(ckpt)


def test_the_forward_and_backward_pass_go_on_and_only_the_step_waits(run, held_copy, clock):
    expected = values(ckpt := training())
    with CheckpointManager(ckpt, run, overlap=True) as manager:
        assert "overlap=True" in repr(manager)
        path = manager.save(1)
        backward(ckpt)
        clock.jump_during_wait_for(held_copy)
        ckpt.optimizer.step()
        assert held_copy.is_set()
        assert installed_hooks() == []
    assert_same(saved_values(path), expected)
    assert LONG < manager.last_save.held_seconds <= manager.last_save.seconds


OPTIMIZERS = {
    "fused": lambda weights: torch.optim.Adam(weights, fused=True),
    "momentum": lambda weights: torch.optim.SGD(weights, momentum=0.9),
    "ours": lambda weights: keepstep.optim.Adam(weights),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_each_save_equals_its_step_also_if_it_is_incremental(kind, run):
    ckpt, expected = training(optimizer=OPTIMIZERS[kind]), {}
    ckpt.model[0].requires_grad_(False)
    with CheckpointManager(ckpt, run, overlap=True, incremental=True) as manager:
        for number in range(4):
            expected[manager.save(number)] = values(ckpt)
            step(ckpt)
    assert manager.last_save.bytes_written < manager.last_save.bytes
    for path, then in expected.items():
        assert_same(saved_values(path, optimizer=OPTIMIZERS[kind]), then)


def test_an_optimizer_that_is_not_tracked_waits_too(run, held_copy):
    ckpt = training()
    expected = ckpt.model[0].weight.detach().clone()
    with CheckpointManager(Checkpoint(model=ckpt.model), run, overlap=True) as manager:
        manager.save(1)
        threading.Timer(0.05, held_copy.set).start()
        step(ckpt)
    assert_same(keepstep.load(run, select="model/0/weight", framework="torch"), expected)


def weight(ckpt):
    return ckpt.model[0].weight


def slot(ckpt):
    return ckpt.optimizer.state[weight(ckpt)]["exp_avg"]


MEDDLING = {
    "one value": lambda ckpt: weight(ckpt).detach()[5, 7].add_(1),
    "all, through data": lambda ckpt: weight(ckpt).data.mul_(0.5),
    "a stretch, through data": lambda ckpt: weight(ckpt).data[100:270].add_(1),
    "through NumPy": lambda ckpt: np.negative(slot(ckpt).numpy(), out=slot(ckpt).numpy()),
    "a slot": lambda ckpt: slot(ckpt).zero_(),
    "a load": lambda ckpt: ckpt.model[0].load_state_dict(nn.Linear(WIDTH, WIDTH).state_dict()),
}


@pytest.mark.parametrize("kind", MEDDLING)
def test_a_change_drops_that_save_and_later_ones_copy_first(kind, run, held_copy):
    ckpt, meddle = training(), MEDDLING[kind]
    CheckpointManager(ckpt, run).save(0)
    with CheckpointManager(ckpt, run, 1, overlap=True) as manager:
        manager.save(1)
        meddle(ckpt)
        with warns("overlapped-save-dropped", "ckpt-1", "0/weight"):
            held_copy.set(), manager.wait()
        assert entries(run) == ["ckpt-0"]
        assert manager.last_save is None
        held_copy.clear()
        step(ckpt)
        expected, path = values(ckpt), manager.save(2)
        meddle(ckpt)
    assert_same(saved_values(path), expected)


def test_a_change_that_is_undone_after_the_copy_is_seen_in_the_copy(run, held_copy, monkeypatch):
    ckpt, changed = training(), OverlappedCopy.changed

    def undone_first(*arguments):
        weight(ckpt).data.neg_()
        return changed(*arguments)

    monkeypatch.setattr(OverlappedCopy, "changed", undone_first)
    with CheckpointManager(ckpt, run, overlap=True) as manager:
        manager.save(1)
        weight(ckpt).data.neg_()
        with warns("overlapped-save-dropped"):
            held_copy.set(), manager.wait()


def test_nothing_is_dropped_after_wait_for_copy_or_for_new_memory(run, held_copy):
    ckpt = training()
    with CheckpointManager(ckpt, run, overlap=True) as manager:
        manager.wait_for_copy()
        expected, path = values(ckpt), manager.save(1)
        weight(ckpt).data = torch.zeros(WIDTH, WIDTH)
        held_copy.set()
        manager.wait_for_copy()
        slot(ckpt).zero_()
    assert_same(saved_values(path), expected)


def test_a_copy_that_fails_lets_training_go_on_and_is_raised(run, monkeypatch):
    def fail(*_):
        raise MemoryError

    ckpt = training()
    monkeypatch.setattr("keepstep.saving.pipeline.Save.finish", fail)
    with pytest.raises(MemoryError), CheckpointManager(ckpt, run, overlap=True) as manager:
        manager.save(1), step(ckpt)
    assert manager.checkpoints == []


def test_samples_see_any_stretch_of_the_stated_length():
    chance = random.Random(0)
    for size in (64 << 10, SAMPLE_GAP, SAMPLE_GAP + 1, 5 * SAMPLE_GAP - 3):
        memory, length = bytearray(size), min(SAMPLE_GAP, size)
        before = samples_for(size).of(memoryview(memory))
        for start in (0, size - length, *(chance.randint(0, size - length) for _ in range(50))):
            memory[start : start + length] = b"\1" * length
            assert samples_for(size).of(memoryview(memory)) != before
            memory[start : start + length] = bytes(length)


def test_overhead_counts_the_wait_in_the_next_step(run, held_copy, clock):
    with CheckpointManager(ckpt := training(), run, overlap=True, when=Overhead(0.5)) as manager:
        manager.save(1)
        clock.jump_during_wait_for(held_copy)
        step(ckpt)
        manager.wait()
        assert manager._flow.timing._cost >= manager.last_save.held_seconds > LONG


@pytest.mark.parametrize("meddles", [False, True])
def test_a_preemption_saves_its_step_even_if_another_thread_meddles(meddles, run, monkeypatch):
    ckpt, finish = training(), OverlappedCopy.finish
    if meddles:
        monkeypatch.setattr(OverlappedCopy, "finish", lambda one: (slot(ckpt).zero_(), finish(one)))
    with CheckpointManager(ckpt, run, overlap=True, signals=signal.SIGUSR1) as manager:
        signal.raise_signal(signal.SIGUSR1)
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
                manager.save(1)
    assert len(told) == meddles
    assert_same(saved_values(run / "ckpt-1"), values(ckpt))


@pytest.mark.slow
def test_a_process_that_just_ends_still_saves(run):
    script = """
        import sys, torch, keepstep
        ckpt = keepstep.Checkpoint(w=torch.nn.Parameter(torch.ones(1 << 20)))
        keepstep.CheckpointManager(ckpt, sys.argv[1], overlap=True).save(1)
    """
    run_python(script, run, preload=TORCH)
    assert keepstep.load(run, select="w").all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_step_keeps_its_graph_and_has_to_be_waited_for(run, held_copy):
    ckpt = training(optimizer=lambda weights: torch.optim.SGD(weights, foreach=True))
    compiled = torch.compile(ckpt.optimizer.step, backend="eager")
    with CheckpointManager(ckpt, run, overlap=True) as manager:
        manager.save(1)
        compiled()
        with warns("overlapped-save-dropped", "wait_for_copy"):
            held_copy.set(), manager.wait()


def _on_rank(rank, folder, layout):
    wrap = {"ddp": DistributedDataParallel, "fsdp": fully_shard}[layout]
    ckpt, expected = training(wrap=wrap), {}
    with CheckpointManager(ckpt, folder, overlap=True) as manager:
        for number in range(3):
            expected[manager.save(number)] = values(ckpt)
            step(ckpt)
        manager.wait()
        released, finish = threading.Event(), OverlappedCopy.finish
        OverlappedCopy.finish = lambda copy: (released.wait(60), finish(copy))
        manager.save(3)
        for param in ckpt.model.parameters() if rank == 1 else ():
            param.data.add_(1)
        with warns("overlapped-save-dropped", "ckpt-3"):
            released.set(), manager.wait()
        expected[manager.save(4)] = values(ckpt)
        slot_of_first = ckpt.optimizer.state[next(ckpt.model.parameters())]["exp_avg"]
        slot_of_first.zero_()
    assert manager.checkpoints == list(expected)
    for path, then in expected.items():
        ckpt.restore(path)
        assert_same(values(ckpt), then)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_two_ranks_overlap_and_drop_a_save_together(layout, run):
    assert on_ranks(2, _on_rank, run, layout) == [None, None]


def meddle_at_random(ckpt, manager, chance):
    """Returns whether it has done something that may drop the save."""
    time.sleep(chance.choice([0, 0, 0.0005, 0.002, 0.01]))
    kind = chance.choice([*MEDDLING, "and back", "waits", "nothing", "nothing"])
    if kind == "waits":
        manager.wait_for_copy()
        weight(ckpt).data.mul_(1.01)
    elif kind == "and back":
        weight(ckpt).data.neg_()
        time.sleep(chance.choice([0.001, 0.003]))
        weight(ckpt).data.neg_()
    elif kind != "nothing":
        MEDDLING[kind](ckpt)
    return kind not in ("waits", "nothing")


@pytest.mark.slow
def test_hundreds_of_saves_under_random_meddling_equal_their_step_or_are_absent_and_told(run):
    ckpt, reader, chance, dropped = training(), training(seed=1), random.Random(0), 0
    for number in range(400):
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always", KeepstepWarning)
            with CheckpointManager(ckpt, run / str(number), overlap=True) as manager:
                expected, path = values(ckpt), manager.save(number)
                if chance.random() < 0.5:
                    backward(ckpt)
                has_meddled = meddle_at_random(ckpt, manager, chance)
                step(ckpt)
        if manager.checkpoints:
            assert told == []
            reader.restore(path)
            assert_same(values(reader), expected)
            keepstep.delete(path)
        else:
            assert has_meddled
            assert [codes.matches(w.message, "overlapped-save-dropped", path) for w in told] == [
                True
            ]
            dropped += 1
    print(f"{400 - dropped} saves equal their step, and {dropped} are absent and told of.")
    assert 0 < dropped < 400
