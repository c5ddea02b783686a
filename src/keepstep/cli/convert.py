"""`keepstep convert` and `keepstep average`: a new checkpoint from others."""

import errno
import os
from contextlib import ExitStack, closing
from typing import NamedTuple

from keepstep.checkpoint import restoring
from keepstep.checkpoint.saving import Request
from keepstep.cli import terminal
from keepstep.cli.terminal import CommandResult
from keepstep.convert import converting
from keepstep.convert.reshaping import Reshaped
from keepstep.errors import UnsupportedError, listed, warn
from keepstep.formats.foreign.tensorflow.names import INDEX
from keepstep.manifest import dtypes
from keepstep.manifest.saved import size_of
from keepstep.options import CheckpointOptions
from keepstep.storage.locate import locate
from keepstep.storage.store import Store

_BY_ENDING = {".safetensors": "safetensors", ".pt": "torch", ".pth": "torch", ".bin": "torch"}
_IN_A_FOLDER = {
    "safetensors": "model.safetensors",
    "torch": "pytorch_model.bin",
    "tensorflow": "ckpt",
}
_NICKNAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


class Job(NamedTuple):
    """What to write, as it was typed."""

    target: str
    format: str | None
    select: str
    renames: list[str]
    cast: str | None
    force: bool


def run(sources: list[str], job: Job) -> CommandResult:
    """Write the mean of the sources, which for one source is that one."""
    target, format, select, renames, cast, force = job
    ending = os.path.splitext(target)[1].lower()
    if format is None and ending == ".npz":
        raise UnsupportedError("keepstep reads .npz, and does not write it. Use .safetensors.")
    options = CheckpointOptions(format or _BY_ENDING.get(ending, "keepstep"))
    moves, dtype = list(map(_move, renames)), cast and _floating(cast)
    store, path = _place(target, options, force)
    with ExitStack() as stack:
        opened = [stack.enter_context(closing(restoring.open_stored(s))) for s in sources]
        inputs = [Reshaped(stored, select) for stored in opened]
        for one in inputs:
            for old, new in moves:
                one.rename(old, new)
        body, left_out = converting.write(inputs, Request(store, path, options), dtype)
    if left_out:
        warn(f"Left out, since {options.format} cannot hold them: {listed(left_out)}.")
    size = sum(map(size_of, body.arrays))
    what = f"{options.format}, {terminal.counted(len(body.arrays), 'array')}, {terminal.size(size)}"
    data = {
        "sources": [stored.path for stored in opened],
        "path": path,
        "format": options.format,
        "arrays": len(body.arrays),
        "size": size,
        "left_out": left_out,
    }
    return CommandResult([terminal.paint(f"Wrote {terminal.short_path(path)}: {what}")], data)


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


def _place(target: str, options: CheckpointOptions, force: bool) -> tuple[Store, str]:
    store, path = locate(target, options)
    try:
        entries: list[str] | None = store.names(path)
    except (FileNotFoundError, NotADirectoryError):
        entries = None
    if options.format != "keepstep" and (entries is not None or target.endswith(("/", os.sep))):
        path, entries = store.join(path, _IN_A_FOLDER[options.format]), None
    if not force and (
        entries or (entries is None and store.exists(path)) or store.exists(path + INDEX)
    ):
        raise FileExistsError(errno.EEXIST, "It exists. Pass --force to replace it", path)
    return store, path
