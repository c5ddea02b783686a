"""Parameters and objects that only an optimizer holds are saved with it."""

import importlib
import tempfile
import threading

import numpy as np
import pytest
import torch
from torch import nn

import keepstep
from keepstep import Checkpoint
from tests.support.compare import bits
from tests.support.files import manifest
from tests.support.optimizers import LowRank, Projector, SharedCount
from tests.support.warns import warns


class Packed(torch.optim.Adam):
    """It has to be saved through its own state dict."""

    def state_dict(self):
        return {"packed": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["packed"])


class PackedLowRank(LowRank):
    def state_dict(self):
        return {"packed": [vars(slots["projector"])["blocks"] for slots in self.state.values()]}

    def load_state_dict(self, state):
        self.loaded = state["packed"]


class WithStateDict(Projector):
    """Its own state would not be enough to make it again."""

    def state_dict(self):
        return {"uses": self.uses}

    def load_state_dict(self, state):
        self.uses = state["uses"]


class StatefulLowRank(LowRank):
    helper = WithStateDict


class Bare(torch.optim.Optimizer):
    """Its state for a parameter is the helper itself."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            if param not in self.state:
                self.state[param] = Projector(param, self.param_groups[0])
            param -= self.state[param].update()


def from_library(name, **group):
    def make(params, lr):
        library = importlib.import_module("pytorch_optimizer")
        return getattr(library, name)([{"params": params, **group}], lr)

    return pytest.param(make, id=name, marks=pytest.mark.slow)


class Training:
    """A model, and a weight for its loss that only the optimizer holds."""

    def __init__(self, seed, make=torch.optim.Adam):
        torch.manual_seed(seed)
        self.model, self.weight = nn.Linear(4, 4, bias=False), nn.Parameter(torch.rand(4, 4))
        self.optimizer = make([self.model.weight, self.weight], lr=0.1)
        self.ckpt = Checkpoint(model=self.model, optimizer=self.optimizer)

    def train(self, steps):
        for _ in range(steps):
            (self.model(torch.eye(4)) * self.weight).sin().sum().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.optimizer.param_groups[0]["lr"] *= 0.9
        return bits([self.model.weight, self.weight])


@pytest.mark.parametrize("warm_up", [0, 1])
@pytest.mark.parametrize(
    "make",
    [
        *(
            torch.optim.SGD,
            keepstep.optim.Adam,
            Packed,
            LowRank,
            StatefulLowRank,
            SharedCount,
            Bare,
        ),
        from_library("GaLore", rank=2, update_proj_gap=3, scale=1.0, projection_type="std"),
        from_library("Conda"),
        from_library("SOAP"),
        from_library("ScalableShampoo", start_preconditioning_step=1),
    ],
)
def test_a_resume_is_exact(run, make, warm_up):
    old, new = Training(0, make), Training(1, make)
    manager = keepstep.CheckpointManager(old.ckpt, run)
    for step in range(2):
        old.train(1)
        manager.save(step)
    new.train(warm_up)
    new.ckpt.restore(run).assert_consumed()
    assert new.train(4) == old.train(4)


@pytest.mark.parametrize("format_", ["torch", pytest.param("tensorflow", marks=pytest.mark.slow)])
def test_another_format_keeps_the_parameter(path, format_):
    old, new = Training(0), Training(1)
    old.train(2)
    saved = old.ckpt.write(path, keepstep.CheckpointOptions(format=format_))
    new.ckpt.restore(saved).assert_consumed()
    assert new.train(2) == old.train(2)


def test_a_transposed_array_keeps_its_layout_unless_it_follows_its_parameter(path):
    old, new = Training(0), Training(1)
    old.model.weight.data = old.model.weight.data.T
    old.train(1)
    old.optimizer.state[old.weight]["bases"] = [
        torch.rand(4, 3).T,
        np.ones((2, 3, 4)).transpose(1, 2, 0),
    ]
    old.optimizer.state[old.weight]["basis"] = torch.rand(4, 4).T
    new.ckpt.restore(old.ckpt.write(path))
    found, saved = (run.optimizer.state[run.weight] for run in (new, old))
    assert bits(found) == bits(saved)
    assert (found["basis"].stride(), found["bases"][0].stride()) == ((1, 4), (1, 3))
    assert found["bases"][1].strides == saved["bases"][1].strides
    assert new.optimizer.state[new.model.weight]["exp_avg"].is_contiguous()


def test_a_format_that_would_lose_a_helper_refuses_it(path):
    run = Training(0, PackedLowRank)
    run.train(1)
    with pytest.raises(keepstep.UnsupportedError, match="would come back as a dict"):
        run.ckpt.write(path, keepstep.CheckpointOptions(format="torch"))


def test_a_transform_leaves_shared_state_shared(path):
    old, new = Training(0, SharedCount), Training(1, SharedCount)
    old.train(1)
    new.ckpt.restore(old.ckpt.write(path), transform=lambda path, array, slot: array)
    assert new.train(2) == old.train(2)


def test_a_live_helper_is_filled_and_keeps_its_arrays(path):
    old, new = Training(0, LowRank), Training(1, LowRank)
    old.train(2), new.train(1)
    helper = new.optimizer.state[new.weight]["projector"]
    statistics = helper.blocks.statistics[0]
    new.ckpt.restore(old.ckpt.write(path))
    assert new.optimizer.state[new.weight]["projector"] is helper
    assert torch.equal(
        statistics, old.optimizer.state[old.weight]["projector"].blocks.statistics[0]
    )


def test_helpers_in_a_state_dict_are_made_again(path):
    old, new = Training(0, PackedLowRank), Training(1, PackedLowRank)
    old.train(1)
    new.ckpt.restore(old.ckpt.write(path)).assert_consumed()
    found, expected = new.optimizer.loaded[1], old.optimizer.state_dict()["packed"][1]
    assert type(found) is type(expected)
    assert bits([found.sizes, found.statistics]) == bits([expected.sizes, expected.statistics])


def test_a_parameter_that_a_model_holds_is_saved_once(path):
    flat, model = nn.Parameter(torch.rand(6)), nn.Linear(2, 2)
    model.weight.data, model.bias.data = flat.data[:4].view(2, 2), flat.data[4:]
    for params in (model.parameters(), [flat]):
        keepstep.save(path, {"model": model, "optimizer": torch.optim.SGD(params)})
        assert manifest(path)["head"]["data_size"] == 24


def test_the_parameter_can_be_kept_or_be_tracked_from_now_on(path):
    old, new = Training(0), Training(1)
    old.ckpt.write(path)
    before = new.weight.clone()
    new.ckpt.restore(path, keep_live="optimizer/_parameter_values").assert_consumed()
    new.ckpt.restore(path, keep_live="optimizer").assert_consumed()
    assert torch.equal(new.weight, before)
    new.ckpt.weight = new.weight
    new.ckpt.restore(path).assert_consumed()
    assert torch.equal(new.weight, old.weight)


@pytest.mark.parametrize(("make", "more"), [(torch.optim.Adam, {}), (Packed, {"step": 1})])
def test_an_optimizer_that_is_the_root_has_the_weights(path, make, more):
    old, new = Training(0, make), Training(1, make)
    old.train(1)
    Checkpoint(new.optimizer, **more).restore(Checkpoint(old.optimizer, **more).write(path))
    assert new.train(2) == old.train(2)


def test_it_is_carried_until_its_group_is_added(path, tmp_path):
    def build(seed):
        run = Training(seed, lambda params, lr: torch.optim.Adam(params[:1], lr))
        return run, lambda: run.optimizer.add_param_group({"params": [run.weight]})

    (old, add_old), (middle, _), (new, add_new) = map(build, range(3))
    add_old()
    old.train(1)
    status = middle.ckpt.restore(old.ckpt.write(path))
    with warns("unclaimed-values"):
        middle.ckpt.write(tmp_path / "later")
    status.close()
    add_new()
    new.ckpt.restore(tmp_path / "later").assert_consumed()
    assert new.train(2) == old.train(2)


def test_an_object_that_could_not_be_made_again_is_refused_at_the_save(path):
    class Stranger:
        pass

    run = Training(0)
    run.optimizer.state[run.weight]["helper"] = threading.Lock()
    with pytest.raises(keepstep.UnsupportedError, match="could not rebuild.*StateAdapter"):
        run.ckpt.write(path)
    helper = run.optimizer.state[run.weight]["helper"] = Stranger()
    helper.count = 3
    with pytest.raises(keepstep.UnsupportedError, match=r"register_adapter\(.*Stranger\)"):
        run.ckpt.write(path)
    keepstep.register_adapter(Stranger)
    new = Training(1)
    new.ckpt.restore(run.ckpt.write(path))
    assert new.optimizer.state[new.weight]["helper"].count == 3


@pytest.mark.parametrize("base", [keepstep.StateAdapter, keepstep.ContainerAdapter])
def test_a_helper_with_an_adapter_is_made_through_it(path, base):
    class Count:
        def __init__(self, value):
            self.value = value

    class Adapter(base):
        get_state = children = lambda self, obj: {"twice": 2 * obj.value}
        set_state = update = lambda self, obj, state: setattr(obj, "value", state["twice"] // 2)

    keepstep.register_adapter(Count, Adapter())
    old, new = Training(0), Training(1)
    old.optimizer.state[old.weight]["count"] = Count(3)
    new.ckpt.restore(old.ckpt.write(path)).assert_consumed()
    assert new.optimizer.state[new.weight]["count"].value == 3


@pytest.mark.parametrize("cls", [tempfile.TemporaryDirectory, threading.Thread, nn.Linear])
def test_a_file_cannot_name_a_class_that_is_not_the_optimizers(path, cls, monkeypatch):
    old, new = Training(0, LowRank), Training(1, LowRank)
    old.train(1)
    with monkeypatch.context() as patch:
        names = keepstep.graph.registry.stored_names
        patch.setitem(names, Projector, f"{cls.__module__}.{cls.__qualname__}")
        old.ckpt.write(path)
    with pytest.raises(keepstep.MismatchError, match="whose class cannot be found"):
        new.ckpt.restore(path)
    assert not new.optimizer.state
