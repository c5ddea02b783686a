"""What a mirror costs training, and how quickly it copies to a bucket with limited bandwidth."""

import contextlib
import os
import time
import warnings
from functools import partial
from statistics import median

import obstore

import keepstep
from benchmarks import timing, workloads
from benchmarks.tables import table, verdicts
from tests.support.s3 import in_a_process

BANDWIDTH, PART = 40 << 20, 8 << 20


def _stall(manager):
    """A mirror is copying all the while, since one copy outlasts these saves."""
    stalls = []
    for _ in range(12):
        stalls.append(timing.seconds(manager.save))
        manager.wait()
    return median(stalls[1:])


def _bare_upload(bucket, size):
    """As many bytes, straight from memory. It too waits for the server to join its parts."""
    store, part = obstore.store.from_url(bucket.url, **bucket.options.storage), bytes(PART)
    parts = (part for _ in range(size // PART))
    obstore.put(store, "bare", parts, use_multipart=True, chunk_size=PART, max_concurrency=6)
    obstore.delete(store, "bare")


def cost(_, folder, rounds):
    timing.empty(folder)
    ckpt = keepstep.Checkpoint(state=workloads.large())
    size = workloads.size_of(ckpt.state)
    make = partial(keepstep.CheckpointManager, ckpt, max_to_keep=1, blocking=False)
    plain, never = make(os.path.join(folder, "plain")), keepstep.policies.EverySteps(1000)
    with in_a_process("", BANDWIDTH) as bucket:
        bare = timing.seconds(partial(_bare_upload, bucket, size))
        mirror = keepstep.Mirror(f"{bucket.url}/copy", 1, when=never, options=bucket.options)
        with make(os.path.join(folder, "copied"), mirror=mirror) as manager:
            manager.save()
            manager.wait()
            began = time.perf_counter()
            memory = timing.extra_mib(manager.wait_for_mirror)
            seconds = time.perf_counter() - began
        before = _stall(plain)
        mirror = keepstep.Mirror(f"{bucket.url}/run", 1, options=bucket.options)
        during = _stall(mirrored := make(os.path.join(folder, "mirrored"), mirror=mirror))
        warnings.simplefilter("ignore")
    with contextlib.suppress(OSError):  # Its server is gone, which is quicker than waiting.
        mirrored.close()
    without = (before + _stall(plain)) / 2
    row = [
        without,
        during,
        BANDWIDTH >> 20,
        size / bare / 2**20,
        size / seconds / 2**20,
        round(memory),
    ]
    print(
        table(
            ["stall", "with a mirror", "limit, MiB/s", "bare upload", "copy", "its memory, MiB"],
            [row],
        )
    )
    ratios = [
        ("stall, to that without", during / without, 1.1),
        ("time of the copy, to a bare upload's", seconds / bare, 1.25),
        ("memory, to 256 MiB", memory / 256, 1),
    ]
    print(verdicts("mirror", ratios))
