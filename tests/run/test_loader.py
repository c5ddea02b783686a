import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import keepstep
from keepstep import Checkpoint, ResumableLoader
from tests.support.compare import assert_same
from tests.support.datasets import Noisy
from tests.support.warns import warns

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(set_vital|DataLoader will create|multi-threaded)"
)


class Augmented(data.Dataset):
    def __init__(self, size=10):
        self.size, self.loaded, self.transforms = size, [], [np.random.default_rng()]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        noise = random.random(), np.random.rand(), torch.rand(1).item(), self.transforms[0].random()
        return torch.tensor([index, *noise])


class Stream(data.IterableDataset):
    def __iter__(self):
        return (torch.rand(2) + index for index in range(7))


class Shuffles:
    def __init__(self):
        self.rng, self.items = random.Random(5), list(range(4))

    def __iter__(self):
        return iter(self.rng.sample(self.items, 4))


class Cursor(data.IterableDataset):
    """Has its own state, and rests at the end when an epoch is over."""

    def __init__(self):
        self.position, self.resumed = 0, False

    def __iter__(self):
        self.position, self.resumed = self.position * self.resumed, False
        while self.position < 4:
            self.position += 1
            yield self.position + random.random()

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position, self.resumed = state["position"], True


class Endless(Cursor):
    """Each epoch goes on where the last one stopped."""

    def __iter__(self):
        while True:
            self.position += 1
            if self.position % 5 == 0:
                return
            yield self.position


class Rotating(data.Sampler):
    turns = 0

    def __iter__(self):
        self.turns += 1
        return iter(np.roll(np.arange(10), self.turns))

    def state_dict(self):
        return {"turns": self.turns}

    def load_state_dict(self, state):
        self.turns = state["turns"]


def loader(**settings):
    return data.DataLoader(Augmented(), **{"batch_size": 3} | settings)


LOADERS = {
    "shuffled": lambda: loader(shuffle=True),
    "generator": lambda: loader(shuffle=True, drop_last=True, generator=torch.Generator()),
    "unbatched": lambda: loader(batch_size=None, sampler=data.SubsetRandomSampler(range(4))),
    "weighted": lambda: loader(sampler=data.WeightedRandomSampler(range(1, 11), 10)),
    "distributed": lambda: loader(sampler=data.DistributedSampler(range(10), 1, 0)),
    "stateful-sampler": lambda: loader(sampler=Rotating()),
    "stream": lambda: data.DataLoader(Stream(), 2),
    "torchdata": lambda: StatefulDataLoader(range(10), 3, True),
    "list": lambda: [1, 2, 3, 4],
    "own-generator": Shuffles,
    "own-state": Cursor,
    "datasets-state": lambda: data.DataLoader(Endless(), 2),
}
WITH_WORKERS = {
    "workers": lambda: loader(shuffle=True, num_workers=2),
    "persistent": lambda: loader(shuffle=True, num_workers=2, persistent_workers=True),
    "stream-workers": lambda: data.DataLoader(Stream(), 4, num_workers=2),
}


def events(wrapped):
    """Each batch of three epochs, and each end of an epoch."""
    while wrapped.epoch < 3:
        yield from wrapped
        yield f"epoch {wrapped.epoch}"


@pytest.mark.parametrize(
    "kind", [*LOADERS, *(pytest.param(k, marks=pytest.mark.slow) for k in WITH_WORKERS)]
)
def test_an_epoch_goes_on_exactly_from_any_point(run, kind):
    make = (LOADERS | WITH_WORKERS)[kind]
    ckpt, seen = Checkpoint(data=ResumableLoader(make())), []
    ckpt.write(run / "0")
    for event in events(ckpt.data):
        seen.append(event)
        ckpt.write(run / str(len(seen)))
    for count in range(len(seen) if kind in LOADERS else 7):
        resumed = Checkpoint(data=ResumableLoader(make()))
        resumed.restore(run / str(count))
        assert_same(list(events(resumed.data)), seen[count:])


@pytest.mark.parametrize("kind", ["shuffled", "generator", "distributed"])
def test_each_epoch_has_its_own_order_and_each_batch_its_own_noise(kind):
    wrapped = ResumableLoader(LOADERS[kind]())
    first, second = (torch.cat(list(wrapped)) for _ in range(2))
    assert first[:, 0].tolist() != second[:, 0].tolist()
    assert len(first[:, 0].unique()) == len(first) >= 9
    assert len(torch.cat([first, second])[:, 1:].unique()) == 2 * 4 * len(first)


def test_skipped_batches_are_not_loaded(path):
    old, new = (ResumableLoader(data.DataLoader(Augmented(999), 2, True)) for _ in range(2))
    list(itertools.islice(old, 498))
    Checkpoint(data=new).restore(Checkpoint(data=old).write(path))
    assert_same(list(new), list(old))
    assert (len(new.iterable.dataset.loaded), new.epoch, len(new)) == (3, 1, 500)


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_batches_do_not_depend_on_the_workers(context):
    def batches(**settings):
        torch.manual_seed(3)
        return list(ResumableLoader(data.DataLoader(Noisy(), 3, True, **settings)))

    assert_same(batches(num_workers=2, multiprocessing_context=context), batches())


@pytest.mark.slow
def test_a_worker_init_fn_reaches_the_users_dataset():
    def init(_):
        data.get_worker_info().dataset.transforms = [np.random.RandomState(0)]

    first = next(iter(ResumableLoader(loader(num_workers=1, worker_init_fn=init))))
    assert first[0, -1] == pytest.approx(np.random.RandomState(0).random())


def test_the_global_generators_are_left_alone_and_the_seed_decides_the_stream():
    def first_epoch(seed):
        torch.manual_seed(seed)
        wrapped = ResumableLoader(loader(shuffle=True))
        before = keepstep.RandomState().state_dict()
        batches = torch.cat(list(wrapped))
        assert_same(keepstep.RandomState().state_dict(), before)
        return batches.tolist()

    assert first_epoch(1) == first_epoch(1) != first_epoch(2)


def test_a_loop_that_breaks_goes_on_and_a_restore_inside_a_loop_takes_effect(path):
    ckpt, seen = Checkpoint(data=ResumableLoader(range(5))), []
    assert [next(iter(ckpt.data)) for _ in range(2)] == [0, 1]
    ckpt.write(path)
    for item in ckpt.data:
        seen.append(item)
        if seen == [2, 3]:
            ckpt.restore(path)
    assert (seen, ckpt.data.epoch) == ([2, 3, 2, 3, 4], 1)


def test_data_that_has_changed_is_not_resumed_in_silence(path):
    ckpt = Checkpoint(a=ResumableLoader(loader()), b=ResumableLoader(range(5)))
    list(zip(ckpt.a, ckpt.b, range(2), strict=False))
    ckpt.write(path)
    ckpt.a, ckpt.b = ResumableLoader(loader(batch_size=2)), ResumableLoader(range(1))
    ckpt.restore(path)
    for wrapped, names in ((ckpt.a, ["batch_size"]), (ckpt.b, ["range", 1])):
        with warns("data-position", *names):
            list(wrapped)
    with pytest.raises(keepstep.MismatchError, match="resumes by index"):
        Checkpoint(a=ResumableLoader([1])).restore(path)
