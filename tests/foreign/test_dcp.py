"""torch.distributed.checkpoint's folders, with its own loader as the reference."""

import argparse
import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import keepstep
from tests.support import files
from tests.support.command import as_json, keepstep_command
from tests.support.compare import assert_same
from tests.support.processes import run_python
from tests.support.ranks import on_ranks
from tests.support.warns import warns

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def build(seed, sharded=False, backwards=False):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 7), nn.Linear(7, 7))
    if sharded:
        fully_shard(model)
    layers = [model[3], model[2]] if backwards else [model[2], model[3]]
    groups = [
        {"params": model[0].parameters(), "lr": 0.01 + seed},
        {"params": nn.ModuleList(layers).parameters()},
    ]
    optimizer = torch.optim.AdamW(groups, 0.1)
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])


def train(model, optimizer, scheduler):
    for step in range(3):
        model(torch.arange(8.0).view(2, 4).add(step).sin()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return [tensor.detach().numpy().copy() for tensor in whole]


def state_of(model, optimizer, scheduler, flatten=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    weights, slots = get_state_dict(model, optimizer, options=options)
    return {"model": weights, "optimizer": slots, "scheduler": scheduler.state_dict(), "step": 3}


def tracking(model, optimizer, scheduler):
    return keepstep.Checkpoint(model=model, optimizer=optimizer, scheduler=scheduler, step=0)


@pytest.mark.parametrize("style", ["named", "flattened", "numbered", "torch.save"])
def test_training_goes_on_to_the_same_bits(style, path):
    train(*(saved := build(0)))
    state = state_of(*saved, flatten=style == "flattened")
    if style == "numbered":
        state["optimizer"] = saved[1].state_dict()
    torch.save(state, path) if style == "torch.save" else dcp.save(state, checkpoint_id=path)
    # Slots that have names follow their parameters, in whatever order those now are.
    ckpt = tracking(*(live := build(1, backwards=style != "numbered")))
    ckpt.restore(path).assert_consumed()
    assert ckpt.step == 3
    assert_same(train(*live), train(*saved))


def save_sharded(rank, run):
    train(*(objects := build(0, sharded=True)))
    grid = torch.arange(15.0).view(3, 5)
    by_column = distribute_tensor(grid, init_device_mesh("cpu", (2,)), [Shard(1)])
    dcp.save(state_of(*objects), checkpoint_id=run / "step-3")
    dcp.save({"by_column": by_column, "turned": grid.T}, checkpoint_id=run / "grids")


def go_on(rank, run, library):
    objects = build(1, sharded=True)
    if library == "keepstep":
        manager = keepstep.CheckpointManager(tracking(*objects), run)
        assert manager.restore_or_initialize() == str(run / "step-3")
    else:
        dcp.load(state := state_of(*objects), checkpoint_id=run / "step-3")
        set_state_dict(
            *objects[:2], model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        objects[2].load_state_dict(state["scheduler"])
    dist.barrier()
    return train(*objects)


@pytest.mark.slow
def test_a_sharded_run_goes_on_as_its_own_library_would_on_any_number_of_ranks(run):
    on_ranks(2, save_sharded, run)
    for size in (2, 3):
        assert_same(*(on_ranks(size, go_on, run, library) for library in ("keepstep", "dcp")))
    grid = torch.arange(15.0).view(3, 5)
    grids = keepstep.load(run / "grids", framework="torch")
    assert_same([grids["by_column"], grids["turned"]], [grid, grid.T])


def test_it_is_read_by_every_command_and_without_pytorch(path, tmp_path):
    train(*(objects := build(0)))
    dcp.save(state_of(*objects), checkpoint_id=path)
    script = """
        import sys, keepstep
        weight = keepstep.load(sys.argv[1], select="model")["0.weight"]
        print(weight.shape, "torch" in sys.modules)
    """
    assert run_python(script, path).stdout == "(7, 4) False\n"
    assert as_json("show", path / ".metadata")["format"] == "dcp"
    assert "every checksum matches" in keepstep_command("verify", path).stdout
    keepstep_command("convert", path, tmp_path / "ours")
    keepstep_command("diff", path, tmp_path / "ours")
    tracking(*(live := build(1))).restore(tmp_path / "ours").assert_consumed()
    assert_same(train(*live), train(*objects))


def test_a_flipped_bit_or_a_lost_file_changes_nothing(path):
    dcp.save({"w": torch.full((100,), 1.5)}, checkpoint_id=path)
    ckpt, data = keepstep.Checkpoint(w=torch.zeros(100)), path / "__0_0.distcp"
    files.flip(data, data.read_bytes().index(torch.full((4,), 1.5).numpy().tobytes()))
    with pytest.raises(keepstep.CorruptError, match="distcp is damaged: the array 'w'"):
        ckpt.restore(path)
    os.truncate(data, 100)
    with pytest.raises(keepstep.CorruptError, match="has 100 bytes and should have"):
        ckpt.restore(path)
    data.unlink()
    with pytest.raises(keepstep.CorruptError, match="distcp is damaged: it is missing"):
        ckpt.restore(path)
    assert not ckpt.w.any()
    assert not files.held_under(path)


def test_files_outside_its_folder_are_not_read(path, tmp_path):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=path)
    (path / "__0_0.distcp").rename(tmp_path / "0_0.distcp")
    (path / "__0_0.distcp").symlink_to(tmp_path / "0_0.distcp")
    with pytest.raises(keepstep.UnsupportedError, match="a link that leaves"):
        keepstep.load(path)
    index = path / ".metadata"
    index.write_bytes(index.read_bytes().replace(b"__0_0.distcp", b"../0_0.distc"))
    with pytest.raises(keepstep.CorruptError, match="not in its folder"):
        keepstep.load(path)


def test_a_manager_falls_back_past_an_unfinished_step_and_not_past_an_unsupported_one(run):
    for step in (9, 10, 11):
        dcp.save({"step": step}, checkpoint_id=run / f"step_{step}")
    (run / "step_11/.metadata").rename(run / "step_11/__0.metadata")
    manager = keepstep.CheckpointManager(ckpt := keepstep.Checkpoint(step=0), run, max_to_keep=1)
    with pytest.raises(keepstep.UnsupportedError, match="step_11: each rank has saved by itself"):
        manager.restore_or_initialize()
    (run / "step_11/__0.metadata").unlink()
    before = files.snapshot(run)
    with warns("damaged-checkpoint", "step_11"):
        manager.restore_or_initialize()
    assert ckpt.step == 10
    assert files.names([manager.save(), manager.save()]) == ["ckpt-12", "ckpt-13"]
    assert before.items() <= files.snapshot(run).items()
    assert manager.restore_or_initialize() == str(run / "ckpt-13")


def test_a_manager_does_not_choose_between_two_runs(run):
    for name in ("actor_step_1", "critic_step_2"):
        dcp.save({"step": 1}, checkpoint_id=run / name)
    with warns("unrecognized-checkpoints", "actor_step_1", "critic_step_2"):
        assert (
            keepstep.CheckpointManager(keepstep.Checkpoint(step=0), run).restore_or_initialize()
            is None
        )


def test_megatrons_common_file_is_read_and_checked(path):
    dcp.save({"decoder.weight": torch.ones(3)}, checkpoint_id=path)
    arguments = argparse.Namespace(lr=0.5, dtype=torch.bfloat16, kind=signal.Signals.SIGINT)
    common = {"iteration": 7, "args": arguments, "scale": torch.full((8,), 1.5)}
    torch.save(common, file := path / "common.pt")
    ckpt = keepstep.Checkpoint(common_pt={"iteration": 0, "scale": torch.zeros(8)})
    ckpt.restore(path).expect_partial()
    assert_same([ckpt.common_pt[k] for k in ("iteration", "scale")], [7, common["scale"]])
    loaded = keepstep.load(path)
    assert (loaded["common_pt"]["args"]["lr"], loaded["decoder.weight"].sum()) == (0.5, 3)
    files.flip(file, file.read_bytes().index(common["scale"].numpy().tobytes()))
    with pytest.raises(keepstep.CorruptError, match="common.pt"):
        keepstep.load(path)
