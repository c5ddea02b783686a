"""Building and loading the stand-in accelerator, `acc`. Loading it cannot be undone."""

import contextlib
import ctypes
import functools
import os
import subprocess
import types
from pathlib import Path

import torch

LIBRARY = "KEEPSTEP_STANDIN"  # The variable of the environment that has the built one's path.
_COUNTS = (
    *("bytes_to_host", "bytes_to_device", "copies", "unpinned_bytes", "default_stream_bytes"),
    *("waits", "device_waits", "streams", "pinned_allocations", "queued", "used"),
)
generators = [torch.Generator().manual_seed(index) for index in range(2)]


class Numbers(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in (*_COUNTS, "most_used", "pinning_fails")]


def build(library):
    root, source = torch.__path__[0], Path(__file__).with_suffix(".cpp")
    compiling = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-I{root}/include"]
    linking = [f"-L{root}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{root}/lib"]
    subprocess.run(["g++", *compiling, source, "-o", library, *linking], check=True)


@functools.cache
def load():
    """Returns its `Numbers`."""
    torch.ops.load_library(os.environ[LIBRARY])
    torch.utils.rename_privateuse1_backend("acc")
    module = types.ModuleType("acc")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: len(generators),
        current_device=torch.accelerator.current_device_index,
        manual_seed_all=lambda seed: [one.manual_seed(seed) for one in generators],
        manual_seed=lambda seed: generators[module.current_device()].manual_seed(seed),
        get_rng_state=lambda index: generators[index].get_state(),
        set_rng_state=lambda state, index: generators[index].set_state(state),
    )
    torch._register_device_module("acc", module)
    return Numbers.in_dll(ctypes.CDLL(os.environ[LIBRARY]), "numbers")


def draw():
    """Random numbers from the current device's generator."""
    return torch.rand(3, generator=generators[torch.accelerator.current_device_index()])


@contextlib.contextmanager
def counting():
    """Gives an object which, after the block, has by how much each count has grown."""
    before, grown = {name: getattr(load(), name) for name in _COUNTS}, types.SimpleNamespace()
    yield grown
    vars(grown).update({name: getattr(load(), name) - then for name, then in before.items()})


@contextlib.contextmanager
def limited(**limits):
    """A block with other values for `most_used` or `pinning_fails`."""
    numbers = load()
    before = {name: getattr(numbers, name) for name in limits}
    try:
        for name, value in limits.items():
            setattr(numbers, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(numbers, name, value)
