"""Dynamically quantized recurrent layers keep their weights in objects of C++ classes."""

import pytest
import torch
from torch import nn

import keepstep

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:::torch")


def quantized(cls, dtype=torch.qint8, width=3):
    more = {"num_layers": 2, "bidirectional": True} if issubclass(cls, nn.RNNBase) else {}
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(cls(2, width, **more)), dtype=dtype)


@pytest.mark.parametrize("track", [lambda model: model, nn.Module.state_dict])
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_it_gives_the_same_outputs(path, cls, dtype, track):
    old, new, batch = quantized(cls, dtype), quantized(cls, dtype), torch.rand(4, 2)
    batch = batch[None] if issubclass(cls, nn.RNNBase) else batch
    assert not torch.equal(new(batch)[0], old(batch)[0])
    keepstep.Checkpoint(model=track(old)).write(path)
    keepstep.Checkpoint(model=track(new)).restore(path).assert_consumed()
    assert torch.equal(new(batch)[0], old(batch)[0])
    assert keepstep.load(path)


@pytest.mark.parametrize("other", [{"width": 5}, {"dtype": torch.float16}])
def test_other_weights_are_a_mismatch_that_changes_nothing(path, other):
    new, batch = quantized(nn.GRU, **other), torch.rand(1, 4, 2)
    before = new(batch)[0]
    with pytest.raises(keepstep.MismatchError, match="Build and quantize the layer as the run did"):
        keepstep.Checkpoint(model=new).restore(keepstep.save(path, {"model": quantized(nn.GRU)}))
    assert torch.equal(new(batch)[0], before)
