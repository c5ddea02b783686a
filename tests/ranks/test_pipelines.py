"""The stages of a pipeline, divided among the ranks in another way than at the save."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as flattening

import keepstep
from keepstep import Checkpoint
from tests.support.compare import assert_same
from tests.support.models import slots, train
from tests.support.ranks import on_ranks
from tests.support.warns import warns

pytestmark = pytest.mark.slow
LAYERS = 4


class ModelWrapper:
    """Tracks the modules of one rank as one flat dict, as torchtitan does."""

    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return dict(self.model.state_dict())

    def load_state_dict(self, state):
        self.model.load_state_dict(state)


class OptimizersContainer:
    """Keys all state and settings by parameter name, as torchtitan does."""

    OPTIONS = flattening.StateDictOptions(flatten_optimizer_state_dict=True)

    def __init__(self, model, optimizers):
        self.model, self.optimizers = model, optimizers

    def state_dict(self):
        return flattening.get_optimizer_state_dict(
            self.model, self.optimizers, options=self.OPTIONS
        )

    def load_state_dict(self, state):
        flattening.set_optimizer_state_dict(
            self.model, self.optimizers, state, options=self.OPTIONS
        )


def stage(numbers, steps, is_wrapped):
    """Behind the wrappers, each layer has an optimizer of its own, as a virtual stage does."""
    model = nn.ModuleDict({str(number): nn.Linear(4, 4) for number in numbers})
    parts = list(model.values()) if is_wrapped else [model]
    optimizers = [torch.optim.AdamW(part.parameters(), 0.1 * steps) for part in parts]
    for index, (number, layer) in enumerate(model.items()):
        torch.manual_seed(int(number) + steps)
        layer.reset_parameters()
        train(layer, optimizers[index * is_wrapped], steps)
    model.zero_grad()
    ckpt = Checkpoint(model=model, optimizer=optimizers[0])
    if is_wrapped:
        ckpt = Checkpoint(
            model=ModelWrapper(model), optimizer=OptimizersContainer(model, optimizers)
        )

    def state():
        each = [(slots(model, one), one.param_groups[0]["lr"]) for one in optimizers]
        return model.state_dict(), each

    return ckpt, state


def own_layers(rank, stages, layers=LAYERS):
    position = rank * stages // dist.get_world_size()
    return range(layers * position // stages, layers * (position + 1) // stages)


def _save(rank, path, stages, is_wrapped):
    stage(own_layers(rank, stages), 2, is_wrapped)[0].write(path)


def _restore(rank, path, stages, is_wrapped, layers=LAYERS):
    ckpt, found = stage(own_layers(rank, stages, layers), 0, is_wrapped)
    _, expected = stage(own_layers(rank, stages, layers), 2, is_wrapped)
    status = ckpt.restore(path)
    assert_same(found(), expected())
    if not (pending := status.pending):
        ckpt.write(path.with_name("again"))
    status.close()
    return pending


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["bare", "wrapped"])
@pytest.mark.parametrize(
    ("saved", "resumed"),  # Each is a world size and a number of stages.
    [
        ((4, 2), (2, 2)),
        ((2, 2), (3, 3)),
        ((4, 4), (1, 1)),
        ((3, 3), (4, 4)),
        ((1, 1), (2, 2)),
        ((3, 1), (2, 2)),
        ((2, 1), (2, 2)),
        ((2, 2), (2, 1)),
        ((4, 2), (4, 4)),
        ((3, 3), (3, 2)),
    ],
)
def test_each_rank_gets_its_own_layers_and_none_is_left_over(saved, resumed, is_wrapped, path):
    on_ranks(saved[0], _save, path, saved[1], is_wrapped)
    assert on_ranks(resumed[0], _restore, path, resumed[1], is_wrapped) == [[]] * resumed[0]
    keys = [keepstep.load_checkpoint(one).keys() for one in (path, path.with_name("again"))]
    assert len(keys[1]) == len(keys[0])


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["bare", "wrapped"])
def test_a_layer_that_no_rank_takes_is_pending_on_all(is_wrapped, path):
    on_ranks(4, _save, path, 4, is_wrapped)
    for pending in on_ranks(3, _restore, path, 3, is_wrapped, 3):
        weights = [one for one in pending if one.startswith("model")]
        assert [one.replace(".", "/") for one in weights] == ["model/3/weight", "model/3/bias"]


class Cache:
    """Its keys wander between the ranks, as samples do."""

    def __init__(self, *keys):
        self.state = {key: torch.full((2,), float(dist.get_rank())) for key in keys}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def _not_stages(rank, path):
    def tracked(cache, **more):
        torch.manual_seed(0)
        return Checkpoint(model=nn.Linear(2, 2), cache=cache, **more)

    tracked(Cache("ab"[rank]), late=torch.ones(2)).write(path)
    ckpt = tracked(Cache("ba"[rank]), **({} if rank else {"late": torch.zeros(2)}))
    ckpt.cache.state["placeholder"] = object()
    status = ckpt.restore(path)
    assert_same(ckpt.cache.state, Cache("ab"[rank]).state)
    if rank:
        ckpt.late = torch.zeros(2)
    status.assert_consumed()
    assert_same(ckpt.late, torch.ones(2))


def test_other_differences_between_the_ranks_are_not_taken_for_moved_stages(path):
    on_ranks(2, _not_stages, path)


def _swapped_stages(rank, folder):
    def run(number, steps):
        ckpt, state = stage([number], steps, True)
        ckpt.loss = float(rank)
        return ckpt, state, keepstep.CheckpointManager(ckpt, folder)

    with run(rank, 2)[2] as manager:
        manager.save(2)
    _, found, manager = run(1 - rank, 0)
    with manager, warns("world-size-changed", "divided differently", "loss"):
        manager.restore_or_initialize()
        manager.restore_status.assert_consumed()
    assert_same(found(), stage([1 - rank], 2, True)[1]())
    return manager.resume_check.verdict


def test_a_manager_resumes_stages_that_have_swapped_ranks(run):
    assert on_ranks(2, _swapped_stages, run) == ["unchecked"] * 2


class CloningWrapper(ModelWrapper):
    def state_dict(self):
        return {name: value.clone() for name, value in self.model.state_dict().items()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state, strict=False)


def _swapped_copies(rank, path):
    def wrapped(number, steps):
        return Checkpoint(model=CloningWrapper(stage([number], steps, False)[0].model))

    (resumed := wrapped(1 - rank, 0)).restore(wrapped(rank, 2).write(path)).assert_consumed()
    assert_same(resumed.model.state_dict(), wrapped(1 - rank, 2).model.state_dict())


def test_stages_may_move_behind_a_wrapper_that_returns_copies(path):
    on_ranks(2, _swapped_copies, path)
