"""Python's immutable values."""

import base64
import contextlib
import functools
import struct
import zoneinfo
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from enum import Enum, Flag
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from keepstep.graph.adapter import ValueAdapter
from keepstep.graph.registry import class_name
from keepstep.graph.values import stands_as_is
from keepstep.manifest.paths import spell
from keepstep.manifest.schema import Atom, Key
from keepstep.runtime.errors import MismatchError, UnsupportedError

Encode = Callable[[Any], Key]
FindClass = Callable[[str], Any]

SCALAR_KINDS: dict[str, Callable[[str, list[Any]], Any]] = {
    "int": lambda text, _: int(text, 16),
    "float": lambda text, _: struct.unpack(">d", bytes.fromhex(text))[0],
    "complex": lambda _, parts: complex(float(parts[0]), float(parts[1])),
    "str": lambda text, _: bytes.fromhex(text).decode("utf-8", "surrogatepass"),
    "bytes": lambda text, _: base64.b64decode(text, validate=True),
}
PATH_KINDS = {"path": Path, "posixpath": PurePosixPath, "windowspath": PureWindowsPath}
TIME_KINDS: dict[str, Any] = {cls.__name__: cls for cls in (date, datetime, time, timedelta)}


class ScalarAdapter(ValueAdapter):
    """Numbers, strings and bytes. An instance of a subclass is saved as its plain value."""

    def encode(self, obj: Any, encode: Encode) -> Key:
        if isinstance(obj, bytes):
            return Atom("bytes", base64.b64encode(obj).decode())
        if isinstance(obj, complex):
            return Atom("complex", "", (encode(obj.real), encode(obj.imag)))
        if isinstance(obj, str):
            raw = str.encode(obj, "utf-8", "surrogatepass")
            try:
                return raw.decode()
            except UnicodeDecodeError:  # A lone surrogate, as in an undecodable file name.
                return Atom("str", raw.hex())
        number = float(obj) if isinstance(obj, float) else int(obj)
        if stands_as_is(number):
            return number
        if isinstance(number, float):
            return Atom("float", struct.pack(">d", number).hex())
        return Atom("int", f"{number:x}")

    def decode(self, atom: Atom, parts: list[Any], find_class: FindClass) -> Any:
        return SCALAR_KINDS[atom.kind](atom.text, parts)


class FrozensetAdapter(ValueAdapter):
    """Frozen sets, in an order that does not depend on the process."""

    def encode(self, obj: Any, encode: Encode) -> Key:
        return Atom("frozenset", "", tuple(sorted(map(encode, obj), key=spell)))

    def decode(self, atom: Atom, parts: list[Any], find_class: FindClass) -> Any:
        return frozenset(parts)


class PathAdapter(ValueAdapter):
    """Paths. A concrete one comes back as a path of the system that reads it."""

    def encode(self, obj: Any, encode: Encode) -> Key:
        kind = next(kind for kind, cls in PATH_KINDS.items() if isinstance(obj, cls))
        return Atom(kind, "", (encode(obj.as_posix()),))

    def decode(self, atom: Atom, parts: list[Any], find_class: FindClass) -> Any:
        return PATH_KINDS[atom.kind](parts[0])


class TimeAdapter(ValueAdapter):
    """Dates, times and durations. A named time zone is kept where the reading system has it."""

    def encode(self, obj: Any, encode: Encode) -> Key:
        if isinstance(obj, timedelta):
            return Atom("timedelta", "", (obj.days, obj.seconds, obj.microseconds))
        zone = getattr(getattr(obj, "tzinfo", None), "key", None)
        parts = () if type(obj) is date else (obj.fold, zone)
        return Atom(type(obj).__name__, obj.isoformat(), parts)

    def decode(self, atom: Atom, parts: list[Any], find_class: FindClass) -> Any:
        if atom.kind == "timedelta":
            return timedelta(*parts)
        value = TIME_KINDS[atom.kind].fromisoformat(atom.text)
        if atom.kind == "date":
            return value
        fold, zone = parts
        # Only a listed zone is looked up, since that opens a file by its name.
        if zone is not None and zone in _zones():
            value = value.replace(tzinfo=zoneinfo.ZoneInfo(zone))
        return value.replace(fold=fold)


@functools.cache
def _zones() -> set[str]:
    return zoneinfo.available_timezones()


class EnumAdapter(ValueAdapter):
    """Members of enums, found again by name. Without their class they give their value."""

    def encode(self, obj: Any, encode: Encode) -> Key:
        name = obj.name or str(obj.value)
        value = encode(name)
        with contextlib.suppress(UnsupportedError):
            value = encode(obj.value)
        parts = (class_name(type(obj)), encode(name), value)
        return Atom("enum", f"{type(obj).__name__}.{ascii(name)[1:-1]}", parts)

    def decode(self, atom: Atom, parts: list[Any], find_class: FindClass) -> Any:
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
