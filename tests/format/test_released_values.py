"""A checkpoint from before views, seed sequences and optimizers' own parameters were recorded."""

import shutil
import warnings

import numpy as np
import pytest

import keepstep
from tests.format.released import STORED
from tests.format.released_values import TOKEN, build
from tests.support import codes
from tests.support.command import keepstep_command
from tests.support.files import holds_text
from tests.support.warns import warns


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
    assert codes.matches(message, "state-not-saved", "optimizer", 2)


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
    assert codes.matches(warned[0], "view-replaced", "replay/0", "replay/1")
    assert run.flat.tolist() == [1] * 4
    assert np.array(run.ckpt.replay).tolist() == [[6, 7], [8, 9]]
    assert run.data.ravel().tolist() == list(range(12))


def test_a_named_view_is_filled_with_a_warning_unless_it_is_a_copy_or_has_not_changed(old):
    def warnings_of(run):
        found = [
            text for text in resume(run, old)[1] if codes.matches(text, "view-filled", "window")
        ]
        assert run.ckpt.window.tolist() == [10, 11]
        return found

    assert len(warnings_of(build(2))) == 1
    assert warnings_of(build(2, first_row=3)) == []
    advised = build(2)
    advised.ckpt.window = advised.ckpt.window.copy()
    assert warnings_of(advised) == []
    assert advised.data.ravel().tolist() == list(range(12))


def test_its_settings_still_show_an_edit_and_are_not_carried_on(old, tmp_path):
    assert holds_text(old, TOKEN)
    _, warned = resume(build(2, lr=0.25), old)
    assert any(codes.matches(text, "overwritten-edit", "lr", 0.5, 0.25) for text in warned)
    run = build(2, first_row=3)
    with warns("state-not-saved", "optimizer"):
        run.ckpt.restore(old)
    assert not holds_text(keepstep.CheckpointManager(run.ckpt, old).save(2), TOKEN)
    keepstep_command("convert", old / "ckpt-1", tmp_path / "new")
    assert not holds_text(tmp_path / "new", TOKEN)
