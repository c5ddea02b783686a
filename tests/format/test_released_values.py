"""A checkpoint from before views, seed sequences and optimizers' own parameters were recorded."""

import shutil
import warnings

import numpy as np
import pytest

import keepstep
from tests.format.released import STORED
from tests.format.released_values import TOKEN, build
from tests.support.command import keepstep_command
from tests.support.files import holds_text


@pytest.fixture
def old(run):
    return shutil.copytree(STORED / "values-0048a04", run)


def resume(run, folder, **arguments):
    manager = keepstep.CheckpointManager(run.ckpt, folder)
    with warnings.catch_warnings(record=True, action="always") as caught:
        manager.restore_or_initialize(**arguments)
    manager.restore_status.assert_consumed()
    return manager, [str(warning.message) for warning in caught]


def test_it_restores_and_says_what_it_lacks(old):
    run = build(2)
    _, warned = resume(run, old, keep_live=["window", "replay"])
    assert (run.ckpt.model.weight.item(), run.ckpt.model.temperature) == (1, 1)
    assert run.ckpt.rng.random() == np.random.default_rng(1).random()
    assert (run.weight.tolist(), run.ckpt.model.deterministic) == ([2, 2], 2)
    [message] = warned
    assert "Only optimizer holds its parameters 2," in message


def test_setting_the_parameter_as_advised_makes_later_resumes_exact(old):
    run = build(2, first_row=3)
    manager, _ = resume(run, old)
    run.weight.data.fill_(1)
    manager.save(2)
    later = build(3)
    assert resume(later, old)[1] == []
    assert later.weight.tolist() == [1, 1]
    assert later.data.ravel().tolist() == list(range(12))


def test_views_that_make_up_their_base_are_filled_and_samples_are_replaced(old):
    run = build(2)
    _, warned = resume(run, old, keep_live="window")
    assert "those arrays are unchanged: replay/0, replay/1." in warned[0]
    assert run.flat.tolist() == [1] * 4
    assert np.array(run.ckpt.replay).tolist() == [[6, 7], [8, 9]]
    assert run.data.ravel().tolist() == list(range(12))


def test_a_named_view_is_filled_with_a_warning_unless_it_is_a_copy_or_has_not_changed(old):
    def warnings_of(run):
        found = [message for message in resume(run, old)[1] if "were filled" in message]
        assert run.ckpt.window.tolist() == [10, 11]
        return found

    [message] = warnings_of(build(2))
    assert "has changed those arrays: window." in message
    assert warnings_of(build(2, first_row=3)) == []
    advised = build(2)
    advised.ckpt.window = advised.ckpt.window.copy()
    assert warnings_of(advised) == []
    assert advised.data.ravel().tolist() == list(range(12))


def test_its_settings_still_show_an_edit_and_are_not_carried_on(old, tmp_path):
    assert holds_text(old, TOKEN)
    assert any("lr (0.5 then, 0.25 now)" in text for text in resume(build(2, lr=0.25), old)[1])
    run = build(2, first_row=3)
    with pytest.warns(keepstep.KeepstepWarning, match="Only optimizer holds"):
        run.ckpt.restore(old)
    assert not holds_text(keepstep.CheckpointManager(run.ckpt, old).save(2), TOKEN)
    keepstep_command("convert", old / "ckpt-1", tmp_path / "new")
    assert not holds_text(tmp_path / "new", TOKEN)
