"""Kill a case with SIGKILL at some steps, and compare how it ends with its unbroken run.

A module of cases has `CASES`, `KILLS` and `train(name, folder, seed, before_batch)`. The caller
imports it once, and each start is a fork.
"""

import contextlib
import logging
import multiprocessing
import os
import signal
import warnings
from pathlib import Path

import keepstep
from tests.support.compare import bits

FORK = multiprocessing.get_context("fork")


def _start(pipe, train, name, folder, seed, kill):
    def before_batch(number):
        if number == kill:
            os.killpg(os.getpid(), signal.SIGKILL)

    def record(message, category, *_, **__):
        if issubclass(category, keepstep.KeepstepWarning):
            pipe.send(f"warned: {message}")

    os.setpgid(0, 0)  # The kill then reaches this start's workers too, and nothing else.
    warnings.showwarning = record
    os.dup2(2, 1)  # Progress bars must not mix with the results.
    pipe.send(repr(bits(train(name, folder, seed, before_batch))))


def start(*arguments):
    """Return the exit status of one start, and its warnings followed by its result."""
    ours, theirs = FORK.Pipe(duplex=False)
    process, sent = FORK.Process(target=_start, args=(theirs, *arguments)), []
    process.start()
    theirs.close()
    with contextlib.suppress(EOFError):
        while True:
            sent.append(ours.recv())
    process.join()
    return process.exitcode, sent


def verdict(cases, name, folder):
    status, unbroken = start(cases.train, name, folder / "unbroken", 0, None)
    if status or len(unbroken) != 1:
        return f"the unbroken run has status {status}, after {unbroken[:-1]}"
    # Only the first start has the seed of the unbroken run.
    for seed, kill in enumerate(cases.KILLS):
        ended = start(cases.train, name, folder / "killed", seed, kill)
        if ended != (-signal.SIGKILL, []):
            return f"the start to be killed at {kill} has ended with {str(ended)[:1000]}"
    status, resumed = start(cases.train, name, folder / "killed", 9, None)
    if (status, resumed) != (0, unbroken):
        return f"the last start has status {status} and other bits, after {resumed[:-1]}"
    return "same bits, no warning"


def print_verdicts(cases, folder, names):
    logging.disable(logging.WARNING)
    for number, name in enumerate(names or cases.CASES):
        print(f"{name}: {verdict(cases, name, Path(folder, str(number)))}", flush=True)
