"""Sending messages of any size through a key-value store, and waiting for them."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import msgpack

from keepstep.ranks.world import KeyValueStore
from keepstep.runtime import errors
from keepstep.runtime.warnings import current_scope

# The length of the random token that starts each message. The reply repeats the token.
TOKEN = 8
# Messages are split into parts of this size, since the stores refuse much larger values.
_PART_BYTES = 2 << 20
_WARN_SECONDS = 30.0
_PROCESS_NONCE = os.urandom(TOKEN)

ALONE = (
    "Every rank has to make the same calls to keepstep, in the same order. To save or restore on "
    "one rank alone, as under `if rank == 0:`, pass options=CheckpointOptions(local=True)."
)


def this_process() -> bytes:
    """Return a unique id for this process, which differs even from earlier ones with its pid."""
    return _PROCESS_NONCE + str(os.getpid()).encode()


class Channel:
    """A namespace in the key-value store. Its keys are reused, so the store does not grow."""

    def __init__(self, key_value_store: KeyValueStore | None, name: str) -> None:
        self._store, self._name = key_value_store, name

    def key(self, kind: str, rank: int) -> str:
        """Return the key under which one rank's messages of one kind are stored."""
        return f"{self._name}/{kind}/{rank}"

    def take_over(self, size: int) -> None:
        """On rank 0: clear all ranks' requests and publish this process's id, unless it already
        has.

        An elastic job's store may outlive its processes, and still hold their last messages. A live
        rank whose request was cleared sees the new id, and posts the request again. `size` is the
        world size.
        """
        host, life = self.key("host", 0), this_process()
        if self.get([host]) != [life]:
            self.put({self.key("ask", rank): b"" for rank in range(1, size)} | {host: life})

    def post(self, messages: Mapping[str, tuple[bytes, object]]) -> None:
        """Post messages. `messages` maps each key to a token and a message."""
        values = {}
        for key, (token, message) in messages.items():
            data = msgpack.encode(message)
            starts = range(_PART_BYTES, len(data), _PART_BYTES)
            for index, start in enumerate(starts):
                self.put({f"{key}+{index}": data[start : start + _PART_BYTES]})
            values[key] = token + len(starts).to_bytes(4, "big") + data[:_PART_BYTES]
        self.put(values)

    def read(self, key: str, raw: bytes) -> Any:
        """Decode a message, given its key and its first part `raw`. Fetches any further parts."""
        count = int.from_bytes(raw[TOKEN : TOKEN + 4], "big")
        parts = (self.get([f"{key}+{index}"])[0] for index in range(count))
        return msgpack.decode(b"".join([raw[TOKEN + 4 :], *parts]))

    def clear(self, key: str, raw: bytes) -> None:
        """Empty the keys of a message that has been read. `raw` is the message's first part."""
        count = int.from_bytes(raw[TOKEN : TOKEN + 4], "big")
        self.put(dict.fromkeys([key, *(f"{key}+{index}" for index in range(count))], b""))

    def put(self, values: dict[str, bytes]) -> None:
        """Set keys to raw bytes."""
        with self._connected() as key_value_store:
            key_value_store.put(values)

    def get(self, keys: list[str]) -> list[bytes]:
        """Return the current raw bytes of some keys, without waiting."""
        with self._connected() as key_value_store:
            return key_value_store.get(keys)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[KeyValueStore]:
        """Yield the key-value store, and turn its `RuntimeError` into a `ConnectionError`."""
        assert self._store is not None
        try:
            yield self._store
        except RuntimeError as error:
            cause = errors.printable(str(error).partition("\n")[0])
            raise ConnectionError(
                f"Lost the other ranks, as when the first dies: {cause}"
            ) from None


class Watch:
    """Paces a polling loop, and detects ranks whose heartbeat has stopped for too long."""

    def __init__(self, channel: Channel, timeout: float) -> None:
        self._channel, self._timeout = channel, timeout
        self._began = self._checked = time.monotonic()
        self._heartbeats: dict[int, tuple[bytes, float]] = {}
        self._warnings = current_scope().fresh()

    def silent(self, ranks: list[int]) -> list[int]:
        """Sleep briefly, and return those of `ranks` that have sent no heartbeat in time."""
        pause(self._began)
        if (now := time.monotonic()) - self._checked < min(self._timeout / 8, 5.0):
            return []
        self._checked = now
        beats = self._channel.get([self._channel.key("beat", rank) for rank in ranks])
        for rank, beat in zip(ranks, beats, strict=True):
            if self._heartbeats.setdefault(rank, (beat, self._began))[0] != beat:
                self._heartbeats[rank] = beat, now
        if slow := [str(rank) for rank in ranks if now - self._heartbeats[rank][1] > _WARN_SECONDS]:
            message = f"Still waiting for rank {errors.listed(slow)}. {ALONE}"
            self._warnings.warn("waiting-for-rank", message, once=True)
        return [rank for rank in ranks if now - self._heartbeats[rank][1] > self._timeout]


def pause(began: float) -> None:
    """Sleep between two polls. The sleep grows with the time since `began`, up to 20 ms."""
    time.sleep(min(max((time.monotonic() - began) / 16, 5e-5), 0.02))
