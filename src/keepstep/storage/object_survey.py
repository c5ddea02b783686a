"""Looking at all checkpoints of a run in a bucket, without a request for each.

One listing gives the name, size and version of a thousand objects. What is read of an object,
which is the head of a manifest, is remembered for as long as the listing shows the same version.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import obstore

from keepstep.storage.object_clients import Connection
from keepstep.storage.remote import RemoteFile
from keepstep.storage.store import ReadFile, read_range

_PAGE = 1000
_MOST_REMEMBERED = 32 << 20


class Version(NamedTuple):
    """What tells one version of an object from another."""

    size: int
    tag: str | None
    modified: object


class Survey:
    """The objects below a folder. An entry with very many, such as a dataset, is left out.

    If `beginnings` are given and the folder has more than a page of objects, only the entries that
    begin with one of them are listed.
    """

    def __init__(
        self, connection: Connection, folder: str, key: str, beginnings: Sequence[str] = ()
    ) -> None:
        self._prefix, self._beginnings = f"{key}/" if key else "", tuple(beginnings)
        self._objects: dict[str, Version] = {}
        self._skipped: set[str] = set()
        self._listed: tuple[str, ...] = ("",)
        self._complete = connection.request(folder, self._list)
        self._folders: dict[str, set[str]] = defaultdict(set)
        for below in self._objects:
            while len(below) > len(key):
                below, _, name = below.rpartition("/")
                self._folders[below].add(name)

    def covers(self, key: str) -> bool:
        """Whether all that is at or below a key has been listed."""
        inside = self._complete and key.startswith(self._prefix)
        entry = self._entry_of(key)
        # The object that is named just like a beginning may come before the start of its listing.
        is_listed = entry.startswith(self._listed) and key[len(self._prefix) :] not in self._listed
        return inside and is_listed and entry not in self._skipped

    def entries(self) -> list[str] | None:
        """The folder's entries that have been listed, or `None` if the listing tells nothing."""
        if not (self._complete and (names := self._folders.get(self._prefix[:-1]))):
            return None
        return sorted(name for name in names if name.startswith(self._listed))

    def find(self, key: str) -> Version | None:
        """The object with a key, if it has been listed."""
        # Some tools make an empty object to stand for a folder.
        return self._objects.get(key) if self.covers(key) and key not in self._folders else None

    def names(self, key: str) -> list[str] | None:
        """The entries of a folder, if it has been listed."""
        return sorted(self._folders[key]) if self.covers(key) and key in self._folders else None

    def _list(self, client: Any) -> bool:
        """List the folder. Returns `False` if a large entry was met and cannot be skipped."""
        self._objects, self._skipped, self._listed = {}, set(), ("",)
        if self._beginnings:
            first = next(obstore.list(client, self._prefix or None, chunk_size=_PAGE), [])
            self._add(first)
            if len(first) < _PAGE:
                return True
            if not self._is_sorted():
                return False
            if all(beginning.strip(".") for beginning in self._beginnings):
                self._listed = self._beginnings
        return all(self._list_beginning(client, beginning) for beginning in set(self._listed))

    def _list_beginning(self, client: Any, beginning: str) -> bool:
        offset = self._prefix + _just_before(beginning) if beginning else None
        while large := self._list_from(client, offset, beginning):
            if not (self._beginnings or self._is_sorted()):
                return False
            self._skipped.add(large)
            offset = f"{self._prefix}{large}/\U0010ffff"
        return True

    def _list_from(self, client: Any, offset: str | None, beginning: str) -> str | None:
        """List past a beginning, or until one entry fills a page. Returns that entry's name."""
        for page in obstore.list(client, self._prefix or None, offset=offset, chunk_size=_PAGE):
            self._add(page)
            entries = {self._entry_of(meta["path"]) for meta in page}
            if any(entry[: len(beginning)] > beginning for entry in entries):
                break
            if len(page) >= _PAGE and len(entries) == 1 and entries.isdisjoint(self._skipped):
                return entries.pop()
        return None

    def _add(self, page: Sequence[Any]) -> None:
        for meta in page:
            version = Version(meta["size"], meta["e_tag"], meta["last_modified"])
            self._objects[meta["path"]] = version

    def _is_sorted(self) -> bool:
        """Some services list in no order, and then a listing cannot begin in the middle."""
        return list(self._objects) == sorted(self._objects)

    def _entry_of(self, key: str) -> str:
        return key[len(self._prefix) :].partition("/")[0]


def _just_before(name: str) -> str:
    """Where to list from. Past a folder's own name, SeaweedFS leaves out what is in that folder."""
    earlier = chr(ord(name[-1]) - 1)
    return f"{name[:-1]}{earlier}\U0010ffff" if earlier.isprintable() else name


class _Memory:
    """Ranges of objects that have been read. It is emptied when it is full."""

    def __init__(self) -> None:
        self.ranges: dict[tuple[str, Version, int, int], bytes] = {}
        self._size = 0

    def add(self, key: tuple[str, Version, int, int], data: bytes) -> None:
        if self._size + len(data) > _MOST_REMEMBERED:
            self.ranges, self._size = {}, 0
        self.ranges[key] = data
        self._size += len(data)


_memory = _Memory()


class RememberedFile(RemoteFile):
    """A listed object, which is requested only for ranges that this process has not read yet."""

    def __init__(self, path: str, version: Version, open_now: Callable[[], ReadFile]) -> None:
        super().__init__(path, version.size)
        self._version, self._open_now = version, open_now
        self._file: ReadFile | None = None

    def fetch(self, offset: int, size: int) -> memoryview:
        key = self.path, self._version, offset, size
        data = _memory.ranges.get(key)
        if data is None:
            self._file = self._file or self._open_now()
            data = read_range(self._file, offset, size)
            if self._version.tag is not None and self._file.size == self.size:
                _memory.add(key, data)
        return memoryview(data)
