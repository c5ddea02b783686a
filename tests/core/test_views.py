"""A restore fills the views that are state, and writes through no other."""

import collections
import weakref
from multiprocessing import shared_memory

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided
from torch import nn

import keepstep
from keepstep import Checkpoint
from tests.support.warns import warns

Transition = collections.namedtuple("Transition", "state action")

# Each takes an array of data, and gives the way to index it.
SOURCES = {
    "numpy": lambda data: data.__getitem__,
    "torch": lambda data: torch.from_numpy(data).__getitem__,
    "lent": lambda data: lambda at: torch.from_numpy(data[at]),
    "detached": lambda data: lambda at: torch.from_numpy(data)[at].detach(),
    "back to numpy": lambda data: lambda at: torch.from_numpy(data)[at].numpy(),
    "buffer": lambda data: lambda at: np.frombuffer(memoryview(data[at])),
    "as_strided": lambda data: lambda at: as_strided(data[at]),
}
HOLDERS = {
    "attribute": (lambda view: view, lambda held: held),
    "dict": (lambda view: {"obs": view}, lambda held: held["obs"]),
    "deque": (lambda view: collections.deque([Transition(view, 0)]), lambda held: held[0].state),
}


def rows(first=0):
    return np.arange(first, first + 12.0).reshape(6, 2).copy()


def carry(path, saved, live):
    ckpt = Checkpoint(it=live)
    ckpt.restore(Checkpoint(it=saved).write(path)).assert_consumed()
    return ckpt.it


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("source", SOURCES)
class TestEachKindOfView:
    def test_one_that_has_moved_is_replaced(self, path, source, holder):
        (hold, get), data = HOLDERS[holder], rows()
        index = SOURCES[source](data)
        assert get(carry(path, hold(index(4)), hold(index(1)))).tolist() == [8, 9]
        assert data.tolist() == rows().tolist()

    def test_one_that_has_stayed_is_filled(self, path, source, holder):
        (hold, get), old, new = HOLDERS[holder], rows(100), rows()
        view = SOURCES[source](new)(1)
        assert get(carry(path, hold(SOURCES[source](old)(1)), hold(view))) is view
        assert new.ravel().tolist() == [0, 1, 102, 103, *range(4, 12)]


@pytest.mark.parametrize("saved", [np.ones(()), 1.0])
def test_a_view_is_replaced_by_what_was_no_view(path, saved):
    labels = torch.arange(4.0, dtype=float)
    assert carry(path, saved, labels[3]) == 1
    assert labels.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("cover", [np.transpose, np.ravel, lambda base: base[::-1][None]])
def test_a_view_that_covers_its_base_is_filled_whatever_was_saved(path, cover):
    base = np.zeros((2, 2))
    carry(path, np.ones(9)[:4].reshape(cover(base).shape), cover(base))
    assert base.all()


def test_an_item_that_has_its_old_position_in_another_episode_is_replaced(path):
    episodes = [rows(100 * number) for number in range(4)]
    saved, live = [episodes[0][2], episodes[1][3]], [episodes[2][2], episodes[3][0]]
    assert np.array(carry(path, saved, live)).tolist() == [[4, 5], [106, 107]]
    assert [episode[0, 0] + 4 for episode in episodes] == [episode[2, 0] for episode in episodes]


@pytest.mark.parametrize("view_first", [True, False])
@pytest.mark.parametrize("array", [np.array, torch.tensor])
@pytest.mark.parametrize("part", [lambda base: base[0], lambda base: base.T])
def test_a_view_does_not_overwrite_a_tracked_array_that_it_did_not_share(
    path, array, part, view_first
):
    order = slice(None, None, -1 if view_first else 1)
    saved, live = [array(rows(100)), part(array(rows(200)))], array(rows())
    found = carry(path, saved[order], [live, part(live)][order])
    assert [one.tolist() for one in found[order]] == [one.tolist() for one in saved]


def flat_model(offset):
    model, flat = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.rand(40)
    for tensor in (*model.parameters(), model[1].running_mean):
        tensor.data = flat[offset : offset + tensor.numel()].view_as(tensor)
        offset += tensor.numel()
    return model, flat


@pytest.mark.parametrize(
    "track",
    [
        lambda model: model,
        lambda model: model.state_dict(),
        lambda model: {key: value for key, value in model.state_dict().items() if "0" not in key},
        lambda model: [model[1].weight.data, model[1].bias.data, model[1].running_mean],
    ],
)
def test_a_models_arrays_are_filled_wherever_they_lie(path, track):
    (old, saved), (new, live) = flat_model(0), flat_model(7)
    carry(path, track(old), track(new))
    assert torch.equal(live[13:19], saved[6:12])


def test_an_optimizers_state_is_filled_wherever_it_lies(path):
    def build(offset):
        model, flat = nn.Linear(2, 1, bias=False), torch.rand(9)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        optimizer.state[model.weight]["momentum_buffer"] = flat[offset : offset + 2].view(1, 2)
        return [model, optimizer], flat

    (old, saved), (new, live) = build(0), build(5)
    carry(path, old, new)
    assert torch.equal(live[5:7], saved[:2])


def test_a_root_tuple_of_views_is_filled_and_one_that_has_moved_is_refused(path):
    saved, live = np.ones(6), np.zeros(6)
    Checkpoint((saved[:2], saved[2:4])).write(path)
    with pytest.raises(keepstep.UnsupportedError, match="Give it a name"):
        Checkpoint((live[:2], live[4:])).restore(path)
    assert not live.any()
    Checkpoint((live[:2], live[2:4])).restore(path)
    assert live.tolist() == [1, 1, 1, 1, 0, 0]


def test_views_of_shared_memory_are_filled(path):
    block = shared_memory.SharedMemory(create=True, size=32)
    try:
        live = np.ndarray(4, float, block.buf)
        live[:] = 0
        carry(path, np.ones(4)[1:3], live[1:3])
        assert live.tolist() == [0, 1, 1, 0]
    finally:
        block.unlink()


MAPPINGS = {
    "memmap": lambda file, at: np.memmap(file, float)[at : at + 2],
    "asarray": lambda file, at: np.asarray(np.memmap(file, float))[at : at + 2],
    "offset": lambda file, at: np.memmap(file, float, offset=8 * at, shape=2),
    "tensor": lambda file, at: torch.from_numpy(np.memmap(file, float)[at : at + 2]),
    "from_file": lambda file, at: torch.from_file(str(file), True, 8, dtype=float)[at : at + 2],
}


@pytest.mark.parametrize("kind", MAPPINGS)
class TestAPartOfAMappedFile:
    @pytest.fixture
    def file(self, tmp_path):
        np.arange(8.0).tofile(file := tmp_path / "data.bin")
        return file

    @pytest.mark.parametrize("at", [0, 4])
    def test_a_sample_is_restored_in_silence(self, path, file, kind, at):
        [found] = carry(path, [MAPPINGS[kind](file, 4)], [MAPPINGS[kind](file, at)])
        assert found.tolist() == [4, 5]
        assert np.fromfile(file).tolist() == list(range(8))

    def test_state_that_has_changed_comes_back_in_memory_with_a_warning(self, path, file, kind):
        ckpt = Checkpoint(it=MAPPINGS[kind](file, 4))
        ckpt.write(path)
        ckpt.it[:] = -1
        with warns("mapped-file-unchanged", paths=["it"]):
            ckpt.restore(path)
        assert ckpt.it.tolist() == [4, 5]
        assert np.fromfile(file)[4:6].tolist() == [-1, -1]

    def test_a_parameter_stays_the_same_object(self, path, file, kind):
        param = nn.Parameter(torch.as_tensor(MAPPINGS[kind](file, 4)))
        with warns("mapped-file-unchanged"):
            assert carry(path, torch.ones(2, dtype=float), param) is param
        assert param.tolist() == [1, 1]
        assert np.fromfile(file).tolist() == list(range(8))


def test_a_whole_npy_file_is_filled_with_the_views_of_it(path, tmp_path):
    def mapped(name, value):
        np.save(tmp_path / name, np.full(4, value))
        whole = np.load(tmp_path / name, mmap_mode="r+")
        return {"part": whole[:2], "whole": whole}

    live = mapped("new.npy", 0)
    part = live["part"]
    assert carry(path, mapped("old.npy", 1), live)["part"] is part
    assert np.load(tmp_path / "new.npy").all()


def test_a_sample_with_a_file_of_its_own_does_not_overwrite_another(path, tmp_path):
    for number in range(2):
        np.save(tmp_path / f"{number}.npy", np.full(2, number))
    first, second = (np.load(tmp_path / f"{number}.npy", mmap_mode="r+") for number in range(2))
    assert carry(path, [second], [first])[0].all()
    assert not np.load(tmp_path / "0.npy").any()


def test_the_search_for_a_lender_keeps_no_local_alive_and_leaves_locals_alone(path):
    def with_a_snapshot(data):
        config = locals()
        Checkpoint(it=torch.from_numpy(data[0])).write(path)
        return config

    batch = torch.zeros(1)
    alive = weakref.ref(batch)
    assert "data" in with_a_snapshot(rows())
    del batch
    assert alive() is None


def test_overlapping_windows_whose_sizes_add_up_to_their_base_are_not_filled(tmp_path):
    # safetensors records no positions, so the windows are judged by whether they tile the data.
    saved = {"windows": [np.full(4, -1.0), np.full(2, -2.0)]}
    options = keepstep.CheckpointOptions(format="safetensors")
    path = keepstep.save(tmp_path / "old.safetensors", saved, options=options)
    data = np.arange(6.0)
    ckpt = Checkpoint(windows=[data[:4], data[2:4]])
    with warns("view-replaced", paths=["windows/0", "windows/1"]):
        ckpt.restore(path)
    assert data.tolist() == list(range(6))
    assert [window.tolist() for window in ckpt.windows] == [[-1] * 4, [-2] * 2]
