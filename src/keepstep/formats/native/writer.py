"""Writing a checkpoint: data files first, then the manifest that names them."""

from dataclasses import dataclass, field

from keepstep.formats.native import layout, names
from keepstep.formats.native.commit import Commit
from keepstep.formats.native.incremental import Baseline, Unchanged
from keepstep.formats.native.layout import FilePlan, Region
from keepstep.manifest import codec
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import Body, Chunk, ChunkTable, DataFile, Head
from keepstep.storage import contents, writing
from keepstep.storage.buffers import Scratch
from keepstep.storage.progress import ProgressListener
from keepstep.storage.store import Store


@dataclass
class Draft:
    """A checkpoint in memory: a body without chunks, and the plan of its files."""

    body: Body
    sizes: list[int]
    files: list[FilePlan]
    # If its arrays are one rank's parts of a larger save, where each belongs in that.
    places: list[Region] = field(default_factory=list)

    @classmethod
    def of(cls, body: Body, payloads: list[Payload]) -> "Draft":
        """Plan the files for a graph and the bytes of its arrays."""
        sizes = layout.sizes_of(body.arrays, payloads)
        return cls(body, sizes, layout.plan(body.arrays, payloads, sizes))

    def stage(self, staging: Scratch) -> None:
        """Copy all bytes, after which the draft no longer depends on where they came from."""
        contents.stage([plan.contents for plan in self.files], staging)


def write(
    store: Store,
    path: str,
    draft: Draft,
    head: Head,
    progress: ProgressListener,
    baseline: Baseline | None,
) -> None:
    """Write and commit a checkpoint, and set its id in `head`. A failure leaves no trace."""
    commit = Commit(store, path)
    try:
        head.save_id, head.data_size = commit.save_id, sum(draft.sizes)
        draft.body.table = write_data(store, path, draft, commit.save_id, 0, progress, baseline)
        files = [file.name for file in draft.body.table.files]
        commit.publish(codec.encode(head, draft.body), files)
    finally:
        commit.finish()
    if baseline is not None:
        baseline.trust(head.save_id)


def write_data(
    store: Store,
    path: str,
    draft: Draft,
    save_id: str,
    rank: int,
    progress: ProgressListener,
    baseline: Baseline | None,
) -> ChunkTable:
    """Write or link one rank's data files, and return where each chunk is."""
    plans = draft.files
    unchanged: dict[int, Unchanged] = {}
    if baseline is not None:
        plans, unchanged = baseline.regroup(draft.body.arrays, draft.sizes, plans, draft.places)
    jobs, to_write = [], []
    for index, plan in enumerate(plans):
        header = layout.header(plan.members, draft.body.arrays, draft.sizes)
        target = store.join(path, names.data(save_id, index, rank))
        jobs.append(job := writing.FileJob(target, header, plan.contents))
        old = unchanged.get(index)
        if old is not None and old.link(store, header, job.path):
            job.checksums = old.checksums
            progress.advance(plan.contents.size)
        else:
            to_write.append(job)
    writing.write_files(store, to_write, progress)

    table = ChunkTable([], [])
    for index, (plan, job) in enumerate(zip(plans, jobs, strict=True)):
        start, offsets = len(job.header), plan.contents.offsets
        name = names.data(save_id, index, rank)
        table.files.append(DataFile(name, start + offsets[-1], start, codec.checksum(job.header)))
        table.chunks += [
            Chunk(array, index, start + at, end - at, checksum, box)
            for array, at, end, checksum, box in zip(
                plan.arrays, offsets, offsets[1:], job.checksums, plan.boxes, strict=False
            )
        ]
    for chunk in table.chunks if draft.places else ():
        place = draft.places[chunk.array]
        chunk.array, chunk.box = place.array, place.of(chunk.box)
    return table
