"""DDP, FSDP2, DTensor and ZeRO, with the frameworks' own gathered tensors as the reference."""

import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import keepstep
from tests.support import codes
from tests.support.compare import assert_same
from tests.support.files import data_files, manifest
from tests.support.ranks import on_ranks
from tests.support.warns import warns

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().numpy().copy()


def build(kind, seed):
    """Seven rows, which split unevenly, and one row, which leaves a shard empty."""
    torch.manual_seed(seed)
    size, rows = dist.get_world_size() if dist.is_initialized() else 1, 8 if kind == "2d" else 7
    inner = model = nn.Sequential(
        nn.Linear(4, rows), nn.Tanh(), nn.Linear(rows, 4), nn.Linear(4, 1)
    )
    if kind in ("2d", "hybrid"):
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("outer", "inner"))
        if kind == "2d":
            parallelize_module(
                model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
            )
        fully_shard(model, mesh=mesh["outer"] if kind == "2d" else mesh)
    elif kind == "fsdp":
        fully_shard(model[0])
        fully_shard(model)
    elif kind != "plain":
        model = nn.parallel.DistributedDataParallel(model)
    if kind == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.1 + seed)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), 0.1 + seed)
    ckpt = keepstep.Checkpoint(model=model, optimizer=optimizer)

    def train(first, last):
        for step in range(first, last):
            optimizer.zero_grad()
            x = torch.randn(3, 4, generator=torch.Generator().manual_seed(step))
            model(x).square().mean().backward()
            optimizer.step()

    def state():
        slots = getattr(optimizer, "optim", optimizer).state
        found = {name: whole(param) for name, param in inner.named_parameters()}
        for name, param in inner.named_parameters():
            found |= {
                f"{name}/{slot}": whole(value) for slot, value in slots.get(param, {}).items()
            }
        return found

    return ckpt, train, state


def save_and_resume(rank, kind, path):
    ckpt, train, state = build(kind, 0)
    train(0, 2)
    saved = state()
    ckpt.model(torch.ones(1, 4))  # Which leaves the outermost module's parameters gathered.
    ckpt.write(path, blocking=False)
    train(2, 4)
    ckpt.wait()
    fresh, go_on, fresh_state = build(kind, 1)
    fresh.model(torch.ones(1, 4))
    fresh.restore(path).assert_consumed()
    for param, slots in fresh.optimizer.state.items():
        assert getattr(slots["exp_avg"], "placements", 0) == getattr(param, "placements", 0)
    go_on(2, 4)
    assert_same(fresh_state(), state())
    return saved


def restored(rank, kind, path):
    ckpt, train, state = build(kind, 1)
    ckpt.restore(path).assert_consumed()
    found = state()
    train(2, 3)
    return found


def joined(states):
    """The state of all ranks. With ZeRO, each has only some of the slots."""
    merged = {name: value for state in states for name, value in state.items()}
    for state in states:
        assert_same(state, {name: merged[name] for name in state})
    return {name: merged[name] for name in sorted(merged)}


@pytest.mark.parametrize(
    ("kind", "size", "others"),
    [
        ("ddp", 2, [("fsdp", 3)]),
        ("fsdp", 2, [("fsdp", 3), ("ddp", 2), ("zero", 2), ("hybrid", 4)]),
        ("zero", 2, [("zero", 3), ("ddp", 2)]),
        ("hybrid", 4, [("fsdp", 2)]),
        ("2d", 4, [("2d", 2)]),
    ],
)
def test_a_run_resumes_exactly_and_restores_into_any_other_layout(path, kind, size, others):
    saved = joined(on_ranks(size, save_and_resume, kind, path))
    for other, count in others:
        assert_same(joined(on_ranks(count, restored, other, path)), saved)
    if kind != "2d":
        assert_same(joined([restored(0, "plain", path)]), saved)
    plain = keepstep.load(path)
    assert_same(plain["model"]["0"]["weight"], saved["0.weight"])
    assert_same(plain["optimizer"]["state"]["model/3/weight"]["exp_avg"], saved["3.weight/exp_avg"])

    # Nothing is written twice, every rank writes, and safetensors opens each file.
    sizes = []
    for file in data_files(path):
        with safe_open(file, "numpy") as opened:
            sizes.append(sum(opened.get_tensor(key).nbytes for key in opened.keys()))  # noqa: SIM118
    assert (
        sum(sizes)
        == sum(value.nbytes for value in saved.values())
        == manifest(path)["head"]["data_size"]
    )
    assert len(sizes) == size
    assert min(sizes) > 0


LAYOUTS = [
    (Shard(0), Shard(1)),
    (Shard(1), Replicate()),
    (Replicate(), Replicate()),
    (Shard(0), Shard(0)),
]


def every_layout_into_every_other(rank, path):
    mesh, full = init_device_mesh("cpu", (2, 2)), torch.arange(35.0).reshape(5, 7)
    keepstep.save(path, [distribute_tensor(full, mesh, layout) for layout in LAYOUTS])
    for layout in LAYOUTS:
        live = [
            distribute_tensor(torch.zeros(5, 7, dtype=torch.float64), mesh, layout) for _ in LAYOUTS
        ]
        keepstep.Checkpoint(live).restore(path, cast=True)
        like = keepstep.load(
            path, like=[distribute_tensor(full * 0, mesh, layout) for _ in LAYOUTS]
        )
        assert all(torch.equal(t.full_tensor().float(), full) for t in (*live, *like))
        assert [t.placements for t in like] == [layout] * len(LAYOUTS)
    sharded = distribute_tensor(full, mesh, LAYOUTS[0])
    with pytest.raises(keepstep.UnsupportedError, match="holds only shards of w"):
        keepstep.save(
            f"{path}-{rank}", {"w": sharded}, options=keepstep.CheckpointOptions(local=True)
        )
    with pytest.raises(keepstep.UnsupportedError, match="partial sums"):
        keepstep.save(path, {"w": DTensor.from_local(full, mesh, [Partial(), Replicate()])})
    halves = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "shard"))["shard"]
    own = {
        "same": distribute_tensor(full, halves, [Shard(0)]),
        "own": distribute_tensor(full + rank // 2, halves, [Shard(0)]),
    }
    found = keepstep.load(keepstep.save(path, own), like=own)
    assert_same(
        [whole(tensor) for tensor in found.values()], [whole(tensor) for tensor in own.values()]
    )
    assert manifest(path)["head"]["data_size"] == 3 * full.nbytes
    options = keepstep.CheckpointOptions(process_group=halves.get_group())
    with pytest.raises(keepstep.UnsupportedError, match="do not make up w"):
        keepstep.save(f"{path}-{rank // 2}", {"w": sharded}, options=options)
    dist.barrier()  # Rank 0 hosts the store, which the other pair may still be using.


def test_tensors_on_a_two_dimensional_mesh_go_from_any_placement_to_any_other(path):
    on_ranks(4, every_layout_into_every_other, path)


def reads_of_a_shard(rank, path):
    from keepstep.storage.local_files import LocalReadFile

    mesh = init_device_mesh("cpu", (2,))
    tensor = distribute_tensor(torch.rand(2, 1 << 16), mesh, [Shard(0)])
    keepstep.save(path, {"w": tensor})
    read, original = [], LocalReadFile.read_into

    def counted(self, offset, buffers):
        read.append((self.path, sum(map(len, buffers))))
        original(self, offset, buffers)

    LocalReadFile.read_into = counted
    keepstep.Checkpoint(w=tensor).restore(path)
    return {file for file, size in read if size > 1 << 16}


def test_a_rank_reads_only_its_own_chunks(path):
    assert on_ranks(2, reads_of_a_shard, path) == [{str(file)} for file in data_files(path)]


def own_values(rank, seed):
    torch.manual_seed(seed + rank)
    norm = nn.BatchNorm1d(2)
    norm(torch.rand(4, 2))
    return keepstep.Checkpoint(
        norm=norm,
        rng=keepstep.RandomState(),
        shared=torch.Generator().manual_seed(seed),
        seen=keepstep.PerRank([seed] * (rank + 1)),
        loss=seed + rank / 10,
        step=seed,
    )


def values_of(ckpt):
    draws = torch.rand(1).item(), torch.rand(1, generator=ckpt.shared).item()
    return ckpt.norm.running_mean.tolist(), *draws, ckpt.seen.value, ckpt.loss, ckpt.step


def save_own(rank, path):
    (ckpt := own_values(rank, 1)).write(path)
    return values_of(ckpt)


def restore_own(rank, path):
    ckpt = own_values(rank, 7)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        status = ckpt.restore(path)
    return values_of(ckpt), [str(warning.message) for warning in caught], status.missing


def test_what_differs_goes_back_to_its_own_rank_or_is_reported(path):
    first, second = on_ranks(2, save_own, path)
    assert [a == b for a, b in zip(first, second, strict=True)] == [
        False,
        False,
        True,
        False,
        False,
        True,
    ]
    assert on_ranks(2, restore_own, path) == [(first, [], []), (second, [], [])]

    found = on_ranks(3, restore_own, path)
    assert [values for values, _, _ in found[:2]] == [first, second]
    differing = "norm/running_mean, norm/running_var, rng, seen, loss"
    assert codes.matches(found[1][1][0], "world-size-changed", "rank 1", differing)
    values, (warning,), missing = found[2]
    assert (values[0], values[2], values[3:]) == (first[0], first[2], ([7, 7, 7], 1.0, 1))
    assert values[1] not in (first[1], second[1])
    of_rank_0, kept = "norm/running_mean, norm/running_var, loss", "rng, seen"
    assert codes.matches(warning, "world-size-changed", "rank 0", of_rank_0, kept)
    assert missing == ["rng", *(f"seen/value/{at}" for at in range(3))]

    with warns("world-size-changed", 2, "rank 0", paths=["loss"]):
        assert keepstep.load(path, select="loss") == 1.0
    assert keepstep.load(path, select="step") == 1
    assert keepstep.load(path, select="seen", rank=1) == {"value": [1, 1]}
    with keepstep.load_checkpoint(path) as reader:
        assert reader.get_tensor("norm/running_mean%rank1").tolist() == second[0]
        reader.verify()


def stage(rank, path):
    layer = nn.Linear(2, 2)
    nn.init.constant_(layer.weight, rank)
    optimizer = torch.optim.Adam(layer.parameters(), 0.1)
    layer(torch.full((1, 2), rank + 1.0)).sum().backward()
    optimizer.step()
    ckpt = keepstep.Checkpoint(model=nn.ModuleDict({f"stage{rank}": layer}), optimizer=optimizer)
    ckpt.restore(ckpt.write(path)).assert_consumed()
    return whole(layer.weight), whole(optimizer.state[layer.weight]["exp_avg"])


def test_the_stages_of_a_pipeline_restore_as_one_model(path):
    saved = on_ranks(2, stage, path)
    model = nn.ModuleDict({f"stage{rank}": nn.Linear(2, 2) for rank in range(2)})
    optimizer = torch.optim.Adam(model.parameters())
    keepstep.Checkpoint(model=model, optimizer=optimizer).restore(path).assert_consumed()
    weights = [layer.weight for layer in model.values()]
    assert_same([(whole(w), whole(optimizer.state[w]["exp_avg"])) for w in weights], saved)


def some_batches(rank, path, count):
    samples = torch.utils.data.DistributedSampler(range(50), seed=3)
    data = keepstep.ResumableLoader(torch.utils.data.DataLoader(range(50), 2, sampler=samples))
    ckpt = keepstep.Checkpoint(data=data)
    if path.exists():
        ckpt.restore(path).assert_consumed()
    dist.barrier()
    seen = [batch.tolist() for _, batch in zip(range(count), data, strict=False)]
    ckpt.write(path)
    return [index for batch in seen for index in batch], data.epoch


def test_an_epoch_goes_on_over_other_numbers_of_ranks_with_each_sample_once(path):
    legs = [
        on_ranks(size, some_batches, path, count)
        for size, count in ((2, 3), (3, 2), (3, 1), (2, 1), (3, 99))
    ]
    seen = [index for leg in legs for indices, _ in leg for index in indices]
    assert sorted(set(seen)) == list(range(50))
    assert len(seen) == 50 + 2  # The last 16 are padded to 18, as the sampler would pad them.
    assert [epoch for _, epoch in legs[-1]] == [1, 1, 1]
    following = on_ranks(2, some_batches, path, 99)
    assert sorted(index for indices, _ in following for index in indices) == list(range(50))
    assert np.any(np.array(following[0][0][:6]) != legs[0][0][0])


def in_float8(rank, path, restoring, device="cpu"):
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", keepstep.KeepstepWarning)
    from torchao import float8

    torch.manual_seed(restoring)
    model = nn.Sequential(nn.Linear(48, 96), nn.Linear(96, 48)).to(device)
    settings = {"enable_fsdp_float8_all_gather": True, "emulate": device == "cpu"}
    float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(**settings))
    fully_shard(model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    ckpt = keepstep.Checkpoint(model=model, optimizer=optimizer)

    def train():
        model(torch.linspace(-1, 1, 16 * 48, device=device).view(16, 48)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        float8.precompute_float8_dynamic_scale_for_fsdp(model)

    def weights():
        return {
            k: v.to_local()._tensor.cpu().numpy().copy()
            for k, v in ckpt.model.named_parameters()
            if v.ndim == 2
        }

    float8.precompute_float8_dynamic_scale_for_fsdp(model)  # A restore must not keep this scale.
    if restoring:
        ckpt.restore(path).assert_consumed()
    else:
        train(), ckpt.write(path)
    at_save = weights()
    train(), train()
    return at_save, weights()


def test_fsdp2_with_weights_that_are_gathered_in_float8(path):
    unbroken = on_ranks(2, in_float8, path, False)
    assert_same(on_ranks(2, in_float8, path, True), unbroken)
    saved = keepstep.load(path)["model"]["0"]["weight"]
    for results in (unbroken, on_ranks(3, in_float8, path, True)):
        assert_same(np.concatenate([at_save["0.weight"] for at_save, _ in results]), saved)
