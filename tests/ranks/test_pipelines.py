"""The stages of a pipeline, on another world size than the one that saved them."""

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
    ("saved", "resumed"), [((4, 2), (2, 2)), ((2, 2), (3, 3)), ((4, 4), (1, 1))]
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


def test_a_model_that_one_process_saved_is_divided_into_stages(path):
    stage(range(LAYERS), 2, False)[0].write(path)
    assert on_ranks(2, _restore, path, 2, False) == [[], []]
