"""A store that forwards its operations to rank 0, for hosts that share no disk."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from keepstep.storage.remote import RemoteFile
from keepstep.storage.store import Permissions, ReadFile, Store, WriteFile, read_range

# Sends a request to another rank's `Server`, and returns the answer.
Call = Callable[[Any], Any]
_PASSED_ON = ("names", "entries", "exists", "is_alias", "sync_folder")


class Server:
    """Runs other ranks' requests on this rank's store.

    A request is a list of an action, a path and any further arguments, such as `["read", path,
    offset, size]`.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._reading: dict[str, ReadFile] = {}
        self._writing: dict[str, WriteFile] = {}

    def __call__(self, request: list[Any]) -> Any:
        action, path, *rest = request
        if action in _PASSED_ON:
            return getattr(self._store, action)(path, *rest)
        if action == "open":
            # Open each file once, so that all ranks read the same version even if it is replaced.
            if path not in self._reading:
                self._reading[path] = self._store.open(path)
            return self._reading[path].size
        if action == "read":
            return read_range(self._reading[path], *rest)
        if action == "link":
            return self._store_with(rest[1]).link(path, rest[0])
        if action == "create":
            self._writing[path] = self._store_with(rest[1]).create(path, rest[0])
        elif action == "write":
            self._writing[path].write(rest[0], memoryview(rest[1]))
        else:
            self._writing[path].finish()
            self._writing.pop(path).close()
        return None

    def close(self) -> None:
        """Close the files that are still open."""
        files: list[ReadFile | WriteFile] = [*self._reading.values(), *self._writing.values()]
        for file in files:
            file.close()

    def _store_with(self, sent: list[object] | None) -> Store:
        return self._store.with_permissions(None if sent is None else Permissions._make(sent))


class RelayedRead(RemoteFile):
    """A `ReadFile` that is read through another rank's `Server`."""

    def __init__(self, call: Call, path: str) -> None:
        super().__init__(path, call(["open", path]))
        self._call = call

    def fetch(self, offset: int, size: int) -> memoryview:
        return memoryview(self._call(["read", self.path, offset, size]))


class _RelayedWrite:
    def __init__(self, call: Call, path: str, size: int, permissions: Permissions | None) -> None:
        call(["create", path, size, permissions])
        self._call, self._path = call, path

    def write(self, offset: int, data: memoryview) -> None:
        self._call(["write", self._path, offset, data])

    def finish(self) -> None:
        self._call(["finish", self._path])

    def close(self) -> None:
        """Do nothing, since rank 0 closes any file that was not finished."""


class RelayStore:
    """A `Store` that can read and add files through rank 0.

    Committing and deleting are left to rank 0 itself.
    """

    def __init__(self, local: Store, call: Call, permissions: Permissions | None = None) -> None:
        self.join, self.split, self._call = local.join, local.split, call
        self._local, self._permissions = local, permissions

    def names(self, folder: str) -> list[str]:
        return list(self._call(["names", folder]))

    def entries(self, folder: str) -> dict[str, bool]:
        return dict(self._call(["entries", folder]))

    def exists(self, path: str) -> bool:
        return bool(self._call(["exists", path]))

    def is_alias(self, path: str) -> bool:
        return bool(self._call(["is_alias", path]))

    def survey(self, folder: str, prefixes: Sequence[str] = ()) -> "RelayStore":
        return self

    def with_permissions(self, permissions: Permissions | None) -> "RelayStore":
        return RelayStore(self._local, self._call, permissions)

    def sync_folder(self, folder: str) -> None:
        self._call(["sync_folder", folder])

    def open(self, path: str) -> ReadFile:
        return RelayedRead(self._call, path)

    def create(self, path: str, size: int) -> WriteFile:
        return _RelayedWrite(self._call, path, size, self._permissions)

    def link(self, source: str, path: str) -> bool:
        return bool(self._call(["link", source, path, self._permissions]))

    def _not_ours(self, *_: object) -> NoReturn:
        raise PermissionError("With io_device, only the first rank commits and deletes.")

    make_folder = remove_folder = replacement = delete = mark = seize = _not_ours
    permissions = writable = put = delete_all = _not_ours
