"""Writes a TensorFlow checkpoint: the data, the index that commits it, and then the state file."""

import contextlib
import os
from collections.abc import Mapping

import msgspec

from keepstep.formats import chunking, leases
from keepstep.formats.entries import RunEntry
from keepstep.formats.foreign.temp_files import DELETING, SAVING, TempFiles, claims
from keepstep.formats.foreign.tensorflow import (
    bundle_names,
    coding,
    element_types,
    index_table,
    messages,
    reader,
    run_listing,
    state_file,
)
from keepstep.formats.foreign.tensorflow.bundle_contents import BundleContents, Tensor
from keepstep.formats.foreign.tensorflow.embedded_manifest import EmbeddedManifest
from keepstep.formats.foreign.tensorflow.strings import Strings
from keepstep.formats.write_plan import WriteJob
from keepstep.manifest.payload import Payload
from keepstep.manifest.saved import size_of
from keepstep.manifest.schema import Body
from keepstep.runtime.errors import CorruptError, UnsupportedError
from keepstep.storage.progress_bar import ProgressListener
from keepstep.storage.store import Store, names_beginning


def write(files: TempFiles, job: WriteJob, body: Body, payloads: list[Payload]) -> None:
    """Write the data files and then the index. With `job.counted`, also store a `save_counter`."""
    bundle = BundleContents(body, payloads, job.head.save_counter if job.counted else None)
    embedded = EmbeddedManifest(job.head, bundle.keys, msgspec.Raw(msgspec.json.encode(body)))
    # The number of shards is part of the data files' names. Using a different number than the old
    # checkpoint keeps that checkpoint intact until its index is replaced.
    shards = 2 if _shards(job.store, job.path) == 1 else 1
    paths = [bundle_names.data(job.path, shard, shards) for shard in range(shards)]
    header = messages.Header(shards=shards, notes=msgspec.json.encode(embedded))
    header.version.producer = 1
    records = _write_data(files, paths[0], bundle.contents, job.progress)
    for path in paths[1:]:
        files.put(path, b"")
    files.put(
        job.path + bundle_names.INDEX,
        index_table.encode([(b"", header.SerializeToString()), *records]),
    )


def after_commit(files: TempFiles, job: WriteJob) -> None:
    """Remove the replaced data files. With `job.counted`, first update the state file."""
    if job.counted:
        folder, name = job.store.split(job.path)
        _relist(files, folder, state_file.Listed(name, job.head.time))
    with leases.warn_if_cleanup_fails(job.path):
        for path in sorted(set(data_files(job.store, job.path)) - set(files.paths)):
            job.store.delete(path)


def _write_data(
    temp_files: TempFiles,
    path: str,
    contents: Mapping[str, Tensor | Strings],
    progress: ProgressListener,
) -> list[tuple[bytes, bytes]]:
    """Write all tensors to one data file, and return the key and index record of each."""
    arrays = [tensor for tensor in contents.values() if isinstance(tensor, Tensor)]
    source = chunking.SequentialChunkReader([a.info for a in arrays], [a.payload for a in arrays])
    encoded = {
        k: element_types.encode(v.dtype, v.items) for k, v in contents.items() if type(v) is Strings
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
            entry = messages.Entry(
                dtype=element_types.CODES[dtype],
                shape=messages.shape(shape),
                offset=start,
                size=output.tell() - start,
                crc=coding.mask(checksum),
            )
            records.append((key.encode(), entry.SerializeToString()))
    return records


def _shards(store: Store, prefix: str) -> int:
    """Return how many data files the checkpoint at `prefix` has, or 0 if it cannot be read."""
    with contextlib.suppress(FileNotFoundError, CorruptError, UnsupportedError):
        return reader.read_header(store, prefix)[0]
    return 0


def data_files(store: Store, prefix: str) -> list[str]:
    """Return the paths of the data files with the given prefix."""
    folder, name = store.split(prefix)
    found = map(bundle_names.DATA.fullmatch, names_beginning(store, folder, f"{name}.data"))
    return [store.join(folder, match[0]) for match in found if match and match[1] == name]


def _relist(temp_files: TempFiles, folder: str, latest: state_file.Listed | None) -> None:
    """Remove deleted checkpoints from the state file, and add `latest` if it is given."""
    try:
        old = state_file.read(temp_files.store, folder)
    except CorruptError:
        old = state_file.StateFile([])
    beginning = os.path.commonprefix([one.name for one in old.listed])  # noqa: RUF071
    present = set(names_beginning(temp_files.store, folder, beginning) if old.listed else ())
    if latest is not None:
        present.discard(latest.name + bundle_names.INDEX)
    kept = [
        state_file.Listed(o.name, o.time)
        for o in old.listed
        if o.name + bundle_names.INDEX in present
    ]
    if listed := kept + ([latest] if latest else []):
        state_file.write(temp_files, folder, state_file.StateFile(listed, old.preserved))
    elif old.listed:  # Otherwise the file would name a latest checkpoint that appears to be lost.
        temp_files.store.delete(temp_files.store.join(folder, bundle_names.STATE))


def delete(store: Store, entry: RunEntry) -> bool:
    """Delete a checkpoint, starting with its index, and remove it from the state file.

    Returns `False` if another process is replacing the checkpoint, or has replaced it.
    """
    prefix, (folder, name) = entry.path, store.split(entry.path)
    with contextlib.closing(TempFiles(store, folder)) as temp_files:
        temp_files.begin()
        temp_files.claim(prefix, DELETING)
        writers = claims(store, prefix, SAVING, temp_files.save_id)
        if any(leases.may_be_held(store, *writer) for writer in writers.items()):
            return False
        now = run_listing.inspect(store, prefix)
        if now.is_checkpoint and now.save_id != entry.save_id:
            return False
        store.delete(prefix + bundle_names.INDEX)
        store.sync_folder(folder)
        pins = bundle_names.pins(names_beginning(store, folder, name)).get(name, ())
        for path in [*data_files(store, prefix), *(f"{prefix}.{pin}" for pin in pins)]:
            store.delete(path)
        _relist(temp_files, folder, None)
    return True
