"""Comparing trees bit for bit, without any of keepstep's own code."""

import dataclasses
import struct
import sys
from collections import deque

import numpy as np


def bits(value):
    """A form of a tree that is equal only for the same types, dtypes, shapes and bits."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if value.layout is not torch.strided:
            return "sparse", value.layout, bits(value.to_dense())
        dense = value.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
        raw = dense.clone().view(torch.uint8).numpy().tobytes() if dense.numel() else b""
        return "tensor", value.dtype, tuple(value.shape), raw
    if isinstance(value, np.ndarray | np.generic):
        native = (
            value.astype(value.dtype.newbyteorder("=")) if value.dtype.byteorder == ">" else value
        )
        return type(value), str(native.dtype), value.shape, native.tobytes()
    if isinstance(value, dict):
        return type(value), [(bits(key), bits(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), [bits(item) for item in value]
    if dataclasses.is_dataclass(value):
        return type(value), bits(vars(value))
    if isinstance(value, float):
        return float, struct.pack("d", value)
    if isinstance(value, complex):
        return complex, bits(value.real), bits(value.imag)
    return type(value), value


def assert_same(found, expected):
    assert bits(found) == bits(expected)
