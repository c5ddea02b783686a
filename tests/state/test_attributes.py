"""`Attributes` tracks any plain object."""

import importlib
import threading

import numpy as np
import pytest
import torch
from torch import nn

import keepstep
from keepstep import Attributes, Checkpoint


class Normaliser:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.mean, self.count, self.history = self.rng.random(2), seed, [seed] * seed
        self.activation = np.tanh


class Slotted:
    __slots__ = ("count", "unset")

    def __init__(self, count):
        self.count = count


def carry(path, old, new):
    return Checkpoint(it=new).restore(Checkpoint(it=old).write(path))


def test_all_attributes_come_back_and_arrays_are_filled_in_place(path):
    old, new = Normaliser(3), Normaliser(1)
    mean = new.mean
    carry(path, Attributes(old), Attributes(new)).assert_consumed()
    assert new.mean is mean
    assert (mean.tolist(), new.count, new.history) == (old.mean.tolist(), 3, [3, 3, 3])
    assert new.rng.random() == old.rng.random()
    assert new.activation is np.tanh


def test_only_the_named_ones_do(path):
    old, new = Normaliser(3), Normaliser(1)
    old.lock = threading.Lock()
    carry(path, Attributes(old, "count"), Attributes(new, "count")).assert_consumed()
    assert (new.count, new.history) == (3, [1])


def test_a_value_is_read_at_each_save(path):
    obj = Normaliser(1)
    ckpt = Checkpoint(it=Attributes(obj, "count"))
    obj.count = 9
    assert keepstep.load(ckpt.write(path), select="it") == {"count": 9}


def test_plain_objects_inside_slots_and_cycles_come_back(path):
    old, new = Normaliser(3), Normaliser(1)
    for obj in old, new:
        obj.inner, obj.itself = Slotted(obj.count), obj
    inner = new.inner
    carry(path, Attributes(old), Attributes(new)).assert_consumed()
    assert (new.inner, inner.count, new.itself) == (inner, 3, new)


@pytest.mark.parametrize("first", [None, 0.0])
def test_a_placeholder_becomes_the_saved_array(path, first):
    old, new = Slotted(torch.ones(2)), Slotted(first)
    carry(path, Attributes(old, "count"), Attributes(new, "count")).assert_consumed()
    assert torch.equal(new.count, old.count)


def test_an_attribute_that_the_run_has_added_comes_back(path):
    old, new = Normaliser(1), Normaliser(1)
    old.best = 0.5
    carry(path, Attributes(old), Attributes(new)).assert_consumed()
    assert new.best == 0.5


def test_a_saved_name_does_not_replace_a_method(path):
    layer = nn.Linear(2, 2)
    status = carry(
        path, {"forward": 1, "__class__": 2, "in_features": 2, "out_features": 2}, Attributes(layer)
    )
    assert status.expect_partial().pending == ["it/forward", "it/__class__"]
    assert layer(torch.ones(2)).shape == (2,)


def test_a_buffer_that_the_module_leaves_out_can_be_named(path):
    old, new = nn.Module(), nn.Module()
    for value, module in enumerate((new, old)):
        module.register_buffer("mean", torch.full((2,), value), persistent=False)
    carry(path, Attributes(old, "mean"), Attributes(new, "mean")).assert_consumed()
    assert new.mean.tolist() == [1, 1]


def test_another_shape_is_a_mismatch_that_changes_nothing(path):
    old, new = Normaliser(3), Normaliser(1)
    old.mean = np.zeros(5)
    with pytest.raises(keepstep.MismatchError, match="it/mean"):
        carry(path, Attributes(old), Attributes(new))
    assert new.count == 1


def test_what_cannot_be_saved_is_refused_by_its_path(path):
    obj = Normaliser(1)
    obj.lock = threading.Lock()
    with pytest.raises(keepstep.UnsupportedError, match="'it/lock'"):
        Checkpoint(it=Attributes(obj)).write(path)


def test_wrong_arguments_are_refused_at_once():
    with pytest.raises(AttributeError, match="Normaliser has no attribute 'maen'"):
        Attributes(Normaliser(1), "maen")
    with pytest.raises(TypeError, match="each name as a string of its own"):
        Attributes(Normaliser(1), ["mean"])
    with pytest.raises(TypeError, match="does not list its attributes"):
        Attributes(threading.Lock())


@pytest.mark.parametrize("name", ["deterministic", "decode", "_version", "_size", "built", "state"])
def test_an_attribute_is_saved_whatever_it_is_called(path, name):
    old, new = nn.LSTM(1, 1), nn.LSTM(1, 1)
    setattr(old, name, 2)
    setattr(new, name, 1)
    old.eval()
    carry(path, Attributes(old), Attributes(new)).assert_consumed()
    assert (getattr(new, name), new.training) == (2, True)
    carry(path, Attributes(old, "training"), Attributes(new, "training"))
    assert not new.training


def test_pytorchs_own_attributes_are_all_known():
    param = nn.Parameter(torch.ones(1))
    assert keepstep.list_objects(Attributes(nn.Module())) == {}
    assert keepstep.list_objects(Attributes(torch.optim.Adam([param]))) == {}
    for layer in (nn.LSTM(1, 1), nn.LazyLinear(1), nn.TransformerEncoderLayer(2, 1)):
        assert not any("hook" in path for path in keepstep.list_objects(Attributes(layer)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_keras_own_attributes_are_all_known(path, package):
    keras, batch = importlib.import_module(package), np.ones((2, 2))

    def fitted(value):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
        model.compile("adam", "mse")
        model.fit(batch, batch, verbose=0)
        parts = [model, model.layers[0], model.optimizer]
        for part in parts:
            part._rate = value
        return parts

    old, new = fitted(0.5), fitted(0.25)
    carry(path, list(map(Attributes, old)), list(map(Attributes, new))).assert_consumed()
    assert [part._rate for part in new] == [0.5] * 3
    private = {name for name in keepstep.list_objects(Attributes(old[0])) if name[0] == "_"}
    assert private == {"_rate"}
