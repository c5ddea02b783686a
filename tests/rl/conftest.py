import signal

import pytest


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))  # MuJoCo writes its log there.


@pytest.fixture(autouse=True)
def _with_the_usual_signal_handlers():
    """TorchRL's memory-mapped storage installs handlers of its own for good."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)
