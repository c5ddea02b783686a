"""Outages, lost answers, slow transfers, forks, profiles and regions."""

import io
import json
import re
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from hashlib import sha1

import numpy as np
import pytest

import keepstep
from keepstep.storage import outages
from tests.support.command import keepstep_command
from tests.support.compare import assert_same
from tests.support.processes import run_python
from tests.support.s3 import KEY, SECRET
from tests.support.warns import warns

TREE = {"w": np.random.default_rng(0).integers(0, 255, 9 << 20, "uint8")}


def down_for(faulty, seconds, when=lambda environ: True):
    """An outage that begins at the first request of some kind."""
    ends = []

    def choose(environ):
        if not ends and when(environ):
            ends.append(time.monotonic() + seconds)
        return "503" if ends and time.monotonic() < ends[0] else None

    faulty.faults.choose = choose
    return ends


@pytest.mark.parametrize("query", ["list-type", "uploads", "partNumber=2"])
def test_a_save_outlasts_an_outage_unless_that_is_longer_than_the_limit(query, faulty):
    ends = down_for(faulty, 1.5, lambda environ: query in environ["QUERY_STRING"])
    path = keepstep.save(f"{faulty.url}/a", TREE, options=faulty.usual_options)
    assert ends
    assert_same(keepstep.load(path, options=faulty.usual_options), TREE)
    down_for(faulty, 600)
    with pytest.raises(OSError, match="503"):
        keepstep.save(path, TREE, options=replace(faulty.usual_options, retry_seconds=0.3))


def test_by_default_two_minutes_are_outlasted(faulty, monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += 3 * seconds  # A request takes time too.

    monkeypatch.setattr(outages, "time", clock := Clock())
    faulty.faults.choose = lambda _: "503" if clock.now < 120 else None
    keepstep.save(f"{faulty.url}/a", {"step": 1}, options=faulty.usual_options)
    assert clock.now >= 120


def test_a_refusal_is_not_tried_again(faulty):
    faulty.faults.choose = lambda _: "403"
    with pytest.raises(OSError, match="403"):
        keepstep.save(f"{faulty.url}/a", {"step": 1}, options=faulty.usual_options)
    assert len(faulty.faults.requests) < 4


@pytest.mark.parametrize("fault", ["cut", "reset"])
@pytest.mark.parametrize("format", ["keepstep", "safetensors"])
@pytest.mark.slow
def test_the_first_answer_to_each_request_may_be_lost(fault, format, faulty):
    seen, options = set(), replace(faulty.usual_options, format=format)

    def choose(environ):
        request = environ["REQUEST_METHOD"], environ["RAW_URI"], environ.get("HTTP_RANGE")
        is_new = request not in seen
        seen.add(request)
        return fault if is_new else None

    for tree in (TREE, {"w": TREE["w"] + 1}):
        seen.clear()
        faulty.faults.choose = choose
        path = keepstep.save(f"{faulty.url}/a", tree, options=options)
        assert_same(keepstep.load(path, options=options), tree)


def test_an_upload_that_never_ended_is_not_taken_for_the_object_before_it(faulty):
    options = replace(faulty.options, format="safetensors")
    path = keepstep.save(f"{faulty.url}/a", TREE, options=options)
    faulty.faults.choose = lambda environ: (
        "500" if environ["REQUEST_METHOD"] == "POST" and "uploadId" in environ["RAW_URI"] else None
    )
    with pytest.raises(OSError, match="500"):
        keepstep.save(path, {"w": TREE["w"] + 1}, options=options)
    assert_same(keepstep.load(path, options=options), TREE)


@pytest.mark.slow
def test_a_transfer_may_take_longer_than_obstores_own_limit(faulty):
    def trickle(environ):
        if "partNumber=1" in environ["RAW_URI"]:
            pieces = [time.sleep(1) or environ["wsgi.input"].read(256 << 10) for _ in range(32)]
            environ["wsgi.input"] = io.BytesIO(b"".join(pieces))

    faulty.faults.choose = trickle
    keepstep.save(f"{faulty.url}/a", TREE, options=faulty.usual_options)
    assert sum("partNumber=1" in request["RAW_URI"] for request in faulty.faults.requests) == 1


@pytest.mark.parametrize("format", ["keepstep", "safetensors", "tensorflow", "torch"])
def test_files_go_straight_to_their_key_and_come_down_once(format, faulty, monkeypatch, tmp_path):
    for name, value in faulty.environment.items():
        monkeypatch.setenv(name, value)
    path = keepstep.save(f"{faulty.url}/a", TREE, options=keepstep.CheckpointOptions(format))
    assert not any("HTTP_X_AMZ_COPY_SOURCE" in request for request in faulty.faults.requests)
    assert not any(".tmp" in request["RAW_URI"] for request in faulty.faults.requests)

    def read_tensor():
        with keepstep.load_checkpoint(path) as reader:
            reader.get_tensor("w")

    for read in (
        lambda: keepstep.load(path),
        lambda: keepstep.Checkpoint(w=np.zeros_like(TREE["w"])).restore(path),
        lambda: keepstep_command("convert", path, tmp_path / "converted"),
        lambda: keepstep_command("diff", path, tmp_path / "converted"),
        lambda: keepstep_command("show", path, "--stats"),
        read_tensor,
    ):
        faulty.faults.requests.clear()
        read()
        asked = [
            r["HTTP_RANGE"][6:].split("-") for r in faulty.faults.requests if "HTTP_RANGE" in r
        ]
        assert sum(int(last) - int(first) + 1 for first, last in asked) < 1.25 * TREE["w"].size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parent", "outcome"), [("nothing", "works"), ("keepstep", "forked"), ("obstore", "forked")]
)
def test_a_forked_child_works_or_says_why_not(parent, outcome, faulty, monkeypatch):
    for name, value in faulty.environment.items():
        monkeypatch.setenv(name, value)
    script = """
        import os, signal, sys, obstore, keepstep
        url, parent = sys.argv[1:]
        manager = keepstep.CheckpointManager(keepstep.Checkpoint(step=0), url)
        if parent == "keepstep":
            manager.save()
        if parent == "obstore":
            obstore.put(obstore.store.from_url(url), "file", b"")
        if os.fork() == 0:
            signal.alarm(30)
            keepstep.save("memory://a/b", {})
            try:
                manager.save()
                print("works", flush=True)
            except OSError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert outcome in run_python(script, faulty.url, parent).stdout


@pytest.fixture
def aws_folder(faulty, tmp_path, monkeypatch):
    """A home whose AWS files name the test's server, and nothing in the environment."""
    for name in (*faulty.environment, "AWS_PROFILE", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name, raising=False)
    (folder := tmp_path / ".aws").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(folder / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(folder / "credentials"))
    endpoint = faulty.environment["AWS_ENDPOINT"]
    (folder / "config").write_text(
        f"[profile work]\nregion = eu-west-1\nendpoint_url = {endpoint}\n"
        f"[profile login]\nregion = eu-west-1\nendpoint_url = {endpoint}\n"
        f"sso_start_url = {endpoint}\nsso_region = eu-west-1\n"
        "sso_account_id = 1\nsso_role_name = trainer\n"
        f"[profile empty]\nendpoint_url = {endpoint}\n"
    )
    (folder / "credentials").write_text(
        f"[work]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    )
    return folder


def signers(faulty):
    """The keys and regions that requests were signed with."""
    signed = (request.get("HTTP_AUTHORIZATION", "") for request in faulty.faults.requests)
    return {m.groups() for text in signed if (m := re.search(r"=([^/]+)/\d+/([^/]+)/s3", text))}


@pytest.mark.usefixtures("aws_folder")
@pytest.mark.parametrize("named_by", ["the environment", "options"])
def test_a_profile_gives_the_keys_the_region_and_the_endpoint(named_by, faulty, monkeypatch):
    options = keepstep.CheckpointOptions(storage={"profile": "work"})
    if named_by == "the environment":
        options = monkeypatch.setenv("AWS_PROFILE", "work")
    faulty.faults.requests.clear()
    keepstep.save(f"{faulty.url}/a", {"step": 1}, options=options)
    assert signers(faulty) == {(KEY, "eu-west-1")}


def test_an_sso_login_gives_the_keys_of_its_role(aws_folder, faulty, monkeypatch):
    cache, later = aws_folder / "sso/cache", datetime.now(UTC) + timedelta(hours=1)
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(cache))
    monkeypatch.setenv("AWS_PROFILE", "login")
    with pytest.raises(PermissionError, match="aws sso login"):
        keepstep.save(f"{faulty.url}/a", {"step": 1})
    cache.mkdir(parents=True)
    name = sha1(faulty.environment["AWS_ENDPOINT"].encode()).hexdigest()
    token = {"accessToken": "dummy", "expiresAt": later.isoformat()}
    (cache / f"{name}.json").write_text(json.dumps(token))
    role = {"accessKeyId": "role-key", "secretAccessKey": SECRET, "sessionToken": "dummy"}
    answer = {"roleCredentials": role | {"expiration": int(later.timestamp() * 1000)}}
    s3 = faulty.faults.app

    def with_portal(environ, respond):
        if environ["PATH_INFO"] != "/federation/credentials":
            return s3(environ, respond)
        respond("200 OK", [("Content-Type", "application/json")])
        return [json.dumps(answer).encode()]

    monkeypatch.setattr(faulty.faults, "app", with_portal)
    faulty.faults.requests.clear()
    keepstep.save(f"{faulty.url}/a", {"step": 1})
    assert signers(faulty) == {("role-key", "eu-west-1")}


@pytest.mark.usefixtures("aws_folder")
@pytest.mark.parametrize(("profile", "told"), [("empty", "credentials"), ("absent", "absent")])
def test_a_profile_without_keys_is_told_of_before_any_request(profile, told, faulty, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", profile)
    faulty.faults.requests.clear()
    with pytest.raises(PermissionError, match=f"{told}.*AWS_PROFILE"):
        keepstep.latest_checkpoint(faulty.url)
    assert faulty.faults.requests == []


@pytest.mark.usefixtures("aws_folder")
@pytest.mark.parametrize("status", ["301", "400"])
def test_a_bucket_in_another_region_is_followed(status, faulty):
    faulty.faults.headers = [("x-amz-bucket-region", "ap-south-1")]
    faulty.faults.choose = lambda environ: (
        None if "/ap-south-1/" in environ.get("HTTP_AUTHORIZATION", "") else status
    )
    path = keepstep.save(f"{faulty.url}/a", TREE, options=faulty.usual_options)
    assert_same(keepstep.load(path, options=faulty.usual_options), TREE)


def test_a_mirror_that_is_down_is_told_of_and_caught_up(faulty, run, monkeypatch):
    monkeypatch.setattr("keepstep.run.mirror.mirroring._SCAN_SECONDS", 0.1)
    mirror = keepstep.Mirror(f"{faulty.url}/run", options=faulty.usual_options)
    faulty.faults.choose = lambda _: "503"
    with keepstep.CheckpointManager(keepstep.Checkpoint(step=0), run, mirror=mirror) as manager:
        with warns("mirror-failed", "503"):
            manager.save(1)
            while manager.mirror_status.error is None:
                time.sleep(0.01)
            time.sleep(0.1)
        down_for(faulty, 1)
    assert manager.mirror_status == keepstep.MirrorStatus(f"{faulty.url}/run/ckpt-1", 1)


def test_a_mirror_does_not_get_unchanged_files_again(faulty, tmp_path):
    import torch

    base = torch.nn.Parameter(torch.rand(1 << 20), requires_grad=False)
    mirror, sent = keepstep.Mirror(f"{faulty.url}/run", 1, options=faulty.options), []
    for disk in ("first", "second"):
        ckpt = keepstep.Checkpoint(base=base, head=torch.zeros(3))
        folder = tmp_path / disk
        with keepstep.CheckpointManager(
            ckpt, folder, 1, incremental=True, mirror=mirror
        ) as manager:
            manager.restore_or_initialize()
            for _ in range(2):
                ckpt.head += 1
                faulty.faults.requests.clear()
                manager.save(), manager.wait_for_mirror()
                sent.append(sum(int(r.get("CONTENT_LENGTH") or 0) for r in faulty.faults.requests))
    assert sent[0] > base.nbytes
    assert max(sent[1:]) < 40_000
    loaded = keepstep.load(f"{faulty.url}/run/ckpt-4", framework="torch", options=faulty.options)
    assert torch.equal(loaded["base"], base)


def test_a_checkpoint_of_many_files_is_deleted_in_batches(faulty, monkeypatch):
    monkeypatch.setattr("keepstep.formats.native.data_files.FILE_BYTES", 1)
    monkeypatch.setattr("keepstep.storage.object_store._DELETED_AT_ONCE", 20)
    keepstep.save(f"{faulty.url}/a", [np.full(2, n) for n in range(30)], options=faulty.options)
    assert len(faulty.keys()) == 31
    faulty.faults.requests.clear()
    keepstep.delete(f"{faulty.url}/a", options=faulty.options)
    sent = [(r["REQUEST_METHOD"], r["QUERY_STRING"]) for r in faulty.faults.requests]
    # The manifest, the lease and the marker go one by one, since their order matters.
    assert sum(method == "DELETE" or query.startswith("delete") for method, query in sent) == 3 + 2
    assert faulty.keys() == []
