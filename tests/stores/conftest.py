"""Real servers on loopback.

moto always runs. SeaweedFS and Azurite do if `KEEPSTEP_WEED` and `KEEPSTEP_AZURITE` name them.
"""

import base64
import itertools
import json
import os
import subprocess
import time

import pytest
from azure.storage.blob import BlobServiceClient

from keepstep import CheckpointOptions
from tests.support.history import wait_for_history
from tests.support.ranks import free_port
from tests.support.s3 import KEY, SECRET, Bucket, Faults, serve

SERVERS = ["moto", *(["seaweedfs"] if "KEEPSTEP_WEED" in os.environ else [])]
OTHER_CLOUDS = ["azure"] if "KEEPSTEP_AZURITE" in os.environ else []
_buckets = itertools.count()


@pytest.fixture(scope="session")
def moto():
    server = serve(faults := Faults())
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


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    """Makes a container, and gives the options for it."""
    folder, port = tmp_path_factory.mktemp("azurite"), free_port()
    key, endpoint = base64.b64encode(SECRET.encode()).decode(), f"http://127.0.0.1:{port}/dummy"
    command = [
        *(os.environ["KEEPSTEP_AZURITE"], "--blobHost", "127.0.0.1", "--blobPort", str(port)),
        *("--location", folder, "--disableTelemetry", "--skipApiVersionCheck", "--silent"),
    ]
    credentials = {"account_name": "dummy", "account_key": key}

    def container(name):
        with BlobServiceClient(endpoint, credentials, initial_backoff=1) as client:
            client.create_container(name)
        storage = credentials | {"endpoint": endpoint, "client_options": {"allow_http": True}}
        return CheckpointOptions(storage=storage)

    environment = os.environ | {"AZURITE_ACCOUNTS": f"dummy:{key}"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("listens on" in line for line in server.stdout)
            yield container
        finally:
            server.kill()


def _bucket(request, server):
    port, faults = request.getfixturevalue(server)
    bucket = Bucket(port, faults)
    yield bucket
    wait_for_history()  # The server is shared, so a late request would count in the next test.
    bucket.client.close()
    if faults:
        faults.choose, faults.page, faults.requests = lambda _: None, None, []
        faults.headers = []


@pytest.fixture(params=SERVERS)
def bucket(request):
    yield from _bucket(request, request.param)


@pytest.fixture
def faulty(request):
    yield from _bucket(request, "moto")


@pytest.fixture(params=["local", "memory", *SERVERS, *OTHER_CLOUDS])
def place(request, tmp_path):
    """A folder that does not exist yet, and the options for it, in each kind of store."""
    if request.param in SERVERS:
        for bucket in _bucket(request, request.param):
            yield f"{bucket.url}/top", bucket.options
    elif request.param == "azure":
        container = f"container-{next(_buckets)}"
        yield f"az://{container}/top", request.getfixturevalue("azurite")(container)
    elif request.param == "memory":
        yield f"memory://{next(_buckets)}/top", None
    else:
        yield str(tmp_path / "top"), None
