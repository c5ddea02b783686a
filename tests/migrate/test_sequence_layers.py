"""Recurrent and attention layers move with their slots, and go on as they would in Keras."""

import keras
import numpy as np
import pytest
import tf_keras
import torch
from torch import nn

from keepstep import MismatchError, optim
from keepstep.migrate import to_torch
from tests.migrate.test_to_torch import by_keepstep, by_tensorflow, train_keras, train_torch

pytestmark = pytest.mark.slow

SEQUENCES = np.random.default_rng(0).normal(size=(8, 3, 4)).astype("float32")


class Net(nn.Module):
    def __init__(self, body, width, value_width=4):
        super().__init__()
        self.body, self.head, self.value_width = body, nn.Linear(width, 2), value_width

    def forward(self, x):
        other = x[..., : self.value_width]
        inputs = (x, other, other) if isinstance(self.body, nn.MultiheadAttention) else (x,)
        return self.head(self.body(*inputs)[0][:, -1])


def recurrent(name, levels=1, both_ways=False, bias=True):
    def in_keras(L, x):
        for _ in range(levels):
            layer = getattr(L, name)(4, return_sequences=True, use_bias=bias)
            x = (L.Bidirectional(layer) if both_ways else layer)(x)
        return x

    def in_torch():
        body = getattr(nn, name)(4, 4, levels, bias, batch_first=True, bidirectional=both_ways)
        return Net(body, 8 if both_ways else 4)

    return in_keras, in_torch


def attention(width=4, bias=True):
    def in_keras(L, x):
        return L.MultiHeadAttention(2, 2, use_bias=bias)(x, x[..., :width])

    def in_torch():
        body = nn.MultiheadAttention(4, 2, bias=bias, kdim=width, vdim=width, batch_first=True)
        return Net(body, 4, width)

    return in_keras, in_torch


LAYERS = {
    "LSTM": recurrent("LSTM"),
    "GRU": recurrent("GRU"),
    "two LSTMs": recurrent("LSTM", 2, bias=False),
    "two bidirectional GRUs": recurrent("GRU", 2, both_ways=True),
    "attention": attention(),
    "attention to narrower values": attention(3, bias=False),
}


def model_of(library, body):
    library.utils.set_random_seed(0)
    x = library.Input(SEQUENCES.shape[1:])
    return library.Model(x, library.layers.Dense(2)(body(library.layers, x)[:, -1]))


@pytest.mark.parametrize(
    ("library", "write"),
    [
        (keras, by_keepstep),
        (keras, by_tensorflow),
        (tf_keras, by_keepstep),
        (tf_keras, by_tensorflow),
    ],
)
@pytest.mark.parametrize("name", LAYERS)
def test_the_run_goes_on_as_in_keras(name, library, write, path):
    in_keras, in_torch = LAYERS[name]
    theirs, model = model_of(library, in_keras), in_torch()
    rule = (keras if library is keras else tf_keras).optimizers
    adam = (rule if library is keras else rule.legacy).Adam(0.02)
    train_keras(theirs, adam, 3, SEQUENCES)
    optimizer = optim.Adam(model.parameters())
    report = to_torch(write(path, model=theirs, adam=adam), model, optimizer)
    expected = train_keras(theirs, adam, 4, SEQUENCES)
    np.testing.assert_allclose(train_torch(model, optimizer, 4, SEQUENCES), expected, atol=2e-5)
    assert report.frozen == (["body.bias_hh"] if name == "LSTM" else [])
    assert report.slots == 2 * sum(p.requires_grad for p in model.parameters())


def test_your_own_pair_and_pytorchs_optimizer(path):
    in_keras, in_torch = LAYERS["LSTM"]
    theirs, model, sgd = (
        model_of(tf_keras, in_keras),
        in_torch(),
        tf_keras.optimizers.legacy.SGD(0.1, 0.8),
    )
    train_keras(theirs, sgd, 2, SEQUENCES)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.8)
    by_tensorflow(path, model=theirs, sgd=sgd)
    report = to_torch(path, model, optimizer, layers={"body": "model/layer-1"})
    assert report.pairs[0].by == "request"
    assert "frozen" in str(report)
    expected = train_keras(theirs, sgd, 3, SEQUENCES)
    np.testing.assert_allclose(train_torch(model, optimizer, 3, SEQUENCES), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("body", "live", "message"),
    [
        (lambda L, x: L.GRU(4, reset_after=False, return_sequences=True)(x), "GRU", "reset_after"),
        (lambda L, x: L.MultiHeadAttention(1, 4)(x, x), "attention", "no partner: body"),
        (LAYERS["GRU"][0], "LSTM", "no partner: body"),
    ],
)
def test_what_computes_something_else_is_refused(body, live, message, path):
    model = LAYERS[live][1]()
    with pytest.raises(MismatchError, match=message):
        to_torch(by_keepstep(path, model=model_of(keras, body)), model)
    assert all(parameter.requires_grad for parameter in model.parameters())
