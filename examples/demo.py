"""Train on handwritten digits, get killed mid-epoch, resume, and end on the very same bits.

Run it with no arguments. It starts itself three times: once to train unbroken, once to be
killed, and once to resume. `train` is all that a script of your own needs.
"""

import hashlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile

EPOCHS, KILL_AT = 4, 73


def train(folder, kill_at=None):
    import numpy as np
    import torch
    from sklearn.datasets import load_digits
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    import keepstep

    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    pixels, labels = load_digits(return_X_y=True)
    pixels, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
    loader = DataLoader(TensorDataset(pixels[:1500], labels[:1500]), batch_size=50, shuffle=True)
    model = nn.Sequential(
        nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, EPOCHS * len(loader))

    ckpt = keepstep.Checkpoint(
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        data=keepstep.ResumableLoader(loader),
        rng=keepstep.RandomState(),
        step=0,
    )
    when = keepstep.policies.EverySteps(10)
    with keepstep.CheckpointManager(ckpt, folder, max_to_keep=2, when=when) as manager:
        if manager.restore_or_initialize():
            print(
                f"  resumed at step {ckpt.step}: epoch {ckpt.data.epoch}, batch {ckpt.data.index}"
            )
        while ckpt.data.epoch < EPOCHS:
            for images, targets in ckpt.data:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images), targets)
                loss.backward()
                optimizer.step()
                scheduler.step()
                ckpt.step += 1
                manager.save(ckpt.step, metrics={"loss": loss})
                if ckpt.step == kill_at:
                    print(f"  SIGKILL at step {ckpt.step}, in epoch {ckpt.data.epoch}", flush=True)
                    os.kill(os.getpid(), signal.SIGKILL)
        manager.save(ckpt.step, force=True)
    accuracy = (model.eval()(pixels[1500:]).argmax(1) == labels[1500:]).float().mean()
    print(f"  finished at step {ckpt.step}: loss {loss.item():.9f}, test accuracy {accuracy:.1%}")


def in_new_process(title, *args):
    print(title, flush=True)
    process = multiprocessing.get_context("spawn").Process(target=train, args=args)
    process.start()
    process.join()
    return process.exitcode


def fingerprint(folder):
    """A hash of every array in the last checkpoint: weights, moments and generators."""
    import keepstep

    with keepstep.load_checkpoint(folder) as reader:
        keys = reader.keys()
        digest = hashlib.sha256(b"".join(reader.get_tensor(key).tobytes() for key in keys))
    return f"{len(keys)} arrays, sha256 {digest.hexdigest()[:16]}"


def main():
    with tempfile.TemporaryDirectory() as root:
        unbroken, broken = f"{root}/unbroken", f"{root}/broken"
        statuses = [
            in_new_process("An unbroken run", unbroken),
            in_new_process("The same run, killed", broken, KILL_AT),
            in_new_process("Started again", broken),
        ]
        if statuses != [0, -signal.SIGKILL, 0]:
            sys.exit(f"The runs ended with {statuses}.")
        expected, found = fingerprint(unbroken), fingerprint(broken)
    print(f"Unbroken: {expected}\nResumed:  {found}")
    if found != expected:
        sys.exit("The runs differ.")
    print("Equal, bit for bit.")


if __name__ == "__main__":
    main()
