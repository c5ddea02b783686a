"""Small run folders that are stored as a release's manager and trainers wrote them.

`python -m tests.format.released_runs FOLDER` writes them with the keepstep that it imports. Every
value follows from the step, so a test needs nothing else to check them.
"""

import shutil
import sys
from pathlib import Path

import numpy as np

import keepstep
from keepstep.policies import Best, EverySteps
from tests.support.ranks import on_ranks

STORED = Path(__file__).parent / "stored" / "runs-0048a04"
LOSSES = {1: 0.9, 2: 0.1, 3: 0.5, 4: 0.6, 5: 0.7, 6: 0.8}


def state(rank=0):
    own = keepstep.PerRank(np.full(2, rank))
    return keepstep.Checkpoint(weights=np.zeros(3), base=np.arange(64.0), own=own, step=0)


def train(manager, until):
    ckpt = manager.checkpoint
    with manager:
        manager.restore_or_initialize()
        while ckpt.step < until:
            ckpt.step += 1
            ckpt.weights[:] = ckpt.step
            manager.save(ckpt.step, metrics={"loss": LOSSES.get(ckpt.step, 1.0)})
            manager.wait_for_mirror()
    return manager


def mirrored(top):
    mirror = keepstep.Mirror(top / "mirror/safe", 2, keep=[EverySteps(3), Best("loss")])
    return keepstep.CheckpointManager(state(), top / "mirror/scratch", 1, mirror=mirror)


def incremental(top):
    return keepstep.CheckpointManager(state(), top / "incremental", 3, incremental=True)


def on_own_disk(rank, top, until):
    mirror = keepstep.Mirror(top / "disks/safe", 1)
    manager = keepstep.CheckpointManager(state(rank), top / f"disks/node-{rank}", 2, mirror=mirror)
    return train(manager, until).checkpoint.own.value.tolist(), manager.checkpoint.step


def with_trainer(top, steps, resume=None):
    from tests.trainers import with_trainer

    trainer = with_trainer.build(top / "trainer", max_steps=steps, save_total_limit=2)
    trainer.train(resume)
    return trainer


def with_lightning(top, steps, resume=None):
    from tests.trainers import with_lightning

    saves = {"every_n_train_steps": 1, "save_last": True, "save_top_k": 1}
    return with_lightning.fit(top / "lightning", resume, saves=saves, max_steps=steps)


def write(top):
    top.mkdir()  # This refuses to write over a release's files.
    train(mirrored(top), 6)
    train(incremental(top), 4)
    on_ranks(2, on_own_disk, top, 3)
    shutil.rmtree(top / "disks/safe/ckpt-3")  # The disks are now the only place that has it.
    with_trainer(top, 3)
    with_lightning(top, 2)


if __name__ == "__main__":
    from tests.format import released_runs  # The ranks have to find their function by its module.

    released_runs.write(Path(sys.argv[1]))
