"""The optimizers among PyTorch's own tools."""

import copy
import io
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from keepstep import optim
from tests.support.compare import assert_same
from tests.support.processes import TORCH, run_python, start_python


def step(optimizer, model, scale=1.0):
    optimizer.zero_grad()
    (model(torch.arange(6.0).reshape(2, 3)).square().sum() * scale).backward()
    optimizer.step()


def test_each_group_has_its_own_settings_under_either_name():
    a, b, c = (torch.zeros(1, requires_grad=True) for _ in range(3))
    groups = [{"params": [a], "lr": 2.0}, {"params": [b], "learning_rate": 3.0, "beta_1": 0.5}]
    adam = optim.Adam(groups, 1.0)
    adam.add_param_group({"params": c, "betas": (0.75, 0.9)})
    assert adam.step(lambda: (a + b + c).backward() or "loss") == "loss"
    assert [w.item() for w in (a, b, c)] == pytest.approx([-2, -3, -1], abs=1e-4)
    assert [adam.get_slot(w, "m").item() for w in (a, b, c)] == pytest.approx([0.1, 0.5, 0.25])


def test_one_optimizer_steps_a_sparse_embedding_and_a_dense_layer():
    models = [nn.Sequential(nn.Embedding(5, 3, sparse=s), nn.Linear(3, 1)) for s in (True, False)]
    models[1].load_state_dict(models[0].state_dict())
    for model in models:
        adam = optim.Adam(model.parameters(), 0.1)
        for rows in ([0, 0, 3], [1], [4, 3]):
            adam.zero_grad()
            model(torch.tensor(rows)).sum().backward()
            adam.step()
    torch.testing.assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda p: optim.Adam(p, epsilon=0.0), lambda p: torch.optim.Adam(p, eps=0.0)),
        (
            lambda p: optim.SGD(p, 0.001, 0.5, variant="tf1"),
            lambda p: torch.optim.SGD(p, 0.001, 0.5),
        ),
    ],
)
@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.StepLR(o, 2, 0.5),
        lambda o: lr_scheduler.OneCycleLR(o, 0.01, total_steps=10),
    ],
)
def test_schedulers_drive_it_as_they_drive_pytorchs_own(ours, theirs, schedule):
    models = [model := nn.Linear(3, 2), copy.deepcopy(model)]
    for make, model in zip((ours, theirs), models, strict=True):
        scheduler = schedule(optimizer := make(model.parameters()))
        for _ in range(8):
            step(optimizer, model)
            scheduler.step()
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=1e-6, rtol=0)


def test_a_scheduler_counts_minimize_as_a_step():
    w, sgd = torch.zeros(1, requires_grad=True), optim.SGD(lr=1.0)
    scheduler = lr_scheduler.ExponentialLR(sgd, 0.5)
    for _ in range(3):
        sgd.minimize(lambda: w, [w])
        scheduler.step()
    assert w.item() == -1.75


def test_a_step_that_the_scaler_skips_is_not_counted():
    w = torch.zeros(1, requires_grad=True)
    sgd, scaler = optim.SGD([w], 1.0), torch.amp.GradScaler("cpu")
    for factor in (2.0, float("inf"), 3.0):
        sgd.zero_grad()
        scaler.scale(w * factor).backward()
        scaler.step(sgd)
        scaler.update()
    assert (w.item(), sgd.iterations.item()) == (-5, 2)


def test_the_state_dict_is_plain_data_and_continues_identically():
    def build(rate):
        model = nn.Linear(3, 2)
        return model, optim.Adam(model.parameters(), rate, beta_1=lambda: 0.5)

    model, adam = build(optim.ExponentialDecay(0.1, 1, 0.5))
    step(adam, model)
    torch.save([model.state_dict(), adam.state_dict()], file := io.BytesIO())
    other, resumed = build(7.0)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    other.load_state_dict(weights)
    resumed.load_state_dict(state)
    step(adam, model)
    step(resumed, other)
    assert_same(other.state_dict(), model.state_dict())
    assert callable(resumed.beta_1)
    with pytest.raises(ValueError, match="not the state of a keepstep.optim.Adam"):
        resumed.load_state_dict(torch.optim.Adam(other.parameters()).state_dict())


@pytest.mark.parametrize(
    "lay_out",
    [
        lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
        lambda t: t.contiguous(memory_format=torch.channels_last),
        lambda t: t.repeat(1, 1, 1, 2)[..., :5].copy_(t),
    ],
    ids=["transposed", "channels-last", "with gaps"],
)
@pytest.mark.parametrize("odd", ["weight", "gradient", "slots"])
def test_no_memory_layout_changes_adams_result(lay_out, odd):
    plain, grads = torch.randn(2, 3, 4, 5), torch.randn(3, 2, 3, 4, 5)
    w = lay_out(plain) if odd == "weight" else plain.clone()
    adam, expected = optim.Adam(lr=0.1, amsgrad=True), optim.Adam(lr=0.1, amsgrad=True)
    for grad in grads:
        expected.apply_gradients([(grad, plain)])
        adam.apply_gradients([(lay_out(grad) if odd == "gradient" else grad, w)])
        relay = lay_out if odd == "slots" else torch.Tensor.contiguous
        adam.state[w] = {name: relay(slot) for name, slot in adam.state[w].items()}
    torch.testing.assert_close(w, plain)


def test_a_step_between_forward_and_backward_is_caught_by_autograd():
    w = torch.ones(2, requires_grad=True)
    loss = (w * w).sum()
    optim.Adam().apply_gradients([(torch.ones(2), w)])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.slow
# Dynamo causes this at any graph break that a loss crosses, and hides it unless it is an error.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_minimize_works_in_compiled_code():
    w, adam = torch.tensor([1.0, 2.0], requires_grad=True), optim.Adam(learning_rate=1.0)
    train = torch.compile(lambda: adam.minimize(lambda: (3 * w).sum(), [w]), backend="aot_eager")
    for expected in ([0.0, 1.0], [-1.0, 0.0]):
        train()
        np.testing.assert_allclose(w.detach(), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("cls", [optim.SGD, optim.RMSprop])
def test_a_compiled_step_follows_its_schedule_in_one_graph(cls):
    torch.compiler.reset()
    graphs, models = [], [model := nn.Linear(3, 2), copy.deepcopy(model)]
    rate = optim.ExponentialDecay(0.01, 1, 0.5)
    compiled, eager = (cls(model.parameters(), rate, momentum=0.5) for model in models)
    compiled.step = torch.compile(compiled.step, backend=lambda g, _: graphs.append(g) or g)
    for _ in range(5):
        step(compiled, models[0])
        step(eager, models[1])
    torch.testing.assert_close(*(model.state_dict() for model in models))
    assert len([g for g in graphs if "sub_" in g.code]) == 1


RANK = """
    import json, sys, torch, torch.distributed as dist
    from keepstep import optim

    rank, found = int(sys.argv[1]), {"summed": []}
    dist.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=rank, world_size=2)
    w, adam = torch.tensor(2.0), optim.Adam(lr=0.01, beta_1=0.2, beta_2=0.2)
    grad = torch.tensor([0.5, 1.0][rank])
    for _ in range(2):
        adam.apply_gradients([(grad, w)], process_group=dist.group.WORLD)
        found["summed"] += [t.item() for t in (w, adam.get_slot(w, "m"), adam.get_slot(w, "v"))]

    weights, one = [torch.zeros(2) for _ in range(4)], torch.eye(2)[rank]
    grads = [one.to_sparse(), *([one, one.to_sparse()] if rank else [None, None]), None]
    optim.SGD(lr=1.0).apply_gradients(zip(grads, weights), process_group=dist.group.WORLD)
    found["uneven"] = [weight.tolist() for weight in weights]

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.zeros_(model.module.weight)
    sgd, x = optim.SGD(model.parameters(), 1.0), torch.tensor([1.0 + 2 * rank])
    sgd.minimize(lambda: model(x))
    model(x).backward()
    sgd.step()
    found["ddp"] = model.module.weight.item()
    print(json.dumps(found))
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_two_ranks_sum_their_gradients_or_leave_them_to_ddp(tmp_path):
    ranks = [start_python(RANK, rank, tmp_path / "meet", preload=TORCH) for rank in range(2)]
    for printed in [rank.communicate()[0] for rank in ranks]:
        found = json.loads(printed)
        assert found["summed"] == pytest.approx([1.99, 1.2, 1.8, 1.98, 1.44, 2.16])
        assert found["uneven"] == [[-1, -1], [0, -1], [0, -1], [0, 0]]
        assert found["ddp"] == -4


@pytest.mark.slow
def test_the_jax_rules_need_no_pytorch_and_a_missing_one_is_named():
    script = """
        import sys
        import keepstep
        assert not {"torch", "jax"} & set(sys.modules)
        import keepstep.optim.jax
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        keepstep.optim.Adam
    """
    assert "Install keepstep[torch]" in run_python(script, status=1).stderr
