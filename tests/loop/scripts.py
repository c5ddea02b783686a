"""Training scripts, one for each shape of loop. Each takes a function that creates its `Run`."""

import copy
import itertools
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from tqdm import tqdm

import keepstep


def parts(size=10, **options):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    return model, optimizer, loader_of(size, **options)


def loader_of(size, **options):
    return DataLoader(torch.randn(size, 3), 2, shuffle=True, **options)


def train(model, optimizer, batch):
    optimizer.zero_grad()
    loss = (model(batch) - random.random() - np.random.rand()).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def plain(new_run):
    model, optimizer, loader = parts()
    run = new_run(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        for batch in run.batches(loader):
            run.log(loss=train(model, optimizer, batch))
    return run


def code_around_the_inner_loop(new_run):
    model, optimizer, loader = parts()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    run = new_run(model=model, optimizer=optimizer, scheduler=scheduler, scale=1.0)
    for _ in run.epochs(3):
        run.scale *= 0.5
        noise, scale, first = torch.randn(3), run.scale, run.step
        optimizer.param_groups[0]["weight_decay"] *= 2
        with torch.no_grad():
            model[0].weight.mul_(0.9)
        for batch in run.batches(loader):
            loss = train(model, optimizer, batch * scale + noise + first)
        scheduler.step()
        with torch.no_grad():
            model[3].bias.add_(loss.item() * torch.rand(()))
    return run


def setup_after_the_run(new_run):
    model, optimizer, loader = parts()
    ema = copy.deepcopy(model)
    run = new_run(model=model, optimizer=optimizer, ema=ema, rng=np.random.default_rng(1))
    offset = torch.randn(3) + random.random() + run.rng.normal()
    ema.load_state_dict(model.state_dict())
    nn.init.normal_(model[0].weight)
    model(torch.randn(4, 3)).sum().backward()
    optimizer.zero_grad()
    run.scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    run.best = float("inf")
    run.save()
    for _ in run.epochs(2):
        for batch in run.batches(loader):
            run.best = min(run.best, train(model, optimizer, batch + offset).item())
            run.scheduler.step()
            with torch.no_grad():
                ema[0].weight.lerp_(model[0].weight, run.rng.random())
    return run


def permutation_at_the_top(new_run):
    model, optimizer, _ = parts()
    data, generator = torch.randn(10, 3), torch.Generator().manual_seed(3)
    rng, python = np.random.default_rng(1), random.Random(2)
    run = new_run(model=model, optimizer=optimizer, rngs=[generator, rng, python])
    for _ in run.epochs(3):
        order = torch.randperm(10)[torch.randperm(10, generator=generator)][rng.permutation(10)]
        shift = python.random()
        for start in run.batches(range(0, 10, 2)):
            train(model, optimizer, data[order[start : start + 2]] + shift)
    return run


def generator_function(new_run):
    model, optimizer, _ = parts()
    data, rng = torch.randn(10, 3), np.random.default_rng(1)

    def batches():
        for indices in rng.permutation(10).reshape(5, 2):
            yield data[indices] + rng.normal() + torch.randn(3)

    run = new_run(model=model, optimizer=optimizer, rng=rng)
    for _ in run.epochs(3):
        for batch in run.batches(batches()):
            loss = train(model, optimizer, batch)
        run.log(loss=loss)
    return run


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.randn(3) for _ in range(8))


def stream(new_run):
    model, optimizer, _ = parts()
    loader = DataLoader(Stream(), 2)
    run = new_run(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        for batch in run.batches(loader):
            loss = train(model, optimizer, batch)
        run.log(loss=loss)
    return run


def endless_stream_across_epochs(new_run):
    model, optimizer, _ = parts()
    source = (torch.full((2, 3), float(n)) + torch.randn(2, 3) for n in range(10**9))
    run = new_run(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        for index, batch in enumerate(run.batches(source)):
            train(model, optimizer, batch)
            if index == 2:
                break
    return run


def new_loader_in_each_epoch(new_run):
    model, optimizer, _ = parts()
    run = new_run(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        loader = loader_of(4 + 2 * epoch)
        for batch in run.batches(loader):
            train(model, optimizer, batch)
    return run


def loader_with_a_generator_twice(new_run):
    model, optimizer, loader = parts(6, generator=torch.Generator().manual_seed(5))
    run = new_run(model=model, optimizer=optimizer)
    for _ in run.epochs(2):
        for _ in range(2):
            for batch in run.batches(loader):
                train(model, optimizer, batch)
    return run


def own_resumable_loader(new_run):
    model, optimizer, loader = parts()
    run = new_run(model=model, optimizer=optimizer, data=keepstep.ResumableLoader(loader))
    for _ in run.epochs(2):
        for batch in run.batches(run.data):
            train(model, optimizer, batch)
    return run


def accumulation_by_enumerate(new_run):
    model, optimizer, loader = parts(14)
    run = new_run(model=model, optimizer=optimizer)
    for _ in run.epochs(2):
        optimizer.zero_grad()
        for index, batch in tqdm(enumerate(run.batches(loader), 1), disable=True):
            model(batch).square().mean().backward()
            if index % 3 == 0 or index == len(loader):
                optimizer.step()
                optimizer.zero_grad()
    return run


def accumulation_across_epochs(new_run):
    model, optimizer, loader = parts()
    run = new_run(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        for batch in tqdm(run.batches(loader), disable=True):
            if run.step % 4 == 0:
                optimizer.zero_grad()
            model(batch).square().mean().backward()
            if run.step % 4 == 3:
                optimizer.step()
    return run


def tracked_sum_for_a_plateau(new_run):
    model, optimizer, loader = parts()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
    run = new_run(model=model, optimizer=optimizer, scheduler=scheduler)
    for _ in run.epochs(3):
        run.total, run.sums = 0.0, torch.zeros(2)
        for batch in run.batches(loader):
            run.total += train(model, optimizer, batch).item()
            run.sums += 1
        scheduler.step(run.total)
        run.last = run.total + run.sums.sum().item()
    return run


def validation_through_batches(new_run):
    model, optimizer, loader = parts(6)
    held_out = loader_of(6)
    run = new_run(model=model, optimizer=optimizer, scores=[])
    for _ in run.epochs(3):
        model.train()
        for batch in run.batches(loader):
            loss = train(model, optimizer, batch)
        model.eval()
        losses = [model(batch).mean().item() for batch in run.batches(held_out)]
        run.scores.append(sum(losses) + loss.item())
    return run


def two_training_loops(new_run):
    model, optimizer, first = parts(6)
    loaders = {"first": first, "second": loader_of(8)}
    run = new_run(model=model, optimizer=optimizer)
    for _ in run.epochs(2):
        count = 0
        for batch in run.batches(loaders["first"]):
            loss, count = train(model, optimizer, batch), count + 1
        run.log(first=loss.item() / count)
        noise = torch.randn(3)
        for batch in run.batches(loaders["second"]):
            train(model, optimizer, batch + noise)
    return run


def zipped_loaders(new_run):
    model, optimizer, long = parts(10)
    short = loader_of(8)
    run = new_run(model=model, optimizer=optimizer)
    for _ in run.epochs(2):
        for index, (a, b) in enumerate(zip(run.batches(long), run.batches(short), strict=False)):
            loss = train(model, optimizer, a + b * index)
        run.log(loss=loss)
    return run


def steps(new_run):
    model, optimizer, _ = parts()
    run = new_run(model=model, optimizer=optimizer)
    for step in run.steps(6):
        train(model, optimizer, torch.randn(2, 3) + step)
    return run


def steps_with_a_cycled_loader(new_run):
    model, optimizer, loader = parts(6)
    held_out = loader_of(4)
    run = new_run(model=model, optimizer=optimizer)

    def cycle():
        while True:
            yield from run.batches(loader)

    batches = cycle()
    for step in run.steps(8):
        train(model, optimizer, next(batches))
        if step % 3 == 2:
            for batch in run.batches(held_out):
                model(batch)
    return run


def steps_in_epochs(new_run):
    model, optimizer, _ = parts()
    run = new_run(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        for step in run.steps(3):
            train(model, optimizer, torch.randn(2, 3) + step - epoch)
    return run


def epochs_alone(new_run):
    model, optimizer, _ = parts()
    data = torch.randn(8, 3)
    run = new_run(model=model, optimizer=optimizer)
    for _ in run.epochs(5):
        train(model, optimizer, data)
    return run


def passes_in_a_range(new_run):
    model, optimizer, loader = parts(6)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    run = new_run(model=model, optimizer=optimizer, scheduler=scheduler)
    for _ in range(3):
        for batch in run.batches(loader):
            train(model, optimizer, batch)
        scheduler.step()
    return run


def passes_until_a_step(new_run):
    model, optimizer, loader = parts(6)
    run = new_run(model=model, optimizer=optimizer)
    while run.step < 9:
        for batch in run.batches(loader):
            train(model, optimizer, batch)
    return run


def phases(new_run):
    model, optimizer, loader = parts(6)
    run = new_run(model=model, optimizer=optimizer)
    model[0].requires_grad_(False)
    for step in run.steps(100):
        train(model, optimizer, torch.randn(2, 3))
        if step == 2:
            break
    model[0].requires_grad_(True)
    optimizer.param_groups[0]["lr"] /= 2
    for _ in run.steps(5):
        train(model, optimizer, torch.randn(2, 3))
    noise = torch.randn(3)
    for _ in run.epochs(2):
        for batch in run.batches(loader):
            train(model, optimizer, batch + noise)
    return run


def unfreezing(new_run):
    model, optimizer, loader = parts(6)
    run = new_run(model=model, optimizer=optimizer)
    model[0].requires_grad_(False)
    for epoch in run.epochs(3):
        if epoch == 1:
            model[0].requires_grad_(True)
            model[3].requires_grad_(False)
        for batch in run.batches(loader):
            train(model, optimizer, batch)
    return run


def early_stopping(new_run):
    model, optimizer, loader = parts(6)
    run = new_run(model=model, optimizer=optimizer, bad_epochs=0)
    for _ in run.epochs(10):
        for batch in run.batches(loader):
            train(model, optimizer, batch)
        run.bad_epochs += 1
        if run.bad_epochs == 2:
            break
    return run


def skipped_batches_and_a_limit(new_run):
    model, optimizer, loader = parts(12)
    run = new_run(model=model, optimizer=optimizer)
    for _ in run.epochs(2):
        for index, batch in enumerate(run.batches(loader)):
            if index == 1:
                continue
            if index == 4:
                break
            train(model, optimizer, batch)
    return run


def step_limit_with_a_kept_bar(new_run):
    model, optimizer, loader = parts(8)
    run = new_run(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        bar = tqdm(enumerate(run.batches(loader)), disable=True)
        for index, batch in bar:
            train(model, optimizer, batch * index)
            if index == 2:
                break
    return run


def kept_bar_in_a_range(new_run):
    model, optimizer, loader = parts(8)
    run = new_run(model=model, optimizer=optimizer)
    for _ in range(3):
        bar = tqdm(enumerate(run.batches(loader)), disable=True)
        for index, batch in bar:
            train(model, optimizer, batch * index)
            if index == 2:
                break
    return run


def bar_around_the_loader(new_run):
    model, optimizer, loader = parts(6)
    run = new_run(model=model, optimizer=optimizer)
    for _ in run.epochs(2):
        for batch in run.batches(tqdm(loader, disable=True)):
            train(model, optimizer, batch)
    return run


def two_optimizers(new_run):
    critic, critic_optimizer, loader = parts()
    generator = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(generator.parameters(), 0.1, momentum=0.9)
    run = new_run(nets=[critic, generator], optimizers=[critic_optimizer, optimizer])
    fixed_noise = torch.randn(2, 3)
    for _ in run.epochs(2):
        for batch in run.batches(DataLoader(TensorDataset(loader.dataset), 2, shuffle=True)):
            train(critic, critic_optimizer, batch[0] - generator(fixed_noise).detach())
            optimizer.zero_grad()
            critic(generator(torch.randn(2, 3))).mean().backward()
            optimizer.step()
    return run


def losses_by_epoch(new_run):
    model, optimizer, loader = parts(6)
    losses = []
    run = new_run(model=model, optimizer=optimizer, losses=losses)
    for _ in run.epochs(2):
        losses.append([])
        for batch in run.batches(loader):
            losses[-1].append(train(model, optimizer, batch).item())
    return run


def shuffled_indices(new_run):
    model, optimizer, loader = parts(8)
    indices = np.arange(8)
    run = new_run(model=model, optimizer=optimizer, indices=indices)
    for _ in run.epochs(2):
        np.random.shuffle(indices)
        for batch in run.batches(loader.dataset[indices].split(2)):
            train(model, optimizer, batch)
    return run


def shuffled_list(new_run):
    model, optimizer, loader = parts(8)
    rows = loader.dataset.tolist()
    run = new_run(model=model, optimizer=optimizer, rows=rows)
    for _ in run.epochs(2):
        random.shuffle(rows)
        for batch in run.batches(rows[start : start + 2] for start in range(0, 8, 2)):
            train(model, optimizer, torch.tensor(batch))
    return run


def mode_from_an_earlier_epoch(new_run):
    model, optimizer, loader = parts(4)
    model.eval()
    run = new_run(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        for batch in run.batches(loader):
            train(model, optimizer, batch)
        if epoch == 0:
            model.train()
            model[1].eval()
    return run


class Noisy(Dataset):
    level = 0.0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index + self.level * torch.randn(3)


def dataset_that_the_top_changes(new_run):
    model, optimizer, _ = parts()
    loader = DataLoader(Noisy(), 2, shuffle=True)
    run = new_run(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        loader.dataset.level = random.random()
        for batch in run.batches(loader):
            train(model, optimizer, batch)
    return run


def wrappers_inside_batches(new_run):
    model, optimizer, first = parts(6)
    second = loader_of(6)
    run = new_run(model=model, optimizer=optimizer)
    for _ in run.epochs(2):
        for index, (batch, noise) in run.batches(enumerate(zip(first, second, strict=True))):
            train(model, optimizer, batch + index * noise)
    return run


def alternating_loaders(new_run):
    model, optimizer, odd = parts(6)
    generator = torch.Generator()
    even = loader_of(4, generator=generator)
    run = new_run(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        generator.manual_seed(epoch)
        for batch in run.batches(odd if epoch % 2 else even):
            train(model, optimizer, batch)
    return run


def rng_behind_many_numbers(new_run):
    model, optimizer, loader = parts(6)
    rng, config = np.random.default_rng(0), {f"setting_{n}": n for n in range(30)}
    run = new_run(model=model, optimizer=optimizer, configs=[config] * 4, state={"rngs": [rng]})
    for _ in run.epochs(2):
        order = rng.permutation(6).reshape(3, 2)
        for index in run.batches(range(3)):
            train(model, optimizer, loader.dataset[order[index]])
    return run


def tasks_with_their_own_loaders(new_run):
    model, optimizer, loader = parts(4)
    run = new_run(model=model, optimizer=optimizer)
    for task in range(1, 3):
        for number, _ in enumerate(run.epochs(2 * task), 1):
            for batch in run.batches(loader):
                train(model, optimizer, batch * number)
        loader = loader_of(4)
    return run


def steps_zipped_with_a_cycle(new_run):
    model, optimizer, loader = parts(6)
    run = new_run(model=model, optimizer=optimizer)
    for step, batch in zip(run.steps(5), run.batches(itertools.cycle(loader)), strict=False):
        train(model, optimizer, batch * step)
    return run


ALL = [
    value
    for value in list(vars().values())
    if getattr(value, "__code__", None) and value.__code__.co_varnames[:1] == ("new_run",)
]
