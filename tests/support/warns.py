"""Expecting and ignoring keepstep's warnings in pytest, which the torture runs do not have."""

import contextlib

import pytest

from keepstep import KeepstepWarning
from tests.support.codes import matches, ours, pattern


@contextlib.contextmanager
def warns(code, *names, paths=None):
    """`pytest.warns` for a warning with this code whose message contains each of the names.

    Any other warning in the block still fails the test. With `paths`, the warning must be about
    exactly those paths, and its message must name them too.
    """
    names = *names, *(paths or ())
    with pytest.warns(KeepstepWarning, match=pattern(code, *names)) as caught:
        yield caught
    for warning in ours(caught):
        if matches(warning, code, *names):
            assert warning.code in code.split("|")
            if paths is not None:
                assert sorted(warning.paths) == sorted(paths)


def ignoring(code):
    """A mark that ignores the warnings with this code."""
    return pytest.mark.filterwarnings(f"ignore:{pattern(code)}:keepstep.KeepstepWarning")
