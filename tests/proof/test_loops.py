"""Finding the loops in bytecode, which differs in each Python. This needs no framework."""

import contextlib
import sys

from keepstep.proof import loops


def carried():
    frame = sys._getframe(1)
    found = loops.around(frame.f_code, frame.f_lasti).carried
    return {name for name in frame.f_locals if found.get(name)}


def test_the_end_of_a_with_block_starts_no_loop():
    total, found = 0, []
    for _ in range(1):
        batch = 1
        with contextlib.nullcontext():
            output = batch
        total += output + batch
        found.append(carried())
    assert found == [{"total", "found"}]


def test_the_end_of_an_exception_handler_starts_no_loop():
    total, found = 0, []
    while not found:
        try:
            batch = 1
        except StopIteration:
            batch = 2
        total += batch
        found.append(carried())
    assert found == [{"total", "found"}]


def test_a_loop_inside_an_exception_handler_counts():
    total, found = 0, []
    try:
        raise KeyError
    except KeyError:
        for batch in range(1):
            total += batch
            found.append(carried())
    assert found == [{"total", "found"}]
