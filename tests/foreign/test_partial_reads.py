"""A rank reads only its own shards of other libraries' checkpoints."""

import socket
import threading
import urllib.parse
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import keepstep
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.schema import Box
from keepstep.restoring.opening import open_stored
from keepstep.storage.local_files import LocalReadFile
from keepstep.storage.locate import locate
from keepstep.storage.loopback import ServedFolder
from keepstep.storage.object_files import ObjectReadFile
from keepstep.storage.progress_bar import ProgressListener
from tests.support import files
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
VALUES = np.random.default_rng(0).random((1024, 512), np.float32)
FIRST = Box((0, 0), (128, 512))
BOXES = [FIRST, Box((200, 7), (128, 100)), Box((128, 0), (256, 512)), Box((0, 3), (1024, 2))]


def read(path, box, *, verify_first=True):
    """Read one box as a restore does: in place after verifying it, or into new memory."""
    with closing(open_stored(path)) as stored:
        window, out = stored.window(0, box), np.empty(box.shape, np.float32)
        if verify_first:
            stored.verify([window], ProgressListener())
        stored.load([(window, dtypes.bytes_of(out))], ProgressListener())
    return out


def check_boxes(path):
    for box in BOXES:
        for verify_first in (True, False):
            found = read(path, box, verify_first=verify_first)
            assert np.array_equal(found, VALUES[boxes.slices(box)])


@pytest.fixture
def sizes(monkeypatch):
    """The size of each read from a local file or from an object."""
    found, read_into, fetch = [], LocalReadFile.read_into, ObjectReadFile.fetch

    def counted_read(file, offset, buffers):
        found.extend(map(len, buffers))
        read_into(file, offset, buffers)

    monkeypatch.setattr(LocalReadFile, "read_into", counted_read)
    monkeypatch.setattr(
        ObjectReadFile, "fetch", lambda f, at, n: found.append(n) or fetch(f, at, n)
    )
    return found


def save_dcp(rank, folder):
    rows = torch.from_numpy(VALUES).chunk(4)[rank].clone()
    for name, local in (("rows", rows), ("transposed", rows.T.contiguous().T)):
        w = DTensor.from_local(local, init_device_mesh("cpu", (4,)), [Shard(0)])
        dcp.save({"w": w}, checkpoint_id=folder / name)


def test_only_the_dcp_shards_that_overlap_are_read_and_verified(tmp_path, sizes):
    on_ranks(4, save_dcp, tmp_path)
    for path in (tmp_path / "rows", tmp_path / "transposed"):
        check_boxes(path)
        sizes.clear()
        read(path, FIRST)
        assert sum(sizes) < 0.6 * VALUES.nbytes
        # This byte is outside the box, but under the same checksum.
        files.flip(path / "__0_0.distcp", VALUES.nbytes // 5)
        for verify_first in (True, False):
            with pytest.raises(keepstep.CorruptError):
                read(path, FIRST, verify_first=verify_first)
        assert np.array_equal(read(path, Box((256, 0), (768, 512))), VALUES[256:])


def test_only_the_rows_of_a_box_are_read_from_a_file_without_checksums(tmp_path, sizes):
    safetensors.numpy.save_file({"w": VALUES}, path := tmp_path / "a.safetensors")
    check_boxes(path)
    sizes.clear()
    read(path, FIRST)
    assert sum(sizes) < 0.3 * VALUES.nbytes


def save_orbax(path, **options):
    """Save in eight zarr chunks, and return the URL of a copy in a bucket."""
    import orbax.checkpoint as ocp

    in_chunks = {"w": ocp.SaveArgs(chunk_byte_size=VALUES.nbytes // 8)}
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    registry.add("a b%", ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(**options))
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler(handler_registry=registry)) as orbax:
        orbax.save(
            path, ocp.args.Composite(**{"a b%": ocp.args.PyTreeSave({"w": VALUES}, in_chunks)})
        )
    store, top = locate(f"memory://{path.parent.name.replace('_', '-').lower()}/step")
    for file in filter(lambda file: file.is_file(), path.rglob("*")):
        store.put(f"{top}/{file.relative_to(path)}", file.read_bytes())
    return top


@pytest.mark.parametrize("ocdbt", [True, False])
@pytest.mark.parametrize("zarr3", [True, False])
def test_only_the_zarr_chunks_that_overlap_are_fetched_from_a_bucket(path, sizes, ocdbt, zarr3):
    url = save_orbax(path, use_ocdbt=ocdbt, use_zarr3=zarr3)
    check_boxes(path)
    check_boxes(url)
    sizes.clear()
    assert np.array_equal(read(url, Box((0, 0), (8, 8))), VALUES[:8, :8])
    assert VALUES.nbytes / 16 < sum(sizes) < VALUES.nbytes / 4


def test_the_error_of_a_bucket_is_not_taken_for_damage(path, monkeypatch):
    def refuse(*_):
        raise PermissionError("The token has expired.")

    with closing(open_stored(save_orbax(path))) as stored:
        monkeypatch.setattr(ObjectReadFile, "fetch", refuse)
        with pytest.raises(PermissionError, match="expired"):
            stored.read_array(0)


def test_behind_a_proxy_an_orbax_step_is_downloaded(path, monkeypatch, sizes):
    url = save_orbax(path)
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        assert np.array_equal(read(url, FIRST), VALUES[:128])
    assert sum(sizes) > 0.8 * VALUES.nbytes


def test_the_server_gives_only_its_files_and_only_with_the_secret(monkeypatch):
    def get(path, **headers):
        with closing(HTTPConnection(url.netloc)) as client:
            client.request("GET", path, headers=headers)
            with client.getresponse() as response:
                return response.status, response.read()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    store, top = locate("memory://served/folder")
    for name in ("listed", "other"):
        store.put(f"{top}/{name}", b"0123")
    before = set(threading.enumerate())
    served = ServedFolder(store, top, ["listed"])
    (thread,) = set(threading.enumerate()) - before
    url = urllib.parse.urlsplit(served.url)
    assert get(f"{url.path}/listed") == (200, b"0123")
    for wanted, data in (("1-2", b"12"), ("1-", b"123"), ("2-9", b"23"), ("-1", b"3")):
        assert get(f"{url.path}/listed", Range=f"bytes={wanted}") == (206, data)
    assert get(f"{url.path}/listed", Range="bytes=4-5") == (416, b"")
    for path in (f"{url.path}/other", f"{url.path}0/listed", "/listed"):
        assert get(path) == (404, b"")
    del served
    thread.join(30)
    with pytest.raises(ConnectionRefusedError):
        get(f"{url.path}/listed")
