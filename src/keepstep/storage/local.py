"""The store for local and mounted file systems."""

import contextlib
import errno
import os
import sys

from keepstep.storage import syscalls
from keepstep.storage.local_files import LocalMarker, LocalReadFile, LocalWriteFile

_LINK_REFUSED = syscalls.REFUSED | {errno.EXDEV, errno.EMLINK, errno.EACCES}
# Some file systems cannot sync a folder, and a parent may be one that we can only pass through.
_SYNC_REFUSED = syscalls.REFUSED | {errno.EACCES, errno.EBADF}


class LocalStore:
    """See `Store`."""

    def __init__(self, *, direct: bool = True) -> None:
        self._direct = direct

    def join(self, folder: str, name: str) -> str:
        return os.path.join(folder, name)

    def split(self, path: str) -> tuple[str, str]:
        return os.path.split(path)

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(folder)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        # On NFS, another host may have deleted it just now. A stale mount fails again.
        return os.listdir(folder)

    def exists(self, path: str) -> bool:
        try:
            os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def is_alias(self, path: str) -> bool:
        return os.path.islink(path)

    def survey(self, folder: str) -> "LocalStore":
        # A run behind a link to nothing is out of reach, and must not pass for one that is new.
        nearest = folder
        while not self.exists(nearest) and nearest != os.path.dirname(nearest):
            nearest = os.path.dirname(nearest)
        try:
            os.stat(nearest)
        except FileNotFoundError:
            if self.is_alias(nearest):
                cause = f"{folder} is behind a link to nothing. Mount or create what it leads to"
                raise OSError(errno.ENOLINK, cause, nearest) from None
        return self

    def make_folder(self, folder: str) -> None:
        parent = os.path.dirname(folder)
        if not os.path.isdir(folder):
            if parent != folder:
                self.make_folder(parent)
            try:
                os.mkdir(folder)
            except FileExistsError:
                if not os.path.isdir(folder):
                    raise
        # Also if it was there: whoever made it may have died before this step.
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
        return LocalWriteFile(path, size, self._direct)

    def link(self, source: str, path: str) -> bool:
        try:
            os.link(source, path)
        except OSError as error:
            if error.errno not in _LINK_REFUSED:
                raise
            return False
        return True

    def replace(self, source: str, path: str) -> None:
        """Move a file over another in one atomic step."""
        os.replace(source, path)

    def replacement(self, path: str, hidden: str) -> "LocalReplacement":
        return LocalReplacement(self, path, hidden)

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)

    def mark(self, path: str) -> LocalMarker:
        return LocalMarker(path, create=True)

    def seize(self, path: str) -> LocalMarker | None:
        try:
            return LocalMarker(path, create=False)
        except BlockingIOError:
            return None


class LocalReplacement:
    """See `Replacement`."""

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
