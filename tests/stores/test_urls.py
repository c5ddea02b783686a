"""URLs that have been handled as local paths, and URLs that hold secrets."""

import logging
import ntpath
import os
import traceback
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
from azure.storage.blob import generate_container_sas

import keepstep
from keepstep import Checkpoint, CheckpointManager, CheckpointOptions, Mirror
from keepstep.storage.locate import locate
from tests.support.command import keepstep_command
from tests.support.files import names

SECRET = "hunter2"
MANGLED = [Path, os.path.normpath, ntpath.normpath, lambda url: str(PureWindowsPath(url))]
JOINED = [
    os.path.abspath,
    lambda url: Path(url).resolve(),
    lambda url: os.path.join("runs", url),
    lambda url: os.path.join(".", url),
    lambda url: ntpath.normpath(ntpath.join(r"C:\work", url)),
]
ENTRY_POINTS = {
    "save": lambda at: keepstep.save(at, {}),
    "load": keepstep.load,
    "reader": keepstep.load_checkpoint,
    "snapshot": keepstep.load_snapshot,
    "list": keepstep.list_checkpoints,
    "delete": keepstep.delete,
    "counted": lambda at: Checkpoint().save(at),
    "restore": lambda at: Checkpoint().restore(at),
    "manager": lambda at: CheckpointManager(Checkpoint(), at),
    "mirror": Mirror,
}


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def url():
    return f"memory://{uuid.uuid4().hex}/run"


def whole_story(error):
    """An error's text with all that is chained to it, also what a traceback leaves out."""
    text = ""
    while error is not None:
        text += repr(error) + "".join(traceback.format_exception_only(error))
        error = error.__cause__ or error.__context__
    return text


@pytest.mark.parametrize("mangle", MANGLED)
@pytest.mark.parametrize("root", ["s3://b", "GS://b", "az://c", "abfss://c@a.dfs.core.windows.net"])
def test_a_url_with_one_slash_or_backslashes_is_still_that_url(root, mangle):
    assert locate(mangle(f"{root}/a/run"))[1] == locate(f"{root}/a/run")[1]


@pytest.mark.parametrize("mangle", MANGLED)
def test_a_mirror_at_such_a_url_is_in_the_bucket(url, mangle):
    os.makedirs(Path(url))  # As scripts do with their output folder.
    Path(url, "config.json").touch()
    with CheckpointManager(Checkpoint(step=1), "scratch", mirror=Mirror(mangle(url))) as manager:
        manager.save(1)
    assert keepstep.list_checkpoints(url) == [f"{url}/ckpt-1"]
    assert "ckpt-1" in keepstep_command("ls", mangle(url)).stdout
    assert os.listdir(Path(url)) == ["config.json"]


@pytest.mark.parametrize("host", ["", "localhost"])
@pytest.mark.parametrize("mangle", [str, Path, os.path.normpath])
def test_a_file_url_leads_to_its_path(tmp_path, host, mangle):
    assert keepstep.save(mangle(f"file://{host}{tmp_path}/a%20b"), {}) == str(tmp_path / "a b")
    assert os.listdir() == ["a b"]


@pytest.mark.parametrize("mangle", [str, *MANGLED])
@pytest.mark.parametrize("scheme", ["hdfs", "gcs", "arrow_hdfs", "simplecache::s3", "our-own"])
def test_a_scheme_that_keepstep_lacks_is_refused(scheme, mangle):
    with pytest.raises(keepstep.UnsupportedError, match=f"Cannot reach {scheme}://host/run"):
        keepstep.save(mangle(f"{scheme}://host/run"), {})
    assert os.listdir() == []


@pytest.mark.parametrize("join", JOINED)
@pytest.mark.parametrize("scheme", ["memory", "hf", "file", "filecache::gs"])
def test_a_url_inside_a_local_path_is_refused(scheme, join):
    for use in ENTRY_POINTS.values():
        with pytest.raises(ValueError, match="has been joined on to the local path"):
            use(join(f"{scheme}://bucket/run"))
    assert os.listdir() == []


@pytest.mark.parametrize(
    "path", ["C:/runs", r"C:\runs", "s3:runs", "12:30/a", "a/notes:/b", "my data:/b", "a?b=c#d"]
)
def test_other_punctuation_is_part_of_a_local_path(tmp_path, path):
    assert keepstep.load(saved := keepstep.save(path, {"x": 1})) == {"x": 1}
    assert saved == str(tmp_path / path)


def test_a_local_folder_named_like_a_scheme_stays_reachable(tmp_path, url):
    local = f"./{Path(url)}"
    with CheckpointManager(Checkpoint(step=7), local, blocking=False) as manager:
        assert keepstep.list_checkpoints(manager.directory) == []
        assert keepstep.load(manager.save(7))["step"] == 7
    for spelling in (local, Path(url).resolve()):
        manager = CheckpointManager(Checkpoint(step=0), spelling)
        assert manager.restore_or_initialize() == str(tmp_path / Path(url) / "ckpt-7")
    keepstep.save(Path(url).resolve() / "final", {})
    assert keepstep.list_checkpoints(url) == []


def test_a_run_in_such_a_folder_does_not_restart_in_the_bucket(url):
    Checkpoint(step=7).save(f"./{Path(url)}/ckpt")
    for path in (Path(url), Path(url, "ckpt"), Path(url, "ckpt-1")):
        for use in ENTRY_POINTS.values():
            with pytest.raises(ValueError, match="the local folder 'memory:' has checkpoints"):
                use(path)
    assert keepstep.save(Path(f"{url}-b"), {}) == f"{url}-b"
    keepstep_command("copy", f"./{Path(url)}", url)
    assert keepstep.load(url)["step"] == 7


@pytest.mark.parametrize("mangle", [str, Path, os.path.abspath, ntpath.normpath])
@pytest.mark.parametrize(
    "given",
    [
        "memory://bucket/run?sig={}",
        "memory://bucket/run#{}",
        "memory://bucket?{}",
        "memory://bucket/a/../run?token={}&mail=a@b",
        "memory://user:{}@bucket/run",
        "memory://{}@bucket/run",
        "memory://user:{0}/{0}?{0}@{0}@bucket/run",
        "https://account.example:443/run?mail=a@b&sig={}",
        "sftp://user:{}@host/run",
        "zip://a/b::s3://key:{}@bucket/run",
        "file://user:{}@host/run",
    ],
)
def test_a_secret_that_cannot_be_used_is_refused_and_left_out(given, mangle):
    given = mangle(given.format(SECRET))
    for use in ENTRY_POINTS.values():
        with pytest.raises((ValueError, keepstep.UnsupportedError)) as raised:
            use(given)
        assert SECRET not in whole_story(raised.value)
    for args in (["ls", given, "--json"], ["ls", "a", given], [given], ["convert", "a", given]):
        assert SECRET not in keepstep_command(*args, status=2).output
    assert os.listdir() == []


def test_a_name_that_looks_like_a_query_can_be_spelled_out(url):
    assert keepstep.save(f"{url}/trial#3", {}) == f"{url}/trial#3"
    with CheckpointManager(Checkpoint(step=1), f"{url}/./a?b=c", 1, checkpoint_name="d#e") as first:
        first.save(1)
        first.save(2)
    assert [keepstep.load(path)["step"] for path in first.checkpoints] == [1]
    store, folder = locate(url)
    assert store.names(folder) == ["a?b=c", "trial#3"]
    assert store.split(first.checkpoints[0]) == (first.directory, "d#e-2")


def test_a_name_that_is_joined_on_to_a_token_is_refused():
    with pytest.raises(ValueError, match="at the very end") as raised:
        locate(f"az://container/run?sv=1&sig={SECRET}%3D/last.ckpt")
    assert SECRET not in whole_story(raised.value)


def test_a_token_is_sent_and_is_in_no_error(faulty):
    """Any server will do, since it refuses the request."""
    storage = {key: faulty.options.storage[key] for key in ("endpoint", "client_options")}
    options = CheckpointOptions(storage=storage | {"account_name": "a", "account_key": "a2V5"})
    faulty.faults.choose = lambda _: "403"
    given = f"az://{faulty.name}/run?sv=1&sig={SECRET}%2B/%3D"
    assert SECRET not in repr(Mirror(given, options=options))
    for path in (given, f"az://{faulty.name}/run/ckpt-1"):
        faulty.faults.requests.clear()
        with pytest.raises(OSError, match="403") as raised:
            keepstep.load(path, options=options)
        assert SECRET not in whole_story(raised.value)
        assert f"sig={SECRET}%2B%2F%3D" in faulty.faults.requests[0]["QUERY_STRING"]
    with pytest.raises(OSError, match="403"):
        keepstep.load(f"az://{faulty.name}/run2", options=options)
    assert SECRET not in faulty.faults.requests[-1]["QUERY_STRING"]


@pytest.mark.skipif("KEEPSTEP_AZURITE" not in os.environ, reason="needs Azurite")
def test_a_run_works_with_a_sas_token_alone(azurite, monkeypatch, capsys):
    storage = dict(azurite("with-token").storage)
    expiry = datetime.now(UTC) + timedelta(days=1)
    token = generate_container_sas(
        "dummy", "with-token", storage.pop("account_key"), permission="racwdl", expiry=expiry
    )
    options = CheckpointOptions(storage=storage, progress=True)
    monkeypatch.setattr(logging.getLogger("keepstep"), "info", lambda _, line, **__: print(line))

    def manager(value):
        ckpt, given = Checkpoint(w=np.full(1 << 18, value)), f"az://with-token/run?{token}"
        return CheckpointManager(ckpt, given, 2, options=options, incremental=True)

    with manager(1) as first:
        paths = [first.save(step) for step in (1, 2, 3)]
    assert manager(0).restore_or_initialize() == paths[-1] == "az://with-token/run/ckpt-3"
    assert names(first.checkpoints) == ["ckpt-2", "ckpt-3"]
    assert keepstep.load(paths[-1], options=options)["w"][0] == 1
    shown = "".join(capsys.readouterr()) + repr(first)
    assert "Saved" in shown
    assert "sig=" not in shown
