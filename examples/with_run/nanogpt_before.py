"""A character-level language model, trained in the style of nanoGPT."""

import math

import torch
import torch.nn.functional as F
from torch import nn

block_size, batch_size, n_embd = 16, 8, 32
max_iters, warmup_iters, eval_interval, accumulation_steps = 60, 5, 10, 2
learning_rate = 0.01

torch.manual_seed(1337)
text = " ".join(f"{a}+{b}={a + b}" for a in range(30) for b in range(30))
chars = sorted(set(text))
tokens = torch.tensor([chars.index(char) for char in text])
data = {"train": tokens[:-500], "val": tokens[-500:]}


def get_batch(split):
    starts = torch.randint(len(data[split]) - block_size, (batch_size, 1))
    rows = data[split][starts + torch.arange(block_size + 1)]
    return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def get_lr(it):
    if it < warmup_iters:
        return learning_rate * (it + 1) / warmup_iters
    return learning_rate * (0.55 + 0.45 * math.cos(math.pi * it / max_iters))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(len(chars), n_embd)
        self.wpe = nn.Embedding(block_size, n_embd)
        self.block = nn.TransformerEncoderLayer(n_embd, 2, 64, dropout=0.1, batch_first=True)
        self.lm_head = nn.Linear(n_embd, len(chars), bias=False)
        self.wte.weight = self.lm_head.weight
        nn.init.normal_(self.wpe.weight, std=0.02)

    def forward(self, idx, targets):
        mask = nn.Transformer.generate_square_subsequent_mask(block_size)
        logits = self.lm_head(self.block(self.wte(idx) + self.wpe.weight, mask, is_causal=True))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@torch.no_grad()
def estimate_loss():
    model.eval()
    losses = [model(*get_batch("val")).item() for _ in range(4)]
    model.train()
    return sum(losses) / len(losses)


model = GPT()
optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate, betas=(0.9, 0.95))
batch = get_batch("train")

for iter_num in range(max_iters):
    for param_group in optimizer.param_groups:
        param_group["lr"] = get_lr(iter_num)
    if iter_num % eval_interval == 0:
        print(f"step {iter_num}: validation loss {estimate_loss():.4f}")
    for _ in range(accumulation_steps):
        loss = model(*batch) / accumulation_steps
        batch = get_batch("train")  # The next batch is fetched while a GPU would be busy.
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)

print(f"final validation loss {estimate_loss():.4f}")
