"""The table that a notebook shows for a `Checkpoint` and for a manager."""

import collections
import os
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import torch.distributed as dist
from jupyter_client.manager import KernelManager
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from keepstep import Checkpoint, CheckpointManager, RandomState, UnsupportedError
from tests.support.display import parse, rows_of
from tests.support.ranks import on_ranks


def trained():
    model = nn.Linear(16, 16)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model(torch.ones(16)).sum().backward()
    optimizer.step()
    return model, optimizer


def test_each_object_has_a_row_with_its_type_and_size(run):
    model, optimizer = trained()
    ckpt = Checkpoint(optimizer=optimizer, model=model, mean=np.zeros((2, 4)), step=7)
    assert rows_of(ckpt) == {
        "optimizer": ["SGD", "2", "1.1 KiB", ""],
        "model": ["Linear", "2", "1.1 KiB", ""],
        "mean": ["ndarray", "1", "64 B", "float64[2, 4]"],
        "step": ["int", "", "", "7"],
        "Total": ["", "5", "2.2 KiB", ""],
    }
    assert rows_of(CheckpointManager(ckpt, run)) == rows_of(ckpt)


def test_an_array_that_is_reached_twice_counts_once():
    model = nn.Linear(16, 16, bias=False)
    cycle = [model.weight, model.weight.detach()]
    cycle.append(cycle)
    rows = rows_of(Checkpoint(model, cycle=cycle, inner=Checkpoint(model)))
    assert list(rows) == ["root", "cycle", "inner", "Total"]
    assert [cells[1:3] for cells in rows.values()] == [["1", "1.0 KiB"]] * 4


def test_names_stay_text(tmp_path):
    name = "<script>alert('&\"')"
    odd = type(name, (), {})()
    ckpt = Checkpoint(**{name: {name: odd}, "a\x1b\ud800": odd, "x" * 10**6: 1})
    page = CheckpointManager(ckpt, tmp_path / name)._repr_html_()
    assert "<script" not in page
    assert len(page.encode()) < 5000
    assert name in ElementTree.fromstring(page).find("p/b").text
    rows = parse(page)
    assert name in rows[name][3]
    assert rows[r"a\x1b\ud800"][0] == name


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    "make",
    [
        object,
        lambda: print,
        lambda: {"good": np.ones(2), "inner": [1, object()]},
        lambda: {object(): 1},
        lambda: np.array([None]),
        lambda: nn.Linear(2, 2, device="meta"),
        lambda: nested(5000),
    ],
    ids=["object", "function", "inside", "key", "dtype", "meta", "deep"],
)
def test_an_object_that_cannot_be_saved_has_the_saves_error_in_its_row(make, path):
    ckpt = Checkpoint(bad=make(), good=np.ones(2))
    rows = rows_of(ckpt)
    with pytest.raises(UnsupportedError) as refused:
        ckpt.write(path)
    assert rows["bad"][3].startswith("Cannot track 'bad")
    assert rows["bad"][3][:200] == str(refused.value)[:200]
    assert rows["good"][1:3] == ["1", "16 B"]


def test_an_object_that_raises_does_not_spoil_the_table():
    class Broken:
        def __getattr__(self, name):
            raise RuntimeError(name)

    rows = rows_of(Checkpoint(broken=[Broken(), np.ones(2)], huge=10**5000))
    assert rows["broken"][1:3] == ["≥ 1", "≥ 16 B"]
    assert rows["huge"] == ["int", "", "", ""]


def test_no_state_dict_is_called_and_the_total_is_then_a_lower_bound():
    calls = []

    class Averager:
        def state_dict(self):
            calls.append(self)

        def load_state_dict(self, state):
            calls.append(self)

    model, optimizer = trained()
    ckpt = Checkpoint(model=model, optimizer=optimizer, averager=Averager(), rng=RandomState())
    for holder in (model, optimizer):
        holder.register_state_dict_pre_hook(lambda holder, *_: calls.append(holder))
    rows = rows_of(ckpt)
    assert calls == []
    assert "not measured" in rows["averager"][3]
    assert rows["Total"][1:3] == ["≥ 4", "≥ 2.1 KiB"]


def test_large_state_is_neither_copied_nor_walked_to_its_end():
    frame = np.zeros(4)
    ckpt = Checkpoint(
        strided=np.zeros((2**13, 2**13), "float32").T,
        replay=collections.deque([frame] * 5_000_000),
        model=nn.Linear(2, 2),
        **{f"list{number}": [0] * 50_000 for number in range(60)},
    )
    tracemalloc.start()
    try:
        rows = rows_of(ckpt)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 * 2**20
    assert rows["strided"][2] == "256 MiB"
    assert rows["replay"][3].startswith("Only the first")
    assert rows["model"][1:] == ["2", "24 B", ""]
    assert list(rows)[50:] == ["... and 13 more", "Total"]


def display_on_one_rank(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # Importing it warns.

    sharded = fully_shard(nn.Linear(16, 16), mesh=init_device_mesh("cpu", (2,)))
    plain = nn.parallel.DistributedDataParallel(nn.Linear(16, 16))
    zero = ZeroRedundancyOptimizer(plain.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    plain(torch.ones(16)).sum().backward()
    zero.step()
    ckpt, shown = Checkpoint(sharded=sharded, plain=plain, zero=zero), []
    for _ in range(2):
        # A forward pass leaves the parameters gathered. If only one rank then resharded them, its
        # next forward pass would wait for the other rank.
        weight = sharded.weight
        if rank == 0:
            shown.append(rows_of(ckpt))
        assert sharded.weight is weight
        with torch.no_grad():
            sharded(torch.ones(16))
    dist.barrier()
    return shown


@pytest.mark.slow
def test_one_rank_can_display_a_sharded_model_alone():
    before, after = on_ranks(2, display_on_one_rank)[0]
    assert before == after
    assert [before[name][2] for name in before] == ["1.1 KiB", "1.1 KiB", "1.0 KiB", "3.1 KiB"]


@pytest.mark.slow
def test_a_jupyter_kernel_displays_the_table(tmp_path):
    kernel = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    kernel.start_kernel(cwd=tmp_path, env=os.environ | {"IPYTHONDIR": str(tmp_path)})
    client, messages = kernel.blocking_client(), []
    try:
        client.start_channels()
        client.wait_for_ready(120)
        cell = (
            "import keepstep, numpy\n"
            "ckpt = keepstep.Checkpoint(weights=numpy.ones(4))\n"
            "display(ckpt, keepstep.CheckpointManager(ckpt, 'run'))"
        )
        client.execute_interactive(cell, output_hook=messages.append, timeout=120)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    outputs = [m for m in messages if m["msg_type"] not in ("status", "execute_input")]
    assert [message["msg_type"] for message in outputs] == ["display_data"] * 2
    for message in outputs:
        rows = parse(message["content"]["data"]["text/html"])
        assert rows["weights"] == ["ndarray", "1", "32 B", "float64[4]"]
