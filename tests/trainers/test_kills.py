"""Jobs that get SIGKILL at random moments, saves included, end on the bits of unbroken ones."""

import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT


@pytest.mark.timeout(600)
@pytest.mark.parametrize("trainer", ["trainer", "accelerate", "lightning"])
def test_on_one_rank_and_on_two_under_ddp_and_fsdp(trainer, run):
    command = [sys.executable, "-m", "tests.trainers.killing", trainer, run, "--kills", "4"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^(\w+): .* on the same bits", done.stdout, re.M) == ["one", "ddp", "fsdp"]
