"""Running one operation on all ranks, as a series of rounds that rank 0 coordinates.

In a *round*, every rank sends a message to rank 0 and waits for rank 0's answer.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from msgspec import msgpack

from keepstep.ranks.channel import ALONE, TOKEN, Channel, Watch, pause
from keepstep.ranks.failures import PackedError, most_serious, pack, unpack
from keepstep.ranks.store_thread import SilentStoreError
from keepstep.ranks.world import World
from keepstep.runtime import errors

T = TypeVar("T")

_DEPARTURE_SECONDS = 10.0
_ROUND, _CALL, _ERROR = range(3)
_LOST = ConnectionError, SilentStoreError


@dataclass
class Answer:
    """Rank 0's result for a round: `common` goes to all ranks, and `each[rank]` to one rank."""

    common: object = None
    each: Sequence[object] | None = None


class Rendezvous:
    """Coordinates one operation of all ranks, such as a save.

    Messages can be anything that msgspec encodes.

    Attributes:
        timeout: Seconds to wait for a rank that sends no heartbeat, or for the key-value store.
        serve: On rank 0, the function that handles the requests that other ranks send with `call`.
        scattered: Whether the operation failed without hearing from all ranks, so that some of them
            may still be working on it.
        seconds_in_rounds: How long this rank has spent in rounds, which includes all its waiting.
    """

    def __init__(self, world: World, timeout: float, channel: str = "main") -> None:
        self.rank, self.size = world.rank, world.size
        self._channel = Channel(world, channel, timeout)
        # Rank 0 polls alone, and all ranks wait for it. But each of its polls reads many keys.
        self._crowd = world.size if world.rank else 1 + world.size // 8
        self.serve: Callable[[Any], object] | None = None
        self.scattered, self.timeout = False, timeout
        self.seconds_in_rounds = 0.0
        self._answered: dict[int, bytes] = {}
        self._agreed_error: BaseException | None = None
        self._over, self._calling = threading.Event(), threading.Lock()

    def __enter__(self) -> Self:
        if self.size > 1:
            if self.rank == 0:
                try:
                    self._channel.take_over()
                except _LOST:
                    self.scattered = True
                    raise
            with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                threading.Thread(target=self._beat, name="keepstep-ranks", daemon=True).start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self._share(error)
        finally:
            self._over.set()
            self._await_departures()

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """A context manager that sends an error in its block to the other ranks.

        The failing rank waits until the others have stopped too, before the error propagates.
        """
        try:
            yield
        except BaseException as error:
            self._share(error)
            raise

    def agree(self, label: str = "") -> None:
        """Wait for all ranks, and raise if any of them has failed."""
        self.round(label, None, lambda _: Answer())

    def decide(self, label: str, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 and return its result. Other ranks get it as plain msgpack types."""
        result: T = self.round(label, None, lambda _: Answer(work()))[0]
        return result

    def round(
        self, label: str, mine: object, decide: Callable[[list[Any]], Answer]
    ) -> tuple[Any, Any]:
        """Run one round, and return the common answer and this rank's own answer.

        Each rank sends `mine`, and rank 0 calls `decide` with all the messages in rank order. It is
        an error if the ranks pass different labels.
        """
        began = time.monotonic()
        try:
            return self._ask(_ROUND, label, mine) if self.rank else self._lead(label, mine, decide)
        finally:
            self.seconds_in_rounds += time.monotonic() - began

    def _lead(
        self, label: str, mine: object, decide: Callable[[list[Any]], Answer]
    ) -> tuple[Any, Any]:
        """On rank 0: run one round."""
        asks = self._collect() if self.size > 1 else {}
        failures = {rank: body for rank, (kind, _, body) in asks.items() if kind == _ERROR}
        try:
            if failures:
                raise unpack(most_serious(failures))
            if others := [(rank, ask[1]) for rank, ask in asks.items() if ask[1] != label]:
                raise RuntimeError(
                    f"Rank 0 is at {label!r}, and rank {others[0][0]} at {others[0][1]!r}. {ALONE}"
                )
            answer = decide([mine, *(asks[rank][2] for rank in range(1, self.size))])
            if asks:
                self._answer(answer)
        except Exception as error:
            self._refuse(list(asks), most_serious(failures) if failures else pack(error, 0), error)
            raise
        return answer.common, None if answer.each is None else answer.each[0]

    def call(self, request: object) -> Any:
        """Send a request to rank 0, which serves it while waiting for the next round."""
        if self._over.is_set():
            raise OSError("Only the first rank reaches storage, and only in a save or a restore.")
        with self._calling:
            return self._ask(_CALL, "", request)[1]

    def _share(self, error: BaseException | None) -> None:
        """Send the other ranks an error from outside a round, and raise the error they agree on."""
        self.scattered |= isinstance(error, _LOST)
        if error is None or error is self._agreed_error or self.size == 1:
            return
        self._agreed_error, packed = error, pack(error, self.rank)
        if not isinstance(error, Exception):  # Ctrl-C must not wait for the other ranks.
            self.scattered, message = True, (os.urandom(TOKEN), [_ERROR, "", packed])
            if self.rank:
                with contextlib.suppress(OSError):
                    self._channel.post({self._channel.key("ask", self.rank): message})
            return
        try:
            if self.rank:
                self._ask(_ERROR, "", packed)
            asks = self._collect()
            worst = most_serious(
                {0: packed} | {r: ask[2] for r, ask in asks.items() if ask[0] == _ERROR}
            )
            self._refuse(list(asks), worst, unpack(worst))
            raise unpack(worst)
        except Exception as agreed:
            self.scattered |= isinstance(agreed, _LOST)
            # Prefer this rank's own error, which has more detail, if the agreed error has the same
            # class or only says that the other ranks were lost.
            if (
                isinstance(agreed, TimeoutError | ConnectionError)
                or pack(agreed, 0)[0] == packed[0]
            ):
                self._agreed_error = error
                return
            self._agreed_error = agreed
            raise agreed from error

    def _ask(self, kind: int, label: str, body: object) -> tuple[Any, Any]:
        """On a rank other than 0: send a message, and return the common and its own answer."""
        channel, key = self._channel, self._channel.key("ask", self.rank)
        try:
            raw = self._await_reply({key: (os.urandom(TOKEN), [kind, label, body])})
            failure, shared, common, own = channel.read(channel.key("reply", self.rank), raw)
            if shared:
                common = channel.read(
                    channel.key("common", 0), channel.get([channel.key("common", 0)])[0]
                )
        finally:
            with contextlib.suppress(OSError):  # Rank 0 may leave as soon as it sees this.
                self._channel.put({key: b""})
        if failure is None:
            return common, own
        error = unpack(failure, remote=kind != _CALL)
        if kind != _CALL:
            self._agreed_error = error
        raise error

    def _await_reply(self, ask: dict[str, tuple[bytes, object]]) -> bytes:
        """Post a message to rank 0, and wait for the first part of the raw reply."""
        channel, [(key, (token, _))] = self._channel, ask.items()
        keys = [channel.key("reply", self.rank), channel.key("host", 0)]
        [known], watch = channel.get(keys[1:]), Watch(channel, self.timeout * 1.25 + 1, self._crowd)
        channel.post(ask)
        while True:
            raw, host = channel.get(keys)
            if raw[:TOKEN] == token:
                return raw
            if host != known and not channel.get([key])[0]:  # See `Channel.take_over`.
                channel.post(ask)
            known = host
            if watch.silent([0]):
                self._agreed_error = self._timed_out([0])
                raise self._agreed_error

    def _collect(self) -> dict[int, list[Any]]:
        """Wait for the message of every other rank, and serve their calls meanwhile."""
        asks: dict[int, list[Any]] = {}
        missing, watch = list(range(1, self.size)), Watch(self._channel, self.timeout, self._crowd)
        while True:
            keys = [self._channel.key("ask", rank) for rank in missing]
            for rank, key, raw in zip(missing, keys, self._channel.get(keys), strict=True):
                if raw and raw[:TOKEN] != self._answered.get(rank):
                    self._answered[rank], ask = raw[:TOKEN], self._channel.read(key, raw)
                    if ask[0] == _CALL:
                        self._serve(rank, ask[2])
                        watch = Watch(self._channel, self.timeout, self._crowd)
                    else:
                        asks[rank] = ask
            if not (missing := [rank for rank in missing if rank not in asks]):
                return asks
            if silent := watch.silent(missing):
                error = self._timed_out(silent)
                self._refuse(list(asks), pack(error, 0), error)
                raise error

    def _serve(self, rank: int, request: object) -> None:
        """On rank 0: answer a request that `rank` has sent with `call`."""
        try:
            assert self.serve is not None
            reply = [None, False, None, self.serve(request)]
        except Exception as error:
            reply = [pack(error, 0), False, None, None]
        self._channel.post({self._channel.key("reply", rank): (self._answered[rank], reply)})

    def _answer(self, answer: Answer) -> None:
        """On rank 0: send each rank its answer. A large common answer is stored only once."""
        shared = len(msgpack.encode(answer.common)) > 256
        posts = {self._channel.key("common", 0): (bytes(TOKEN), answer.common)} if shared else {}
        for rank in range(1, self.size):
            own = None if answer.each is None else answer.each[rank]
            reply = [None, shared, None if shared else answer.common, own]
            posts[self._channel.key("reply", rank)] = self._answered[rank], reply
        self._channel.post(posts)

    def _refuse(self, ranks: list[int], packed: PackedError, error: BaseException) -> None:
        """On rank 0: answer `ranks` with the error `packed`. `error` is its local counterpart."""
        self._agreed_error, reply = error, [packed, False, None, None]
        if ranks:
            self._channel.post(
                {self._channel.key("reply", rank): (self._answered[rank], reply) for rank in ranks}
            )

    def _await_departures(self) -> None:
        """Wait until the other ranks have read their answers, since rank 0 may host the store."""
        began, left = time.monotonic(), dict(self._answered)
        with contextlib.suppress(OSError):
            while left and time.monotonic() - began < min(_DEPARTURE_SECONDS, self.timeout):
                found = self._channel.get([self._channel.key("ask", rank) for rank in left])
                pairs = zip(left.items(), found, strict=True)
                if left := {rank: token for (rank, token), raw in pairs if raw[:TOKEN] == token}:
                    pause(began, self._crowd)
            if left:  # Clear stale requests, or the next rendezvous would take them for new ones.
                self._channel.put({self._channel.key("ask", rank): b"" for rank in left})

    def _beat(self) -> None:
        """Send heartbeats until the operation ends, so that other ranks know this one is alive."""
        with contextlib.suppress(OSError):
            while not self._over.wait(min(self.timeout / 8, 5.0)):
                self._channel.put({self._channel.key("beat", self.rank): os.urandom(TOKEN)})

    def _timed_out(self, ranks: list[int]) -> TimeoutError:
        self.scattered = True
        return TimeoutError(
            f"No sign of rank {errors.listed(list(map(str, ranks)))} for {self.timeout:g} "
            f"seconds (CheckpointOptions.timeout): it has died, or never came. {ALONE}"
        )
