"""`Attributes` follows plain objects in lists and dicts, and leaves functions there alone."""

import threading
from collections import deque

import numpy as np
import pytest

import keepstep
from keepstep import Attributes, Checkpoint
from tests.support.compare import assert_same


class Arm:
    def __init__(self, seed):
        self.rng, self.pulls = np.random.default_rng(seed), seed
        self.mean = self.rng.random(2)

    def values(self):
        return self.pulls, self.mean, self.rng.bit_generator.state


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def carry(path, old, new, **options):
    saved = Checkpoint(it=Attributes(old, **options)).write(path)
    Checkpoint(it=Attributes(new, **options)).restore(saved).assert_consumed()


COLLECTIONS = {
    "list": list,
    "tuple": tuple,
    "deque": deque,
    "dict": lambda arms: dict(enumerate(arms)),
    "nested": lambda arms: {"groups": [[arm] for arm in arms]},
}


@pytest.mark.parametrize("kind", COLLECTIONS)
def test_the_objects_are_filled_in_place(kind, path):
    old, new, collect = [Arm(1), Arm(2)], [Arm(3), Arm(4)], COLLECTIONS[kind]
    holder = Holder(arms=collect(new))
    carry(path, Holder(arms=collect(old)), holder)
    assert_same([arm.values() for arm in new], [arm.values() for arm in old])
    assert holder.arms == collect(new)


@pytest.mark.parametrize(("kind", "live"), [("list", 1), ("list", 5), ("deque", 5), ("dict", 0)])
def test_a_collection_that_has_grown_or_shrunk_comes_back(kind, live, path):
    def build(numbers):
        return Holder(items=COLLECTIONS[kind](Holder(n=n, mean=np.full(2, n)) for n in numbers))

    carry(path, old := build(range(3)), new := build(range(9, 9 + live)))
    assert len(new.items) == 3
    assert_same([vars(new.items[n]) for n in range(3)], [vars(old.items[n]) for n in range(3)])


def test_an_object_that_is_reached_twice_stays_one(path):
    def build(seed):
        arms = [Arm(seed), Arm(seed + 1)]
        return Holder(arms=arms, by_name={"best": arms[1]})

    carry(path, build(1), new := build(5))
    assert new.by_name["best"] is new.arms[1]
    assert new.arms[1].pulls == 2


def test_functions_stay_where_they_are(path):
    old = Holder(steps=[np.tanh, Arm(1), abs, 7], hooks={"end": print, "calls": 3})
    new = Holder(steps=[np.exp, Arm(2), len, 0], hooks={"end": repr, "calls": 0})
    carry(path, old, new)
    assert (new.steps[0], new.steps[1].pulls, *new.steps[2:]) == (np.exp, 1, len, 7)
    assert new.hooks == {"end": repr, "calls": 3}


def test_what_is_excluded_is_neither_stored_nor_changed(path):
    def build(seed):
        workers = [Holder(lock=threading.Lock(), done=seed)]
        return Holder(workers=workers, token=f"secret-{seed}", count=seed)

    with pytest.raises(keepstep.UnsupportedError, match="it/workers/0/lock"):
        carry(path, build(1), build(2))
    carry(path, build(1), new := build(2), exclude=["token", "workers/*/lock"])
    assert (new.count, new.workers[0].done, new.token) == (1, 1, "secret-2")
    assert not any(b"secret" in file.read_bytes() for file in path.iterdir())


def test_an_empty_list_gets_its_objects_once_the_class_is_known(path):
    class Episode:
        def __init__(self, length):
            self.length = length

    new = Holder(episodes=[], current=None)
    carry(path, Holder(episodes=[Episode(3), Episode(4)], current=None), new)
    assert [(type(one), one.length) for one in new.episodes] == [(Episode, 3), (Episode, 4)]


def test_a_mismatch_inside_an_item_changes_nothing(path):
    old, new = Holder(count=1, arms=[Arm(1)]), Holder(count=2, arms=[Holder(size=2)])
    with pytest.raises(keepstep.MismatchError, match="it/arms/0"):
        carry(path, old, new)
    assert (new.count, vars(new.arms[0])) == (2, {"size": 2})
