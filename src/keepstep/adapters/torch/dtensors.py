"""The adapter for `DTensor`, which FSDP2 and tensor parallelism create.

Each rank reads and writes only its own shards.
"""

import itertools
import operator
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.distributed.tensor import Shard as ShardPlacement
from torch.nn import Parameter

from keepstep.adapters import host
from keepstep.adapters.torch import private, subclasses
from keepstep.adapters.torch.tensors import DTYPES, TENSORS, TensorAdapter
from keepstep.graph import registry
from keepstep.graph.adapter import Adapter, RefusedError, View
from keepstep.manifest.payload import Payload, Shard, Sharded
from keepstep.manifest.schema import ArrayInfo, Box


class DTensorAdapter(TensorAdapter[DTensor]):
    """Handles a `DTensor` on a device mesh with any number of dimensions."""

    resizes = None

    def resolve(self, obj: DTensor) -> tuple[Adapter, object]:
        if subclasses.can_flatten(local := private.local_tensor(obj)):
            raise RefusedError(f"its shards are each a {type(local).__name__}. Shard plain tensors")
        if any(placement.is_partial() for placement in obj.placements):
            raise RefusedError("its ranks hold partial sums. Redistribute it first")
        if obj.is_meta:
            raise RefusedError(
                "it is sharded on the meta device. Call to_empty on its module first"
            )
        return self, obj

    def view(self, obj: DTensor) -> View:
        local = TENSORS.view(private.local_tensor(obj))
        weight = isinstance(obj, Parameter)
        role = "trainable" if obj.requires_grad and obj.is_leaf else "frozen" if weight else ""
        origin, shape = "torch.parameter" if weight else "torch", tuple(obj.shape)
        return View(
            (local.identity, shape), local.dtype, shape, origin, role, local.device, is_sharded=True
        )

    def shards(self, obj: DTensor) -> list[tuple[Box, torch.Tensor]]:
        local = private.local_tensor(obj).detach()
        return [(box, local[tuple(map(slice, at, stop))]) for box, at, stop in _boxes(obj)]

    def payloads(self, objs: Sequence[DTensor]) -> list[Payload]:
        held = [self.shards(obj) for obj in objs]
        sources = iter(host.payloads_of([part for some in held for _, part in some]))
        found: list[Payload] = []
        for obj, some in zip(objs, held, strict=True):
            mesh, copy, copies = obj.device_mesh, 0, 1
            for axis, placement in enumerate(obj.placements):
                if placement.is_replicate() and some:
                    coordinate = mesh.get_coordinate()
                    assert coordinate is not None  # This rank has shards, so it is in the mesh.
                    copy = copy * mesh.size(axis) + coordinate[axis]
                    copies *= mesh.size(axis)
            shards = [Shard(box, next(sources), copy, copies) for box, _ in some]
            sharded = Sharded(
                self.view(obj).dtype, shards, copies == torch.distributed.get_world_size()
            )
            if mesh.size() < torch.distributed.get_world_size():
                sharded.mesh = f"{int(mesh.mesh.min())}+{mesh.size()}"
            found.append(sharded)
        return found

    def allocate(
        self, info: ArrayInfo, like: DTensor, device: torch.device | str | None
    ) -> torch.Tensor:
        if info.shape == like.shape:
            # Optimizers use `zeros_like`, whose result is plain even if the shards are wrapped.
            make = torch.zeros_like if private.has_wrapped_shards(like) else torch.empty_like
            with torch.inference_mode(False):
                return make(like, dtype=DTYPES[info.dtype], requires_grad=False)
        plain = TENSORS.allocate(info, private.local_tensor(like).new_empty(0), device)
        if not info.shape:
            return plain
        # The array has another shape than its parameter, as factored optimizer state does. An
        # optimizer step replicates such state on every rank.
        mesh = like.device_mesh
        return DTensor.from_local(plain, mesh, [Replicate()] * mesh.ndim, run_check=False)

    def prepare(self, objs: Sequence[DTensor]) -> None:
        TENSORS.prepare(list(map(private.local_tensor, objs)))

    def version(self, obj: DTensor) -> int:
        return TENSORS.version(obj) + TENSORS.version(private.local_tensor(obj))

    def written(self, objs: Sequence[DTensor]) -> None:
        for obj in objs:
            private.drop_derived_values(obj)
        TENSORS.written([*objs, *map(private.local_tensor, objs)])


def _boxes(tensor: DTensor) -> list[tuple[Box, tuple[int, ...], tuple[int, ...]]]:
    """Return the slices of the global tensor that this rank holds.

    Each comes with its start and stop indices in the rank's local tensor.
    """
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None or not private.local_tensor(tensor).numel():
        return []
    # Not every kind of placement that shards an axis is a subclass of `Shard`.
    placements: Sequence[Any] = tensor.placements
    runs = []
    for axis, length in enumerate(tensor.shape):
        cuts = [
            (placement, mesh.size(at), coordinate[at])
            for at, placement in enumerate(placements)
            if not placement.is_replicate() and placement.dim % tensor.ndim == axis
        ]
        runs.append(_runs(length, cuts))
    found = []
    for choice in itertools.product(*runs):
        at, start, shape = (tuple(run[field] for run in choice) for field in range(3))
        found.append((Box(start, shape), at, tuple(map(operator.add, at, shape))))
    if sum(prod(box.shape) for box, _, _ in found) != private.local_tensor(tensor).numel():
        raise RefusedError(
            f"its local shape {list(private.local_tensor(tensor).shape)} is not what its "
            f"placements make of {list(tensor.shape)}. Pass shape= and stride= to from_local"
        )
    return found


def _runs(length: int, cuts: list[tuple[Placement, int, int]]) -> list[tuple[int, int, int]]:
    """Return the contiguous ranges of indices that this rank holds along one axis.

    Each range is its local start, its global start and its length. Each of `cuts` is a placement
    that shards the axis, its number of shards, and this rank's index among them.
    """
    if all(type(placement) is ShardPlacement for placement, _, _ in cuts):
        start = 0
        for _, count, index in cuts:
            full = -(-length // count)
            start, length = start + full * index, max(min(full, length - full * index), 0)
        return [(0, start, length)]
    # This happens when FSDP2 shards an axis that tensor parallelism has already sharded.
    indices = torch.arange(length, device="cpu")
    for placement, count, index in cuts:
        indices = private.split_indices(placement, indices, count)[index]
    breaks = [0, *((indices.diff() != 1).nonzero().flatten() + 1).tolist(), len(indices)]
    return [(a, int(indices[a]), b - a) for a, b in itertools.pairwise(breaks) if a < b]


registry.add(DTensorAdapter(), DTensor)
