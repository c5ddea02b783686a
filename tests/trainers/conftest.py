import pytest

from tests.data.conftest import _no_accelerator_is_left  # noqa: F401


@pytest.fixture(autouse=True)
def _workers_end_quickly(monkeypatch):
    # Persistent workers that the collector ends are each waited for this long.
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2)


def pytest_collection_modifyitems(items):
    theirs = pytest.mark.filterwarnings(
        "ignore:.*(LeafSpec|does not have many|DataLoader will create|multi-threaded)",
        "ignore:.*(exists and is not empty|Be aware that when|in eval mode at the start)",
        "ignore:.*(dirpath has changed|no last checkpoint available|manual optimization and)",
        "ignore:Could not find a config file",  # An older PEFT, of a model that has no folder.
    )
    for item in items:
        if item.path.parent.name == "trainers":
            item.add_marker(theirs)
            item.add_marker(pytest.mark.slow)
