"""What it costs one rank of a very large job to open a checkpoint and plan its restore.

The checkpoint has the layout of a 70B Llama with Adam, sharded by rows as FSDP2 does it. Its chunk
tables, graphs and manifest are real, and its data files are sparse. Each measured rank is a new
process that restores into DTensors, and is stopped when it is about to read the first array.
"""

import gc
import os
import time
import warnings
from collections import defaultdict
from contextlib import closing, nullcontext, suppress
from math import prod
from unittest import mock

import msgspec
import torch
import torch.distributed as dist
from torch import multiprocessing
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import keepstep
from benchmarks import timing
from benchmarks.tables import table
from keepstep import job
from keepstep.formats import leases
from keepstep.formats.native import indexing, names, reader
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.manifest import boxes, codec, schema
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Box, Chunk, ChunkTable, Node, NodeRef
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.ranks.world import World
from keepstep.restoring import rank_graphs
from keepstep.storage.local import LocalStore

PARTS = ("model", "exp_avg", "exp_avg_sq")
# The saved world size, and those that restore it.
JOBS = {256: (256, 192), 1024: (1024, 768, 2048)}
MOST_SECONDS, MOST_MIB = 2, 200
# About the size of the safetensors header for this many shards.
_HEADER = bytes(256 << 10)


def llama_70b_shapes():
    width, inner, words = 8192, 28672, 128256
    layer = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (1024, width),
        "self_attn.v_proj": (1024, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    shapes = {f"layers.{n}.{name}": shape for n in range(80) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (words, width), "norm": (width,), "lm_head": (words, width)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _rows(shape, rank, size):
    """The box that `torch.chunk` gives to a rank. The last ranks may get no rows."""
    each = -(-shape[0] // size)
    first = min(rank * each, shape[0])
    return Box((first, *(0,) * len(shape[1:])), (min(each, shape[0] - first), *shape[1:]))


def _nodes(keys, rank):
    """A rank's graph. Its seed makes it differ from the others, as RNG states do in a real job."""
    root = Node("dict", [NodeRef(1), NodeRef(2), NodeRef(3), rank], [*PARTS, "seed"])
    firsts = range(0, len(PARTS) * len(keys), len(keys))
    return [
        root,
        *(Node("dict", list(map(ArrayRef, range(n, n + len(keys)))), keys) for n in firsts),
    ]


def _table(path, save_id, arrays, rank, size):
    """Create a rank's data file, and return its chunk table."""
    cuts = {}
    for shape in {info.shape for info in arrays}:
        shard = _rows(shape, rank, size)
        parts = boxes.cut(shard.shape, 4) if prod(shard.shape) else ()
        cuts[shape] = [(boxes.shifted(box, shard.start), 4 * prod(box.shape)) for box in parts]
    chunks, end = [], len(_HEADER)
    for array, info in enumerate(arrays):
        for box, length in cuts[info.shape]:
            chunks.append(Chunk(array, 0, end, length, f"{end:032x}", box))
            end += length
    with open(os.path.join(path, name := names.data(save_id, 0, rank)), "wb") as file:
        file.truncate(end)
    return ChunkTable([schema.DataFile(name, end, len(_HEADER), codec.checksum(_HEADER))], chunks)


def _write(path, size):
    """Write the checkpoint of `size` ranks."""

    def put(name, data):
        with open(os.path.join(path, name), "wb") as file:
            file.write(data)
        return schema.TableFile(name, len(data), codec.checksum(data))

    shapes, save_id, summaries = llama_70b_shapes(), leases.new_id(), []
    arrays = [
        ArrayInfo(f"{part}/{key}", "float32", shape, "torch")
        for part in PARTS
        for key, shape in shapes.items()
    ]
    body = schema.Body(NodeRef(0), _nodes(list(shapes), 0), arrays, ChunkTable([], []))
    for rank in range(size):
        own = _table(path, save_id, arrays, rank, size)
        summaries.append(indexing.summarize(own, range(len(arrays))))
        body.more_tables.append(put(names.table(save_id, rank), msgspec.json.encode(own)))
        graph = msgspec.json.encode(schema.RankGraph(body.root, _nodes(list(shapes), rank), None))
        body.ranks.append(put(names.graph(save_id, rank), graph) if rank else None)
    body.index = indexing.build(summaries, len(arrays))
    indexing.refuse_unreadable(body)
    put(names.MANIFEST, codec.encode(schema.Head(1, save_id, 0, 0, None, 0, {}, 0), body))


class _Replayed(Rendezvous):
    """One rank of a job, for which the others' messages and rank 0's answers are given by label."""

    def __init__(self, rank, size, messages, answers):
        super().__init__(World(), 1)
        self.rank, self.size, self.messages, self.answers = rank, size, messages, answers

    def round(self, label, mine, decide):
        if self.rank:
            return self.answers.get(label), None
        others = map(msgspec.msgpack.decode, self.messages.get(label, ()))
        self.answers[label] = (answer := decide([mine, *others])).common
        return answer.common, None


def _messages(path, size):
    """What the ranks other than 0 send in the rounds that come before the first array is read."""
    messages = defaultdict(list)

    def record(label, mine, _):
        messages[label].append(msgspec.msgpack.encode(mine))
        return (), None

    with closing(reader.open_checkpoint(LocalStore(), path)) as stored:
        for rank in range(1, size):
            rank_graphs.representatives(stored, mock.Mock(rank=rank, size=size, round=record))
    return dict(messages)


class _PlannedError(Exception):
    """The restore has come to the point at which it reads the arrays."""


def _peak_mib():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def _measure(path, rank, size, messages, answers):
    """Return one rank's seconds, CPU seconds, added MiB and file opens, and rank 0's answers."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    mesh = init_device_mesh("cpu", (size,))

    def sharded(shape):
        local, whole = (
            torch.empty(_rows(shape, rank, size).shape),
            torch.empty(shape, device="meta"),
        )
        return DTensor.from_local(local, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())

    state = {part: {k: sharded(s) for k, s in llama_70b_shapes().items()} for part in PARTS}
    ckpt, rendezvous = (
        keepstep.Checkpoint(**state, seed=0),
        _Replayed(rank, size, messages, answers),
    )
    warnings.simplefilter("ignore", keepstep.KeepstepWarning)
    with (
        mock.patch.object(job, "all_ranks", return_value=mock.Mock(rank=rank, size=size)),
        mock.patch.object(job, "new_rendezvous", return_value=nullcontext(rendezvous)),
        mock.patch.object(OpenCheckpoint, "verify", side_effect=_PlannedError) as verify,
        mock.patch.object(LocalStore, "open", autospec=True, side_effect=LocalStore.open) as opens,
    ):
        gc.collect()
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")  # This resets the peak to the present size.
        before = time.perf_counter(), time.process_time(), _peak_mib()
        kept_open = mock.patch.object(OpenCheckpoint, "close", autospec=True)
        with suppress(_PlannedError), kept_open as close:
            ckpt.restore(path, keepstep.CheckpointOptions(progress=False))
        after = time.perf_counter(), time.process_time(), _peak_mib()
        # Reading the arrays would open the data files that hold them.
        stored = close.call_args.args[0]
        for file in {c.file for array in verify.call_args.args[0] for c in stored.chunks_of(array)}:
            stored.check_file(file)
    return [b - a for a, b in zip(before, after, strict=True)] + [opens.call_count], answers


def opening(_, folder, __):
    """The worst of four ranks, for a restore on the same world size and on others."""
    rows, context = [], multiprocessing.get_context("spawn")
    for saved, sizes in JOBS.items():
        timing.empty(folder)
        os.makedirs(path := os.path.join(folder, "ckpt"))
        _write(path, saved)
        for size in sizes:
            messages, answers, found = _messages(path, size), {}, []
            for rank in (0, size // 3, size // 2 + 1, size - 1):
                with context.Pool(1) as pool:
                    args = path, rank, size, {} if rank else messages, answers
                    costs, answers = pool.apply(_measure, args)
                found.append(costs)
            seconds, cpu, mib, opens = map(max, zip(*found, strict=True))
            verdict = "met" if seconds < MOST_SECONDS and mib < MOST_MIB else "missed"
            rows.append([f"{saved:,}", f"{size:,}", seconds, cpu, mib, str(opens), verdict])
    target = f"{MOST_SECONDS} s and {MOST_MIB} MiB"
    print(table(["saved by", "restored by", "s", "CPU s", "MiB", "file opens", target], rows))
