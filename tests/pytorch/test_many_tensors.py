"""Many tensors are looked at in bulk, which must see what a look at each one does."""

import pytest
import torch
from torch import nn

from keepstep.graph import registry

base = torch.arange(12.0)
KINDS = {
    "plain": lambda: torch.rand(2, 3),
    "scalar": lambda: torch.tensor(3),
    "empty": lambda: torch.zeros(0, 3),
    "offset": lambda: base[4:],
    "empty at an offset": lambda: base[4:4],
    "transposed": lambda: torch.rand(2, 3).T,
    "broadcast": lambda: torch.rand(1).expand(3),
    "bfloat16": lambda: torch.rand(3).bfloat16(),
    "bool": lambda: torch.rand(3) > 0.5,
    "conjugate": lambda: torch.rand(3, dtype=torch.complex64).conj(),
    "negative": lambda: torch.rand(1, dtype=torch.complex64).conj().imag,
    "trainable": lambda: nn.Parameter(torch.rand(3)),
    "frozen": lambda: nn.Parameter(torch.rand(3), requires_grad=False),
    "leaf": lambda: torch.rand(3, requires_grad=True),
    "meta": lambda: torch.empty(3, device="meta"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_views_in_bulk_equal_those_of_each(kind):
    tensors = [torch.rand(4), KINDS[kind](), torch.rand(4)]
    adapter = registry.array_adapter(tensors[0])
    assert adapter.handles_all(tensors)
    for bulk, tensor in zip(adapter.views(tensors), tensors, strict=True):
        assert bulk == adapter.view(tensor)
