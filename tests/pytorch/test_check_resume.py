import os
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim
from torch.utils.data import DataLoader

import keepstep
from keepstep.testing import check_resume


def builder(*untracked):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))
        optimizer = optim.Adam(model.parameters())
        parts = {
            "model": model,
            "optimizer": optimizer,
            "scheduler": optim.lr_scheduler.CosineAnnealingLR(optimizer, 9),
            "data": keepstep.ResumableLoader(DataLoader(torch.rand(40, 4), 4, shuffle=True)),
            "noise": torch.Generator().manual_seed(1),
            "rng": keepstep.RandomState(),
        }
        if "bare" in untracked:
            parts["data"] = iter(DataLoader(torch.rand(40, 4), 4))
        ckpt = keepstep.Checkpoint(**{k: v for k, v in parts.items() if k not in untracked})
        del parts["rng"]
        return SimpleNamespace(ckpt=ckpt, **parts)

    return build


def step(run):
    run.optimizer.zero_grad()
    loss = run.model(next(iter(run.data)) + torch.rand(4, generator=run.noise)).square().sum()
    loss.backward()
    run.optimizer.step()
    run.scheduler.step()
    return loss


def test_a_run_that_tracks_everything_passes_and_the_generators_are_put_back():
    before = torch.get_rng_state()
    check_resume(builder(), step)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_global_rngs_need_no_tracking():
    assert check_resume(builder("rng"), step) is None


@pytest.mark.parametrize(
    ("untracked", "cause"),
    [
        (["noise"], "noise=noise"),
        (["scheduler"], "scheduler=scheduler"),
        (["data"], "data=data"),
        (["data", "bare"], "ResumableLoader"),
    ],
)
def test_the_first_step_its_paths_and_the_cause_are_named(untracked, cause):
    with pytest.raises(
        AssertionError, match=f"after step 3.* at step 4, in .*\n.*{cause}"
    ) as caught:
        check_resume(builder(*untracked), step)
    assert str(caught.value).count("Likely cause") == 1


def test_a_run_that_is_not_repeatable_is_not_blamed_on_the_checkpoint():
    with pytest.raises(AssertionError, match="at step 4, in x.\n.*not reproducible"):
        check_resume(lambda: {"x": b""}, lambda state: state.update(x=os.urandom(8)))


def test_a_load_state_dict_that_skips_something_is_named():
    class Forgetful:
        count = 0

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            pass

    def count(ckpt):
        ckpt.meter.count += 1

    with pytest.raises(AssertionError, match="step 3, in meter/count.\n.*load_state_dict"):
        check_resume(lambda: keepstep.Checkpoint(meter=Forgetful()), count, save_at=2)
