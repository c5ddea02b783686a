"""SIGKILL a saving process at random moments, and resume after each."""

import os
import signal
import time
import traceback

import keepstep
from tests.support import runs

SIZE = 150_001  # Enough for direct I/O.


def _save_for_ever(run, acknowledge, rng):
    settings = {"blocking": rng.random() < 0.5, "incremental": rng.random() < 0.5}
    manager = runs.manager_for(run, rng.randint(1, 3), SIZE, **settings)
    manager.restore_or_initialize()
    os.write(acknowledge, b"ready\n")
    while True:
        version = manager.checkpoint.version + 1
        runs.save(manager, version // 2, version)  # So every other save overwrites.
        manager.wait()
        os.write(acknowledge, b"%d\n" % version)


def _kill_one(run, rng):
    """Returns the versions that the process acknowledged before it died."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            _save_for_ever(run, writing, rng)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    os.close(writing)
    with open(reading) as acknowledgements:
        acknowledgements.readline()
        # On a slow machine no save fits into the pause, so some kills wait for one to be done.
        first = [acknowledgements.readline()] if rng.random() < 0.5 else []
        time.sleep(rng.uniform(0, 0.08))
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        return [int(line) for line in (*first, *acknowledgements)]


def run(folder, count, rng):
    run, version, acknowledged, mid_save = folder / "run", 1, 0, 0
    runs.save(runs.manager_for(run, size=SIZE), 0, version)
    for _ in range(count):
        acks = _kill_one(run, rng)
        last = max(acks, default=version)
        mid_save += any(run.glob("*/unfinished-*"))
        version = runs.resume(run, SIZE)
        assert version in (last, last + 1), f"resumed from {version} after {last} was acknowledged"
        for path in keepstep.list_checkpoints(run):
            runs.version_of(keepstep.load(path))
        acknowledged += len(acks)
    runs.save(runs.resumed_manager(run, size=SIZE), 0, version)
    runs.assert_no_litter(run)
    return (
        f"{count:,} SIGKILLs, {mid_save:,} of them with a save or a deletion under way; "
        f"{acknowledged:,} saves acknowledged, none lost, no wrong value, no leftover files"
    )
