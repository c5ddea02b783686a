"""Each pipeline in the manual's table is stopped at every batch of two epochs, and resumed."""

import multiprocessing
import os
import re
import warnings

import pytest
import torch
from torch.utils import data

import keepstep
from tests.data import pipelines
from tests.data.pipelines import PIPELINES, SIZE, stop_everywhere
from tests.support.processes import ROOT
from tests.support.ranks import on_ranks
from tests.support.warns import warns

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/data.md").read_text()
TABLE = dict(re.findall(r"^\| (.+?) \| .+ \| (Exact|Warns) \|$", PAGE, re.MULTILINE))
CASES = [(name, number) for name, makers in PIPELINES.items() for number in range(len(makers))]


def test_the_table_has_these_pipelines():
    assert list(TABLE) == list(PIPELINES)


@pytest.mark.parametrize(("name", "number"), CASES)
def test_a_resume_from_any_batch_is_exact_or_warns_once(name, number, tmp_path):
    unbroken, outcomes = stop_everywhere(PIPELINES[name][number], tmp_path)
    assert len(unbroken) >= 2 * 5
    if TABLE[name] == "Exact":
        assert outcomes == [(True, [])] * len(outcomes)
    else:
        # Before the first batch, there is nothing that a run could differ from.
        assert all(len(told) == 1 or (is_exact and not told) for is_exact, told in outcomes[1:])
        assert not all(is_exact for is_exact, _ in outcomes)


def as_accelerate_rank(rank):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE="2",
        LOCAL_WORLD_SIZE="2",
        OMP_NUM_THREADS="1",
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # The group is there already.


def on_a_rank(rank, folder):
    from datasets.distributed import split_dataset_by_node

    as_accelerate_rank(rank)
    warnings.filterwarnings("ignore", ".*(set_vital|DataLoader will create)")
    multiprocessing.set_start_method("fork", force=True)  # Which is much faster for workers.
    makers = [
        *PIPELINES["Prepared by accelerate: plain, stateful or seedable"],
        *PIPELINES["A stream prepared by accelerate"],
        *pipelines.with_workers(lambda: split_dataset_by_node(pipelines.hf_stream(True), rank, 2)),
        lambda _: pipelines.stateful(
            pipelines.Augmented(), sampler=data.DistributedSampler(range(SIZE))
        ),
    ]
    return [stop_everywhere(make, folder / str(number)) for number, make in enumerate(makers)]


def samples(batch):
    return batch["id"] if isinstance(batch, dict) else [int(row[0]) for row in batch]


def test_on_two_ranks_each_resume_is_exact_and_each_sample_comes_once(tmp_path):
    for number, results in enumerate(zip(*on_ranks(2, on_a_rank, tmp_path), strict=True)):
        seen = []
        for unbroken, outcomes in results:
            assert outcomes == [(True, [])] * len(outcomes), number
            seen += [x for batch in unbroken[: unbroken.index("epoch 1")] for x in samples(batch)]
        assert sorted(seen) == list(range(SIZE)), number


def wrapped_both_ways(rank):
    import accelerate

    as_accelerate_rank(rank)
    accelerator = accelerate.Accelerator(cpu=True)
    with warns("duplicate-batches"):
        list(accelerator.prepare(keepstep.ResumableLoader(data.DataLoader(range(8), 2, True))))
    list(keepstep.ResumableLoader(data.DataLoader(range(8 * rank, 8 * rank + 8), 2)))
    torch.manual_seed(rank)
    right = keepstep.ResumableLoader(accelerator.prepare(data.DataLoader(range(8), 2, True)))
    return torch.cat(list(right)).tolist()


def test_the_wrong_order_warns_and_the_right_one_needs_no_common_seed():
    first, second = on_ranks(2, wrapped_both_ways)
    assert sorted(first + second) == list(range(8))
