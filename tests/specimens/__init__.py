"""One catalogue of small training runs from every framework, for the conformance tests.

A specimen is a function of `(seed, width)` that makes a run as a script would at its start, with
whatever the framework builds lazily still unbuilt. Its step is a pure function of the run's state
and the step's number. `values` reads that state with the framework's own means.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import keepstep

CATALOGUE = {}


@dataclass
class Run:
    ckpt: keepstep.Checkpoint
    step: Callable
    read: Callable
    # Makes the weights, and not the optimizer's slots.
    build: Callable = lambda: None

    def train(self, first, last):
        for number in range(first, last):
            self.step(*batch(number))
        return self

    def values(self):
        return [np.array(value) for value in self.read()]


def batch(number):
    rng = np.random.default_rng(number)
    return rng.normal(size=(6, 3)).astype("float32"), rng.normal(size=(6, 2)).astype("float32")


def specimen(function):
    CATALOGUE[function.__name__] = function
    return function
