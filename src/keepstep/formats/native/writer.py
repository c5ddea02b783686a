"""Writing a checkpoint: data files first, then the manifest that names them."""

from dataclasses import dataclass

from keepstep.formats.native import layout, names
from keepstep.formats.native.commit import Commit
from keepstep.formats.native.incremental import Baseline, Unchanged
from keepstep.formats.native.layout import FilePlan
from keepstep.manifest import codec
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import Body, Chunk, DataFile, Head
from keepstep.storage import contents, writing
from keepstep.storage.buffers import Scratch
from keepstep.storage.progress import Progress
from keepstep.storage.store import Store


@dataclass
class Draft:
    """A checkpoint in memory: a body without chunks, and the plan of its files."""

    body: Body
    sizes: list[int]
    files: list[FilePlan]

    @classmethod
    def of(cls, body: Body, payloads: list[Payload]) -> "Draft":
        """Plan the files for a graph and the bytes of its arrays."""
        sizes = layout.sizes_of(body.arrays, payloads)
        return cls(body, sizes, layout.plan(body.arrays, payloads, sizes))

    def stage(self, staging: Scratch) -> None:
        """Copy all bytes, after which the draft no longer depends on where they came from."""
        contents.stage([plan.contents for plan in self.files], staging)


def write(
    store: Store, path: str, draft: Draft, head: Head, progress: Progress, baseline: Baseline | None
) -> None:
    """Write and commit a checkpoint, and set its id in `head`. A failure leaves no trace."""
    commit = Commit(store, path)
    try:
        head.save_id, head.data_size = commit.save_id, sum(draft.sizes)
        plans = draft.files
        unchanged: dict[int, Unchanged] = {}
        if baseline is not None:
            plans, unchanged = baseline.regroup(draft.body.arrays, draft.sizes, plans)
        _write_data(commit, draft, plans, unchanged, progress)
        files = [file.name for file in draft.body.table.files]
        commit.publish(codec.encode(head, draft.body), files)
    finally:
        commit.finish()
    if baseline is not None:
        baseline.trust(head.save_id)


def _write_data(
    commit: Commit,
    draft: Draft,
    plans: list[FilePlan],
    unchanged: dict[int, Unchanged],
    progress: Progress,
) -> None:
    jobs, to_write = [], []
    for index, plan in enumerate(plans):
        header = layout.header(plan.members, draft.body.arrays, draft.sizes)
        job = writing.FileJob(commit.file(names.data(commit.save_id, index)), header, plan.contents)
        jobs.append(job)
        old = unchanged.get(index)
        if old is not None and old.link(commit.store, header, job.path):
            job.checksums = old.checksums
            progress.advance(plan.contents.size)
        else:
            to_write.append(job)
    writing.write_files(commit.store, to_write, progress)

    table = draft.body.table
    for index, (plan, job) in enumerate(zip(plans, jobs, strict=True)):
        start, offsets = len(job.header), plan.contents.offsets
        name = names.data(commit.save_id, index)
        table.files.append(DataFile(name, start + offsets[-1], start, codec.checksum(job.header)))
        table.chunks += [
            Chunk(array, index, start + at, end - at, checksum, box)
            for array, at, end, checksum, box in zip(
                plan.arrays, offsets, offsets[1:], job.checksums, plan.boxes, strict=False
            )
        ]
