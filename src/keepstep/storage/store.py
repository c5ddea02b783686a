"""The `Store` protocol, through which the rest of keepstep accesses files."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from keepstep.runtime.errors import NotFoundError

# How many times to retry when another process keeps changing a folder while we use it.
ATTEMPTS = 20


class DeletedFileError(NotFoundError):
    """A file that was not held open has been deleted or replaced since it was first opened."""


class Permissions(NamedTuple):
    """A file's access permissions. `acl` is its POSIX access control list, or empty for none."""

    mode: int
    owner: int
    group: int
    acl: bytes


class ReadFile(Protocol):
    """An open file that any thread may read. A local file stays readable after it is deleted."""

    path: str
    size: int

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill the buffers in order, starting at `offset`. Raises `EOFError` if the file ends."""

    def lend(self, offset: int, size: int) -> memoryview | None:
        """Return a short-lived, zero-copy view of a range, or `None` if it has to be read."""

    def unchanged(self) -> bool:
        """Return whether the file is known not to have changed since it was opened."""

    def release(self) -> None:
        """Stop holding the file open, so that deleting it frees its disk space.

        Reads keep working for as long as the file exists.
        """

    def close(self) -> None:
        """Close the file. It is safe to call this twice."""


class WriteFile(Protocol):
    """A new file of known size. Any thread may write any range, but each range is written once."""

    def write(self, offset: int, data: memoryview) -> None:
        """Write a range. It must start on a page boundary, and end on one or at the file's end."""

    def finish(self) -> None:
        """Make the file's contents durable. Its name is durable only after `Store.sync_folder`."""

    def close(self) -> None:
        """Close the file, whether or not it is finished. It is safe to call this twice."""


class Replacement(Protocol):
    """A new file that is invisible while it is written, and then appears at its path atomically."""

    def create(self, size: int) -> WriteFile:
        """Create the file. The caller must finish and close it before calling `publish`."""

    def publish(self) -> None:
        """Replace whatever is at the path. The change is durable after `Store.sync_folder`."""

    def discard(self) -> None:
        """Delete the new file, unless it has been published."""


class Marker(Protocol):
    """A small file that shows that work, such as a save, is in progress.

    The process that does the work keeps the file locked, if the store supports locks.

    Attributes:
        locked: Whether the lock is effective, which proves that no other process holds the marker.
    """

    locked: bool

    def release(self) -> None:
        """Unlock the file without deleting it. It is safe to call this twice."""


class Store(Protocol):
    """A file system or a bucket, seen as a tree of folders and files."""

    def join(self, folder: str, name: str) -> str:
        """Return the path of the entry `name` in a folder."""

    def split(self, path: str) -> tuple[str, str]:
        """Split a path into its parent folder and its last component."""

    def names(self, folder: str) -> list[str]:
        """List a folder's entries. Raises `FileNotFoundError` or `NotADirectoryError`."""

    def entries(self, folder: str) -> dict[str, bool]:
        """Map each name in a folder to whether it may be a folder, without a `stat` for each."""

    def exists(self, path: str) -> bool:
        """Return whether the path exists. Raises `OSError` if that cannot be determined."""

    def is_alias(self, path: str) -> bool:
        """Return whether the path is a symlink."""

    def survey(self, folder: str, prefixes: Sequence[str] = ()) -> "Store":
        """Return a read-only store that makes it cheap to inspect every entry of a folder once.

        The store may answer from a listing that was taken when it was created, so do not write
        through it. If `prefixes` are given, it may omit the entries whose names start with none of
        them.
        """

    def permissions(self, paths: Iterable[str]) -> Permissions | None:
        """Return the permissions that all the given files allow.

        Returns `None` if none of the files exists, or if the store has no file permissions.
        """

    def with_permissions(self, permissions: Permissions | None) -> "Store":
        """Return a store that creates files with these permissions, and never with wider ones.

        That store only links files that already have these permissions, because a hard link shares
        the permissions of its source.
        """

    def writable(self, folder: str) -> AbstractContextManager[None]:
        """Return a context in which the owner of a read-only folder can change its entries."""

    def make_folder(self, folder: str, permissions: Permissions | None = None) -> None:
        """Durably create the folder and its parents, unless they exist.

        The `permissions` apply only to the folder itself, and only if it is new.
        """

    def sync_folder(self, folder: str) -> None:
        """Make every change to the folder's entries durable."""

    def remove_folder(self, folder: str) -> None:
        """Remove the folder if it exists and is empty."""

    def open(self, path: str) -> ReadFile:
        """Open a file for reading."""

    def create(self, path: str, size: int) -> WriteFile:
        """Create a file of `size` bytes. The path must not exist yet."""

    def put(self, path: str, data: bytes) -> None:
        """Quickly write or overwrite a small file. The write is neither durable nor atomic.

        The file's folder is created if necessary, but not that folder's parent.
        """

    def link(self, source: str, path: str) -> bool:
        """Make `path` a hard link to `source`, or a server-side copy of it in a bucket.

        Returns `False` if the store cannot do that.
        """

    def replacement(self, path: str, hidden: str) -> Replacement:
        """Prepare a new file that will atomically replace `path`.

        Until the file is published, the store may keep it at the unused path `hidden`. The file
        gets the permissions of the file that it replaces, if there is one.
        """

    def delete(self, path: str) -> None:
        """Delete a file if it exists."""

    def delete_all(self, paths: Sequence[str]) -> None:
        """Delete those of the files that exist, in any order, and with few requests."""

    def mark(self, path: str) -> Marker:
        """Create a marker file and hold its lock. The path must not exist yet."""

    def seize(self, path: str) -> Marker | None:
        """Lock an existing marker file, to take over work that may have been abandoned.

        Returns `None` if the marker is already locked, which shows that its writer is still alive.
        """


def names_beginning(store: Store, folder: str, prefix: str) -> list[str]:
    """List the entries of a folder whose names start with `prefix` and are longer than it."""
    names = store.survey(folder, [prefix]).names(folder)
    return [name for name in names if name.startswith(prefix) and name != prefix]


def read_range(file: ReadFile, offset: int, size: int) -> bytes:
    """Read a byte range. The caller must have checked `size` against the size of the file."""
    data = bytearray(size)
    file.read_into(offset, [memoryview(data)])
    return bytes(data)


def write_whole(store: Store, path: str, data: bytes) -> None:
    """Create a small file and make its contents durable."""
    write_out(store.create(path, len(data)), data)


def write_out(file: WriteFile, data: bytes) -> None:
    """Write a new file's whole contents, make them durable, and close the file."""
    try:
        file.write(0, memoryview(data))
        file.finish()
    finally:
        file.close()
