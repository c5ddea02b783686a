"""Data that differs after a restart is reported, and random augmentation is not."""

import itertools
import os
import random

import numpy as np
import pytest
import torch
from torch.utils import data

from keepstep import Attributes, Checkpoint, ResumableLoader
from keepstep.graph.digest import digest
from keepstep.graph.sample import comparing
from tests.data import pipelines
from tests.data.pipelines import events
from tests.support.codes import ours
from tests.support.warns import warns

# Mid-epoch, after an epoch's last batch, between two epochs, and in the second epoch.
stops = pytest.mark.parametrize("stop", [2, 4, 5, 6])


class Own(data.Dataset):
    def __init__(self):
        self.rows = torch.randn(12, 2)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + random.random()


class OnlyInWorkers(Own):
    def __init__(self):
        super().__init__()
        self.parent = os.getpid()

    def __getitem__(self, index):
        if os.getpid() == self.parent:
            pytest.fail("A sample was loaded in the main process.")
        return super().__getitem__(index)


class OwnStream(data.IterableDataset):
    def __init__(self):
        self.rows = torch.randn(12, 2)

    def __iter__(self):
        return iter(self.rows)


def split(dataset, count):
    return data.random_split(dataset, [count, len(dataset) - count])[0]


def loading(make, **settings):
    return lambda: data.DataLoader(make(), 3, shuffle=True, **settings)


DRAWN = {
    "tensor": loading(lambda: torch.randn(12, 2)),
    "split": loading(lambda: split(data.TensorDataset(torch.arange(40)), 12)),
    "nested": loading(
        lambda: data.ConcatDataset([range(6), data.Subset(split(range(40), 9), range(6))])
    ),
    "list": loading(lambda: torch.randn(12).tolist()),
    "own class": loading(Own),
    "workers": loading(OnlyInWorkers, num_workers=1),
    "batches": lambda: list(torch.randn(4, 3)),
    "stream": lambda: data.DataLoader(OwnStream(), 3),
}


def start(make, seed):
    torch.manual_seed(seed)
    return Checkpoint(data=ResumableLoader(make()))


def stopped(ckpt, stop, path):
    """Save after some events, and return the remaining ones."""
    running = events(ckpt.data)
    list(itertools.islice(running, stop))
    ckpt.write(path)
    return list(running)


@stops
@pytest.mark.parametrize("kind", DRAWN)
def test_data_that_is_drawn_anew_warns_once_and_a_seed_makes_it_exact(kind, stop, path):
    rest = stopped(start(DRAWN[kind], 0), stop, path)
    seeded, unseeded = start(DRAWN[kind], 0), start(DRAWN[kind], 1)
    seeded.restore(path), unseeded.restore(path)
    assert list(events(seeded.data)) == rest
    is_replayed = kind in ("batches", "stream") and stop != 5
    with warns("data-position" if is_replayed else "data-changed") as caught:
        assert list(events(unseeded.data)) != rest
    assert len(ours(caught)) == 1
    assert stopped(unseeded, 0, path) == []
    (again := start(DRAWN[kind], 1)).restore(path)
    assert list(events(again.data, 3)) == list(events(unseeded.data, 3))


@stops
def test_data_that_is_tracked_needs_no_seed(stop, path):
    def build(seed):
        ckpt = start(DRAWN["tensor"], seed)
        ckpt.rows = ckpt.data.dataset
        return ckpt

    rest = stopped(build(0), stop, path)
    (new := build(1)).restore(path)
    assert list(events(new.data)) == rest


class Unseeded(Own):
    def __getitem__(self, index):
        return self.rows[index] * (-1 if np.random.default_rng().random() < 0.5 else 1)


@stops
@pytest.mark.parametrize("workers", [0, 1])
def test_augmentation_that_cannot_be_seeded_is_not_taken_for_new_data(stop, workers, path):
    make = loading(Unseeded, num_workers=workers)
    rest = stopped(start(make, 0), stop, path)
    (new := start(make, 0)).restore(path)
    assert len(list(events(new.data))) == len(rest)


HIDDEN = {"rng": np.random.default_rng()}


class WithHiddenRng(Own):
    def __getitem__(self, index):
        return self.rows[index] + HIDDEN["rng"].random()


class Counting(Own):
    def __init__(self):
        super().__init__()
        self.loads = 0

    def __getitem__(self, index):
        self.loads += 1
        return self.rows[index] + self.loads


@stops
@pytest.mark.parametrize("dataset", [WithHiddenRng, Counting])
def test_the_check_advances_no_tracked_state(stop, dataset, path):
    def build():
        ckpt = start(loading(dataset), 0)
        ckpt.rng, ckpt.own = HIDDEN["rng"], Attributes(ckpt.data.dataset)
        return ckpt

    rest = stopped(build(), stop, path)
    (new := build()).restore(path)
    assert list(events(new.data)) == rest


@pytest.mark.parametrize("kind", ["split", "own class"])
def test_a_script_that_changes_its_data_in_each_epoch_does_not_warn(kind, tmp_path):
    def train(ckpt):
        while (epoch := ckpt.data.epoch) < 3:
            ckpt.data.dataset.indices = list(range(6 + 3 * epoch))
            ckpt.data.dataset.rows = torch.arange(6.0 + 3 * epoch) + epoch
            yield from map(digest, ckpt.data)
            yield "end"

    ckpt, unbroken = start(DRAWN[kind], 0), []
    for event in train(ckpt):
        unbroken.append(event)
        ckpt.write(tmp_path / str(len(unbroken)))
    for stop in range(1, len(unbroken)):
        (new := start(DRAWN[kind], 0)).restore(tmp_path / str(stop))
        assert list(train(new)) == unbroken[stop:]


@stops
@pytest.mark.parametrize("kind", ["own class", "stream"])
def test_a_state_of_an_earlier_release_has_nothing_to_compare(kind, stop):
    old, new = (start(DRAWN[kind], 0).data for _ in range(2))
    list(itertools.islice(running := events(old), stop))
    new.load_state_dict({key: value for key, value in old.state_dict().items() if key != "data"})
    assert list(events(new)) == list(running)


INEXACT = ("webdataset, shuffled", "Random draws that go on", "A sampler that counts")
EXACT = {
    f"{name} {number}": make
    for name, makers in pipelines.PIPELINES.items()
    for number, make in enumerate(makers)
    if not name.startswith(INEXACT)
}
QUICK = ("Map-style `DataLoader` 0", "Your own `IterableDataset` 0", "Your own, with")


@pytest.mark.parametrize(
    "name",
    [n if n.startswith(QUICK) else pytest.param(n, marks=pytest.mark.matrix) for n in EXACT],
)
def test_a_resumed_loader_has_the_unbroken_ones_state_after_each_batch(name, tmp_path):
    def states(ckpt):
        for event in events(ckpt.data):
            whole = ckpt.data.state_dict()
            if "Hugging Face stream" in name or "over a stream" in name:
                whole.pop("iterable", None)  # That library's own counters differ after a load.
            with comparing():
                found = event, digest(whole), digest(ckpt.data.state_dict())
            yield found

    def make():
        return EXACT[name](tmp_path)

    ckpt, unbroken = start(make, 0), []
    for found in states(ckpt):
        unbroken.append(found)
        ckpt.write(tmp_path / str(len(unbroken)))
    for stop in (2, 4, 5):
        (new := start(make, stop)).restore(tmp_path / str(stop))
        assert list(states(new)) == unbroken[stop:], stop


def test_a_state_for_comparing_fetches_nothing_and_has_no_settings():
    loader = ResumableLoader(pipelines.Buffered(), resume="state")
    next(iter(loader))
    read = loader.iterable.read
    with_workers = [start(loading(Own, num_workers=n), 0).data for n in (0, 1)]
    with comparing():
        assert loader.state_dict()["batches"] == 1
        assert with_workers[0].state_dict() == with_workers[1].state_dict()
    assert loader.iterable.read == read
