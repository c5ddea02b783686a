"""The path for accelerators, on a stand-in whose copies happen only when they are waited for."""

import pytest
import torch
from torch import nn

import keepstep
from keepstep import Checkpoint, CheckpointManager
from keepstep.adapters.torch import device_hashes, device_transfer
from keepstep.graph import sample
from tests.devices import standin
from tests.devices.standin import counting, limited
from tests.devices.tensors import odd_tensors, on_host
from tests.support.compare import assert_same
from tests.support.files import data_files, flip
from tests.support.ranks import on_ranks
from tests.support.warns import ignoring, warns

numbers = standin.load()
MIB = 1 << 20
BOTH_WAYS = pytest.mark.parametrize("blocking", [True, False])


@pytest.fixture(autouse=True)
def _nothing_is_left_and_the_device_is_never_waited_for():
    yield
    torch.accelerator.set_device_index(0)
    assert (numbers.queued, numbers.device_waits) == (0, 0)


def on_device(*shape, device="acc"):
    return torch.rand(shape).to(device)


def mixed():
    """40 MiB in a tensor of two chunks, one of middle size, and many small ones."""
    small = {f"small{index}": on_device(256) for index in range(1024)}
    return {"large": on_device(8 * MIB), "middle": on_device(7 * MIB // 4)} | small


def test_the_standin_shows_a_missing_wait():
    source, target = torch.ones(4).to("acc"), torch.zeros(4).pin_memory()
    with torch.Stream("acc") as stream:
        target.copy_(source, non_blocking=True)
    source.add_(1)
    assert target.tolist() == [0] * 4
    stream.synchronize()
    assert target.tolist() == [2] * 4


def test_a_background_save_copies_straight_into_reused_pinned_memory_and_waits_once(path):
    ckpt = Checkpoint(state := mixed())
    ckpt.write(path, blocking=False)
    expected = on_host(state)
    with counting() as grown:
        ckpt.write(path, blocking=False)
        state["large"].zero_()
        ckpt.wait()
    assert (grown.bytes_to_host, grown.unpinned_bytes, grown.default_stream_bytes) == (
        40 * MIB,
        0,
        0,
    )
    assert (grown.waits, grown.streams, grown.pinned_allocations) == (1, 0, 0)
    assert grown.copies <= 5
    assert_same(keepstep.load(path, framework="torch", device="cpu"), expected)


def test_a_blocking_save_and_a_restore_move_runs_through_a_few_pinned_buffers(path):
    ckpt = Checkpoint(state := mixed())
    expected = on_host(state)
    with counting() as grown:
        ckpt.write(path)
        for tensor in state.values():
            tensor.zero_()
        ckpt.restore(path)
    assert (grown.bytes_to_host, grown.bytes_to_device) == (40 * MIB, 40 * MIB)
    assert (grown.unpinned_bytes, grown.default_stream_bytes) == (0, 0)
    assert grown.waits <= 12
    assert grown.pinned_allocations <= 4
    assert_same(on_host(state), expected)
    loaded = keepstep.load(path, framework="torch", device="acc")
    assert {tensor.device.type for tensor in loaded.values()} == {"acc"}
    assert_same(on_host(loaded), expected)


@BOTH_WAYS
@pytest.mark.parametrize("format", ["keepstep", "safetensors"])
@ignoring("view-filled|view-replaced")  # safetensors records no positions.
def test_every_layout_and_dtype_comes_back(blocking, format, path):
    torch.manual_seed(1)
    expected = odd_tensors("cpu")
    torch.manual_seed(1)
    ckpt, other = Checkpoint(odd_tensors("acc")), odd_tensors("acc")
    ckpt.write(path, keepstep.CheckpointOptions(format), blocking=blocking)
    ckpt.wait()
    Checkpoint(other).restore(path)
    assert_same(on_host(other), on_host(expected))


def test_a_restore_casts_and_damage_changes_nothing(path):
    keepstep.save(path, {"x": (x := on_device(1000))})
    half = torch.zeros(1000, dtype=torch.bfloat16).to("acc")
    Checkpoint(x=half).restore(path, cast=True)
    assert_same(half.cpu(), x.cpu().bfloat16())
    flip(data_files(path)[0], -1)
    with pytest.raises(keepstep.CorruptError):
        Checkpoint(x=x.zero_()).restore(path)
    assert not x.cpu().any()


@BOTH_WAYS
def test_copies_come_after_the_work_that_is_queued_on_the_callers_stream(blocking, path):
    x, ones, twos = on_device(9), torch.ones(9).pin_memory(), torch.full((9,), 2.0).pin_memory()
    ckpt = Checkpoint(x=x)
    with torch.Stream("acc"):
        x.copy_(ones, non_blocking=True)
        ckpt.write(path, blocking=blocking)
        x.copy_(twos, non_blocking=True)
        ckpt.restore(path)
        assert x.tolist() == [1] * 9


@BOTH_WAYS
def test_memory_that_cannot_be_pinned_is_told_of_once(blocking, path, monkeypatch):
    monkeypatch.setattr(device_transfer, "_transfers", {})
    ckpt = Checkpoint(state := mixed())
    expected = on_host(state)
    with limited(pinning_fails=1):
        with warns("memory-not-pinned", "acc:0"):
            ckpt.write(path, blocking=blocking)
        state["middle"].zero_()
        ckpt.restore(path)
    assert_same(on_host(state), expected)


@BOTH_WAYS
def test_a_device_that_is_full_can_be_saved_and_restored(blocking, path):
    ckpt = Checkpoint(state := mixed())
    expected = on_host(state)
    with limited(most_used=numbers.used):
        ckpt.write(path, blocking=blocking)
        ckpt.restore(path)
        with pytest.raises(torch.OutOfMemoryError):
            keepstep.load(path, framework="torch", device="acc")
    assert_same(on_host(state), expected)


def training(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(400, 400), nn.Linear(400, 1)).to("acc")
    ckpt = Checkpoint(model=model, optimizer=torch.optim.AdamW(model.parameters()))
    step(ckpt)
    return ckpt


def step(ckpt):
    ckpt.optimizer.zero_grad()
    ckpt.model(torch.ones(2, 400).to("acc")).square().sum().backward()
    ckpt.optimizer.step()


def values(ckpt):
    slots = ckpt.optimizer.state[ckpt.model[0].weight]
    return on_host(ckpt.model.state_dict() | slots)


def test_overlapped_saves_equal_their_steps_and_training_goes_on_exactly(run):
    ckpt, expected = training(), []
    with CheckpointManager(ckpt, run, overlap=True) as manager:
        for number in range(3):
            expected.append(values(ckpt))
            manager.save(number)
            step(ckpt)
    for number in range(3):
        (resumed := training(seed=1)).restore(run / f"ckpt-{number}")
        assert_same(values(resumed), expected[number])
    step(resumed)
    assert_same(values(resumed), values(ckpt))


@pytest.mark.parametrize("through_data", [True, False])
def test_a_write_that_overtakes_the_copy_drops_the_save(through_data, run, held_copy):
    weight = (ckpt := training()).model[0].weight
    with CheckpointManager(ckpt, run, overlap=True) as manager:
        with counting() as grown:
            manager.save(1)
        assert grown.bytes_to_host < weight.nbytes / 10
        (weight.data if through_data else weight.detach()).mul_(2)
        with warns("overlapped-save-dropped", "model/0/weight"):
            held_copy.set(), manager.wait()
        assert manager.checkpoints == []


def test_a_full_device_has_no_room_for_samples_and_is_copied_first(run, held_copy):
    expected = values(ckpt := training())
    with CheckpointManager(ckpt, run, overlap=True) as manager:
        with limited(most_used=numbers.used):
            manager.save(1)
        ckpt.model[0].weight.data.zero_()
        held_copy.set()
    ckpt.restore(run)
    assert_same(values(ckpt), expected)


def test_a_sample_equals_the_hosts_for_every_layout_and_dtype():
    samples = []
    for device in ("cpu", "acc"):
        torch.manual_seed(1)
        counts = {f"counts{size}": torch.arange(size).to(device) for size in (3, 100, 5000)}
        with counting() as grown:
            samples.append(sample.take(Checkpoint(**odd_tensors(device), **counts)))
    assert samples[1].leaves() == samples[0].leaves()
    assert {"transposed", "channels last", "scalar", "counts100"} <= set(samples[1].leaves())
    assert grown.waits == 2  # One for each device.


def test_a_probe_makes_one_small_transfer_and_other_calls_make_none(run):
    ckpt, counts = training(), {}
    with CheckpointManager(ckpt, run, when=keepstep.policies.EverySteps(100)) as manager:
        manager.save(0, force=True)
        for number in range(1, 9):
            step(ckpt)
            with counting() as grown:
                manager.save(number)
            counts[number] = grown.copies, grown.waits
    assert [counts[number] for number in range(3, 9)] == [(0, 0), (1, 1), *[(0, 0)] * 3, (1, 1)]
    assert 0 < grown.bytes_to_host < 2000


def test_a_full_device_only_leaves_its_arrays_out_of_a_probe(run):
    for is_full in (False, True):
        ckpt = training()
        with CheckpointManager(ckpt, run, when=keepstep.policies.EverySteps(100)) as manager:
            if not manager.restore_or_initialize():
                manager.save(0, force=True)
            for number in range(1, 5):
                step(ckpt)
                with limited(**({"most_used": numbers.used} if is_full else {})):
                    manager.save(number)
    assert manager.resume_check.verdict in ("exact", "unchecked")
    with limited(most_used=numbers.used):
        found = sample.take(Checkpoint(model=ckpt.model, on_host=torch.ones(3)))
    assert list(found.arrays) == ["on_host"]


def test_the_generator_follows_the_process_to_another_device(path):
    ckpt = Checkpoint(rng=keepstep.RandomState())
    standin.generators[0].manual_seed(5)
    standin.generators[1].manual_seed(6)
    ckpt.write(path)
    own = standin.draw()
    torch.accelerator.set_device_index(1)
    other = standin.draw()
    for index in (0, 1):
        torch.accelerator.set_device_index(index)
        ckpt.restore(path)
        assert_same(standin.draw(), own)
        torch.accelerator.set_device_index(1 - index)
        assert_same(standin.draw(), other)


class Augmented(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (standin.draw() for _ in range(4))


def test_data_that_draws_on_the_device_resumes_and_leaves_its_generator_alone(path):
    def tracked():
        loader = keepstep.ResumableLoader(torch.utils.data.DataLoader(Augmented()))
        return Checkpoint(data=loader, rng=keepstep.RandomState())

    old, new = tracked(), tracked()
    batches = iter(old.data)
    next(batches), next(batches)
    old.write(path)
    expected = list(batches), standin.draw()
    new.restore(path)
    assert_same((list(new.data), standin.draw()), expected)


@pytest.mark.parametrize("size", [3, 10**6])
def test_an_unsaved_attribute_is_compared_by_value(size, run):
    model = nn.Linear(2, 2)
    with CheckpointManager(Checkpoint(model=model), run) as manager:
        for number in range(2):
            model.cache = torch.ones(size).to("acc")
            manager.save(number)
        model.cache.data.add_(1)
        with warns("untracked-state", "model/cache"):
            manager.save(2)


def test_optimizer_state_comes_back_where_it_was(path):
    def tracked():
        weight = nn.Parameter(on_device(3))
        return Checkpoint(weight=weight, optimizer=torch.optim.Optimizer([weight], {}))

    old, new = tracked(), tracked()
    slots = {"step": on_device(), "offloaded": torch.rand(3), "usual": on_device(3)}
    old.optimizer.state[old.weight] = slots
    new.restore(old.write(path))
    found = new.optimizer.state[new.weight]
    assert {k: v.device for k, v in found.items()} == {k: v.device for k, v in slots.items()}


def test_generators_of_devices_that_are_not_there_are_told_of():
    state = keepstep.RandomState().state_dict()
    state["torch"]["acc"] *= 2
    with warns("device-count-changed", "ACC", "4", "2"):
        keepstep.RandomState().load_state_dict(state)


def test_fingerprints_tell_apart_what_sums_would_not():
    x = torch.rand(3 << 20)
    nudged = x.view(torch.int32).clone()
    nudged[7] += 1
    nudged[9] -= 1
    variants = [x, nudged, -x, x.flip(0), x.roll(1 << 20), x.double(), -x.double(), x[:-1]]
    flat = [one.view(torch.uint8).to("acc") for one in [*variants, x.clone()]]
    *distinct, again = device_hashes.of(flat, torch.device("acc"))
    assert len(set(distinct)) == len(variants)
    assert again == distinct[0]


def _replicas(rank, path, blocking, has_room):
    standin.load()
    torch.accelerator.set_device_index(rank)
    state = {f"w{index}": on_device(MIB) for index in range(8)}
    state["drifted"] = torch.cat([torch.ones(999), torch.full((1,), 1 + rank * 2e-7)]).to("acc")
    expected, ckpt = on_host(state), Checkpoint(state)
    room = {} if has_room else {"most_used": standin.load().used}
    with counting() as grown, limited(**room):
        ckpt.write(path, blocking=blocking)
        ckpt.wait()
    for tensor in state.values():
        tensor.zero_()
    ckpt.restore(path)
    assert_same(on_host(state), expected)
    return grown.bytes_to_host // MIB, ckpt.last_save.bytes_written // MIB


@BOTH_WAYS
def test_a_rank_fetches_only_the_share_of_the_replicas_that_it_writes(blocking, path):
    assert on_ranks(2, _replicas, path, blocking, True) == [(16, 32)] * 2


def test_ranks_without_room_for_fingerprints_compare_on_the_host(path):
    assert on_ranks(2, _replicas, path, True, False) == [(48, 32)] * 2
