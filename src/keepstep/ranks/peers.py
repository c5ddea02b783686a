"""Requests from one rank to any other, which a background thread of that rank answers.

A rank posts its request under a key of its own, and then changes the *bell* key of the rank that it
asks. So an idle rank polls only one key, and reads all ranks' requests only when that has changed.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from keepstep.ranks.channel import TOKEN, Channel, pause
from keepstep.ranks.failures import pack, unpack
from keepstep.ranks.store_thread import SilentStoreError
from keepstep.ranks.world import World


def new_occasion(world: World, timeout: float) -> bytes:
    """On one rank, while the others wait: prepare the store for `Peers`, and return a new id."""
    if world.size > 1:
        Channel(world, "peers", timeout).clear_all("ask")
    return os.urandom(TOKEN)


class Peers:
    """Sends and serves requests between any two ranks. Each rank sends one request at a time.

    Args:
        world: The ranks.
        timeout: Seconds to wait for an answer.
        occasion: The id from `new_occasion`. Requests with another id, such as those left by a
            job that crashed, are ignored.
    """

    def __init__(self, world: World, timeout: float, occasion: bytes) -> None:
        self._world, self._timeout, self._occasion = world, timeout, occasion
        self._channel = Channel(world, "peers", timeout)
        self._asking = threading.Lock()

    def ask(self, rank: int, request: object) -> Any:
        """Send a request to `rank`, and return its answer or raise its error.

        That rank must be inside its `serving` block.
        """
        channel, token = self._channel, os.urandom(TOKEN)
        question, reply = (channel.key(kind, self._world.rank) for kind in ("ask", "reply"))
        with self._asking:
            channel.post({question: (token, [self._occasion, rank, request])})
            channel.put({channel.key("bell", rank): token})
            began = time.monotonic()
            while (raw := channel.get([reply])[0])[:TOKEN] != token:
                if time.monotonic() - began > self._timeout:
                    raise TimeoutError(f"Rank {rank} has not answered for {self._timeout:g} s.")
                pause(began, self._world.size)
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
        bell, rung = self._channel.key("bell", self._world.rank), b""
        idle_since = time.monotonic()
        # The requesting rank gets the same error.
        with contextlib.suppress(ConnectionError, SilentStoreError):
            while not over.is_set():
                before, [rung] = rung, self._channel.get([bell])
                if rung != before:
                    found = self._channel.get(keys)
                    for rank, raw in enumerate(found):
                        if raw and raw[:TOKEN] not in seen:
                            occasion, asked, request = self._channel.read(keys[rank], raw)
                            if (occasion, asked) == (self._occasion, self._world.rank):
                                self._reply(rank, raw[:TOKEN], answer, request)
                    seen, idle_since = {raw[:TOKEN] for raw in found}, time.monotonic()
                pause(idle_since, self._world.size)

    def _reply(
        self, rank: int, token: bytes, answer: Callable[[Any], object], request: object
    ) -> None:
        try:
            reply = [None, answer(request)]
        except Exception as error:
            reply = [pack(error, self._world.rank), None]
        self._channel.post({self._channel.key("reply", rank): (token, reply)})
