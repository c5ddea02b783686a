"""Arrays of every layout, as the source of a save and as the target of a restore."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import keepstep
from keepstep.manifest import boxes
from tests.support import files
from tests.support.compare import assert_same


def read_only(array):
    array.flags.writeable = False
    return array


# Each makes a (2, 3, 4, 5) array over new memory. The flag says whether it is filled in place.
NUMPY = {
    "contiguous": (lambda: np.random.rand(2, 3, 4, 5), True),
    "transposed": (lambda: np.random.rand(5, 4, 3, 2).T, True),
    "strided": (lambda: np.random.rand(4, 3, 4, 15)[::2, ..., ::3], False),
    "reversed": (lambda: np.random.rand(2, 3, 4, 5)[::-1, :, ::-1], True),
    "big-endian": (lambda: np.random.rand(2, 3, 4, 5).astype(">f8"), True),
    "broadcast": (lambda: np.broadcast_to(np.random.rand(5), (2, 3, 4, 5)), False),
    "windows": (lambda: as_strided(np.random.rand(20), (2, 3, 4, 5), (8,) * 4), False),
    "read-only": (lambda: read_only(np.random.rand(2, 3, 4, 5)), False),
}  # fmt: skip


def rand(*shape):
    return torch.rand(*shape, dtype=torch.complex64)


TORCH = {
    "contiguous": (lambda: rand(2, 3, 4, 5), True),
    "transposed": (lambda: rand(5, 3, 4, 2).transpose(0, 3), True),
    "strided": (lambda: rand(4, 3, 4, 15)[::2, ..., 1::3], False),
    "channels-last": (lambda: rand(2, 3, 4, 5).to(memory_format=torch.channels_last), True),
    "conjugate": (lambda: rand(2, 3, 4, 5).conj(), True),
    "negative": (lambda: torch._neg_view(rand(2, 3, 4, 5)), True),
    "inference": (torch.inference_mode()(lambda: rand(5, 3, 4, 2).transpose(0, 3)), True),
    "broadcast": (lambda: rand(5).expand(2, 3, 4, 5), False),
}
PAIRS = [
    pytest.param(kinds[source], kinds[target], id=f"{label}-{source}-into-{target}")
    for label, kinds in (("numpy", NUMPY), ("torch", TORCH))
    for source, target in [*((k, "contiguous") for k in kinds), *(("transposed", k) for k in kinds)]
]


@pytest.fixture(params=[False, True], ids=["whole", "in-chunks"])
def _chunking(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(boxes, "MAX_CHUNK_BYTES", 100)
        monkeypatch.setattr("keepstep.formats.chunking.MAX_CHUNK_BYTES", 100)


@pytest.mark.usefixtures("_chunking")
@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_any_layout_comes_back_equal(path, source, target):
    saved, (make, writable) = source[0](), target
    keepstep.Checkpoint(x=saved).write(path)
    live = make()
    ckpt = keepstep.Checkpoint(x=live)
    ckpt.restore(path)
    assert_same(ckpt.x, saved)
    assert (ckpt.x is live) == writable


@pytest.mark.usefixtures("_chunking")
@pytest.mark.parametrize("kinds", [NUMPY, TORCH], ids=["numpy", "torch"])
def test_a_strided_view_is_filled_where_it_lay(path, kinds):
    saved, live = kinds["strided"][0](), kinds["strided"][0]()
    keepstep.Checkpoint(x=live).restore(keepstep.Checkpoint(x=saved).write(path))
    assert_same(live, saved)


@pytest.mark.parametrize("arange", [np.arange, torch.arange])
def test_a_slice_costs_only_its_own_size(path, arange):
    million = arange(1_000_000)
    keepstep.save(path, {"run": million[5:15], "spread": million[::100_000]})
    assert files.data_files(path)[0].stat().st_size == 4096 + 2 * 10 * 8


def test_filling_a_view_leaves_the_rest_of_its_base_alone(path):
    keepstep.save(path, {"x": torch.ones(7)[1::2]})
    base = torch.zeros(7)
    keepstep.Checkpoint(x=base[1::2]).restore(path)
    assert base.tolist() == [0, 1, 0, 1, 0, 1, 0]


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("direct_io", [True, False])
def test_arrays_larger_than_a_chunk_and_of_odd_sizes(path, blocking, direct_io):
    def tree(fill):
        sizes = {"flat": 17_000_003, "rows": (3, 6_000_001), "wide": (2, 17_000_001), "tail": 5}
        return {name: fill(size) for name, size in sizes.items()} | {"t": fill((4100, 4101)).T}

    rng = np.random.default_rng(0)
    saved = tree(lambda size: rng.integers(256, size=size, dtype=np.uint8))
    options = keepstep.CheckpointOptions(direct_io=direct_io)
    keepstep.Checkpoint(saved).write(path, blocking=blocking, options=options)
    live = tree(lambda size: np.zeros(size, np.uint8))
    keepstep.Checkpoint(live).restore(path)
    assert all(np.array_equal(live[name], saved[name]) for name in saved)
    assert max(chunk[3] for chunk in files.manifest(path)["body"]["table"]["chunks"]) == 16 << 20


TORCH_DTYPES = [
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *(name for name in dir(torch) if name.startswith(("float8", "float4"))),
]


@pytest.mark.parametrize("name", TORCH_DTYPES)
def test_every_torch_dtype_keeps_its_bits_at_any_shape(path, name):
    dtype = getattr(torch, name)

    def tree():
        # Random bytes give NaN payloads, infinities, subnormals and negative zeros.
        raw = torch.randint(
            2 if name == "bool" else 256, (4096 * dtype.itemsize,), dtype=torch.uint8
        )
        x = raw.view(dtype)
        return [x[:2000], x[2000::2], x[2001], x[:0], x[:0].reshape(4, 0)]

    saved, live = tree(), tree()
    keepstep.Checkpoint(x=saved).write(path)
    keepstep.Checkpoint(x=live).restore(path)
    loaded = keepstep.load(path, framework="torch")["x"]
    for found in (live, loaded):
        for a, b in zip(found, saved, strict=True):
            as_bits = {1: torch.uint8}.get(dtype.itemsize, dtype)
            assert a.dtype == dtype
            assert_same(a.view(as_bits), b.view(as_bits))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse_tensors_come_back_in_place_with_another_count_of_values(path, layout):
    def sparse(dense):
        blocks = (2, 2) if layout.startswith("b") else None
        return dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks)

    saved, live = sparse(torch.rand(4, 4).tril()), sparse(torch.eye(4))
    keepstep.save(path, {"x": saved})
    keepstep.Checkpoint(x=live).restore(path)
    assert_same(live, saved)
    assert_same(keepstep.load(path, framework="torch")["x"], saved)
    with pytest.raises(keepstep.MismatchError, match=r"float32\[2, 2\].*float32\[4, 4\]"):
        keepstep.Checkpoint(x=sparse(torch.eye(2))).restore(path)


def test_an_uncoalesced_sparse_tensor_keeps_its_repeats(path):
    saved = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=True)
    loaded = keepstep.load(keepstep.save(path, saved), framework="torch")
    assert (loaded._values().tolist(), loaded.is_coalesced()) == ([2, 3], False)


def test_arrays_cross_between_numpy_and_torch(path):
    keepstep.save(path, {"a": np.arange(3.0), "b": torch.ones(2, dtype=torch.bfloat16)})
    live = torch.zeros(3, dtype=torch.float64)
    keepstep.Checkpoint(a=live).restore(path)
    assert live.tolist() == [0, 1, 2]
    assert str(keepstep.load(path)["b"].dtype) == "bfloat16"
    assert keepstep.load(path, framework="torch", device="cpu")["a"].dtype == torch.float64


def test_saving_leaves_a_tensor_as_it_was_and_restoring_tells_autograd(path):
    x, w = torch.zeros(3), torch.ones(3, requires_grad=True)
    ckpt = keepstep.Checkpoint(x=x, w=w)
    ckpt.write(path)
    assert (x._version, x.untyped_storage().resizable()) == (0, True)
    loss = (w * w).sum()
    ckpt.restore(path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
