"""The store for local and mounted file systems."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from keepstep.storage import permissions as local_permissions
from keepstep.storage import syscalls
from keepstep.storage.local_files import LocalMarker, LocalReadFile, LocalWriteFile
from keepstep.storage.store import Permissions

T = TypeVar("T")

_LINK_REFUSED = syscalls.REFUSED | {errno.EXDEV, errno.EMLINK, errno.EACCES}
# Some file systems cannot sync a folder, and we may lack permission to open a parent folder.
_SYNC_REFUSED = syscalls.REFUSED | {errno.EACCES, errno.EBADF}


class LocalStore:
    """A `Store` for a local or mounted file system."""

    def __init__(self, *, direct: bool = True, permissions: Permissions | None = None) -> None:
        self._direct, self._permissions = direct, permissions

    def join(self, folder: str, name: str) -> str:
        return os.path.join(folder, name)

    def split(self, path: str) -> tuple[str, str]:
        return os.path.split(path)

    def names(self, folder: str) -> list[str]:
        return _listed(os.listdir, folder)

    def entries(self, folder: str) -> dict[str, bool]:
        return _listed(_entries, folder)

    def exists(self, path: str) -> bool:
        try:
            os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def is_alias(self, path: str) -> bool:
        return os.path.islink(path)

    def survey(self, folder: str, prefixes: Sequence[str] = ()) -> "LocalStore":
        # A run behind a dangling symlink is unreachable, and must not be mistaken for a new run.
        nearest = folder
        while not self.exists(nearest) and nearest != os.path.dirname(nearest):
            nearest = os.path.dirname(nearest)
        try:
            os.stat(nearest)
        except FileNotFoundError:
            if self.is_alias(nearest):
                cause = f"{folder} is behind a dangling symlink. Mount or create its target"
                raise OSError(errno.ENOLINK, cause, nearest) from None
        return self

    def permissions(self, paths: Iterable[str]) -> Permissions | None:
        return local_permissions.common_to(paths)

    def with_permissions(self, permissions: Permissions | None) -> "LocalStore":
        return LocalStore(direct=self._direct, permissions=permissions)

    def writable(self, folder: str) -> contextlib.AbstractContextManager[None]:
        return local_permissions.writable(folder)

    def make_folder(self, folder: str, permissions: Permissions | None = None) -> None:
        parent = os.path.dirname(folder)
        if not os.path.isdir(folder):
            if parent != folder:
                self.make_folder(parent)
            try:
                os.mkdir(folder)
                if permissions is not None:
                    local_permissions.apply(folder, permissions)
            except FileExistsError:
                if not os.path.isdir(folder):
                    raise
        # Sync even if the folder existed, because its creator may have died before syncing.
        try:
            self.sync_folder(parent)
        except OSError as error:
            if error.errno != errno.EROFS:  # A volume may be mounted on a read-only root.
                raise

    def sync_folder(self, folder: str) -> None:
        if sys.platform == "win32":
            return
        try:
            fd = os.open(folder, os.O_RDONLY)
            try:
                with syscalls.naming(folder):
                    syscalls.sync(fd)
            finally:
                os.close(fd)
        except OSError as error:
            if error.errno not in _SYNC_REFUSED:
                raise

    def remove_folder(self, folder: str) -> None:
        try:
            os.rmdir(folder)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise

    def open(self, path: str) -> LocalReadFile:
        return LocalReadFile(path, direct=self._direct)

    def create(self, path: str, size: int) -> LocalWriteFile:
        return LocalWriteFile(path, size, self._direct, self._permissions)

    def put(self, path: str, data: bytes) -> None:
        flags = os.O_WRONLY | os.O_CREAT | syscalls.BINARY | syscalls.NO_WAIT
        try:
            fd = os.open(path, flags, 0o666)
        except FileNotFoundError:
            with contextlib.suppress(FileExistsError):
                os.mkdir(os.path.dirname(path))
            fd = os.open(path, flags, 0o666)
        # Truncating first would lose the old contents to a kill, and make ext4 flush the new ones.
        with open(fd, "wb") as file:
            file.write(data)
            file.truncate()

    def link(self, source: str, path: str) -> bool:
        if self._permissions is not None and self.permissions([source]) != self._permissions:
            return False
        try:
            os.link(source, path)
        except OSError as error:
            if error.errno not in _LINK_REFUSED:
                raise
            return False
        return True

    def modified(self, path: str) -> int | None:
        """Return when a file was last written, in nanoseconds, or `None` if it is missing."""
        try:
            return os.stat(path).st_mtime_ns
        except FileNotFoundError:
            return None

    def replace(self, source: str, path: str) -> None:
        """Atomically rename `source` to `path`, replacing any file that is there."""
        os.replace(source, path)

    def replacement(self, path: str, hidden: str) -> "LocalReplacement":
        store = self.with_permissions(self.permissions([path]) or self._permissions)
        return LocalReplacement(store, path, hidden)

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)

    def delete_all(self, paths: Sequence[str]) -> None:
        for path in paths:
            self.delete(path)

    def mark(self, path: str) -> LocalMarker:
        return LocalMarker(path, create=True, permissions=self._permissions)

    def seize(self, path: str) -> LocalMarker | None:
        try:
            return LocalMarker(path, create=False)
        except BlockingIOError:
            return None


def _listed(list_folder: Callable[[str], T], folder: str) -> T:
    """Call `list_folder`, and try once more if NFS reports a stale file handle."""
    try:
        return list_folder(folder)
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
    # On NFS, another host may have just deleted the folder. If the mount itself is stale, the
    # second attempt fails too.
    return list_folder(folder)


def _entries(folder: str) -> dict[str, bool]:
    with os.scandir(folder) as found:
        return {entry.name: not entry.is_file(follow_symlinks=False) for entry in found}


class LocalReplacement:
    """Replaces a file atomically, by writing under a hidden name and then renaming into place."""

    def __init__(self, store: LocalStore, path: str, hidden: str) -> None:
        self._store, self._path, self._hidden = store, path, hidden
        self._is_published = False

    def create(self, size: int) -> LocalWriteFile:
        return self._store.create(self._hidden, size)

    def publish(self) -> None:
        self._store.replace(self._hidden, self._path)
        self._is_published = True

    def discard(self) -> None:
        if not self._is_published:
            self._store.delete(self._hidden)
