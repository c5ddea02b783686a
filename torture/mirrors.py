"""Kill a run that has a mirror in a bucket, wipe its disk, take the bucket down, and restart it."""

import logging
import os
import shutil
import signal
import time
import traceback
from collections import Counter
from dataclasses import replace

import keepstep
from keepstep.policies import EverySteps
from tests.support import codes, runs
from tests.support.s3 import in_a_process

SIZE = 1_100_000  # Which is uploaded in parts.


class _Reports(logging.Handler):
    def __init__(self, pipe):
        super().__init__()
        self._pipe = pipe

    def emit(self, record):
        words = record.getMessage().split()
        if words[0] in ("Saved", "Mirrored"):
            step = words[1].rstrip(":").rpartition("-")[2]
            os.write(self._pipe, f"{words[0]} {step}\n".encode())


def _job(folder, bucket, pipe, rng):
    codes.ignore("mirror-failed|cleanup-failed|unrecognized-checkpoints")
    logger = logging.getLogger("keepstep")
    logger.setLevel(logging.INFO)
    logger.addHandler(_Reports(pipe))
    options = replace(bucket.usual_options, retry_seconds=0.2)
    when = EverySteps(rng.randint(1, 3))
    mirror = keepstep.Mirror(f"{bucket.url}/run", rng.randint(1, 2), when=when, options=options)
    how = {"blocking": rng.random() < 0.5, "incremental": rng.random() < 0.5}
    manager = runs.manager_for(folder, 1, SIZE, mirror=mirror, **how)
    try:
        manager.restore_or_initialize()
    except OSError:
        os.write(pipe, b"Refused 0\n")
        time.sleep(60)
    os.write(pipe, b"Resumed %d\n" % runs.version_of(vars(manager.checkpoint)))
    while True:
        version = manager.checkpoint.version + 1
        runs.save(manager, version, version)
        time.sleep(0.03)


def _life(folder, bucket, rng, meanwhile):
    """Start a job, do something once it has looked for its run, and kill it. Gives its reports."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            _job(folder, bucket, writing, rng)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    os.close(writing)
    with open(reading) as lines:
        reports = []
        for line in lines:
            reports.append(line)
            if line.startswith(("Resumed", "Refused")):
                break
        meanwhile()
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        return [(word, int(number)) for word, number in map(str.split, [*reports, *lines])]


def run(folder, count, rng):
    down, local = folder / "down", folder / "run"
    newest, counts = Counter(), Counter()

    def meanwhile():
        time.sleep(rng.uniform(0, 1))
        if not down.exists() and rng.random() < 0.3:
            counts["outages"] += 1
            down.touch()
            time.sleep(rng.uniform(0, 0.7))
            if rng.random() < 0.7:
                down.unlink()
                time.sleep(rng.uniform(0, 0.7))

    with in_a_process(down_if=down) as bucket:
        for _ in range(count):
            rng.random()  # So that the next child draws other settings.
            was_down, before = down.exists(), newest.copy()
            reports = _life(local, bucket, rng, meanwhile)
            assert ("Refused" in dict(reports)) == was_down, reports
            for word, step in reports:
                counts[word] += 1
                newest[word] = max(newest[word], step)
                if word == "Resumed":
                    assert step >= max(before["Mirrored"], before["Saved"]), (step, before)
            if was_down:
                down.unlink()
            if rng.random() < 0.4:
                counts["wipes"] += 1
                shutil.rmtree(local, ignore_errors=True)
                newest["Saved"] = 0
    assert counts["Mirrored"]
    return (
        f"{count:,} SIGKILLs, {counts['wipes']:,} wiped disks and {counts['outages']:,} outages; "
        f"{counts['Saved']:,} saves, {counts['Mirrored']:,} of them reported as mirrored; "
        f"{counts['Refused']:,} restarts refused during an outage, and each other found at least "
        "the last mirrored save, or the last save if the disk was there"
    )
