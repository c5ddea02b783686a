import logging

import pytest

from keepstep.runtime import background


@pytest.fixture(autouse=True)
def no_notices_at_exit():
    """Drop the notices of unsaved steps, which would come when pytest exits."""
    yield
    for task in list(background._last_tasks):
        if "note_unsaved_steps" in getattr(task, "__qualname__", ""):
            background.forget(task)


@pytest.fixture
def logged(monkeypatch):
    """The lines of keepstep's log."""
    lines = []
    for level in ("info", "warning"):
        monkeypatch.setattr(
            logging.getLogger("keepstep"), level, lambda _, line, **__: lines.append(line)
        )
    return lines
