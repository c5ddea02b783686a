"""TRL's trainers resume exactly with no setup. `test_table.py` kills them and others too."""

import os

import pytest

import keepstep
from tests.support import ranks
from tests.support.compare import assert_same, bits
from tests.support.ranks import on_ranks
from tests.support.warns import warns
from tests.trainers.cases.with_trainer import dpo, galore, online, train_case
from tests.trainers.with_trainer import KilledError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:.*(site-packages|trl|transformers)")
PRELOAD = (*ranks.PRELOAD, "trl.trainer.grpo_trainer", "deepspeed")
ADAPTIVE = {"use_adaptive_entropy": True, "entropy_coef": 0.1, "entropy_target": 9.0}
CASES = {
    "completions that span steps": online(
        "GRPO", num_iterations=1, steps_per_generation=2, per_device_train_batch_size=1
    ),
    "adaptive entropy": online("GRPO", {"blocking": False}, **ADAPTIVE),
    "GaLore with Adafactor": galore("galore_adafactor"),
    "layer-wise GaLore": galore("galore_adamw_layerwise"),
}


def finished(case, folder, seed=0):
    return train_case(case, folder, seed, lambda step: None)


def killed(case, folder, at):
    def kill(step):
        if step == at:
            raise KilledError

    with pytest.raises(KilledError):
        train_case(case, folder, 0, kill)


@pytest.mark.filterwarnings("ignore:This implementation of AdamW")
@pytest.mark.parametrize("kind", CASES)
def test_a_run_resumes_exactly(kind, run):
    killed(CASES[kind], run / "b", 3)
    assert_same(finished(CASES[kind], run / "b", seed=1), finished(CASES[kind], run / "a"))
    assert not list(run.glob("*/checkpoint-*/entropy*"))


def tracking(case, name, make):
    def tracked(folder, seed):
        trainer, more = case(folder, seed)
        trainer.tracked[name] = make(trainer)
        return trainer, more

    return tracked


@pytest.mark.parametrize(
    "case",
    [
        tracking(dpo, "reference", lambda trainer: trainer.ref_model),
        tracking(dpo, "ref", lambda trainer: keepstep.Attributes(trainer, "ref_model")),
        tracking(
            online("GRPO"), "own", lambda t: keepstep.Attributes(t, "_step", "_buffered_inputs")
        ),
    ],
    ids=["model", "attribute", "buffers"],
)
def test_what_a_script_tracks_by_itself_is_saved_once(case, run):
    killed(case, run / "b", 3)
    assert_same(finished(case, run / "b", seed=1), finished(case, run / "a"))
    assert len(keepstep.load(run / "a")) == len(keepstep.load(run / "b")) == 8


def test_a_reference_model_that_is_never_updated_is_not_saved(run):
    trainer, _ = dpo(run, 0)
    trainer.args.sync_ref_model, trainer.args.max_steps = False, 1
    trainer.train()
    assert "reference" not in keepstep.load(run)


@pytest.mark.parametrize("step", [3, 4])
def test_a_checkpoint_without_the_completions_warns_if_a_step_needs_them(step, run, monkeypatch):
    case = online("GRPO")
    with monkeypatch.context() as patch:
        patch.setattr("keepstep.integrations.transformers.libraries.state_of", lambda _: {})
        killed(case, run / "b", step)
    if step % 2:
        with warns("state-not-saved", "generations"):
            finished(case, run / "b")
    else:
        assert_same(finished(case, run / "b", seed=1), finished(case, run / "a"))


SHARED = online("GRPO", ddp_find_unused_parameters=False)


def _on_rank(rank, folder, kill):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    return killed(SHARED, folder, kill) if kill else bits(finished(SHARED, folder))


def test_each_rank_gets_its_own_completions_back_and_another_world_size_reaches_max_steps(run):
    unbroken = on_ranks(2, _on_rank, run / "a", None, preload=PRELOAD)
    for folder in ("b", "c"):
        on_ranks(2, _on_rank, run / folder, 3, preload=PRELOAD)
    assert on_ranks(2, _on_rank, run / "b", None, preload=PRELOAD) == unbroken
    with warns("world-size-changed|data-position"):
        assert finished(SHARED, run / "c")[0][1] == 8
