"""A library's own attributes get no warning, unless they hold a stateful object that is unsaved."""

import copy
import itertools

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from torch import nn

import keepstep
from keepstep import Attributes, Checkpoint, CheckpointManager
from keepstep.checks.untracked_state.check import UntrackedStateCheck
from keepstep.graph.readonly import ReadOnlyCapture
from keepstep.integrations.transformers import KeepstepMixin
from tests.support.warns import ignoring, warns
from tests.trainers.with_trainer import arguments

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:.*site-packages")
SHORT = {"max_steps": 3, "gradient_accumulation_steps": 1, "bf16": False}


def unsaved(checkpoint):
    """The owner and name of each unsaved attribute, as a new check sees them."""
    check = UntrackedStateCheck()
    check.inspect_all(ReadOnlyCapture.of(checkpoint))
    return {(one.owner, one.name) for one in check.unsaved(10_000)}


def mixed(cls):
    return type("Mixed", (KeepstepMixin, cls), {})


def language_model():
    vocabulary = {"<|endoftext|>": 0, "a": 1, "b": 2}
    tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], pad_token="<|endoftext|>")
    config = transformers.GPT2Config(vocab_size=3, n_embd=4, n_layer=1, n_head=1, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config), tokenizer


def test_grpo_is_quiet_and_its_buffers_are_listed(run):
    def reward(completions, **_):
        return [float(text.count("a")) for text in completions]

    model, tokenizer = language_model()
    args = arguments(run, trl.GRPOConfig, num_generations=2, max_completion_length=2, **SHORT)
    prompts = Dataset.from_dict({"prompt": ["a", "b", "ab", "ba"]})
    trainer = mixed(trl.GRPOTrainer)(model, reward, args, prompts, processing_class=tokenizer)
    trainer.train()
    found = unsaved(trainer.checkpoint_manager.checkpoint)
    assert {("trainer", "_step"), ("trainer", "_buffered_inputs")} <= found


def test_dpos_reference_model_is_warned_about_until_it_is_tracked(run):
    def build(folder):
        model, tokenizer = language_model()
        args = arguments(
            folder, trl.DPOConfig, sync_ref_model=True, ref_model_sync_steps=1, **SHORT
        )
        pairs = Dataset.from_list([{"prompt": "a", "chosen": "ab", "rejected": "bb"}] * 6)
        options = {"args": args, "train_dataset": pairs, "processing_class": tokenizer}
        return mixed(trl.DPOTrainer)(model, copy.deepcopy(model), **options)

    with warns("untracked-state", 'keepstep.Attributes(trainer, "ref_model")'):
        build(run / "a").train()
    trainer = build(run / "b")
    trainer.tracked["reference"] = Attributes(trainer, "ref_model")
    trainer.train()


def test_sentence_transformers_is_quiet_and_the_weights_of_its_loss_are_saved(run):
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer import losses

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    bert = transformers.BertModel(
        transformers.BertConfig(vocab_size=7, intermediate_size=4, **sizes)
    )
    tokenizer.save_pretrained(run / "bert"), bert.save_pretrained(run / "bert")
    data = Dataset.from_dict({"one": ["a", "b"] * 3, "two": ["a b"] * 6, "label": [0, 1] * 3})

    def train(folder, make_loss):
        model = library.SentenceTransformer(str(run / "bert"), device="cpu")
        args = arguments(folder, library.SentenceTransformerTrainingArguments, **SHORT)
        options = {"args": args, "train_dataset": data, "loss": make_loss(model)}
        mixed(library.SentenceTransformerTrainer)(model=model, **options).train()

    train(run / "a", losses.MultipleNegativesRankingLoss)
    train(run / "b", lambda model: losses.SoftmaxLoss(model, 4, num_labels=2))
    saved = keepstep.load(run / "b", select="optimizer/_parameter_values")
    assert (2, 12) in [weight.shape for weight in saved.values()]


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
def test_ignites_state_is_quiet_except_for_what_the_user_adds(run):
    from ignite.engine import Engine, Events

    def train(folder, step):
        engine = Engine(step)
        manager = CheckpointManager(Checkpoint(engine=engine), folder)
        engine.on(Events.ITERATION_COMPLETED)(lambda: manager.save(engine.state.iteration))
        engine.run(list(torch.arange(3)), max_epochs=3)

    train(run / "a", lambda engine, batch: batch * 2)
    with warns("untracked-state", paths=["engine/state/seen"]):
        train(run / "b", lambda engine, _: setattr(engine.state, "seen", engine.state.iteration))


@ignoring("untracked-object")  # It rightly names the variable `env` too.
def test_stable_baselines_is_quiet_once_its_environments_are_tracked(run):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    def train(folder, tracks_environments):
        env = VecNormalize(make_vec_env("CartPole-v1", seed=0))
        model = PPO("MlpPolicy", env, n_steps=16, batch_size=16, n_epochs=1, seed=0).learn(0)
        ckpt = Checkpoint(policy=model.policy, optimizer=model.policy.optimizer)
        ckpt.agent = Attributes(model, "num_timesteps")
        if tracks_environments:
            ckpt.envs = [Attributes(monitor.env) for monitor in env.venv.envs]
        manager = CheckpointManager(ckpt, folder)
        for _ in range(3):
            manager.save(model.learn(16, reset_num_timesteps=False).num_timesteps)
        return ckpt

    with warns("untracked-state") as caught:
        train(run / "a", tracks_environments=False)
    assert "agent/env/venv/envs/0/env/env/env/env/state" in caught[0].message.paths
    assert ("agent.obj", "_last_obs") in unsaved(train(run / "b", tracks_environments=True))


def test_litdatas_own_loader_is_quiet(run):
    import litdata

    (run / "data").mkdir(parents=True)
    cache = litdata.streaming.Cache(str(run / "data"), chunk_size=8)
    for index in range(16):
        cache[index] = index
    cache.done(), cache.merge()
    for epochs in (1, 2):
        loader = litdata.StreamingDataLoader(litdata.StreamingDataset(str(run / "data")))
        manager = CheckpointManager(ckpt := Checkpoint(data=loader, step=0), run / "run")
        manager.restore_or_initialize()
        for _ in range(epochs):
            for _ in itertools.islice(loader, 5):
                ckpt.step += 1
                manager.save(ckpt.step)
    assert keepstep.load(run / "run", select="step") == 15


@ignoring("untracked-object")  # It rightly names the variable `generator` too.
def test_opacus_is_quiet_except_for_a_noise_generator_of_its_own(run):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    def train(folder, generator):
        model = GradSampleModule(nn.Linear(2, 1))
        noise = {"noise_multiplier": 1, "max_grad_norm": 1, "expected_batch_size": 2}
        optimizer = DPOptimizer(torch.optim.SGD(model.parameters()), **noise, generator=generator)
        manager = CheckpointManager(Checkpoint(model=model, optimizer=optimizer), folder)
        for step in range(3):
            model(torch.randn(2, 2, requires_grad=True)).sum().backward()
            optimizer.step(), optimizer.zero_grad()
            manager.save(step)

    train(run / "a", None)
    with warns("untracked-state", paths=["optimizer/generator"]):
        train(run / "b", torch.Generator())
