import gc
import sys

import pytest


@pytest.fixture(autouse=True)
def _no_accelerator_is_left():
    yield
    if state := sys.modules.get("accelerate.state"):
        gc.collect()  # An epoch that was left unfinished tells accelerate when it is closed.
        state.AcceleratorState._reset_state(True)
        state.GradientState._reset_state()


def pytest_collection_modifyitems(items):
    mark = pytest.mark.filterwarnings(
        "ignore:.*(set_vital|DataLoader will create|multi-threaded)",
        # webdataset leaves its files to the collector.
        "ignore:.*shard.tar:pytest.PytestUnraisableExceptionWarning",
        "ignore:.*shard.tar:ResourceWarning",
    )
    for item in items:
        if item.path.parent.name == "data":
            item.add_marker(mark)
