import pytest
import torch

import keepstep
from keepstep import Checkpoint
from tests.support.compare import assert_same
from tests.support.models import Net, slots, train, weights

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("blocking", [True, False])
def test_a_save_sees_queued_work_and_none_that_follows(path, blocking):
    x = torch.zeros(3000, 3000, device="cuda")
    ckpt = Checkpoint(x=x, t=x.T[::2])
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for _ in range(200):
            x += 1
        ckpt.write(path, blocking=blocking)
        x += 1
    ckpt.restore(path)
    assert (x == 200).all()
    assert keepstep.load(path, framework="torch", device="cuda")["t"].is_cuda


@pytest.mark.parametrize("settings", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_training_goes_on_exactly(path, settings):
    def build():
        model = Net().cuda()
        return model, torch.optim.Adam(model.parameters(), **settings)

    old, new = build(), build()
    train(*old)
    Checkpoint(model=new[0], opt=new[1]).restore(Checkpoint(model=old[0], opt=old[1]).write(path))
    assert new[1].state[new[0].a.bias]["step"].is_cuda == bool(settings)
    train(*old)
    train(*new)
    assert_same((weights(new[0]), slots(*new)), (weights(old[0]), slots(*old)))


def test_the_devices_generator_is_part_of_the_random_state(path):
    ckpt = Checkpoint(rng=keepstep.RandomState())
    torch.rand(1, device="cuda")
    ckpt.write(path)
    expected = torch.rand(3, device="cuda")
    ckpt.restore(path)
    assert_same(torch.rand(3, device="cuda"), expected)


def test_overlapped_saves_equal_their_steps(run):
    model, expected = torch.nn.Linear(2000, 2000, device="cuda"), {}
    optimizer = torch.optim.Adam(model.parameters())
    ckpt = Checkpoint(model=model, optimizer=optimizer)
    with keepstep.CheckpointManager(ckpt, run, overlap=True) as manager:
        for step in range(4):
            model(torch.rand(64, 2000, device="cuda")).square().mean().backward()
            optimizer.step()
            expected[manager.save(step)] = model.weight.detach().clone()
    for path, weight in expected.items():
        ckpt.restore(path)
        assert_same(model.weight.detach(), weight)
