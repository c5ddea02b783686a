"""Cut the power under a real file system, as far as its kernel driver can tell.

The file system is an image on a loop device, in a mount namespace of its own. That needs root. A
cut shuts it down without flushing its journal. This does not model a drive's own cache.
"""

import fcntl
import os
import random
import shutil
import signal
import struct
import subprocess
import sys
import time
import traceback
import warnings
from pathlib import Path

import keepstep
from keepstep.storage.local import LocalStore
from tests.support import codes, runs

FILE_SYSTEMS = ("ext4", "xfs", "btrfs")
SIZE = 150_001  # Enough for direct I/O.
MILESTONE_EVERY = 8
_SHUTDOWN, _WITHOUT_FLUSHING = 0x8004587D, 2
_UNAVAILABLE = 77


def run(folder, count, rng):
    """Shares the cuts out among the file systems that can be made and mounted here."""
    kinds = [kind for kind in FILE_SYSTEMS if _cut(folder, kind, 0, 0) is not None]
    if not kinds:
        return "skipped, since no loop device can be mounted here"
    shares = {kind: len(range(at, count, len(kinds))) for at, kind in enumerate(kinds)}
    results = [_cut(folder, kind, share, rng.random()) for kind, share in shares.items()]
    in_flight, acknowledged = map(sum, zip(*results, strict=True))
    spread = ", ".join(f"{share:,} on {kind}" for kind, share in shares.items())
    return (
        f"{count:,} cuts ({spread}), {in_flight:,} of them during a save or a deletion; "
        f"{acknowledged:,} saves and rollbacks acknowledged, none lost, and no milestone lost"
    )


def _cut(folder, kind, count, seed):
    if os.geteuid() != 0 or not (shutil.which("unshare") and shutil.which(f"mkfs.{kind}")):
        return None
    # In a shared namespace, other processes' copies of the mount would keep it alive.
    command = ["unshare", "--mount", sys.executable, "-m", __name__, folder, kind, count, seed]
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    if count == 0 and done.returncode != 0:
        return None
    done.check_returncode()
    return tuple(map(int, done.stdout.split()))


def _manager(top, max_to_keep, has_mirror, **settings):
    keep = keepstep.policies.EverySteps(MILESTONE_EVERY)
    mirror = keepstep.Mirror(top / "mirror", 1) if has_mirror else None
    return runs.manager_for(top / "run", max_to_keep, SIZE, keep=keep, mirror=mirror, **settings)


def _work(top, has_mirror, pipe, rng):
    """Says what it is about to do, and what has been acknowledged. Versions only ever grow."""
    # The cut causes warnings. A call that could not record something has not acknowledged it.
    warnings.simplefilter("ignore", keepstep.KeepstepWarning)
    warnings.filterwarnings("error", codes.pattern("history-not-written"))
    options = keepstep.CheckpointOptions(direct_io=rng.random() < 0.7)
    how = {"blocking": rng.random() < 0.5, "incremental": rng.random() < 0.5, "options": options}
    manager = _manager(top, rng.randint(1, 2), has_mirror, **how)
    manager.restore_or_initialize()
    version = manager.checkpoint.version
    while True:
        if rng.random() < 0.1 and len(manager.checkpoints) > 1:
            os.write(pipe, b"leaving %d\n" % version)
            manager.rollback(before=version // 2)
            os.write(pipe, b"done %d\n" % manager.checkpoint.version)
            time.sleep(rng.uniform(0, 0.05))
        version += 1
        os.write(pipe, b"trying %d\n" % version)
        runs.save(manager, version // 2, version)  # So every other save replaces a step.
        manager.wait()
        os.write(pipe, b"done %d\n" % version)


def _cut_during_work(top, has_mirror, rng):
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            _work(top, has_mirror, writing, rng)
        except (OSError, keepstep.KeepstepWarning):  # The disk is gone.
            time.sleep(60)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    os.close(writing)
    with open(reading) as lines:
        said = [lines.readline(), lines.readline()]
        time.sleep(rng.uniform(0, 0.15))
        fd = os.open(top, os.O_RDONLY)
        assert os.path.ismount(top), "this would shut down the host's file system"
        assert os.fstat(fd).st_dev != os.stat(top.parent).st_dev
        fcntl.ioctl(fd, _SHUTDOWN, struct.pack("I", _WITHOUT_FLUSHING))
        os.close(fd)
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        return [(word, int(number)) for word, number in map(str.split, [*said, *lines])]


def _trial(image, top, rng):
    has_mirror = rng.random() < 0.4
    said = _cut_during_work(top, has_mirror, rng)
    subprocess.run(["umount", top], check=True)
    subprocess.run(["mount", "-o", "loop", image, top], check=True)
    in_flight = any(top.glob("*/*/unfinished-*"))
    done = [version for word, version in said if word == "done"]
    last = max(at for at, (word, _) in enumerate(said) if word == "done")
    mirror = keepstep.Mirror(top / "mirror", 1) if has_mirror else None
    with runs.manager_for(top / "run", 1, SIZE, mirror=mirror) as manager:  # With no `keep`.
        manager.restore_or_initialize()
        version = runs.version_of(vars(manager.checkpoint))
        if said[-1][0] == "leaving":  # A rollback was under way, so any earlier save will do.
            assert version in done, (version, said)
        else:
            assert version in [number for _, number in said[last:]], (version, said)
        runs.save(manager, 10**6, 10**6)
    kept = {runs.version_of(keepstep.load(path)) // 2 for path in manager.checkpoints}
    assert kept >= {v // 2 for v in done if v // 2 % MILESTONE_EVERY == 0}, (kept, said)
    for path in keepstep.list_checkpoints(top / "mirror"):
        runs.version_of(keepstep.load(path))
    for folder in ("run", "mirror"):
        shutil.rmtree(top / folder, ignore_errors=True)
    LocalStore().sync_folder(str(top))
    return in_flight, len(done)


def _inside(folder, kind, count, rng):
    image, top = folder / f"{kind}.img", folder / kind
    top.mkdir(exist_ok=True)
    image.write_bytes(b"")
    os.truncate(image, 400 << 20)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    for command in ([f"mkfs.{kind}", image], ["mount", "-o", "loop", image, top]):
        if subprocess.run(command, **quiet).returncode:
            sys.exit(_UNAVAILABLE)
    warnings.simplefilter("error")
    try:
        results = [_trial(image, top, random.Random(rng.random())) for _ in range(count)]
    finally:
        subprocess.run(["umount", top])
        image.unlink()
    print(sum(in_flight for in_flight, _ in results), sum(done for _, done in results))


if __name__ == "__main__":
    _inside(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), random.Random(sys.argv[4]))
