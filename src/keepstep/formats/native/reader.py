"""Opens a native checkpoint: its manifest, and the files that the manifest lists."""

from collections.abc import Container
from contextlib import ExitStack, closing
from functools import partial

from msgspec import structs

from keepstep.formats import diagnose, leases
from keepstep.formats.native import names
from keepstep.formats.native.indexed_checkpoint import IndexedCheckpoint
from keepstep.formats.open_checkpoint import OpenCheckpoint, OpenFile
from keepstep.manifest import codec, validate
from keepstep.manifest.schema import MAX_MANIFEST_BYTES, Body, ChunkTable, DataFile, Head, TableFile
from keepstep.runtime.errors import CorruptError, NotFoundError, UnsupportedError
from keepstep.storage import thread_pool
from keepstep.storage.remote import LazyFile
from keepstep.storage.store import ATTEMPTS, DeletedFileError, ReadFile, Store, read_range

# If a checkpoint has more files than this, each is opened only when it is first read.
_MOST_OPEN, _MOST_OPEN_TO_LINK = 128, 16


def read_head(store: Store, folder: str) -> Head:
    """Read only the header of a folder's manifest."""
    path = store.join(folder, names.MANIFEST)
    try:
        with closing(store.open(path)) as file:
            opening = read_range(file, 0, min(file.size, codec.OPENING_SIZE))
            if opening and (cause := diagnose.describe_wrong_content(opening)):
                raise CorruptError(cause)
            end = codec.head_end(opening, min(file.size, MAX_MANIFEST_BYTES))
            head = codec.decode_head(read_range(file, 0, end), file.size)
        if not leases.is_id(head.save_id):
            raise CorruptError("its save id is malformed")
    except (CorruptError, UnsupportedError, EOFError, IsADirectoryError) as error:
        raise _error_for(path, error) from None
    return head


def open_checkpoint(store: Store, path: str) -> OpenCheckpoint:
    """Read and validate the manifest, and open the files that belong to the same save."""
    for _ in range(ATTEMPTS):
        _, head, body = read_manifest(store, path)
        try:
            stored = _open_files(store, path, head, body)
        except CorruptError:
            if not _replaced(store, path, head):
                _refuse_part(store, path, head)
                raise
        else:
            if all(source.file for source in stored.sources):
                return stored
            with ExitStack() as stack:
                stack.callback(stored.close)
                if not _replaced(store, path, head):
                    _refuse_part(store, path, head)
                    stack.pop_all()
                    return stored
    raise NotFoundError(f"{path} is overwritten faster than it can be opened. Try again.")


def files_of_ranks(body: Body) -> list[str]:
    """Return the names of the per-rank chunk tables and graphs that a manifest refers to."""
    return [entry.name for entry in (*body.more_tables, *body.ranks) if entry is not None]


def open_part(
    store: Store,
    path: str,
    head: Head,
    body: Body,
    chosen: Container[str],
    *,
    to_link: bool = False,
) -> OpenCheckpoint:
    """Open only the `chosen` chunk tables and graphs of a checkpoint, with their data files.

    Choosing the manifest's name selects the chunk table that is stored in the manifest. Arrays in
    the result may be missing some of their chunks. With `to_link`, the files need not stay readable
    if the checkpoint is pruned, so fewer are opened at once.
    """
    tables = [entry for entry in body.more_tables if entry.name in chosen]
    graphs = [entry for entry in body.ranks if entry is not None and entry.name in chosen]
    table = body.table if names.MANIFEST in chosen else ChunkTable([], [])
    # Listing the tables together with the graphs makes them part of `sources` too.
    body = structs.replace(body, table=table, more_tables=tables, ranks=[*graphs, *tables])
    return _open_files(store, path, head, body, whole=False, to_link=to_link)


def _refuse_part(store: Store, path: str, head: Head) -> None:
    """Raise `UnsupportedError` if the folder holds only some hosts' part of a checkpoint."""
    own = names.by_save(store.names(path)).get(head.save_id, [])
    if names.lacks_parts(names.parts_in(own)):
        raise UnsupportedError(
            f"{path} is one disk's part of a checkpoint that lies on several disks. Restore it "
            "through a manager with mirror= on all ranks, or open the whole one in the mirror."
        )


def _replaced(store: Store, path: str, head: Head) -> bool:
    """Return whether the save with the header `head` has since been deleted or overwritten."""
    try:
        return read_head(store, path).save_id != head.save_id
    except FileNotFoundError:
        return True


def read_manifest(store: Store, folder: str) -> tuple[bytes, Head, Body]:
    """Read and validate a folder's manifest. Returns its raw bytes, its header and its body."""
    path = store.join(folder, names.MANIFEST)
    try:
        with closing(store.open(path)) as file:
            codec.check_limits(size=file.size)
            raw = read_range(file, 0, file.size)
        head, body = codec.decode_manifest(raw)
        validate.check_graph(body)
    except FileNotFoundError:
        raise NotFoundError(f"There is no checkpoint at {folder} any more.") from None
    except (CorruptError, UnsupportedError, EOFError, IsADirectoryError) as error:
        raise _error_for(path, error) from None
    return raw, head, body


def _open_files(
    store: Store, path: str, head: Head, body: Body, *, whole: bool = True, to_link: bool = False
) -> OpenCheckpoint:
    manifest = store.join(path, names.MANIFEST)
    stored: OpenCheckpoint
    try:
        for entry in filter(None, (*body.more_tables, *body.ranks)):
            validate.check_file_name(entry.name)
            codec.check_limits(size=entry.size)
        if whole and body.index is not None:
            read_table = partial(_read_table_later, store, path, head)
            stored = indexed = IndexedCheckpoint(path, head, body, manifest, read_table)
            files = indexed.lookup.files
        else:
            table = _joined_tables(store, path, body)
            chunks = validate.chunks_by_array(body.arrays, table, whole=whole)
            stored, files = OpenCheckpoint(path, head, body, [], chunks), table.files
    except CorruptError as error:
        raise _error_for(manifest, error) from None
    try:
        graphs = {rank: entry for rank, entry in enumerate(body.ranks) if entry is not None}
        stored.rank_files = {rank: len(files) + at for at, rank in enumerate(graphs)}
        files = files + [DataFile(e.name, e.size, e.size, e.checksum) for e in graphs.values()]
        most = _MOST_OPEN_TO_LINK if to_link else _MOST_OPEN
        open_one = _open_source if len(files) <= most else partial(_lazy_source, head)
        stored.sources.extend(open_one(store, path, file) for file in files)
    except BaseException:
        stored.close()
        raise
    return stored


def _read_table(store: Store, folder: str, entry: TableFile) -> bytes:
    """Read a chunk table, and verify its checksum."""
    try:
        with closing(store.open(store.join(folder, entry.name))) as file:
            raw = read_range(file, 0, file.size) if file.size == entry.size else b""
    except (FileNotFoundError, IsADirectoryError, EOFError):
        raise CorruptError(f"its chunk table {entry.name} is missing") from None
    if codec.checksum(raw) != entry.checksum:
        raise CorruptError(f"its chunk table {entry.name} does not match its checksum")
    return raw


def _read_table_later(store: Store, folder: str, head: Head, entry: TableFile) -> bytes:
    """Like `_read_table`, for a checkpoint that may have been deleted since it was opened."""
    try:
        return _read_table(store, folder, entry)
    except CorruptError:
        _refuse_gone(store, folder, head)
        raise


def _refuse_gone(store: Store, folder: str, head: Head) -> None:
    """Raise an error if a file of an open checkpoint is missing for another reason than damage."""
    if _replaced(store, folder, head):
        raise DeletedFileError(
            f"{folder} was pruned or replaced after it was opened, and not all of its many "
            "files were being held open. Open a later checkpoint. With a higher limit on open "
            "files (ulimit -n), a Reader can hold more."
        )
    _refuse_part(store, folder, head)


def _joined_tables(store: Store, folder: str, body: Body) -> ChunkTable:
    """Read and verify the per-rank chunk tables, and merge them with the manifest's."""
    if not body.more_tables:
        return body.table
    joined = ChunkTable(list(body.table.files), list(body.table.chunks))
    tables: dict[int, ChunkTable] = {}

    def read(index: int, _: object) -> None:
        raw = _read_table(store, folder, body.more_tables[index])
        tables[index] = codec.decode(raw, ChunkTable)

    thread_pool.run(read, range(len(body.more_tables)), thread_pool.read_threads())
    for _, table in sorted(tables.items()):
        first = len(joined.files)
        joined.files += table.files
        joined.chunks += [structs.replace(c, file=c.file + first) for c in table.chunks]
    return joined


def _open_source(store: Store, folder: str, entry: DataFile) -> OpenFile:
    path, data_size = store.join(folder, entry.name), entry.size - entry.header_size
    recorded = entry.header_size, entry.header_checksum, data_size
    try:
        file = store.open(path)
    except (FileNotFoundError, IsADirectoryError):
        return OpenFile(path, None, diagnose.absence(store, path), *recorded)
    if file.size != entry.size:
        with closing(file):
            return OpenFile(path, None, diagnose.wrong_size(file, entry.size), *recorded)
    return OpenFile(path, file, "", *recorded)


def _lazy_source(head: Head, store: Store, folder: str, entry: DataFile) -> OpenFile:
    def open_now() -> ReadFile:
        source = _open_source(store, folder, entry)
        if source.file is None:
            _refuse_gone(store, folder, head)
            raise diagnose.damaged(source.path, source.error)
        return source.file

    file = LazyFile(store.join(folder, entry.name), entry.size, open_now)
    data_size = entry.size - entry.header_size
    return OpenFile(file.path, file, "", entry.header_size, entry.header_checksum, data_size)


def _error_for(path: str, error: Exception) -> Exception:
    if isinstance(error, UnsupportedError):
        return diagnose.unreadable(path, error)
    cause = error if isinstance(error, CorruptError) else "it cannot be read to its end"
    return diagnose.damaged(path, cause)
