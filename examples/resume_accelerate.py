"""A loop under accelerate, killed and resumed between two accumulated batches."""

import torch
from accelerate import Accelerator
from kill_and_resume import digits, prove
from torch import nn

import keepstep


def train(folder, tick):
    torch.manual_seed(0)
    accelerator = Accelerator(gradient_accumulation_steps=4)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 10))
    data = torch.utils.data.TensorDataset(*map(torch.from_numpy, digits()))
    model, optimizer, loader = accelerator.prepare(
        model,
        torch.optim.Adam(model.parameters(), 0.01),
        torch.utils.data.DataLoader(data, 32, shuffle=True),
    )
    saves = {"when": keepstep.policies.EverySteps(10), "blocking": True}
    run = keepstep.Run(folder, checkpointing=saves, accelerator=accelerator)
    for _ in run.epochs(3):
        for images, labels in run.batches(loader):
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(images), labels.long()))
                optimizer.step()
                optimizer.zero_grad()
            tick(run.step + 1)
    return [tensor.cpu() for tensor in model.state_dict().values()]


if __name__ == "__main__":
    prove(train, kill_at=33)
