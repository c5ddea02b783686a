"""Plans a save across ranks, so that each distinct array or shard is written only once.

Ranks compare their arrays by content hash. Equal arrays are written once and different ones are
stored separately, regardless of what the framework assumes. No rank sees the values, the graph or
the chunks of another rank.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from keepstep.formats import chunking
from keepstep.formats.native import data_files, marked_shards
from keepstep.formats.native.assignment import (
    MARKED,
    REPLICA,
    SHARDED,
    RankArrays,
    Signature,
    WriterAssignment,
)
from keepstep.formats.native.data_files import Region
from keepstep.formats.native.writer import NativePlan
from keepstep.manifest import boxes, codec
from keepstep.manifest.device_transfer import DeviceTransfer
from keepstep.manifest.graph_copy import renumbered
from keepstep.manifest.payload import Payload, Sharded
from keepstep.manifest.saved import size_of
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Body, Box, RankGraph
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.storage.chunk_data import Contents, Part, device_box_of, transfer_of


@dataclass(frozen=True, kw_only=True)
class RankPlan(NativePlan):
    """One rank's part of a save. On rank 0, `body` lists the arrays of all ranks.

    Attributes:
        sources: For each of `arrays`, the index of the captured array that it comes from, and the
            box of the shard, if it is one.
        saved_indices: For each captured array, its index among the arrays of all ranks.
    """

    sources: list[tuple[int, Box | None]]
    saved_indices: list[int]

    def again(self, body: Body, payloads: list[Payload]) -> None:
        """Never reuse the plan, because the writers depend on values that change between saves."""

    def select(self, captured: list[Payload]) -> list[Payload]:
        return [_part_of(captured[at], box) for at, box in self.sources]

    def source(self, position: int) -> int:
        return self.sources[position][0]

    def saved_index(self, captured: int) -> int:
        return self.saved_indices[captured]


def _part_of(payload: Payload, box: Box | None) -> Payload:
    """Return the payload of the shard at `box`, or of this rank's replica if `box` is `None`."""
    if not isinstance(payload, Sharded) or not payload.shards:
        return payload
    return payload.shards[0].payload if box is None else payload.part(box)


class _Agreement(NamedTuple):
    """What the ranks have agreed on, as one rank sees it.

    Attributes:
        saved_indices: For each captured array, its index among the arrays of all ranks.
        sources: The captured arrays, or shards of them, that this rank writes.
        all_arrays: On rank 0, the arrays of all ranks.
        first_graph: The checksum of rank 0's graph.
    """

    saved_indices: list[int]
    sources: list[tuple[int, Box | None]]
    all_arrays: list[ArrayInfo]
    first_graph: str


def _agree(body: Body, payloads: list[Payload], rendezvous: Rendezvous, label: str) -> _Agreement:
    """Compare this rank's arrays with those of rank 0, which then assigns the writers."""
    shards = {
        at: _to_write(body.arrays[at], payload)
        for at, payload in enumerate(payloads)
        if isinstance(payload, Sharded) and not (payload.replicated or payload.is_marked)
    }
    mine, totals = _describe(body, payloads, shards)
    theirs, first_graph = rendezvous.decide(label, lambda: (mine, codec.checksum(_graph(body))))
    report, own = _report(mine, totals, list(map(Signature.of, theirs)))
    assignment = WriterAssignment(mine)
    has_marks, (added, assigned, repeated) = rendezvous.round(label, report, assignment.decide)
    index = [at if at < len(theirs) else added[at - len(theirs)] for at in own]
    left_out, whole = {len(theirs) + at for at in repeated}, set(assigned)
    own_boxes = {at: [box for box, _ in some] for at, some in shards.items()}
    if has_marks:
        own_boxes |= _marked_boxes(body, payloads, index, assignment.arrays, rendezvous, label)
    sources: list[tuple[int, Box | None]] = []
    for at in range(len(body.arrays)):
        if index[at] in whole:
            sources.append((at, None))
        elif own[at] not in left_out:
            sources += [(at, box) for box in own_boxes.get(at, ())]
    return _Agreement(index, sources, assignment.arrays, first_graph)


def _marked_boxes(
    body: Body,
    payloads: list[Payload],
    index: list[int],
    all_arrays: list[ArrayInfo],
    rendezvous: Rendezvous,
    label: str,
) -> dict[int, list[Box]]:
    """On all ranks: return the boxes that this rank writes of each marked, captured array."""
    marked = {
        index[at]: (at, payload)
        for at, payload in enumerate(payloads)
        if isinstance(payload, Sharded) and payload.is_marked
    }

    def hasher(cells: list[tuple[int, Box]], on_host: bool) -> list[str]:
        parts = [(marked[saved][0], box, marked[saved][1].part(box)) for saved, box in cells]
        return _hashes(body, parts, on_host=on_host)

    held = {saved: [shard.box for shard in p.shards] for saved, (_, p) in marked.items()}
    written = marked_shards.choose(held, all_arrays, hasher, rendezvous, label)
    return {marked[saved][0]: some for saved, some in written.items()}


def _report(
    mine: list[Signature], totals: NDArray[np.uint64], theirs: list[Signature]
) -> tuple[RankArrays, list[int]]:
    """Describe this rank's arrays relative to rank 0's, which are `theirs`.

    Also returns the position of each of `mine` in the list of `theirs` followed by the extras.
    """
    places = {signature: at for at, signature in enumerate(theirs)}
    extras = [signature for signature in mine if signature not in places]
    lacking = [places[signature] for signature in places.keys() - set(mine)]
    places |= {signature: len(theirs) + at for at, signature in enumerate(extras)}
    own = [places[signature] for signature in mine]
    laid_out = np.zeros((len(places), 2), np.uint64)
    laid_out[own] = totals
    return RankArrays(extras, lacking, laid_out.tobytes()), own


def plan(body: Body, payloads: list[Payload], rendezvous: Rendezvous, label: str) -> RankPlan:
    """Agree with the other ranks on which rank writes each array, and plan this rank's files."""
    index, sources, all_arrays, first_graph = _agree(body, payloads, rendezvous, label)
    regions = [
        Region(index[at], body.arrays[at], box or boxes.whole(body.arrays[at].shape))
        for at, box in sources
    ]
    arrays = list(map(Region.as_array, regions))
    sizes = list(map(size_of, arrays))
    files, graph = data_files.split(range(len(arrays)), arrays, sizes), None
    if rendezvous.rank == 0:
        body = structs.replace(body, arrays=all_arrays)
        files = files or [[]]  # Always write a data file, so that a lost manifest can be detected.
    else:
        body = renumbered(body, list(map(ArrayRef, index)))
        if codec.checksum(text := _graph(body)) != first_graph:
            graph = text
    return RankPlan(
        body=body,
        arrays=arrays,
        sizes=sizes,
        files=files,
        places=regions,
        graph=graph,
        sources=sources,
        saved_indices=index,
    )


def _to_write(info: ArrayInfo, payload: Sharded) -> list[tuple[Box, Payload]]:
    """Return the shards that this rank writes.

    If several ranks hold the same shard, a hash of the array's key decides which of them writes it.
    """
    turn = int(codec.checksum(info.key.encode(errors="replace")), 16)
    return [(s.box, s.payload) for s in payload.shards if s.copy == turn % s.copies]


def _describe(
    body: Body, payloads: list[Payload], shards: dict[int, list[tuple[Box, Payload]]]
) -> tuple[list[Signature], NDArray[np.uint64]]:
    """Return each array's signature, and the two totals of its shards. See `RankArrays`."""
    meshes = [payload.mesh if isinstance(payload, Sharded) else "" for payload in payloads]
    plain = [
        (at, boxes.whole(body.arrays[at].shape), p)
        for at, p in enumerate(payloads)
        if not isinstance(p, Sharded)
    ]
    # Several meshes may hold the same array, as when FSDP2 is combined with tensor parallelism.
    compared = [(at, *shard) for at, some in shards.items() if meshes[at] for shard in some]
    sums = _hashes(body, plain + compared)
    contents = {at: content for (at, _, _), content in zip(plain, sums, strict=False)}
    totals = np.zeros((len(payloads), 2), np.uint64)
    for at, some in shards.items():
        totals[at, 0] = sum(prod(box.shape) for box, _ in some)
    for (at, box, _), content in zip(compared, sums[len(plain) :], strict=True):
        totals[at, 1:] += np.uint64(int(codec.checksum(f"{box}{content}".encode())[:16], 16))
    signatures, seen = [], Counter[Signature]()
    for at, info in enumerate(body.arrays):
        content = contents.get(at, SHARDED if at in shards else REPLICA)
        content = MARKED if getattr(payloads[at], "is_marked", False) else content
        signature = Signature(structs.astuple(info), content, meshes[at], 0)
        signatures.append(signature._replace(repeat=seen[signature]))
        seen[signature] += 1
    return signatures, totals


def _hashes(
    body: Body, held: list[tuple[int, Box, Payload]], *, on_host: bool = False
) -> list[str]:
    """Return a content hash for each item, given as an array's index, a box and its payload."""
    infos = [structs.replace(body.arrays[at], shape=box.shape) for at, box, _ in held]
    pieces = chunking.cut(list(range(len(held))), infos, [payload for _, _, payload in held])
    sums = [""] * len(held)
    hashes = Contents(pieces.parts).checksums() if on_host else _chunk_hashes(pieces.parts)
    for position, found in zip(pieces.arrays, hashes, strict=True):
        sums[position] = (
            codec.checksum((sums[position] + found).encode()) if sums[position] else found
        )
    return sums


def _chunk_hashes(chunks: list[Part]) -> list[str]:
    """Hash each chunk. Chunks on a device are hashed there, to avoid copying them to the host."""
    by_transfer: dict[DeviceTransfer | None, list[int]] = defaultdict(list)
    for at, chunk in enumerate(chunks):
        by_transfer[transfer_of(chunk)].append(at)
    found: dict[int, str] = {}
    for transfer, positions in by_transfer.items():
        some = [chunks[at] for at in positions]
        hashes = transfer and transfer.fingerprints(list(map(device_box_of, some)))
        found.update(zip(positions, hashes or Contents(some).checksums(), strict=True))
    return [found[at] for at in range(len(chunks))]


def _graph(body: Body) -> bytes:
    return msgspec.json.encode(RankGraph(body.root, body.nodes, body.metadata))
