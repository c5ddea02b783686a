"""The table of formats. Options, the command's choices and error texts all derive from it."""

import re
from collections.abc import Iterator
from importlib import import_module

from keepstep.formats import archives
from keepstep.formats.format import Format
from keepstep.runtime.errors import UnsupportedError

# Each module has a `FORMAT`. They are asked in this order, and imported when they are first asked.
MODULES = [
    "keepstep.formats.native.format",
    "keepstep.formats.foreign.tensorflow.format",
    "keepstep.formats.foreign.safetensors",
    "keepstep.formats.foreign.torch_save.format",
    "keepstep.formats.foreign.npz",
    "keepstep.formats.foreign.dcp",
    "keepstep.formats.foreign.orbax.format",
    "keepstep.formats.foreign.keras.format",
    "keepstep.formats.foreign.huggingface.format",
    "keepstep.formats.foreign.flax",
]
# Data sets come in files with these endings too.
ALSO_DATA = (".npz", ".bin", *archives.SUFFIXES)


def formats() -> Iterator[Format]:
    """Every format, keepstep's own first."""
    for module in MODULES:
        yield import_module(module).FORMAT


def writable_names() -> tuple[str, ...]:
    """The names of the formats that can be written."""
    return tuple(format.name for format in formats() if format.writable)


def writable(name: str) -> Format:
    """The format to write for a name that a user gave."""
    for format in formats():
        if format.name == name and format.writable:
            return format
    known = ", ".join(map(repr, writable_names()))
    raise UnsupportedError(f"Cannot write the format {name!r}. Use one of {known}.")


def keeping_runs() -> list[Format]:
    """The formats in which a manager can keep a run."""
    return [format for format in formats() if format.keeps_runs]


def titles(conjunction: str) -> str:
    """The formats that can be read, for a sentence: "keepstep, TensorFlow or .npz"."""
    *others, last = [format.title for format in formats() if format.title]
    return f"{', '.join(others)} {conjunction} {last}"


def suffix_pattern() -> re.Pattern[str]:
    """Finds the endings of a checkpoint's file name, such as `.pt` or `.tar.gz`."""
    suffixes = [s for format in formats() for s in (*format.suffixes, *format.other_suffixes)]
    suffixes += archives.SUFFIXES
    return re.compile(f"({'|'.join(map(re.escape, suffixes))})+\\Z")
