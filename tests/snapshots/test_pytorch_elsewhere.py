"""PyTorch snapshots, loaded in a process that lacks their source."""

import functools
import json

import numpy as np
import pytest
import torch
from torch import distributions, nn

import keepstep
from tests.support import measuring
from tests.support.processes import ROOT, TORCH, run_python, start_python

pytestmark = pytest.mark.slow

SPEC = np.zeros(4, "float32")


class GaussianHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.scale = nn.LazyLinear(2), nn.LazyLinear(2)

    def forward(self, x):
        scale = nn.functional.softplus(self.scale(x))
        return distributions.Independent(distributions.Normal(self.mean(x), scale), 1)


class Core(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.start = nn.LSTMCell(4, 3), nn.Parameter(torch.randn(3))

    def initial_state(self, batch_size):
        return self.start.expand(batch_size, -1), torch.zeros(batch_size, 3)

    def forward(self, x, state):
        state = self.cell(x, state)
        return state[0], state


class Wrapper(nn.Module):
    def __init__(self, core, function):
        super().__init__()
        self.core, self.function = core, function

    def forward(self, x, state):
        output, state = self.core(x, state)
        return self.function(output), state


def draws(*shapes):
    return [np.random.default_rng(0).normal(size=shape).astype("float32") for shape in shapes]


@functools.cache
def cases():
    """By name: the network, what has its parameters, its example inputs, and inputs to try."""
    torch.manual_seed(0)
    gaussian = nn.Sequential(nn.LazyLinear(8), nn.LayerNorm(8), nn.Tanh(), GaussianHead())
    core, rows = Core(), draws((1, 4), (7, 4))
    for lazy in (gaussian, core):
        keepstep.create_variables(lazy, [SPEC])
    longer = nn.Sequential(gaussian[:3], nn.Linear(8, 1))
    keepstep.create_variables(longer[0], [SPEC])
    convolution = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)),
    )
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, lstm = nn.TransformerEncoder(layer, 2).eval(), nn.LSTM(4, 3, batch_first=True)

    def function(x, state):
        return core(x.tanh(), state)

    return {
        "gaussian": (gaussian, gaussian, (torch.zeros(1, 4),), rows),
        "sequence": (longer, longer, None, rows),
        "core": (core, core, None, rows),
        "wrapper": (Wrapper(core, lambda y: 2 * y), core, None, rows),
        "function": (function, core, None, rows),
        "convolution": (
            *(convolution, convolution, (torch.zeros(1, 3, 16, 16),)),
            draws((1, 3, 16, 16), (7, 3, 9, 21)),
        ),
        "encoder": (encoder, encoder, (torch.zeros(1, 5, 8),), draws((1, 1, 8), (7, 11, 8))),
        "lstm": (lstm, lstm, (torch.zeros(1, 5, 4),), draws((1, 1, 4), (7, 11, 4))),
    }


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    folder = tmp_path_factory.mktemp("snapshots")
    for name, (network, _, example, _) in cases().items():
        keepstep.save_snapshot(folder / name, network, example)
    inputs = {name: case[3] for name, case in cases().items()}
    return folder, *measuring.in_new_process(folder, measuring.in_torch, inputs)


@pytest.mark.parametrize(
    "name",
    ["gaussian", "sequence", "core", "wrapper", "function", "convolution", "encoder", "lstm"],
)
def test_outputs_states_and_gradients_are_the_originals_at_other_sizes(elsewhere, name):
    network, owner, _, inputs = cases()[name]
    initial_state = getattr(owner, "initial_state", None)
    for x, found in zip(inputs, elsewhere[1][name], strict=True):
        expected = measuring.in_torch(network, x, initial_state, owner.parameters())
        measuring.assert_close(found, expected)


def test_loading_imports_no_compiler_and_the_files_name_no_source(elsewhere):
    folder, _, imported = elsewhere
    assert not {"torch._dynamo", "jax", "tensorflow"} & imported
    stored = b"".join(file.read_bytes() for file in (folder / "wrapper").iterdir())
    assert b"aten.lstm_cell" in stored
    assert not any(word.encode() in stored for word in (".py", str(ROOT), str(folder)))


def test_distilgpt2_gives_its_logits_and_gradients_at_other_lengths(path):
    import transformers

    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, local_files_only=True)
    keepstep.save_snapshot(path, model, (torch.tensor([[464, 3290, 318, 257]]),))
    script = """
        import json, sys, torch, keepstep

        model = keepstep.load_snapshot(sys.argv[1])
        logits = model(input_ids=torch.arange(26).reshape(2, 13) * 99).logits
        logits.logsumexp(-1).mean().backward()
        norms = [weight.grad.norm().item() for weight in model.trainable_variables]
        assert "transformers" not in sys.modules
        print(json.dumps([logits[..., ::1000].tolist(), norms, list(model.state_dict())]))
    """
    found, norms, names = json.loads(run_python(script, path).stdout)
    logits = model(torch.arange(26).reshape(2, 13) * 99).logits
    logits.logsumexp(-1).mean().backward()
    torch.testing.assert_close(torch.tensor(found), logits[..., ::1000])
    assert norms == pytest.approx([p.grad.norm().item() for p in model.parameters()], rel=1e-4)
    assert names == list(model.state_dict())


def test_a_reader_that_polls_while_the_snapshot_is_replaced_always_gets_a_whole_one(tmp_path):
    script = """
        import sys, torch, keepstep

        seen = set()
        while len(seen) < 25:
            loaded = keepstep.load_snapshot(sys.argv[1])
            (value,) = torch.cat([weight.flatten() for weight in loaded.variables]).unique()
            assert loaded(torch.zeros(1, 64)).unique() == value * (64 * value + 1)
            seen.add(value.item())
    """
    network = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    snapshotter = keepstep.Snapshotter(
        {"net": network}, directory=tmp_path, example_inputs=(torch.zeros(1, 64),)
    )

    def publish(value):
        for parameter in network.parameters():
            parameter.data.fill_(value % 100)
        snapshotter.save(force=True)

    publish(count := 0)
    with start_python(script, tmp_path / "net", preload=TORCH) as reader:
        while reader.poll() is None:
            publish(count := count + 1)
    assert reader.returncode == 0
