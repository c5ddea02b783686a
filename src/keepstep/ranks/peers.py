"""Requests from one rank to any other, which a background thread of that rank answers."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from keepstep.ranks.channel import TOKEN, Channel, pause
from keepstep.ranks.failures import pack, unpack
from keepstep.ranks.world import World


class Peers:
    """Sends and serves requests between any two ranks. Each rank sends one request at a time.

    Args:
        world: The ranks.
        timeout: Seconds to wait for an answer.
        occasion: A new random id that all ranks share. Requests with another id, such as those left
            by a job that crashed, are ignored.
    """

    def __init__(self, world: World, timeout: float, occasion: bytes) -> None:
        self._world, self._timeout, self._occasion = world, timeout, occasion
        self._channel = Channel(world.key_value_store, "peers")
        self._asking = threading.Lock()

    def ask(self, rank: int, request: object) -> Any:
        """Send a request to `rank`, and return its answer or raise its error.

        That rank must be inside its `serving` block.
        """
        channel, token = self._channel, os.urandom(TOKEN)
        question, reply = (channel.key(kind, self._world.rank) for kind in ("ask", "reply"))
        with self._asking:
            channel.post({question: (token, [self._occasion, rank, request])})
            began = time.monotonic()
            while (raw := channel.get([reply])[0])[:TOKEN] != token:
                if time.monotonic() - began > self._timeout:
                    raise TimeoutError(f"Rank {rank} has not answered for {self._timeout:g} s.")
                pause(began)
            failure, answer = channel.read(reply, raw)
            channel.put({question: b""})
            channel.clear(reply, raw)
        if failure is not None:
            raise unpack(failure)
        return answer

    @contextlib.contextmanager
    def serving(self, answer: Callable[[Any], object]) -> Iterator[None]:
        """Answer the other ranks' requests on a background thread for the duration of a block."""
        over = threading.Event()
        thread = threading.Thread(
            target=self._serve, args=(answer, over), name="keepstep-peers", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def _serve(self, answer: Callable[[Any], object], over: threading.Event) -> None:
        keys = [self._channel.key("ask", rank) for rank in range(self._world.size)]
        seen: set[bytes] = set()
        idle_since = time.monotonic()
        with contextlib.suppress(ConnectionError):  # The requesting rank gets the same error.
            while not over.is_set():
                found = self._channel.get(keys)
                for rank, raw in enumerate(found):
                    if raw and raw[:TOKEN] not in seen:
                        occasion, asked, request = self._channel.read(keys[rank], raw)
                        if (occasion, asked) == (self._occasion, self._world.rank):
                            self._reply(rank, raw[:TOKEN], answer, request)
                            idle_since = time.monotonic()
                seen = {raw[:TOKEN] for raw in found}
                pause(idle_since)

    def _reply(
        self, rank: int, token: bytes, answer: Callable[[Any], object], request: object
    ) -> None:
        try:
            reply = [None, answer(request)]
        except Exception as error:
            reply = [pack(error, self._world.rank), None]
        self._channel.post({self._channel.key("reply", rank): (token, reply)})
