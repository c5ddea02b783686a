"""The untracked-state warning names exactly what is lost, and its advice saves all of it."""

import dataclasses
import itertools
import json
import re
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import keepstep
from keepstep import Attributes, Checkpoint, CheckpointManager
from keepstep.checks.untracked_state.check import FULL_INSPECTIONS, UntrackedStateCheck
from keepstep.graph.introspection import is_installed
from keepstep.graph.readonly import ReadOnlyCapture
from tests.support import codes
from tests.support.warns import warns


def warnings_of(ckpt, folder, change, saves=3):
    with warnings.catch_warnings(record=True, action="always") as caught:
        manager = CheckpointManager(ckpt, folder, harmless="untracked-object")
        for step in range(saves):
            change()
            manager.save(step)
    return codes.ours(caught)


def paths_of(ckpt, folder, change):
    return sorted(path for one in warnings_of(ckpt, folder, change) for path in one.paths)


def advice(warning):
    return re.search(r"also track (.*?)\. The ", str(warning))[1]


def follow(code, ckpt):
    ckpt.advised = eval(code, {"keepstep": keepstep, "root": ckpt.root, **vars(ckpt)})


class Stats:
    def __init__(self):
        self.best, self.seconds = 0.0, 0.0

    def advance(self):
        self.best += 7
        self.seconds += 7

    @property
    def minutes(self):
        return self.seconds / 60

    def packed(self):
        return [self.minutes]

    def load_state_dict(self, state):
        raise NotImplementedError


class Converting(Stats):
    def state_dict(self):
        return {"minutes": self.seconds / 60}


FORGET_BEST = {
    "converted": Converting.state_dict,
    "equal values": lambda self: {"time": self.seconds},
    "a property": lambda self: {"time": self.minutes},
    "a method": lambda self: {"time": self.packed()},
    "a comprehension": lambda self: {"time": [self.seconds * n for n in (1, 2)]},
    "a long text": lambda self: {"time": f"the run has lasted {self.seconds} seconds"},
    "the other's name": lambda self: {"best": self.seconds},
    "a base by name": lambda self: Converting.state_dict(self),
    "a filter": lambda self: {k: v for k, v in vars(self).items() if k != "best"},
}


@pytest.mark.parametrize("state_dict", FORGET_BEST.values(), ids=FORGET_BEST)
def test_only_the_attribute_that_a_state_dict_forgets_is_named(run, state_dict):
    stats = type("Tracker", (Converting,), {"state_dict": state_dict})()
    assert paths_of(Checkpoint(it=stats), run, stats.advance) == ["it/best"]


def test_the_state_dict_of_a_base_class_is_followed(run):
    class Derived(Converting):
        def state_dict(self):
            return super().state_dict() | {"class": type(self).__name__}

    stats = Derived()
    assert paths_of(Checkpoint(it=stats), run, stats.advance) == ["it/best"]


@pytest.mark.parametrize(
    "state_dict",
    [
        lambda self: {"time": self.stats.minutes},
        lambda self: {"stats": {"time": self.stats.seconds}},
        lambda self: {key: getattr(self.stats, key) for key in ["seconds"]},
        lambda self: {"inner": self.stats.state_dict()},
    ],
)
def test_what_is_forgotten_of_a_helper_is_named(run, state_dict):
    holder = type("Holder", (), {"state_dict": state_dict, "load_state_dict": print})()
    holder.stats = Converting()
    assert paths_of(Checkpoint(it=holder), run, holder.stats.advance) == ["it/stats/best"]


def test_the_code_of_an_adapter_and_of_extra_state_is_read_too(run):
    class Adapted(Stats):
        pass

    class Adapter(keepstep.StateAdapter):
        def get_state(self, obj):
            return {"time": obj.minutes}

        def set_state(self, obj, state):
            raise NotImplementedError

    class Layer(nn.Module):
        def get_extra_state(self):
            return {"time": self.stats.minutes}

    keepstep.register_adapter(Adapted, Adapter())
    adapted, layer = Adapted(), Layer()
    layer.stats = Stats()
    found = paths_of(
        Checkpoint(a=adapted, b=layer), run, lambda: (adapted.advance(), layer.stats.advance())
    )
    assert found == ["a/best", "b/stats/best"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.stats = 0, 0, Stats()


class Net(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = blocks


class NetWithStateDict(Net):
    def state_dict(self, *args, **kwargs):
        return super().state_dict(*args, **kwargs)


class Agent:
    def __init__(self, **held):
        vars(self).update(held, count=0)


@dataclasses.dataclass
class Parts:
    net: Net


def stack(blocks):
    return Net(nn.ModuleList(blocks))


def ragged(blocks):
    return nn.Sequential(nn.Sequential(*blocks[:2]), nn.Sequential(*blocks[2:]))


SHAPES = {
    "a list": lambda blocks: Checkpoint(model=stack(blocks)),
    "a state_dict": lambda blocks: Checkpoint(model=NetWithStateDict(nn.ModuleList(blocks))),
    "two levels": lambda blocks: Checkpoint(model=ragged(blocks)),
    "digits as keys": lambda blocks: Checkpoint(
        model=Net(nn.ModuleDict({str(n): block for n, block in enumerate(blocks)}))
    ),
    "a dict": lambda blocks: Checkpoint(by_name={f"a/{n}": b for n, b in enumerate(blocks)}),
    "a wrapper": lambda blocks: Checkpoint(model=nn.DataParallel(stack(blocks))),
    "a dataclass": lambda blocks: Checkpoint(parts=Parts(stack(blocks))),
    "a root": lambda blocks: Checkpoint(stack(blocks)),
    "Attributes": lambda blocks: Checkpoint(agent=Attributes(Agent(blocks=blocks), "count")),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_one_warning_names_every_layer_and_its_advice_restores_them_all(run, shape):
    def step():
        for block in blocks:
            block.a, block.b = block.a + 1, block.b + 2
            block.stats.advance()

    ckpt = shape(blocks := [Block() for _ in range(300)])
    [warning] = warnings_of(ckpt, run / "a", step, saves=2)
    assert len(set(warning.paths)) == len(warning.paths) == 4 * 300
    follow(advice(warning), ckpt)
    assert warnings_of(ckpt, run / "b", step, saves=2) == []

    twin = shape(blocks := [Block() for _ in range(300)])
    follow(advice(warning), twin)
    CheckpointManager(twin, run / "b").restore_or_initialize()
    assert {(b.a, b.b, b.stats.best, b.stats.seconds) for b in blocks} == {(4, 8, 28, 28)}


def test_the_advice_for_a_pattern_is_one_comprehension(run):
    def step():
        for block in model.blocks:
            block.a += 1

    model = stack([Block() for _ in range(12)])
    [warning] = warnings_of(Checkpoint(model=model), run, step)
    assert advice(warning) == '[keepstep.Attributes(model.blocks[i], "a") for i in range(12)]'


@pytest.mark.parametrize("name", ["a", "added_late"])
def test_what_starts_to_change_late_is_found_on_all_layers_at_once(run, name):
    model = stack([Block() for _ in range(300)])
    manager = CheckpointManager(Checkpoint(model=model), run, max_to_keep=1)
    for step in range(FULL_INSPECTIONS + 1):
        manager.save(step)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step in itertools.takewhile(lambda _: not caught, range(10, 2000)):
            for block in model.blocks:
                setattr(block, name, step)
            manager.save(step)
    [warning] = codes.ours(caught)
    assert sorted(warning.paths) == sorted(f"model/blocks/{n}/{name}" for n in range(300))


def test_a_layer_that_starts_to_change_after_the_warning_gets_its_own(run):
    model = stack([Block(), Block()])
    manager = CheckpointManager(Checkpoint(model=model), run)
    manager.save(0)
    for number, block in enumerate(model.blocks):
        block.a += 1
        with warns("untracked-state", paths=[f"model/blocks/{number}/a"]):
            manager.save(number + 1)


def test_advice_that_is_followed_in_part_leaves_a_warning_about_the_rest(run):
    def step():
        for block in model.blocks:
            block.a, block.b = block.a + 1, block.b + 1

    model = stack([Block(), Block()])
    ckpt = Checkpoint(model=model, first=Attributes(model.blocks[0], "a"))
    assert paths_of(ckpt, run, step) == [f"model/blocks/{rest}" for rest in ("0/b", "1/a", "1/b")]


def test_the_helpers_of_an_object_with_two_attributes_objects_are_named_once(run):
    agent = Agent(other=0, world=Agent(stats=Stats()))
    ckpt = Checkpoint(a=Attributes(agent, "count"), b=Attributes(agent, "other"))
    found = paths_of(ckpt, run, agent.world.stats.advance)
    assert found == ["a/world/stats/best", "a/world/stats/seconds"]


def test_an_unsaved_model_is_named_at_any_depth_and_tracked_whole(run):
    teacher = layer = nn.Linear(1, 1)
    for _ in range(6):
        teacher = nn.Sequential(teacher)
    ckpt = Checkpoint(agent=Attributes(Agent(teacher=teacher), "count"))
    [warning] = warnings_of(ckpt, run, lambda: layer.bias.data.add_(1))
    assert advice(warning) == 'keepstep.Attributes(agent.obj, "teacher")'


def test_a_setting_of_a_frameworks_layer_that_the_user_changes_is_named(run):
    layer = nn.Dropout()
    assert paths_of(Checkpoint(it=layer), run, lambda: setattr(layer, "p", layer.p / 2)) == ["it/p"]


def unsaved(*captures_after, root):
    check = UntrackedStateCheck()
    for change in captures_after:
        change()
        check.inspect_all(ReadOnlyCapture.of(root))
    return check.unsaved(100)


def test_unsaved_lists_what_has_changed_first_and_no_hooks_or_flags():
    model = stack([Block()])
    found = unsaved(model.eval, model.blocks[0].stats.advance, root=Checkpoint(model=model))
    assert [(one.owner, one.name, one.has_changed) for one in found] == [
        ("model.blocks[0].stats", "best", True),
        ("model.blocks[0].stats", "seconds", True),
        ("model.blocks[0]", "a", False),
        ("model.blocks[0]", "b", False),
    ]


def test_a_digest_depends_on_the_value_and_not_on_how_it_came_about():
    def digests(**held):
        found = unsaved(int, root=Checkpoint(it=Attributes(Agent(**held), "count")))
        return {one.name: one.digest for one in found}

    def values(n):
        return {"large": torch.full([10**6], 1.0 * n), "number": n, "named": {"a": n, "b": 0}}

    first = digests(**values(1), rng=np.random.default_rng(1))
    same = {"large": torch.zeros(10**6).add_(1), "number": np.int64(1), "named": {"b": 0, "a": 1}}
    assert first == digests(**same, rng=np.random.default_rng(1))
    other = digests(**values(2), rng=np.random.default_rng(2))
    assert [name for name in first if first[name] in ("", other[name])] == []
    assert digests(unreadable=torch.eye(2).to_sparse()) == {"unreadable": ""}


def test_installed_files_are_told_from_the_users():
    assert all(is_installed(module.__file__) for module in (json, np, keepstep))
    assert not any(map(is_installed, [__file__, "<string>", "/tmp/ipykernel_7/123.py"]))
