"""Distributed jobs and trainers on one GPU. NCCL takes only one rank there, so two use gloo."""

import accelerate
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from keepstep import Checkpoint, CheckpointManager
from keepstep.graph.digest import digest
from tests.data.conftest import _no_accelerator_is_left  # noqa: F401
from tests.gpu import training
from tests.ranks import test_deepspeed as with_deepspeed
from tests.ranks import test_fsdp1 as with_fsdp1
from tests.ranks.test_pytorch import in_float8
from tests.support.compare import assert_same
from tests.support.ranks import on_ranks
from tests.trainers import with_accelerate, with_lightning, with_trainer

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:.*(LeafSpec|does not have many|exists and is not empty)"),
    pytest.mark.filterwarnings("ignore:.*(dirpath has changed|Be aware that when|model summary)"),
    pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step"),
]


def _train(rank, folder, layout, until):
    torch.use_deterministic_algorithms(True)
    torch.cuda.set_device(0)
    group = dist.new_group(backend="cuda:nccl,cpu:gloo" if dist.get_world_size() == 1 else "gloo")
    model, data = training.Model().to(memory_format=torch.contiguous_format), training.tokens()
    if layout == "DDP":
        model = DistributedDataParallel(model, process_group=group)
    else:
        offload = {"offload_policy": CPUOffloadPolicy()} if layout == "offloaded" else {}
        fully_shard(model, mesh=DeviceMesh.from_group(group, "cuda"), **offload)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ckpt = Checkpoint(model=model, optimizer=optimizer, step=0)
    with CheckpointManager(ckpt, folder, overlap=True) as manager:
        manager.restore_or_initialize()
        while ckpt.step < until:
            ckpt.step += 1
            model(data.roll(ckpt.step + 8 * rank, 0)[:4].cuda()).backward()
            optimizer.step()
            optimizer.zero_grad()
            manager.save(ckpt.step)
    return digest(ckpt)


@pytest.mark.parametrize(
    ("layout", "size"), [("DDP", 1), ("DDP", 2), ("FSDP2", 1), ("FSDP2", 2), ("offloaded", 1)]
)
def test_a_job_resumes_exactly(layout, size, tmp_path):
    on_ranks(size, _train, tmp_path / "stopped", layout, 2)
    resumed = on_ranks(size, _train, tmp_path / "stopped", layout, 4)
    assert resumed == on_ranks(size, _train, tmp_path / "unbroken", layout, 4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_trainer(precision, tmp_path):
    how = {"use_cpu": False, precision: True}
    expected = with_trainer.train(tmp_path / "unbroken", **how)
    with_trainer.killed(tmp_path / "killed", 3, **how)
    assert_same(with_trainer.train(tmp_path / "killed", resume=True, seed=1, **how), expected)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_lightning(precision, tmp_path):
    how = {"accelerator": "cuda", "devices": 1, "precision": precision}
    expected = with_lightning.fit(tmp_path / "unbroken", **how)
    saved = tmp_path / "unbroken" / "step=2.ckpt"
    assert_same(with_lightning.fit(tmp_path / "resumed", saved, seed=1, **how), expected)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_accelerate(precision, tmp_path):
    def train(name, **how):
        settings = {"mixed_precision": precision, "gradient_accumulation_steps": 3}
        accelerator = accelerate.Accelerator(**settings)
        return with_accelerate.train(tmp_path / name, accelerator=accelerator, **how)

    train("stopped", until=5)
    assert_same(train("stopped", seed=1), train("unbroken"))


def _on_the_gpu(rank, function, *arguments):
    torch.use_deterministic_algorithms(True)
    torch.cuda.set_device(0)
    return function(rank, *arguments)


@pytest.mark.parametrize("setup", ["1 bf16", "2 fp16", "2 offloaded", "3 bf16", "3 offloaded"])
def test_deepspeed(setup, tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cuda")
    assert max(on_ranks(2, _on_the_gpu, with_deepspeed.resumes_exactly, tmp_path, setup)) < 6


@pytest.mark.parametrize(
    "setup", ["flat", "original", "mixed precision", {"cpu_offload": CPUOffload(True)}], ids=str
)
def test_fsdp1(setup, tmp_path):
    arguments = with_fsdp1.resumes_exactly, tmp_path, setup, "cuda:0"
    assert on_ranks(2, _on_the_gpu, *arguments) == [None, None]


def test_fsdp2_in_float8(path):
    runs = [on_ranks(2, _on_the_gpu, in_float8, path, again, "cuda") for again in (False, True)]
    assert_same(*runs)
