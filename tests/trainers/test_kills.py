"""Jobs that get SIGKILL at random moments, saves included, end on the bits of unbroken ones."""

import re

import pytest

from tests.support import processes


@pytest.mark.timeout(600)
@pytest.mark.parametrize("trainer", ["trainer", "accelerate", "lightning"])
def test_on_one_rank_and_on_two_under_ddp_and_fsdp(trainer, run):
    command = ["-m", "tests.trainers.killing", trainer, run, "--kills", "4"]
    done = processes.run(*command, preload=processes.TORCH)
    assert re.findall(r"^(\w+): .* on the same bits", done.stdout, re.M) == ["one", "ddp", "fsdp"]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("trainer", ["trainer", "accelerate"])
def test_under_fsdp1_and_deepspeed(trainer, run):
    layouts = ["fsdp1", "zero2", "zero3"]
    command = ["-m", "tests.trainers.killing", trainer, run, "--kills", "3", "--layouts", *layouts]
    done = processes.run(*command, preload=processes.TORCH)
    assert re.findall(r"^(\w+): .* on the same bits", done.stdout, re.M) == layouts
