import importlib

import pytest

from tests.keras.fitting import PACKAGES


@pytest.fixture(params=PACKAGES)
def K(request):
    """Keras 3, or tf_keras with the generators that make its dropout resumable."""
    package = importlib.import_module(request.param)
    if request.param == "keras":
        yield package
        return
    package.backend.experimental.enable_tf_random_generator()
    yield package
    package.backend.experimental.disable_tf_random_generator()
