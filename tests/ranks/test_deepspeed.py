"""DeepSpeed's engine, with unbroken runs and its own gathered tensors as the reference."""

import contextlib
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import keepstep
from keepstep import Checkpoint, CheckpointManager
from tests.support import engines, processes
from tests.support.compare import assert_same, bits
from tests.support.ranks import on_ranks
from tests.support.warns import warns

pytestmark = pytest.mark.slow
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
OWN_ADAM = {
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 7, "warmup_max_lr": 0.01}},
}
SETUPS = {
    "2 with DeepSpeed's Adam": engines.config(2, zero=OFFLOAD, **OWN_ADAM),
    "0 fp32": engines.config(0, "fp32"),
    "0 bf16": engines.config(0),
    "0 fp16": engines.config(0, "fp16"),
    "1 bf16": engines.config(1),
    "1 bf16, float32 gradients": engines.config(1, data_types={"grad_accum_dtype": "fp32"}),
    "2 fp32": engines.config(2, "fp32"),
    "2 fp16": engines.config(2, "fp16"),
    "2 offloaded": engines.config(2, zero=OFFLOAD | {"round_robin_gradients": True}),
    "3 bf16": engines.config(3, gradient_accumulation_steps=2),
    "3 fp16": engines.config(3, "fp16"),
    "3 offloaded": engines.config(3, zero=OFFLOAD | {"offload_param": {"device": "cpu"}}),
}


class Net(nn.Module):
    """It has tied and frozen weights, a buffer, and sizes that no world size divides."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.frozen = nn.Embedding(11, 5), nn.Linear(5, 5).requires_grad_(False)
        self.middle = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5))
        self.head, self.scale = nn.Linear(5, 11, bias=False), nn.Linear(1, 1)
        self.head.weight = self.embedding.weight
        self.register_buffer("shift", torch.rand(5).bfloat16().float())

    def forward(self, tokens):
        hidden = self.middle(
            self.frozen(self.embedding(tokens)) + self.shift.to(self.scale.bias.dtype)
        )
        logits = self.scale(self.head(hidden)[..., None])[..., 0]
        return nn.functional.cross_entropy(logits.float(), tokens.roll(1))


def plain(seed):
    net = Net(seed)
    trained = [p for p in net.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if p.ndim == n], "lr": 0.01 * n} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups)
    return net, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def build(setup, seed=0):
    net, optimizer, scheduler = plain(seed)
    config = SETUPS[setup] if isinstance(setup, str) else setup
    parts = {"optimizer": optimizer, "lr_scheduler": scheduler, "config": config}
    if "optimizer" in config:  # DeepSpeed makes its own, and its own scheduler.
        parts = {
            "model_parameters": [p for p in net.parameters() if p.requires_grad],
            "config": config,
        }
    return engines.start().initialize(model=net, **parts)[0]


def batch(number):
    return torch.randint(11, (6,), generator=torch.Generator().manual_seed(number))


def train(engine, steps, batches=None):
    losses = []
    for _ in range(batches or steps * engine.gradient_accumulation_steps()):
        loss = engine(batch(engine.micro_steps * 8 + dist.get_rank()).to(engine.device))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def gathered(engine):
    """The weights, as DeepSpeed's forward pass would see them."""
    with engines.start().zero.GatheredParameters(list(engine.parameters())):
        return {name: value.cpu().clone() for name, value in engine.module.state_dict().items()}


def progress(engine):
    counts = engine.global_steps, engine.global_samples, engine.skipped_steps, engine.micro_steps
    return gathered(engine), counts, engine.get_lr(), engine._get_optimizer_loss_scale()


def resumes_exactly(rank, folder, setup):
    def run(name, seed, until, **how):
        engine, losses = build(setup, seed), []
        with CheckpointManager(Checkpoint(model=engine), folder / name, **how) as manager:
            if manager.restore_or_initialize():
                manager.restore_status.assert_consumed()
            while engine.global_steps < until:
                losses += train(engine, 1)
                manager.save(engine.global_steps)
        return engine, losses

    unbroken, losses = run("unbroken", 0, 8)
    run("stopped", 0, 5, overlap=True, incremental=True)
    resumed, last = run("stopped", 1, 8, incremental=True)
    assert_same((last, progress(resumed)), (losses[-len(last) :], progress(unbroken)))
    Checkpoint(model=resumed).restore(folder / "unbroken" / "ckpt-6").assert_consumed()
    train(resumed, 2)
    assert_same(progress(resumed), progress(unbroken))
    return unbroken.skipped_steps


@pytest.mark.parametrize("setup", SETUPS)
def test_an_engine_resumes_and_rolls_back_bit_for_bit(setup, tmp_path):
    skipped = on_ranks(2, resumes_exactly, tmp_path, setup, preload=engines.PRELOAD)[0]
    assert 0 < skipped < 6 if setup in ("2 fp16", "3 fp16") else skipped < 6


def full_state(engine):
    """DeepSpeed's own view of the masters and the moments, which it has at stage 3."""
    utils = engines.start().utils
    return {
        name: [utils.safe_get_full_fp32_param(p).cpu().numpy()]
        + [
            utils.safe_get_full_optimizer_state(p, k).cpu().numpy()
            for k in ("exp_avg", "exp_avg_sq")
        ]
        for name, p in engine.module.named_parameters()
        if p.requires_grad
    }


def _save(rank, path):
    train(engine := build("3 bf16"), 3)
    Checkpoint(model=engine).write(path)
    return full_state(engine)


def _pass_on(rank, source, target, setup):
    Checkpoint(model=(engine := build(setup, 1))).restore(source, cast="fp32" in setup)
    assert engine.global_steps == 3
    Checkpoint(model=engine).write(target)
    found = full_state(engine) if setup[0] == "3" else None
    assert np.isfinite(train(engine, 1)).all()
    return found


def test_the_state_passes_through_other_stages_and_world_sizes_and_plain_pytorch(tmp_path):
    expected = on_ranks(2, _save, source := tmp_path / "0", preload=engines.PRELOAD)[0]
    net, optimizer, scheduler = plain(1)
    ckpt = Checkpoint(model=net, optimizer=optimizer, scheduler=scheduler, deepspeed={})
    ckpt.restore(source, cast=True).assert_consumed()  # The frozen weights are in bfloat16.
    trained = {name: p for name, p in net.named_parameters() if p.requires_grad}
    found = {
        name: [
            t.detach().numpy() for t in (p, *map(optimizer.state[p].get, ("exp_avg", "exp_avg_sq")))
        ]
        for name, p in trained.items()
    }
    assert_same(found, expected)
    assert {tuple(slots) for slots in optimizer.state.values()} == {
        ("step", "exp_avg", "exp_avg_sq")
    }
    assert len({id(slots["step"]) for slots in optimizer.state.values()}) == len(trained)
    net.frozen.bfloat16()
    source = ckpt.write(tmp_path / "plain")
    for size, setup in ((3, "1 bf16"), (1, "0 bf16"), (2, "2 offloaded"), (3, "3 bf16")):
        target = tmp_path / setup
        found = on_ranks(size, _pass_on, source, target, setup, preload=engines.PRELOAD)[0]
        source = target
    assert_same(found, expected)


def _from_its_own_folder(rank, run, setup, is_saving):
    engine = build(setup, seed=not is_saving)
    if is_saving:
        train(engine, 5)
        engine.save_checkpoint(run)
    else:
        manager = CheckpointManager(Checkpoint(model=engine), run)
        manager.restore_or_initialize()
        manager.restore_status.assert_consumed()
    return repr(bits(progress(engine)[0])), train(engine, 3), repr(bits(progress(engine)))


@pytest.mark.parametrize(
    "setup", ["0 fp32", "0 bf16", "2 fp16", "2 with DeepSpeed's Adam", "3 bf16"]
)
def test_an_engine_resumes_from_deepspeeds_own_folder(setup, run):
    def job(size, is_saving):
        return on_ranks(size, _from_its_own_folder, run, setup, is_saving, preload=engines.PRELOAD)

    expected = job(2, True)
    assert job(2, False) == expected
    assert setup != "3 bf16" or job(3, False)[2][0] == expected[0][0]


def test_bfloat16_weights_without_a_master_need_cast(path):
    on_ranks(2, _save, path, preload=engines.PRELOAD)
    net, optimizer, _ = plain(1)
    ckpt = Checkpoint(model=net.bfloat16(), optimizer=optimizer)
    with pytest.raises(keepstep.MismatchError, match="cast=True"):
        ckpt.restore(path)
    ckpt.restore(path, cast=True).expect_partial()
    net(batch(0)).backward()
    optimizer.step()
    assert optimizer.state[net.head.weight]["step"] == 4


def _only_weights(rank, path, setup):
    train(saved := build(setup), 2)
    Checkpoint(model=saved.module).write(path)
    train(engine := build(setup, 1), 1)
    for group in engine.optimizer.param_groups:
        group["lr"] = 0.0
    Checkpoint(model=engine.module).restore(path).assert_consumed()
    assert engine(batch(0)) == saved(batch(0))
    train(engine, 1)
    assert_same(gathered(engine), gathered(saved))


@pytest.mark.parametrize("setup", ["0 bf16", "2 fp32", "3 bf16"])
def test_restored_weights_survive_the_next_step_if_only_the_module_is_tracked(setup, path):
    on_ranks(2, _only_weights, path, setup, preload=engines.PRELOAD)


def _other_ways_to_track(rank, folder):
    actor, critic = build("2 fp32"), build("3 bf16")
    train(actor, 1), train(critic, 1)
    ways = {
        "own optimizer": lambda e: Checkpoint(opt=e.client_optimizer, model=e),
        "wrapper": lambda e: Checkpoint(model=e.module, optimizer=e.optimizer),
        "nested": lambda e: Checkpoint(parts={"net": e}),
    }
    for name, track in ways.items():
        track(fresh := build("3 bf16", 1)).restore(
            track(critic).write(folder / name)
        ).assert_consumed()
        assert_same(full_state(fresh), full_state(critic))
    Checkpoint(actor=actor, critic=critic).write(folder / "two")
    keepstep.save(folder / "earlier", {"model": nn.ModuleDict({"module": actor.module})})
    as_before = {"rename": {"model": "model/module"}, "partial": True}
    Checkpoint(model=(fresh := build("2 fp32", 1))).restore(folder / "earlier", **as_before).close()
    assert_same(gathered(fresh), gathered(actor))
    for unnamed in (Checkpoint(actor), Checkpoint(models=[actor])):
        with pytest.raises(keepstep.UnsupportedError, match="needs a name"):
            unnamed.write(folder / "unnamed")
    actor.has_moe_layers = True
    with pytest.raises(keepstep.UnsupportedError, match="mixture-of-experts"):
        Checkpoint(model=actor).write(folder / "experts")


def test_other_ways_to_track_an_engine(tmp_path):
    on_ranks(2, _other_ways_to_track, tmp_path, preload=engines.PRELOAD)
    assert list(keepstep.load(tmp_path / "own optimizer")) == [
        "opt",
        "model",
        "scheduler",
        "deepspeed",
    ]
    assert {"actor_optimizer", "critic_deepspeed"} < set(keepstep.load(tmp_path / "two"))


def _accumulating(rank, folder):
    engine = build("3 bf16")
    with CheckpointManager(Checkpoint(model=engine), folder / "manager") as manager:
        train(engine, 0, batches=1)
        with warns("unreachable-gradients", "DeepSpeed"):
            manager.save(0)

    def script(name, seed, stop_at=None):
        engine = build("3 bf16", seed)
        every = {"when": keepstep.policies.EverySteps(1)}
        run = keepstep.Run(folder / name, model=engine, checkpointing=every)
        with contextlib.suppress(InterruptedError):
            for step in run.steps(8):
                if step == stop_at:
                    run.manager.close()
                    raise InterruptedError
                train(engine, 0, batches=1)
        return progress(engine)

    script("stopped", 0, stop_at=5)
    assert_same(script("stopped", 1), script("unbroken", 0))


def test_a_save_between_accumulated_batches_warns_and_a_run_waits_for_the_step(tmp_path):
    on_ranks(2, _accumulating, tmp_path, preload=engines.PRELOAD)


def _language_model(rank, path):
    import transformers

    warnings.simplefilter("ignore")
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 11, "n_positions": 8}
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    parts = {"optimizer": torch.optim.AdamW(net.parameters()), "config": engines.config(3)}
    engine = engines.start().initialize(model=net, **parts)[0]
    engine.backward(engine(batch(rank)[None], labels=batch(rank)[None]).loss)
    engine.step()
    Checkpoint(model=engine).write(path)
    return {name: value.float().numpy() for name, value in gathered(engine).items()}


def test_stage_3_exports_to_hugging_face(path, tmp_path):
    import transformers

    expected = on_ranks(2, _language_model, path, preload=engines.PRELOAD)[0]
    out = tmp_path / "exported"
    processes.run(
        "-m", "keepstep", "convert", path, out, "--select", "model", "--to", "huggingface"
    )
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out).state_dict()
    assert_same({name: value.float().numpy() for name, value in loaded.items()}, expected)
