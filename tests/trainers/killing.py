"""Kill a trainer's job at random moments, until enough of its runs have ended on the same bits.

It runs as a program, which imports the trainer once and forks the ranks of each job.
"""

import argparse
import importlib
import logging
import multiprocessing
import os
import random
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
import torch.distributed.fsdp

import keepstep
from keepstep.catalog.scanning import scan
from keepstep.formats.entries import EntryState
from keepstep.storage.locate import locate
from tests.support import codes, engines, processes
from tests.support.compare import bits
from tests.support.ranks import free_port, join_job

FORK = multiprocessing.get_context("fork")


def _rank(rank, size, port, pipe, train, *arguments):
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", keepstep.KeepstepWarning)
    # These follow a kill during a run's first save, or during Lightning's last.ckpt.
    codes.ignore("unrecognized-checkpoints|first-save-unfinished|last-checkpoint-missing")
    codes.ignore("damaged-checkpoint", "last.ckpt")
    if size > 1:
        job = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GROUP_RANK": 0}
        os.environ.update(
            {name: str(value) for name, value in job.items()}, TORCHELASTIC_RUN_ID="a"
        )
        join_job(rank, size, port)
    pipe.send("joined")
    pipe.send(repr(bits(train(*arguments))))


def run_job(size, is_time_to_kill, train, *arguments):
    """What each rank has ended with and how long that took, or `None` if they were killed."""
    port, pipes, ranks = free_port(), [], []
    for rank in range(size):
        ours, theirs = FORK.Pipe(duplex=False)
        ranks.append(FORK.Process(target=_rank, args=(rank, size, port, theirs, train, *arguments)))
        ranks[-1].start()
        theirs.close()
        pipes.append(ours)
    try:
        assert [pipe.recv() for pipe in pipes] == ["joined"] * size
        began = time.monotonic()
        while not all(pipe.poll(0.002) for pipe in pipes):
            if is_time_to_kill(time.monotonic() - began):
                return None
        return [pipe.recv() for pipe in pipes], time.monotonic() - began
    finally:
        # All are stopped at one moment, or some would first fail for want of the others.
        for process in ranks:
            process.kill()
        for process in ranks:
            process.join()


def unfinished(folder):
    """The saves and the deletions in a run folder that were cut short."""
    if not folder.exists():
        return set()
    entries = scan(*locate(folder)).entries
    return {one.path for one in entries if one.has_leftovers or one.state is EntryState.UNFINISHED}


def kill_until_it_ends(size, train, folder, layout, limit, chance, kills):
    """What a run ends with. Half of its kills wait for a save, and `kills` counts them."""
    while True:
        moment, waits, earlier = chance.uniform(0, limit), chance.random() < 0.5, unfinished(folder)

        def is_time(seconds, moment=moment, waits=waits, earlier=earlier):
            return seconds > moment and (not waits or unfinished(folder) - earlier)

        if ended := run_job(size, is_time, train, folder, layout):
            return ended[0]
        kills["in saves" if unfinished(folder) - earlier else "elsewhere"] += 1
        limit *= 1.1  # On a machine that has become busy, the run still has to end.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=["trainer", "accelerate", "lightning"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layouts", nargs="+", default=["one", "ddp", "fsdp"])
    parser.add_argument("--kills", type=int, default=50, help="for each layout")
    args, chance = parser.parse_args(), random.Random(0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    train = importlib.import_module(f"tests.trainers.with_{args.trainer}").resume_or_start
    torch.optim.Adam([torch.zeros(1)]).step()  # So that no job pays for its late imports.
    # Accelerate imports DeepSpeed, if it is installed, when it first unwraps a model.
    processes.prepare_to_fork(*(["gcsfs"] if args.trainer == "lightning" else engines.MODULES))
    for layout in args.layouts:
        size, root = 1 if layout == "one" else 2, args.folder / layout
        unbroken, seconds = run_job(size, lambda now: now > 120, train, root / "unbroken", layout)
        kills, runs = Counter(), 0
        while kills.total() < args.kills or not kills["in saves"]:
            folder, runs = root / f"run-{runs}", runs + 1
            ended = kill_until_it_ends(size, train, folder, layout, seconds * 0.7, chance, kills)
            assert ended == unbroken, f"{folder} has ended on other bits."
        in_saves = kills["in saves"]
        print(f"{layout}: {kills.total()} kills, {in_saves} in saves, {runs} runs on the same bits")


if __name__ == "__main__":
    main()
