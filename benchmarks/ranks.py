"""Sharded saves and restores on real processes, and the committing rank of a simulated job."""

import os
import signal
import socket
import time
import tracemalloc
from collections import defaultdict
from contextlib import closing
from statistics import median

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from msgspec import msgpack, structs
from torch import multiprocessing, nn
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import keepstep
from benchmarks import timing, workloads
from benchmarks.tables import table
from keepstep.formats.native import rank_plan
from keepstep.formats.write_plan import ArrayData, WriteJob
from keepstep.manifest.payload import Shard, Sharded
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Body, Box, ChunkTable, Head, Node, NodeRef
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.ranks.world import World
from keepstep.storage.local import LocalStore
from keepstep.storage.progress_bar import ProgressListener

PEER = "torch.distributed.checkpoint"


def _sharded_run(size):
    """GPT-2 small's parameters under FSDP2, with Adam's slots."""
    model = nn.Module()
    for name, shape in workloads.gpt2_shapes().items():
        model.register_parameter(name, nn.Parameter(torch.rand(shape)))
    fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    optimizer = torch.optim.Adam(model.parameters())
    for param in model.parameters():
        param.grad = param.detach().clone()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def _rank(rank, size, port, folder, rounds, saving, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    model, optimizer = _sharded_run(size)
    ckpt, quiet = (
        keepstep.Checkpoint(model=model, optimizer=optimizer),
        keepstep.CheckpointOptions(progress=False),
    )
    # The peer gets its state dict ready-made, and loads into it in place.
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    actions = {
        "keepstep": (
            lambda path: ckpt.write(path, options=quiet),
            lambda path: ckpt.restore(path, options=quiet),
        ),
        PEER: (
            lambda path: dcp.save(state, storage_writer=dcp.FileSystemWriter(path, thread_count=2)),
            lambda path: dcp.load(state, checkpoint_id=path),
        ),
    }

    def on_all(action, path):
        dist.barrier()
        return timing.seconds(lambda: (action(path), dist.barrier()))

    times, probe = defaultdict(list), next(model.parameters()).to_local().detach()
    for number in range(rounds + 1):  # The first round warms both up.
        for who, (save, restore) in list(actions.items())[:: -1 if number % 2 else 1]:
            path = os.path.join(folder, who)
            if saving:
                if rank == 0:
                    timing.empty(path)
                times[who, "durable save"].append(on_all(save, path))
            taken = []
            for _ in range(2):  # The better of two, so that the cache is warm.
                probe.fill_(-1)
                taken.append(on_all(restore, path))
                assert probe.min() > -0.5
            times[who, "restore" if saving else f"restore on {size}"].append(min(taken))
    if rank == 0:
        results.put({key: median(found[1:]) for key, found in times.items()})
    dist.destroy_process_group()


def sharded(_, folder, rounds):
    """Saved on two ranks, and restored on two, and on three and one."""
    results, times = multiprocessing.get_context("spawn").SimpleQueue(), {}
    for size in (2, 3, 1):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        multiprocessing.spawn(_rank, (size, port, folder, rounds, size == 2, results), size)
        times |= results.get()
    columns = list(dict.fromkeys(column for _, column in times))
    rows = [[who, *(times[who, column] for column in columns)] for who in ("keepstep", PEER)]
    print(table(["FSDP2 on 2 ranks", *columns], rows))
    verdicts = []
    for column in columns:
        ratio, most = (
            times["keepstep", column] / times[PEER, column],
            0.8 if "save" in column else 0.6,
        )
        verdicts.append([column, f"{ratio:.2f}x", f"{most}x", "met" if ratio <= most else "missed"])
    print(table(["to the peer", "keepstep", "target", ""], verdicts))


def _poll(rank, port, folder, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    when = keepstep.policies.EveryMinutes(30)
    manager = keepstep.CheckpointManager(
        keepstep.Checkpoint(), folder, when=when, signals=signal.SIGTERM
    )
    for label, late in (
        ("in step", None),
        ("rank 0 is 10 ms late", 0),
        ("rank 1 is 10 ms late", 1),
    ):
        times = []
        for step in range(300):
            dist.barrier()
            time.sleep(0.01 if rank == late else 0)
            began = time.perf_counter()
            manager.save(step)
            times.append(time.perf_counter() - began)
        results.put((label, rank, 1000 * median(times)))
    dist.barrier()
    dist.destroy_process_group()


def polling(_, folder, __):
    """What a call to `save` costs two ranks when no save is due, with a timer and signals."""
    results, times = multiprocessing.get_context("spawn").SimpleQueue(), defaultdict(dict)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    multiprocessing.spawn(_poll, (port, folder, results), 2)
    while not results.empty():
        label, rank, milliseconds = results.get()
        times[label][rank] = milliseconds
    rows = [[label, by_rank[0], by_rank[1]] for label, by_rank in times.items()]
    print(table(["save, not due", "rank 0, ms", "rank 1, ms"], rows))


ARRAYS = 1000


class _Simulated(Rendezvous):
    """Rank 0 of a job whose other ranks say what it says, but about their own rows.

    Only the transport is left out.
    """

    def __init__(self, size):
        super().__init__(World(), 1)
        self.size = size

    def round(self, label, mine, decide):
        sent = (msgpack.encode(_as_rank(mine, rank)) for rank in range(1, self.size))
        answer = decide([mine, *map(msgpack.decode, sent)])
        return answer.common, answer.each and answer.each[0]


def _as_rank(message, rank):
    if (summary := getattr(message, "summary", None)) is None:
        return message
    files = [structs.replace(f, name=f.name.replace(".", f"{rank}.")) for f in summary.files]
    groups = [((rank, 0, 1, 4),)]
    return message._replace(summary=structs.replace(summary, files=files, groups=groups))


def _commit(size, path):
    """All that rank 0 does in a save, in which each rank has one row of each array."""
    keys = [f"w{index}" for index in range(ARRAYS)]
    arrays = [ArrayInfo(key, "float32", (size, 4), "torch") for key in keys]
    body = Body(
        NodeRef(0),
        [Node("dict", list(map(ArrayRef, range(ARRAYS))), keys)],
        arrays,
        ChunkTable([], []),
    )
    payloads = [Sharded("float32", [Shard(Box((0, 0), (1, 4)), memoryview(bytes(16)))])] * ARRAYS
    rendezvous = _Simulated(size)
    plan = rank_plan.plan(body, payloads, rendezvous, "saving")
    head = Head(1, "", 0, 0, None, 0, {}, 0)
    job = WriteJob(LocalStore(), path, head, rendezvous, ProgressListener())
    with closing(plan.writer(job)) as writer:
        writer.write(ArrayData(plan.select(payloads)))
        writer.commit()


def _local_plans(size):
    properties = metadata.TensorProperties(torch.float32)

    def item(key, rank):
        chunk = metadata.ChunkStorageMetadata(torch.Size((rank, 0)), torch.Size((1, 4)))
        data = planner.TensorWriteData(chunk, properties, torch.Size((size, 4)))
        return planner.WriteItem(
            metadata.MetadataIndex(key, chunk.offsets),
            planner.WriteItemType.SHARD,
            tensor_data=data,
        )

    keys = [f"w{index}" for index in range(ARRAYS)]
    return [
        planner.SavePlan([item(key, rank) for key in keys], planner_data={}) for rank in range(size)
    ]


def _plan_globally(plans):
    coordinator = dcp.DefaultSavePlanner()
    coordinator.set_up_planner({}, is_coordinator=True)
    coordinator.create_global_plan(plans)


def _peak_mib(action):
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def commit(_, folder, rounds):
    rows = []
    for size in (128, 1024):
        timing.empty(folder)

        def ours(size=size):
            _commit(size, os.path.join(folder, "ckpt"))

        seconds = median(timing.seconds(ours) for _ in range(rounds))
        plans = _local_plans(size)  # Its time and memory leave out receiving these.
        began = time.perf_counter()
        _plan_globally(plans)
        theirs = time.perf_counter() - began, _peak_mib(lambda plans=plans: _plan_globally(plans))
        rows.append([f"{size:,}", seconds, _peak_mib(ours), *theirs])
    print(
        table(
            ["ranks", "keepstep, s", "keepstep, MiB", "global planning, s", "global planning, MiB"],
            rows,
        )
    )
    growth = [rows[1][column] / rows[0][column] for column in (1, 2)]
    print(f"Growth: {growth[0]:.1f}x the time and {growth[1]:.1f}x the memory (target 10x)\n")
