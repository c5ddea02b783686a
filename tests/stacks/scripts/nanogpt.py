"""A language model in the style of nanoGPT: all in globals, and the next batch is fetched early."""

import math
import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from digest import print_digest
from torch import nn

import keepstep
from keepstep.policies import EverySteps

out_dir = sys.argv[1]
vocab_size, block_size, batch_size, n_embd = 20, 8, 4, 16
max_iters, warmup_iters, learning_rate = 24, 4, 0.01

torch.manual_seed(1337)
tokens = np.random.default_rng(0).integers(vocab_size, size=1000)


def get_batch():
    starts = torch.randint(len(tokens) - block_size, (batch_size,))
    rows = torch.stack([torch.from_numpy(tokens[i : i + block_size + 1]) for i in starts])
    return rows[:, :-1].clone(), rows[:, 1:].clone()


def get_lr(it):
    if it < warmup_iters:
        return learning_rate * (it + 1) / warmup_iters
    return learning_rate * (0.55 + 0.45 * math.cos(math.pi * it / max_iters))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(vocab_size, n_embd)
        self.wpe = nn.Embedding(block_size, n_embd)
        self.block = nn.TransformerEncoderLayer(n_embd, 2, 32, dropout=0.1, batch_first=True)
        self.lm_head = nn.Linear(n_embd, vocab_size, bias=False)
        self.lm_head.weight = self.wte.weight

    def forward(self, idx, targets):
        mask = nn.Transformer.generate_square_subsequent_mask(block_size)
        logits = self.lm_head(self.block(self.wte(idx) + self.wpe.weight, mask, is_causal=True))
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


model = GPT()
optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate, betas=(0.9, 0.95))
iter_num = 0
X, Y = get_batch()

this_module = sys.modules[__name__]
ckpt = keepstep.Checkpoint(
    model=model,
    optimizer=optimizer,  # tracked: optimizer
    rng=keepstep.RandomState(),  # tracked: RandomState
    progress=keepstep.Attributes(this_module, "iter_num"),  # tracked: iter_num
    next_batch=keepstep.Attributes(this_module, "X", "Y"),  # tracked: X
)
manager = keepstep.CheckpointManager(ckpt, out_dir, when=EverySteps(5))
manager.restore_or_initialize()

t0 = time.time()
while iter_num < max_iters:
    lr = get_lr(iter_num)
    for param_group in optimizer.param_groups:
        param_group["lr"] = lr
    logits, loss = model(X, Y)
    X, Y = get_batch()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)

    t1 = time.time()
    dt, t0 = t1 - t0, t1
    print(f"iter {iter_num}: loss {loss.item():.4f}, time {dt * 1000:.2f}ms")
    iter_num += 1
    manager.save(iter_num)

print_digest(model)
