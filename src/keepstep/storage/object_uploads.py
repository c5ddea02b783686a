"""Uploads an object as a stream of parts. The object appears atomically or not at all."""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator

import obstore
from obstore import exceptions

from keepstep.storage.object_clients import Client, Connection, as_os_error

_SMALL = 64 << 10
_PART = 8 << 20
_MOST_PARTS = 9000
_PARTS_AT_ONCE = 6
# Writers block once this many bytes are waiting to be sent.
_BACKLOG = 24 << 20
# The metadata attribute that distinguishes this upload from earlier uploads to the same key.
_TOKEN_ATTRIBUTE = "keepstepupload"
# How many times to check for the object after a lost response, since the server may still be
# assembling the parts.
_ARRIVAL_CHECKS = 8


class Upload:
    """A `WriteFile` for an object.

    Ranges may be written in any order, and a dedicated thread sends them in order.

    With `held=True`, the object does not appear at `finish`, but only when `complete` is called.
    """

    def __init__(
        self, connection: Connection, key: str, path: str, size: int, *, held: bool = False
    ) -> None:
        self._connection, self._key, self._path, self._size = connection, key, path, size
        self._is_held, self._is_finished = held, False
        self._token = os.urandom(12).hex()
        self._waiting: dict[int, bytes] = {}
        self._sent, self._has_sent_all = 0, False
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._sender: threading.Thread | None = None
        if size > _PART:
            # If no thread can be started, `complete` sends everything.
            with contextlib.suppress(RuntimeError):
                sender = threading.Thread(target=self._send, name="keepstep-upload")
                sender.start()
                self._sender = sender

    def write(self, offset: int, data: memoryview) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._error or not self._backed_up())
            if self._error is not None:
                raise self._error
            self._waiting[offset] = bytes(data)
            self._changed.notify_all()

    def finish(self) -> None:
        self._is_finished = True
        if not self._is_held:
            self.complete()

    def complete(self) -> None:
        """Finish the upload, so that the object appears in the bucket."""
        with self._changed:
            self._is_held = False
            self._changed.notify_all()
        self._send() if self._sender is None else self._sender.join()
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        if not (self._is_held and self._is_finished):
            self.cancel()

    def cancel(self) -> None:
        """Abort the upload, unless it is already complete."""
        self._stop(OSError(errno.ECANCELED, "The upload was cancelled", self._path))
        if self._sender is not None:
            self._sender.join()  # The sender asks the bucket to discard the uploaded parts.

    def _backed_up(self) -> bool:
        """Return whether so much data is waiting to be sent that a writer has to block."""
        # Only block while the sender has work. Otherwise the sender is waiting for a writer, which
        # may be the caller.
        busy = self._sender is not None and self._sent in self._waiting
        return busy and sum(map(len, self._waiting.values())) >= _BACKLOG

    def _stop(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            self._waiting.clear()
            self._changed.notify_all()

    def _send(self) -> None:
        try:
            self._send_in_parts() if self._size > _PART else self._send_at_once()
        except BaseException as error:
            self._stop(error)

    def _send_at_once(self) -> None:
        data = b"".join(self._in_order())
        self._connection.request(
            self._path,
            lambda client: obstore.put(client, self._key, data, use_multipart=False),
            bulk=len(data) > _SMALL,
        )

    def _send_in_parts(self) -> None:
        failures: list[Exception] = []

        def send(client: Client) -> None:
            try:
                obstore.put(
                    client,
                    self._key,
                    self._in_order(),
                    attributes={_TOKEN_ATTRIBUTE: self._token}
                    if self._connection.is_cloud
                    else None,
                    use_multipart=True,
                    chunk_size=max(_PART, -(-self._size // _MOST_PARTS)),
                    max_concurrency=_PARTS_AT_ONCE,
                )
            except (exceptions.BaseError, FileNotFoundError) as error:
                if self._has_sent_all and self._has_arrived():
                    return
                if not self._sent:
                    raise
                failures.append(error)  # Sent data is not kept, so the upload cannot be restarted.

        self._connection.request(self._path, send, bulk=True)
        if failures:
            raise as_os_error(failures[0], self._path)

    def _has_arrived(self) -> bool:
        """Return whether the upload succeeded after all, and only the response was lost."""

        def read_token(client: Client) -> str | None:
            return obstore.get(client, self._key, options={"range": (0, 1)}).attributes.get(
                _TOKEN_ATTRIBUTE
            )

        retries = self._connection.retries(self._path)
        while True:
            try:
                if self._connection.request(self._path, read_token) == self._token:
                    return True
            except FileNotFoundError:
                pass
            except OSError:
                return False
            if retries.count >= _ARRIVAL_CHECKS or not retries.has_time:
                return False
            retries.pause()

    def _in_order(self) -> Iterator[bytes]:
        """Yield the written ranges in file order, waiting for each.

        For a held upload, the iterator does not end until `complete` is called.
        """
        while self._sent < self._size:
            with self._changed:
                self._changed.wait_for(lambda: self._error or self._sent in self._waiting)
                if self._error is not None:
                    raise self._error
                data = self._waiting.pop(self._sent)
                self._sent += len(data)
                self._changed.notify_all()
            yield data
        with self._changed:
            self._changed.wait_for(lambda: self._error or not self._is_held)
            if self._error is not None:
                raise self._error
        self._has_sent_all = True


class ObjectReplacement:
    """Replaces an object atomically, by uploading directly to its final key.

    Only the request that completes the upload is delayed until `publish`.
    """

    def __init__(self, connection: Connection, key: str, path: str) -> None:
        self._connection, self._key, self._path = connection, key, path
        self._upload: Upload | None = None

    def create(self, size: int) -> Upload:
        self._upload = Upload(self._connection, self._key, self._path, size, held=True)
        return self._upload

    def publish(self) -> None:
        assert self._upload is not None
        self._upload.complete()

    def discard(self) -> None:
        if self._upload is not None:
            self._upload.cancel()
