"""Finds the ranks of a `torch.distributed` job."""

from typing import Any

import torch.distributed as dist

from keepstep.adapters.torch import private
from keepstep.ranks.world import World


class _KeyValueStore:
    """Wraps the store of a process group. No call blocks, so all threads can share it."""

    def __init__(self, store: private.Store) -> None:
        self._store: Any = dist.PrefixStore("keepstep", store)  # type: ignore[attr-defined]
        self._known: set[str] = set()

    def put(self, values: dict[str, bytes]) -> None:
        self._store.multi_set(list(values), list(values.values()))

    def get(self, keys: list[str]) -> list[bytes]:
        # Getting a key that does not exist would block until it does.
        if (unknown := [key for key in keys if key not in self._known]) and self._store.check(
            unknown
        ):
            self._known.update(unknown)
        elif len(unknown) > 1:
            self._known.update(key for key in unknown if self._store.check([key]))
        present = [key for key in keys if key in self._known]
        found = dict(zip(present, self._store.multi_get(present) if present else (), strict=True))
        return [found.get(key, b"") for key in keys]


def world(group: object) -> World | None:
    """Return this process's rank, the world size and the key-value store of a process group.

    `group=None` means the whole job. Return `None` if `torch.distributed` is not initialized, if
    `group` is not a process group, or if the whole job is one process.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return None
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("This rank is not in the process_group. Only its members call keepstep.")
    chosen = dist.group.WORLD if group is None else group
    if not isinstance(chosen, dist.ProcessGroup) or (group is None and chosen.size() == 1):
        return None
    return World(chosen.rank(), chosen.size(), _KeyValueStore(private.store_of(chosen)))
