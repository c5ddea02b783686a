"""User code that runs during a save or a restore may rebind or resize any tensor."""

import pytest
import torch

import keepstep
from keepstep import Checkpoint

SIZE = 1 << 18


def rebind(tensor):
    tensor.data = tensor.data.clone()


def replace_storage(tensor):
    with torch.no_grad():
        tensor.set_(tensor.data.clone())


def grow_storage(tensor):
    storage = tensor.untyped_storage()
    storage.resize_(storage.nbytes() * 2)


def make_strided(tensor):
    tensor.data = tensor.data.repeat_interleave(2)[::2]


MOVES = [rebind, replace_storage, grow_storage, make_strided]


class Meddler:
    """Moves a tensor, and then fills the memory that this may have freed."""

    def __init__(self, tensor, move, method):
        self._tensor, self._move, self._method, self.others = tensor, move, method, []

    def meddle(self, method):
        if method == self._method:
            self._move(self._tensor)
            self.others += [torch.full((SIZE,), -1.0) for _ in range(4)]

    def state_dict(self):
        self.meddle("state_dict")
        return {"n": 1}

    def load_state_dict(self, state):
        self.meddle("load_state_dict")


def tracked(value, move, method, *, meddler_first=False):
    model = torch.nn.ParameterDict({"w": torch.full((SIZE,), value)})
    named = [("model", model), ("meddler", Meddler(model["w"], move, method))]
    return Checkpoint(**dict(named[::-1] if meddler_first else named))


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("move", MOVES)
def test_a_save_has_the_values_wherever_they_have_moved(path, move, blocking):
    ckpt = tracked(7.0, move, "state_dict")
    ckpt.write(path, blocking=blocking)
    assert (keepstep.load(path)["model"]["w"] == 7).all()


def test_a_save_has_the_shape_that_the_tensor_ends_up_with(path):
    def shrink(tensor):
        tensor.data = torch.arange(3.0)

    tracked(7.0, shrink, "state_dict").write(path)
    assert keepstep.load(path)["model"]["w"].tolist() == [0, 1, 2]


def test_memory_that_is_freed_during_a_save_is_refused(path):
    ckpt = tracked(7.0, lambda tensor: tensor.untyped_storage().resize_(8), "state_dict")
    with pytest.raises(keepstep.UnsupportedError, match="model/w.*freed"):
        ckpt.write(path)


def test_slots_stay_with_a_parameter_that_moves(path):
    old, new = tracked(7.0, rebind, "state_dict"), tracked(0.0, rebind, "state_dict")
    for ckpt in (old, new):
        ckpt.optimizer = torch.optim.Adam(ckpt.model.parameters())
    old.model["w"].sum().backward()
    old.optimizer.step()
    new.restore(old.write(path)).assert_consumed()
    slots = [ckpt.optimizer.state[ckpt.model["w"]]["exp_avg"] for ckpt in (old, new)]
    assert torch.equal(*slots)


@pytest.mark.parametrize("meddler_first", [True, False])
@pytest.mark.parametrize("method", ["state_dict", "load_state_dict"])
@pytest.mark.parametrize("move", MOVES)
def test_a_restore_fills_the_tensor_and_nothing_else(path, move, method, meddler_first):
    tracked(7.0, move, None).write(path)
    ckpt = tracked(0.0, move, method, meddler_first=meddler_first)
    ckpt.restore(path).assert_consumed()
    assert (ckpt.model["w"] == 7).all()
    assert ckpt.meddler.others
    assert all((other == -1).all() for other in ckpt.meddler.others)


@pytest.mark.parametrize("way", ["transform", "rename", "adapter"])
def test_functions_and_adapters_may_move_a_tensor_too(path, way):
    class Box:
        pass

    class BoxAdapter(keepstep.ContainerAdapter):
        def children(self, obj):
            return meddle("adapter", {})

        def update(self, obj, changes):
            pass

    def meddle(now, result):
        if now == way:
            rebind(ckpt.w)
        return result

    keepstep.register_adapter(Box, BoxAdapter())
    keepstep.save(path, {"w": torch.ones(4), "z": {}})
    ckpt = Checkpoint(w=torch.zeros(4), z=Box() if way == "adapter" else {})
    functions = {
        "transform": lambda _, array, __: meddle("transform", array),
        "rename": lambda path: meddle("rename", path),
    }
    ckpt.restore(path, **{name: f for name, f in functions.items() if name == way})
    assert ckpt.w.tolist() == [1] * 4


def test_a_tensor_that_is_resized_during_a_restore_is_named(path):
    def shrink(tensor):
        tensor.data = torch.zeros(3)

    tracked(7.0, shrink, None).write(path)
    ckpt = tracked(0.0, shrink, "load_state_dict")
    with pytest.raises(
        keepstep.PartialRestoreError, match=r"'model/w': it was .* now float32\[3\]"
    ):
        ckpt.restore(path)
    assert not ckpt.model["w"].any()


class StatefulObject:
    """Loads in place, as a module does. So its state dict is no backup."""

    def __init__(self, value, fails=False):
        self.tensor, self.fails = torch.full((4,), value), fails

    def state_dict(self):
        return {"tensor": self.tensor}

    def load_state_dict(self, state):
        self.tensor.copy_(state["tensor"])
        if self.fails and self.tensor[0] != 0:
            raise torch.OutOfMemoryError("The device is full")


@pytest.mark.parametrize("full", [(), ("clone",), ("clone", "to", "cpu")])
def test_running_out_of_memory_changes_nothing(path, monkeypatch, full):
    def refuse(*_, **__):
        raise torch.OutOfMemoryError("The device is full")

    Checkpoint(a=StatefulObject(1.0), b=StatefulObject(1.0)).write(path)
    ckpt = Checkpoint(a=StatefulObject(0.0), b=StatefulObject(0.0, fails=True))
    for method in full:
        monkeypatch.setattr(torch.Tensor, method, refuse)
    with pytest.raises(torch.OutOfMemoryError, match="Nothing changed"):
        ckpt.restore(path)
    assert ckpt.a.tensor.tolist() == ckpt.b.tensor.tolist() == [0] * 4
