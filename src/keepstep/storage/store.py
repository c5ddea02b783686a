"""What the rest of keepstep asks of a place that holds files."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from keepstep.runtime.errors import NotFoundError

# How often to look again at a folder that another process keeps changing under us.
ATTEMPTS = 20


class DeletedFileError(NotFoundError):
    """A file that was not being held open has been deleted or replaced since it was found."""


class Permissions(NamedTuple):
    """Who may use a file. `acl` is its POSIX access control list, or empty if it has none."""

    mode: int
    owner: int
    group: int
    acl: bytes


class ReadFile(Protocol):
    """An open file that any thread may read. It outlives the removal of its name."""

    path: str
    size: int

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill the buffers, in order, from `offset` on. Raise `EOFError` if the file ends."""

    def lend(self, offset: int, size: int) -> memoryview | None:
        """A range without a copy, to look at briefly, or `None` if it has to be read."""

    def unchanged(self) -> bool:
        """Whether the file is known to be as it was when it was opened."""

    def release(self) -> None:
        """Stop keeping the file's space taken. Reads go on working for as long as it exists."""

    def close(self) -> None:
        """Let go of the file. Closing twice is harmless."""


class WriteFile(Protocol):
    """A new file of known size. Any thread may write any range, and each is written once."""

    def write(self, offset: int, data: memoryview) -> None:
        """Write a range, which starts on a page, and ends on one or with the file."""

    def finish(self) -> None:
        """Make the contents durable. The name is durable after `Store.sync_folder`."""

    def close(self) -> None:
        """Let go of the file, finished or not. Closing twice is harmless."""


class Replacement(Protocol):
    """A new file that is written out of sight, and then appears at its path in one atomic step."""

    def create(self, size: int) -> WriteFile:
        """Begin the file. Finish and close it before it is published."""

    def publish(self) -> None:
        """Put it in the place of whatever is at the path. That is durable after `sync_folder`."""

    def discard(self) -> None:
        """Drop it, unless it has been published."""


class Marker(Protocol):
    """A small file that is locked for as long as this process holds it, if locks work.

    Attributes:
        locked: Whether holding it shows that no other process does.
    """

    locked: bool

    def release(self) -> None:
        """Unlock the file and leave it in place. Releasing twice is harmless."""


class Store(Protocol):
    """A tree of folders and files."""

    def join(self, folder: str, name: str) -> str:
        """The path of an entry of a folder."""

    def split(self, path: str) -> tuple[str, str]:
        """The folder that holds a path, and its name there."""

    def names(self, folder: str) -> list[str]:
        """The entries of a folder. Raises `FileNotFoundError` or `NotADirectoryError`."""

    def entries(self, folder: str) -> dict[str, bool]:
        """Like `names`, with whether each may be a folder. That takes no look at any of them."""

    def exists(self, path: str) -> bool:
        """Whether the path exists. If that cannot be found out, raises `OSError`."""

    def is_alias(self, path: str) -> bool:
        """Whether the path only points at something that lives elsewhere."""

    def survey(self, folder: str, prefixes: Sequence[str] = ()) -> "Store":
        """A store through which to look at all entries of a folder once, as cheaply as can be.

        It may answer from what the folder held when it was made, so write nothing through it.
        If `prefixes` are given, it may leave out the entries that begin with none of them.
        """

    def permissions(self, paths: Iterable[str]) -> Permissions | None:
        """The most that all of some files allow. `None` if none exists, or if files have none."""

    def with_permissions(self, permissions: Permissions | None) -> "Store":
        """A store whose new files get some permissions, and never allow more than those.

        It links only files that have them already, since a link shares its source's.
        """

    def writable(self, folder: str) -> AbstractContextManager[None]:
        """A block in which the owner of a read-only folder can change its entries."""

    def make_folder(self, folder: str, permissions: Permissions | None = None) -> None:
        """See to it that the folder and those above it exist, durably.

        If the folder itself is new, it gets the `permissions`.
        """

    def sync_folder(self, folder: str) -> None:
        """Make every change to the folder's entries durable."""

    def remove_folder(self, folder: str) -> None:
        """Remove the folder if it is there and empty."""

    def open(self, path: str) -> ReadFile:
        """Open a file for reading."""

    def create(self, path: str, size: int) -> WriteFile:
        """Create a file that does not exist yet."""

    def link(self, source: str, path: str) -> bool:
        """Give a file a second name without writing it again. `False` if that is refused."""

    def replacement(self, path: str, hidden: str) -> Replacement:
        """A new file for a path. Until it is published, it may lie at the free path `hidden`.

        It gets the permissions of the file that it replaces, if there is one.
        """

    def delete(self, path: str) -> None:
        """Remove a file if it is there."""

    def mark(self, path: str) -> Marker:
        """Create a marker that does not exist yet, and hold it."""

    def seize(self, path: str) -> Marker | None:
        """Hold an existing marker, or return `None` if another holder has it locked."""


def names_beginning(store: Store, folder: str, prefix: str) -> list[str]:
    """The entries of a folder that are longer than a prefix and begin with it."""
    names = store.survey(folder, [prefix]).names(folder)
    return [name for name in names if name.startswith(prefix) and name != prefix]


def read_range(file: ReadFile, offset: int, size: int) -> bytes:
    """Read a range whose size has been checked against the file's."""
    data = bytearray(size)
    file.read_into(offset, [memoryview(data)])
    return bytes(data)


def write_whole(store: Store, path: str, data: bytes) -> None:
    """Create a small file and make its contents durable."""
    write_out(store.create(path, len(data)), data)


def write_out(file: WriteFile, data: bytes) -> None:
    """Give a new file all its contents, make them durable, and close it."""
    try:
        file.write(0, memoryview(data))
        file.finish()
    finally:
        file.close()
