"""The states that are saved. Their values are random, so compression gains nothing."""

import torch
from torch import nn


def gpt2_shapes():
    width = 768
    shapes = {"wte": (50257, width), "wpe": (1024, width), "ln_f_w": (width,), "ln_f_b": (width,)}
    linear = {"qkv": (1, 3), "proj": (1, 1), "fc": (1, 4), "out": (4, 1)}
    for block in range(12):
        for name, (rows, columns) in linear.items():
            shapes[f"h{block}_{name}_w"] = (rows * width, columns * width)
            shapes[f"h{block}_{name}_b"] = (columns * width,)
        shapes |= {f"h{block}_ln{n}_{part}": (width,) for n in (1, 2) for part in "wb"}
    return shapes


def large():
    """GPT-2 small with two Adam slots: 444 tensors, 1.39 GiB."""
    shapes = gpt2_shapes()
    return {f"{kind}_{name}": torch.rand(shape) for kind in "pmv" for name, shape in shapes.items()}


def many(count=10_000):
    """Tensors of 4 KiB."""
    return {f"t{index}": torch.rand(1024) for index in range(count)}


def frozen():
    """1 GiB in 100 parameters, of which one is trained."""
    size = (1 << 28) // 100
    return {f"w{i}": nn.Parameter(torch.rand(size), requires_grad=i == 0) for i in range(100)}


def size_of(state):
    return sum(tensor.nbytes for tensor in state.values())
