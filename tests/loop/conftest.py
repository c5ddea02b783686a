import logging

import pytest


@pytest.fixture
def logged(monkeypatch):
    """The lines of keepstep's log."""
    lines = []
    for level in ("info", "warning"):
        monkeypatch.setattr(
            logging.getLogger("keepstep"), level, lambda _, line, **__: lines.append(line)
        )
    return lines
