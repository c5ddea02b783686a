"""Publishing snapshots as training goes on."""

import re
import time

import pytest
import torch
from torch import nn

import keepstep
from tests.support import processes
from tests.support.compare import assert_same
from tests.support.snapshots import Lambda

X = torch.ones(2, 4)


@pytest.mark.slow
def test_the_first_call_saves_and_later_ones_wait_for_their_time(tmp_path, monkeypatch):
    networks = {"policy": nn.LazyLinear(2), "critic é": nn.Bilinear(4, 4, 1)}
    keepstep.create_variables(networks["policy"], [X[0]])
    monkeypatch.chdir(tmp_path)
    snapshotter = keepstep.Snapshotter(
        networks, directory="out", example_inputs={"critic é": (X, X)}, time_delta_minutes=2
    )
    assert snapshotter.directory == str(tmp_path / "out")
    assert [snapshotter.save(), snapshotter.save(), snapshotter.save(True)] == [True, False, True]
    now = time.monotonic()
    for seconds, due in ((100, False), (121, True), (122, False)):
        monkeypatch.setattr(time, "monotonic", lambda seconds=seconds: now + seconds)
        assert snapshotter.save() is due
    with pytest.raises(keepstep.NotFoundError, match="no snapshot itself. Name one"):
        keepstep.load_snapshot("out/")
    assert_same(keepstep.load_snapshot("out/policy")(X), networks["policy"](X))
    assert_same(keepstep.load_snapshot("out/critic é")(X, X), networks["critic é"](X, X))


@pytest.mark.slow
def test_later_saves_take_the_new_weights_and_trace_only_what_has_changed_shape(tmp_path):
    calls = []
    network = Lambda(lambda net, x: calls.append(0) or net.fc(x - net.mean), mean=torch.zeros(4))
    snapshotter = keepstep.Snapshotter({"net": network}, directory=tmp_path, example_inputs=(X,))

    def traces():
        calls.clear()
        snapshotter.save(force=True)
        traced = bool(calls)
        assert_same(keepstep.load_snapshot(tmp_path / "net")(X), network(X))
        return traced

    assert traces()
    network.fc.weight.data.mul_(2)
    network.mean = torch.randn(4)
    assert not traces()
    network.fc = nn.Linear(4, 7)
    assert traces()
    assert len(list((tmp_path / "net").iterdir())) == 2


@pytest.mark.parametrize("name", ["", "..", "a/b", "a\\b", "a\n", 3])
def test_a_name_that_is_no_folders_is_refused_at_once(tmp_path, name):
    with pytest.raises(ValueError, match="cannot be a network's name"):
        keepstep.Snapshotter({name: nn.Linear(4, 1)}, directory=tmp_path)


def test_inputs_for_a_network_that_is_not_there_are_refused(tmp_path):
    with pytest.raises(ValueError, match="'polcy' is none of them"):
        keepstep.Snapshotter({"policy": None}, directory=tmp_path, example_inputs={"polcy": (X,)})


@pytest.mark.slow
def test_the_examples_actor_picks_up_ever_better_policies():
    done = processes.run("examples/learner_actor.py", preload=processes.TORCH)
    found = re.findall(r"step (\d+) is right (\d+)%", done.stdout)
    steps, scores = ([int(number) for number in column] for column in zip(*found, strict=True))
    assert (steps[0], steps[-1], steps) == (0, 80, sorted(set(steps)))
    assert scores[0] < 40 < 90 < scores[-1]
