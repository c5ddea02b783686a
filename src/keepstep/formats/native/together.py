"""Writing a checkpoint from several ranks: each its own files, and rank 0 the manifest."""

import errno
import time
from typing import Any

import msgspec

from keepstep.formats.native import names, writer
from keepstep.formats.native.commit import Commit
from keepstep.formats.native.incremental import Baseline
from keepstep.formats.native.sharing import Share
from keepstep.manifest import codec
from keepstep.manifest.saved import size_of
from keepstep.manifest.schema import Head, TableFile
from keepstep.ranks.rendezvous import Answer, Rendezvous
from keepstep.storage.progress import ProgressListener
from keepstep.storage.store import Store, write_whole

# A network file system may take a moment to show what another host has made.
_LOOKS, _BETWEEN_LOOKS = 10, 0.3


def write(
    rendezvous: Rendezvous,
    store: Store,
    path: str,
    share: Share,
    head: Head,
    progress: ProgressListener,
    baseline: Baseline | None,
) -> None:
    """As `writer.write`. The manifest appears only when every rank's files are durable."""
    commits: list[Commit] = []

    def begin() -> tuple[str, str | None]:
        commits.append(Commit(store, path))
        previous = baseline and baseline.path
        return commits[0].save_id, store.split(previous)[1] if previous else None

    def publish(messages: list[Any]) -> Answer:
        body, files = share.body, []
        for table, graph, data in messages:
            body.more_tables += [TableFile(*table)] if table else []
            body.ranks.append(graph and TableFile(*graph))
            files += [*data, *(entry[0] for entry in (table, graph) if entry)]
        head.data_size = sum(map(size_of, body.arrays))
        commits[0].publish(codec.encode(head, body), files)
        return Answer()

    try:
        with rendezvous.sharing_errors():
            head.save_id, previous = rendezvous.decide("beginning a save", begin)
            if rendezvous.rank:
                _check_shared(store, path, head.save_id)
            if baseline is not None:
                baseline.store = store
                baseline.path = previous and store.join(store.split(path)[0], previous)
            mine = _write_own(store, path, share, head.save_id, rendezvous.rank, progress, baseline)
            rendezvous.round("committing a save", mine, publish)
    finally:
        for commit in commits:
            # Files that others are still writing must not come to lie there without a marker.
            (commit.abandon if rendezvous.scattered else commit.finish)()
    if baseline is not None:
        baseline.trust(head.save_id)


def _check_shared(store: Store, path: str, save_id: str) -> None:
    for _ in range(_LOOKS):
        if store.exists(store.join(path, names.marker(save_id))):
            return
        time.sleep(_BETWEEN_LOOKS)
    raise OSError(
        errno.EXDEV,
        "This rank does not see the folder that rank 0 is saving to. Give all ranks one path. For "
        "hosts that share no disk, pass options=CheckpointOptions(io_device='/job:localhost'), and "
        "to save each rank by itself, CheckpointOptions(local=True)",
        path,
    )


def _write_own(
    store: Store,
    path: str,
    share: Share,
    save_id: str,
    rank: int,
    progress: ProgressListener,
    baseline: Baseline | None,
) -> tuple[Any, Any, list[str]]:
    """Write a rank's files. Gives the entries for its table and its graph, and the other names."""

    def put(name: str, data: bytes) -> tuple[str, int, str]:
        write_whole(store, store.join(path, name), data)
        return name, len(data), codec.checksum(data)

    table_entry, data = None, []
    if share.draft.sizes or rank == 0:
        table = writer.write_data(store, path, share.draft, save_id, rank, progress, baseline)
        table_entry = put(names.table(save_id, rank), msgspec.json.encode(table))
        data = [file.name for file in table.files]
    graph_entry = share.graph and put(names.graph(save_id, rank), share.graph)
    store.sync_folder(path)
    return table_entry, graph_entry, data
