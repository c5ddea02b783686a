"""A run that Trainer began goes on under KeepstepTrainer, or is told to be damaged."""

import os
import shutil
from functools import partial

import peft
import pytest
import torch
import transformers
from transformers import Trainer

import keepstep
from tests.support import codes
from tests.support.compare import assert_same
from tests.support.files import entries, flip
from tests.support.warns import warns
from tests.trainers.test_trainer import BY_STEPS, PLAIN, RUNS, gpt2, tokens
from tests.trainers.with_trainer import Net, Samples, build, killed, train

train, killed = partial(train, data=PLAIN), partial(killed, data=PLAIN)


@pytest.mark.parametrize("kind", ["usual", "plateau", "by epoch"])
@pytest.mark.parametrize("step", [3, 4, 5])
def test_it_ends_on_the_bits_of_trainers_unbroken_run(kind, step, run):
    how = RUNS[kind] | {"logging_steps": 1}
    if kind == "by epoch" and step == 3:
        step = 9
    killed(run / "b", step, Trainer, **how)
    assert_same(train(run / "b", resume=True, seed=1, **how), train(run / "a", Trainer, **how))
    assert keepstep.load_checkpoint(keepstep.latest_checkpoint(run / "b")).format == "keepstep"


def lora():
    torch.manual_seed(0)  # Trainer does not save the base.
    return peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, fan_in_fan_out=True))


def vit():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "image_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=1, patch_size=2, **sizes)
    return transformers.ViTForImageClassification(config)


def images():
    pixels = torch.rand(10, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    return [{"pixel_values": one, "labels": index % 2} for index, one in enumerate(pixels)]


@pytest.mark.parametrize(("model", "data"), [(gpt2, tokens), (lora, tokens), (vit, images)])
def test_tied_weights_adapters_and_weights_with_other_names_on_disk(model, data, run):
    killed(run / "b", 2, Trainer, model=model, data=data)
    resumed = train(run / "b", resume=True, seed=1, model=model, data=data)
    assert_same(resumed[0], train(run / "a", Trainer, model=model, data=data)[0])


def test_weights_of_another_model_are_refused(run):
    class Larger(Net):
        def __init__(self):
            super().__init__()
            self.extra = torch.nn.Linear(1, 1)

    killed(run, 2, Trainer)
    with pytest.raises(keepstep.MismatchError, match="extra.weight"):
        train(run, resume=True, model=Larger)


FILES = ["model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"]


def test_a_missing_or_cut_file_leads_to_the_checkpoint_before(run):
    unbroken = train(run / "a", Trainer)
    killed(run / "b", 3, Trainer)
    harms = {"lost": os.remove, "cut": lambda path: os.truncate(path, 20)}
    cases = [(name, kind) for name in FILES for kind in harms] + [("optimizer.pt", "flipped")]
    for name, kind in cases:
        shutil.copytree(run / "b", copy := run / f"{name}-{kind}")
        path = copy / "checkpoint-3" / name
        harms.get(kind, lambda path: flip(path, path.read_bytes().index(b"exp_avg")))(path)
        with pytest.raises(keepstep.CorruptError, match="checkpoint-3"):
            train(copy, resume=str(path.parent))
        with warns("damaged-checkpoint|checkpoint-moved") as told:
            assert_same(train(copy, resume=True, seed=1)[0], unbroken[0])
        assert any("checkpoint-3" in str(one.message) for one in told)
        assert (copy / "replaced-checkpoint-3").exists()


def test_damage_to_the_first_save_of_ours_leads_back_to_trainers(run):
    killed(run / "b", 2, Trainer)
    trainer = build(run / "b", data=PLAIN, max_steps=8, save_steps=100)
    trainer.train(True)
    os.remove(run / "b/checkpoint-8/manifest.json")
    with warns("damaged-checkpoint|checkpoint-moved") as told:
        assert_same(train(run / "b", resume=True, seed=1)[0], train(run / "a", Trainer)[0])
    assert any(codes.matches(one.message, "damaged-checkpoint", "checkpoint-2") for one in told)


def test_trainers_best_is_loaded_and_its_folders_are_not_pruned(run):
    how = BY_STEPS | {"load_best_model_at_end": True, "greater_is_better": True}
    killed(run / "b", 5, Trainer, **how)
    resumed = train(run / "b", resume=True, seed=1, save_total_limit=1, **how)
    assert_same(resumed[0], train(run / "a", Trainer, **how)[0])
    assert entries(run / "b") == [f"checkpoint-{step}" for step in range(1, 6)]


def test_what_trainer_did_not_save_is_told_of(run):
    killed(run / "a", 2, Trainer, save_only_model=True)
    with warns("state-not-saved", "save_only_model"):
        train(run / "a", resume=True)
    how = {"model": gpt2, "data": tokens, "train_sampling_strategy": "group_by_length"}
    killed(run / "b", 1, Trainer, **how)
    with warns("state-not-saved", "order"):
        train(run / "b", resume=True, **how)


@pytest.mark.parametrize("workers", [0, 1])
def test_augmentation_that_trainer_has_no_seeds_for_is_told_of(workers, run):
    how = {"data": Samples, "dataloader_num_workers": workers}
    killed(run, 2, Trainer, **how)
    with warns("state-not-saved", "seeds"):
        train(run, resume=True, **how)
