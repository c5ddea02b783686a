"""Finds the ranks of a `torch.distributed` job."""

import weakref
from typing import Any

import torch.distributed as dist

from keepstep.adapters.torch import private
from keepstep.ranks.world import World

# The keys are weak, so that destroying a process group still closes its store.
_worlds: "weakref.WeakKeyDictionary[dist.ProcessGroup, World]" = weakref.WeakKeyDictionary()


class _KeyValueStore:
    """Wraps the store of a process group. No call waits for a key to be set."""

    def __init__(self, store: private.Store) -> None:
        self._store: Any = dist.PrefixStore("keepstep", store)  # type: ignore[attr-defined]
        self._known: set[str] = set()

    def put(self, values: dict[str, bytes]) -> None:
        self._store.multi_set(list(values), list(values.values()))
        self._known.update(values)

    def get(self, keys: list[str]) -> list[bytes]:
        # Getting a key that does not exist would block until it does.
        if unknown := [key for key in keys if key not in self._known]:
            self._find(unknown)
        present = [key for key in keys if key in self._known]
        found = dict(zip(present, self._store.multi_get(present) if present else (), strict=True))
        return [found.get(key, b"") for key in keys]

    def _find(self, keys: list[str]) -> None:
        """Learn which of some keys exist, by bisection. The store only says whether all do."""
        if self._store.check(keys):
            self._known.update(keys)
        elif half := len(keys) // 2:
            self._find(keys[:half])
            self._find(keys[half:])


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
    if (found := _worlds.get(chosen)) is None:
        store = _KeyValueStore(private.store_of(chosen))
        found = _worlds.setdefault(chosen, World(chosen.rank(), chosen.size(), store))
    return found
