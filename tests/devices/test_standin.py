"""Runs `on_standin.py`, in a process that has the stand-in accelerator."""

import os

import pytest

from tests.devices import standin
from tests.support.processes import TORCH, run


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_path_for_accelerators(tmp_path):
    standin.build(library := tmp_path / "standin.so")
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inner'}"]
    env = os.environ | {standin.LIBRARY: str(library)}
    run("-m", "pytest", *options, "tests/devices/on_standin.py", env=env, preload=TORCH)
