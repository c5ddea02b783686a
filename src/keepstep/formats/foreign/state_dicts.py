"""A saved graph as other formats hold it: flat names, or a tree of plain types."""

import contextlib
import json
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keepstep.errors import UnsupportedError
from keepstep.graph import values
from keepstep.manifest import dtypes, paths
from keepstep.manifest.payload import Payload
from keepstep.manifest.saved import SavedGraph
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Body, Entry, Node, NodeRef


class StateDicts:
    """Turns a graph into flat names with `flatten`, or into plain containers with `tree`.

    Attributes:
        left_out: The paths of the values that the view had no place for.
        named: After `flatten`, the index of each array by its name.
        numbers: After `flatten`, the plain numbers, as arrays.
        notes: After `flatten`, the metadata, as text.
    """

    def __init__(self, body: Body) -> None:
        self.body, self._graph = body, SavedGraph(body)
        self.left_out: list[str] = []
        self.named: dict[str, int] = {}
        self.numbers: dict[str, tuple[ArrayInfo, Payload]] = {}
        self.notes: dict[str, str] = {}

    def tree(self) -> Any:
        """The root as plain containers, with an `ArrayRef` for each array."""
        tree = self._value(self.body.root, "", set())
        if any(self._graph.leaves(self.body.metadata, "")):
            self.left_out.append("metadata")
        return tree

    def _children(self, node: Node) -> Iterator[tuple[Any, str, Entry]]:
        """Each child with its key, its path segment and its entry."""
        keys = range(len(node.values)) if node.keys is None else map(_plain, node.keys)
        return zip(keys, paths.segments_of(node), node.values, strict=True)

    def flatten(self, reserved: str = "") -> None:
        """Name each array as a state dict would. One that is tied gets its first name.

        Args:
            reserved: A name that the format keeps for itself.
        """
        seen: set[Entry] = set()
        stack: list[tuple[str, str, Entry]] = [("", "", self.body.root)]
        while stack:
            name, path, entry = stack.pop()
            taken = name in self.named or name in self.numbers or (reserved and name == reserved)
            if entry is None or entry in seen:
                continue
            if isinstance(entry, NodeRef | ArrayRef):
                seen.add(entry)
            if (node := self._graph.node(entry)) is not None:
                stack += [
                    (f"{name}.{key}" if name else str(key), paths.join(path, segment), child)
                    for key, segment, child in self._children(node)
                ][::-1]
            elif taken:
                raise UnsupportedError(
                    f"{path!r} cannot be called {name!r} in this format. Rename it."
                )
            elif type(entry) is ArrayRef:
                self.named[name] = entry.index
            elif (number := np.asarray(_plain(entry))).dtype.kind in "bif" and not number.ndim:
                info = ArrayInfo(name, number.dtype.name, (), "numpy")
                self.numbers[name] = info, dtypes.bytes_of(number)
            else:
                self.left_out.append(path)
        for key, value in (self._value(self.body.metadata, "metadata", set()) or {}).items():
            try:
                self.notes[str(key)] = value if isinstance(value, str) else json.dumps(value)
            except TypeError:
                self.left_out.append(f"metadata/{key}")

    def _value(self, entry: Entry, path: str, above: set[Entry]) -> Any:
        """What `torch.save` would have been given: modules and optimizers as state dicts."""
        node = self._graph.node(entry)
        if node is None:
            return entry if isinstance(entry, ArrayRef | NodeRef) else _plain(entry)
        if entry in above:
            self.left_out.append(f"{path} (which leads back up)")
            return None
        above = above | {entry}
        children = {
            key: self._value(child, paths.join(path, segment), above)
            for key, segment, child in self._children(node)
        }
        if node.owners is not None:
            return _optimizer_state(node, children)
        if node.kind == "module":
            return _state_dict(node, children)
        if (node.info or {}).get("wrapped") and children:
            return next(iter(children.values()))
        make: Callable[[Any], Any] = tuple if node.kind == "tuple" else list
        return make(children.values()) if node.keys is None else children


class _StateDict(OrderedDict[str, Any]):
    _metadata: dict[str, dict[str, Any]]


def _state_dict(node: Node, children: dict[Any, Any]) -> _StateDict:
    state = _StateDict()
    state._metadata = {"": {"version": (node.info or {}).get("version", 1)}}
    for key, child in children.items():
        if isinstance(child, _StateDict):
            state.update((f"{key}.{name}", value) for name, value in child.items())
            state._metadata |= {f"{key}.{at}".rstrip("."): v for at, v in child._metadata.items()}
        else:
            state[str(key)] = child
    return state


def _optimizer_state(node: Node, children: dict[Any, Any]) -> dict[str, Any]:
    groups: list[dict[str, Any]] = [
        dict(settings, params=[]) for settings in children["param_groups"]
    ]
    state = {}
    for number, owner in enumerate(node.owners or ()):
        groups[owner.group]["params"].append(number)
        if owner.name is not None:
            groups[owner.group].setdefault("param_names", []).append(owner.name)
        if owner.slots is not None:
            state[number] = children["state"][owner.slots]
    extras = children.get("extras") or {}
    return extras | {"state": extras.get("state", {}) | state, "param_groups": groups}


def _plain(entry: Any) -> Any:
    """A stored value as one of the types that any reader has."""
    value = values.plain(entry)
    with contextlib.suppress(AttributeError):
        value = value.item()
    simple = value is None or isinstance(value, int | float | complex | str | bytes | tuple)
    return value if simple else tuple(value) if isinstance(value, frozenset) else str(value)
