"""Gives the matcher access to the array data of an open checkpoint."""

import numpy as np

from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.graph.columns.stored import StoredColumns, expand_along
from keepstep.manifest import dtypes
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo, Box
from keepstep.match.rules import Transform
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.runtime.errors import UnsupportedError
from keepstep.storage import buffers
from keepstep.storage.progress_bar import ProgressBar
from keepstep.storage.remote import RemoteFile
from keepstep.storage.spool import Spool

# Pending arrays of up to this many bytes in all are copied before their files are closed.
_MOST_COPIED = 64 << 20


class CheckpointFetch:
    """Implements the `Fetch` protocol, which documents the methods, for an open checkpoint.

    With `owned=False`, closing this object leaves the checkpoint open.

    Attributes:
        rendezvous: The connection to the other ranks, while they restore together with this one.
        ranks: The world size.
    """

    def __init__(
        self,
        stored: OpenCheckpoint,
        transform: Transform | None = None,
        progress: bool | None = False,
        *,
        owned: bool = True,
    ) -> None:
        self.stored, self._transform, self._show, self._owned = stored, transform, progress, owned
        self.rendezvous: Rendezvous | None = None
        self.ranks = 1
        self._files_checked = False

    def transformed(self, array: int, path: str, slot: str | None) -> int:
        if self._transform is None:
            return array
        given = self.stored.read_array(array)
        try:
            result = self._transform(path, given, slot)
        except Exception as error:
            error.add_note(f"This is from transform, called for {path!r}. Nothing has changed.")
            raise
        new = np.asarray(result)
        name = dtypes.name_of(new.dtype)
        if name is None:
            raise UnsupportedError(
                f"transform gave a {type(result).__name__} for {path!r}. It must return an "
                "array: the one it was given, if that is to stay as it is."
            )
        return self.stored.add_variant(
            array, np.asarray(new, dtypes.to_numpy(name), order="C"), name
        )

    def window(self, array: int, box: Box) -> int:
        return self.stored.window(array, box)

    def joined(self, info: ArrayInfo, pieces: list[tuple[int, Box]]) -> int:
        return self.stored.joined(info, pieces)

    def variant(self, array: int, values: dtypes.Array) -> int:
        name = dtypes.name_of(values.dtype)
        assert name is not None
        return self.stored.add_variant(array, np.asarray(values, order="C"), name)

    def columns(self, node: int, path: str) -> StoredColumns:
        return StoredColumns(self.stored.graph, node, path, self.stored)

    def expand_along(self, path: str) -> None:
        expand_along(self.stored.graph, path, self.columns)

    def agree(self) -> None:
        if self.rendezvous is not None:
            self.rendezvous.agree("restoring")

    def same(self, first: int, second: int) -> bool:
        return self.stored.are_equal(first, second)

    def readable(self, array: int) -> bool:
        return self.stored.readable(array)

    def verify(self, arrays: list[int]) -> None:
        # Remote data is spooled to a local file, so that no request can fail once objects have
        # changed.
        remote = [s.file for s in self.stored.sources if isinstance(s.file, RemoteFile)]
        # The spool is deleted once no file refers to it.
        spool = Spool() if remote and arrays else None
        try:
            for file in remote:
                file.spool = spool
            self.check(arrays)
        finally:
            for file in remote:
                file.spool = None

    def check(self, arrays: list[int]) -> None:
        """Verify the checksums of arrays. Unlike `verify`, keep no local copy of remote data."""
        if not self._files_checked:
            self.stored.check_files(
                *((self.rendezvous.rank, self.rendezvous.size) if self.rendezvous else ())
            )
            self._files_checked = True
        unique = dict.fromkeys(arrays)
        with ProgressBar(
            f"Verifying {self.stored.path}", self.stored.stored_size(unique), self._show
        ) as progress:
            self.stored.verify(unique, progress)

    def load(self, targets: list[tuple[int, Payload]], *, verified: bool) -> None:
        if not targets:
            return
        stored, size = self.stored, self.stored.stored_size(array for array, _ in targets)
        # Skip hashing again if the verified data is unchanged and small enough to be still in the
        # page cache. All ranks may be on this host, and share that cache.
        trusted = verified and size * self.ranks <= buffers.cache_budget() and stored.unchanged()
        # New arrays are checked as they are read, so a single process reads them only once and need
        # not cache them. Other ranks may read the same bytes, and benefit from the cache.
        once = not verified and self.ranks == 1
        for _, target in () if verified else targets:
            if isinstance(target, memoryview):
                buffers.prepare_new(target)
        with ProgressBar(f"Restoring {stored.path}", size, self._show) as progress:
            stored.load(targets, progress, check=not trusted, once=once)
            if trusted and not stored.unchanged():
                stored.load(targets, progress)

    def read_box(self, array: int, box: Box, out: memoryview) -> None:
        self.stored.read_box(array, box, out)

    def repoint(self, other: OpenCheckpoint, moved: dict[int, int]) -> None:
        """Read from the checkpoint `other` from now on, and close this one's files.

        `moved` maps an array's index in this checkpoint to its index in `other`.
        """
        self.stored.repoint(other, moved)

    def release(self, wanted: list[int]) -> None:
        wanted = list(dict.fromkeys(wanted))
        self.stored.release_files(wanted if self.stored.stored_size(wanted) <= _MOST_COPIED else [])

    def close(self) -> None:
        if self._owned:
            self.stored.close()
