"""Following what an error or a warning advises leads to a correct restore, in any object graph.

Each case makes one difference between two random graphs, and says what the message must advise.
Where the advice has arguments, they are taken from the message itself.
"""

import argparse
import collections
import dataclasses
import enum
import re
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import keepstep
from keepstep import Attributes
from tests.core.test_random_graphs import SEEDS, future
from tests.support import codes
from tests.support.compare import bits
from tests.support.graphs import Tally, World
from tests.support.optimizers import LowRank, Projector
from tests.support.warns import warns


def trained(model, steps=1, make=torch.optim.Adam, more=()):
    optimizer = make([*model.parameters(), *more], lr=0.1)
    for _ in range(steps):
        sum(param.sin().sum() for param in (*model.parameters(), *more)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def state(held):
    """The weights after one more step, which depend on the optimizer's state too."""
    params = [param for group in held["optimizer"].param_groups for param in group["params"]]
    sum(param.sin().sum() for param in params).backward()
    held["optimizer"].step()
    return bits([param.detach().float() for param in params])


def layers(*names):
    return nn.ModuleDict({name: nn.Linear(2, 2) for name in names})


class Scene:
    """Two random graphs, each with one more object under the name `it`."""

    def __init__(self, seed, folder):
        self.original, self.twin = World(seed, 0, folder), World(seed, 1, folder)
        self.path, self._untracked = folder / "ckpt", self.twin.read_untracked()

    def save(self, saved, live):
        self.original.ckpt.it, self.twin.ckpt.it = saved, live
        self.original.ckpt.write(self.path)
        return saved, live

    def refused(self, advice, **arguments):
        before = self.twin.read()
        with pytest.raises(keepstep.MismatchError, match=re.escape(advice)) as caught:
            self.restore(**arguments)
        assert self.twin.read() == before
        return str(caught.value)

    def warned(self, code, *names):
        with warns(code, *names) as caught:
            self.restore().close()
        return str(caught[0].message)

    def restore(self, **arguments):
        return self.twin.ckpt.restore(self.path, **arguments)

    def check(self):
        assert self.twin.read_untracked() == self._untracked
        assert future(self.twin) == future(self.original)


def cast(scene):
    saved, live = scene.save(trained(layers("a")), trained(layers("a").double(), 0))
    scene.refused("cast=True")
    scene.restore(cast=True).assert_consumed()
    live["model"].float()
    assert bits(live["model"].state_dict()) == bits(saved["model"].state_dict())
    assert {slots["exp_avg"].dtype for slots in live["optimizer"].state.values()} == {torch.float64}


def cast_of_a_view(scene):
    data = np.zeros(8, "f4")
    scene.save(np.arange(8.0)[4:6], data[:2])
    scene.refused("cast=True")
    scene.restore(cast=True).assert_consumed()
    assert bits(scene.twin.ckpt.it) == bits(np.array([4, 5], "f4"))
    assert not data.any()


def resize(scene):
    saved, live = scene.save(trained(nn.Embedding(5, 2)), trained(nn.Embedding(3, 2)))
    scene.refused("resize=")
    scene.restore(resize="it/model/weight").assert_consumed()
    assert state(live) == state(saved)


def resize_of_a_view(scene):
    data = torch.zeros(8)
    view = data[:2]
    scene.save(torch.arange(8.0)[:3], view)
    scene.refused("resize=")
    scene.restore(resize="it").assert_consumed()
    assert scene.twin.ckpt.it.tolist() == [0, 1, 2]
    assert not data.any()


def resize_of_a_parameter_in_no_model(scene):
    saved, live = scene.save(
        *(trained(layers("a"), more=[nn.Parameter(torch.rand(size))]) for size in (5, 3))
    )
    path = re.search(r"(\S+_parameter_values\S+):", scene.refused("resize="))[1]
    scene.restore(resize=path).assert_consumed()
    assert state(live) == state(saved)


def transform(scene):
    saved, live = scene.save(np.arange(6.0).reshape(2, 3), np.zeros((3, 2)))
    scene.refused("transform=")
    scene.restore(transform=lambda path, array, _: array.T if path == "it" else array)
    assert bits(live) == bits(saved.T)


def leave_alone(scene):
    _, live = scene.save({"head": np.ones(3)}, {"head": np.zeros(2)})
    scene.refused("rename={path: None} and partial=True")
    scene.restore(rename={"it/head": None}, partial=True).close()
    assert not live["head"].any()


def rename(scene):
    saved, live = scene.save(trained(layers("a", "body")), trained(layers("a", "encoder"), 0))
    message = scene.refused("would match them all")
    scene.restore(rename=codes.argument(message, "rename")).assert_consumed()
    assert state(live) == state(saved)


def partial(scene):
    more = [[nn.Parameter(torch.rand(2))] for _ in range(2)]
    saved, live = scene.save(
        trained(layers("a"), more=more[0]), trained(layers("a", "new"), 0, more=more[1])
    )
    new = bits(live["model"]["new"].state_dict())
    scene.refused("partial=True")
    assert scene.restore(partial=True).missing == ["it/model/new/weight", "it/model/new/bias"]
    assert bits(live["model"]["new"].state_dict()) == new
    found, expected = state(live)[1], state(saved)[1]
    assert found[:2] + found[4:] == expected


def untie(scene):
    saved, live = scene.save(layers("a", "b"), layers("a", "b"))
    live.b.weight = live.a.weight
    scene.refused("rename= to send both paths to one saved value")
    scene.restore(rename={"it/b/weight": "it/a/weight"}).close()
    assert torch.equal(live.b.weight, saved.a.weight)
    live.b.weight = nn.Parameter(torch.zeros(2, 2))
    scene.restore().assert_consumed()
    assert bits(live.state_dict()) == bits(saved.state_dict())


def keep_both(scene):
    _, live = scene.save(layers("a", "b"), layers("a", "b"))
    live.b.weight = live.a.weight
    before = live.a.weight.clone()
    scene.refused("all paths of a tied array as keep_live=", keep_live="it/a/weight")
    scene.restore(keep_live=["it/a/weight", "it/b/weight"]).assert_consumed()
    assert torch.equal(live.a.weight, before)


def keep_the_model(scene):
    _, live = scene.save(trained(layers("a")), trained(layers("b")))
    live["model"]["b"].bias.data = torch.zeros(5)
    before = bits(live["model"].state_dict())
    scene.refused("pass it as keep_live=", partial=True)
    scene.restore(keep_live="it/model").assert_consumed()
    assert bits(live["model"].state_dict()) == before


def regroup(scene):
    saved, live = scene.save(trained(layers("a"), 0), trained(layers("a"), 0))
    for held in saved, live:
        weight, bias = held["model"].parameters()
        groups = [{"params": [weight], "lr": 0.5}, {"params": [bias]}]
        held["optimizer"] = torch.optim.Adam(groups if held is saved else [weight, bias])
    scene.save(saved, live)
    scene.refused("Group and order the optimizer's parameters as they were")
    live["optimizer"] = torch.optim.Adam(groups)
    scene.restore().assert_consumed()
    assert state(live) == state(saved)


def step_first(scene):
    class WithFunction(Projector):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.norm = torch.norm

    class Optimizer(LowRank):
        helper = WithFunction

    saved, live = scene.save(trained(layers("a"), 2, Optimizer), trained(layers("a"), 0, Optimizer))
    scene.refused("Take one optimizer step before restoring")
    state(live)
    live["optimizer"].zero_grad()
    scene.restore().assert_consumed()
    assert state(live) == state(saved)


def register_a_dataclass(scene):
    @dataclasses.dataclass
    class Episode:
        reward: float

    Episode.__module__ = "another_package"  # The package of a tracked object would be searched.
    saved, live = scene.save([Episode(0.5)], [])
    scene.warned("restored-as-data", "keepstep.register_adapter")
    live.clear()  # As after a restart.
    keepstep.register_adapter(Episode)
    try:
        scene.restore().assert_consumed()
    finally:
        keepstep.graph.registry.classes.pop(keepstep.graph.registry.class_name(Episode))
    assert live == saved


def build_the_object(scene):
    class StatefulObject:
        def __init__(self, tally):
            self.tally = tally

        def state_dict(self):
            return {"tally": self.tally}

        def load_state_dict(self, state):
            self.tally = state["tally"]

    _, live = scene.save(StatefulObject(Tally(np.ones(2))), StatefulObject(None))
    scene.warned("restored-as-data", "it")
    live.tally = Tally(np.zeros(2))
    scene.restore().assert_consumed()
    assert live.tally.total.tolist() == [1, 1]


def longer_deque(scene):
    saved, _ = scene.save(collections.deque([1, 2, 3]), collections.deque(maxlen=2))
    scene.refused("maxlen 2, saved 3 items")
    scene.twin.ckpt.it = collections.deque(maxlen=3)
    scene.restore().assert_consumed()
    assert scene.twin.ckpt.it == saved


def map_the_whole_file(scene):
    files = [np.memmap(scene.path.with_name(name), float, "w+", shape=4) for name in ("old", "new")]
    files[0][:] = 7
    scene.save(files[0][:2], files[1][:2])
    scene.warned("mapped-file-unchanged", "it")
    assert not files[1].any()
    scene.save(*files)
    scene.restore().assert_consumed()
    assert np.fromfile(files[1].filename).tolist() == [7] * 4


def track_the_attributes(scene):
    class Stopper:
        def __init__(self, best):
            self.best, self.history = best, np.full(2, best)

    with pytest.raises(keepstep.UnsupportedError, match=re.escape("keepstep.Attributes(obj)")):
        scene.save(saved := Stopper(0.5), live := Stopper(9.0))
    scene.save(Attributes(saved), Attributes(live))
    scene.restore().assert_consumed()
    assert bits(vars(live)) == bits(vars(saved))


def keep_an_edit(scene):
    scene.save(argparse.Namespace(lr=0.1, step=5), live := argparse.Namespace(lr=0.2, step=5))
    run = scene.path.with_name("run")
    keepstep.CheckpointManager(scene.original.ckpt, run).save(1)
    manager = keepstep.CheckpointManager(scene.twin.ckpt, run, harmless="part*")
    with warns("overwritten-edit", "keep_live=") as caught:
        manager.restore_or_initialize()
    live.lr = 0.2
    with warnings.catch_warnings(action="error"):
        manager.restore_or_initialize(keep_live=codes.argument(str(caught[0].message), "keep_live"))
    assert live.lr == 0.2


def track_what_the_audit_names(scene):
    saved, live = scene.save(layers("a"), layers("a"))
    saved.a.deterministic = live.a.deterministic = 0
    run = scene.path.with_name("run")
    manager = keepstep.CheckpointManager(scene.original.ckpt, run)
    manager.save(1)
    saved.a.deterministic += 1
    with warns("untracked-state", "it/a") as caught:
        manager.save(2)
    name = re.search(r'Attributes\(it.a, "(\w+)"\)', str(caught[0].message))[1]
    scene.original.ckpt.more, scene.twin.ckpt.more = (Attributes(m.a, name) for m in (saved, live))
    scene.twin.ckpt.restore(manager.latest_checkpoint, partial=True)  # "The first restart".
    scene.twin.ckpt.restore(manager.save(3)).assert_consumed()
    assert live.a.deterministic == 1


def track_the_gradients(scene):
    saved, live = trained(layers("a")), trained(layers("a"), 0)
    scene.save(saved, live)
    saved["model"].a(torch.ones(2)).sum().backward()
    with warns("untracked-gradients", "keepstep.Gradients(model)"):
        scene.save(saved, live)
    scene.save(*(held | {"grads": keepstep.Gradients(held["model"])} for held in (saved, live)))
    scene.restore().assert_consumed()
    assert state(live) == state(saved)


def hooked(model):
    """The model, made to go through its own state dict."""
    model.register_load_state_dict_post_hook(lambda *_: None)
    return model


def resize_in_a_hooked_model(scene):
    saved, live = scene.save(*(trained(hooked(nn.Embedding(size, 2))) for size in (5, 3)))
    scene.refused("resize=")
    scene.restore(resize="it/model/weight").assert_consumed()
    assert state(live) == state(saved)


def rename_in_a_hooked_model(scene):
    saved, live = scene.save(*(trained(hooked(layers("a", name))) for name in ("body", "encoder")))
    scene.refused("rename=")
    scene.restore(rename={"it/model/encoder": "it/model/body"}).assert_consumed()
    assert state(live) == state(saved)


def partial_in_a_hooked_model(scene):
    saved, live = scene.save(trained(hooked(layers("a"))), trained(hooked(layers("new", "a")), 0))
    scene.refused("partial=True")
    scene.restore(partial=True)
    assert state(live)[1][2:] == state(saved)[1]


def track_the_model(scene):
    def build():
        return trained(nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 3)}))

    saved, live = build(), build()
    live["optimizer"] = torch.optim.Adam(list(live["model"].parameters())[::-1])
    scene.save(saved, {"optimizer": live["optimizer"]})
    scene.refused("Track the model with its optimizer")
    scene.twin.ckpt.it = live
    scene.restore().assert_consumed()
    assert state(live)[1][::-1] == state(saved)[1]


def name_the_root(scene):
    scene.save(0, 0)
    path = keepstep.save(scene.path.with_name("root"), {"state": (1, 2)})
    with pytest.raises(keepstep.UnsupportedError, match=re.escape("Checkpoint(state=...)")):
        keepstep.Checkpoint((0, 0)).restore(path, rename={"": "state"})
    scene.restore().assert_consumed()
    named = keepstep.Checkpoint(state=(0, 0))
    named.restore(path).assert_consumed()
    assert named.state == (1, 2)


def alias_an_enum_member(scene):
    saved, renamed = enum.Enum("Phase", {"WARM": 1}), enum.Enum("Phase", {"WARMUP": 1, "MAIN": 2})
    scene.save(saved.WARM, renamed.MAIN)
    scene.refused("as an alias if it was renamed")
    aliased = enum.Enum("Phase", {"WARMUP": 1, "WARM": 1, "MAIN": 2})
    scene.twin.ckpt.it = aliased.MAIN
    scene.restore().assert_consumed()
    assert scene.twin.ckpt.it is aliased.WARMUP


def split_a_masked_array(scene):
    saved, live = np.ma.array([1.0, 2.0], mask=[True, False]), np.ma.array([0.0, 0.0], mask=[0, 1])
    with pytest.raises(keepstep.UnsupportedError, match="Save its data and its mask"):
        scene.save(saved, live)
    scene.save(*([array.data, array.mask] for array in (saved, live)))
    scene.restore().assert_consumed()
    assert (live.tolist(), live.data.tolist()) == ([None, 2], [1, 2])


def split_a_structured_array(scene):
    saved, live = (np.full(3, value, [("a", "f4"), ("b", "i8")]) for value in (1, 0))
    with pytest.raises(keepstep.UnsupportedError, match="Save a dict of its fields"):
        scene.save(saved, live)
    scene.save(*({name: array[name] for name in "ab"} for array in (saved, live)))
    scene.restore().assert_consumed()
    assert live.tolist() == saved.tolist()


def wrap_the_loader(scene):
    saved, live = (torch.utils.data.DataLoader(range(4)) for _ in range(2))
    with pytest.raises(keepstep.UnsupportedError, match="wrap it in keepstep.ResumableLoader"):
        scene.save(saved, live)
    saved, live = map(keepstep.ResumableLoader, (saved, live))
    next(batches := iter(saved))
    scene.save(saved, live)
    scene.restore().assert_consumed()
    assert bits(list(live)) == bits(list(batches))


CASES = [
    *(resize_in_a_hooked_model, rename_in_a_hooked_model, partial_in_a_hooked_model, name_the_root),
    *(track_the_model, alias_an_enum_member, split_a_masked_array, split_a_structured_array),
    wrap_the_loader,
    *(cast, cast_of_a_view, resize, resize_of_a_view, resize_of_a_parameter_in_no_model, transform),
    *(leave_alone, rename, partial, untie, keep_both, keep_the_model, regroup, step_first),
    *(register_a_dataclass, build_the_object, longer_deque, map_the_whole_file, keep_an_edit),
    *(track_the_attributes, track_what_the_audit_names, track_the_gradients),
]


@pytest.mark.parametrize("round_", range(len(SEEDS) // 30))
@pytest.mark.parametrize("case", CASES)
def test_the_advice_leads_to_a_correct_restore(tmp_path, case, round_):
    scene = Scene(round_ * len(CASES) + CASES.index(case), tmp_path)
    case(scene)
    scene.check()
