"""Clocks, and the state of the disk and the page cache around them."""

import gc
import os
import shutil
import time
from pathlib import Path


def seconds(action, *, collect=True):
    if collect:
        gc.collect()
        gc.freeze()  # So that nobody pays for collecting the objects of the other frameworks.
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _each_descriptor(folder, act, *, folders):
    for path in (*Path(folder).rglob("*"), Path(folder)):
        if folders or path.is_file():
            fd = os.open(path, os.O_RDONLY)
            act(fd)
            os.close(fd)


def sync(folder):
    _each_descriptor(folder, os.fsync, folders=True)


def evict(folder):
    _each_descriptor(
        folder, lambda fd: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED), folders=False
    )


def warm(folder):
    """Bring a folder's files into the page cache."""
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with open(path, "rb", buffering=0) as file:
            block = bytearray(8 << 20)
            while file.readinto(block):
                pass


def empty(folder):
    """Clear a folder, and let the disk finish with that before anything is timed."""
    shutil.rmtree(folder, ignore_errors=True)
    os.makedirs(folder)
    os.sync()


def extra_mib(action):
    """How far the process's resident memory rises during an action."""

    def status(field):
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024

    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    action()
    return status("VmHWM") - before
