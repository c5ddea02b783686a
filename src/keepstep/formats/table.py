"""The registry of formats. Options, CLI choices and error messages are all derived from it."""

import re
from collections.abc import Iterator
from importlib import import_module

from keepstep.formats import compressed_files
from keepstep.formats.format import Format
from keepstep.runtime.errors import UnsupportedError

# Each module defines a `FORMAT`. The formats are tried in this order, and each module is imported
# on first use.
MODULES = [
    "keepstep.formats.native.format",
    "keepstep.formats.foreign.tensorflow.format",
    "keepstep.formats.foreign.safetensors",
    "keepstep.formats.foreign.torch_save.format",
    "keepstep.formats.foreign.npz",
    "keepstep.formats.foreign.dcp",
    "keepstep.formats.foreign.deepspeed.format",
    "keepstep.formats.foreign.orbax.format",
    "keepstep.formats.foreign.keras.format",
    "keepstep.formats.foreign.huggingface.format",
    "keepstep.formats.foreign.flax",
]
# Datasets also use these suffixes.
ALSO_DATA = (".npz", ".bin", *compressed_files.SUFFIXES)


def formats() -> Iterator[Format]:
    """Yield every format, starting with keepstep's native format."""
    for module in MODULES:
        yield import_module(module).FORMAT


def writable_names() -> tuple[str, ...]:
    """Return the names of the formats that can be written."""
    return tuple(format.name for format in formats() if format.writable)


def writable(name: str) -> Format:
    """Return the writable format with this name. Raises `UnsupportedError` if there is none."""
    for format in formats():
        if format.name == name and format.writable:
            return format
    known = ", ".join(map(repr, writable_names()))
    raise UnsupportedError(f"Cannot write the format {name!r}. Use one of {known}.")


def keeping_runs() -> list[Format]:
    """Return the formats in which a manager can store a run."""
    return [format for format in formats() if format.keeps_runs]


def titles(conjunction: str) -> str:
    """List the readable formats for use in a sentence, as in "keepstep, TensorFlow or .npz"."""
    *others, last = [format.title for format in formats() if format.title]
    return f"{', '.join(others)} {conjunction} {last}"


def suffix_pattern() -> re.Pattern[str]:
    """Return a pattern that matches a checkpoint file's suffixes, such as `.pt` or `.tar.gz`."""
    suffixes = [s for format in formats() for s in (*format.suffixes, *format.other_suffixes)]
    suffixes += compressed_files.SUFFIXES
    return re.compile(f"({'|'.join(map(re.escape, suffixes))})+\\Z")
