"""Sharing a save out among ranks, so that each distinct array, or shard of one, is written once.

Ranks compare their arrays by content. So those that are equal are pooled, and those that differ
stay apart, whatever the frameworks assume. No rank sees another's values, graph or chunks.
"""

from collections import Counter
from dataclasses import dataclass
from math import prod
from typing import Any

import msgspec
import numpy as np
from msgspec import structs

from keepstep.formats import parts
from keepstep.formats.native.assignment import (
    REPLICA,
    SHARDED,
    RankArrays,
    Signature,
    WriterAssignment,
)
from keepstep.formats.native.layout import Region
from keepstep.formats.native.writer import Draft
from keepstep.manifest import boxes, codec
from keepstep.manifest.payload import Payload, Sharded
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Body, Box, ChunkTable, Entry, RankGraph
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.storage.contents import Contents


@dataclass
class Share:
    """One rank's part of a save.

    Attributes:
        body: Its objects. On rank 0, with the arrays of all ranks.
        graph: Its `RankGraph` as JSON, unless that equals rank 0's.
        index: For each array that it captured, the place among those of all ranks.
        draft: What it writes, with each shard as an array of its own.
    """

    body: Body
    graph: bytes | None
    index: list[int]
    draft: Draft


def share(rendezvous: Rendezvous, label: str, body: Body, payloads: list[Payload]) -> Share:
    """Agree with the other ranks on who writes what."""
    shards = {at: _to_write(body.arrays[at], p) for at, p in enumerate(payloads) if _is_split(p)}
    mine, totals = _describe(body, payloads, shards)
    theirs, first_graph = rendezvous.decide(label, lambda: (mine, codec.checksum(_graph(body))))
    places = {Signature.of(signature): at for at, signature in enumerate(theirs)}
    extras = [signature for signature in mine if signature not in places]
    lacking = [places[signature] for signature in places.keys() - set(mine)]
    places |= {signature: len(theirs) + at for at, signature in enumerate(extras)}
    own = [places[signature] for signature in mine]
    laid_out = np.zeros((len(places), 2), np.uint64)
    laid_out[own] = totals

    pool, report = WriterAssignment(mine), RankArrays(extras, lacking, laid_out.tobytes())
    added, assigned, repeated = rendezvous.round(label, report, pool.decide)[1]
    index = [at if at < len(theirs) else added[at - len(theirs)] for at in own]
    left_out = {len(theirs) + at for at in repeated}
    shards = {at: some for at, some in shards.items() if own[at] not in left_out}
    draft = _draft(body.arrays, payloads, index, set(assigned), shards)
    if rendezvous.rank == 0:
        return Share(structs.replace(body, arrays=pool.arrays), None, index, draft)
    graph = _graph(_renumbered(body, index))
    return Share(body, None if codec.checksum(graph) == first_graph else graph, index, draft)


def _is_split(payload: Payload) -> bool:
    return isinstance(payload, Sharded) and not payload.replicated


def _to_write(info: ArrayInfo, payload: Any) -> list[tuple[Box, Payload]]:
    """The shards of which this rank has the copy whose turn it is."""
    turn = int(codec.checksum(info.key.encode(errors="replace")), 16)
    return [(s.box, s.payload) for s in payload.shards if s.copy == turn % s.copies]


def _describe(
    body: Body, payloads: list[Payload], shards: dict[int, list[tuple[Box, Payload]]]
) -> tuple[list[Signature], Any]:
    """The signature of each array, and its totals as a `RankArrays` has them."""
    meshes = [payload.mesh if isinstance(payload, Sharded) else "" for payload in payloads]
    plain = [
        (at, boxes.whole(body.arrays[at].shape), p)
        for at, p in enumerate(payloads)
        if not isinstance(p, Sharded)
    ]
    # Several meshes may each hold the same array, as with FSDP2 beside tensor parallelism.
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
        signature = Signature(structs.astuple(info), content, meshes[at], 0)
        signatures.append(signature._replace(repeat=seen[signature]))
        seen[signature] += 1
    return signatures, totals


def _hashes(body: Body, held: list[tuple[int, Box, Payload]]) -> list[str]:
    """A hash for each of some boxes of arrays."""
    infos = [structs.replace(body.arrays[at], shape=box.shape) for at, box, _ in held]
    pieces = parts.cut(list(range(len(held))), infos, [payload for _, _, payload in held])
    sums = [""] * len(held)
    for position, found in zip(pieces.arrays, Contents(pieces.parts).checksums(), strict=True):
        sums[position] = (
            codec.checksum((sums[position] + found).encode()) if sums[position] else found
        )
    return sums


def _draft(
    arrays: list[ArrayInfo],
    payloads: list[Payload],
    index: list[int],
    assigned: set[int],
    shards: dict[int, list[tuple[Box, Payload]]],
) -> Draft:
    infos, sources, places = [], [], []
    for at, (info, payload) in enumerate(zip(arrays, payloads, strict=True)):
        if index[at] in assigned:
            whole = (
                payload.shards[0].payload
                if isinstance(payload, Sharded) and payload.shards
                else payload
            )
            some = [(boxes.whole(info.shape), whole)]
        else:
            some = shards.get(at, [])
        for box, source in some:
            spans = ",".join(f"{part.start}:{part.stop}" for part in boxes.slices(box))
            key = info.key if box.shape == info.shape else f"{info.key}[{spans}]"
            infos.append(structs.replace(info, key=key, shape=box.shape))
            sources.append(source)
            places.append(Region(index[at], info, box))
    draft = Draft.of(Body(None, [], infos, ChunkTable([], [])), sources)
    draft.places = places
    return draft


def _graph(body: Body) -> bytes:
    return msgspec.json.encode(RankGraph(body.root, body.nodes, body.metadata))


def _renumbered(body: Body, index: list[int]) -> Body:
    def moved(entry: Entry) -> Entry:
        return ArrayRef(index[entry.index]) if type(entry) is ArrayRef else entry

    for node in body.nodes:
        node.values = list(map(moved, node.values))
        for owner in node.owners or ():
            owner.array = None if owner.array is None else index[owner.array]
    body.root = moved(body.root)
    return body
