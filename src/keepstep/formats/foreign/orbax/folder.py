"""Gives both keepstep and tensorstore access to the files of an Orbax folder.

tensorstore cannot read through a `Store`. So it reads a local folder by itself, and any other
through a server on 127.0.0.1, which fetches only the byte ranges that tensorstore asks for.
"""

import os
import shutil
import tempfile
import weakref
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, TypeVar

from keepstep.formats import diagnose
from keepstep.formats.foreign import file_streams, source_files
from keepstep.storage.local import LocalStore
from keepstep.storage.loopback import ServedFolder
from keepstep.storage.store import Store

T = TypeVar("T")

# A zarr 3 array has one level of folders for each axis.
_DEEPEST = 80
_BLOCK = 16 << 20


@dataclass(frozen=True)
class Folder:
    """A step's folder, or the folder of one of its items.

    Attributes:
        shown: The folder's name in messages.
        files: The relative paths of all files under the folder.
        served: The server for the step, unless `store` is the local file system.
        prefix: The folder's path within the step.
    """

    store: Store
    path: str
    shown: str
    files: list[str]
    served: ServedFolder | None = None
    prefix: str = ""

    @cached_property
    def names(self) -> list[str]:
        """The folder's own entries."""
        return self.store.names(self.path)

    def file(self, name: str) -> str:
        """Return the path of a file under the folder."""
        return reduce(self.store.join, name.split("/"), self.path)

    def json(self, name: str, kind: type[T], what: str) -> T:
        """Parse one of the folder's files. `what` describes the file in errors."""
        return source_files.json_at(self.store, self.file(name), kind, what)

    def below(self, name: str) -> "Folder":
        """Return a subfolder."""
        files = [file[len(name) + 1 :] for file in self.files if file.startswith(f"{name}/")]
        shown, prefix = f"{self.shown}/{name}", f"{self.prefix}{name}/"
        return replace(self, path=self.file(name), shown=shown, files=files, prefix=prefix)

    def kvstore(self) -> dict[str, Any]:
        """Return the specification with which tensorstore opens the folder."""
        if self.served is None:
            return {"driver": "file", "path": f"{self.path}/"}
        return {"driver": "http", "base_url": self.served.url, "path": self.prefix}


def open_folder(store: Store, path: str, index: str, owner: object) -> Folder:
    """List a folder and make it readable. `index` is the file that identified it.

    If the folder is remote and cannot be served, it is copied to a temporary folder, which lasts
    as long as `owner`.
    """
    folder = Folder(store, path, path, _files_under(store.survey(path), path, index))
    if isinstance(store, LocalStore):
        return folder
    with suppress(OSError):
        return replace(folder, served=ServedFolder(store, path, folder.files))
    local = tempfile.mkdtemp(prefix="keepstep-")
    weakref.finalize(owner, shutil.rmtree, local, ignore_errors=True)
    for name in folder.files:
        os.makedirs(os.path.dirname(target := os.path.join(local, name)), exist_ok=True)
        with closing(store.open(folder.file(name))) as file, open(target, "wb") as output:
            shutil.copyfileobj(file_streams.as_stream(file), output, _BLOCK)
    return replace(folder, store=LocalStore(), path=local)


def _files_under(store: Store, folder: str, index: str, depth: int = 0) -> list[str]:
    """List a folder's files recursively. Symlinks are checked, as tensorstore follows them."""
    if depth > _DEEPEST:
        raise diagnose.unreadable(folder, "its folders are nested too deeply, or form a cycle")
    files = []
    for name in sorted(store.names(folder)):
        source_files.refuse_link_out(store, path := store.join(folder, name), index)
        if store.is_alias(path) and os.path.isdir(path):
            raise diagnose.unreadable(path, "it is a link to a folder. Copy it with cp -rL")
        try:
            files += [f"{name}/{below}" for below in _files_under(store, path, index, depth + 1)]
        except (NotADirectoryError, FileNotFoundError):
            files.append(name)
    return files
