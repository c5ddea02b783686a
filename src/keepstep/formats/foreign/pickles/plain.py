"""The immutable values among a pickle's records, NumPy's included.

Each function raises `TypeError`, `ValueError` or `LookupError` for a record that is malformed.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from keepstep.formats.foreign.pickles.parsing import FROZENSET, Instance
from keepstep.manifest import dtypes

# A key or a frozen set is spelled out, so one that refers to its parts again and again is refused.
_MOST_PARTS, _DEEPEST = 10_000, 20
_NUMPY = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(_reconstruct|scalar|_frombuffer)")
_PATHS: dict[str, Callable[..., object]] = {
    "PosixPath": Path,
    "PurePosixPath": PurePosixPath,
    "WindowsPath": PureWindowsPath,
    "PureWindowsPath": PureWindowsPath,
}


class UnknownError(Exception):
    """A record is of no kind that keepstep knows."""


def value(record: Any) -> Any:
    """The immutable value that a record stands for."""
    return _value(record, iter(range(_MOST_PARTS)), 0)


def _value(record: Any, budget: Iterator[int], depth: int) -> Any:
    if next(budget, None) is None or depth > _DEEPEST:
        raise UnknownError
    if record is None or isinstance(record, int | float | str | bytes):
        return record
    if type(record) is tuple:
        return tuple(_value(part, budget, depth + 1) for part in record)
    if type(record) is not Instance:
        raise UnknownError
    module, _, name = record.name.rpartition(".")
    if record.name == FROZENSET:
        return frozenset(_value(part, budget, depth + 1) for part in members(record))
    if record.name in ("_codecs.encode", "builtins.bytes"):
        return data(record)
    if record.name == "builtins.complex":
        return complex(*map(float, record.arguments))
    if module in ("pathlib", "pathlib._local") and name in _PATHS:
        return _PATHS[name](*record.arguments)
    if numpy_function(record) == "scalar":
        return np.frombuffer(data(record.arguments[1]), _dtype(record.arguments[0]))[0]
    raise UnknownError


def members(record: Instance) -> list[Any]:
    """The items of a set or a deque, which older protocols pass as an argument."""
    return [*(record.arguments[0] if record.arguments else ()), *record.items]


def pairs(record: Instance) -> list[tuple[Any, Any]]:
    """The keys and values of a dict, which some classes are passed as an argument."""
    given = record.arguments[0] if record.arguments else None
    if type(given) is Instance:
        return given.pairs + record.pairs
    return [(key, item) for key, item in (given if type(given) is list else ())] + record.pairs


def attributes(record: Instance) -> dict[str, Any]:
    """The attributes of an instance whose state is a dict."""
    held = record.state.pairs if type(record.state) is Instance else ()
    return {name: item for name, item in held if type(name) is str}


def data(record: Any) -> bytes:
    """Bytes, in any of the ways in which they get pickled."""
    if type(record) is Instance and record.name == "builtins.bytearray" and record.arguments:
        record = record.arguments[0]
    if type(record) is Instance:
        record = record.arguments[0] if record.arguments else b""
    if type(record) is str:
        return record.encode("latin-1")
    if type(record) is not bytes:
        raise TypeError("bytes are expected")
    return record


def numpy_function(record: Instance) -> str | None:
    """The name of the function, if a record is one of NumPy's arrays or scalars."""
    found = _NUMPY.fullmatch(record.name)
    return found[1] if found else None


def array(record: Instance) -> dtypes.Array:
    """The NumPy array that a record stands for."""
    if numpy_function(record) == "_frombuffer":
        raw, dtype, shape, order = record.arguments[:4]
        if order not in ("C", "F"):
            raise UnknownError
    else:
        shape, dtype, is_fortran, raw = record.state[-4:]
        order = "F" if is_fortran else "C"
        if getattr(record.arguments[0], "name", None) != "numpy.ndarray":
            raise UnknownError
    element = _dtype(dtype)
    return np.frombuffer(data(raw), element).reshape(value(shape), order=order)


def _dtype(record: Instance) -> np.dtype[Any]:
    code, byte_order = record.arguments[0], record.state[1]
    if type(code) is not str or not re.fullmatch("[biufcSU][1-9][0-9]{0,5}", code):
        raise UnknownError
    dtype = np.dtype(code).newbyteorder(">" if byte_order == ">" else "<")
    if dtypes.name_of(dtype) is None:
        raise UnknownError
    return dtype
