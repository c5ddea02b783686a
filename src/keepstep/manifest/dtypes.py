"""The dtypes that the format supports, under their NumPy names."""

import functools
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from keepstep.runtime.errors import UnsupportedError

Array = npt.NDArray[Any]


class DType(NamedTuple):
    """A dtype. `code` is its safetensors name. A dtype without one is stored as raw bytes."""

    size: int
    code: str | None = None
    floating: bool = False


_FIXED = {
    "bool": DType(1, "BOOL"),
    **{f"int{bits}": DType(bits // 8, f"I{bits}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": DType(bits // 8, f"U{bits}") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": DType(bits // 8, f"F{bits}", True) for bits in (16, 32, 64)},
    "complex64": DType(8, "C64"),
    "complex128": DType(16),
    # Two types that only PyTorch has: a pair of float16, and two 4-bit floats in a byte.
    "complex32": DType(4),
    "float4_e2m1fn_x2": DType(1),
}
# Types below 8 bits take a byte for each element.
_FROM_ML_DTYPES = {
    "bfloat16": DType(2, "BF16", True),
    "float8_e4m3fn": DType(1, "F8_E4M3", True),
    "float8_e5m2": DType(1, "F8_E5M2", True),
    **dict.fromkeys(
        (
            *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fnuz"),
            *("float8_e5m2fnuz", "float8_e5m3fnu", "float8_e8m0fnu"),
            *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
        ),
        DType(1, None, True),
    ),
    **dict.fromkeys(("int1", "int2", "int4", "uint1", "uint2", "uint4"), DType(1)),
}
_TIME_UNITS = ("Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as")
_TIMES = {
    f"{kind}64{unit}": DType(8)
    for kind in ("datetime", "timedelta")
    for unit in ("", *(f"[{unit}]" for unit in _TIME_UNITS))
}
_KNOWN = _FIXED | _FROM_ML_DTYPES | _TIMES
_MAX_STRING = 1 << 22


def find(name: str) -> DType | None:
    """Return the dtype of that name, or `None`. Strings are `S<bytes>` or `U<characters>`."""
    known = _KNOWN.get(name)
    if known is None and name[:1] in ("S", "U") and name.isascii() and len(name) < 9:
        width = int(name[1:]) if name[1:].isdigit() else 0
        if 0 < width <= _MAX_STRING:
            return DType(width * (4 if name[0] == "U" else 1))
    return known


def safetensors_codes() -> dict[str, str]:
    """Return a mapping from dtype names to safetensors names, for the dtypes that have one."""
    return {name: dtype.code for name, dtype in _KNOWN.items() if dtype.code}


@functools.lru_cache(maxsize=256)
def get(name: str) -> DType:
    """Return the dtype of that name, or raise `UnsupportedError`."""
    found = find(name)
    if found is None:
        raise UnsupportedError(f"Unknown dtype {name!r}.")
    return found


@functools.lru_cache(maxsize=256)
def name_of(dtype: np.dtype[np.generic]) -> str | None:
    """Return the format's name for a NumPy dtype of either byte order, or `None`."""
    name = dtype.str[1:] if dtype.kind in "SU" else dtype.name
    return name if find(name) else None


@functools.lru_cache(maxsize=256)
def to_numpy(name: str) -> np.dtype[Any]:
    """Return the little-endian NumPy dtype of that name."""
    get(name)
    if name in _FROM_ML_DTYPES:
        import ml_dtypes  # Slow to import, and most checkpoints never need it.

        scalar: type[np.generic] | None = getattr(ml_dtypes, name, None)
        if scalar is None:
            raise UnsupportedError(f"This ml_dtypes lacks the dtype {name}. Upgrade it.")
        return np.dtype(scalar)
    try:
        return np.dtype(name).newbyteorder("<")
    except TypeError:
        raise UnsupportedError(
            f"NumPy has no dtype {name}. Load this array with framework='torch'."
        ) from None


def empty(dtype: str, shape: tuple[int, ...]) -> Array:
    """Return a new, uninitialised array."""
    try:
        return np.empty(shape, to_numpy(dtype))
    except ValueError as error:
        raise UnsupportedError(f"NumPy cannot hold an array of shape {shape}: {error}.") from None


def bytes_of(array: Array) -> memoryview:
    """Return the bytes of a C-contiguous array, without copying."""
    return array.reshape(-1).view(np.uint8).data


def canonical(data: bytes | memoryview, dtype: str) -> bytes | memoryview:
    """Return bytes that are equal for equal values. An uninitialized `True` may be any byte."""
    return np.frombuffer(data, np.uint8).astype(bool).tobytes() if dtype == "bool" else data


def view(data: memoryview, dtype: str, shape: tuple[int, ...]) -> Array:
    """Return an array that views `data`, without copying."""
    return np.frombuffer(data, to_numpy(dtype)).reshape(shape)
