"""Storing a snapshot as an ordinary checkpoint, which provides atomic commits and checksums."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import msgspec
import numpy as np

from keepstep.checkpoint import functional
from keepstep.checkpoint.reader import load_checkpoint
from keepstep.formats.native.kept_permissions import KeptPermissions
from keepstep.options import CheckpointOptions, alone
from keepstep.runtime.errors import CorruptError, NotFoundError, UnsupportedError
from keepstep.snapshots.description import CALL, VERSION, Description, Program
from keepstep.storage.locate import Location, locate
from keepstep.storage.store import write_out

_DESCRIPTION = "description.json"
# The kind of array to read each framework's weights as.
_READ_AS = {"torch": "torch", "jax": "numpy", "tensorflow": "numpy"}


def write(
    path: Location,
    program: Program,
    values: Mapping[str, object],
    options: CheckpointOptions | None,
) -> str:
    """Save a program with these weights, and return the absolute path once it is durable."""
    if options is not None and options.format != "keepstep":
        raise UnsupportedError(f"A snapshot cannot be written in the format {options.format!r}.")
    description = program.description
    files = {_DESCRIPTION: msgspec.json.encode(description), **program.files}
    tree = {
        "weights": {weight.names[0]: values[weight.names[0]] for weight in description.weights},
        "program": {name: np.frombuffer(data, np.uint8) for name, data in files.items()},
    }
    metadata = {"snapshot": description.version, "framework": description.framework}
    return functional.save(path, tree, metadata=metadata, options=alone(options))


def write_extra_files(
    path: str, files: Iterable[tuple[str, bytes]], options: CheckpointOptions | None
) -> None:
    """Add files, given as relative paths and bytes, to the snapshot's folder at `path`.

    All of them are written under temporary names before any old file is replaced.
    """
    store, path = locate(path, options, is_written=True)
    store = store.with_permissions(KeptPermissions.of(store, path).data)
    written = []
    with ExitStack() as stack:
        for relative, data in files:
            folder, (*folders, name) = path, relative.split("/")
            stack.enter_context(store.writable(folder))
            for below in folders:
                store.make_folder(folder := store.join(folder, below))
                stack.enter_context(store.writable(folder))
            store.delete(hidden := store.join(folder, f"{name}.new"))
            file = store.replacement(store.join(folder, name), hidden)
            stack.callback(file.discard)
            write_out(file.create(len(data)), data)
            written.append((folder, file))
        for _, file in written:
            file.publish()
    for folder in dict.fromkeys(folder for folder, _ in written):
        store.sync_folder(folder)


def framework_of(path: Location, options: CheckpointOptions | None) -> str:
    """Return the framework of the snapshot at a path. Only the manifest is read."""
    with load_checkpoint(path, options=options) as reader:
        metadata, where = reader.metadata, reader.path
    store, asked = locate(path, options)
    # A folder of snapshots would resolve to the one saved last, which may be the wrong network.
    if store.split(where)[0] == asked:
        raise NotFoundError(f"{asked} is no snapshot itself. Name one in it, such as {where}.")
    version, framework = metadata.get("snapshot"), metadata.get("framework")
    if type(version) is not int:
        raise NotFoundError(
            f"{where} is a checkpoint, and no snapshot. Restore it into the network's own "
            "classes, or read it with keepstep.load."
        )
    if version > VERSION or framework not in tuple(_READ_AS):
        raise UnsupportedError(
            f"{where} is a {framework} snapshot of version {version}, and this keepstep reads up "
            f"to version {VERSION}. Upgrade keepstep."
        )
    return str(framework)


def read(
    path: Location, framework: str, options: CheckpointOptions | None
) -> tuple[Program, dict[str, Any]]:
    """Load a snapshot's program, and its weights by name. Both come from the same save."""
    tree = functional.load(path, framework=_READ_AS[framework], options=alone(options))
    try:
        files = {name: np.asarray(data).tobytes() for name, data in tree["program"].items()}
        description = msgspec.json.decode(files.pop(_DESCRIPTION), type=Description)
        values = {w.names[0]: tree["weights"][w.names[0]] for w in description.weights}
        if (description.version, description.framework) != (VERSION, framework):
            raise ValueError("it is not of the kind that its manifest says")
        if not any((m.name, m.mode) == (CALL, description.mode) for m in description.methods):
            raise ValueError("it cannot be called")
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise malformed(path, error) from error
    return Program(description, files), values


def malformed(path: Location, error: Exception) -> CorruptError:
    """Return the error for a snapshot with valid checksums but invalid contents."""
    return CorruptError(f"The snapshot at {path} is malformed ({error!r}). Save it again.")
