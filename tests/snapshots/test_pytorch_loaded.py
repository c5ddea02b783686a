"""Using a loaded snapshot, and refusing a bad one. All start from the stored one of version 1."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import keepstep
from keepstep.snapshots.torch import operators
from tests.support.compare import assert_same
from tests.support.processes import run_python
from tests.support.snapshots import reloaded
from tests.support.versions import needs

STORED = Path(__file__).parent / "stored/version-1"
X = torch.linspace(-1, 1, 12).reshape(3, 4)


class Policy(nn.Module):
    """The source of the stored snapshot."""

    def __init__(self):
        super().__init__()
        self.cell, self.drop, self.head = nn.GRUCell(4, 3), nn.Dropout(), nn.Linear(3, 2)
        self.register_buffer("scale", torch.tensor(2.0))
        for parameter in self.parameters():
            parameter.data = torch.arange(parameter.numel()).sin().reshape(parameter.shape)

    def initial_state(self, batch_size):
        return {"h": torch.ones(batch_size, 3, dtype=self.scale.dtype)}

    def forward(self, x, state):
        h = self.cell(x * self.scale, state["h"])
        with torch.no_grad():
            spread = h[:, :2].exp() + torch.arange(2, dtype=h.dtype)
        return torch.distributions.Normal(self.head(self.drop(h)), spread), {"h": h}


@pytest.fixture
def loaded():
    return keepstep.load_snapshot(STORED).eval()


def act(network, x=X):
    action, state = network(x, network.initial_state(len(x)))
    return action.mean, action.stddev, state["h"]


def fine_tune(network, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        sum(part.square().sum() for part in act(network)).backward()
        optimizer.step()


def test_a_snapshot_of_version_1_still_fine_tunes_as_its_source_does(loaded):
    original = Policy()
    for network in (original, loaded):
        torch.manual_seed(0)
        fine_tune(network.train(), torch.optim.Adam(network.parameters(), 0.1))
    assert_same(dict(loaded.state_dict()), dict(original.state_dict()))
    assert not torch.equal(original.head.weight, Policy().head.weight)


def test_its_checkpoints_restore_into_another_load_and_into_the_original(loaded, path):
    def run(network):
        return keepstep.Checkpoint(model=network, optimizer=torch.optim.Adam(network.parameters()))

    first = run(loaded)
    fine_tune(loaded, first.optimizer)
    first.write(path)
    fine_tune(loaded, first.optimizer)
    for network in (keepstep.load_snapshot(STORED).eval(), Policy().eval()):
        second = run(network)
        second.restore(path).assert_consumed()
        fine_tune(network, second.optimizer)
        assert_same(act(network), act(loaded))


def test_it_can_be_moved_to_another_dtype_or_device(loaded):
    assert_same(act(loaded.double(), X.double()), act(Policy().eval().double(), X.double()))
    outputs = act(loaded.to("meta", torch.float32), X.to("meta"))
    assert {output.device.type for output in outputs} == {"meta"}


def test_a_copy_or_a_pickle_has_weights_of_its_own(loaded):
    copies, expected = [copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))], act(loaded)
    loaded.head.bias.data.add_(1)
    for other in copies:
        assert_same(act(other), expected)


def test_it_takes_numpy_arrays_lists_and_autocast(loaded):
    action, _ = loaded(X.numpy(), {"h": [[1, 1, 1]] * 3})
    assert_same(action.mean, act(loaded)[0])
    with torch.autocast("cpu"):
        assert_same(act(loaded, X.bfloat16()), act(Policy().eval(), X.bfloat16()))


@pytest.mark.slow
@needs("torch", "2.10")
def test_it_compiles_into_one_graph(loaded):
    compiled = torch.compile(loaded, backend="aot_eager", fullgraph=True)
    for x in (X, X[:2]):
        action, state = compiled(x, loaded.initial_state(len(x)))
        torch.testing.assert_close((action.mean, action.stddev, state["h"]), act(loaded, x))
    action.mean.sum().backward()
    assert loaded.cell.weight_ih.grad.any()


@pytest.mark.slow
def test_it_can_be_saved_as_a_snapshot_again(loaded, path):
    fine_tune(loaded, torch.optim.SGD(loaded.parameters(), 0.1))
    assert_same(act(reloaded(path, loaded, (X,))), act(loaded))


H = {"h": torch.ones(3, 3)}


@pytest.mark.parametrize(
    ("args", "kwargs", "problem"),
    [
        ((X[:, :3], H), {}, r"x is float32\[3, 3\]"),
        ((X[0], H), {}, r"x is float32\[4\]"),
        ((X.double(), H), {}, r"x is float64\[3, 4\]"),
        ((X[:2], H), {}, r"state\['h'\] is float32\[3, 3\] where batch is 2"),
        ((X, {"c": X}), {}, r"state has the keys \['c'\]"),
        ((X, X), {}, "state is a Tensor"),
        (("text", H), {}, "x is 'text'"),
        ((X,), {}, "state is missing"),
        ((X, H, X), {}, "it got 3 arguments"),
        ((X, H), {"mask": X}, "it got 'mask' as a keyword"),
    ],
)
def test_a_wrong_input_is_told_the_signature(loaded, args, kwargs, problem):
    expected = r"snapshot\(x: float32\[batch, 4\], state: {'h': float32\[batch, 3\]}\)"
    with pytest.raises(keepstep.MismatchError, match=f"^Expected {expected}, but {problem}"):
        loaded(*args, **kwargs)


def test_a_wrong_batch_size_is_told_the_signature(loaded):
    for size in (-1, 2.5):
        with pytest.raises(keepstep.MismatchError, match=r"initial_state\(batch_size: int\)"):
            loaded.initial_state(size)


def edited(path, old, new, metadata=None):
    """A snapshot with sound checksums, and other text in its program."""
    tree = keepstep.load(STORED)
    texts = {name: data.tobytes().decode() for name, data in tree["program"].items()}
    assert any(old in text for text in texts.values())
    for name, text in texts.items():
        tree["program"][name] = np.frombuffer(text.replace(old, new).encode(), np.uint8)
    return keepstep.save(path, tree, metadata=metadata or {"snapshot": 1, "framework": "torch"})


@pytest.mark.parametrize(
    "name",
    [
        "aten.from_file.default",
        "aten.save.default",
        "aten._print.default",
        "python.eval",
        "prims.exp.default",
        "aten.__class__.default",
        "os.system",
    ],
)
def test_an_operator_outside_the_allow_list_is_refused_at_load(path, name):
    with pytest.raises(keepstep.UnsupportedError, match=f"operator {name} is not among"):
        keepstep.load_snapshot(edited(path, "aten.exp.default", name))


@pytest.mark.parametrize(
    ("old", "new", "error", "text"),
    [
        ("aten.exp.default", "aten.exp.op", keepstep.UnsupportedError, "has no operator"),
        ('"Normal"', '"kl_divergence"', keepstep.UnsupportedError, "returns a 'kl_divergence'"),
        ('{"torch":"float32"}', '{"torch":"load"}', keepstep.CorruptError, "is no argument"),
        ('{"value":1}', '{"value":999}', keepstep.CorruptError, "value that does not exist"),
        ('"reads":["', '"reads":["other.', keepstep.CorruptError, "weight that does not exist"),
        ('"writes":[]', '"writes":["scale"]', keepstep.CorruptError, "does not fit its signature"),
        ('"steps":', '"stops":', keepstep.CorruptError, "malformed"),
        ('"methods":', '"methods"', keepstep.CorruptError, "malformed"),
    ],
)
def test_a_malformed_program_is_refused_at_load(path, old, new, error, text):
    with pytest.raises(error, match=text):
        keepstep.load_snapshot(edited(path, old, new))


def test_a_newer_version_a_checkpoint_and_damage_are_each_named(tmp_path):
    newer = edited(tmp_path / "newer", "", "", {"snapshot": 2, "framework": "torch"})
    with pytest.raises(keepstep.UnsupportedError, match="version 2.*Upgrade"):
        keepstep.load_snapshot(newer)
    with pytest.raises(keepstep.NotFoundError, match="a checkpoint, and no snapshot"):
        keepstep.load_snapshot(keepstep.save(tmp_path / "plain", {"x": X}))
    (data,) = shutil.copytree(STORED, tmp_path / "damaged").glob("*.safetensors")
    data.write_bytes(data.read_bytes().replace(b"aten.exp.", b"aten.sin."))
    with pytest.raises(keepstep.CorruptError, match="program/"):
        keepstep.load_snapshot(tmp_path / "damaged")


def test_every_allowed_operator_exists_and_none_takes_a_file():
    for name in operators.ATEN:
        packet = getattr(torch.ops.aten, name, None) or getattr(torch.ops.aten, f"{name}_")
        schemas = [str(getattr(packet, overload)._schema) for overload in packet.overloads()]
        assert not any(word in text for text in schemas for word in ("file", "str path", "Storage"))


@pytest.mark.slow
def test_the_command_shows_and_verifies_it():
    script = "import keepstep.cli; keepstep.cli.main()"
    shown = json.dumps(json.loads(run_python(script, "show", STORED, "--json").stdout))
    assert "weights/cell.weight_ih" in shown
    run_python(script, "verify", STORED)
