"""Each row of the manual's table of other libraries' objects is what a killed run gives."""

import json
import multiprocessing
import os
import re
import signal
import sys
import warnings

import pytest
import torch

import keepstep
from tests.state.stacks import STACKS
from tests.support import codes
from tests.support.processes import ROOT, start_python

pytestmark = pytest.mark.slow

STEPS, KILLED_AFTER = 12, 5


def table():
    page = (ROOT / "docs/state.md").read_text()
    section = page.partition("## Other libraries' objects\n")[2].partition("\n## ")[0]
    return dict(re.findall(r"^\| (.*) \| (.*) \|$", section, re.MULTILINE)[1:])


def job(title, folder, seed, is_killed, pipe):
    torch.manual_seed(seed)
    ckpt, step = STACKS[title]()
    ckpt.number, results = 0, []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        manager = keepstep.CheckpointManager(ckpt, folder)
        if manager.restore_or_initialize():
            manager.restore_status.assert_consumed()
        while ckpt.number < (KILLED_AFTER if is_killed else STEPS):
            ckpt.number += 1
            results.append(step(ckpt, ckpt.number))
            manager.save(ckpt.number)
    pipe.send((results, [str(w.message) for w in caught if w.category is keepstep.KeepstepWarning]))
    if is_killed:
        os.kill(os.getpid(), signal.SIGKILL)


def in_a_process(title, folder, seed, is_killed=False):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=job, args=(title, folder, seed, is_killed, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return None
    finally:
        process.join()


def serve():
    """Run each row that is asked for. Its jobs are forked, so that the imports are done once."""
    for line in sys.stdin:
        title, folder = json.loads(line)
        STACKS[title]()
        unbroken = in_a_process(title, f"{folder}/unbroken", 0)
        killed = in_a_process(title, f"{folder}/broken", 0, is_killed=True)
        # Another seed, so that nothing can be right just by being built again.
        resumed = in_a_process(title, f"{folder}/broken", 1)
        print(json.dumps([unbroken, killed, resumed]), flush=True)


@pytest.fixture(scope="module")
def server():
    with start_python("from tests.state.test_killed_runs import serve; serve()") as process:
        yield process


def test_the_table_has_a_row_for_each_stack():
    assert list(table()) == list(STACKS)


@pytest.mark.parametrize("title", STACKS, ids=[stack.__name__ for stack in STACKS.values()])
def test_a_killed_run_is_exact_or_has_the_warning_that_its_row_shows(server, tmp_path, title):
    print(json.dumps([title, str(tmp_path)]), file=server.stdin, flush=True)
    (unbroken, _), (before, told_before), (after, told_after) = json.loads(server.stdout.readline())
    assert len(before) == KILLED_AFTER
    result = table()[title]
    if result == "Exact":
        assert (before + after, told_before + told_after) == (unbroken, [])
    else:
        [warning] = told_before
        shown = re.fullmatch(r"Warns.*`(.*)`", result)[1]
        if result.startswith("Warns of"):
            assert codes.matches(warning, "untracked-state", shown)
        else:
            assert codes.matches(warning, shown)
        assert before + after != unbroken
