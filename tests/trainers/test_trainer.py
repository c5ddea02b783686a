"""KeepstepTrainer resumes on the same bits, and its arguments mean what Trainer's do."""

import os
import shutil
import signal
from functools import partial
from unittest import mock

import datasets
import peft
import pytest
import torch
import transformers
from torch import nn
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

import keepstep
from keepstep.integrations.transformers import KeepstepMixin, KeepstepTrainer
from keepstep.policies import EverySteps
from tests.support.compare import assert_same
from tests.support.files import data_files, entries, flip
from tests.support.versions import needs
from tests.support.warns import warns
from tests.trainers.with_trainer import (
    Kill,
    KilledError,
    Net,
    Samples,
    Stream,
    arguments,
    build,
    killed,
    outcome,
    train,
)

PLAIN = partial(Samples, augmented=False)
PLATEAU = {
    "lr_scheduler_type": "reduce_lr_on_plateau",
    "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
    "metric_for_best_model": "loss",
}
BY_STEPS = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
RUNS = {
    "usual": {},
    "workers": {"dataloader_num_workers": 1, "num_train_epochs": 1.5},
    "persistent": {
        "dataloader_num_workers": 1,
        "dataloader_persistent_workers": True,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 3,
    },
    "plateau": {"eval_strategy": "epoch", **PLATEAU},
    "by epoch": {"save_strategy": "epoch", "eval_strategy": "epoch", "num_train_epochs": 3},
    "ends mid-epoch": {"max_steps": 6},
    "stream": {"data": Stream, "max_steps": 9},
    "background": {"more": {"checkpointing": {"blocking": False, "incremental": True}}},
    "overlapped": {"more": {"checkpointing": {"overlap": True}}},
}


def saved_steps(folder):
    return sorted(int(name.partition("-")[2]) for name in os.listdir(folder) if "point-" in name)


@pytest.mark.parametrize("kind", RUNS)
def test_a_run_resumes_from_each_save(kind, run):
    unbroken = train(run / "a", **RUNS[kind])
    assert len(saved_steps(run / "a")) >= 3
    for step in saved_steps(run / "a"):
        path = str(run / f"a/checkpoint-{step}")
        assert_same(train(run / f"b{step}", resume=path, seed=1, **RUNS[kind]), unbroken)


@pytest.mark.parametrize("kind", ["usual", "plateau", "ends mid-epoch"])
def test_without_augmentation_it_gives_the_bits_of_trainer(kind, run):
    how = RUNS[kind] | {"data": PLAIN}
    assert_same(train(run / "ours", **how), train(run / "stock", Trainer, **how))


def test_true_starts_a_new_run_and_falls_back_past_damage(run):
    unbroken = train(run / "a", resume=True)
    killed(run / "b", 5)
    flip(data_files(run / "b/checkpoint-5")[0], -1)
    with warns("damaged-checkpoint", "checkpoint-4"):
        assert_same(train(run / "b", resume=True, seed=1), unbroken)
    assert_same(train(run / "c", resume=str(run / "b"), seed=1), unbroken)
    with pytest.raises(keepstep.NotFoundError):
        train(run / "d", resume=str(run / "nowhere"))
    with pytest.raises(keepstep.NotFoundError, match="not a checkpoint of a Trainer"):
        train(run / "d", resume=keepstep.save(run / "weights", {"model": Net()}))


def test_an_evaluation_at_the_start_does_not_disturb_a_resume(run):
    killed(run / "b", 3, eval_on_start=True)
    resumed = train(run / "b", resume=True, seed=1, eval_on_start=True)
    assert_same(resumed[0], train(run / "a", eval_on_start=True)[0])


class Pause(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            control.should_training_stop = control.should_save = True


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_run_that_a_callback_has_paused_goes_on(strategy, run):
    assert train(run / "b", save_strategy=strategy, more={"callbacks": [Pause()]})[1] == 3
    resumed = train(run / "b", resume=True, seed=1, save_strategy=strategy)
    assert_same(resumed, train(run / "a", save_strategy=strategy))


@pytest.mark.parametrize(
    "how",
    [
        {"save_total_limit": 2},
        {"save_strategy": "no"},
        {"save_strategy": "epoch"},
        {"save_steps": 0.25},
        {"save_strategy": "best", **BY_STEPS},
        {"save_steps": 3, "save_total_limit": 1, **BY_STEPS},
        *(
            {"save_total_limit": limit, "load_best_model_at_end": True, **BY_STEPS}
            | {"greater_is_better": True}
            for limit in (1, 2, 3)
        ),
    ],
    ids=str,
)
def test_it_keeps_and_loads_what_trainer_does(how, run):
    def result(cls):
        trainer = build(folder := run / cls.__name__, cls, data=PLAIN, **how)
        trainer.train()
        best = trainer.state.best_model_checkpoint
        return outcome(trainer), saved_steps(folder), best and os.path.basename(best)

    assert_same(result(KeepstepTrainer), result(Trainer))


def test_with_a_mirror_a_run_and_its_best_come_back_on_a_new_disk(run):
    how = {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1}
    unbroken = train(run / "a", **how, **BY_STEPS)
    more = {"checkpointing": {"mirror": keepstep.Mirror(run / "safe", 1)}}
    killed(run / "b", 6, more=more, **how, **BY_STEPS)
    assert len(saved_steps(run / "safe")) == 2
    assert_same(train(run / "c", resume=True, seed=1, more=more, **how, **BY_STEPS), unbroken)


def test_the_best_of_a_moved_run_is_found_and_its_loss_is_told_of(run):
    how = {"load_best_model_at_end": True, "greater_is_better": True, **BY_STEPS}
    best = os.path.basename(killed(run / "b", 6, **how).state.best_model_checkpoint)
    shutil.move(run / "b", run / "moved")
    shutil.copytree(run / "moved", run / "robbed", ignore=shutil.ignore_patterns(best))
    assert_same(train(run / "moved", resume=True, seed=1, **how), train(run / "a", **how))
    with warns("best-checkpoint-missing", best):
        train(run / "robbed", resume=True, **how)


@pytest.mark.parametrize("flag", [False, True])
def test_early_stopping_comes_at_the_same_step_and_stays(flag, run):
    def stopping(folder, resume=None):
        how = {"greater_is_better": True, "restore_callback_states_from_checkpoint": flag}
        more = {"callbacks": [EarlyStoppingCallback(4)]}
        return train(folder, resume=resume, more=more, num_train_epochs=9, **BY_STEPS | how)

    unbroken = stopping(run / "a")
    assert 4 < unbroken[1] < 36
    for step in (unbroken[1] - 2, unbroken[1]):
        assert_same(stopping(run / f"b{step}", str(run / f"a/checkpoint-{step}")), unbroken)


class Counting(TrainerCallback, transformers.trainer_callback.ExportableState):
    def __init__(self, steps=0, name="first"):
        self.steps, self.name = steps, name

    def on_step_end(self, *_, **__):
        self.steps += 1

    def state(self):
        return {"args": {"steps": self.steps, "name": self.name}, "attributes": {}}


class Averaging(TrainerCallback):
    def __init__(self):
        self.mean = torch.zeros(1)

    def on_step_end(self, *_, model, **__):
        self.mean = self.mean.lerp(model.layers[3].bias.detach(), 0.5)


class Timing(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_step_end(self, args, state, *_, **__):
        self.steps.append(state.global_step)


def test_callbacks_get_what_the_run_has_changed_and_keep_their_edits(run):
    killed(run, 3, more={"callbacks": [Counting(), Timing()]})
    train(run, resume=True, more={"callbacks": [counting := Counting(name="second")]})
    assert (counting.steps, counting.name) == (8, "second")


def test_a_callback_whose_arrays_are_not_saved_is_told_of_until_they_are_tracked(run):
    with warns("untracked-state", paths=["Averaging/mean"]):
        train(run / "a", more={"callbacks": [unbroken := Averaging()]})
    for resume in (False, True):
        trainer = build(run / "b", more={"callbacks": [averaging := Averaging()]})
        trainer.tracked["average"] = keepstep.Attributes(averaging)
        if resume:
            trainer.train(True)
        else:
            trainer.add_callback(Kill(3))
            with pytest.raises(KilledError):
                trainer.train()
    assert_same(averaging.mean, unbroken.mean)


class Distilling(KeepstepTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.batches, self.teacher = 0, nn.Linear(1, 1)

    def compute_loss(self, *args, **kwargs):
        self.batches += 1
        self.teacher.bias.data.add_(0.1)
        return super().compute_loss(*args, **kwargs) * self.teacher.bias.item() / self.batches


def test_what_a_subclass_does_not_save_is_told_of_until_it_is_tracked(run):
    advice = 'keepstep.Attributes(trainer, "batches", "teacher")'
    with warns("untracked-state", advice, paths=["trainer/batches", "trainer/teacher/bias"]):
        train(run / "told", Distilling)

    def make(folder, seed):
        trainer = build(folder, Distilling, seed=seed)
        trainer.tracked["own"] = keepstep.Attributes(trainer, "batches", "teacher")
        return trainer

    assert_resumes(make, run)


class Noting(TrainerCallback):
    def on_save(self, args, state, control, **_):
        path = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
        assert keepstep.load(path, select="trainer/global_step") == state.global_step
        with open(os.path.join(path, "note.txt"), "w") as file:
            file.write("mine")


@pytest.mark.parametrize("blocking", [True, False])
def test_on_save_finds_the_checkpoint_and_its_files_go_with_it(blocking, run):
    more = {"callbacks": [Noting()], "checkpointing": {"blocking": blocking}}
    train(run, save_total_limit=2, more=more, eval_strategy="steps", eval_steps=1)
    assert entries(run) == ["checkpoint-7", "checkpoint-8"]
    with keepstep.load_checkpoint(run / "checkpoint-8") as reader:
        assert (reader.step, list(reader.metrics)) == (8, ["eval_loss"])


def test_save_only_model_saves_just_that_and_a_resume_says_so(run):
    killed(run, 3, save_only_model=True)
    assert set(keepstep.load(run)) == {"model", "trainer"}
    with warns("state-not-saved", "save_only_model"):
        assert train(run, resume=True, save_only_model=True)[1] == 8


def test_ignore_data_skip_begins_the_epoch_again_as_trainer_does(run):
    def epochs(cls):
        killed(run / cls.__name__, 2, cls, data=PLAIN)
        return train(run / cls.__name__, cls, True, data=PLAIN, ignore_data_skip=True)[1]

    assert epochs(KeepstepTrainer) == epochs(Trainer)


def test_the_batch_size_that_was_found_is_taken_again(run):
    class Greedy(Net):
        def forward(self, x, labels):
            if len(x) > 7:
                raise RuntimeError("CUDA out of memory.")
            return super().forward(x, labels)

    how = {"model": Greedy, "per_device_train_batch_size": 8, "auto_find_batch_size": True}
    how |= {"gradient_accumulation_steps": 1}
    killed(run / "b", 1, **how)
    assert_same(train(run / "b", resume=True, seed=1, **how), train(run / "a", **how))


def test_when_adds_saves_and_a_signal_saves_and_exits(run):
    class Preempting(TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 4:
                signal.raise_signal(signal.SIGUSR1)

    checkpointing = {"when": EverySteps(3), "signals": [signal.SIGUSR1], "blocking": False}
    more = {"callbacks": [Preempting()], "checkpointing": checkpointing}
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
        train(run / "b", save_strategy="no", more=more)
    assert saved_steps(run / "b") == [3, 5]
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    assert_same(train(run / "b", resume=True, seed=1), train(run / "a"))


def test_an_edited_rate_is_told_of_and_can_be_kept(run):
    killed(run, 3)
    with warns("overwritten-edit", "keep_live"):
        train(run / "b", resume=str(run / "checkpoint-3"), learning_rate=0.5)
    checkpointing = {"keep_live": ["optimizer/param_groups/*/*lr", "scheduler/*lr*"]}

    def rates(folder, **more):
        class Watching(transformers.TrainerCallback):
            def on_step_begin(self, *_, optimizer, **__):
                used.append(optimizer.param_groups[0]["lr"])

        used = []
        build(folder, learning_rate=0.5, more={"callbacks": [Watching()], **more}).train(True)
        return used

    assert rates(run, checkpointing=checkpointing) == rates(run / "c")[3:]


@needs("transformers", "5.27")  # Older versions reach the Hub through other names.
def test_each_save_uploads_the_model(run):
    uploaded = []
    with mock.patch("transformers.trainer.hf_api") as api:
        api().create_repo.return_value.repo_id = "me/model"
        api().upload_folder.side_effect = lambda folder_path, **_: (
            uploaded.append(os.path.exists(f"{folder_path}/model.safetensors")) or mock.Mock()
        )
        train(run, push_to_hub=True, save_steps=4)
    assert uploaded == [True, True]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("save_on_each_node", True),
        ("enable_jit_checkpoint", True),
        ("hub_strategy", "checkpoint"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_once(name, value, run):
    args = arguments(run)
    vars(args).update({name: value, "push_to_hub": name == "hub_strategy"})
    with pytest.raises(keepstep.UnsupportedError, match=name):
        KeepstepTrainer(Net(), args)


@pytest.mark.parametrize(("name", "told"), [("max_to_keep", "save_total_limit"), ("x", "blocking")])
def test_a_wrong_keyword_is_refused_at_once(name, told, run):
    with pytest.raises(TypeError, match=told):
        KeepstepTrainer(Net(), arguments(run), checkpointing={name: 1})


def gpt2():
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 8, "vocab_size": 4096}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def tokens():
    rows = torch.randint(2, 50, (10, 6), generator=torch.Generator().manual_seed(0)).tolist()
    return datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})


def test_lora_writes_its_base_once_and_save_model_still_works(run):
    def lora():
        config = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True)
        return peft.get_peft_model(gpt2(), config)

    reports = []
    how = {"model": lora, "data": tokens, "more": {"checkpointing": {"on_save": reports.append}}}
    killed(run / "b", 2, **how)
    (trainer := build(run / "b", seed=1, **how)).train(True)
    assert [report.bytes_written < report.bytes / 10 for report in reports] == [False] + [True] * 5
    assert_same(outcome(trainer), train(run / "a", **how))
    trainer.save_model(str(run / "final"))
    opened = peft.PeftModel.from_pretrained(gpt2(), run / "final")
    assert_same(*map(peft.get_peft_model_state_dict, (opened, trainer.model)))


def assert_resumes(make, run):
    (unbroken := make(run / "a", 0)).train()
    (broken := make(run / "b", 0)).add_callback(Kill(2))
    with pytest.raises(KilledError):
        broken.train()
    (resumed := make(run / "b", 1)).train(True)
    assert_same(outcome(resumed), outcome(unbroken))
    return resumed


def test_the_mixin_on_seq2seq_trainer(run):
    class Mixed(KeepstepMixin, transformers.Seq2SeqTrainer):
        pass

    def make(folder, seed):
        torch.manual_seed(seed)
        sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
        args = arguments(folder, transformers.Seq2SeqTrainingArguments)
        return Mixed(transformers.T5ForConditionalGeneration(config), args, train_dataset=tokens())

    trainer = assert_resumes(make, run)
    trainer.save_model()
    opened = transformers.T5ForConditionalGeneration.from_pretrained(run / "b")
    assert_same(dict(opened.state_dict()), dict(trainer.model.state_dict()))


@needs("transformers", "5.27")  # TRL is tested only with the newest version.
def test_the_mixin_on_trls_trainer_keeps_its_model_card(run):
    import trl

    class Mixed(KeepstepMixin, trl.SFTTrainer):
        pass

    tokenizer = transformers.GPT2Tokenizer(vocab={"<|endoftext|>": 0, "a": 1}, merges=[])

    def make(folder, seed):
        torch.manual_seed(seed)
        args = arguments(folder, trl.SFTConfig, bf16=False)
        data = tokens().remove_columns("labels")
        return Mixed(gpt2(), args, train_dataset=data, processing_class=tokenizer)

    assert_resumes(make, run)
    assert (run / "b/README.md").exists()
