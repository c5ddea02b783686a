"""The resume strategies, the warning when one is not exact, and skipping batches."""

import itertools
import logging
import pickle
import time

import numpy as np
import pytest
import torch
from torch.utils import data

from keepstep import Checkpoint, CheckpointManager, ResumableLoader
from keepstep.data.position import fingerprint
from tests.data import pipelines
from tests.data.pipelines import Augmented, Buffered, Stream, events, plain, stop_everywhere
from tests.run import test_loader
from tests.run.test_loader import Cursor, Endless
from tests.support import codes
from tests.support.warns import warns


def resumed(old, new, path, stop=2):
    list(itertools.islice(old, stop))
    Checkpoint(data=new).restore(Checkpoint(data=old).write(path))
    return new


class Counted(Cursor):
    made = 0

    def __iter__(self):
        for item in super().__iter__():
            self.made += 1
            yield item


@pytest.mark.parametrize(("resume", "made"), [("auto", 4), ("replay", 4), ("state", 2)])
def test_a_state_that_is_not_known_to_be_complete_is_used_only_if_asked(resume, made, path):
    old, new = (ResumableLoader(Counted(), resume=resume) for _ in range(2))
    assert list(resumed(old, new, path)) == list(old)
    assert new.iterable.made == made


@pytest.mark.parametrize(
    "make",
    [lambda _: Cursor(), lambda _: data.DataLoader(Endless(), 2), lambda _: pipelines.tf_data()],
)
def test_a_complete_state_is_exact_and_draws_no_warning(make, tmp_path):
    _, outcomes = stop_everywhere(make, tmp_path, "state")
    assert outcomes == [(True, [])] * len(outcomes)


def test_fetching_ahead_for_a_save_changes_no_batch(tmp_path):
    def make(_):
        return data.DataLoader(Endless(), 2)

    unbroken, _ = stop_everywhere(make, tmp_path, "state")
    assert unbroken == list(events(ResumableLoader(make(None), resume="state")))


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (Buffered, ["resume="]),
        (lambda: pipelines.hf_stream(True), ["resume=", "shuffle buffer"]),
    ],
)
def test_a_state_that_loses_something_is_caught(make, names, path):
    old, new = (ResumableLoader(data.DataLoader(make(), 3), resume="state") for _ in range(2))
    with warns("data-position", *names) as caught:
        list(events(resumed(old, new, path)))
    assert len(caught) == 1


def test_a_state_that_was_not_checked_at_the_save_is_told_of(path):
    new = resumed(ResumableLoader(Counted()), ResumableLoader(Counted(), resume="state"), path)
    with warns("data-position", "Counted", "resume="):
        assert len(list(new)) == new.iterable.made == 2


@pytest.mark.parametrize("make", [lambda: pipelines.hf_stream(False), pipelines.grain_data])
def test_a_state_that_is_known_to_be_complete_spares_the_replay(make, path, monkeypatch):
    monkeypatch.setattr("keepstep.data.replay.replay_progress", None)
    old, new = ResumableLoader(make()), ResumableLoader(make())
    assert list(map(plain, resumed(old, new, path))) == list(map(plain, old))


def test_a_map_style_loader_can_be_made_to_replay(path):
    old = ResumableLoader(test_loader.loader(shuffle=True))
    new = resumed(old, ResumableLoader(test_loader.loader(shuffle=True), resume="replay"), path)
    assert list(map(plain, new)) == list(map(plain, old))
    assert len(new.dataset.loaded) == 10


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="'auto', 'state' or 'replay'"):
        ResumableLoader([], resume="fast")
    with pytest.raises(ValueError, match="this list has none"):
        ResumableLoader([], resume="state")
    with pytest.raises(ValueError, match="at least 0"):
        ResumableLoader([]).skip(-1)


@pytest.mark.parametrize(
    ("before", "after", "names"),
    [
        (data.DataLoader(Stream(), 2), data.DataLoader(Stream(), 3), ["batch_size", 2, 3]),
        (
            data.DataLoader(Stream(), 2, num_workers=1),
            data.DataLoader(Stream(), 2),
            ["num_workers"],
        ),
        (data.DataLoader(range(9), 2), data.DataLoader(range(9), 3), ["batch_size", 2, 3]),
        (["a", "b", "c"], ["a", "x", "c"], ["list"]),
    ],
)
def test_a_change_is_told_once_with_its_cause(before, after, names, path):
    new = resumed(ResumableLoader(before), ResumableLoader(after), path)
    with warns("data-position", *names) as caught:
        list(events(new))
    assert len(caught) == 1


def test_a_change_that_loses_nothing_is_only_logged(path, caplog_of_keepstep):
    old, new = (ResumableLoader(data.DataLoader(Augmented(), 3, num_workers=n)) for n in (0, 1))
    assert list(map(plain, resumed(old, new, path))) == list(map(plain, old))
    assert any("num_workers was 0" in line for line in caplog_of_keepstep)


@pytest.fixture
def caplog_of_keepstep():
    lines, logger, handler = [], logging.getLogger("keepstep"), logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield lines
    logger.removeHandler(handler)
    logger.setLevel(level)


def test_only_a_long_replay_shows_itself_and_the_faster_choice(
    path, caplog_of_keepstep, monkeypatch
):
    def lines():
        old, new = (ResumableLoader(pipelines.hf_stream(True)) for _ in range(2))
        list(resumed(old, new, path, stop=5))
        return [line for line in caplog_of_keepstep if "Replaying" in line]

    now = [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    assert lines() == []
    monkeypatch.setattr("keepstep.data.replay._FIRST_LINE_SECONDS", 0)
    [line] = lines()
    assert 'batch 1 of 5. resume="state" would go there at once, and lose the samples' in line


def test_fingerprints_tell_batches_apart_whatever_holds_them():
    import tensorflow as tf

    makers = [
        lambda n: {"x": torch.full((3, 100_000), n), "meta": object()},
        lambda n: torch.full((4, 4), n).T[::2],
        lambda n: [np.array([str(n)]), None],
        lambda n: np.array([n, "a"], object),
        lambda n: (tf.constant([str(n)]), tf.zeros(2)),
        lambda n: tf.fill((2,), n),
    ]
    for make in makers:
        assert fingerprint(make(1)) == fingerprint(make(1)) != fingerprint(make(2))
    assert fingerprint(object()) is None
    assert fingerprint([type("Odd", (dict,), {"values": None})(), 1]) == fingerprint(1)


SKIPPED = {
    "map": lambda: data.DataLoader(Augmented(), 3, True),
    "stream": lambda: data.DataLoader(Stream(), 3),
    "state": lambda: data.DataLoader(pipelines.hf_stream(False), 3),
    "accelerate": lambda: pipelines.prepared(Augmented(), True),
    "tf.data": pipelines.tf_data,
}


def batches(loader, epochs=4):
    return [event for event in events(loader, epochs) if not isinstance(event, str)]


@pytest.mark.parametrize("n", [0, 2, 3, 9])
@pytest.mark.parametrize("kind", SKIPPED)
def test_roll_back_skip_and_go_on(kind, n, run):
    ckpt = Checkpoint(data=ResumableLoader(SKIPPED[kind]()))
    manager = CheckpointManager(ckpt, run)
    next(iter(ckpt.data))
    manager.save(1)
    expected = batches(ckpt.data)[n:]
    manager.rollback()
    ckpt.data.skip(n)
    manager.save(2)
    assert batches(ckpt.data) == expected
    new = Checkpoint(data=ResumableLoader(SKIPPED[kind]()))
    new.restore(run)
    assert batches(new.data) == expected


@pytest.mark.parametrize("kind", SKIPPED)
def test_a_skip_inside_a_loop_takes_effect(kind, path):
    old, new = (ResumableLoader(SKIPPED[kind]()) for _ in range(2))
    resumed(old, new, path, stop=0)
    seen = []
    for batch in new:
        seen.append(plain(batch))
        new.skip(1)
    assert seen == list(map(plain, old))[::2]


def test_a_map_style_loader_does_not_load_what_it_skips():
    loader = ResumableLoader(test_loader.loader())
    loader.skip(7)
    assert (loader.epoch, loader.index) == (1, 3)
    assert len(list(loader)) == len(loader.dataset.loaded) == 1


def test_it_stands_in_for_the_loader_that_it_wraps():
    bare = data.DataLoader(range(4), 2)
    loader = ResumableLoader(bare)
    for name in ("dataset", "sampler", "batch_sampler", "batch_size", "collate_fn", "drop_last"):
        assert getattr(loader, name) is getattr(bare, name)
    assert len(list(loader)) == 2
    loader.collate_fn = sum
    assert list(loader) == [1, 5]
    assert not hasattr(loader, "nothing")
    loader.dataset = bare.dataset  # Which the bare one would refuse.


class Asking(Augmented):
    def __getitem__(self, index):
        return data.get_worker_info().dataset is self


def test_workers_see_the_users_own_dataset():
    assert all(ResumableLoader(data.DataLoader(Asking(), None, num_workers=1)))


class Forever(Endless):
    def __iter__(self):
        while True:
            self.position += 1
            yield self.position


def test_a_state_from_an_epoch_that_was_cut_short_is_told_of(path):
    old = ResumableLoader(Cursor())
    next(iter(old))
    old.set_epoch(1)
    with warns("data-position", "Cursor", "epoch 1"):
        list(resumed(old, ResumableLoader(Cursor()), path, stop=0))


LIMITED = SKIPPED | {
    "own state": Cursor,
    "carried over": Forever,
    "stateful sampler": test_loader.LOADERS["stateful-sampler"],
}


@pytest.mark.parametrize("limit", [2, 4])
@pytest.mark.parametrize("kind", LIMITED)
def test_epochs_of_a_fixed_length_with_set_epoch(kind, limit, run):
    def train(ckpt, saves):
        loader, seen = ckpt.data, []
        for epoch in range(loader.epoch, 3):
            loader.set_epoch(epoch)
            for batch in itertools.islice(loader, limit - loader.index):
                seen.append(plain(batch))
                if saves:
                    ckpt.write(run / str(len(seen)))
        return seen

    unbroken = train(Checkpoint(data=ResumableLoader(LIMITED[kind]())), saves=True)
    assert len(unbroken) == 3 * limit
    for stop in range(1, len(unbroken)):
        ckpt = Checkpoint(data=ResumableLoader(LIMITED[kind]()))
        ckpt.restore(run / str(stop))
        assert train(ckpt, saves=False) == unbroken[stop:], stop


@pytest.mark.parametrize("kind", ["map", "stream"])
def test_a_loader_that_has_not_begun_can_be_sent_to_another_process(kind):
    loader = ResumableLoader(SKIPPED[kind]())
    assert batches(pickle.loads(pickle.dumps(loader))) == batches(loader)


def test_an_iterator_resumes_in_its_first_epoch_and_is_caught_in_a_later_one(path):
    old = ResumableLoader(itertools.count())
    assert next(iter(resumed(old, ResumableLoader(itertools.count()), path))) == 2
    old.set_epoch(1)
    with warns("data-position", "count", "epoch 1"):
        next(iter(resumed(old, ResumableLoader(itertools.count()), path, stop=0)))


def test_accelerates_own_state_is_known_to_lose_the_order(tmp_path):
    def make(_):
        return pipelines.prepared(range(12), True, use_stateful_dataloader=True)

    _, outcomes = stop_everywhere(make, tmp_path, "state")
    assert all(
        len(told) == 1 and codes.matches(told[0], "data-position", "shuffled")
        for _, told in outcomes
    )


def test_a_batch_that_is_fetched_ahead_and_then_dropped_is_told_of(path):
    old, new, unsaved = (ResumableLoader(Forever(), resume="state") for _ in range(3))
    for loader in (old, resumed(old, new, path)):
        with warns("data-position", "Forever", "resume="):
            loader.set_epoch(1)
    next(iter(unsaved))
    unsaved.set_epoch(1)
    assert next(iter(unsaved)) == 2
