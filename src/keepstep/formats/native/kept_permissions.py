"""Carries a checkpoint's file permissions over to the save that replaces it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keepstep.formats.native import names
from keepstep.storage.store import Permissions, Store


class KeptPermissions(NamedTuple):
    """The permissions for each kind of new file. `None` means that the umask decides.

    Attributes:
        data: The permissions for data files.
        manifest: The permissions for the manifest, and for per-rank chunk tables and graphs.
    """

    data: Permissions | None = None
    manifest: Permissions | None = None

    @classmethod
    def of(cls, store: Store, path: str, new_id: str = "") -> "KeptPermissions":
        """Read the permissions of any checkpoint at `path`, ignoring the new save `new_id`."""
        data = store.permissions(_files(store, path, new_id, is_data=True))
        manifest = store.permissions(_files(store, path, new_id, is_data=False))
        return cls(data or manifest, manifest or data)

    @classmethod
    def received(cls, sent: Sequence[Sequence[object] | None]) -> "KeptPermissions":
        """Rebuild the permissions from another rank's message."""
        return cls(*(None if one is None else Permissions._make(one) for one in sent))


def _files(store: Store, path: str, new_id: str, *, is_data: bool) -> Iterator[str]:
    """Yield the old files' paths lazily, so that a store without permissions makes no request."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        listing = store.names(path)
        saves = names.by_save(listing)
        saves.pop(new_id, None)
        # Ignore a killed writer's files, unless that writer had already replaced all the others.
        finished = [own for id_, own in saves.items() if names.marker(id_) not in own]
        if not finished and names.MANIFEST in listing:
            finished = list(saves.values())
        for name in (names.MANIFEST, *(name for own in finished for name in own)):
            if names.is_data(name) if is_data else name.endswith(".json"):
                yield store.join(path, name)
