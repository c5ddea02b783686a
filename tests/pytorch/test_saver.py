import copy

import numpy as np
import pytest
import torch
from torch import nn, optim

import keepstep
from keepstep import Saver, get_optimizer_variables, restore_variables_on_create
from tests.support import files
from tests.support.compare import assert_same
from tests.support.models import Net, batch, scramble, train, weights
from tests.support.warns import warns


@pytest.mark.parametrize("form", [dict, list, iter])
def test_named_tensors_are_saved_and_restored(path, form):
    old, new = Net(), Net("ba")
    assert (
        Saver(form(old.named_parameters())).save(path, global_step=torch.tensor(7)) == f"{path}-7"
    )
    Saver(form(new.named_parameters())).restore(f"{path}-7").assert_consumed()
    assert_same(weights(new), weights(old))


def test_names_stand_as_given_but_for_a_trailing_colon_zero(path):
    w = torch.ones(2)
    Saver([("scope/w:0", w), ("scope/w", w), ("scope/w/m", w + 1), ("100%", w + 2)]).save(path)
    with keepstep.load_checkpoint(path) as reader:
        assert reader.keys() == ["scope/w", "scope/w/m", "100%"]
    live = {"scope/w/m:0": torch.zeros(2), "scope/w": torch.zeros(2)}
    assert Saver(live).restore(path).pending == ["100%"]
    assert [t.tolist() for t in live.values()] == [[2, 2], [1, 1]]


def test_two_objects_under_one_name_make_save_raise(path):
    saver = Saver([("v1", torch.ones(1)), ("v1:0", torch.ones(1))])
    with pytest.raises(ValueError, match="'v1'"):
        saver.save(path)
    with pytest.raises(TypeError, match="named_parameters"):
        Saver(Net().parameters())


def test_an_existing_folder_gets_a_checkpoint_inside_it(tmp_path):
    saver = Saver({"v": torch.ones(1)})
    assert [saver.save(tmp_path), saver.save(tmp_path)] == [str(tmp_path / "ckpt")] * 2
    assert saver.save(tmp_path / "ckpt") == str(tmp_path / "ckpt")
    assert (
        saver.save(tmp_path, 3) == keepstep.latest_checkpoint(tmp_path) == str(tmp_path / "ckpt-3")
    )


def test_a_name_must_be_the_whole_saved_name(path):
    Saver({"ckpt/v1": torch.ones(1), "v2": torch.ones(1)}).save(path)
    v2 = torch.zeros(1)
    with pytest.raises(keepstep.NotFoundError, match="^v1 not found in checkpoint.*ckpt/v1"):
        Saver({"v2": v2, "v1": torch.zeros(1)}).restore(path)
    assert (v2.item(), files.held_under(path)) == (0, [])


def test_what_cannot_be_filled_is_replaced_in_a_dict_and_refused_in_a_list(path):
    Saver({"step": 5}).save(path)
    live = {"step": 0}
    Saver(live).restore(path)
    assert live == {"step": 5}
    with pytest.raises(keepstep.UnsupportedError, match="Give the Saver a dict"):
        Saver([("step", 0)]).restore(path)


def test_a_saver_and_a_checkpoint_share_one_format(path):
    old, new = Net(), Net()
    Saver(new.named_parameters()).restore(keepstep.save(path, old)).assert_consumed()
    assert_same(weights(new), weights(old))
    live = {"a/b": np.zeros(1)}
    keepstep.Checkpoint(live).restore(Saver({"a/b": np.ones(1)}).save(path))
    assert live["a/b"] == 1


def nested(first=nn.Linear):
    model = nn.Sequential(first(4, 4), nn.BatchNorm1d(4), Net())
    model[2].b.weight = model[2].a.weight
    return model


@pytest.mark.parametrize("first", [nn.Linear, lambda _, n: nn.LazyLinear(n)])
def test_a_module_built_in_the_block_has_its_values_by_its_first_call(path, first):
    old = scramble(nested())
    Saver([*old.named_parameters(), *old.named_buffers()]).save(path)
    with restore_variables_on_create(path):
        new = nested(first)
        assert_same(new(batch()), old(batch()))
        assert_same(new(batch()), old(batch()))
    assert_same(weights(new), weights(old))


def test_values_arrive_by_the_end_of_the_block_under_mapped_names(path):
    old, outside = Net(), Net()
    Saver({f"ckpt/{name}": p for name, p in old.named_parameters()}).save(path)
    before = weights(outside)
    with restore_variables_on_create(path, map_func=lambda name: f"ckpt/{name}"):
        new = Net()
        nn.init.zeros_(new.a.weight)
        outside(batch())
    assert_same((weights(new), weights(outside)), (weights(old), before))
    assert not torch.equal(Net().a.weight, old.a.weight)


def test_a_new_variable_with_an_unknown_name_raises(path):
    Saver(Net("a").named_parameters()).save(path)
    with pytest.raises(keepstep.NotFoundError, match="b.weight not found in checkpoint"):  # noqa: SIM117
        with restore_variables_on_create(path):
            Net("ab")
    assert files.held_under(path) == []


@pytest.mark.parametrize(
    "wrap", [lambda f: f, torch.compile(backend="eager")], ids=["eager", "compiled"]
)
def test_a_layer_made_during_a_call_has_its_values_when_it_is_used(path, wrap):
    class Grows(nn.Module):
        def forward(self, x):
            if not hasattr(self, "fc"):
                self.fc = nn.Linear(4, 4)
            return self.fc(x)

    old = Grows()
    expected = old(batch())
    Saver(old.named_parameters()).save(path)
    with restore_variables_on_create(path):
        new = Grows()
        assert_same(wrap(lambda x: new(x))(batch()), expected)


@pytest.mark.parametrize(
    ("cls", "settings", "count"),
    [
        (optim.Adam, {}, 12),
        (optim.SGD, {"momentum": 0.9}, 4),
        (optim.RMSprop, {}, 8),
        (optim.SGD, {}, 0),
    ],
)
def test_with_the_optimizers_variables_a_step_repeats_exactly(path, cls, settings, count):
    model = Net()
    optimizer = cls(model.parameters(), **settings)
    train(model, optimizer)
    variables = get_optimizer_variables(optimizer)
    assert len(variables) == count
    saver = Saver([*model.named_parameters(), *variables])
    saver.save(path)
    train(model, optimizer)
    expected = weights(model)
    saver.restore(path)
    train(model, optimizer)
    assert_same(weights(model), expected)


def test_slots_that_a_fresh_optimizer_lacks_are_not_dropped_in_silence(path):
    model = Net("a")
    optimizer = optim.Adam(model.named_parameters())
    fresh = Saver([*model.named_parameters(), *get_optimizer_variables(optimizer)])
    train(model, optimizer)
    Saver([*model.named_parameters(), *get_optimizer_variables(optimizer)]).save(path)
    fresh.restore(path)
    with warns("unclaimed-values", "Adam/a.weight/exp_avg", "not restored"):
        fresh.save(path)


def test_copies_made_in_the_block_get_their_values_and_their_pattern_needs_none(path):
    def build():
        layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
        return layer, nn.TransformerEncoder(layer, 2)

    old = scramble(build()[1])
    Saver(old.named_parameters()).save(path)
    with restore_variables_on_create(path):
        _, new = build()
        twin = copy.deepcopy(new)
    assert_same([weights(new), weights(twin)], [weights(old)] * 2)
