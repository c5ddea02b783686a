"""What an error or `check_resume` advises is safe to follow."""

import itertools
import re

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lrs

import keepstep
from keepstep import Checkpoint
from keepstep.testing import check_resume
from tests.support.compare import assert_same
from tests.support.models import Net, train, weights


def suggested(caught):
    found = re.search(r"rename=(.*) would match", str(caught.value))
    return found and eval(found[1])


def with_gaps(places, length):
    layers = [nn.Linear(2, 2) if place in places else nn.Identity() for place in range(length)]
    return nn.Sequential(*layers)


@pytest.mark.parametrize("saved", [(0, 1, 2), (0, 2, 4), (8, 9, 10)], ids=str)
def test_a_suggested_rename_keeps_the_order_of_layers(path, saved):
    old, inputs, suggestions = with_gaps(saved, 12), torch.ones(2), 0
    Checkpoint(model=old).write(path)
    for places in set(itertools.combinations([0, 1, 2, 3, 4, 9, 10, 11], 3)) - {saved}:
        new = Checkpoint(model=with_gaps(places, 12))
        with pytest.raises(keepstep.MismatchError) as caught:
            new.restore(path)
        if "them all" in str(caught.value) and (rename := suggested(caught)):
            suggestions += 1
            new.restore(path, rename=rename).expect_partial()
            assert torch.equal(new.model(inputs), old(inputs)), rename
    assert suggestions > 40


def test_names_that_tell_nothing_are_not_paired_across_another_layer(path):
    Checkpoint(model=Net(["first", "middle"])).write(path)
    with pytest.raises(keepstep.MismatchError, match="seem to have moved") as caught:
        Checkpoint(model=Net(["middle", "last"])).restore(path)
    assert not suggested(caught)


@pytest.mark.parametrize("nest", [lambda model: model, lambda model: {"student": model}])
@pytest.mark.parametrize("hooked", [False, True])
def test_partial_does_not_let_a_model_get_none_of_its_arrays(tmp_path, nest, hooked):
    old, new = nn.DataParallel(Net()), Net()
    if hooked:
        new.register_state_dict_post_hook(lambda *_: None)
    torch.save({"model": nest(old.state_dict()), "step": 7}, tmp_path / "old.pt")
    ckpt = Checkpoint(model=nest(new), step=0, rng=keepstep.RandomState())
    with pytest.raises(keepstep.MismatchError) as caught:
        ckpt.restore(tmp_path / "old.pt", partial=True)
    assert ckpt.step == 0
    ckpt.restore(tmp_path / "old.pt", partial=True, rename=suggested(caught))
    assert_same(weights(new), weights(old.module))


def test_partial_still_lets_a_run_gain_a_model(path):
    new = Checkpoint(model=Net(), critic=Net())
    status = new.restore(Checkpoint(model=Net()).write(path), partial=True)
    assert {name.split("/")[0] for name in status.missing} == {"critic"}


def test_a_model_that_is_meant_to_start_afresh_is_kept_live(path):
    new = Checkpoint(student=Net(), step=0)
    Checkpoint(teacher=Net(), step=3).write(path)
    with pytest.raises(keepstep.MismatchError, match="probably wrong.*keep_live="):
        new.restore(path, partial=True)
    new.restore(path, keep_live="student").expect_partial()
    assert new.step == 3


def scheduled():
    model = Net()
    optimizer = optim.AdamW(model.parameters())
    parts = [lrs.LinearLR(optimizer, total_iters=2), lrs.CosineAnnealingLR(optimizer, 10)]
    schedule = lrs.SequentialLR(optimizer, parts, [2])
    return Checkpoint(model=model, optimizer=optimizer, schedule=schedule)


def step(ckpt):
    train(ckpt.model, ckpt.optimizer)
    ckpt.schedule.step()


@pytest.mark.parametrize("save_at", range(1, 6))
def test_check_resume_passes_a_warm_up_before_a_decay(save_at):
    assert check_resume(scheduled, step, steps=8, save_at=save_at) is None


def test_check_resume_names_the_attribute_that_is_lost_and_passes_once_it_is_tracked():
    def build(is_tracked=False):
        ckpt = scheduled()
        ckpt.model.a.calls = 0
        if is_tracked:
            ckpt.calls = keepstep.Attributes(ckpt.model.a, "calls")
        return ckpt

    def counting_step(ckpt):
        ckpt.model.a.calls += 1
        train(ckpt.model, ckpt.optimizer, first=ckpt.model.a.calls)

    with pytest.raises(AssertionError, match=r'Attributes\(model.a, "calls"\)'):
        check_resume(build, counting_step)
    check_resume(lambda: build(is_tracked=True), counting_step)
