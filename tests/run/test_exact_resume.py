"""A run with everything in it, killed and resumed in new processes."""

import signal

import pytest

import keepstep
from tests.support.compare import assert_same
from tests.support.processes import TORCH, run_python

SCRIPT = """
    import os, random, signal, sys
    import keepstep, numpy as np, torch
    from torch import nn
    from tests.support.datasets import Noisy

    folder, seed, kill_at = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    loader = torch.utils.data.DataLoader(Noisy(), 4, True, num_workers=2, persistent_workers=True)
    ckpt = keepstep.Checkpoint(
        model=model, optimizer=optimizer, data=keepstep.ResumableLoader(loader), losses=[],
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        scaler=torch.amp.GradScaler("cpu", growth_interval=3), rng=keepstep.RandomState(),
    )
    manager = keepstep.CheckpointManager(ckpt, folder)
    manager.restore_or_initialize()
    while ckpt.data.epoch < 3:
        for batch in ckpt.data:
            optimizer.zero_grad()
            loss = (model(batch) - random.random() - np.random.rand()).square().mean()
            ckpt.scaler.scale(loss).backward()
            ckpt.scaler.step(optimizer)
            ckpt.scaler.update()
            ckpt.losses.append(loss.item())
            manager.save(len(ckpt.losses))
            if len(ckpt.losses) == kill_at:
                for worker in torch.multiprocessing.active_children():
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    worker.kill()
                os.kill(os.getpid(), signal.SIGKILL)
        ckpt.scheduler.step()
    manager.save(99)
"""


@pytest.mark.slow
def test_a_run_killed_mid_epoch_and_after_an_epochs_last_batch_equals_an_unbroken_one(tmp_path):
    run_python(SCRIPT, tmp_path / "unbroken", 0, -1, preload=TORCH)
    run_python(SCRIPT, tmp_path / "broken", 0, 7, status=-signal.SIGKILL, preload=TORCH)
    run_python(SCRIPT, tmp_path / "broken", 1, 10, status=-signal.SIGKILL, preload=TORCH)
    run_python(SCRIPT, tmp_path / "broken", 2, -1)  # In a new interpreter, with another hash seed.
    resumed, unbroken = keepstep.load(tmp_path / "broken"), keepstep.load(tmp_path / "unbroken")
    assert len(resumed["losses"]) == 15
    assert_same(resumed, unbroken)
