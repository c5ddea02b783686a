"""Finds the processes of a `jax.distributed` job."""

import jax

from keepstep.adapters.jax import private
from keepstep.ranks.world import World


class _KeyValueStore:
    """Wraps the key-value store of JAX's coordination service."""

    def __init__(self, client: private.Client) -> None:
        self._client = client

    def put(self, values: dict[str, bytes]) -> None:
        for key, value in values.items():
            self._client.key_value_set_bytes(f"keepstep/{key}", value, allow_overwrite=True)

    def get(self, keys: list[str]) -> list[bytes]:
        return [self._get(f"keepstep/{key}") for key in keys]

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
    client, index, count = private.coordinator()
    return World(index, count, _KeyValueStore(client)) if count > 1 else None
