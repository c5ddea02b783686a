import gc
import importlib.util
import multiprocessing
import os
import random
import re
import signal
import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from keepstep import pending
from tests.support.clock import Clock
from tests.support.history import allow_for_slow_writes, wait_for_history
from tests.support.hooks import installed_hooks

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["AWS_EC2_METADATA_DISABLED"] = os.environ["NO_GCE_CHECK"] = "true"
# trl and timm import these trackers if they are installed, and both report their use by default.
os.environ["MLFLOW_DISABLE_TELEMETRY"], os.environ["WANDB_ERROR_REPORTING"] = "true", "false"
os.environ["WANDB_MODE"] = "disabled"
os.environ["OMP_NUM_THREADS"] = "1"
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
multiprocessing.get_start_method()  # This fixes the default, which TorchRL would change on import.
# `make versions` runs the tests that need no framework without one. The others import theirs.
torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
if torch:
    torch.set_num_threads(1)
allow_for_slow_writes()

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


# The slow tests of other libraries, which `make matrices` runs.
MATRICES = re.compile(
    r"tests/(trainers/|rl/test_table|data/test_pipelines|state/test_(killed_runs|stock_objects)"
    r"|keras/test_objects.py::.*other_backends|test_docs.py::.*(distilgpt2|each_frameworks))"
)
# These stay in `make test`: one short resume with each trainer.
SHORT_CASES = {
    "tests/trainers/test_accelerate.py::test_a_loop_resumes_from_each_batch[plain]",
    "tests/trainers/test_lightning_exact.py::test_a_fit_resumes_from_each_save[steps]",
    "tests/trainers/test_trainer.py::test_a_run_resumes_from_each_save[usual]",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if MATRICES.match(item.nodeid) and item.nodeid not in SHORT_CASES:
            item.add_marker(pytest.mark.matrix)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # Tests that collect garbage then need not look through PyTorch's own objects.


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """Hide what a file's tests leave behind from the garbage collector and from heap searches.

    The frameworks cache what they trace and compile. Each search would otherwise go through all
    of that, and a test would be slower for every test that ran before it.
    """
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolated():
    random.seed(0)
    np.random.seed(0)
    if torch:
        torch.manual_seed(0)
    yield
    wait_for_history()  # A late write would go through the next test's patches.
    # A restore must end by itself once its objects are gone, and take its hooks with it.
    if pending.active():
        gc.collect()
    leaked = pending.active()
    for restoration in leaked:
        restoration.close()  # So that the next test is not blamed too.
    pending.open_restores._unwarned.clear()  # Or they would be told of when pytest exits.
    assert [restoration.source for restoration in leaked] == []
    assert installed_hooks() == []


@pytest.fixture
def held_copy(monkeypatch):
    """An event before which overlapped saves do not begin to copy."""
    from keepstep.saving.overlapping import OverlappedCopy

    released, finish = threading.Event(), OverlappedCopy.finish
    monkeypatch.setattr(OverlappedCopy, "finish", lambda copy: (released.wait(60), finish(copy)))
    yield released
    released.set()


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr("time.perf_counter", (clock := Clock()).read)
    return clock


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ckpt"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"
