"""`jax.distributed`: finding the processes of a job."""

from typing import Any

import jax

from keepstep.adapters.jax import private
from keepstep.ranks.world import World


class _KeyValueStore:
    """The key-value store of JAX's coordinator."""

    def __init__(self, client: Any) -> None:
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


def world(group: Any) -> World | None:
    """See `Capabilities`."""
    if group is not None or not jax.distributed.is_initialized():
        return None
    client, index, count = private.coordinator()
    return World(index, count, _KeyValueStore(client)) if count > 1 else None
