"""The private parts of `torch.distributed` that `adapters/torch/private.py` uses."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from keepstep.adapters.torch import private
from tests.support.ranks import on_ranks


def fsdp(rank):
    module = fully_shard(nn.Linear(2, 3), mesh=init_device_mesh("cpu", (2,)))
    assert not private.customises_state(module)
    local = private.local_tensor(module.weight)
    assert local.data_ptr() == module.weight.to_local().data_ptr()
    assert private.split_indices(Shard(1), torch.arange(3), 2)[rank].tolist() == [[0, 1], [2]][rank]

    def in_mid_step(*_):
        private.reshard(module)
        assert not isinstance(module.weight, DTensor)

    module.register_forward_pre_hook(in_mid_step)
    module(torch.ones(1, 2))
    assert not isinstance(module.weight, DTensor)
    private.reshard(module)
    assert isinstance(module.weight, DTensor)
    module.register_load_state_dict_post_hook(lambda *_: None)
    return private.customises_state(module)


@pytest.mark.slow
def test_fsdp2_is_seen_through_and_resharded_only_between_steps():
    assert on_ranks(2, fsdp) == [True, True]
