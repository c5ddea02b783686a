"""`resize=` resumes a model that has grown or shrunk while it trained."""

import numpy as np
import pytest
import torch
from torch import nn, optim

import keepstep
from keepstep import Checkpoint, CheckpointManager
from tests.support.compare import assert_same
from tests.support.models import slots, weights


class Points(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.points = nn.Parameter(torch.randn(count, 2))
        self.scale = nn.Parameter(torch.ones(1))
        self.register_buffer("ages", torch.rand(count))

    def forward(self):
        return (self.points * self.ages[:, None] * self.scale).square().sum()


class HookedPoints(Points):
    def __init__(self, count):
        super().__init__(count)
        self.register_state_dict_post_hook(lambda *_: None)


kinds = pytest.mark.parametrize("cls", [Points, HookedPoints])
GROWN = ["model/points", "model/ages"]


def build(count, cls=Points, steps=0):
    model = cls(count)
    ckpt = Checkpoint(model=model, optimizer=optim.Adam(model.parameters(), 0.1))
    for _ in range(steps):
        step(ckpt)
    return ckpt


def step(ckpt):
    ckpt.optimizer.zero_grad(set_to_none=False)
    ckpt.model().backward()
    ckpt.optimizer.step()


def state(ckpt):
    return weights(ckpt.model), slots(ckpt.model, ckpt.optimizer)


@kinds
@pytest.mark.parametrize("count", [0, 2, 9])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_parameters_buffers_and_slots_take_the_saved_shape(path, cls, count, steps_before):
    old, new = build(count, cls, 2), build(4, cls, steps_before)
    points = new.model.points
    new.restore(old.write(path), resize=GROWN).assert_consumed()
    assert new.model.points is points
    step(old), step(new)
    assert_same(state(new), state(old))


@kinds
def test_the_mismatch_suggests_it_and_only_what_is_named_may_differ(path, cls):
    new = build(4, cls, 1)
    before = state(new)
    build(9, cls, 2).write(path)
    for allowed in ((), "model/points"):
        with pytest.raises(keepstep.MismatchError, match="pass (its path|their paths) as resize="):
            new.restore(path, resize=allowed)
        assert_same(state(new), before)


def test_a_manager_resumes_and_rolls_back_with_it(run):
    small, large = build(3, steps=1), build(9, steps=2)
    small.write(run / "ckpt-1"), large.write(run / "ckpt-2")
    new = build(4)
    manager = CheckpointManager(new, run)
    manager.restore_or_initialize(resize="model/*")
    assert_same(state(new), state(large))
    step(new)
    manager.rollback(before=2, resize="model")
    step(new), step(small)
    assert_same(state(new), state(small))


def test_a_grown_embedding_keeps_its_tie_and_tells_its_size(path):
    def tied(words):
        model = nn.Sequential(nn.Embedding(words, 2), nn.Linear(2, words, bias=False))
        model[1].weight = model[0].weight
        return Checkpoint(model=model)

    old, new = tied(7), tied(4)
    new.restore(old.write(path), resize="model").assert_consumed()
    assert new.model[1].weight is new.model[0].weight
    assert (new.model[0].num_embeddings, new.model[1].out_features) == (7, 7)
    assert torch.equal(new.model(torch.tensor(6)), old.model(torch.tensor(6)))


def test_a_numpy_array_is_replaced(path):
    new = Checkpoint(bank=np.zeros(2))
    new.restore(Checkpoint(bank=np.arange(3.0)).write(path), resize="bank").assert_consumed()
    assert new.bank.tolist() == [0, 1, 2]


def test_the_dtype_must_still_fit(path):
    Checkpoint(bank=np.arange(3)).write(path)
    with pytest.raises(keepstep.MismatchError, match="int64"):
        Checkpoint(bank=np.zeros(2)).restore(path, resize="bank")


@pytest.mark.slow
def test_jax_parameters_take_their_optax_moments_with_them(path):
    import jax
    import optax

    def tree(count):
        params = {"points": jax.numpy.arange(float(count)), "scale": jax.numpy.ones(1)}
        _, moments = optax.adam(0.1).update(params, optax.adam(0.1).init(params))
        return Checkpoint(params=params, moments=moments)

    old, new = tree(5), tree(2)
    new.restore(old.write(path), resize="params/points").assert_consumed()
    assert new.params["points"].tolist() == old.params["points"].tolist()
    assert new.moments[0].mu["points"].tolist() == old.moments[0].mu["points"].tolist()
    with pytest.raises(keepstep.MismatchError, match="params/points"):
        tree(2).restore(path, resize="params/scale")


@pytest.mark.slow
def test_an_nnx_variable_takes_the_saved_shape(path):
    from flax import nnx

    old, new = (nnx.Embed(words, 2, rngs=nnx.Rngs(words)) for words in (7, 4))
    Checkpoint(model=new).restore(Checkpoint(model=old).write(path), resize="model/embedding")
    assert new.embedding[...].tolist() == old.embedding[...].tolist()
