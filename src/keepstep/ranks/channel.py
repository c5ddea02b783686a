"""Sending messages of any size through a key-value store, and waiting for them."""

import os
import time
from collections.abc import Mapping
from typing import Any

from msgspec import msgpack

from keepstep.ranks.world import World
from keepstep.runtime import errors
from keepstep.runtime.warnings import current_scope

# The length of the random token that starts each message. The reply repeats the token.
TOKEN = 8
# Messages are split into parts of this size, since the stores refuse much larger values.
_PART_BYTES = 2 << 20
_WARN_SECONDS = 30.0
# For each rank that polls, the first pause is this long, and later ones grow to this long. So
# however large a job is, its long waits cost the store about a thousand polls a second.
_FIRST_PAUSE, _LAST_PAUSE = 2.5e-5, 1e-3
_PROCESS_NONCE = os.urandom(TOKEN)

ALONE = (
    "Every rank has to make the same calls to keepstep, in the same order. To save or restore on "
    "one rank alone, as under `if rank == 0:`, pass options=CheckpointOptions(local=True)."
)


def this_process() -> bytes:
    """Return a unique id for this process, which differs even from earlier ones with its pid."""
    return _PROCESS_NONCE + str(os.getpid()).encode()


class Channel:
    """A namespace in the key-value store. Its keys are reused, so the store does not grow.

    A method raises `ConnectionError` if the store has gone, and `SilentStoreError` if the store has
    not answered for `timeout` seconds.
    """

    def __init__(self, world: World, name: str, timeout: float) -> None:
        self._world, self._name, self._timeout = world, name, timeout

    def key(self, kind: str, rank: int) -> str:
        """Return the key under which one rank's messages of one kind are stored."""
        return f"{self._name}/{kind}/{rank}"

    def clear_all(self, kind: str) -> None:
        """Empty every rank's key of one kind.

        A store reads many keys in one request only if all of them exist.
        """
        self.put({self.key(kind, rank): b"" for rank in range(self._world.size)})

    def take_over(self) -> None:
        """On rank 0: clear all ranks' requests and publish this process's id, unless it already
        has.

        An elastic job's store may outlive its processes, and still hold their last messages. A live
        rank whose request was cleared sees the new id, and posts the request again.
        """
        host, life = self.key("host", 0), this_process()
        if self.get([host]) != [life]:
            self.clear_all("beat")
            self.clear_all("ask")
            self.put({host: life})

    def post(self, messages: Mapping[str, tuple[bytes, object]]) -> None:
        """Post messages. `messages` maps each key to a token and a message."""
        values = {}
        for key, (token, message) in messages.items():
            data = msgpack.encode(message)
            starts = range(_PART_BYTES, len(data), _PART_BYTES)
            for index, start in enumerate(starts):
                self.put({_part(key, index): data[start : start + _PART_BYTES]})
            values[key] = token + len(starts).to_bytes(4, "big") + data[:_PART_BYTES]
        self.put(values)

    def read(self, key: str, raw: bytes) -> Any:
        """Decode a message, given its key and its first part `raw`. Fetches any further parts."""
        count = int.from_bytes(raw[TOKEN : TOKEN + 4], "big")
        parts = (self.get([_part(key, index)])[0] for index in range(count))
        return msgpack.decode(b"".join([raw[TOKEN + 4 :], *parts]))

    def clear(self, key: str, raw: bytes) -> None:
        """Empty the keys of a message that has been read. `raw` is the message's first part."""
        count = int.from_bytes(raw[TOKEN : TOKEN + 4], "big")
        self.put(dict.fromkeys([key, *(_part(key, index) for index in range(count))], b""))

    def put(self, values: dict[str, bytes]) -> None:
        """Set keys to raw bytes."""
        self.exchange(values, [])

    def get(self, keys: list[str]) -> list[bytes]:
        """Return the current raw bytes of some keys, without waiting for them to be set."""
        return self.exchange({}, keys)

    def exchange(self, values: dict[str, bytes], keys: list[str]) -> list[bytes]:
        """Set `values` and then get `keys`, which is quicker than calling `put` and `get`."""
        store = self._world.key_value_store
        assert store is not None

        def work() -> list[bytes]:
            if values:
                store.put(values)
            return store.get(keys) if keys else []

        try:
            return self._world.store_thread.call(work, self._timeout)
        except RuntimeError as error:
            cause = errors.printable(str(error).partition("\n")[0])
            raise ConnectionError(
                f"Lost the other ranks, as when the first dies: {cause}"
            ) from None
        except (KeyboardInterrupt, SystemExit):
            self._timeout = 0  # Cleaning up after Ctrl-C must not wait for a silent store.
            raise


def _part(key: str, index: int) -> str:
    """Return the key of a later part of a message.

    It is not beside the first parts, since JAX's store reads those as a whole directory.
    """
    return f"parts/{index}/{key}"


class Watch:
    """Paces a polling loop, and detects ranks whose heartbeat has stopped for too long.

    `crowd` is as for `pause`.
    """

    def __init__(self, channel: Channel, timeout: float, crowd: int) -> None:
        self._channel, self._timeout, self._crowd = channel, timeout, crowd
        self._began = self._checked = time.monotonic()
        self._heartbeats: dict[int, tuple[bytes, float]] = {}
        self._warnings = current_scope().fresh()

    def silent(self, ranks: list[int]) -> list[int]:
        """Sleep briefly, and return those of `ranks` that have sent no heartbeat in time."""
        pause(self._began, self._crowd)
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


def pause(began: float, crowd: int) -> None:
    """Sleep between two polls, for longer as the wait since `began` goes on.

    `crowd` is how many ranks may be polling in the same way, which is usually the world size.
    """
    longest = min(max(crowd * _LAST_PAUSE, 0.02), 2.0)
    time.sleep(min(crowd * _FIRST_PAUSE + (time.monotonic() - began) / 16, longest))
