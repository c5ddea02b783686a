"""Tensors for the tests of both the stand-in and a real GPU."""

import torch


def on_host(tree):
    return {k: torch.empty(v.shape, dtype=v.dtype).copy_(v.detach()) for k, v in tree.items()}


def odd_tensors(device):
    base, numbers = torch.rand(6, 8), torch.rand(5, dtype=torch.complex64)
    dtypes = (torch.bfloat16, torch.float8_e4m3fn, torch.float64, torch.bool, torch.int16)
    found = {str(dtype): (base * 2).to(dtype).to(device) for dtype in dtypes}
    return found | {
        "transposed": base.to(device).T,
        "stepped": base.to(device)[::2, 1::3],
        "one": base.to(device)[2:3, 3],
        "scalar": torch.rand(()).to(device),
        "three bytes": torch.randint(99, (3,), dtype=torch.uint8).to(device),
        "empty": torch.rand(0, 2).to(device),
        "conjugate": numbers.to(device).conj(),
        "channels last": torch.rand(2, 3, 4, 5).to(device, memory_format=torch.channels_last),
        "on the host": torch.rand(3),
        "on another": torch.rand(3).to("acc:1" if device == "acc" else device),
    }
