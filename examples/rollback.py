"""A run that diverges, rolls back by itself with a lower rate, and finishes."""

import tempfile

import torch

import keepstep

STEPS = 400


def train(run):
    torch.manual_seed(0)
    inputs = torch.randn(256, 8)
    targets = inputs @ torch.randn(8, 1) + 0.1 * torch.randn(256, 1)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    ckpt = keepstep.Checkpoint(model=model, optimizer=optimizer, peak_rate=4.0, step=0)
    when = keepstep.policies.EverySteps(20)
    with keepstep.CheckpointManager(ckpt, run, max_to_keep=5, when=when) as manager:
        manager.restore_or_initialize()
        while ckpt.step < STEPS:
            optimizer.param_groups[0]["lr"] = ckpt.peak_rate * min(1, ckpt.step / 200)
            optimizer.zero_grad()
            loss = (model(inputs) - targets).square().mean()
            if not loss.isfinite():
                diverged_at, lower = ckpt.step, ckpt.peak_rate / 8
                # The last steps before an overflow are finite, and already far gone.
                manager.rollback(before=diverged_at - 40)
                ckpt.peak_rate = lower  # After the rollback, which has put back the old one.
                manager.save(ckpt.step, force=True)  # So that a restart goes on from here too.
                print(f"Diverged at step {diverged_at}. Back to {ckpt.step}, with rate {lower}.")
                continue
            loss.backward()
            optimizer.step()
            ckpt.step += 1
            manager.save(ckpt.step, metrics={"loss": loss})
    print(f"Finished at step {ckpt.step}, with loss {loss.item():.2f}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(folder)
