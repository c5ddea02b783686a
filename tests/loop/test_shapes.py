"""Each shape of loop ends on the unbroken run's bits, from whichever save it resumes."""

import pytest

from tests.loop import scripts
from tests.loop.support import assert_resumes_from_each_save


# PyTorch does not know that a restored optimizer has taken steps.
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("script", scripts.ALL, ids=lambda script: script.__name__)
def test_a_script_resumes_from_each_save(script, tmp_path):
    assert_resumes_from_each_save(script, tmp_path)
