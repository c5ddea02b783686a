"""Finds the processes of a `jax.distributed` job."""

import functools

import jax

from keepstep.adapters.jax import private
from keepstep.ranks.world import World

# Up to this many keys are read one by one, since their directory may hold many large values.
_FEW_KEYS = 16


class _KeyValueStore:
    """Wraps the key-value store of JAX's coordination service."""

    def __init__(self, client: private.Client) -> None:
        self._client = client

    def put(self, values: dict[str, bytes]) -> None:
        for key, value in values.items():
            self._client.key_value_set_bytes(f"keepstep/{key}", value, allow_overwrite=True)

    def get(self, keys: list[str]) -> list[bytes]:
        names = [f"keepstep/{key}" for key in keys]
        directories = {name.rpartition("/")[0] for name in names}
        if len(names) > _FEW_KEYS and len(directories) == 1:
            try:
                found = dict(self._client.key_value_dir_get_bytes(directories.pop()))
                return [found.get(name, b"") for name in names]
            except RuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):  # The answer is too large for gRPC.
                    raise
        return list(map(self._get, names))

    def _get(self, key: str) -> bytes:
        try:
            return bytes(self._client.key_value_try_get_bytes(key))
        except RuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
            return b""


def world(group: object) -> World | None:
    """Return this process's rank, the world size and a key-value store that all ranks share.

    Return `None` if there is only one process, or if a `group` is given, since JAX has no process
    groups.
    """
    if group is not None or not jax.distributed.is_initialized():
        return None
    return _world(*private.coordinator())


@functools.lru_cache(1)
def _world(client: private.Client, index: int, count: int) -> World | None:
    return World(index, count, _KeyValueStore(client)) if count > 1 else None
