"""An open checkpoint: its saved graph, and checksummed access to the bytes of its arrays."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from math import prod
from operator import attrgetter
from typing import NamedTuple

from msgspec import structs

from keepstep.formats import chunking
from keepstep.formats.diagnose import damaged
from keepstep.graph.columns import stored as stored_columns
from keepstep.manifest import boxes, codec, dtypes, ranks, validate
from keepstep.manifest.codec import checksum
from keepstep.manifest.device_transfer import OnDevice
from keepstep.manifest.payload import Payload
from keepstep.manifest.saved import ROOT, Edge, SavedGraph
from keepstep.manifest.schema import (
    ArrayInfo,
    Body,
    Box,
    Chunk,
    Head,
    Node,
    NodeRef,
    RankGraph,
    Shape,
)
from keepstep.runtime.errors import CorruptError, KeepstepError, NotFoundError, listed, printable
from keepstep.storage import read_pipeline
from keepstep.storage.buffers import Scratch
from keepstep.storage.chunk_data import bytes_of
from keepstep.storage.progress_bar import ProgressListener
from keepstep.storage.remote import LazyFile, RemoteFile
from keepstep.storage.spool import Spool
from keepstep.storage.store import ReadFile, read_range

# `select=EVERYTHING` selects all parts of a trainer's folder. The part that holds the weights is
# named `MODEL`.
EVERYTHING, MODEL = ".", "model"


class Ragged(NamedTuple):
    """A tensor whose elements vary in length, such as a TensorFlow string tensor.

    `read` verifies the tensor and returns it as an object array of `bytes`.
    """

    dtype: str
    shape: Shape
    size: int
    read: Callable[[], dtypes.Array]


@dataclass
class OpenFile:
    """A data file.

    If it is missing or has the wrong size, `file` is `None` and `error` says why. `data_size` is
    the number of bytes that its chunks should take, if the format records that.
    """

    path: str
    file: ReadFile | None
    error: str = ""
    header_size: int = 0
    header_checksum: str = checksum(b"")
    data_size: int = 0


class OpenCheckpoint:
    """An open checkpoint of any format. It keeps its files open, so pruning does not affect it.

    Its methods identify an array by its index in `graph.arrays`, and a file by its index in
    `sources`.

    Attributes:
        chunks: The chunks of each array that are known so far. Use `chunks_of` or `chunks_in` to
            get complete lists.
        checksummed: Whether the files store checksums for the arrays' bytes.
        ragged: The variable-length tensors by key. They are not among the graph's arrays.
        rank_files: For each rank that has its own graph, the index of that file in `sources`.
        rank_view: Set by `view_as_rank`. It records the values for which this rank could not be
            given its own saved copy.
        open_whole: If the checkpoint is one model's weights, a function that opens them under the
            name `MODEL`, together with any other parts of the folder.
        other_parts: The names of those other parts.
        is_one_object: Whether the library that wrote it saves a single, unnamed model or state.
        unneeded_files: The indices of damaged `sources` whose chunks have all been replaced.
        unchecked: The names of the files in the folder that are not read and cannot be verified.
    """

    def __init__(
        self, path: str, head: Head, body: Body, sources: list[OpenFile], chunks: list[list[Chunk]]
    ) -> None:
        self.path, self.head, self.body = path, head, body
        self.graph = SavedGraph(body)
        self.sources, self.chunks = sources, chunks
        self.format, self.checksummed = "keepstep", True
        self.ragged: dict[str, Ragged] = {}
        self.rank_files: dict[int, int] = {}
        self.rank_view: ranks.RankView | None = None
        self._first_body: Body | None = None  # Rank 0's graph, once `body` is another rank's.
        self.open_whole: Callable[[], OpenCheckpoint] | None = None
        self.other_parts: list[str] = []
        self.is_one_object = False
        self.unneeded_files: set[int] = set()
        self.unchecked: list[str] = []
        self._windows: dict[tuple[int, Box], int] = {}
        self._columns: dict[tuple[SavedGraph, int], stored_columns.StoredColumns] = {}
        self._spool: tuple[Spool, int] | None = None

    def complete(self) -> None:
        """Finish loading the graph, for formats that store it with the data and not the index."""

    def check_rest(self) -> None:
        """Verify any checksummed contents that are neither the graph nor an array."""

    def put_under(self, name: str) -> None:
        """Wrap the saved graph in a dict, so that everything saved is under the key `name`."""
        nodes = [*self.body.nodes, Node("dict", [self.body.root], [name])]
        self.body = structs.replace(self.body, root=NodeRef(len(nodes) - 1), nodes=nodes)
        self.graph = SavedGraph(self.body)

    def selected(self, path: str) -> str:
        """Convert a path from the user's `select=` to a path in the graph."""
        first, _, rest = path.strip("/").partition("/")
        return rest if first == EVERYTHING and self.graph.route(first) is None else path.strip("/")

    def close(self) -> None:
        """Close the files. The graph stays usable."""
        for source in self.sources:
            if source.file is not None:
                source.file.close()

    def hold_files(self) -> None:
        """Open the lazily opened files now, for as long as file descriptors are available."""
        for source in self.sources:
            with suppress(KeepstepError):  # The error is raised again when the file is read.
                if isinstance(source.file, LazyFile) and not source.file.hold():
                    return

    def hold_tables(self, wanted: Callable[[], object] = lambda: True) -> None:
        """If the data files are held open, read the chunk tables that have not been read yet.

        All arrays then stay readable if the checkpoint is deleted. Nothing is read unless `wanted`
        returns a true value.
        """

    def release_files(self, keep: Iterable[int]) -> None:
        """Stop holding the files open, after copying the arrays in `keep` to a temporary file."""
        for array in keep:
            with suppress(KeepstepError, OSError):  # The array then stays in its original file.
                chunks = self.chunks[array] or self.chunks_of(array)
                if not any(self._is_remote(chunk.file) for chunk in chunks):
                    info = self.graph.arrays[array]
                    self.chunks[array] = self._spool_array(
                        array, info, partial(self.read_box, array)
                    )
        for source in self.sources:
            if source.file is not None:
                source.file.release()

    def add_variant(self, array: int, values: dtypes.Array, dtype: str) -> int:
        """Add a copy of `array` that has different values, and return its index.

        If the values turn out to be identical, nothing is added and `array` is returned.
        """
        info = structs.replace(self.graph.arrays[array], dtype=dtype, shape=values.shape)
        data = dtypes.bytes_of(values)
        saved = self.graph.arrays[array]
        if (saved.dtype, saved.shape) == (dtype, values.shape) and self._matches(
            array, lambda box, out: boxes.copy_overlap(out, box, boxes.whole(saved.shape), data)
        ):
            return array
        return self.add_array(info, values)

    def add_array(self, info: ArrayInfo, values: dtypes.Array) -> int:
        """Add an array that is not in the checkpoint's files, and return its index."""
        index = len(self.chunks)
        self.chunks.append(self._spool_array(index, info, dtypes.bytes_of(values)))
        self.graph.arrays.append(info)
        return index

    def check_file(self, index: int) -> None:
        """Verify that a file exists, and that its size and its header are correct."""
        source = self.sources[index]
        try:
            header = read_range(self._file(index), 0, source.header_size)
        except EOFError:
            header = b""
        if checksum(header) != source.header_checksum:
            raise self._damage(index, "its header does not match its checksum")

    def check_files(self, rank: int = 0, size: int = 1) -> None:
        """Call `check_file` on every needed file.

        To share this work, each rank passes its own `rank` and the world `size`.
        """
        for index in range(rank, len(self.sources), size):
            if index not in self.unneeded_files:
                self.check_file(index)

    def are_equal(self, first: int, second: int) -> bool:
        """Return whether two arrays have the same contents.

        Their checksums decide that, unless the two were cut into different chunks.
        """
        one, other = self.graph.arrays[first], self.graph.arrays[second]
        if (one.dtype, one.shape) != (other.dtype, other.shape):
            return False
        sums, others = ({c.box: c.checksum for c in self.chunks_of(a)} for a in (first, second))
        if sums.keys() == others.keys():
            return sums == others
        return self._matches(first, partial(self.read_box, second))

    def _matches(self, array: int, read: Callable[[Box, memoryview], None]) -> bool:
        """Return whether `read` gives, for the box of each of an array's chunks, the same bytes."""
        shape, scratch = self.graph.arrays[array].shape, Scratch()
        for chunk in self.chunks_of(array):
            box = chunk.box or boxes.whole(shape)
            if not boxes.inside(box, shape):  # A window's chunks may extend beyond it.
                return False
            read(box, data := scratch.take(chunk.size))
            if checksum(data) != chunk.checksum:
                return False
        return True

    def chunks_of(self, array: int) -> list[Chunk]:
        """Return all chunks of an array. Raises `NotFoundError` if `repoint` has dropped it."""
        if (chunks := self.chunks[array]) or self.readable(array):
            return chunks
        raise NotFoundError(
            f"{self.graph.arrays[array].key!r} of {self.path} was released when the values still "
            "pending were carried into a later save. Restore again to get it."
        )

    def chunks_in(self, array: int, box: Box) -> list[Chunk]:
        """Return the chunks of an array that overlap a box."""
        whole = boxes.whole(self.graph.arrays[array].shape)
        return [c for c in self.chunks_of(array) if boxes.overlap(c.box or whole, box)]

    def stored_size(self, arrays: Iterable[int]) -> int:
        """Return the number of bytes that reading the arrays takes."""
        chunks = chain.from_iterable(map(self.chunks.__getitem__, arrays))
        return sum(map(attrgetter("size"), chunks))

    def window(self, array: int, box: Box) -> int:
        """Add an array that is one box of `array`, and return its index.

        The new array refers only to the chunks that overlap the box.
        """
        if (array, box) in self._windows:
            return self._windows[array, box]
        info, index = self.graph.arrays[array], len(self.chunks)
        chunks = []
        for chunk in self.chunks_in(array, box):
            held = chunk.box or boxes.whole(info.shape)
            place = None if held == box else boxes.within(held, box)
            chunks.append(structs.replace(chunk, array=index, box=place))
        self.chunks.append(chunks)
        self.graph.arrays.append(structs.replace(info, shape=box.shape))
        self._windows[array, box] = index
        return index

    def joined(self, info: ArrayInfo, pieces: list[tuple[int, Box]]) -> int:
        """Add an array that is assembled from other arrays, and return its index.

        Each piece is an array's index and the box that it fills. The box may have extra leading
        axes of length 1, as when the arrays are stacked.
        """
        index, chunks = len(self.chunks), []
        for array, place in pieces:
            shape = self.graph.arrays[array].shape
            more = len(place.shape) - len(shape)
            for chunk in self.chunks_of(array):
                held = chunk.box or boxes.whole(shape)
                box = Box((0,) * more + held.start, (1,) * more + held.shape)
                chunks.append(
                    structs.replace(chunk, array=index, box=boxes.shifted(box, place.start))
                )
        self.chunks.append(chunks)
        self.graph.arrays.append(info)
        return index

    def rank_body(self, rank: int) -> Body:
        """Return the graph that the given rank saved."""
        if not self.body.ranks or (entry := self.body.ranks[rank]) is None:
            return self._first_body or self.body
        index = self.rank_files[rank]
        self.check_file(index)
        try:
            saved = codec.decode(read_range(self._file(index), 0, entry.size), RankGraph)
            body = structs.replace(
                self.body, root=saved.root, nodes=saved.nodes, metadata=saved.metadata
            )
            validate.check_graph(body)
        except CorruptError as error:
            raise self._damage(index, str(error)) from None
        return body

    def view_as_rank(
        self, rank: int, size: int, others: Container[int] | None = None, *, has_moved: bool = False
    ) -> None:
        """Switch to the graph that `rank` should restore from, in a world of `size` ranks.

        If `others` is given, only those saved ranks' graphs are read beside this rank's own. They
        must show every difference between the saved graphs. `has_moved` is as in `RankView`.
        """
        if self.body.ranks or (
            rank and any(ranks.SCOPE in (n.info or ()) for n in self.body.nodes)
        ):
            saved_size = len(self.body.ranks) or 1
            source = rank if rank < saved_size else 0
            own = self.rank_body(source)

            def body_of(saved: int) -> Body:
                is_skipped = saved == source or (others is not None and saved not in others)
                return own if is_skipped else self.rank_body(saved)

            self.rank_view = ranks.rank_view(body_of, saved_size, rank, size, has_moved=has_moved)
            self._first_body = self._first_body or self.body
            self.body, self.graph = self.rank_view.body, SavedGraph(self.rank_view.body)

    def unchanged(self) -> bool:
        """Return whether all files are known to be unchanged since they were opened."""
        return all(s.file is not None and s.file.unchanged() for s in self.sources)

    def verify(self, arrays: Iterable[int], progress: ProgressListener) -> None:
        """Check arrays against their checksums."""
        reads: dict[int, list[read_pipeline.Read]] = defaultdict(list)
        for array in arrays:
            for chunk in self.chunks_of(array):
                reads[chunk.file].append((chunk, None))
        with self._naming_damage():
            read_pipeline.verify(self._by_file(reads), progress)

    def verify_file(self, index: int) -> None:
        """Verify every byte of one file."""
        self.check_file(index)
        held = [chunk for some in self.chunks for chunk in some if chunk.file == index]
        with self._naming_damage():
            read_pipeline.verify(
                {self._file(index): [(chunk, None) for chunk in held]}, ProgressListener()
            )

    def load(
        self,
        targets: Iterable[tuple[int, Payload]],
        progress: ProgressListener,
        *,
        check: bool = True,
        once: bool = False,
    ) -> None:
        """Read whole arrays into their targets. After a failure, targets may be partly written.

        `targets` pairs each array's index with its destination. `check` says whether to verify
        checksums. Pass `once` if the same bytes will not be read again soon, so that the read can
        bypass the page cache.
        """
        reads: dict[int, list[read_pipeline.Read]] = defaultdict(list)
        for array, target in targets:
            for chunk in self.chunks_of(array):
                if chunk.box is None and type(target) is memoryview:
                    reads[chunk.file].append((chunk, target))
                else:
                    reads[chunk.file].append(
                        (chunk, _sink(chunk, self.graph.arrays[array], target))
                    )
        with self._naming_damage():
            read_pipeline.deliver(self._by_file(reads), progress, check=check, once=once)

    def read_array(self, array: int) -> dtypes.Array:
        """Read a whole array into new memory."""
        info = self.graph.arrays[array]
        for chunk in self.chunks[array] or self.chunks_of(array):
            # A file of the right size shows that the shape is safe to allocate.
            self._file(chunk.file)
        values = dtypes.empty(info.dtype, info.shape)
        self.load([(array, dtypes.bytes_of(values))], ProgressListener())
        return values

    def find(self, path: str) -> Edge:
        """Return the position in the graph of the value at `path`.

        Raises `NotFoundError`, and suggests similar paths, if nothing is saved there.
        """
        if (edge := stored_columns.find(self.graph, path, self._kept_columns)) is not None:
            return edge
        known = [found for found, _ in islice(self.graph.leaves(self.graph.at(ROOT), ""), 5000)]
        near = [other for other in known if other.endswith(f"/{path}")]
        near = near or difflib.get_close_matches(path[:200], known)
        hint = f"Did you mean {listed(near, 3)}?" if near else f"It has {listed(known)}."
        raise NotFoundError(f"{printable(path)} not found in checkpoint {self.path}. {hint}")

    def _kept_columns(self, node: int, path: str) -> stored_columns.StoredColumns:
        # A reader that asks for one item is likely to ask for more.
        if (key := (self.graph, node)) not in self._columns:
            self._columns[key] = stored_columns.StoredColumns(self.graph, node, path, self)
        return self._columns[key]

    def read_box(self, array: int, box: Box, out: memoryview) -> None:
        """Read one box of an array, touching only the chunks that it overlaps."""
        info = self.graph.arrays[array]
        reads: dict[int, list[read_pipeline.Read]] = defaultdict(list)
        for chunk in self.chunks_in(array, box):
            held = chunk.box or boxes.whole(info.shape)
            if held == box:
                reads[chunk.file].append((chunk, out))
            else:
                reads[chunk.file].append((chunk, partial(boxes.copy_overlap, out, box, held)))
        with self._naming_damage():
            read_pipeline.deliver(self._by_file(reads), ProgressListener(), check=True)

    def repoint(self, other: "OpenCheckpoint", moved: dict[int, int]) -> None:
        """Close the files, and read from the checkpoint `other` from now on.

        `moved` maps array indices in this checkpoint to those in `other`. All other arrays become
        unreadable.
        """
        chunks: list[list[Chunk]] = [[] for _ in self.chunks]
        for old, new in moved.items():
            chunks[old] = [structs.replace(chunk, array=old) for chunk in other.chunks_of(new)]
        self.close()
        self.sources, self.chunks = other.sources, chunks
        self._windows, self._spool = {}, None

    def readable(self, array: int) -> bool:
        """Return whether an array can still be read, which may not be so after `repoint`."""
        return bool(self.chunks[array]) or 0 in self.graph.arrays[array].shape

    def spool_chunk(self, array: int, box: Box | None, data: memoryview) -> Chunk:
        """Write one box of an array to a temporary file, and return the chunk that locates it."""
        if self._spool is None:
            self._spool = Spool(), len(self.sources)
            self.sources.append(OpenFile(Spool.path, self._spool[0]))
        spool, file = self._spool
        return Chunk(array, file, spool.append(data), len(data), checksum(data), box)

    def _spool_array(self, array: int, info: ArrayInfo, payload: Payload) -> list[Chunk]:
        pieces, scratch = chunking.cut([0], [info], [payload]), Scratch()
        return [
            self.spool_chunk(array, box, bytes_of(part, scratch))
            for box, part in zip(pieces.boxes, pieces.parts, strict=True)
        ]

    def _is_remote(self, index: int) -> bool:
        file = self.sources[index].file
        return isinstance(file, RemoteFile) and file.unchanged()

    def _file(self, index: int) -> ReadFile:
        source = self.sources[index]
        if source.file is None:
            raise self._damage(index, source.error)
        return source.file

    def _by_file(
        self, reads: dict[int, list[read_pipeline.Read]]
    ) -> dict[ReadFile, list[read_pipeline.Read]]:
        return {self._file(index): some for index, some in reads.items()}

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        """Convert a chunk's checksum failure to a `CorruptError` that names its array."""
        try:
            yield
        except read_pipeline.DamagedChunkError as error:
            key = self.graph.arrays[error.chunk.array].key
            cause = (
                f"the array {key!r}, at byte {error.chunk.offset:,}, does not match its checksum"
            )
            raise damaged(error.file.path, cause) from None

    def _known_arrays_in(self, file: int) -> list[int]:
        return [i for i, some in enumerate(self.chunks) if any(c.file == file for c in some)]

    def _damage(self, file: int, error: str) -> CorruptError:
        held = self._known_arrays_in(file)
        if held:
            error += f". It holds the array {self.graph.arrays[held[0]].key!r}"
        if len(held) > 1:
            error += f" and {len(held) - 1:,} more"
        return damaged(self.sources[file].path, error)


def _sink(chunk: Chunk, info: ArrayInfo, target: Payload) -> read_pipeline.Sink:
    """Return the buffer or the callback that delivers one chunk into its array's `target`."""
    whole = boxes.whole(info.shape)
    box = chunk.box or whole
    # A window's chunks may extend beyond it.
    inside = chunk.box is None or boxes.inside(box, info.shape)
    if isinstance(target, OnDevice) and inside:
        return read_pipeline.DeviceSink(target.transfer, partial(target.begin, box))
    if not isinstance(target, memoryview):
        return partial(target, box) if inside else partial(_crop, target, whole, box)
    first = boxes.flat_start(box, info.shape) if inside else None
    if first is None:
        return partial(boxes.copy_overlap, target, whole, box)
    return target[first * dtypes.get(info.dtype).size :][: chunk.size]


def _crop(
    target: Callable[[Box, memoryview], None], wanted: Box, held: Box, data: memoryview
) -> None:
    """Pass to `target` the part of `data`, which covers the box `held`, that is in `wanted`."""
    shared = boxes.overlap(wanted, held)
    assert shared is not None
    part = memoryview(bytearray(len(data) // prod(held.shape) * prod(shared.shape)))
    boxes.copy_overlap(part, shared, held, data)
    target(shared, part)
