"""Sharded models and optimizers that keepstep sees only through the user's `state_dict`."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as flattening

import keepstep
from keepstep import Checkpoint, MismatchError, UnsupportedError
from keepstep.graph import heap
from tests.ranks import test_deepspeed as with_deepspeed
from tests.ranks import test_fsdp1 as with_fsdp1
from tests.ranks.test_marked_shards import WHOLE, Slice, convert, part, tracked, trained, unmarked
from tests.support import engines
from tests.support.compare import assert_same
from tests.support.ranks import on_ranks
from tests.support.warns import warns

pytestmark = pytest.mark.slow
HALVES = torch.float16, torch.bfloat16


class Stateful:
    def __init__(self, state_dict, load_state_dict):
        self.state_dict, self.load_state_dict = state_dict, load_state_dict


def changed(module, change):
    def state_dict():
        return {"net": {name: change(value) for name, value in module.state_dict().items()}}

    return Stateful(state_dict, lambda state: module.load_state_dict(state["net"]))


def through_data(module):
    def load(state):
        for param, value in zip(module.parameters(), state, strict=True):
            param.data.copy_(value)

    return Stateful(lambda: [param.data for param in module.parameters()], load)


WAYS = {
    "wrapper": lambda module: Stateful(module.state_dict, module.load_state_dict),
    "clones": lambda module: changed(module, torch.clone),
    "casts": lambda module: changed(module, torch.Tensor.double),
    "data": through_data,
    "dict": lambda module: module.state_dict(),
}


def _emptied(rank, folder):
    engine = with_deepspeed.build("3 bf16")
    as_numpy = {"NumPy": lambda module: changed(module, lambda value: value.float().numpy())}
    for track in (WAYS | as_numpy).values():
        with pytest.raises(UnsupportedError, match="'model/.*ZeRO stage 3.*Track the engine"):
            Checkpoint(model=track(engine.module)).write(folder / "lost")
    stale, alone = engine.module.state_dict(), keepstep.CheckpointOptions(local=True)
    with_deepspeed.train(engine, 1)
    with pytest.raises(UnsupportedError, match="ZeRO stage 3"):
        keepstep.save(folder / "lost", stale, options=alone)
    assert not (folder / "lost").exists()

    ckpt = Checkpoint(model=WAYS["wrapper"](engine.module), seen=torch.empty(0))
    with engines.start().zero.GatheredParameters(list(engine.parameters())):
        path = ckpt.write(folder / "gathered")
    with pytest.raises(UnsupportedError, match="ZeRO stage 3"):
        ckpt.write(folder / "lost")
    saved = keepstep.load(path, select="model", framework="torch")
    assert_same(saved, with_deepspeed.gathered(engine))
    Checkpoint(model=engine, loss=nn.NLLLoss(torch.empty(0))).write(folder / "advised")


@pytest.mark.parametrize("size", [1, 2])
def test_the_empty_weights_of_zero_stage_3_are_never_saved(size, tmp_path):
    on_ranks(size, _emptied, tmp_path, preload=engines.PRELOAD)


def gathering(module):
    def gathered():
        return engines.start().zero.GatheredParameters(list(module.parameters()), modifier_rank=0)

    def state_dict():
        with gathered():
            return {name: value.clone() for name, value in module.state_dict().items()}

    def load(state):
        with gathered():
            module.load_state_dict(state)

    return Stateful(state_dict, load)


def _survive_a_step(rank, folder, setup, ways):
    with_deepspeed.train(saved := with_deepspeed.build(setup), 2)
    for way in ways:
        track = gathering if way == "gathering" else WAYS[way]
        with_deepspeed.train(engine := with_deepspeed.build(setup, 1), 1)
        for group in engine.optimizer.param_groups:
            group["lr"] = 0.0
        path = Checkpoint(model=track(saved.module)).write(folder / way)
        Checkpoint(model=track(engine.module)).restore(path).assert_consumed()
        with_deepspeed.train(engine, 1)
        for ours, theirs in zip(*map(weights, (engine, saved)), strict=True):
            assert_same(ours, theirs)


def weights(engine):
    found = with_deepspeed.gathered(engine)
    return [found[name] for name, _ in engine.module.named_parameters()]


@pytest.mark.parametrize(
    ("setup", "ways"),
    [
        ("0 bf16", ["wrapper", "data"]),
        ("1 bf16", ["clones", "dict"]),
        ("2 fp32", list(WAYS)),
        ("3 bf16", ["gathering"]),
    ],
)
def test_weights_that_the_user_loads_survive_deepspeeds_next_step(setup, ways, tmp_path):
    on_ranks(2, _survive_a_step, tmp_path, setup, ways, preload=engines.PRELOAD)


def _always_gathered(rank, path):
    torch.manual_seed(0)
    net = nn.Linear(3, 3)
    config = engines.config(3, zero={"stage3_param_persistence_threshold": 100})
    parts = {"optimizer": torch.optim.AdamW(net.parameters(), 0.1), "config": config}
    engine = engines.start().initialize(model=net, **parts)[0]

    def step():
        engine.backward(engine(torch.ones(3).bfloat16()).sum())
        engine.step()
        return {name: value.clone() for name, value in net.state_dict().items()}

    expected = step()
    assert expected["weight"].shape == (3, 3)
    (ckpt := Checkpoint(model=WAYS["wrapper"](net))).write(path)
    step()
    ckpt.restore(path)
    engine.optimizer.param_groups[0]["lr"] = 0.0
    assert_same(step(), expected)


def test_stage_3_keeps_what_is_loaded_into_small_weights_that_stay_gathered(path):
    on_ranks(2, _always_gathered, path, preload=engines.PRELOAD)


def _edited(rank, path):
    engine = with_deepspeed.build("3 bf16")
    with_deepspeed.train(engine, 1)
    before = with_deepspeed.full_state(engine)
    for param in engine.parameters():
        param.ds_tensor.data.zero_()  # As when averaged weights are swapped in, to evaluate them.
    ckpt = Checkpoint(other=WAYS["wrapper"](nn.Linear(2, 2)))
    ckpt.restore(ckpt.write(path))
    assert_same(with_deepspeed.full_state(engine), before)


def test_a_restore_of_something_else_leaves_the_masters_alone(path):
    on_ranks(2, _edited, path, preload=engines.PRELOAD)


def _only_rank_0(rank, folder, is_saving):
    broadcasting = flattening.StateDictOptions(
        full_state_dict=True, broadcast_from_rank0=True, strict=False
    )
    loaders = {
        "strict": lambda model, state: model.load_state_dict(state),
        "lenient": lambda model, state: model.load_state_dict(state, strict=False),
        "broadcast": lambda m, state: flattening.set_model_state_dict(
            m, state, options=broadcasting
        ),
    }
    losses = []
    for name, load in loaders.items():
        model = with_fsdp1.build("flat", seed=not is_saving).model
        model.set_state_dict_type(model, *with_fsdp1.STATE_DICTS["flat"])
        ckpt = Checkpoint(model=Stateful(model.state_dict, functools.partial(load, model)))
        ckpt.write(folder / name) if is_saving else ckpt.restore(folder / name).assert_consumed()
        losses.append(model(with_fsdp1.batch(0)).item())
    return losses


def test_fsdp1_loads_a_state_dict_that_only_rank_0_has(tmp_path):
    expected = on_ranks(2, _only_rank_0, tmp_path, True)[0]
    for size in (2, 3):
        assert on_ranks(size, _only_rank_0, tmp_path, False) == [expected] * size


def _slices(rank, folder, action):
    for way, track in WAYS.items():
        model = unmarked(rank if action == "save" else 7)
        ckpt = Checkpoint(model=track(model))
        if action == "save":
            ckpt.write(folder / way)
        elif action == "same":
            ckpt.restore(folder / way)
            assert_same(model.weight, unmarked(rank).weight)
        else:
            with pytest.raises(MismatchError, match=r"(?s)Different \(1\).*mark_shard"):
                ckpt.restore(folder / way)
            assert_same(model.state_dict(), unmarked(7).state_dict())


def test_unmarked_slices_in_a_state_dict_fit_only_their_own_world_size(tmp_path):
    for size, action in ((2, "save"), (2, "same"), (4, "other"), (1, "other")):
        on_ranks(size, _slices, tmp_path, action)
    assert "mark_shard" in convert(tmp_path / "clones", tmp_path / "out.safetensors").stderr
    with pytest.raises(MismatchError, match="model/weight.*rank="):
        keepstep.load(tmp_path / "wrapper")
    assert keepstep.load(tmp_path / "wrapper", rank=1)["model"]["weight"].tolist() == [1, 1]
    assert keepstep.load(tmp_path / "wrapper", select="model/bias").tolist() == [0, 0]


def _rounded(rank, path):
    torch.manual_seed(rank)
    layers = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4)))
    copies = {str(dtype): changed(layers, lambda v, d=dtype: v.to(d)) for dtype in HALVES}
    Checkpoint(**copies).write(path)


def test_every_copy_of_a_slice_in_half_precision_is_recognized(path):
    on_ranks(2, _rounded, path)
    for dtype, layer in itertools.product(HALVES, range(4)):
        with pytest.raises(MismatchError, match="mark_shard"):
            keepstep.load(path, select=f"{dtype}/net/{layer}.weight")


def _renamed(rank, path):
    torch.manual_seed(rank)
    layers = nn.Linear(8, 8), nn.Linear(8, 8)
    weights = [layer.weight.detach() for layer in layers]
    copies = {"w": weights[0].clone(), "list": [weights[1].clone()], "other": torch.rand(8, 8)}
    copies |= {"view": weights[0].numpy(), "array": weights[1].double().numpy()}
    for _ in range(2):  # The second save does not search the process again.
        Checkpoint(**copies).write(path)


def test_a_copy_of_a_slice_is_recognized_under_any_name_and_as_a_numpy_array(path):
    on_ranks(2, _renamed, path)
    for name in ("w", "list", "view", "array"):
        with pytest.raises(MismatchError, match="mark_shard"):
            keepstep.load(path, select=name)
    with warns("world-size-changed", "other"):
        keepstep.load(path, select="other")


def _replicas(rank, path, is_saving):
    model = unmarked(2 * rank)  # Only its buffer differs.
    own = {"weight": torch.full((2,), rank + 0.5)}
    ckpt = Checkpoint(model=WAYS["clones"](model), own=own)
    if is_saving:
        ckpt.write(path)
    else:
        with warns("world-size-changed", "model", "own/weight"):
            ckpt.restore(path)


def test_other_tensors_that_differ_between_ranks_only_warn(path):
    on_ranks(2, _replicas, path, True)
    on_ranks(3, _replicas, path, False)


def _optimizer_state(rank, path, kind, action):
    if kind == "marked":
        model = Slice("rows", WHOLE, rank, dist.get_world_size())
        optimizer = torch.optim.Adam(model.parameters())
        model.train_for(optimizer, 1)
    elif kind == "deepspeed":
        with_deepspeed.train(engine := with_deepspeed.build("2 fp32"), 1)
        model, optimizer = engine.module, engine.client_optimizer
    else:
        with_fsdp1.train(built := with_fsdp1.build(kind), 0, 1)
        model, optimizer = built.model, built.optimizer
    ckpt = Checkpoint(model=model, opt=Stateful(optimizer.state_dict, optimizer.load_state_dict))
    if action == "save":
        ckpt.restore(ckpt.write(path)).assert_consumed()
    else:
        with pytest.raises(MismatchError, match="(?s)exp_avg.*track the optimizer itself"):
            ckpt.restore(path)


@pytest.mark.parametrize("kind", ["marked", "flat", "deepspeed"])
def test_the_state_dict_of_a_sharded_optimizer_fits_only_its_own_world_size(kind, path):
    for size, action in ((2, "save"), (3, "other")):
        on_ranks(size, _optimizer_state, path, kind, action, preload=engines.PRELOAD)


class AppState:
    """PyTorch's tutorial tracks a model and its optimizer in this way."""

    def __init__(self, parts):
        self.model, self.optimizer = parts.model, parts.optimizer

    def state_dict(self):
        return {"model": self.model.state_dict(), "optim": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optim"])


def _held_optimizer(rank, path, is_saving):
    size = dist.get_world_size()
    app = AppState(tracked("rows", WHOLE if is_saving else -WHOLE, rank, size))
    if not is_saving:
        Checkpoint(app=app).restore(path).assert_consumed()
    app.model.train_for(app.optimizer, 2)
    if is_saving:
        Checkpoint(app=app).write(path)
    return torch.equal(app.model.weight, part("rows", trained(4).model.weight, rank, size)[0])


def test_an_object_that_holds_an_optimizer_of_marked_parameters_fits_any_world_size(path):
    on_ranks(2, _held_optimizer, path, True)
    assert on_ranks(3, _held_optimizer, path, False) == [True] * 3


def _searches(rank, folder):
    model, history = nn.BatchNorm1d(2), []
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(3, 2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    counts = []
    for tree in (
        {"model": model, "optimizer": optimizer, "rng": keepstep.RandomState()},
        {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "history": history},
    ):
        with mock.patch.object(heap, "instances", wraps=heap.instances) as search:
            for _ in range(3):
                history.append(torch.rand(2))
                keepstep.save(folder / "ckpt", dict(tree))
        counts.append(search.call_count)
    return counts


def test_saves_search_the_process_once_and_only_for_state_dicts(tmp_path):
    assert on_ranks(2, _searches, tmp_path) == [[0, 1]] * 2
