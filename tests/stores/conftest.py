"""Real S3 servers on loopback: moto always, and SeaweedFS if `KEEPSTEP_WEED` names its program."""

import itertools
import json
import os
import socket
import subprocess
import threading
import time
from datetime import timedelta

import boto3
import pytest
from botocore.config import Config
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

from keepstep import CheckpointOptions
from tests.support.ranks import free_port

KEY, SECRET = "dummy-key", "dummy-secret"
SERVERS = ["moto", *(["seaweedfs"] if "KEEPSTEP_WEED" in os.environ else [])]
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

    def keys(self):
        return sorted(
            item["Key"]
            for item in self.client.list_objects_v2(Bucket=self.name).get("Contents", ())
        )


class Faults:
    """Stands before moto. `choose(environ)` gives `None`, `"500"`, `"reset"` or `"cut"`."""

    def __init__(self):
        self.app, self.requests = DomainDispatcherApplication(create_backend_app), []
        self.choose, self.page = lambda _: None, None

    def __call__(self, environ, respond):
        if self.page and "list-type" in environ["QUERY_STRING"]:
            environ["QUERY_STRING"] += f"&max-keys={self.page}"
            environ["RAW_URI"] += f"&max-keys={self.page}"
        self.requests.append(environ)
        fault = self.choose(environ)
        if fault == "500":
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            respond("500 Internal Server Error", [("Content-Length", "0")])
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


@pytest.fixture(scope="session")
def moto():
    server = make_server("127.0.0.1", 0, faults := Faults(), True, request_handler=Quiet)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server.port, faults
    server.shutdown()


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seaweedfs")
    user = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    ports = {
        f"{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    command = [
        *(os.environ["KEEPSTEP_WEED"], "server", f"-dir={folder}", f"-s3.config={folder}/s3.json"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-filer", "-s3"),
        *("-volume.max=300", "-master.volumeSizeLimitMB=128", "-s3.port.iceberg=0"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with (
        open(folder / "log", "wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as server,
    ):
        try:
            for _ in range(120):
                try:
                    bucket = Bucket(ports["s3.port"])
                    bucket.client.put_object(Bucket=bucket.name, Key="ready", Body=bytes(1 << 16))
                    break
                except Exception:
                    assert server.poll() is None, (folder / "log").read_text()
                    time.sleep(0.5)
            yield ports["s3.port"], None
        finally:
            server.kill()  # It takes its time over SIGTERM.


def _bucket(request, server):
    port, faults = request.getfixturevalue(server)
    bucket = Bucket(port, faults)
    yield bucket
    bucket.client.close()
    if faults:
        faults.choose, faults.page, faults.requests = lambda _: None, None, []


@pytest.fixture(params=SERVERS)
def bucket(request):
    yield from _bucket(request, request.param)


@pytest.fixture
def faulty(request):
    yield from _bucket(request, "moto")


@pytest.fixture(params=["local", "memory", *SERVERS])
def place(request, tmp_path):
    """A folder that does not exist yet, and the options for it, in each kind of store."""
    if request.param in SERVERS:
        for bucket in _bucket(request, request.param):
            yield f"{bucket.url}/top", bucket.options
    elif request.param == "memory":
        yield f"memory://{next(_buckets)}/top", None
    else:
        yield str(tmp_path / "top"), None
