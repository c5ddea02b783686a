"""Adapters for Python's immutable values."""

import base64
import contextlib
import functools
import struct
import zoneinfo
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from enum import Enum, Flag
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

from keepstep.graph.adapter import ValueAdapter
from keepstep.graph.registry import class_name
from keepstep.graph.values import is_json_value
from keepstep.manifest.paths import spell
from keepstep.manifest.schema import Atom, Key
from keepstep.runtime.errors import MismatchError, UnsupportedError

Encode = Callable[[object], Key]
FindClass = Callable[[str], object]

SCALAR_KINDS: dict[str, Callable[[str, list[Any]], object]] = {
    "int": lambda text, _: int(text, 16),
    "float": lambda text, _: struct.unpack(">d", bytes.fromhex(text))[0],
    "complex": lambda _, parts: complex(float(parts[0]), float(parts[1])),
    "str": lambda text, _: bytes.fromhex(text).decode("utf-8", "surrogatepass"),
    "bytes": lambda text, _: base64.b64decode(text, validate=True),
}
PATH_KINDS: dict[str, type[PurePath]] = {
    "path": Path,
    "posixpath": PurePosixPath,
    "windowspath": PureWindowsPath,
}
TIME_KINDS: dict[str, type[Any]] = {cls.__name__: cls for cls in (date, datetime, time, timedelta)}


class ScalarAdapter(ValueAdapter):
    """Handles numbers, strings and bytes. An instance of a subclass is saved as its plain value."""

    def encode(self, obj: bytes | complex | str | float, encode: Encode) -> Key:
        if isinstance(obj, bytes):
            return Atom("bytes", base64.b64encode(obj).decode())
        if isinstance(obj, complex):
            return Atom("complex", "", (encode(obj.real), encode(obj.imag)))
        if isinstance(obj, str):
            raw = str.encode(obj, "utf-8", "surrogatepass")
            try:
                return raw.decode()
            except UnicodeDecodeError:  # It has a lone surrogate, as an undecodable file name does.
                return Atom("str", raw.hex())
        number = float(obj) if isinstance(obj, float) else int(obj)
        if is_json_value(number):
            return number
        if isinstance(number, float):
            return Atom("float", struct.pack(">d", number).hex())
        return Atom("int", f"{number:x}")

    def decode(self, atom: Atom, parts: list[object], find_class: FindClass) -> object:
        return SCALAR_KINDS[atom.kind](atom.text, parts)


class FrozensetAdapter(ValueAdapter):
    """Handles frozen sets. The items are sorted, so that every process stores the same order."""

    def encode(self, obj: frozenset[object], encode: Encode) -> Key:
        return Atom("frozenset", "", tuple(sorted(map(encode, obj), key=spell)))

    def decode(self, atom: Atom, parts: list[object], find_class: FindClass) -> frozenset[object]:
        return frozenset(parts)


class PathAdapter(ValueAdapter):
    """Handles paths. A concrete `Path` is restored as a `Path` of the system that reads it."""

    def encode(self, obj: PurePath, encode: Encode) -> Key:
        kind = next(kind for kind, cls in PATH_KINDS.items() if isinstance(obj, cls))
        return Atom(kind, "", (encode(obj.as_posix()),))

    def decode(self, atom: Atom, parts: list[str], find_class: FindClass) -> PurePath:
        return PATH_KINDS[atom.kind](parts[0])


class TimeAdapter(ValueAdapter):
    """Handles dates, times and durations. A named time zone is restored if the system has it."""

    def encode(self, obj: date | time | timedelta, encode: Encode) -> Key:
        if isinstance(obj, timedelta):
            return Atom("timedelta", "", (obj.days, obj.seconds, obj.microseconds))
        zone = getattr(getattr(obj, "tzinfo", None), "key", None)
        parts = (obj.fold, zone) if isinstance(obj, datetime | time) else ()
        return Atom(type(obj).__name__, obj.isoformat(), parts)

    def decode(self, atom: Atom, parts: list[Any], find_class: FindClass) -> object:
        if atom.kind == "timedelta":
            return timedelta(*parts)
        value = TIME_KINDS[atom.kind].fromisoformat(atom.text)
        if atom.kind == "date":
            return value
        fold, zone = parts
        # `ZoneInfo` opens a file by the zone's name, so only known names are passed to it.
        if zone is not None and zone in _zones():
            value = value.replace(tzinfo=zoneinfo.ZoneInfo(zone))
        return value.replace(fold=fold)


@functools.cache
def _zones() -> set[str]:
    return zoneinfo.available_timezones()


class EnumAdapter(ValueAdapter):
    """Handles enum members by name. If the class is unknown, a restore returns the value."""

    def encode(self, obj: Enum, encode: Encode) -> Key:
        name = obj.name or str(obj.value)
        value = encode(name)
        with contextlib.suppress(UnsupportedError):
            value = encode(obj.value)
        parts = (class_name(type(obj)), encode(name), value)
        return Atom("enum", f"{type(obj).__name__}.{ascii(name)[1:-1]}", parts)

    def decode(self, atom: Atom, parts: list[Any], find_class: FindClass) -> object:
        saved_class, name, value = parts
        cls = find_class(str(saved_class))
        if not (isinstance(cls, type) and issubclass(cls, Enum)):
            return value
        if name in cls.__members__:
            return cls.__members__[name]
        if issubclass(cls, Flag):
            with contextlib.suppress(ValueError):
                return cls(value)
        raise MismatchError(
            f"The checkpoint holds {atom.text}, and {cls.__name__} has no member called {name}. "
            "Nothing has changed. Add that name to the enum, as an alias if it was renamed."
        )
