"""The table in the docs, of what was killed with SIGKILL and ended on the unbroken run's bits."""

import importlib
import re
from pathlib import Path

import pytest

from tests.support import processes

PAGE = Path(__file__).parents[2] / "docs/trainers.md"
TRAINERS = {
    "Trainer": "trainer",
    "Lightning": "lightning",
    "Keras": "keras",
    "Accelerate": "accelerate",
}


def table():
    """For each trainer, the cases that the page lists."""
    section = PAGE.read_text().partition("## What is tested")[2].partition("\n## ")[0]
    found = {}
    for trainer, cases in re.findall(r"^\| (\w+) \|.*\| (`.*`) \|$", section, re.M):
        found.setdefault(TRAINERS[trainer], []).extend(re.findall("`(.+?)`", cases))
    return found


def cases_of(trainer):
    return importlib.import_module(f"tests.trainers.cases.with_{trainer}")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("trainer", TRAINERS.values())
def test_each_entry_is_killed_twice_in_one_epoch_and_ends_on_the_same_bits(trainer, run):
    listed = table()[trainer]
    assert sorted(listed) == sorted(cases_of(trainer).CASES)
    done = processes.run("-m", "tests.trainers.cases", trainer, run, *listed)
    assert done.stdout.splitlines() == [f"{name}: same bits, no warning" for name in listed]


@pytest.mark.parametrize("trainer", ["trainer", "lightning", "keras"])
def test_each_stock_callback_is_covered_or_exempted(trainer):
    cases = cases_of(trainer)
    assert cases.stock_callbacks() - cases.EXEMPT.keys() == set(cases.CALLBACKS)
