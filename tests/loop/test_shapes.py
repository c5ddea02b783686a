"""Each shape of loop ends on the unbroken run's bits, from whichever save it resumes."""

import pytest

from keepstep.policies import EverySteps
from tests.loop import scripts
from tests.loop.support import (
    assert_resumes_from_each_save,
    final_state,
    preempted_until_done,
    runs_in,
)


# PyTorch does not know that a restored optimizer has taken steps.
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("script", scripts.ALL, ids=lambda script: script.__name__)
def test_a_script_resumes_from_each_save(script, tmp_path):
    assert_resumes_from_each_save(script, tmp_path)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("script", scripts.ALL, ids=lambda script: script.__name__)
def test_a_script_is_preempted_after_every_step(script, tmp_path):
    expected = final_state(script(runs_in(tmp_path / "unbroken", when=EverySteps(100))))
    run, starts = preempted_until_done(
        script, runs_in(tmp_path / "preempted", when=EverySteps(100))
    )
    assert final_state(run) == expected
    assert starts > 2
