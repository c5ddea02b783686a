"""Jobs whose ranks are threads, for sizes and timings that real processes are too slow for."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import keepstep
from keepstep import job
from keepstep.adapters.torch.tensors import TENSORS
from keepstep.formats.native.writer import NativeWriter
from keepstep.ranks.channel import Channel
from keepstep.ranks.rendezvous import Answer, Rendezvous
from keepstep.ranks.world import World
from tests.support.files import data_files, edit_manifest, held_under
from tests.support.warns import warns

_here = threading.local()


class KeyValueStore(dict):
    def put(self, values):
        assert all(len(value) < 4 << 20 for value in values.values())
        self.update(values)

    def get(self, keys):
        return [dict.get(self, key, b"") for key in keys]


@pytest.fixture
def on_threads(monkeypatch):
    monkeypatch.setattr(job, "all_ranks", lambda _: getattr(_here, "world", World()))

    def run(size, function):
        def main(world):
            _here.world = world
            return function(world.rank)

        with ThreadPoolExecutor(size) as pool:
            return list(
                pool.map(main, [World(rank, size, run.key_value_store) for rank in range(size)])
            )

    run.key_value_store = KeyValueStore()
    return run


def test_large_messages_pass_both_ways_and_keys_do_not_pile_up(on_threads):
    def talk(rank):
        with Rendezvous(_here.world, 10) as rendezvous:
            return rendezvous.round(
                "a", bytes([rank]) * (5 << 20), lambda all_: Answer(all_[2], all_[::-1])
            )

    found = on_threads(3, talk)
    assert found == [(b"\2" * (5 << 20), bytes([2 - rank]) * (5 << 20)) for rank in range(3)]
    keys = set(on_threads.key_value_store)
    on_threads(3, talk)
    assert {key for key in on_threads.key_value_store if "beat" not in key} <= keys


def test_an_error_of_an_unknown_kind_is_its_nearest_known_one_on_the_others(on_threads):
    class OwnError(ValueError):
        pass

    def fail(rank):
        with (  # noqa: PT012
            pytest.raises(ValueError, match="oh") as caught,
            Rendezvous(_here.world, 10) as rendezvous,
        ):
            if rank == 1:
                raise OwnError("oh \x1b")
            rendezvous.agree()
        return type(caught.value), str(caught.value)

    others = ValueError, "On rank 1: OwnError: oh \\x1b"
    assert on_threads(3, fail) == [others, (OwnError, "oh \x1b"), others]


@pytest.mark.slow
def test_the_files_of_a_large_job_are_read_with_few_descriptors(on_threads, path, monkeypatch):
    monkeypatch.setattr("keepstep.storage.syscalls.open_limit", lambda: 20)
    on_threads(70, lambda rank: keepstep.save(path, {"own": np.full(2, rank), "same": np.ones(3)}))
    assert len(list(path.iterdir())) > 200
    with keepstep.load_checkpoint(path) as reader:
        reader.verify()
        assert len(held_under(path)) <= 10
    assert keepstep.load(path, rank=69)["own"].tolist() == [69, 69]
    with pytest.raises(keepstep.NotFoundError, match="no rank 70"):
        keepstep.load(path, rank=70)
    data_files(path)[-1].unlink()
    with (
        pytest.raises(keepstep.CorruptError, match="it is missing"),
        keepstep.load_checkpoint(path) as reader,
    ):
        reader.verify()


def test_large_weights_on_a_device_that_differ_in_one_row_stay_apart(on_threads, path, monkeypatch):
    import torch

    view = TENSORS.view

    def as_if_on_a_device(obj):
        found = view(obj)
        found.device, found.memory = "cuda", None
        return found

    def save(rank):
        table = torch.zeros(10_000, 64)
        table[100] = rank
        keepstep.save(path, {"table": torch.nn.Parameter(table)})

    monkeypatch.setattr(TENSORS, "view", as_if_on_a_device)
    on_threads(2, save)
    assert [keepstep.load(path, rank=rank)["table"].max() for rank in (0, 1)] == [0, 1]


@pytest.mark.parametrize("late", [0, 1])
def test_messages_from_before_a_restart_are_not_heard(on_threads, late):
    stale = b"12345678", [0, "a", "stale"]
    Channel(World(1, 2, on_threads.key_value_store), "main", 2).post({"main/ask/1": stale})

    def talk(rank):
        time.sleep(0.1 * (rank == late))
        with Rendezvous(_here.world, 2) as rendezvous:
            return rendezvous.round("a", rank, Answer)[0]

    assert on_threads(2, talk) == [[0, 1], [0, 1]]


def test_files_that_land_after_an_interrupt_are_unfinished_work(on_threads, monkeypatch):
    write_own, left = NativeWriter._write_own, threading.Event()
    options = keepstep.CheckpointOptions(timeout=0.2)

    def interrupted(writer, data):
        if _here.world.rank == 0:
            raise KeyboardInterrupt
        left.wait()
        return write_own(writer, data)

    def manager(rank):
        ckpt = keepstep.Checkpoint(w=np.full(4, rank))
        return keepstep.CheckpointManager(ckpt, "memory://interrupted/run", options=options)

    def save(rank):
        with pytest.raises(TimeoutError if rank else KeyboardInterrupt):
            manager(rank).save(1)
        left.set()

    monkeypatch.setattr(NativeWriter, "_write_own", interrupted)
    on_threads(2, save)
    with warns("unrecognized-checkpoints"):
        assert on_threads(2, lambda rank: manager(rank).restore_or_initialize()) == [None, None]


def test_a_replayed_loader_warns_on_another_number_of_ranks(on_threads):
    def first_batch(_):
        loader = keepstep.ResumableLoader(range(9))
        next(iter(loader))
        return loader.state_dict()

    state = on_threads(2, first_batch)[0]
    on_threads(2, lambda _: keepstep.ResumableLoader(range(9)).load_state_dict(state))
    with warns("data-position", "2", "1"):
        keepstep.ResumableLoader(range(9)).load_state_dict(state)


def test_a_solo_checkpoint_gives_new_ranks_no_copy_of_its_streams(on_threads, path):
    keepstep.save(path, {"rng": np.random.default_rng(0), "step": 3})

    def restore(rank):
        ckpt = keepstep.Checkpoint(rng=np.random.default_rng(rank + 1), step=0)
        return ckpt.restore(path).missing, ckpt.rng.random(), ckpt.step

    with warns("world-size-changed", "rng"):
        found = on_threads(2, restore)
    assert found == [
        ([], np.random.default_rng(0).random(), 3),
        (["rng"], np.random.default_rng(2).random(), 3),
    ]


def test_other_formats_are_written_by_one_process_only(on_threads, path):
    def save(rank):
        with pytest.raises(keepstep.UnsupportedError, match=r"Only one process.*local=True"):
            keepstep.save(
                path, {"w": np.ones(1)}, options=keepstep.CheckpointOptions("safetensors")
            )

    on_threads(2, save)
    assert not path.exists()


def test_a_ranks_graph_file_cannot_leave_the_folder(on_threads, path):
    on_threads(2, lambda rank: keepstep.save(path, {"own": rank}))
    edit_manifest(path, lambda _, body: body["ranks"][1].update(name="../graph-0-1.json"))
    with pytest.raises(keepstep.CorruptError, match="which no checkpoint can hold"):
        keepstep.load(path)


@pytest.mark.parametrize("blocking", [True, False])
def test_every_rank_reports_the_bytes_of_the_whole_job(on_threads, run, blocking):
    def save(rank):
        ckpt = keepstep.Checkpoint(shared=np.ones(100), own=np.full(10, rank))
        with keepstep.CheckpointManager(ckpt, run, blocking=blocking) as manager:
            manager.save(1)
        return manager.last_save.bytes, manager.last_save.bytes_written

    assert on_threads(3, save) == [(800 + 3 * 80,) * 2] * 3


def test_a_save_from_within_a_save_is_refused_on_several_ranks(on_threads, run):
    class Saves:
        calls = 0

        def state_dict(self):
            self.calls += 1
            return {"path": self.manager.save(2)}

        def load_state_dict(self, state):
            pass

    def save(rank):
        manager = keepstep.CheckpointManager(keepstep.Checkpoint(inner=Saves()), run)
        manager.checkpoint.inner.manager = manager
        with pytest.raises(keepstep.UnsupportedError, match="in the middle of another"):
            manager.save(1)
        return manager.checkpoint.inner.calls

    # The resume check calls `state_dict` too, and must not go on until the stack is full.
    assert max(on_threads(2, save)) < 20


def test_a_reader_of_very_many_files_outlives_their_deletion(on_threads, path):
    on_threads(70, lambda rank: keepstep.save(path, {"own": np.full(2, rank)}))
    with keepstep.load_checkpoint(path) as reader:
        assert len(held_under(path)) > 128
        keepstep.delete(path)
        reader.verify()
        assert sorted(reader.get_tensor(key)[0] for key in reader.keys()) == list(range(70))  # noqa: SIM118
    assert held_under(path) == []


@pytest.mark.parametrize("asks_first", [True, False])
def test_ranks_at_any_pace_pick_the_same_steps_for_each_of_two_managers(
    on_threads, run, asks_first
):
    each_step = threading.Barrier(4, timeout=30)

    def train(rank):
        rng, saved = np.random.default_rng(rank), []
        ckpt, every = keepstep.Checkpoint(w=np.ones(2)), keepstep.policies.EveryMinutes
        managers = [
            keepstep.CheckpointManager(ckpt, run / str(n), when=every(n / 2e3), harmless="rng")
            for n in (1, 2)
        ]
        for step in range(150):
            if step % 5 == 0:
                each_step.wait()
            for manager in managers:
                time.sleep(rng.random() * 0.002)
                if not asks_first:
                    saved += filter(None, [manager.save(step)])
                elif manager.should_save(step):
                    saved.append(manager.save(step))
        return saved

    first, *others = on_threads(4, train)
    assert others == [first] * 3
    assert None not in first
    assert len(first) >= 4
