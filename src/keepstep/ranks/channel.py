"""Messages of any size in a key-value store, and waiting for them."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

from msgspec import msgpack

from keepstep.ranks.world import KeyValueStore
from keepstep.runtime import errors
from keepstep.runtime.warnings import warn

# A message begins with this many random bytes, which its answer repeats.
TOKEN = 8
# The engines refuse values that are much larger.
_PIECE = 2 << 20
_PATIENCE = 30.0
_LIFE = os.urandom(TOKEN)

ALONE = (
    "Every rank has to make the same calls to keepstep, in the same order. To save or restore on "
    "one rank alone, as under `if rank == 0:`, pass options=CheckpointOptions(local=True)."
)


def this_process() -> bytes:
    """Something that tells this process from any other, also from an earlier one with its id."""
    return _LIFE + str(os.getpid()).encode()


class Channel:
    """The keys of one channel. Each is written over again and again, so none pile up."""

    def __init__(self, key_value_store: KeyValueStore | None, name: str) -> None:
        self._store, self._name = key_value_store, name

    def key(self, kind: str, rank: int) -> str:
        """The key of a rank's box of some kind."""
        return f"{self._name}/{kind}/{rank}"

    def take_over(self, size: int) -> None:
        """On rank 0, drop what was asked before this process came, and tell the others so.

        An elastic job's store may outlive its processes, and hold their last messages.
        """
        host, life = self.key("host", 0), this_process()
        if self.get([host]) != [life]:
            self.put({self.key("ask", rank): b"" for rank in range(1, size)} | {host: life})

    def post(self, messages: dict[str, tuple[bytes, Any]]) -> None:
        """Leave messages, each with its token."""
        values = {}
        for key, (token, message) in messages.items():
            data = msgpack.encode(message)
            starts = range(_PIECE, len(data), _PIECE)
            for index, start in enumerate(starts):
                self.put({f"{key}+{index}": data[start : start + _PIECE]})
            values[key] = token + len(starts).to_bytes(4, "big") + data[:_PIECE]
        self.put(values)

    def read(self, key: str, raw: bytes) -> Any:
        """The message whose first piece was found under a key."""
        count = int.from_bytes(raw[TOKEN : TOKEN + 4], "big")
        pieces = (self.get([f"{key}+{index}"])[0] for index in range(count))
        return msgpack.decode(b"".join([raw[TOKEN + 4 :], *pieces]))

    def clear(self, key: str, raw: bytes) -> None:
        """Free the memory of a message that has been read."""
        count = int.from_bytes(raw[TOKEN : TOKEN + 4], "big")
        self.put(dict.fromkeys([key, *(f"{key}+{index}" for index in range(count))], b""))

    def put(self, values: dict[str, bytes]) -> None:
        """Set keys as they are."""
        with self._connected() as key_value_store:
            key_value_store.put(values)

    def get(self, keys: list[str]) -> list[bytes]:
        """What is under some keys now."""
        with self._connected() as key_value_store:
            return key_value_store.get(keys)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[KeyValueStore]:
        assert self._store is not None
        try:
            yield self._store
        except RuntimeError as error:
            cause = errors.printable(str(error).partition("\n")[0])
            raise ConnectionError(
                f"Lost the other ranks, as when the first dies: {cause}"
            ) from None


class Watch:
    """Paces a wait, and tells which ranks have been silent for too long."""

    def __init__(self, channel: Channel, timeout: float) -> None:
        self._channel, self._timeout = channel, timeout
        self._began = self._looked = time.monotonic()
        self._signs: dict[int, tuple[bytes, float]] = {}
        self._warned = False

    def silent(self, ranks: list[int]) -> list[int]:
        """Pause, and return those of the awaited ranks whose time is up."""
        pause(self._began)
        if (now := time.monotonic()) - self._looked < min(self._timeout / 8, 5.0):
            return []
        self._looked = now
        beats = self._channel.get([self._channel.key("beat", rank) for rank in ranks])
        for rank, beat in zip(ranks, beats, strict=True):
            if self._signs.setdefault(rank, (beat, self._began))[0] != beat:
                self._signs[rank] = beat, now
        slow = [str(rank) for rank in ranks if now - self._signs[rank][1] > _PATIENCE]
        if slow and not self._warned:
            self._warned = True
            warn("waiting-for-rank", f"Still waiting for rank {errors.listed(slow)}. {ALONE}")
        return [rank for rank in ranks if now - self._signs[rank][1] > self._timeout]


def pause(began: float) -> None:
    """Sleep between two looks, the longer the longer the wait has been."""
    time.sleep(min(max((time.monotonic() - began) / 16, 5e-5), 0.02))
