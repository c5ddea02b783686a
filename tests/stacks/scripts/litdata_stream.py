"""An autoencoder that streams its samples from litdata's chunks."""

import os
import sys

import litdata
import torch
import torch.nn.functional as F
from digest import print_digest
from litdata.streaming import Cache
from torch import nn

import keepstep
from keepstep.policies import EverySteps

DATA_DIR = os.path.abspath("chunks")


def prepare_data():
    os.makedirs(DATA_DIR, exist_ok=True)
    cache = Cache(DATA_DIR, chunk_size=32)
    for index, row in enumerate(torch.randn(64, 6, generator=torch.Generator().manual_seed(0))):
        cache[index] = {"x": row}
    cache.done()
    cache.merge()


def main():
    if not os.path.exists(os.path.join(DATA_DIR, "index.json")):
        prepare_data()
    torch.manual_seed(0)
    dataset = litdata.StreamingDataset(DATA_DIR, shuffle=True, seed=7)
    batches = keepstep.ResumableLoader(litdata.StreamingDataLoader(dataset, batch_size=8))
    autoencoder = nn.Sequential(nn.Linear(6, 3), nn.Tanh(), nn.Linear(3, 6))
    adam = torch.optim.Adam(autoencoder.parameters(), lr=0.01)

    ckpt = keepstep.Checkpoint(
        model=autoencoder,
        optimizer=adam,  # tracked: adam
        data=batches,  # tracked: batches
        rng=keepstep.RandomState(),
        step=0,
    )
    with keepstep.CheckpointManager(ckpt, sys.argv[1], when=EverySteps(5)) as manager:
        manager.restore_or_initialize()
        while batches.epoch < 3:
            for batch in batches:
                adam.zero_grad()
                F.mse_loss(autoencoder(batch["x"]), batch["x"]).backward()
                adam.step()
                ckpt.step += 1
                manager.save(ckpt.step)
    print_digest(autoencoder)


if __name__ == "__main__":
    main()
