"""Decides which sequences of a capture are stored as columns, and adds their columns to it.

Nothing outside a sequence can refer into its columns. An object that the walk also reaches by
another way is therefore stored in the ordinary way, and the columns refer to it. To know those
objects, a sequence is split only after the rest has been walked.
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from keepstep.graph.columns.groups import contains, hold_objects
from keepstep.graph.columns.splitting import Split
from keepstep.graph.view_positions import NumpyBufferFinder, lenders_for
from keepstep.manifest import columns, paths
from keepstep.manifest.dtypes import Array
from keepstep.manifest.saved import SEQUENCES
from keepstep.manifest.schema import MAX_DEPTH, Entry, Node, NodeRef

# A shorter sequence costs little in the ordinary way, and keeps its checkpoint at version 1.
SHORTEST = 1000
# A shorter sequence of lists, such as episodes, must have this many items in those lists.
_FEWEST_NESTED = 10 * SHORTEST
_SAMPLES = 64
# How much of the sample must be records or arrays that suit columns.
_LEAST_SHARE = 0.75
# Fewer objects of a type cost less in the ordinary way than a column for them would.
_FEWEST = 8
# Storing one object in the ordinary way can force that on others, which takes another split.
_MOST_SPLITS = 4
_NOTHING = np.empty(0, np.int64)


def is_long(items: list[Any]) -> bool:
    """Whether a sequence has enough items for columns, or is one of lists that together have."""
    if len(items) >= SHORTEST:
        return True
    if len(items) < _FEWEST or type(items[0]) is not list:
        return False
    return sum(len(item) for item in items if type(item) is list) >= _FEWEST_NESTED


@dataclass(eq=False)
class LongSequence:
    """A sequence whose node has no children yet.

    Attributes:
        depth: How deeply the sequence is nested.
        states_entered: How many objects' states it is inside.
    """

    node: Node
    items: list[Any]
    path: str
    depth: int
    states_entered: int
    split: Split | None = None
    splits: int = 0


# Captures values of a sequence in the ordinary way, given the path of each.
Visit = Callable[[LongSequence, list[Any], columns.PathOf], list[Entry]]


class LongSequences:
    """The sequences of one capture that are to be stored as columns.

    Args:
        ordinary: The `id` of each sequence that must be stored item by item, or `None` for all.
    """

    def __init__(self, ordinary: Container[int] | None) -> None:
        self._ordinary = ordinary
        self._sequences: list[LongSequence] = []
        self._entries: dict[columns.Column, list[Entry]] = {}
        self._taken = _NOTHING

    def offer(self, obj: object, sequence: LongSequence) -> bool:
        """Accept a sequence if a sample of it is similar records of data. Return whether it is."""
        if self._ordinary is None or id(obj) in self._ordinary:
            return False
        if sequence.node.kind not in SEQUENCES or sequence.depth > MAX_DEPTH // 2:
            return False
        # An odd stride does not fall into step with items that alternate.
        sample = sequence.items[:: len(sequence.items) // _SAMPLES | 1]
        split = Split(sample, str, _NOTHING, 1, None)
        others = [item for some in split.others for item in some.items]
        if _share_in_columns(split) < _LEAST_SHARE or split.fitted < max(len(others), 1):
            return False
        if hold_objects(others):
            return False
        self._sequences.append(sequence)
        return True

    def close(self) -> None:
        """Accept no more sequences."""
        self._ordinary = None

    def has(self, obj: object) -> bool:
        """Whether a record or an array is in any sequence's columns."""
        return any(one.split is not None and one.split.has(obj) for one in self._sequences)

    def settle(self, visit: Visit, reached: Callable[[], Iterable[int]], root: object) -> None:
        """Split the sequences, until nothing in their columns is also stored anywhere else.

        `reached` returns the addresses of the objects and the memory that the walk has reached.
        `root` is the object that is being saved.
        """
        while self._sequences:
            held = {one: one.split.addresses() for one in self._sequences if one.split}
            everything = np.sort(np.concatenate([_NOTHING, *held.values()]), kind="stable")
            repeated = everything[1:][everything[1:] == everything[:-1]]
            taken = self._taken, repeated, np.fromiter(reached(), np.int64)
            self._taken = np.sort(np.concatenate(taken))
            stale = [
                one
                for one in self._sequences
                if one not in held or contains(self._taken, held[one]).any()
            ]
            if not stale:
                return
            for one in stale:
                self._split(one, visit, lenders_for(root))

    def _split(self, one: LongSequence, visit: Visit, lenders: NumpyBufferFinder | None) -> None:
        """Split a sequence and capture what fits no column, or else capture all of it as usual."""
        one.split, one.splits = None, one.splits + 1
        path_of_item = columns.path_in_sequence(one.path)
        if one.splits <= _MOST_SPLITS:
            split = Split(one.items, path_of_item, self._taken, _FEWEST, lenders)
            # Shared items cost as much beside columns as without them, so a minority is enough.
            if split.fitted and _share_in_columns(split) > 1 - _LEAST_SHARE:
                one.split = split
                for column, items, path_of in split.others:
                    self._entries[column] = visit(one, items, path_of)
                return
        self._sequences.remove(one)
        one.node.values += visit(one, one.items, path_of_item)

    def store(
        self,
        add_node: Callable[[Node], NodeRef],
        add_array: Callable[[Array, str, str, str], Entry],
    ) -> None:
        """After `settle`, give each sequence's node its columns. See `columns.store`."""
        for one in self._sequences:
            assert one.split is not None
            one.split.stack()
            for column, _, _ in one.split.others:
                column.others = add_node(Node("list", self._entries[column]))
            top = columns.store(
                one.split.top, paths.join(one.path, columns.EVERY), add_node, add_array
            )
            columns.turn_into_columns(one.node, len(one.items), top)


def _share_in_columns(split: Split) -> float:
    """Return the fraction of the items that are records or arrays in columns."""
    top = split.top
    parts = top.parts if top.form == columns.MIXED else [top]
    forms = *columns.NUMBERED, columns.SHARED
    return sum(part.count for part in parts if part.form in forms) / top.count
