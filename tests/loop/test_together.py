"""A `Run` together with other features: buckets, mirrors, overlap, stateful loaders, sharding."""

import shutil

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import keepstep
from tests.loop import scripts
from tests.loop.support import (
    assert_resumes_from_each_save,
    final_state,
    preempted_until_done,
    runs_in,
)
from tests.support.ranks import on_ranks


@pytest.mark.parametrize("feature", ["bucket", "mirror", "overlap", "incremental"])
def test_repeated_code_is_undone_with_each_kind_of_storage(tmp_path, feature):
    script, local = scripts.code_around_the_inner_loop, tmp_path / "local"
    expected = final_state(script(runs_in(tmp_path / "unbroken")))
    new_run = {
        "bucket": runs_in(f"memory://{tmp_path.name}/run"),
        "mirror": runs_in(local, mirror=keepstep.Mirror(tmp_path / "safe")),
        "overlap": runs_in(local, overlap=True),
        "incremental": runs_in(local, incremental=True),
    }[feature]
    run, starts = preempted_until_done(
        script, new_run, lambda: feature == "mirror" and shutil.rmtree(local)
    )
    assert (final_state(run), starts) == (expected, 16)


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("library", ["torchdata", "datasets"])
def test_a_loader_with_a_state_of_its_own_resumes_with_no_warning(tmp_path, library):
    import datasets
    from torchdata.stateful_dataloader import StatefulDataLoader

    def script(new_run):
        model, optimizer, plain = scripts.parts(6)
        rows = datasets.Dataset.from_dict({"x": plain.dataset.tolist()})
        stream = rows.to_iterable_dataset(3).shuffle(seed=1, buffer_size=1).with_format("torch")
        loader = DataLoader(stream, 2)
        if library == "torchdata":
            loader = StatefulDataLoader([{"x": row} for row in plain.dataset], 2, shuffle=True)
        run = new_run(model=model, optimizer=optimizer)
        for _ in run.epochs(2):
            for batch in run.batches(loader):
                scripts.train(model, optimizer, batch["x"])
        return run

    assert_resumes_from_each_save(script, tmp_path)


def sharded(new_run):
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4)))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(torch.distributed.get_rank())
    run = new_run(model=model, optimizer=optimizer)
    for _ in run.epochs(2):
        optimizer.param_groups[0]["lr"] *= 0.5
        for step in run.steps(3):
            # The first of three steps leaves its gradients out of reach, and the second does not.
            model.set_requires_gradient_sync(step % 3 != 0)
            model(torch.randn(2, 4)).square().sum().backward()
            if step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
    return run


def compare_sharded(_, folder):
    expected = final_state(sharded(runs_in(folder / "unbroken")))
    run, starts = preempted_until_done(sharded, runs_in(folder / "preempted"))
    return final_state(run) == expected, starts


@pytest.mark.slow
def test_fsdp_resumes_in_the_middle_of_accumulation(tmp_path):
    assert on_ranks(2, compare_sharded, tmp_path) == [(True, 5)] * 2
