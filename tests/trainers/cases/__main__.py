"""Kill each case of one trainer twice in one epoch with SIGKILL, and compare how it ends.

This program imports the trainer once, and forks for each start. It prints a line for each case.
"""

import contextlib
import importlib
import logging
import multiprocessing
import os
import signal
import sys
import warnings
from pathlib import Path

import keepstep
from tests.support.compare import bits

FORK = multiprocessing.get_context("fork")
# What the cases would otherwise import in each process.
PRELOAD = {
    "trainer": (
        *("trl.trainer.dpo_trainer", "trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer"),
        *("sentence_transformers", "galore_torch", "torch._dynamo"),
    ),
    "lightning": ("torch._dynamo",),
    "accelerate": ("torch._dynamo",),
}


def _start(pipe, train, name, folder, seed, kill):
    def before_batch(number):
        if number == kill:
            os.kill(os.getpid(), signal.SIGKILL)

    def record(message, category, *_, **__):
        if issubclass(category, keepstep.KeepstepWarning):
            pipe.send(f"warned: {message}")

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


def main(trainer, folder, *names):
    logging.disable(logging.WARNING)
    cases = importlib.import_module(f"tests.trainers.cases.with_{trainer}")
    for module in PRELOAD.get(trainer, ()):
        importlib.import_module(module)
    for number, name in enumerate(names or cases.CASES):
        print(f"{name}: {verdict(cases, name, Path(folder, str(number)))}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
