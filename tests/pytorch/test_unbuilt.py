"""Lazy layers, and models on the meta device."""

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import prune

import keepstep
from keepstep import Checkpoint
from tests.support.compare import assert_same
from tests.support.models import Net, slots, train, trained, weights
from tests.support.warns import warns


def lazy(out=3):
    convolutions = nn.LazyConv1d(4, 2, groups=2), nn.LazyConvTranspose1d(6, 2, groups=2)
    return nn.Sequential(*convolutions, nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(out))


@pytest.fixture
def built(path):
    model = lazy()
    model(torch.rand(5, 8, 3))
    keepstep.save(path, model)
    return model


def test_lazy_layers_are_built_by_the_restore(path, built):
    model, x = lazy(), torch.rand(5, 8, 3)
    params, random_state = list(model.parameters()), torch.get_rng_state()
    Checkpoint(model).restore(path).assert_consumed()
    sizes = model[0].in_channels, model[1].in_channels, model[2].num_features, model[4].in_features
    assert sizes == (8, 4, 6, 18)
    assert_same((model(x), torch.get_rng_state()), (built(x), random_state))
    assert all(a is b for a, b in zip(params, model.parameters(), strict=True))
    assert type(model[4]) is nn.Linear


def test_a_lazy_layer_refuses_another_output_size_or_half_of_its_values(path, built):
    model = lazy(out=7)
    with pytest.raises(keepstep.MismatchError, match=r"4: live weight \[7, \?\], saved \[3, 18\]"):
        Checkpoint(model).restore(path)
    assert model[0].has_uninitialized_params()
    with pytest.raises(keepstep.MismatchError, match="bias was not saved"):
        Checkpoint(nn.LazyLinear(3)).restore(
            keepstep.save(path, nn.Linear(2, 3, False)), partial=True
        )


def test_a_model_that_was_never_built_can_be_saved_and_restored(path):
    Checkpoint(lazy()).restore(keepstep.save(path, lazy())).assert_consumed()
    with pytest.raises(keepstep.MismatchError, match="4/weight"):
        Checkpoint(nn.ModuleDict({"4": nn.Linear(1, 1)})).restore(path)


def test_an_optimizer_over_lazy_parameters_gets_its_slots(path):
    old, new = trained(2, nn.LazyLinear(3)), trained(0, nn.LazyLinear(3))
    Checkpoint(model=new[0], opt=new[1]).restore(Checkpoint(model=old[0], opt=old[1]).write(path))
    train(*old)
    train(*new)
    assert_same(weights(new[0]), weights(old[0]))


def tied(hooked):
    model = nn.Sequential(Net(), nn.BatchNorm1d(4))
    model[0].b.weight = model[0].a.weight
    model[0].a.bias.requires_grad_(False)
    if hooked:
        model.register_load_state_dict_post_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("hooked", [False, True])
def test_a_meta_model_is_materialised_with_its_ties_and_its_optimizer(path, hooked):
    old = trained(2, tied(hooked))
    Checkpoint(model=old[0], optimizer=old[1]).write(path)
    with torch.device("meta"):
        model = tied(hooked)
    model[0].a.weight.note = "kept"
    optimizer, random_state = optim.Adam(model.parameters()), torch.get_rng_state()
    Checkpoint(model=model, optimizer=optimizer).restore(path).assert_consumed()
    assert_same(torch.get_rng_state(), random_state)
    assert model[0].b.weight is model[0].a.weight is optimizer.param_groups[0]["params"][0]
    assert (model[0].a.weight.note, model[0].a.bias.requires_grad) == ("kept", False)
    train(*old)
    train(model, optimizer)
    assert_same((weights(model), slots(model, optimizer)), (weights(old[0]), slots(*old)))


def test_what_is_left_on_the_meta_device_is_named(path):
    keepstep.save(path, Net("a"))
    with torch.device("meta"):
        model = Net("ab")
        model.register_buffer("mask", torch.ones(2), persistent=False)
        with warns("meta-tensors", paths=["b/weight", "b/bias", "mask"]):
            Checkpoint(model).restore(path, partial=True)
    assert model.a.weight.is_cpu


def test_a_meta_model_can_be_the_like_of_a_load(path):
    old = Net()
    with torch.device("meta"):
        like = Net()
    assert_same(weights(keepstep.load(keepstep.save(path, old), like=like)), weights(old))
    assert like.a.weight.is_meta


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, lambda m: prune.identity(m, "weight")])
def test_a_meta_layer_whose_weight_is_computed_from_others(path, wrap):
    old = wrap(nn.Linear(4, 4))
    with torch.device("meta"):
        model = wrap(nn.Linear(4, 4))
    Checkpoint(model).restore(keepstep.save(path, old)).assert_consumed()
    assert_same(weights(trained(2, model)[0]), weights(trained(2, old)[0]))
