"""The permissions of a checkpoint, for the files of the save that replaces it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keepstep.formats.native import names
from keepstep.storage.store import Permissions, Store


class KeptPermissions(NamedTuple):
    """The permissions for each kind of new file. With `None`, the umask decides.

    Attributes:
        data: For data files.
        manifest: For the manifest, and for the tables and graphs that hold parts of it.
    """

    data: Permissions | None = None
    manifest: Permissions | None = None

    @classmethod
    def of(cls, store: Store, path: str, new_id: str = "") -> "KeptPermissions":
        """Those of the checkpoint at a path, if any. `new_id` is the save that is being written."""
        data = store.permissions(_files(store, path, new_id, is_data=True))
        manifest = store.permissions(_files(store, path, new_id, is_data=False))
        return cls(data or manifest, manifest or data)

    @classmethod
    def received(cls, sent: Sequence[Sequence[object] | None]) -> "KeptPermissions":
        """Those that another rank has sent."""
        return cls(*(None if one is None else Permissions._make(one) for one in sent))


def _files(store: Store, path: str, new_id: str, *, is_data: bool) -> Iterator[str]:
    """A generator, so that a store without permissions makes no request."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        listing = store.names(path)
        saves = names.by_save(listing)
        saves.pop(new_id, None)
        # A killed writer's files do not count, unless it got as far as to replace all others.
        finished = [own for id_, own in saves.items() if names.marker(id_) not in own]
        if not finished and names.MANIFEST in listing:
            finished = list(saves.values())
        for name in (names.MANIFEST, *(name for own in finished for name in own)):
            if names.is_data(name) if is_data else name.endswith(".json"):
                yield store.join(path, name)
