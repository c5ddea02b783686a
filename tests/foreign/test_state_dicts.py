"""safetensors, `.npz` and `torch.save`, against the libraries that write and read them."""

import json
import os
import zipfile
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import keepstep
from keepstep.formats.foreign.tree_nodes import describe
from keepstep.manifest.schema import Body, ChunkTable, Node, NodeRef, Owner
from tests.support import files
from tests.support.compare import assert_same
from tests.support.warns import warns

SAFETENSORS = keepstep.CheckpointOptions("safetensors")
TORCH = keepstep.CheckpointOptions("torch")
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e8m0fnu),
]


def network():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Sequential(nn.Linear(4, 2)))
    model(torch.randn(5, 3))
    return model


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(15.0).view(5, 3).sin()).square().sum().backward()
    optimizer.step()


def of_every_dtype():
    raw = torch.randint(0, 2, (3, 16), dtype=torch.uint8)
    tensors = {f"as.{str(dtype)[6:]}": raw.clone().view(dtype) for dtype in DTYPES}
    return tensors | {"scalar": torch.tensor(2.5), "empty": torch.zeros(4, 0)}


def save_npz(state, path, save=np.savez):
    with open(path, "wb") as file:
        save(file, **{key: value.numpy() for key, value in state.items()})


WRITERS = {
    "safetensors": safetensors.torch.save_file,
    "torch": torch.save,
    "old torch": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "npz": save_npz,
    "packed npz": lambda state, path: save_npz(state, path, np.savez_compressed),
}
every_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=list(WRITERS))


def same_items(found, expected):
    assert_same(sorted(found.items()), sorted(expected.items()))


@every_writer
def test_dotted_keys_restore_into_a_module_whatever_the_file_is_called(write, path):
    saved = network()
    write(saved.state_dict(), path)
    whole, named, part, by_saver = network(), network(), network(), network()
    keepstep.Checkpoint(whole).restore(path).assert_consumed()
    keepstep.Checkpoint(net=named).restore(path, rename={"net": ""}).assert_consumed()
    keepstep.Saver(by_saver.state_dict(keep_vars=True)).restore(path).assert_consumed()
    for live in (whole, named, by_saver):
        assert_same(live.state_dict(), saved.state_dict())
    keepstep.Checkpoint(head=part[2][0]).restore(path, rename={"head": "2.0"}).expect_partial()
    assert_same(part[2].state_dict(), saved[2].state_dict())


@every_writer
def test_names_stay_as_they_were_given(write, path):
    state = {k: torch.randn(2) for k in ("a", "a.b", "c.d.e", "c.", ".x", "c..f", "%", "[0].w")}
    write(state, path)
    same_items(keepstep.load(path, framework="torch"), state)
    same_items(keepstep.load(path, like=state), state)
    same_items(keepstep.load(path, select="c.d", framework="torch"), {"e": state["c.d.e"]})
    with keepstep.load_checkpoint(path) as reader:
        assert sorted(reader.keys()) == sorted(state)
        assert_same(reader.get_tensor("c.d.e"), state["c.d.e"].numpy())


@pytest.mark.parametrize("name", ["safetensors", "torch"])
def test_every_dtype_is_read_and_written(name, path, tmp_path):
    state = of_every_dtype()
    WRITERS[name](state, path)
    same_items(keepstep.load(path, framework="torch"), state)
    out = keepstep.save(tmp_path / "out", state, options=keepstep.CheckpointOptions(name))
    read = safetensors.torch.load_file if name == "safetensors" else torch.load
    same_items(read(out), state)


@pytest.mark.parametrize("name", ["torch", "npz", "packed npz"])
def test_a_flipped_bit_in_a_value_changes_nothing(name, path):
    saved, live = network(), network()
    WRITERS[name](saved.state_dict(), path)
    with zipfile.ZipFile(path) as archive:
        members = [m for m in archive.infolist() if "/data/" in m.filename or ".npy" in m.filename]
        ends = sorted(member.header_offset for member in archive.infolist())
    after = ends[ends.index(members[1].header_offset) + 1]
    files.flip(path, after - (18 if name == "torch" else 2))
    before = {key: value.clone() for key, value in live.state_dict().items()}
    with pytest.raises(keepstep.CorruptError, match="ckpt is damaged"):
        keepstep.Checkpoint(live).restore(path)
    with pytest.raises(keepstep.CorruptError):
        keepstep.load(path)
    same_items(live.state_dict(), before)


def without_crc(state, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, path)
    finally:
        torch.serialization.set_crc32_options(True)


@pytest.mark.parametrize("write", [WRITERS["safetensors"], WRITERS["old torch"], without_crc])
def test_verifying_says_when_there_are_no_checksums(write, path):
    write({"w": torch.ones(3)}, path)
    with keepstep.load_checkpoint(path) as reader:
        assert not reader.has_checksums
        with warns("not-verified"):
            reader.verify()


@every_writer
def test_a_download_that_stopped_anywhere_is_named(write, path):
    write({"w": torch.ones(300)}, path)
    whole = path.read_bytes()
    for size in (0, 30, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(keepstep.CorruptError, match="download or a copy that did not finish"):
            keepstep.load(path)


@pytest.mark.parametrize("name", ["torch", "old torch"])
def test_training_continues_from_a_saved_model_and_optimizer(name, path):
    runs = [(model, torch.optim.AdamW(model.parameters())) for model in (network(), network())]
    train(*runs[0])
    state = {"model": runs[0][0].state_dict(), "optimizer": runs[0][1].state_dict(), "epoch": 4}
    WRITERS[name](state, path)
    ckpt = keepstep.Checkpoint(model=runs[1][0], optimizer=runs[1][1], epoch=0)
    ckpt.restore(path).assert_consumed()
    for run in runs:
        train(*run)
    assert ckpt.epoch == 4
    assert_same(runs[1][0].state_dict(), runs[0][0].state_dict())


def test_views_ties_and_plain_values_come_back_from_torch_save(path):
    base, wave = torch.randn(6, 8), torch.randn(3, dtype=torch.complex64)
    views = [base, base.T, base[2:4], base[:, 1::3], base[1, 1].expand(2, 2), base.bfloat16().T]
    plain = {"n": [2**70, float("inf"), None, "é", b"\0", (1, 2)], "counts": Counter("aab")}
    for tree in (views, {"v": views, **plain}, [wave.conj(), torch.eye(3).to_sparse()]):
        torch.save(tree, path)
        assert_same(keepstep.load(path, framework="torch"), tree)
        assert_same(keepstep.load(path, like=tree), tree)
    torch.save({"a.w": base, "b.w": base.detach()}, path)
    loaded = keepstep.load(path)
    assert loaded["a.w"] is loaded["b.w"]


def test_a_module_that_loads_its_own_state_is_told_its_saved_version(path):
    class Versioned(nn.Linear):
        _version = 3

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.told = metadata["version"]
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    saved, live, by_torch = (nn.Sequential(Versioned(2, 2)) for _ in range(3))
    torch.save(saved.state_dict(), path)
    keepstep.Checkpoint(live).restore(path).assert_consumed()
    by_torch.load_state_dict(torch.load(keepstep.save(path, saved, options=TORCH)))
    assert live[0].told == by_torch[0].told == 3
    assert_same(live.state_dict(), saved.state_dict())


def test_a_pickle_that_would_run_code_is_refused(path, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for name in ("torch", "old torch"):
        WRITERS[name]({"w": torch.ones(1), "trap": Trap()}, path)
        with pytest.raises(keepstep.UnsupportedError, match="pickled posix.mkdir"):
            keepstep.load(path)
    with open(path, "wb") as file:
        np.savez(file, trap=np.array([Trap()]))
    with pytest.raises(keepstep.UnsupportedError, match="'trap' holds pickled objects"):
        keepstep.load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_of_any_layout_are_read_from_npz(save, tmp_path):
    grid = np.arange(12.0).reshape(3, 4)
    arrays = {
        "f": np.asfortranarray(grid),
        "big": grid.astype(">f4"),
        "text": np.array(["é", "ab"]),
    }
    arrays |= {"a/b": np.array(3), "none": np.zeros((0, 2))}
    save(tmp_path / "a.npz", **arrays)
    same_items(keepstep.load(tmp_path / "a.npz"), arrays)
    with keepstep.load_checkpoint(tmp_path / "a.npz") as reader:
        same_items({key: reader.get_tensor(key) for key in arrays}, arrays)


def test_what_is_pending_from_another_format_is_carried_into_a_native_save(path, tmp_path):
    state = {"a.w": torch.randn(5 << 20), "b.w": torch.randn(2, 3).T}
    torch.save(state, path)
    ckpt = keepstep.Checkpoint()
    ckpt.restore(path)
    with warns("unclaimed-values", "a/w", "b/w"):
        saved = ckpt.write(tmp_path / "next")
    path.unlink()
    ckpt.b = nn.ParameterDict({"w": torch.zeros(3, 2)})
    assert_same(ckpt.b.w.data, state["b.w"])
    assert_same(keepstep.load(saved, select="a/w", framework="torch"), state["a.w"])


def test_torch_load_reads_a_written_run_and_training_continues(path):
    runs = [(m, torch.optim.Adam(m.named_parameters())) for m in (network(), network())]
    train(*runs[0])
    ckpt = keepstep.Checkpoint(model=runs[0][0], optimizer=runs[0][1], step=7, tag=("a", b"b"))
    ckpt.write(path, options=TORCH, blocking=False)
    train(*runs[0])
    ckpt.wait()
    assert zipfile.ZipFile(path).testzip() is None
    state = torch.load(path, weights_only=True, mmap=True)
    assert state["model"]["0.weight"].data_ptr() % 64 == 0
    runs[1][0].load_state_dict(state["model"])
    runs[1][1].load_state_dict(state["optimizer"])
    train(*runs[1])
    assert (state["step"], state["tag"]) == (7, ("a", b"b"))
    assert_same(runs[1][0].state_dict(), runs[0][0].state_dict())


def test_what_a_format_cannot_hold_is_an_error_and_nothing_is_written(tmp_path):
    cases = [
        ({"w": np.ones(2), "name": "x"}, SAFETENSORS, "cannot hold name"),
        ({"a": {"b": np.ones(2)}, "a.b": np.ones(2)}, SAFETENSORS, "cannot be called 'a.b'"),
        ({"w": np.ones(2, ml_dtypes.int4)}, TORCH, "'w' has the dtype int4"),
    ]
    for tree, options, message in cases:
        with pytest.raises(keepstep.UnsupportedError, match=message):
            keepstep.save(tmp_path / "out", tree, options=options)
    assert os.listdir(tmp_path) == []


def test_a_write_replaces_only_a_checkpoint_of_its_own_format(path):
    path.write_text("my notes")
    with pytest.raises(FileExistsError, match="Not saving here"):
        keepstep.save(path, {"w": np.ones(2)}, options=SAFETENSORS)
    path.unlink()
    for step in (1, 2):
        keepstep.save(path, {"step": step}, metadata={"by": "me"}, options=SAFETENSORS)
    with pytest.raises(FileExistsError, match="Not saving here"):
        keepstep.save(path, {"w": np.ones(2)}, options=TORCH)
    with keepstep.load_checkpoint(path) as reader:
        assert (reader.get_tensor("step"), reader.metadata) == (2, {"format": "pt", "by": "me"})
    assert os.listdir(path.parent) == ["ckpt"]


@pytest.mark.slow
def test_transformers_and_keepstep_read_each_others_models(tmp_path):
    import transformers

    config = transformers.GPT2Config(
        n_layer=2, n_head=2, n_embd=16, vocab_size=50, bos_token_id=0, eos_token_id=0
    )
    saved, live = (transformers.GPT2LMHeadModel(config) for _ in range(2))
    saved.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    assert len(list(tmp_path.glob("theirs/*.safetensors"))) > 1
    keepstep.Checkpoint(live).restore(tmp_path / "theirs").assert_consumed()
    assert_same(live.state_dict(), saved.state_dict())

    config.save_pretrained(tmp_path / "ours")
    keepstep.save(tmp_path / "ours/model.safetensors", saved, options=SAFETENSORS)
    loaded, report = type(saved).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    assert_same(loaded.state_dict(), saved.state_dict())


@pytest.mark.parametrize(("name", "ending"), [("safetensors", "safetensors"), ("torch", "bin")])
def test_a_sharded_folder_is_one_checkpoint_and_a_lost_shard_is_named(name, ending, tmp_path):
    state = network().state_dict()
    places = {key: f"part-{i % 2}.{ending}" for i, key in enumerate(state)}
    for shard in set(places.values()):
        WRITERS[name]({k: v for k, v in state.items() if places[k] == shard}, tmp_path / shard)
    index = tmp_path / f"model.{ending}.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": places}), "utf-8-sig")
    for typed in (tmp_path, index):
        same_items(keepstep.load(typed, framework="torch"), state)
    (tmp_path / f"part-1.{ending}").rename(tmp_path / f"part-1.{ending}.part")
    with pytest.raises(keepstep.CorruptError, match=f"part-1.{ending}.part is a download"):
        keepstep.load(tmp_path)
    index.write_text(json.dumps({"weight_map": {"w": f"../{tmp_path.name}/part-0.{ending}"}}))
    with pytest.raises(keepstep.CorruptError, match="not in its folder"):
        keepstep.load(tmp_path)
    assert not files.held_under(tmp_path)


def test_a_manager_resumes_from_numbered_files_and_leaves_them_alone(run):
    run.mkdir()
    for step in (9, 10, 11):
        torch.save({"step": step}, run / f"ckpt-{step}.pt")
    np.savez(run / "samples-99.npz", x=np.ones(1))
    os.truncate(run / "ckpt-11.pt", 100)
    before, ckpt = files.snapshot(run), keepstep.Checkpoint(step=0)
    manager = keepstep.CheckpointManager(ckpt, run, max_to_keep=1)
    with warns("damaged-checkpoint", "ckpt-10.pt", "ckpt-11.pt"):
        assert manager.restore_or_initialize() == str(run / "ckpt-10.pt")
    assert ckpt.step == 10
    assert files.names([manager.save(), manager.save()]) == ["ckpt-12", "ckpt-13"]
    assert before.items() <= files.snapshot(run).items()
    with warns("damaged-checkpoint", "ckpt-11.pt"):
        assert files.names(keepstep.list_checkpoints(run)) == ["ckpt-9.pt", "ckpt-10.pt", "ckpt-13"]


def test_a_wrappers_prefix_is_renamed_away(path):
    saved, live = network(), network()
    torch.save({"model": nn.DataParallel(saved).state_dict()}, path)
    with pytest.raises(keepstep.MismatchError, match="rename"):
        keepstep.Checkpoint(model=live).restore(path)
    keepstep.Checkpoint(model=live).restore(
        path, rename={"model": "model/module"}
    ).assert_consumed()
    assert_same(live.state_dict(), saved.state_dict())


def test_describing_a_value_leaves_the_optimizers_of_a_graph_alone():
    owner = Owner(0, "w", (3,), 0, None)
    body = Body(None, [Node("optimizer", [], owners=[owner])], [], ChunkTable([], []))
    assert describe([b"text"], body) == NodeRef(1)
    assert owner.shape == (3,)
