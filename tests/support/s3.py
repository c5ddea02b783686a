"""moto as an S3 server on loopback, with faults in front of it."""

import collections
import contextlib
import itertools
import os
import socket
import sys
import threading
import time
from datetime import timedelta

import boto3
from botocore.config import Config
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

from keepstep import CheckpointOptions
from tests.support.history import wait_for_history
from tests.support.processes import start_python

KEY, SECRET = "dummy-key", "dummy-secret"
_buckets = itertools.count()


class Bucket:
    """A new bucket, with boto3 as a second opinion on what it holds."""

    def __init__(self, port, faults=None):
        endpoint, self.name, self.faults = (
            f"http://127.0.0.1:{port}",
            f"bucket-{next(_buckets)}",
            faults,
        )
        self.url = f"s3://{self.name}"
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=Config(
                retries={"max_attempts": 0}, request_checksum_calculation="when_required"
            ),
        )
        self.client.create_bucket(Bucket=self.name)
        self.environment = {
            "AWS_ENDPOINT": endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",
        }
        pause = timedelta(milliseconds=2)
        backoff = {"init_backoff": pause, "max_backoff": 5 * pause, "base": 2}
        storage = {
            "endpoint": endpoint,
            "access_key_id": KEY,
            "secret_access_key": SECRET,
            "region": "us-east-1",
            "client_options": {"allow_http": True},
            "retry_config": {
                "max_retries": 5,
                "backoff": backoff,
                "retry_timeout": timedelta(minutes=1),
            },
        }
        self.options = CheckpointOptions(storage=storage)
        # With keepstep's own rules for trying again.
        self.usual_options = CheckpointOptions(storage=storage | {"retry_config": None})

    def keys(self):
        wait_for_history()
        found = self.client.list_objects_v2(Bucket=self.name).get("Contents", ())
        return sorted(item["Key"] for item in found)


class Faults:
    """Stands before moto. `choose(environ)` gives `None`, a status, `"reset"` or `"cut"`."""

    def __init__(self):
        self.app, self.requests = DomainDispatcherApplication(create_backend_app), []
        self.choose, self.page, self.headers = lambda _: None, None, []

    def __call__(self, environ, respond):
        if self.page and "list-type" in environ["QUERY_STRING"]:
            environ["QUERY_STRING"] += f"&max-keys={self.page}"
            environ["RAW_URI"] += f"&max-keys={self.page}"
        self.requests.append(environ)
        fault = self.choose(environ)
        if fault and fault.isdigit():
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            respond(f"{fault} Error", [("Content-Length", "0"), *self.headers])
            return
        # The request is carried out, and only its answer is lost.
        answer = self.app(environ, respond)
        body = b"".join(answer)
        getattr(answer, "close", list)()
        if fault == "cut" and len(body) > 1:
            yield body[: len(body) // 2]
        if fault:
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionResetError
        yield body


class Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


def serve(faults):
    """Start a server on a thread."""
    server = make_server("127.0.0.1", 0, faults, True, request_handler=Quiet)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


@contextlib.contextmanager
def in_a_process(down_if="", bytes_per_second=0):
    """A bucket on a server that is down while a file exists, or that takes uploads slowly."""
    script = "import sys; from tests.support.s3 import _main; _main(*sys.argv[1:])"
    with start_python(script, down_if, bytes_per_second) as server:
        try:
            yield Bucket(int(server.stdout.readline()))
        finally:
            server.kill()


def _main(down_if, bytes_per_second):
    faults, line, rate = Faults(), threading.Lock(), float(bytes_per_second)
    faults.requests = collections.deque(maxlen=0)

    def choose(environ):
        if rate:
            with line:  # All requests share it.
                time.sleep(int(environ.get("CONTENT_LENGTH") or 0) / rate)
        return "503" if os.path.exists(down_if) else None

    faults.choose = choose
    if rate:
        os.nice(19)  # It stands for another machine, which takes no time from the one measured.
    print(serve(faults).port, flush=True)
    sys.stdin.read()
