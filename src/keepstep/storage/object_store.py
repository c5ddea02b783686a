"""The store for buckets: S3, Google Cloud Storage and Azure, through obstore.

A bucket has no folders, locks or renames. A folder is just a prefix of some key, and a marker is a
lease that expires. An upload appears atomically, so it needs no temporary name.
"""

import contextlib
import errno
import functools
from collections.abc import Iterable, Sequence

import obstore

from keepstep.storage import thread_pool, urls
from keepstep.storage.object_clients import Connection
from keepstep.storage.object_files import ObjectReadFile
from keepstep.storage.object_survey import CachedFile, Survey
from keepstep.storage.object_uploads import ObjectReplacement, Upload
from keepstep.storage.store import Permissions, ReadFile, Store

# S3 takes this many keys in one request. obstore splits a batch for services that take fewer.
_DELETED_AT_ONCE = 1000
_DELETING_THREADS = 8


class _Lease:
    """A `Marker` without a lock, since buckets have no locks."""

    locked = False

    def release(self) -> None:
        """Do nothing, since there is no lock to release."""


class ObjectStore:
    """A `Store` for one bucket. Paths are URLs that start with `root`, as in `s3://bucket`."""

    def __init__(self, root: str, connection: Connection) -> None:
        self._root, self._connection, self._request = root, connection, connection.request

    def join(self, folder: str, name: str) -> str:
        return f"{folder}/{urls.literal(name)}"

    def split(self, path: str) -> tuple[str, str]:
        folder, _, name = path.rpartition("/")
        return (path, "") if path == self._root else (folder.removesuffix("/."), name)

    def names(self, folder: str) -> list[str]:
        key = self._key(folder)
        try:
            found = self._request(
                folder, lambda bucket: obstore.list_with_delimiter(bucket, key or None)
            )
        except FileNotFoundError as error:  # A missing bucket must not be mistaken for a new run.
            raise OSError(errno.ENXIO, "There is no such bucket", self._root) from error
        keys = [*found["common_prefixes"], *(entry["path"] for entry in found["objects"])]
        # Some tools create an empty object to represent a folder.
        names = sorted({other.rpartition("/")[2] for other in keys if other != key})
        if names or keys or not key:
            return names
        if self._is_object(folder):
            raise NotADirectoryError(errno.ENOTDIR, "Not a folder", folder)
        raise FileNotFoundError(errno.ENOENT, "No such folder", folder)

    def entries(self, folder: str) -> dict[str, bool]:
        return dict.fromkeys(self.names(folder), True)

    def exists(self, path: str) -> bool:
        if self._key(path) and self._is_object(path):
            return True
        try:
            self.names(path)
        except FileNotFoundError:
            return False
        return True

    def is_alias(self, path: str) -> bool:
        return False

    def survey(self, folder: str, prefixes: Sequence[str] = ()) -> Store:
        return _SurveyedStore(self, folder, prefixes)

    def permissions(self, paths: Iterable[str]) -> None:
        """Return `None`, since the bucket's policy controls access."""

    def with_permissions(self, permissions: Permissions | None) -> Store:
        return self

    def writable(self, folder: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def make_folder(self, folder: str, permissions: Permissions | None = None) -> None:
        """Do nothing, since a folder exists as soon as it contains a file."""

    def sync_folder(self, folder: str) -> None:
        """Do nothing, since a change is durable once its request has succeeded."""

    def remove_folder(self, folder: str) -> None:
        """Do nothing, since a folder disappears with its last file."""

    def open(self, path: str) -> ReadFile:
        if not self._key(path):
            raise IsADirectoryError(errno.EISDIR, "Not a regular file", path)
        return ObjectReadFile(self._connection, self._key(path), path)

    def create(self, path: str, size: int) -> Upload:
        return Upload(self._connection, self._key(path), path, size)

    def replacement(self, path: str, hidden: str) -> ObjectReplacement:
        return ObjectReplacement(self._connection, self._key(path), path)

    def put(self, path: str, data: bytes) -> None:
        self._request(path, lambda bucket: obstore.put(bucket, self._key(path), data))

    def link(self, source: str, path: str) -> bool:
        try:
            self._copy(source, path)
        except FileNotFoundError:
            raise
        except OSError:  # For example, the object is too large to be copied in one request.
            return False
        return True

    def delete(self, path: str) -> None:
        try:
            self._request(path, lambda bucket: obstore.delete(bucket, self._key(path)))
        except FileNotFoundError:
            return

    def delete_all(self, paths: Sequence[str]) -> None:
        for first in range(0, len(paths), _DELETED_AT_ONCE):
            batch = paths[first : first + _DELETED_AT_ONCE]
            keys = list(map(self._key, batch))
            try:
                self._request(batch[0], functools.partial(obstore.delete, paths=keys))
            except FileNotFoundError:  # Some services then leave the rest of the batch alone.
                thread_pool.run(lambda path, _: self.delete(path), batch, _DELETING_THREADS)

    def mark(self, path: str) -> _Lease:
        # A conditional request would reject its own retry if the first response was lost.
        if self._is_object(path):
            raise FileExistsError(errno.EEXIST, "File exists", path)
        self._request(path, lambda bucket: obstore.put(bucket, self._key(path), b""))
        return _Lease()

    def seize(self, path: str) -> _Lease:
        if not self._is_object(path):
            raise FileNotFoundError(errno.ENOENT, "No such file", path)
        return _Lease()

    def _key(self, path: str) -> str:
        """Return the object key for a URL, without the bucket or any `./` escapes."""
        return path[len(self._root) :].replace("/./", "/")[1:]

    def _copy(self, source: str, path: str) -> None:
        keys = self._key(source), self._key(path)
        self._request(source, lambda bucket: obstore.copy(bucket, *keys), bulk=True)
        # Azure may respond while the copy is still pending, and the object is empty until then.
        retries = self._connection.retries(path)
        while self._connection.is_azure and self._size(path) != self._size(source):
            if not retries.has_time:
                self.delete(path)
                raise OSError(errno.ETIMEDOUT, "The copy on the server did not end", path)
            retries.pause()

    def _size(self, path: str) -> int:
        return self._request(path, lambda bucket: obstore.head(bucket, self._key(path)))["size"]

    def _is_object(self, path: str) -> bool:
        try:
            self._size(path)
        except FileNotFoundError:
            return False
        return True


class _SurveyedStore(ObjectStore):
    """Answers queries about one folder from a single listing, and other queries with requests."""

    def __init__(self, store: ObjectStore, folder: str, prefixes: Sequence[str]) -> None:
        super().__init__(store._root, store._connection)
        self._folder, entries = folder, None if prefixes else store.names(folder)
        self._survey = Survey(self._connection, folder, self._key(folder), prefixes)
        entries = self._survey.entries() if entries is None else entries
        self._entries = store.names(folder) if entries is None else entries

    def entries(self, folder: str) -> dict[str, bool]:
        keys = {name: self._key(self.join(folder, name)) for name in self.names(folder)}
        return {name: self._survey.find(key) is None for name, key in keys.items()}

    def names(self, folder: str) -> list[str]:
        if folder == self._folder:
            return list(self._entries)
        if (names := self._survey.names(self._key(folder))) is not None:
            return names
        if self._survey.find(self._key(folder)) is not None:
            raise NotADirectoryError(errno.ENOTDIR, "Not a folder", folder)
        return super().names(folder)

    def exists(self, path: str) -> bool:
        key = self._key(path)
        if self._survey.covers(key):
            return self._survey.find(key) is not None or self._survey.names(key) is not None
        return super().exists(path)

    def open(self, path: str) -> ReadFile:
        key = self._key(path)
        if (version := self._survey.find(key)) is not None:
            return CachedFile(path, version, functools.partial(super().open, path))
        if self._survey.covers(key):
            raise FileNotFoundError(errno.ENOENT, "No such object", path)
        return super().open(path)
