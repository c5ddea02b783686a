"""`keepstep convert` and `keepstep average`: writing a new checkpoint from existing ones."""

import errno
import os
from contextlib import ExitStack, closing
from typing import NamedTuple

from keepstep import CheckpointOptions, UnsupportedError
from keepstep.cli import terminal
from keepstep.cli.terminal import CommandResult
from keepstep.convert.converting import write_mean
from keepstep.convert.reshaping import Reshaped
from keepstep.formats import detect
from keepstep.formats import table as format_table
from keepstep.formats.entries import NATIVE
from keepstep.formats.format import Format
from keepstep.manifest import dtypes
from keepstep.manifest.saved import size_of
from keepstep.restoring.opening import open_stored
from keepstep.runtime.errors import listed
from keepstep.runtime.log import byte_count
from keepstep.runtime.warnings import warn
from keepstep.storage.locate import locate
from keepstep.storage.urls import without_secrets

_NICKNAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


class Job(NamedTuple):
    """The command-line arguments that describe the output."""

    target: str
    format: str | None
    select: str
    renames: list[str]
    cast: str | None
    force: bool


def run(sources: list[str], job: Job) -> CommandResult:
    """Write the mean of the sources. With a single source, that is a conversion."""
    target, format, select, renames, cast, force = job
    chosen = format_table.writable(format) if format else _by_ending(without_secrets(target))
    options = CheckpointOptions(chosen.name)
    moves, dtype = list(map(_move, renames)), cast and _floating(cast)
    path = _place(target, chosen, force)
    with ExitStack() as stack:
        opened = [stack.enter_context(closing(open_stored(s, select=select))) for s in sources]
        inputs = [Reshaped(stored, select) for stored in opened]
        for one in inputs:
            for old, new in moves:
                one.rename(old, new)
        body, left_out = write_mean(inputs, path, options, dtype)
    if not select and (others := opened[-1].other_parts) and opened[-1].open_whole:
        warn(
            "left-out",
            f"Only the weights were written, and not {listed(others)}. For all, add --select .",
        )
    if left_out:
        message = f"Left out, since {options.format} cannot hold them: {listed(left_out)}."
        warn("left-out", message, paths=left_out)
    size = sum(map(size_of, body.arrays))
    what = f"{options.format}, {terminal.counted(len(body.arrays), 'array')}, {byte_count(size)}"
    data = {
        "sources": [stored.path for stored in opened],
        "path": path,
        "format": options.format,
        "arrays": len(body.arrays),
        "size": size,
        "left_out": left_out,
    }
    return CommandResult([terminal.paint(f"Wrote {terminal.short_path(path)}: {what}")], data)


def _by_ending(target: str) -> Format:
    ending = os.path.splitext(target)[1].lower()
    for format in format_table.formats():
        if ending in format.suffixes:
            if format.writable:
                return format
            usable = [f.suffixes[0] for f in format_table.formats() if f.writable and f.suffixes]
            raise UnsupportedError(
                f"keepstep reads {ending}, and does not write it. Use {' or '.join(usable)}."
            )
    return format_table.writable(NATIVE)


def _move(rename: str) -> tuple[str, str]:
    old, equals, new = rename.partition("=")
    if not equals:
        raise UnsupportedError(f"--rename takes OLD=NEW, such as encoder=body, not {rename!r}.")
    return old, new


def _floating(name: str) -> str:
    dtype = _NICKNAMES.get(name.lower(), name.lower().removeprefix("torch."))
    if not ((found := dtypes.find(dtype)) and found.floating):
        raise UnsupportedError(
            f"--cast takes a floating-point type such as bfloat16, not {name!r}."
        )
    return dtype


def _place(target: str, format: Format, force: bool) -> str:
    """Return the absolute output path. Raises an error if it exists and `force` is false."""
    store, path = locate(target)
    try:
        entries: list[str] | None = store.names(path)
    except (FileNotFoundError, NotADirectoryError):
        entries = None
    is_folder = entries is not None or without_secrets(target).endswith(("/", os.sep))
    if format.default_name and is_folder:
        path, entries = store.join(path, format.default_name), None
    if force:
        return path
    occupied = store.exists(path) if entries is None else bool(entries)
    if occupied or detect.by_path(store, path):
        raise FileExistsError(errno.EEXIST, "It exists. Pass --force to replace it", path)
    return path
