"""`rename`, `transform`, `cast` and `partial`, and the advice in a mismatch."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import keepstep
from keepstep import Checkpoint
from tests.support import files
from tests.support.compare import assert_same
from tests.support.models import Net, slots, train, trained, weights
from tests.support.warns import warns


@pytest.fixture
def old(path):
    model, optimizer = trained()
    Checkpoint(model=model, optimizer=optimizer).write(path)
    return model, optimizer


def fresh(model):
    return Checkpoint(model=model, optimizer=torch.optim.Adam(model.parameters()))


LEAVES = {f"model/{x}/{p}": f"model/{a}/{p}" for x, a in ("xa", "yb") for p in ("weight", "bias")}


@pytest.mark.parametrize(
    "rename",
    [
        {"model/x": "model/a", "model/y/": "model/b/"},
        lambda path: path.replace("/x", "/a").replace("/y", "/b"),
        LEAVES.get,
    ],
    ids=["prefixes", "function", "leaves"],
)
def test_slots_follow_a_renamed_parameter(path, old, rename):
    ckpt = fresh(Net("yx"))
    ckpt.restore(path, rename=rename).assert_consumed()
    train(*old)
    train(ckpt.model, ckpt.optimizer)
    assert_same(list(weights(ckpt.model).values()), list(weights(old[0]).values()))


def test_the_longest_prefix_wins_and_only_whole_segments_match(path):
    keepstep.save(path, {"old": {"a": 1, "ab": 2, "b": 3, "w": np.ones(1)}})
    ckpt = Checkpoint(new={"a": 0, "ab": 0, "w": np.zeros(1)})
    status = ckpt.restore(path, rename={"new": "old", "new/a": "old/b"})
    assert (ckpt.new["a"], ckpt.new["ab"], status.pending) == (3, 2, ["old/a"])


def test_a_bare_module_can_take_part_of_a_checkpoint(path, old):
    model = Net()
    Checkpoint(model).restore(path, rename={"": "model"}).expect_partial()
    assert_same(weights(model), weights(old[0]))


def test_a_new_head_under_the_old_name_keeps_the_bodys_moments(path, old):
    ckpt = fresh(nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 9)}))
    head = weights(ckpt.model.b)
    with pytest.raises(keepstep.MismatchError, match="path: None"):
        ckpt.restore(path, partial=True)
    status = ckpt.restore(path, partial=True, rename={"model/b": None})
    assert status.missing == ["model/b/weight", "model/b/bias"]
    assert_same(weights(ckpt.model.b), head)
    assert_same(slots(ckpt.model, ckpt.optimizer), slots(*old) | {"b.bias": {}, "b.weight": {}})


def test_a_rename_to_nothing_is_not_silent(path, old):
    with warns("pattern-unmatched", "rename", "model/A"):
        fresh(Net()).restore(path, partial=True, rename={"model/a": "model/A"})


def widen(path, array, slot):
    return array if slot == "step" or "/b/" not in path else np.concatenate([array, array[:1]])


def test_transform_sees_weights_and_slots_under_the_live_path(path, old):
    seen = []
    ckpt = fresh(nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 5)}))
    ckpt.restore(path, transform=lambda *args: seen.append(args[::2]) or widen(*args))
    assert_same(ckpt.model.b.bias, old[0].b.bias[[0, 1, 2, 3, 0]])
    moment = old[1].state[old[0].b.bias]["exp_avg"]
    assert_same(ckpt.optimizer.state[ckpt.model.b.bias]["exp_avg"], moment[[0, 1, 2, 3, 0]])
    assert [slot for p, slot in seen if p == "model/b/bias"] == [
        None,
        "step",
        "exp_avg",
        "exp_avg_sq",
    ]


def test_a_transform_may_work_in_place(path):
    def double(path, array, slot):
        array *= 2
        return array

    keepstep.save(path, {"x": np.ones(2)})
    ckpt = Checkpoint(x=np.zeros(2), rng=None)
    ckpt.restore(path, transform=double)
    assert ckpt.x.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("transform", "error", "message"),
    [
        (lambda p, a, s: a if s else widen(p, a, s), keepstep.MismatchError, "b/bias/exp_avg"),
        (lambda p, a, s: None, keepstep.UnsupportedError, "must return an array"),
        (lambda p, a, s: widen(p, a, s) if s is None else 1 / 0, ZeroDivisionError, "transform"),
    ],
)
def test_a_transform_that_fails_changes_nothing(path, old, transform, error, message):
    ckpt = fresh(nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 5)}))
    before = weights(ckpt.model)
    with pytest.raises(error, match=message):
        ckpt.restore(path, transform=transform)
    assert_same(weights(ckpt.model), before)
    assert files.held_under(path) == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_cast_converts_weights_and_their_moments_so_that_training_goes_on(path, old, dtype):
    ckpt = fresh(Net().to(dtype))
    ckpt.restore(path, cast=True)
    assert_same(ckpt.model.a.weight, old[0].a.weight.to(dtype))
    state = ckpt.optimizer.state[ckpt.model.a.weight]
    assert_same(state["exp_avg"], old[1].state[old[0].a.weight]["exp_avg"].to(dtype))
    train(ckpt.model, ckpt.optimizer)
    assert_same(state["step"], torch.tensor(3.0))


def test_cast_is_only_for_floating_point(path):
    keepstep.save(path, {"f": np.array([0.5]), "i": np.array([1])})
    ckpt = Checkpoint(f=np.zeros(1, np.float16))
    ckpt.restore(path, cast=True)
    assert_same(ckpt.f, np.array([0.5], np.float16))
    with pytest.raises(keepstep.MismatchError, match=r"live float32\[1\], saved int64\[1\]"):
        Checkpoint(i=np.zeros(1, np.float32)).restore(path, cast=True)


def test_the_manager_takes_the_same_rules(run):
    keepstep.CheckpointManager(Checkpoint(a=np.ones(2)), run).save(1)
    ckpt = Checkpoint(b=np.zeros(2, np.float32), new=0)
    manager = keepstep.CheckpointManager(ckpt, run)
    manager.restore_or_initialize(
        rename={"b": "a"}, transform=lambda p, a, s: a * 3, cast=True, partial=True
    )
    assert (ckpt.b.tolist(), manager.restore_status.missing) == ([3, 3], ["new"])


def blocks(name, count):
    return [{name: {"w": np.zeros(2), "b": np.zeros(1)}, "mlp": np.zeros(2)} for _ in range(count)]


def layer(value):
    return {"w": np.full(2, value), "b": np.full(1, value)}


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        ({"encoder": layer(1), "decoder": layer(2)}, {"dec": layer(0), "enc": layer(0)}),
        ({"fc": layer(1)}, {"body": {"inner": {"fc": layer(0)}}}),
        ({"ln": {"gamma": np.ones(2)}}, {"ln": {"weight": np.zeros(2)}}),
        ({"h": blocks("attn", 40)}, {"h": blocks("attention", 40)}),
    ],
    ids=["renamed", "moved", "leaf", "in-every-block"],
)
def test_the_suggested_rename_mends_the_mismatch(path, saved, live):
    keepstep.save(path, saved)
    with pytest.raises(keepstep.MismatchError) as caught:
        Checkpoint(live).restore(path)
    rename = eval(re.search(r"rename=(.*) would match them all", str(caught.value))[1])
    Checkpoint(live).restore(path, rename=rename).assert_consumed()
    if "enc" in live:
        assert (live["enc"]["b"], live["dec"]["b"]) == (1, 2)


def test_ten_thousand_problems_fit_on_a_screen_or_two(path):
    def layers(size):
        return {f"layer{i}": np.zeros(size) for i in range(5000)}

    keepstep.save(path, {"a": layers(1), "old": layers(1)})
    with pytest.raises(keepstep.MismatchError) as caught:
        Checkpoint(a=layers(2), new=layers(1)).restore(path)
    assert len(caught.value.problems) == 10_000
    assert len(str(caught.value).splitlines()) < 50
    assert "and 4,990 more, under a (4,990)" in str(caught.value)
    assert "rename={'new': 'old'}" in str(caught.value)
