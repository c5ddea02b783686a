"""A diffusion model under Accelerate, with diffusers' noise schedule and moving average."""

import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import DDPMScheduler
from diffusers.optimization import get_cosine_schedule_with_warmup
from diffusers.training_utils import EMAModel
from digest import print_digest
from torch import nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

import keepstep
from keepstep.integrations.accelerate import checkpoint
from keepstep.policies import EverySteps


def main(output_dir, num_epochs=3):
    set_seed(0)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = nn.Sequential(nn.Linear(3, 32), nn.SiLU(), nn.Linear(32, 2))
    ema_model = EMAModel(model.parameters(), decay=0.99)
    noise_scheduler = DDPMScheduler(num_train_timesteps=100)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    lr_scheduler = get_cosine_schedule_with_warmup(optimizer, 2, 16)
    dataloader = DataLoader(torch.randn(64, 2), batch_size=8, shuffle=True)
    model, optimizer, dataloader, lr_scheduler = accelerator.prepare(
        model, optimizer, dataloader, lr_scheduler
    )
    dataloader = keepstep.ResumableLoader(dataloader)

    ckpt = checkpoint(
        accelerator,
        ema=ema_model,  # tracked: ema_model
        data=dataloader,  # tracked: dataloader
        step=0,
    )
    with keepstep.CheckpointManager(ckpt, output_dir, when=EverySteps(5)) as manager:
        manager.restore_or_initialize()
        progress_bar = tqdm(total=num_epochs * len(dataloader), initial=ckpt.step)
        while dataloader.epoch < num_epochs:
            for clean in dataloader:
                noise, timesteps = torch.randn_like(clean), torch.randint(100, (len(clean),))
                noisy = noise_scheduler.add_noise(clean, noise, timesteps)
                with accelerator.accumulate(model):
                    loss = F.mse_loss(model(torch.cat([noisy, timesteps[:, None] / 100], 1)), noise)
                    accelerator.backward(loss)
                    optimizer.step()
                    lr_scheduler.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    ema_model.step(model.parameters())
                logs = {"loss": loss.item(), "lr": lr_scheduler.get_last_lr()[0]}
                progress_bar.update(1)
                progress_bar.set_postfix(**logs)
                ckpt.step += 1
                manager.save(ckpt.step)
    print_digest(model, ema_model.shadow_params)


if __name__ == "__main__":
    main(sys.argv[1])
