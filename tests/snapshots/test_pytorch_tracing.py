"""What a PyTorch snapshot keeps of a network, and what it refuses."""

import collections
import copy
import dataclasses
import random

import numpy as np
import pytest
import torch
from torch import distributions as d
from torch import nn

import keepstep
from tests.support.compare import assert_same
from tests.support.snapshots import Lambda, reloaded
from tests.support.versions import needs
from tests.support.warns import warns

pytestmark = pytest.mark.slow

X = torch.zeros(1, 4)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Observation:
    image: torch.Tensor
    extra: dict


def test_inputs_and_outputs_may_be_nested(path):
    def forward(net, seen, pair, scale):
        y = net.fc(seen.image) * scale + seen.extra["bias"][:, None]
        return {"pair": Pair(y, None), 3: [pair.first + pair.second, "note"], "top": y.max(1)}

    def inputs(size):
        image, bias, first, second = torch.randn(4, size, 4)
        return Observation(image, {"bias": bias[:, 0]}), Pair(first, second), 2.0

    network, (seen, pair, _) = Lambda(forward), inputs(1)
    loaded = reloaded(path, network, (seen, Pair(pair.first, pair.first), 2.0))
    seen, pair, scale = inputs(5)
    expected = network(seen, pair, scale)
    for found in (loaded(seen, pair, scale), loaded(vars(seen), list(pair))):
        assert (found["pair"].second, found[3][1]) == (None, "note")
        assert_same(found["pair"].first, expected["pair"].first)
        assert_same(found[3][0], expected[3][0])
        assert_same(found["top"].indices, expected["top"].indices)


def families(x):
    positive, simplex = x.exp(), x.softmax(-1)
    lower = torch.diag_embed(positive)
    squash = [d.TanhTransform(cache_size=1), d.AffineTransform(1.0, positive)]
    return [
        *(cls(x, positive) for cls in (d.Normal, d.LogNormal, d.Laplace, d.Cauchy, d.Gumbel)),
        *(cls(positive) for cls in (d.HalfNormal, d.HalfCauchy, d.Exponential, d.Poisson, d.Chi2)),
        *(cls(positive, 2.0) for cls in (d.Beta, d.Kumaraswamy, d.Gamma, d.InverseGamma)),
        *(cls(positive, 2.0) for cls in (d.Pareto, d.Weibull, d.VonMises)),
        *(cls(logits=x) for cls in (d.Bernoulli, d.ContinuousBernoulli, d.Categorical)),
        *(cls(simplex) for cls in (d.Geometric, d.Categorical, d.OneHotCategorical, d.Dirichlet)),
        *(cls(3, logits=x) for cls in (d.Binomial, d.NegativeBinomial, d.Multinomial)),
        d.OneHotCategoricalStraightThrough(logits=x),
        d.StudentT(positive + 2, x),
        d.Uniform(x, x + 1, validate_args=True),
        d.MultivariateNormal(x, covariance_matrix=lower),
        d.LowRankMultivariateNormal(x, lower[..., :2], positive),
        d.Independent(d.TransformedDistribution(d.Normal(x, 0.5), squash), 1),
        d.MixtureSameFamily(d.Categorical(logits=x), d.Normal(x, positive)),
    ]


def test_each_family_of_distributions_comes_back_with_its_density_and_gradients(path):
    network, x = Lambda(lambda net, x: families(net.fc(x))), torch.randn(5, 4)
    loaded = reloaded(path, network, (X,))
    for ours, theirs in zip(loaded(x), network(x), strict=True):
        assert type(ours) is type(theirs)
        sample = theirs.sample().clone()
        results = []
        for distribution, owner in ((ours, loaded), (theirs, network)):
            density = distribution.log_prob(sample)
            grads = torch.autograd.grad(density.sum(), owner.fc.weight, retain_graph=True)
            results.append([density, grads])
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_no_grad_and_autocast_blocks_stay_what_they_are(path):
    def forward(net, x):
        with torch.no_grad():
            target = net.fc(x).sin()
        with torch.autocast("cpu", torch.bfloat16):
            return target, net.fc(x), net.fc(x).masked_fill(x > 0, -torch.inf)

    network, x = Lambda(forward), torch.randn(3, 4)
    target, narrow, _ = found = reloaded(path, network, (X,))(x)
    assert_same(found, network(x))
    assert (target.requires_grad, narrow.requires_grad, narrow.dtype) == (
        False,
        True,
        torch.bfloat16,
    )


def test_a_branch_on_values_is_kept_when_it_is_written_with_cond(path):
    network = Lambda(lambda net, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    loaded = reloaded(path, network, (torch.zeros(1),))
    assert_same(loaded(torch.ones(3)), torch.ones(3).sin())
    assert_same(loaded(-torch.ones(3)), torch.ones(3).cos())


def test_both_modes_are_kept_with_their_dropout_and_running_statistics(path):
    network = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    loaded, x = reloaded(path, network, (X,)), torch.randn(6, 4)
    assert loaded.training
    for training in (True, False):
        outputs = []
        for model in (network, loaded):
            torch.manual_seed(1)
            outputs.append(model.train(training)(x))
        assert_same(*outputs)
        assert_same(dict(loaded.state_dict()), dict(network.state_dict()))
    assert (len(loaded.variables), len(loaded.trainable_variables)) == (7, 4)


def test_a_mode_that_cannot_be_traced_says_why_when_it_is_used(path):
    network = Lambda(lambda net, x: net.fc(x) + (random.random() if net.training else 0)).eval()
    loaded = reloaded(path, network, (X,))
    assert_same(loaded(X), network(X))
    with pytest.raises(keepstep.UnsupportedError, match=r"no train mode: .* is off by.*Call eval"):
        loaded.train()(X)


def test_ties_frozen_weights_literals_and_reassigned_attributes_are_kept(path):
    def forward(net, x):
        net.count, net.last = net.count + 1, x
        return net.twin(net.fc(x)) * net.count * net.mask + net.hidden[0](x) + torch.tensor(3.0)

    network = Lambda(forward, twin=nn.Linear(4, 4), count=torch.tensor(1.0), last=X)
    network.twin.weight, network.hidden = network.fc.weight, [nn.Linear(4, 4)]
    network.register_buffer("mask", torch.tensor([1.0, 0, 1, 0]), persistent=False)
    network.fc.bias.requires_grad_(False)
    loaded, x = reloaded(path, network, (X,)), torch.randn(3, 4)
    for _ in range(2):
        assert_same(loaded(x), network(x))
    assert loaded.twin.weight is loaded.fc.weight
    assert not loaded.fc.bias.requires_grad
    assert set(loaded.state_dict()) == {*network.state_dict(), "hidden.0.weight", "hidden.0.bias"}


def test_extra_methods_share_one_set_of_weights(path):
    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.torso, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

        def forward(self, x):
            return self.torso(x)

        def value(self, x):
            return self.head(self(x))

        def penalty(self):
            return self.head.weight.square().sum()

    methods = {"value": (X,), "penalty": (), "head": (X,)}
    loaded, x = reloaded(path, Agent(), (X,), methods=methods), torch.randn(3, 4)
    before = loaded(x)
    (loaded.value(x=x).sum() + loaded.penalty()).backward()
    torch.optim.SGD(loaded.parameters(), 0.1).step()
    assert not torch.equal(loaded(x), before)
    assert_same(loaded.value(x), loaded.head(loaded(x)))
    assert len(keepstep.load(path)["weights"]) == 4


def test_time_may_come_first_and_each_sequence_has_its_own_length(path):
    def forward(net, x, state, memory):
        return net.gru(x, state)[0] + memory.mean(0)

    network = Lambda(forward, gru=nn.GRU(4, 3))
    example = torch.zeros(5, 1, 4), torch.zeros(1, 1, 3), torch.zeros(6, 1, 3)
    loaded = reloaded(path, network, example)
    assert "float32[length, batch, 4]" in loaded.signatures["__call__"]
    inputs = torch.randn(9, 6, 4), torch.randn(1, 6, 3), torch.randn(2, 6, 3)
    assert_same(loaded(*inputs), network(*inputs))


def test_a_recurrent_layers_output_is_traced_with_its_shape_and_layout(path):
    def forward(net, x):
        output, (_, cell) = net.lstm(x)
        return output.contiguous().view(-1, output.shape[2]), cell.view(-1, cell.shape[2])

    lstm = nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True)
    network, x = Lambda(forward, lstm=lstm), torch.randn(3, 7, 4)
    assert_same(reloaded(path, network, (torch.zeros(1, 5, 4),))(x), network(x))


def test_a_mask_keeps_the_length_of_its_sequence_though_the_network_would_cut_it(path):
    network = Lambda(lambda net, x, mask: net.fc(x) * mask[:, : x.shape[1], None])
    loaded = reloaded(path, network, (torch.zeros(1, 6, 4), torch.ones(1, 6)))
    inputs = torch.randn(2, 9, 4), torch.rand(2, 9)
    assert_same(loaded(*inputs), network(*inputs))


@needs("torch", "2.10")
def test_an_image_may_have_any_size_that_its_strides_allow(path):
    def forward(net, x):
        return x + nn.functional.interpolate(net.down(x), scale_factor=2.0)

    network, x = Lambda(forward, down=nn.Conv2d(2, 2, 3, 2, 1)), torch.randn(3, 2, 6, 20)
    assert_same(reloaded(path, network, (torch.zeros(1, 2, 16, 16),))(x), network(x))


def test_a_length_that_cannot_be_left_free_is_fixed_with_a_warning(path):
    network, x = Lambda(lambda net, x: sum(map(net.fc, x.unbind(1)))), torch.randn(3, 5, 4)
    with warns("snapshot-fixed-size", "input0", "axis 1", "5"):
        loaded = reloaded(path, network, (torch.zeros(1, 5, 4),))
    assert_same(loaded(x), network(x))


def test_a_branch_on_a_length_is_an_error_on_its_other_side(path):
    network = Lambda(lambda net, x: net.fc(x) * (2 if x.shape[1] > 9 else 1))
    loaded = reloaded(path, network, (torch.zeros(1, 5, 4),))
    assert_same(loaded(torch.ones(1, 9, 4)), network(torch.ones(1, 9, 4)))
    with pytest.raises(keepstep.MismatchError, match="'length': 10}.*traced for length <= 9"):
        loaded(torch.ones(1, 10, 4))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, grad):
        return -grad


class Shifted(d.Normal):
    pass


STRAY = torch.ones(4, requires_grad=True)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (
            lambda net, x: Reversal.apply(net.fc(x)),
            "gradient for fc.weight is off.*custom backward",
        ),
        (lambda net, x: net.fc(Reversal.apply(x)), "gradient for input0 is off"),
        (lambda net, x: net.fc(x) + (1 if x.shape[0] == 1 else 0), "at batch size 1.*branch"),
        (lambda net, x: net.fc(x) + (1 if x.shape[0] == 37 else 0), r"only if Ne\(batch, 37\)"),
        (lambda net, x: net.fc(x) + (1 if x.shape[0] > 999 else 0), "only if batch <= 999"),
        (lambda net, x: net.fc(x) / len(x), r"len\(x\) where x.shape\[0\] would do"),
        (lambda net, x: net.fc(x.view(1, 4)), "runs only at the sizes of its example"),
        (lambda net, x: net.fc(x) if x.sum() > 0 else x, "cannot be traced.*data-dependent"),
        (lambda net, x: net.fc(x) * np.random.rand(), "randomness that is kept outside"),
        (lambda net, x: net.fc(x) * STRAY, "none of its parameters"),
        (lambda net, x: Shifted(net.fc(x), 1), "output is a Shifted.*Return its parameters"),
        (lambda net, x: (x, print), r"output\[1\] is a builtin_function"),
        (lambda net, x: torch.special.airy_ai(x), "operator aten.special_airy_ai"),
        (lambda net, x: net.fc(x[:, :3]), "fails on its example inputs.*cannot be multiplied"),
    ],
)
def test_what_cannot_be_kept_faithfully_is_refused_with_the_reason(path, forward, reason):
    with pytest.raises(keepstep.UnsupportedError, match=f"snapshot of Lambda: .*{reason}"):
        keepstep.save_snapshot(path, Lambda(forward), (X,))
    assert not path.exists()


def test_a_network_that_is_not_built_or_has_no_inputs_is_told_what_to_do(path):
    with pytest.raises(keepstep.UnsupportedError, match="weight has no values.*create_variables"):
        keepstep.save_snapshot(path, nn.LazyLinear(2), (X,))
    with pytest.raises(keepstep.UnsupportedError, match="Pass example_inputs"):
        keepstep.save_snapshot(path, nn.Linear(4, 2))
    with pytest.raises(TypeError, match=r"write \(x,\)"):
        keepstep.save_snapshot(path, nn.Linear(4, 2), [X])
    with pytest.raises(keepstep.UnsupportedError, match="no method 'value'"):
        keepstep.save_snapshot(path, nn.Linear(4, 2), (X,), methods={"value": (X,)})
    with pytest.raises(keepstep.UnsupportedError, match="snapshot of a dict"):
        keepstep.save_snapshot(path, {}, (X,))


@needs("torch", "2.13")
def test_saving_leaves_the_network_and_the_generators_as_they_were(path, monkeypatch):
    def forward(net, x, tokens):
        net.calls += 1
        net.history.append(random.random() + np.random.rand())
        return net.body(x.mul_(2)) + net.table(tokens)

    body = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4), nn.Dropout())
    table = nn.Embedding(3, 4, max_norm=0.1)
    network = Lambda(
        forward, body=torch.compile(body, backend="eager"), table=table, calls=0, history=[]
    )
    body[1].eval()
    x = torch.ones(1, 4)

    def state():
        flags = [module.training for module in network.modules()]
        own = network.calls, network.history, [p.grad for p in network.parameters()], body[0].weight
        return [network.state_dict(), flags, own, x, keepstep.RandomState().state_dict()]

    before = copy.deepcopy(state())
    monkeypatch.setattr(d.Distribution, "_validate_args", True)  # Compiling turns it off.
    with torch.inference_mode(), torch.autocast("cpu"):
        keepstep.save_snapshot(path, network, (x, torch.tensor([2])))
    assert_same(state(), before)
    assert d.Distribution._validate_args is True
    assert keepstep.load_snapshot(path)(x, torch.tensor([1])).dtype == torch.float32


def test_create_variables_builds_without_training_and_gives_the_output_specs():
    network = Lambda(lambda net, seen: {"y": net.body(seen["x"])})
    network.body = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    (spec,) = keepstep.create_variables(network, [{"x": torch.empty(5)}]).values()
    assert (spec.shape, spec.dtype, network.body[0].in_features) == ((3,), torch.float32, 5)
    assert (network.body[1].num_batches_tracked, network.body[1].training) == (0, True)
    with pytest.raises(TypeError, match="a shape and a dtype"):
        keepstep.create_variables(network, [(5,)])
