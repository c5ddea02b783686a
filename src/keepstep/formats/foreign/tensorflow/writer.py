"""Writing a checkpoint: the data, then the index that commits it, then the folder's state file."""

import contextlib
from collections.abc import Mapping
from typing import Any

import msgspec

from keepstep.errors import CorruptError, UnsupportedError
from keepstep.formats import parts
from keepstep.formats.foreign.streams import TempFiles
from keepstep.formats.foreign.tensorflow import (
    coding,
    messages,
    names,
    reader,
    state,
    table,
    tensors,
)
from keepstep.formats.foreign.tensorflow.layout import Layout, Tensor
from keepstep.formats.foreign.tensorflow.notes import Notes
from keepstep.formats.foreign.tensorflow.strings import Strings
from keepstep.formats.native import commit
from keepstep.manifest.payload import Payload
from keepstep.manifest.saved import size_of
from keepstep.manifest.schema import Body, Head
from keepstep.storage.progress import ProgressListener
from keepstep.storage.store import Store


def write(
    temp_files: TempFiles,
    prefix: str,
    head: Head,
    body: Body,
    payloads: list[Payload],
    counted: bool,
    progress: ProgressListener,
) -> None:
    """Write a graph in place of any checkpoint with that prefix.

    One that is `counted` has a `save_counter`, and becomes the latest in the state file.
    """
    layout = Layout(body, payloads, head.save_counter if counted else None)
    contents = layout.contents
    notes = Notes(head, layout.keys, msgspec.Raw(msgspec.json.encode(body)))
    store, old = temp_files.store, _data_files(temp_files.store, prefix)
    # The count is in the data files' names. With another one, the old checkpoint stays whole
    # until its index is replaced.
    shards = 2 if _shards(store, prefix) == 1 else 1
    paths = [names.data(prefix, shard, shards) for shard in range(shards)]
    header = messages.Header(shards=shards, notes=msgspec.json.encode(notes))
    header.version.producer = 1
    records = [
        (b"", header.SerializeToString()),
        *_write_data(temp_files, paths[0], contents, progress),
    ]
    index = table.encode(records)
    for path, data in (*((path, b"") for path in paths[1:]), (prefix + names.INDEX, index)):
        with temp_files.output(path, len(data)) as output:
            output.write(data)
    temp_files.publish(*paths)
    temp_files.publish(prefix + names.INDEX)
    if counted:
        folder, name = store.split(prefix)
        _relist(temp_files, folder, state.Listed(name, head.time))
    with commit.litter_warning(prefix):
        for path in sorted(set(old) - set(paths)):
            store.delete(path)


def _write_data(
    temp_files: TempFiles,
    path: str,
    contents: Mapping[str, Tensor | Strings],
    progress: ProgressListener,
) -> list[tuple[bytes, bytes]]:
    arrays = [tensor for tensor in contents.values() if isinstance(tensor, Tensor)]
    source = parts.InOrder([a.info for a in arrays], [a.payload for a in arrays])
    encoded = {
        k: tensors.encode(v.dtype, v.items) for k, v in contents.items() if type(v) is Strings
    }
    size = sum(size_of(a.info) for a in arrays) + sum(len(data) for data, _ in encoded.values())
    records, numbers = [], iter(range(len(arrays)))
    with temp_files.output(path, size, progress) as output:
        for key, tensor in contents.items():
            start, checksum = output.tell(), 0
            if isinstance(tensor, Strings):
                dtype, shape, (data, checksum) = tensor.dtype, tensor.shape, encoded[key]
                output.write(data)
            else:
                dtype, shape = tensor.info.dtype, tensor.info.shape
                for chunk in source.chunks(next(numbers)):
                    checksum = coding.crc(chunk, checksum)
                    output.write(chunk)
            entry: Any = messages.Entry(
                dtype=tensors.CODES[dtype],
                shape=messages.shape(shape),
                offset=start,
                size=output.tell() - start,
                crc=coding.mask(checksum),
            )
            records.append((key.encode(), entry.SerializeToString()))
    return records


def _shards(store: Store, prefix: str) -> int:
    with contextlib.suppress(FileNotFoundError, CorruptError, UnsupportedError):
        return reader.read_header(store, prefix)[0]
    return 0


def _data_files(store: Store, prefix: str) -> list[str]:
    folder, name = store.split(prefix)
    found = map(names.DATA.fullmatch, store.names(folder))
    return [store.join(folder, match[0]) for match in found if match and match[1] == name]


def _relist(temp_files: TempFiles, folder: str, latest: state.Listed | None) -> None:
    """Drop from the state file the checkpoints that are gone, and perhaps name a new latest."""
    present = set(temp_files.store.names(folder))
    try:
        old = state.read(temp_files.store, folder)
    except CorruptError:
        old = state.StateFile([])
    if latest is not None:
        present.discard(latest.name + names.INDEX)
    kept = [state.Listed(o.name, o.time) for o in old.listed if o.name + names.INDEX in present]
    if listed := kept + ([latest] if latest else []):
        state.write(temp_files, folder, state.StateFile(listed, old.preserved))


def delete(store: Store, prefix: str) -> None:
    """Remove a checkpoint, its index first, and take it off the state file."""
    folder = store.split(prefix)[0]
    store.delete(prefix + names.INDEX)
    store.sync_folder(folder)
    for path in _data_files(store, prefix):
        store.delete(path)
    with (temp_files := TempFiles(store, folder)).held():
        _relist(temp_files, folder, None)
