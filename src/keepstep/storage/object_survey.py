"""Inspects all checkpoints of a run in a bucket without sending one request per checkpoint.

One listing request returns the name, size and version of up to a thousand objects. The bytes that
are read from an object, usually a manifest header, are cached for as long as listings show the same
version.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import obstore

from keepstep.storage.object_clients import Client, Connection
from keepstep.storage.remote import RemoteFile
from keepstep.storage.store import ReadFile, read_range

if TYPE_CHECKING:
    from obstore import ObjectMeta

_PAGE = 1000
_CACHE_BYTES = 32 << 20


class Version(NamedTuple):
    """The metadata that distinguishes one version of an object from another."""

    size: int
    tag: str | None
    modified: object


class Survey:
    """A recursive listing of the objects below a folder.

    An entry of the folder that contains very many objects, such as a dataset, is skipped. If
    `prefixes` are given and the folder has more than one page of objects, only the entries whose
    names start with one of those prefixes are listed.
    """

    def __init__(
        self, connection: Connection, folder: str, key: str, prefixes: Sequence[str] = ()
    ) -> None:
        self._prefix, self._name_prefixes = f"{key}/" if key else "", tuple(prefixes)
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
        """Return whether everything at or below a key has been listed."""
        inside = self._complete and key.startswith(self._prefix)
        entry = self._entry_of(key)
        # An object whose name equals a prefix may sort before the offset at which listing began.
        is_listed = entry.startswith(self._listed) and key[len(self._prefix) :] not in self._listed
        return inside and is_listed and entry not in self._skipped

    def entries(self) -> list[str] | None:
        """Return the names in the folder, or `None` if the listing is empty or incomplete."""
        if not (self._complete and (names := self._folders.get(self._prefix[:-1]))):
            return None
        return sorted(name for name in names if name.startswith(self._listed))

    def find(self, key: str) -> Version | None:
        """Return the version of the object with this key, or `None` if it was not listed."""
        # Some tools create an empty object to represent a folder.
        return self._objects.get(key) if self.covers(key) and key not in self._folders else None

    def names(self, key: str) -> list[str] | None:
        """Return the entries of the folder with this key, or `None` if it was not listed."""
        return sorted(self._folders[key]) if self.covers(key) and key in self._folders else None

    def _list(self, client: Client) -> bool:
        """List the folder, and return whether that succeeded.

        It fails if the folder has too many objects to list them all, and the server's keys are
        unsorted, so that the listing cannot skip ahead.
        """
        self._objects, self._skipped, self._listed = {}, set(), ("",)
        if self._name_prefixes:
            first = next(obstore.list(client, self._prefix or None, chunk_size=_PAGE), [])
            self._add(first)
            if len(first) < _PAGE:
                return True
            if not self._is_sorted():
                return False
            if all(prefix.strip(".") for prefix in self._name_prefixes):
                self._listed = self._name_prefixes
        return all(self._list_prefix(client, beginning) for beginning in set(self._listed))

    def _list_prefix(self, client: Client, beginning: str) -> bool:
        """List the entries that start with `beginning`, skipping any that fills a whole page.

        Return `False` if such an entry cannot be skipped.
        """
        offset = self._prefix + _just_before(beginning) if beginning else None
        while large := self._list_from(client, offset, beginning):
            if not (self._name_prefixes or self._is_sorted()):
                return False
            self._skipped.add(large)
            offset = f"{self._prefix}{large}/\U0010ffff"
        return True

    def _list_from(self, client: Client, offset: str | None, beginning: str) -> str | None:
        """List from `offset` to the end of the entries that start with `beginning`.

        If a single entry fills a whole page, stop there and return the name of that entry.
        """
        for page in obstore.list(client, self._prefix or None, offset=offset, chunk_size=_PAGE):
            self._add(page)
            entries = {self._entry_of(meta["path"]) for meta in page}
            if any(entry[: len(beginning)] > beginning for entry in entries):
                break
            if len(page) >= _PAGE and len(entries) == 1 and entries.isdisjoint(self._skipped):
                return entries.pop()
        return None

    def _add(self, page: Sequence["ObjectMeta"]) -> None:
        for meta in page:
            version = Version(meta["size"], meta["e_tag"], meta["last_modified"])
            self._objects[meta["path"]] = version

    def _is_sorted(self) -> bool:
        """Return whether the keys came sorted. If not, a listing cannot start at an offset."""
        return list(self._objects) == sorted(self._objects)

    def _entry_of(self, key: str) -> str:
        """Return the name of the folder's direct child that a key is, or lies under."""
        return key[len(self._prefix) :].partition("/")[0]


def _just_before(name: str) -> str:
    """Return a listing offset that sorts just before `name`.

    Using the name itself does not work on SeaweedFS, which then omits the contents of the folder
    with that name.
    """
    earlier = chr(ord(name[-1]) - 1)
    return f"{name[:-1]}{earlier}\U0010ffff" if earlier.isprintable() else name


class _RangeCache:
    """A cache of byte ranges that have been read from objects. It is cleared when it is full."""

    def __init__(self) -> None:
        self.ranges: dict[tuple[str, Version, int, int], bytes] = {}
        self._size = 0

    def add(self, key: tuple[str, Version, int, int], data: bytes) -> None:
        if self._size + len(data) > _CACHE_BYTES:
            self.ranges, self._size = {}, 0
        self.ranges[key] = data
        self._size += len(data)


_cache = _RangeCache()


class CachedFile(RemoteFile):
    """A listed object whose byte ranges are served from the process's cache where possible."""

    def __init__(self, path: str, version: Version, open_now: Callable[[], ReadFile]) -> None:
        super().__init__(path, version.size)
        self._version, self._open_now = version, open_now
        self._file: ReadFile | None = None

    def fetch(self, offset: int, size: int) -> memoryview:
        key = self.path, self._version, offset, size
        data = _cache.ranges.get(key)
        if data is None:
            self._file = self._file or self._open_now()
            data = read_range(self._file, offset, size)
            if self._version.tag is not None and self._file.size == self.size:
                _cache.add(key, data)
        return memoryview(data)
