"""What the user has edited is told from what the run has changed."""

import argparse

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lrs

import keepstep
from keepstep import Checkpoint, CheckpointManager
from tests.support import codes
from tests.support.compare import assert_same
from tests.support.files import holds_text
from tests.support.graphs import Hooked
from tests.support.models import Net, slots, train, weights
from tests.support.warns import warns


def build(lr=0.1, decay=0.0, length=None, frozen=()):
    model = Net()
    ckpt = Checkpoint(
        model=model, optimizer=optim.AdamW(model.parameters(), lr, weight_decay=decay)
    )
    ckpt.step = 0
    if length:
        ckpt.schedule = lrs.CosineAnnealingLR(ckpt.optimizer, length)
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    return ckpt


def script(ckpt, folder, before_steps=lambda ckpt: None, harmless=(), **restoring):
    """Resume, and take two steps."""
    manager = CheckpointManager(ckpt, folder, harmless=harmless)
    manager.restore_or_initialize(**restoring)
    before_steps(ckpt)
    for _ in range(2):
        train(ckpt.model, ckpt.optimizer, 1, ckpt.step)
        if hasattr(ckpt, "schedule"):
            ckpt.schedule.step()
        ckpt.step += 1
        manager.save(ckpt.step)
    return ckpt


def advice(caught):
    [warning] = caught
    return codes.argument(warning.message, "keep_live")


def rate(ckpt):
    return ckpt.optimizer.param_groups[0]["lr"]


def flags(ckpt):
    return [ckpt.model.a.weight.requires_grad, ckpt.model.b.weight.requires_grad]


EDITS = {
    "rate": ({}, {"lr": 0.01}, rate, 0.01),
    "decay": ({}, {"decay": 0.5}, lambda c: c.optimizer.param_groups[0]["weight_decay"], 0.5),
    "length": ({"length": 10}, {"length": 50}, lambda c: c.schedule.T_max, 50),
}


@pytest.mark.parametrize(("first", "edited", "read", "wanted"), EDITS.values(), ids=EDITS)
def test_an_edit_is_told_of_until_the_advice_is_followed(run, first, edited, read, wanted):
    script(build(**first), run)
    for _ in range(2):
        with warns("overwritten-edit", wanted) as told:
            assert read(script(build(**edited), run)) != wanted
    kept = script(build(**edited), run, keep_live=advice(told))
    assert (read(kept), kept.step) == (wanted, 8)
    assert read(script(build(**edited), run)) == wanted


def test_an_edited_rate_under_a_schedule_can_be_kept(run):
    def scheduled(lr):
        ckpt = build(lr)
        ckpt.schedule = lrs.LambdaLR(ckpt.optimizer, lambda step: 1 / (1 + step))
        return ckpt

    script(scheduled(0.1), run)
    with warns("overwritten-edit", "schedule/base_lrs", "learning rate") as caught:
        CheckpointManager(scheduled(0.5), run).restore_or_initialize()
    assert rate(script(scheduled(0.5), run, keep_live=advice(caught))) == pytest.approx(0.5 / 5)


def test_undoing_the_edit_or_calling_it_harmless_ends_the_warning(run):
    script(build(), run)
    with warns("overwritten-edit"):
        script(build(0.01), run)
    assert rate(script(build(), run)) == 0.1
    assert rate(script(build(0.01), run, harmless="optimizer/*/lr")) == 0.1


def test_a_rate_that_a_scheduler_or_the_loop_has_moved_is_no_edit(run):
    def halve(ckpt):
        ckpt.optimizer.param_groups[0]["lr"] /= 2

    assert [rate(script(build(), run / "a", halve)) for _ in range(3)] == [0.05, 0.025, 0.0125]
    assert [script(build(length=10), run / "b").step for _ in range(3)] == [2, 4, 6]


def test_a_rollback_and_a_second_manager_see_no_edit(run):
    ckpt = script(build(length=10), run)
    manager = CheckpointManager(ckpt, run)
    manager.rollback(before=2)
    manager.save(3)
    assert script(build(length=10), run).step == 3


def test_an_edit_to_a_config_is_told_of(run):
    def configured(size):
        ckpt = build()
        ckpt.args = argparse.Namespace(batch_size=size, name="a")
        return ckpt

    script(configured(8), run)
    with warns("overwritten-edit", "args/batch_size", "8", "16") as caught:
        script(configured(16), run)
    assert script(configured(16), run, keep_live=advice(caught)).args.batch_size == 16


@pytest.mark.slow
def test_an_edit_to_a_keras_rate_is_told_of(run):
    import keras

    def resume(lr, **restoring):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(lr), "mse")
        manager = CheckpointManager(Checkpoint(model=model), run)
        manager.restore_or_initialize(**restoring)
        model.train_on_batch(np.ones((1, 2)), np.ones(1))
        manager.save()
        return float(model.optimizer.learning_rate.numpy())

    resume(0.5), resume(0.5)
    with warns("overwritten-edit", "learning_rate") as caught:
        assert resume(0.25) == 0.5
    assert resume(0.25, keep_live=advice(caught)) == resume(0.25) == 0.25


@pytest.mark.parametrize("pattern", ["model/b", "model/b/*", "*/b", ["model/b/weight", "*/b/bias"]])
def test_a_kept_parameter_keeps_its_slots_and_is_neither_missing_nor_pending(path, pattern):
    old, new = build(), build()
    train(old.model, old.optimizer, 2), train(new.model, new.optimizer, 1)
    before = weights(new.model.b), slots(new.model.b, new.optimizer)
    new.restore(old.write(path), keep_live=pattern).assert_consumed()
    assert_same((weights(new.model.b), slots(new.model.b, new.optimizer)), before)
    assert_same(weights(new.model.a), weights(old.model.a))
    assert_same(slots(new.model.a, new.optimizer), slots(old.model.a, old.optimizer))


def test_what_is_kept_may_have_another_shape_or_be_on_one_side_only(path):
    Checkpoint(head=nn.Linear(2, 3), gone=np.ones(2), step=5).write(path)
    new = Checkpoint(head=nn.Linear(2, 7), added=np.ones(2), step=0)
    new.restore(path, keep_live=["head", "gone", "added"]).assert_consumed()
    assert (new.step, new.head.bias.shape) == (5, (7,))


def test_a_value_inside_a_state_dict_can_be_kept(path):
    old, new = build(length=10), build(length=50)
    old.schedule.last_epoch = 4
    new.restore(old.write(path), keep_live="schedule/T_max").assert_consumed()
    assert (new.schedule.T_max, new.schedule.last_epoch) == (50, 4)


def test_a_pattern_that_matches_nothing_is_told_of(path):
    with warns("pattern-unmatched", "keep_live", "optimiser"):
        build().restore(build().write(path), keep_live="optimiser")


def test_half_of_a_tie_cannot_be_kept(path):
    old, new = build(), build()
    for ckpt in old, new:
        ckpt.model.b.weight = ckpt.model.a.weight
    with pytest.raises(keepstep.MismatchError, match="Pass all paths of a tied array"):
        new.restore(old.write(path), keep_live="model/b")


@pytest.mark.parametrize("below", ["", "/0", "/0/lr"])
def test_renaming_a_setting_to_none_leaves_it(path, below):
    old, new = build(0.1), build(0.001)
    train(old.model, old.optimizer)
    rename = {f"optimizer/param_groups{below}": None}
    new.restore(old.write(path), rename=rename, partial=True).expect_partial()
    assert rate(new) == 0.001
    assert_same(slots(new.model, new.optimizer), slots(old.model, old.optimizer))


def test_what_the_run_froze_or_thawed_comes_back_so_over_many_restarts(run):
    def swap(ckpt):
        ckpt.model.a.requires_grad_(True), ckpt.model.b.requires_grad_(False)

    script(build(frozen="a"), run, swap)
    assert [flags(script(build(frozen="a"), run)) for _ in range(3)] == [[True, False]] * 3
    script(build(frozen="a"), run, lambda ckpt: ckpt.model.b.requires_grad_(True))
    assert [flags(script(build(frozen="a"), run)) for _ in range(2)] == [[True, True]] * 2


def test_a_plain_restore_leaves_the_flags(run):
    script(build(frozen="a"), run, lambda ckpt: ckpt.model.requires_grad_(True))
    ckpt = build(frozen="a")
    ckpt.restore(run)
    assert flags(ckpt) == [False, True]


def test_a_layer_that_the_user_has_frozen_since_stays_frozen(run):
    script(build(), run)
    assert [flags(script(build(frozen="a"), run)) for _ in range(2)] == [[False, True]] * 2


def test_a_rollback_undoes_a_thaw(run):
    ckpt = script(build(frozen="a"), run)
    manager = CheckpointManager(ckpt, run)
    ckpt.model.requires_grad_(True)
    manager.save(3)
    manager.rollback(before=3)
    assert flags(ckpt) == [False, True]


def test_a_checkpoint_with_no_record_tells_of_other_flags_and_leaves_them(run):
    build().write(run / "ckpt-1")
    CheckpointManager(build(0.5), run).restore_or_initialize()
    ckpt = build(frozen="a")
    with warns("trainable-differs", "model/a/weight", "requires_grad"):
        CheckpointManager(ckpt, run).restore_or_initialize()
    assert flags(ckpt) == [False, True]


@pytest.mark.slow
def test_a_keras_layer_that_the_run_froze_is_told_of(run):
    import keras

    def manager():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        return CheckpointManager(Checkpoint(model=model), run)

    first = manager()
    first.save(1)
    manager().restore_or_initialize()
    first.checkpoint.model.layers[0].trainable = False
    first.save(2)
    with warns("trainable-differs", "model/", "kernel"):
        manager().restore_or_initialize()


def test_a_rate_in_a_tensor_is_compared_by_its_value(run):
    script(build(torch.tensor(0.5)), run), script(build(torch.tensor(0.5)), run)
    with warns("overwritten-edit", "0.5", "0.25"):
        script(build(torch.tensor(0.25)), run)


def test_no_file_and_no_warning_has_a_setting_that_was_taken_out(run, tmp_path):
    def start(token):
        ckpt = keepstep.Checkpoint(config=argparse.Namespace(token=token), step=0)
        return ckpt, keepstep.CheckpointManager(ckpt, run)

    ckpt, manager = start("first-secret")
    ckpt.config.token = None
    manager.save(1)
    ckpt, manager = start("second-secret")
    with warns("overwritten-edit", paths=["config/token"]) as caught:
        manager.restore_or_initialize()
    assert "secret" not in str(caught[0].message)
    manager.save(2)
    del ckpt.config
    assert not holds_text(ckpt.write(tmp_path / "to-publish"), "token")
    assert not holds_text(run, "secret")


@pytest.mark.parametrize("thaws", [False, True])
def test_a_module_whose_state_dict_gives_copies_is_frozen_as_it_was(run, thaws):
    def start():
        model = Hooked(2, 2)
        model.bias.requires_grad_(False)
        manager = keepstep.CheckpointManager(keepstep.Checkpoint(model=model), run)
        manager.restore_or_initialize()
        return model, manager

    model, manager = start()
    model.bias.requires_grad_(thaws)
    manager.save(1)
    assert [param.requires_grad for param in start()[0].parameters()] == [True, thaws]
