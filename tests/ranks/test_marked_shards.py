"""Shards that `mark_shard` declares, with the same model in one process as the reference."""

import copy
import itertools
import subprocess
import sys
from math import prod

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import keepstep
from keepstep import Checkpoint, mark_shard
from keepstep.manifest import boxes
from tests.support.compare import assert_same
from tests.support.ranks import on_ranks
from tests.support.warns import warns

SHAPE = 6, 5, 3
WHOLE = torch.arange(prod(SHAPE), dtype=torch.float32).view(SHAPE)


def span(length, rank, size):
    return length * rank // size, length * (rank + 1) // size


def part(layout, whole, rank, size):
    """Return a rank's part of an array, and its offset."""
    if layout == "flat":  # The first rank has nothing.
        start, stop = span(whole.numel(), max(rank - 1, 0), size - 1)
        return whole.flatten()[start : stop if rank else 0].clone(), start
    if layout == "experts":
        return whole[rank].clone(), (rank, 0, 0)
    if layout == "replicas":
        rank, size = rank % 2, 2
    axis = int(layout == "columns")
    start, stop = span(SHAPE[axis], rank, size)
    stop = min(stop + (layout == "halo"), SHAPE[axis])
    offset = (0, start, 0) if axis else (start, 0, 0)
    return whole.narrow(axis, start, stop - start).clone(), offset


class Slice(nn.Module):
    def __init__(self, layout, whole, rank, size):
        super().__init__()
        values, offset = part(layout, whole, rank, size) if layout else (whole.clone(), None)
        self.weight, self.bias = nn.Parameter(values), nn.Parameter(whole[0, 0].clone())
        if layout:
            mark_shard(self.weight, SHAPE, offset)

    def train_for(self, optimizer, steps):
        for _ in range(steps):
            for weight in self.parameters():
                weight.grad = weight.detach() * 0.5 - 7
            optimizer.step()
            optimizer.zero_grad()


class Wrapper:
    """Its state dict has detached tensors, which are other objects than the marked ones."""

    def __init__(self, module):
        self.module = module

    def state_dict(self):
        return dict(self.module.state_dict())

    def load_state_dict(self, state):
        self.module.load_state_dict(state)


def tracked(layout, whole, rank=0, size=1):
    model = Slice(layout, whole, rank, size)
    return Checkpoint(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.25, 0.5))


def _save(rank, path, layout, how):
    ckpt = tracked(layout, WHOLE, rank, dist.get_world_size())
    ckpt.model.train_for(ckpt.optimizer, 2)
    with keepstep.CheckpointManager(ckpt, path, **how) as manager:
        manager.save(2)
    return ckpt.last_save.bytes_written


def _resume(rank, path, layout):
    ckpt = tracked(layout, -WHOLE, rank, size := dist.get_world_size())
    ckpt.restore(path).assert_consumed()
    ckpt.model.train_for(ckpt.optimizer, 2)
    assert_same(
        ckpt.model.weight.detach(), part(layout, trained(4).model.weight, rank, size)[0].data
    )


def trained(steps):
    ckpt = tracked(None, WHOLE)
    ckpt.model.train_for(ckpt.optimizer, steps)
    return ckpt


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saved", "resumed", "how"),
    [
        (("rows", 2), ("columns", 3), {}),
        (("flat", 4), ("replicas", 3), {"blocking": False}),
        (("replicas", 4), ("flat", 3), {"overlap": True}),
        (("experts", 6), ("halo", 2), {}),
        (("halo", 3), ("rows", 3), {"blocking": False}),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_any_layout_resumes_in_any_other_and_is_stored_once(saved, resumed, how, run):
    on_ranks(saved[1], _save, run, saved[0], how)
    on_ranks(resumed[1], _resume, run, resumed[0])
    (whole := tracked(None, -WHOLE)).restore(run).assert_consumed()
    expected = trained(2)
    assert_same(whole.model.state_dict(), expected.model.state_dict())
    assert_same(whole.optimizer.state_dict(), expected.optimizer.state_dict())
    stored = [safetensors.torch.load_file(file) for file in run.glob("*/*.safetensors")]
    assert sum(t.numel() for file in stored for t in file.values()) == 2 * (prod(SHAPE) + 3)


def convert(path, out):
    command = [sys.executable, "-m", "keepstep", "convert", path, out, "--select", "model"]
    return subprocess.run(command, capture_output=True, text=True)


def _through_a_wrapper(rank, path, restoring):
    model = Slice("rows", -WHOLE if restoring else WHOLE, rank, size := dist.get_world_size())
    model.double().float()  # This moves its memory after the mark.
    ckpt = Checkpoint(model=Wrapper(model))
    ckpt.restore(path).assert_consumed() if restoring else ckpt.write(path)
    assert_same(model.weight.detach(), part("rows", WHOLE, rank, size)[0])


@pytest.mark.slow
def test_a_state_dict_keeps_the_marks_and_an_export_is_whole(path, tmp_path):
    on_ranks(2, _through_a_wrapper, path, False)
    on_ranks(3, _through_a_wrapper, path, True)
    out = tmp_path / "out.safetensors"
    assert convert(path, out).returncode == 0
    assert_same(safetensors.torch.load_file(out)["weight"], WHOLE)


FAULTS = {
    "gap": (lambda r: mark_shard(torch.ones(2), (5,), (3 * r,)), r"No rank holds 'x'\[2:3\]"),
    "empty": (lambda r: mark_shard(torch.ones(0), (5,), 0), r"No rank holds 'x'\[0:5\]"),
    "gap beside an overlap": (
        lambda r: mark_shard(torch.ones(2), (4,), r),
        r"No rank holds 'x'\[3:4\]",
    ),
    "replicas": (lambda r: mark_shard(torch.ones(2) * r, (2,), 0), r"0 and 1 both hold 'x'\[0:2\]"),
    "overlap": (lambda r: mark_shard(torch.ones(2) * r, (3,), r), r"0 and 1 both hold 'x'\[1:2\]"),
    "shapes": (lambda r: mark_shard(torch.ones(2), (4 + r,), 2 * r), r"\[4\] or float32\[5\]"),
    "one unmarked": (
        lambda r: mark_shard(torch.ones(2), (4,), 2) if r else torch.ones(2),
        "Mark it on every rank",
    ),
}


def _faults(rank, path):
    for make, message in FAULTS.values():
        with pytest.raises(keepstep.UnsupportedError, match=message):
            Checkpoint(x=make(rank)).write(path)
    assert not path.exists()


@pytest.mark.slow
def test_shards_that_make_no_array_are_an_error_on_all_ranks(path):
    on_ranks(2, _faults, path)


@pytest.mark.parametrize(
    ("tensor", "shape", "offset"),
    [
        (torch.ones(2, 2), (3, 2), (2, 0)),
        (torch.ones(2, 2), (3, 2), (-1, 0)),
        (torch.ones(2, 2), (3, 2), (0,)),
        (torch.ones(2, 2), (4,), (0,)),
        (torch.ones(2, 2), (3, 2), 3),
        (torch.ones(2, 2), (3, 2), -1),
        (torch.ones(2, 2).T, (3, 2), 0),
        (torch.ones(0), (-1, 0), 0),
    ],
)
def test_a_tensor_that_does_not_fit_takes_no_mark(tensor, shape, offset, path):
    with pytest.raises(ValueError, match="mark"):
        mark_shard(tensor, shape, offset)
    assert keepstep.load(keepstep.save(path, {"x": tensor}))["x"].shape == tensor.shape


@pytest.mark.parametrize("value", [np.ones(2), [1, 2], torch.eye(2).to_sparse()])
def test_only_a_plain_tensor_takes_a_mark(value):
    with pytest.raises(TypeError, match="plain"):
        mark_shard(value, (4, 4), 0)


def test_one_process_restores_a_part_but_does_not_save_it(path, tmp_path):
    keepstep.save(path, {"x": WHOLE})
    ckpt = Checkpoint(x=mark_shard(torch.zeros(3, 2, dtype=torch.half).T, SHAPE, (4, 1, 0)))
    ckpt.restore(path, cast=True)
    assert torch.equal(ckpt.x, WHOLE[4, 1:3].half())
    with pytest.raises(keepstep.UnsupportedError, match="only shards of x"):
        ckpt.write(tmp_path / "part")
    with pytest.raises(keepstep.MismatchError, match=r"\[7, 5, 3\]"):
        Checkpoint(x=mark_shard(torch.zeros(3), (7, 5, 3), 0)).restore(path, resize="x")
    ckpt.x.data = torch.zeros(9, 9)
    with pytest.raises(keepstep.UnsupportedError, match="'x'.*changed since it was marked"):
        ckpt.restore(path)


def test_a_mark_does_not_get_in_the_way_of_pytorch(path):
    model = Slice("rows", WHOLE, 0, 2)
    torch.save(dict(model.named_parameters()), path)
    assert_same(torch.load(path)["weight"].data, copy.deepcopy(model).weight.data)


@pytest.mark.parametrize("shape", [(), (4,), (3, 4), (2, 3, 2), (2, 1, 3, 2)])
def test_every_flat_range_becomes_a_few_boxes_in_order(shape):
    numbers = np.arange(prod(shape)).reshape(shape)
    for start, stop in itertools.combinations_with_replacement(range(prod(shape) + 1), 2):
        found = boxes.of_range(shape, start, stop - start)
        covered = [n for box in found for n in np.ravel(numbers[boxes.slices(box)])]
        assert covered == list(range(start, stop))
        assert len(found) <= max(2 * len(shape) - 1, 1)


def unmarked(rank):
    model = nn.BatchNorm1d(2)
    model.weight.data.fill_(rank % 2)
    model.running_mean.fill_(rank)
    return model


def _unmarked(rank, path, action):
    ckpt = Checkpoint(model=unmarked(rank if action == "save" else 7))
    if action == "save":
        ckpt.write(path)
    elif action == "same":
        ckpt.restore(path)
        assert_same(ckpt.model.state_dict(), unmarked(rank).state_dict())
    else:
        with pytest.raises(keepstep.MismatchError, match="(?s)model/weight.*mark_shard"):
            ckpt.restore(path)
        assert_same(ckpt.model.state_dict(), unmarked(7).state_dict())
        with warns("world-size-changed", "running_mean"):
            ckpt.restore(path, keep_live="model/weight")


@pytest.mark.slow
def test_unmarked_weights_that_differ_fit_only_their_own_world_size(path, tmp_path):
    for size, action in ((2, "save"), (2, "same"), (4, "other")):
        on_ranks(size, _unmarked, path, action)
    _unmarked(0, path, "other")
    done = convert(path, out := tmp_path / "out.safetensors")
    assert (done.returncode != 0, "mark_shard" in done.stderr, out.exists()) == (True, True, False)
    assert keepstep.load(path, rank=1)["model"]["weight"].tolist() == [1, 1]


def _mend(rank, old, new):
    def unmarked_slice(whole):
        ckpt = tracked(None, whole)
        ckpt.model.weight.data = part("rows", whole, rank, 2)[0]
        return ckpt

    (ckpt := unmarked_slice(WHOLE)).model.train_for(ckpt.optimizer, 2)
    (resumed := unmarked_slice(-WHOLE)).restore(ckpt.write(old))
    mark_shard(resumed.model.weight, SHAPE, part("rows", WHOLE, rank, 2)[1])
    resumed.write(new)


@pytest.mark.slow
def test_marks_that_are_added_after_a_restore_mend_a_run(tmp_path):
    on_ranks(2, _mend, tmp_path / "old", tmp_path / "new")
    on_ranks(3, _resume, tmp_path / "new", "columns")


def _factored(rank, path, restoring):
    model = Slice("rows", WHOLE, rank, dist.get_world_size())
    ckpt = Checkpoint(model=model, optimizer=torch.optim.Adafactor([model.weight]))
    if restoring:
        with pytest.raises(keepstep.MismatchError, match="row_var"):
            ckpt.restore(path)
    else:
        model.train_for(ckpt.optimizer, 1)
        ckpt.restore(ckpt.write(path)).assert_consumed()


@pytest.mark.slow
def test_state_of_another_shape_than_its_shard_fits_only_its_own_world_size(path):
    on_ranks(2, _factored, path, False)
    on_ranks(3, _factored, path, True)
