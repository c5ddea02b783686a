"""Writes a native checkpoint. Each rank writes its data files, and then rank 0 the manifest.

A single process goes through the same steps with a world size of one. If the ranks use several
disks, the first rank on each disk commits the same manifest there, together with a file that marks
the folder as only one part of the checkpoint.
"""

import errno
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from operator import sub
from typing import NamedTuple

import msgspec
from msgspec import structs

from keepstep.formats import chunking, finite, weights_checksum
from keepstep.formats.finite import FileScan, Findings
from keepstep.formats.native import data_files, indexing, names
from keepstep.formats.native.commit import Commit, sees_marker
from keepstep.formats.native.data_files import FileChunks, Region, cut_files
from keepstep.formats.native.extents import OwnArrays
from keepstep.formats.native.incremental import Baseline
from keepstep.formats.native.indexing import TableSummary
from keepstep.formats.native.kept_permissions import KeptPermissions
from keepstep.formats.write_plan import ArrayData, Committed, WriteJob, WritePlan
from keepstep.manifest import boxes, codec
from keepstep.manifest.payload import Payload
from keepstep.manifest.saved import size_of
from keepstep.manifest.schema import Body, Chunk, ChunkTable, DataFile, Head, TableFile
from keepstep.ranks.rendezvous import Answer
from keepstep.runtime.errors import UnsupportedError
from keepstep.storage import write_pipeline
from keepstep.storage.store import write_whole

# The fields of a `TableFile`: its name, its size and its checksum.
_FileFields = tuple[str, int, str]


@dataclass(frozen=True, kw_only=True)
class NativePlan(WritePlan):
    """A write plan for the native format.

    Attributes:
        places: With several ranks, the position of each of `arrays` within the arrays of all ranks.
        graph: With several ranks, this rank's `RankGraph` as JSON, unless it equals rank 0's.
        headers: A cache of the data files' headers, by position in `files`.
    """

    places: Sequence[Region] = ()
    graph: bytes | None = None
    headers: dict[int, bytes] = field(default_factory=dict, compare=False)

    def again(self, body: Body, payloads: list[Payload]) -> "NativePlan | None":
        if body.arrays != self.arrays:
            return None
        chunking.refuse_partly_held(body.arrays, payloads)
        return replace(self, body=body, arrays=body.arrays)

    def header(self, index: int, file: FileChunks) -> bytes:
        """Return a data file's header. In an incremental save, files may differ from the plan."""
        planned = self.files[index] if index < len(self.files) else None
        if file.members != planned or sum(map(self.sizes.__getitem__, planned)) != sum(file.sizes):
            return data_files.header(file.tensors, file.sizes)
        if index not in self.headers:
            self.headers[index] = data_files.header(file.tensors, file.sizes)
        return self.headers[index]

    def own_arrays(self, payloads: list[Payload]) -> OwnArrays:
        """Return the arrays that this process writes, together with their payloads."""
        whole = (Region(at, info, boxes.whole(info.shape)) for at, info in enumerate(self.arrays))
        return OwnArrays(self.arrays, self.sizes, payloads, list(self.places or whole))

    def writer(self, job: WriteJob) -> "NativeWriter":
        return NativeWriter(self, job)


class _RankFiles(NamedTuple):
    """The report that a rank sends to rank 0 once its files are durable."""

    table: _FileFields | None
    graph: _FileFields | None
    data: list[str]
    bytes_written: int
    findings: Findings
    weights: str = ""
    summary: TableSummary | None = None
    disk: int = 0


class NativeWriter:
    """The native format's `Writer`. It publishes the manifest once all ranks' files are durable."""

    def __init__(self, plan: NativePlan, job: WriteJob) -> None:
        self._plan, self._job = plan, job
        self._commit: Commit | None = None  # Only the first rank on each disk has one.
        self._baseline: Baseline | None = None
        self._save_id, self._kept = "", KeptPermissions()
        self._manifest_table = ChunkTable([], [])
        self._own = _RankFiles(None, None, [], 0, Findings([], []))
        self._not_finite: dict[int, int] = {}

    def write(self, data: ArrayData) -> None:
        job, store = self._job, self._job.store
        with job.rendezvous.sharing_errors():
            self._save_id, previous, kept = job.rendezvous.decide("beginning a save", self._begin)
            self._kept = KeptPermissions.received(kept)
            if job.disk.total > 1:
                if job.disk.leads and job.rendezvous.rank:
                    self._commit = Commit(store, job.path, self._save_id)
                job.rendezvous.agree("beginning a save on each disk")
                self._kept = KeptPermissions.of(store, job.path, self._save_id)
            timeout = job.rendezvous.timeout
            if self._commit is None and not sees_marker(store, job.path, self._save_id, timeout):
                raise _not_shared(job.path)
            if job.links is not None:
                beside = previous and store.join(store.split(job.path)[0], previous)
                self._baseline = Baseline(store, beside, job.links, job.rendezvous)
            self._own = self._write_own(data)._replace(disk=job.disk.number)

    def commit(self) -> Committed:
        rendezvous = self._job.rendezvous
        with rendezvous.sharing_errors():
            (head, written), part = rendezvous.round("committing a save", self._own, self._publish)
            if self._job.disk.total > 1:
                self._publish_part(part)
        if self._baseline is not None:
            self._baseline.trust(self._save_id)
        return Committed(msgspec.convert(head, Head), written)

    def close(self) -> None:
        if self._baseline is not None:
            self._baseline.close()
        if self._commit is not None:
            self._commit.close(scattered=self._job.rendezvous.scattered)

    def _begin(self) -> tuple[str, str | None, KeptPermissions]:
        """Create the marker. Returns the save id, the previous save's name and the permissions."""
        job = self._job
        self._commit = Commit(job.store, job.path)
        previous = job.previous and job.store.split(job.previous)[1]
        return self._commit.save_id, previous, self._commit.kept

    def _write_own(self, data: ArrayData) -> _RankFiles:
        """Write this rank's files, and return its report for rank 0."""
        job, plan, rank = self._job, self._plan, self._job.rendezvous.rank
        table, written = self._write_data(data)
        data_names = [file.name for file in table.files]
        findings = self._findings()
        of_weights = self._weights_checksum(table, data) if job.needs_weights_checksum else ""
        if job.rendezvous.size == 1:
            self._manifest_table = table
            return _RankFiles(None, None, data_names, written, findings, of_weights)
        # Each chunk table gets its own file, so that no rank has to hold the tables of all ranks.
        table_file = graph_file = summary = None
        if table.files:
            table_file = self._put(names.table(self._save_id, rank), msgspec.json.encode(table))
            sharded = {p.array for p in plan.places if p.box.shape != p.info.shape}
            summary = indexing.summarize(table, sharded)
        if plan.graph is not None:
            graph_file = self._put(names.graph(self._save_id, rank), plan.graph)
        job.store.sync_folder(job.path)
        return _RankFiles(
            table_file, graph_file, data_names, written, findings, of_weights, summary
        )

    def _findings(self) -> Findings:
        """Classify the non-finite arrays that this rank has found while writing."""
        plan, found = self._plan, []
        for index, kind in sorted(self._not_finite.items()):
            if plan.places:
                found.append((plan.places[index].array, plan.places[index].info, kind))
            else:
                found.append((index, plan.arrays[index], kind))
        return finite.classify(plan.body, found)

    def _weights_checksum(self, table: ChunkTable, data: ArrayData) -> str:
        """Compute the checksum from the chunks of a full save, however this one cut the arrays."""
        plan = self._plan
        if self._baseline is None:
            infos = {p.array: p.info for p in plan.places} or dict(enumerate(plan.arrays))
            chunks = [(infos[chunk.array], chunk.checksum) for chunk in table.chunks]
        else:
            is_covered = weights_checksum.coverage(plan.body)
            chunks = plan.own_arrays(data.payloads).usual_checksums(table.chunks, is_covered)
        return weights_checksum.checksum_of_chunks(plan.body, chunks)

    def _put(self, name: str, data: bytes) -> _FileFields:
        codec.check_limits(size=len(data))
        store = self._job.store.with_permissions(self._kept.manifest)
        write_whole(store, store.join(self._job.path, name), data)
        return name, len(data), codec.checksum(data)

    def _write_data(self, data: ArrayData) -> tuple[ChunkTable, int]:
        """Write or link the data files. Returns the chunk table and the number of bytes written."""
        job, plan, store = self._job, self._plan, self._job.store.with_permissions(self._kept.data)
        if self._baseline is not None and plan.files:
            files = self._baseline.regroup(plan.own_arrays(data.payloads), plan.body)
        else:
            files = cut_files(plan, data)
        outputs, scans = [], [FileScan(file.tensors, file.sizes) for file in files]
        for index, (file, scan) in enumerate(zip(files, scans, strict=True)):
            path = store.join(job.path, names.data(self._save_id, index, job.rendezvous.rank))
            header = plan.header(index, file)
            outputs.append(write_pipeline.FileJob(path, header, file.contents, scan.look))
        linked: dict[int, dict[int, int]] = {}
        if self._baseline is not None:
            linked = self._baseline.link(store, outputs, lambda i: _scan_now(scans[i], files[i]))
            self._baseline.close()
        job.progress.advance(sum(outputs[index].contents.size for index in linked))
        to_write = [output for index, output in enumerate(outputs) if index not in linked]
        write_pipeline.write_files(store.create, to_write, job.progress)
        for index, (file, scan) in enumerate(zip(files, scans, strict=True)):
            self._record_not_finite(file, linked[index] if index in linked else scan.found())
        return self._table(files, outputs), sum(output.contents.size for output in to_write)

    def _record_not_finite(self, file: FileChunks, found: dict[int, int]) -> None:
        for position, kind in found.items():
            array = file.members[position]
            self._not_finite[array] = max(kind, self._not_finite.get(array, kind))

    def _table(self, files: list[FileChunks], outputs: list[write_pipeline.FileJob]) -> ChunkTable:
        """Build the chunk table for the files that this rank has written or linked."""
        table, places = ChunkTable([], []), self._plan.places
        for index, (file, output) in enumerate(zip(files, outputs, strict=True)):
            name, start = self._job.store.split(output.path)[1], len(output.header)
            table.files.append(DataFile(name, output.size, start, codec.checksum(output.header)))
            offsets = file.contents.offsets
            starts, sizes = map(start.__add__, offsets), map(sub, offsets[1:], offsets)
            columns = file.arrays, repeat(index), starts, sizes, output.checksums, file.boxes
            table.chunks += map(Chunk, *columns)
        if places:
            for chunk in table.chunks:
                place = places[chunk.array]
                chunk.array, chunk.box = place.array, place.of(chunk.box)
        return table

    def _publish(self, messages: list[_RankFiles]) -> Answer:
        """On rank 0, build the manifest, and publish it if there is only one disk.

        Every rank receives the manifest header and the total number of bytes written. With several
        disks, the first rank on each disk also receives the manifest and that disk's file names.
        """
        plan, ranks = self._plan, list(map(_RankFiles._make, messages))
        body = structs.replace(plan.body, table=self._manifest_table)
        size = sum(plan.sizes)
        if len(ranks) > 1:
            body.more_tables = [TableFile(*rank.table) for rank in ranks if rank.table]
            body.ranks = [TableFile(*rank.graph) if rank.graph else None for rank in ranks]
            summaries = [msgspec.convert(r.summary, TableSummary) for r in ranks if r.table]
            body.index = indexing.build(summaries, len(body.arrays))
            indexing.refuse_unreadable(body)
            size = sum(map(size_of, body.arrays))
        files: dict[int, list[str]] = defaultdict(list)
        for rank in ranks:
            files[rank.disk] += [*rank.data, *(one[0] for one in (rank.table, rank.graph) if one)]
        head = structs.replace(self._job.head, save_id=self._save_id, data_size=size)
        if self._job.needs_weights_checksum:
            head.weights_checksum = codec.checksum("".join(r.weights for r in ranks).encode())
        diverged = [key for rank in ranks for key in rank.findings[0]]
        with_nan = [key for rank in ranks for key in rank.findings[1]]
        head = self._job.conclude(head, Findings(diverged, with_nan))
        assert self._commit is not None
        manifest, result = _encode(head, body), (head, sum(r.bytes_written for r in ranks))
        if self._job.disk.total > 1:
            for_disk = {disk: (manifest, own) for disk, own in files.items()}
            return Answer(result, [for_disk.pop(rank.disk, None) for rank in ranks])
        self._commit.prepare(manifest, files[0])
        self._commit.publish()
        return Answer(result)

    def _publish_part(self, part: tuple[bytes, list[str]] | None) -> None:
        """Commit on every disk. No disk replaces its checkpoint until all disks are prepared."""
        commit, disk, rendezvous = self._commit, self._job.disk, self._job.rendezvous
        if commit is not None and part is not None:
            self._put(names.part(self._save_id, disk.number, disk.total), b"")
            commit.prepare(*part)
        rendezvous.agree("preparing each disk")
        if commit is not None:
            commit.publish()
        rendezvous.agree("committing on each disk")


def _encode(head: Head, body: Body) -> bytes:
    """Serialise the manifest. The index is optional, so it is left out if it does not fit."""
    try:
        return codec.encode(head, body)
    except UnsupportedError:
        if body.index is None:
            raise
    return codec.encode(head, structs.replace(body, index=None))


def _scan_now(scan: FileScan, file: FileChunks) -> dict[int, int]:
    scan.look_at_chunks(file.contents.parts)
    return scan.found()


def _not_shared(path: str) -> OSError:
    return OSError(
        errno.EXDEV,
        "This rank does not see the folder that rank 0 is saving to. Give all ranks one path. For "
        "hosts that share no disk, pass options=CheckpointOptions(io_device='/job:localhost'), or "
        "give the manager a mirror. To save each rank by itself, pass "
        "CheckpointOptions(local=True)",
        path,
    )
