"""A DCGAN: two networks, two optimizers, and lists of losses for a plot."""

import sys

import torch
from digest import print_digest
from torch import nn
from torch.utils.data import DataLoader

import keepstep
from keepstep.policies import EverySteps

nz, num_epochs = 8, 3

torch.manual_seed(999)
images = torch.rand(64, 1, 8, 8) * 2 - 1
dataloader = keepstep.ResumableLoader(DataLoader(images, batch_size=8, shuffle=True))

netG = nn.Sequential(
    nn.ConvTranspose2d(nz, 8, 4, bias=False),
    nn.BatchNorm2d(8),
    nn.ReLU(),
    nn.ConvTranspose2d(8, 1, 4, 2, 1),
    nn.Tanh(),
)
netD = nn.Sequential(nn.Conv2d(1, 8, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(8, 1, 4), nn.Flatten(0))
criterion = nn.BCEWithLogitsLoss()
optimizerD = torch.optim.Adam(netD.parameters(), lr=0.002, betas=(0.5, 0.999))
optimizerG = torch.optim.Adam(netG.parameters(), lr=0.002, betas=(0.5, 0.999))
fixed_noise = torch.randn(4, nz, 1, 1)

ckpt = keepstep.Checkpoint(
    netG=netG,
    netD=netD,  # tracked: netD
    optimizerG=optimizerG,  # tracked: optimizerG
    optimizerD=optimizerD,  # tracked: optimizerD
    data=dataloader,  # tracked: dataloader
    rng=keepstep.RandomState(),
    iters=0,
)
G_losses, D_losses = [], []
with keepstep.CheckpointManager(ckpt, sys.argv[1], when=EverySteps(5)) as manager:
    manager.restore_or_initialize()
    while dataloader.epoch < num_epochs:
        for real in dataloader:
            ones, zeros = torch.ones(len(real)), torch.zeros(len(real))
            fake = netG(torch.randn(len(real), nz, 1, 1))

            netD.zero_grad()
            errD = criterion(netD(real), ones) + criterion(netD(fake.detach()), zeros)
            errD.backward()
            optimizerD.step()

            netG.zero_grad()
            errG = criterion(netD(fake), ones)
            errG.backward()
            optimizerG.step()

            G_losses.append(errG.item())
            D_losses.append(errD.item())
            ckpt.iters += 1
            manager.save(ckpt.iters)

with torch.no_grad():
    samples = netG.eval()(fixed_noise)
print_digest(netG, netD, samples)
