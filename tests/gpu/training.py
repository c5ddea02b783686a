"""A small language model that trains on a GPU, in each of the usual ways."""

import torch
from torch import nn

from keepstep.optim.torch import Adam

WORDS, WIDTH, LENGTH, STEPS = 512, 256, 64, 8
OPTIMIZERS = {
    "fused": lambda params: torch.optim.AdamW(params, fused=True),
    "foreach": torch.optim.AdamW,
    "capturable": lambda params: torch.optim.Adam(params, capturable=True),
    "fused SGD": lambda params: torch.optim.SGD(params, 0.1, momentum=0.9, fused=True),
    "keepstep": Adam,
}


class Model(nn.Module):
    """It has attention, dropout, tied weights, and a convolution in channels-last order."""

    def __init__(self, middle=None):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.head.weight = self.embedding.weight
        self.middle = middle or nn.TransformerEncoderLayer(WIDTH, 4, 512, batch_first=True)
        self.conv = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))
        self.to("cuda", memory_format=torch.channels_last)

    def forward(self, tokens):
        x = self.middle(self.embedding(tokens))
        x = x[0] if isinstance(x, tuple) else x
        x = self.conv(x.reshape(len(x), 4, -1, WIDTH)).reshape(x.shape)
        return nn.functional.cross_entropy(
            self.head(x / 16).flatten(0, 1), tokens.roll(1).flatten()
        )


def tokens():
    return torch.randint(WORDS, (STEPS * 4, LENGTH))


def script(
    new_run, optimizer="fused", dtype=torch.bfloat16, middle=lambda: None, epochs=2, **loading
):
    torch.manual_seed(0)
    model = Model(middle())
    optimizer = OPTIMIZERS[optimizer](model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    # The scale is so high that float16 overflows, and some steps are skipped.
    scaler = torch.amp.GradScaler("cuda", 2.0**22, growth_interval=2, enabled=dtype is torch.half)
    loader = torch.utils.data.DataLoader(tokens(), 8, shuffle=True, pin_memory=True, **loading)
    run = new_run(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler)
    for _ in run.epochs(epochs):
        for batch in run.batches(loader):
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                loss = model(batch.to("cuda", non_blocking=True))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scheduler.step()
            run.log(loss=loss)
    return run
