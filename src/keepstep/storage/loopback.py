"""Serves files of a `Store` over HTTP on 127.0.0.1, for libraries that cannot read through one.

The library then reads byte ranges with the store's own credentials and retries. The URL contains a
random secret, so that other users of the host cannot read the files.
"""

import functools
import hmac
import re
import secrets
import socketserver
import threading
import urllib.parse
import urllib.request
import weakref
from collections.abc import Iterable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from keepstep.storage.store import Store

_HOST = "127.0.0.1"
_MOST_OPEN = 256


class ServedFolder:
    """Some files of a folder, served read-only for as long as this object exists.

    Creating it raises `OSError` if the files cannot be served, or if the environment would send
    the requests to a proxy.

    Attributes:
        url: The folder's URL.
    """

    def __init__(self, store: Store, folder: str, files: Iterable[str]) -> None:
        proxies = urllib.request.getproxies_environment()
        exempt = {name.strip() for name in proxies.get("no", "").split(",")}
        if proxies.keys() & {"http", "all"} and not exempt & {_HOST, "*"}:
            raise OSError(f"Requests to {_HOST} would go to a proxy.")
        self._server = server = _Server(store, folder, files)
        self.url = f"http://{_HOST}:{server.server_address[1]}/{server.secret}"
        threading.Thread(target=server.run, name="keepstep-loopback", daemon=True).start()
        weakref.finalize(self, server.stop)

    def raise_failure(self) -> None:
        """Raise the store's error, if one has made a request fail since the last call."""
        failure, self._server.failure = self._server.failure, None
        if failure is not None:
            raise failure


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size, timeout = True, 128, 0.5

    def __init__(self, store: Store, folder: str, files: Iterable[str]) -> None:
        super().__init__((_HOST, 0), _Handler)
        self.secret, self._is_stopped = secrets.token_hex(16), False
        self.paths = {name: functools.reduce(store.join, name.split("/"), folder) for name in files}
        self.open = functools.lru_cache(_MOST_OPEN)(store.open)
        self.failure: Exception | None = None

    def run(self) -> None:
        with self:
            while not self._is_stopped:
                self.handle_request()

    def stop(self) -> None:
        # This must not wait, since the garbage collector may call it on the server's own thread.
        self._is_stopped = True

    def handle_error(self, *_: object) -> None:
        """Print nothing when a client hangs up."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 60

    def do_GET(self) -> None:
        secret, _, name = self.path[1:].partition("/")
        path = self.server.paths.get(urllib.parse.unquote(name))
        if not hmac.compare_digest(secret.encode(), self.server.secret.encode()) or path is None:
            self._answer(HTTPStatus.NOT_FOUND)
            return
        try:
            file = self.server.open(path)
            wanted = _range_in(self.headers.get("Range", ""), file.size)
            data = bytearray(len(range(file.size) if wanted is None else wanted))
            if data and self.command == "GET":
                file.read_into(wanted.start if wanted else 0, [memoryview(data)])
        except Exception as error:
            # Clients do not retry after this status. The store has already done that.
            self.server.failure = error
            self._answer(HTTPStatus.FORBIDDEN)
            return
        if wanted is None:
            self._answer(HTTPStatus.OK, data)
        elif wanted:
            span = f"bytes {wanted[0]}-{wanted[-1]}/{file.size}"
            self._answer(HTTPStatus.PARTIAL_CONTENT, data, span)
        else:
            self._answer(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, *_: object) -> None:
        """Log nothing, since each request contains the secret."""

    def _answer(self, status: HTTPStatus, data: bytes | bytearray = b"", span: str = "") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", '"0"')  # A checkpoint's files never change.
        if span:
            self.send_header("Content-Range", span)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)


def _range_in(header: str, size: int) -> range | None:
    """Return the offsets that a `Range` header asks for, or `None` for the whole file."""
    if (found := re.fullmatch(r"bytes=(?:([0-9]+)-([0-9]*)|-([0-9]+))", header)) is None:
        return None
    first, last, from_end = found.groups()
    if from_end:
        return range(max(size - int(from_end), 0), size)
    return range(int(first), min(int(last) + 1, size) if last else size)
