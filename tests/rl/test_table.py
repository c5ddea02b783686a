"""The table in the docs, of what was killed with SIGKILL and ended on the unbroken run's bits."""

import importlib
import inspect
import os
import re

import pytest
from stable_baselines3.common import callbacks as stock

from tests.rl.cases import with_sb3
from tests.support import processes

PAGE = processes.ROOT / "docs/rl.md"
LOOPS = {"learn": "sb3", "Run": "run"}


def listed(loop):
    section = PAGE.read_text().partition("## What is tested")[2].partition("\n## ")[0]
    rows = re.findall(rf"^\| `{loop}` \|.*\| (`.*`) \|$", section, re.M)
    return re.findall("`(.+?)`", "".join(rows))


def verdicts(kind, folder, *names):
    env = os.environ | {"PYTHONPATH": str(processes.ROOT)}
    done = processes.run("-m", "tests.rl.cases", kind, folder, *names, cwd=os.getcwd(), env=env)
    return done.stdout.splitlines()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("loop", LOOPS)
def test_each_entry_is_killed_twice_and_ends_on_the_same_bits(loop, run):
    names, kind = listed(loop), LOOPS[loop]
    assert sorted(names) == sorted(importlib.import_module(f"tests.rl.cases.with_{kind}").CASES)
    assert verdicts(kind, run, *names) == [f"{name}: same bits, no warning" for name in names]


def test_each_stock_callback_is_in_the_table():
    classes = inspect.getmembers(stock, inspect.isclass)
    names = {name for name, cls in classes if issubclass(cls, stock.BaseCallback)}
    assert names - with_sb3.BASES == set(with_sb3.CALLBACKS)
