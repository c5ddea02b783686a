import torch
from torch import nn

import keepstep
from tests.specimens import Run, specimen


@specimen
def torch_lazy(seed, width):
    torch.manual_seed(seed)
    layers = nn.LazyLinear(width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.LazyLinear(2)
    model = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    generator = [torch.get_rng_state()]

    def step(x, y):
        torch.set_rng_state(generator[0])
        optimizer.zero_grad()
        (model(torch.from_numpy(x)) - torch.from_numpy(y)).square().mean().backward()
        optimizer.step()
        generator[0] = torch.get_rng_state()

    def read():
        slots = [
            optimizer.state[p][name] for p in model.parameters() for name in optimizer.state[p]
        ]
        return [*model.state_dict().values(), *slots, generator[0]]

    def build():
        model.eval()(torch.zeros(2, 3))
        model.train()

    ckpt = keepstep.Checkpoint(model=model, optimizer=optimizer, generator=generator)
    return Run(ckpt, step, read, build)
