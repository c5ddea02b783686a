"""A container that another thread changes is saved as it was at one moment."""

import collections
import enum
import sys
import threading
import time

import pytest

import keepstep

SIZE = 5000


class Tag(enum.Enum):
    """Its hash is Python code, during which another thread can get a turn."""

    A = 1


class Giver:
    def __init__(self, window):
        self.window = window

    def state_dict(self):
        return self.window

    def load_state_dict(self, state):
        self.window = state


@pytest.fixture(autouse=True)
def _frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("track", [lambda window: window, Giver])
@pytest.mark.parametrize(
    ("cls", "key"),
    [
        (dict, int),
        (dict, lambda number: f"k/{number}"),
        (dict, lambda number: (number, Tag.A)),
        (collections.OrderedDict, int),
        (collections.OrderedDict, lambda number: (number, Tag.A)),
        (collections.Counter, lambda number: (number, Tag.A)),
    ],
)
def test_each_key_keeps_its_value(path, cls, key, track):
    window, stop = cls({key(number): number for number in range(SIZE)}), threading.Event()

    def slide():
        number = SIZE
        while not stop.is_set():
            window[key(number)] = number
            del window[key(number - SIZE)]
            number += 1
            time.sleep(1e-5)

    thread = threading.Thread(target=slide)
    thread.start()
    try:
        for _ in range(3):
            keepstep.save(path, {"it": track(window)})
            ckpt = keepstep.Checkpoint(it=track(cls()))
            ckpt.restore(path)
            saved = getattr(ckpt.it, "window", ckpt.it)
            first = min(saved.values())
            assert len(saved) in (SIZE, SIZE + 1)
            assert list(saved.items()) == [(key(n), n) for n in range(first, first + len(saved))]
    finally:
        stop.set()
        thread.join()
