"""The processes of a job, and the store through which they talk."""

from dataclasses import dataclass
from typing import Protocol


class KeyValueStore(Protocol):
    """A key-value store that all ranks see, and that any thread may use."""

    def put(self, values: dict[str, bytes]) -> None:
        """Set some keys. They become visible in order."""

    def get(self, keys: list[str]) -> list[bytes]:
        """The values, without waiting. A key that has never been set gives no bytes."""


@dataclass(frozen=True)
class World:
    """The processes that save and restore together, as one of them sees it."""

    rank: int = 0
    size: int = 1
    key_value_store: KeyValueStore | None = None
