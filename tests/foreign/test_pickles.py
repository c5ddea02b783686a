"""`torch.save` files are read without PyTorch, and what is written for it works in it."""

import argparse
import collections
import os
import pathlib
import pickle
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import keepstep
from tests.support.command import as_json, keepstep_command
from tests.support.compare import assert_same
from tests.support.processes import run_python
from tests.support.warns import warns

TORCH = keepstep.CheckpointOptions("torch")
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(quantiz|TypedStorage|Sparse|sparse).*:UserWarning", "ignore::DeprecationWarning"
)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_protocol_gives_what_was_saved(protocol, zipped, path):
    base = torch.randn(4, 6)
    tree = {
        "tensors": [base, base.T, base[1:3, ::2], torch.arange(3), torch.tensor(True)],
        "numpy": [np.float32(0.5), np.int64(3), np.arange(6.0).reshape(2, 3).T.copy("F")],
        "plain": [2**80, -1.5, "é\n", b"\xff", b"", None, (1, (2,)), {3}, frozenset({4}), 1j],
        "more": [collections.Counter("aab"), collections.deque([1], 3), pathlib.Path("a/b")],
        "names": [torch.float16, torch.device("cpu")],
    }
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save(tree | {"args": argparse.Namespace(lr=0.1)}, path, **options)
    assert_same(keepstep.load(path, framework=None), tree | {"args": {"lr": 0.1}})


def test_reading_imports_no_framework(path):
    torch.save({"model": nn.Linear(2, 3).state_dict(), "best": np.float64(1)}, path)
    script = """
        import sys, keepstep
        print(keepstep.load(sys.argv[1])["model"]["weight"].shape, "torch" in sys.modules)
    """
    assert run_python(script, path).stdout == "(3, 2) False\n"


def test_an_unknown_object_is_an_error_only_for_whoever_asks_for_it(path, tmp_path):
    saved, live = nn.Linear(2, 2), nn.Linear(2, 2)
    torch.save({"model": saved.state_dict(), "trap": Trap(tmp_path / "ran")}, path)
    ckpt = keepstep.Checkpoint(model=live, trap=None)
    with pytest.raises(keepstep.UnsupportedError, match="'trap' a pickled posix.mkdir"):
        ckpt.restore(path)
    assert not torch.equal(live.weight, saved.weight)
    ckpt.restore(path, keep_live="trap").assert_consumed()
    assert torch.equal(live.weight, saved.weight)
    assert list(keepstep.load(path, select="model")) == ["weight", "bias"]
    assert "cannot be read" in keepstep_command("show", path).stdout
    keepstep_command("verify", path)
    assert as_json("convert", path, tmp_path / "ours")["left_out"] == ["trap"]
    ckpt = keepstep.Checkpoint(model=live)
    ckpt.restore(path)
    with warns("unclaimed-values", paths=["trap"]):
        assert keepstep.load(ckpt.write(tmp_path / "next"))["trap"] is None
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_batch_norm_needs_its_counter_only_if_it_averages_over_it(momentum, path):
    saved, live = (nn.Sequential(nn.BatchNorm1d(3, momentum=momentum)) for _ in range(2))
    saved(torch.randn(4, 3))
    torch.save({k: v for k, v in saved.state_dict().items() if "num_" not in k}, path)
    if momentum is None:
        with warns("state-not-saved", "0/num_batches_tracked"):
            keepstep.Checkpoint(live).restore(path).assert_consumed()
    else:
        keepstep.Checkpoint(live).restore(path).assert_consumed()
    assert torch.equal(live[0].running_mean, saved[0].running_mean)


def special_tensors():
    dense, scales = torch.randn(2, 3), torch.tensor([0.1, 0.2])
    return {
        "a.whole": torch.quantize_per_tensor(dense, 0.1, 1, torch.qint8),
        "a.by_row": torch.quantize_per_channel(
            dense, scales, torch.tensor([0, 3]), 0, torch.quint8
        ),
        "a.floats": torch.quantize_per_channel(dense, scales, scales, 0, torch.quint8),
        "b.coo": torch.eye(3).to_sparse(),
        "b.csr": torch.eye(3).to_sparse_csr(),
    }


@pytest.mark.parametrize("way", ["save", "convert"])
def test_quantized_and_sparse_tensors_are_written_as_they_were(way, path, tmp_path):
    tensors = special_tensors()
    if way == "save":
        keepstep.save(tmp_path / "out.pt", tensors, options=TORCH)
    else:
        torch.save(tensors, path)
        keepstep_command("convert", path, tmp_path / "out.pt")
    for key, found in torch.load(tmp_path / "out.pt", weights_only=True).items():
        expected = tensors.pop(key)
        assert (found.layout, found.dtype) == (expected.layout, expected.dtype)
        assert torch.equal(found.to_dense(), expected.to_dense())
    assert not tensors


def quantized():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 2)), {nn.Linear})


@pytest.mark.parametrize("way", ["module", "state dict", "convert", "load"])
@pytest.mark.parametrize("build", [quantized, lambda: nn.utils.spectral_norm(nn.Linear(4, 2))])
def test_modules_are_told_what_they_had_noted(build, way, path, tmp_path):
    saved, live, out = build().eval(), build().eval(), tmp_path / "out.pt"
    torch.save(saved.state_dict(), path)
    if way == "convert":
        keepstep_command("convert", path, out)
    elif way != "load":
        keepstep.save(out, saved if way == "module" else saved.state_dict(), options=TORCH)
    state = keepstep.load(path, framework="torch") if way == "load" else torch.load(out)
    live.load_state_dict(state)
    assert state._metadata[""] == saved.state_dict()._metadata[""]
    assert torch.equal(live(torch.ones(1, 4)), saved(torch.ones(1, 4)))


SCHEDULERS = {
    "milestones": lambda sgd: lr_scheduler.MultiStepLR(sgd, [2, 5, 5]),
    "lambda": lambda sgd: lr_scheduler.LambdaLR(sgd, lambda step: 0.9**step),
    "cyclic": lambda sgd: lr_scheduler.CyclicLR(sgd, 0.1, 1, 3),
    "one cycle": lambda sgd: lr_scheduler.OneCycleLR(sgd, 1, 20),
    "in turn": lambda sgd: lr_scheduler.SequentialLR(
        sgd, [lr_scheduler.LinearLR(sgd), lr_scheduler.MultiStepLR(sgd, [3])], [2]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_written_scheduler_goes_on_in_pytorch(name, path):
    def rates(sgd, scheduler, count):
        return [(sgd.step(), scheduler.step(), sgd.param_groups[0]["lr"]) for _ in range(count)]

    optimizers = [torch.optim.SGD([nn.Parameter(torch.ones(1))], 1, 0.9) for _ in range(2)]
    saved, live = ((sgd, SCHEDULERS[name](sgd)) for sgd in optimizers)
    rates(*saved, 3)
    keepstep.save(path, list(saved), options=TORCH)
    for obj, state in zip(live, torch.load(path, weights_only=True), strict=True):
        obj.load_state_dict(state)
    assert rates(*live, 6) == rates(*saved, 6)


class StatefulObject:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.mark.parametrize(
    "value",
    [collections.deque([1], 2), collections.defaultdict(int), np.ones(2), pathlib.Path("a")],
    ids=lambda value: type(value).__name__,
)
def test_state_that_would_come_back_as_something_else_is_refused(value, path):
    with pytest.raises(keepstep.UnsupportedError, match="cannot hold held/value .a "):
        keepstep.save(path, {"held": StatefulObject(value)}, options=TORCH)
    assert not path.exists()
    keepstep.save(
        path, {"loose": value, "held": StatefulObject([{1}, b"", torch.int8])}, options=TORCH
    )
    assert torch.load(path, weights_only=True)["held"] == {"value": [{1}, b"", torch.int8]}


def test_safetensors_refuses_tensors_that_it_would_take_apart(path):
    with pytest.raises(keepstep.UnsupportedError, match="cannot hold a.whole"):
        keepstep.save(path, special_tensors(), options=keepstep.CheckpointOptions("safetensors"))


def as_torch_file(pickled, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
    return path


def doubling(count):
    tree = [0]
    for _ in range(count):
        tree = [tree, tree]
    return tree


@pytest.mark.parametrize(
    ("pickled", "cause"),
    [
        (b"\x80\x04" + b"]" * 100_000 + b"a" * 99_999 + b".", "nested more than"),
        (b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little") + b".", "ends early"),
        (pickle.dumps(doubling(80)), "the same containers too many times"),
    ],
    ids=["deep", "huge", "doubling"],
)
def test_absurd_pickles_are_refused(pickled, cause, path):
    with pytest.raises(keepstep.KeepstepError, match=cause):
        keepstep.load(as_torch_file(pickled, path))
