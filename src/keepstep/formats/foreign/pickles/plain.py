"""Converts a pickle's records to immutable Python values and NumPy arrays.

A *record* is any value that `parsing.Parser` returns. For a malformed record, each function raises
`TypeError`, `ValueError` or `LookupError`.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from keepstep.formats.foreign.pickles.parsing import FROZENSET, Instance
from keepstep.manifest import dtypes

# Tuples and frozen sets are expanded in full, so these limits reject one that would blow up by
# referring to the same parts repeatedly.
_MOST_PARTS, _DEEPEST = 10_000, 20
_NUMPY = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(_reconstruct|scalar|_frombuffer)")
_PATHS: dict[str, Callable[..., object]] = {
    "PosixPath": Path,
    "PurePosixPath": PurePosixPath,
    "WindowsPath": PureWindowsPath,
    "PureWindowsPath": PureWindowsPath,
}


class UnknownError(Exception):
    """A record is of a kind that keepstep does not support."""


def value(record: object) -> Any:
    """Return the immutable value that a record represents, or raise `UnknownError`."""
    return _value(record, iter(range(_MOST_PARTS)), 0)


def _value(record: object, budget: Iterator[int], depth: int) -> Any:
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
    """Return the items of a set or a deque. Older protocols pass them as an argument."""
    return [*(record.arguments[0] if record.arguments else ()), *record.items]


def pairs(record: Instance) -> list[tuple[Any, Any]]:
    """Return the keys and values of a dict. Some dict classes pass them as an argument."""
    given = record.arguments[0] if record.arguments else None
    if type(given) is Instance:
        return given.pairs + record.pairs
    return [(key, item) for key, item in (given if type(given) is list else ())] + record.pairs


def attributes(record: Instance) -> dict[str, Any]:
    """Return the attributes of an instance whose state is a dict."""
    held = record.state.pairs if type(record.state) is Instance else ()
    return {name: item for name, item in held if type(name) is str}


def data(record: object) -> bytes:
    """Decode a record of bytes, in any of the forms in which bytes are pickled."""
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
    """Return the name of the NumPy function that rebuilds a record, if it is an array or scalar."""
    found = _NUMPY.fullmatch(record.name)
    return found[1] if found else None


def array(record: Instance) -> dtypes.Array:
    """Return the NumPy array that a record represents."""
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
