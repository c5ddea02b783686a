"""The base class for writable foreign formats, with their shared plan and writer."""

import contextlib
import errno
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from msgspec import structs

from keepstep.formats import chunking, detect, finite, weights_checksum
from keepstep.formats.foreign.temp_files import SAVING, TempFiles
from keepstep.formats.format import Format
from keepstep.formats.write_plan import ArrayData, Committed, WriteJob, WritePlan
from keepstep.manifest import dtypes
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import Body
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.runtime.errors import CorruptError, NotFoundError, UnsupportedError
from keepstep.storage.store import Store

# A graph in a format's own structure, such as flat names or a tree. It refers to arrays by index.
Arranged = TypeVar("Arranged")


class ExportFormat(Format, ABC, Generic[Arranged]):
    """Another tool's format, which a single process can write."""

    writable = True

    @abstractmethod
    def known_dtypes(self) -> Container[str]:
        """Return the names of the dtypes that the format supports."""

    @abstractmethod
    def arrange(self, body: Body) -> tuple[Arranged, Sequence[str]]:
        """Convert the graph to the format's structure. Also returns the paths that are left out."""

    @abstractmethod
    def write(
        self,
        files: TempFiles,
        job: WriteJob,
        body: Body,
        arranged: Arranged,
        payloads: list[Payload],
    ) -> None:
        """Write the checkpoint through `files`. The file that completes it must be written last."""

    def only_for_keepstep(self, body: Body) -> Sequence[str]:
        """Return the paths of the values that are stored but that the format's own tool ignores."""
        return ()

    def replaced_weights(self, store: Store, path: str) -> Iterable[str]:
        """Return the files that hold the arrays of the existing checkpoint at `path`, if any.

        Each new file gets their permissions, unless it replaces a file with the same name.
        """
        return [path]

    def commit(self, files: TempFiles, job: WriteJob) -> None:
        """Move the files into place. The last file is moved only once the others are durable.

        To replace a multi-file checkpoint safely, the other files must have names that the old
        checkpoint does not use.
        """
        *others, last = files.paths
        files.publish(*others)
        files.publish(last)

    def check_target(self, store: Store, path: str) -> None:
        if store.exists(path) and not self._may_replace(store, path):
            cause = f"Not saving here, since it holds something other than a {self.name} checkpoint"
            raise FileExistsError(errno.EEXIST, f"{cause}. Choose a new path", path)

    def plan(
        self, body: Body, payloads: list[Payload], rendezvous: Rendezvous, name: str
    ) -> WritePlan:
        if rendezvous.size > 1:
            raise UnsupportedError(
                f"Only one process can write the {self.name} format. Do so on one rank, with "
                "CheckpointOptions(local=True); or save in keepstep's format, and convert that."
            )
        arrays = body.arrays
        chunking.refuse_partly_held(arrays, payloads)
        arranged, left_out = self.arrange(body)
        known = self.known_dtypes()
        for info in arrays:
            if info.dtype not in known:
                raise UnsupportedError(
                    f"{info.key!r} has the dtype {info.dtype}, which the {self.name} format "
                    "lacks. Convert it, or leave it out."
                )
        # Wider dtypes go first, so that every array is aligned in the staging buffer.
        order = sorted(range(len(arrays)), key=lambda index: -dtypes.get(arrays[index].dtype).size)
        return _ExportPlan(
            body=body,
            arrays=arrays,
            sizes=chunking.sizes_of(arrays, payloads),
            files=[order],
            left_out=left_out,
            only_for_keepstep=self.only_for_keepstep(body),
            format=self,
            arranged=arranged,
        )

    def _may_replace(self, store: Store, path: str) -> bool:
        """Return whether `path` is a checkpoint in this format, is damaged, or is empty."""
        is_folder = not self.default_name
        try:
            if not is_folder:
                found = detect.in_file(store, path)
            elif names := store.names(path):
                found = self.detect_folder(store, path, names)
            else:
                return True
        except CorruptError:  # For example, an empty file or an incomplete download.
            return True
        except (IsADirectoryError, NotADirectoryError, NotFoundError, UnsupportedError):
            return False
        return found is not None and (found.format, found.path) == (self.name, path)


@dataclass(frozen=True, kw_only=True)
class _ExportPlan(WritePlan, Generic[Arranged]):
    format: ExportFormat[Arranged]
    arranged: Arranged

    def writer(self, job: WriteJob) -> "_ExportWriter[Arranged]":
        return _ExportWriter(self, job)


class _ExportWriter(Generic[Arranged]):
    def __init__(self, plan: _ExportPlan[Arranged], job: WriteJob) -> None:
        store, self._stack = job.store, contextlib.ExitStack()
        kept = store.permissions(plan.format.replaced_weights(store, job.path))
        folder = store.split(job.path)[0]
        if not plan.format.default_name and store.permissions([job.path]) is not None:
            # The folder's permissions may be the only thing that protects the checkpoint's files.
            self._stack.enter_context(store.writable(folder := job.path))
        self._plan, self._files = plan, TempFiles(store.with_permissions(kept), folder)
        head = structs.replace(job.head, save_id=self._files.save_id, data_size=sum(plan.sizes))
        self._job = replace(job, head=head)

    def write(self, data: ArrayData) -> None:
        plan = self._plan
        self._files.begin()
        if plan.format.keeps_runs:  # Only such a format stores a manifest header.
            self._files.claim(self._job.path, SAVING)
            head, findings = self._job.head, finite.scan_whole(plan.body, data.payloads)
            if self._job.needs_weights_checksum:
                checksum = weights_checksum.checksum_of_payloads(plan.body, data.payloads)
                head = structs.replace(head, weights_checksum=checksum)
            self._job = replace(self._job, head=self._job.conclude(head, findings))
        plan.format.write(self._files, self._job, plan.body, plan.arranged, data.payloads)

    def commit(self) -> Committed:
        self._plan.format.commit(self._files, self._job)
        return Committed(self._job.head, self._job.head.data_size)

    def close(self) -> None:
        with self._stack:
            self._files.close()
