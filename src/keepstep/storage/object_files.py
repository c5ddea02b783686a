"""Reading an object by ranges, and writing one as a stream of parts."""

import contextlib
import errno
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import obstore
from obstore import exceptions

from keepstep.errors import printable
from keepstep.storage.remote import RemoteFile

T = TypeVar("T")

_ATTEMPTS = 6
# Read when an object is opened. Most manifests and all heads then take one request.
_OPENING = 64 << 10
_PART = 8 << 20
_MOST_PARTS = 9000
_PARTS_AT_ONCE = 6
# How much may wait to be sent before writers are held up.
_BACKLOG = 24 << 20


@contextlib.contextmanager
def requesting(path: str) -> Iterator[None]:
    """Turn obstore's errors, which come when its retries are used up, into `OSError`s."""
    try:
        yield
    except (FileNotFoundError, exceptions.NotFoundError):
        raise FileNotFoundError(errno.ENOENT, "No such object", path) from None
    except exceptions.PreconditionError:
        raise FileNotFoundError(errno.ENOENT, "Replaced while it was being read", path) from None
    except exceptions.BaseError as error:
        denied = exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
        text = re.sub(
            r"\?\S+", "", str(error).partition("\n\nDebug")[0]
        )  # A query may be a secret.
        cause = printable(text)[:600]
        raise OSError(
            errno.EACCES if isinstance(error, denied) else errno.EIO, cause, path
        ) from None


def request(path: str, send: Callable[[], T]) -> T:
    """Make a request that does no harm if it is made twice."""
    with requesting(path):
        for attempt in range(_ATTEMPTS):
            try:
                return send()
            except exceptions.GenericError as error:
                # obstore has retried all else, but not an answer that broke off.
                if "body" not in str(error).partition("\n")[0].rpartition(" - ")[2]:
                    raise
                time.sleep(0.05 * 2**attempt)
        return send()


class ObjectReadFile(RemoteFile):
    """One version of an object. Once that is gone, reading raises `FileNotFoundError`."""

    def __init__(self, client: Any, key: str, path: str) -> None:
        self._client, self._key = client, key
        meta, self._opening = request(path, self._open)
        self._version = meta["e_tag"]
        super().__init__(path, meta["size"])

    def _open(self) -> tuple[Any, memoryview]:
        try:
            result = obstore.get(self._client, self._key, options={"range": (0, _OPENING)})
        except exceptions.GenericError as error:
            if not re.search("416|[Rr]ange", str(error)):
                raise
            return obstore.head(self._client, self._key), memoryview(b"")  # It is empty.
        return result.meta, memoryview(result.bytes())

    def fetch(self, offset: int, size: int) -> memoryview:
        if offset + size <= len(self._opening):
            return self._opening[offset : offset + size]
        options: Any = {"range": (offset, offset + size)}
        if self._version is not None:
            options["if_match"] = self._version
        return request(
            self.path,
            lambda: memoryview(obstore.get(self._client, self._key, options=options).bytes()),
        )


class Upload:
    """See `WriteFile`. Ranges come in any order, and a thread of its own sends them in order."""

    def __init__(self, client: Any, key: str, path: str, size: int) -> None:
        self._client, self._key, self._path, self._size = client, key, path, size
        self._waiting: dict[int, bytes] = {}
        self._sent = 0
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._sender: threading.Thread | None = None
        if size > _PART:
            with contextlib.suppress(RuntimeError):  # Without a thread, `finish` sends it all.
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
        self._send() if self._sender is None else self._sender.join()
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        self._stop(OSError(errno.ECANCELED, "The upload was given up", self._path))
        if self._sender is not None:
            self._sender.join()  # It tells the bucket to drop the parts that it has.

    def _backed_up(self) -> bool:
        # Only while the sender has work. Otherwise it waits for a writer, perhaps this one.
        busy = self._sender is not None and self._sent in self._waiting
        return busy and sum(map(len, self._waiting.values())) >= _BACKLOG

    def _stop(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            self._waiting.clear()
            self._changed.notify_all()

    def _send(self) -> None:
        part = max(_PART, -(-self._size // _MOST_PARTS))
        try:
            with requesting(self._path):
                obstore.put(
                    self._client,
                    self._key,
                    self._in_order() if self._size > _PART else b"".join(self._in_order()),
                    use_multipart=self._size > _PART,
                    chunk_size=part,
                    max_concurrency=_PARTS_AT_ONCE,
                )
        except BaseException as error:
            self._stop(error)

    def _in_order(self) -> Iterator[bytes]:
        while self._sent < self._size:
            with self._changed:
                self._changed.wait_for(lambda: self._error or self._sent in self._waiting)
                if self._error is not None:
                    raise self._error
                data = self._waiting.pop(self._sent)
                self._sent += len(data)
                self._changed.notify_all()
            yield data
