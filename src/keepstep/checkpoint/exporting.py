"""Saving in another format: what it can hold of a graph, and writing that."""

import contextlib
import errno
import json
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from keepstep.checkpoint import items
from keepstep.errors import CorruptError, UnsupportedError, listed
from keepstep.formats import parts, recognise, safetensors
from keepstep.formats.streams import Drafts
from keepstep.manifest import dtypes, paths
from keepstep.manifest.payload import Payload
from keepstep.manifest.saved import SavedGraph, size_of
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Body, Entry, Head, Node, NodeRef
from keepstep.storage import contents
from keepstep.storage.buffers import Scratch
from keepstep.storage.progress import Progress
from keepstep.storage.store import Store


def check_target(store: Store, path: str, format: str) -> None:
    """Refuse a place that holds anything but a checkpoint of the same format."""
    if not store.exists(path):
        return
    try:
        found = None if format == "tensorflow" else recognise.file(store, path)
    except CorruptError:  # Such as an empty file, or what is left of a download.
        return
    except (IsADirectoryError, UnsupportedError):
        found = None
    if found is None or found.format != format:
        cause = f"Not saving here, since it holds something other than a {format} checkpoint"
        raise FileExistsError(errno.EEXIST, f"{cause}. Choose a new path", path)


class Export:
    """A graph that is to be written in another format.

    Attributes:
        left_out: The paths of the values that the format cannot hold.
    """

    def __init__(self, format: str, body: Body, payloads: list[Payload]) -> None:
        self.format, self.body, self._payloads = format, body, list(payloads)
        self._graph = SavedGraph(body)
        self.sizes = list(map(size_of, body.arrays))
        self.left_out: list[str] = []
        self._numbers: dict[str, tuple[ArrayInfo, Payload]] = {}
        self._named: dict[str, int] = {}
        self._notes: dict[str, str] = {}
        self._tree: Any = None
        if format == "safetensors":
            self._flatten()
        elif format == "torch":
            self._tree = self._value(body.root, "", set())
            self.left_out += ["metadata"] * any(self._graph.leaves(body.metadata, ""))
        self._check_dtypes()

    def refuse_loss(self) -> None:
        """Raise unless the format holds everything."""
        if self.left_out:
            raise UnsupportedError(
                f"The {self.format} format cannot hold {listed(self.left_out)}. Leave that out, "
                "or save in keepstep's format."
            )

    def stage(self, staging: Scratch) -> None:
        """Copy all bytes, after which this no longer depends on where they came from."""
        arrays = self.body.arrays
        order = sorted(range(len(arrays)), key=lambda i: -dtypes.get(arrays[i].dtype).size)
        staged = contents.Contents(parts.cut(order, arrays, self._payloads).parts)
        contents.stage([staged], staging)
        assert staged.image is not None
        for index, end in zip(order, accumulate(self.sizes[i] for i in order), strict=True):
            self._payloads[index] = staged.image[end - self.sizes[index] : end]

    def write(self, store: Store, path: str, head: Head, progress: Progress, counted: bool) -> None:
        """Write durably, in place of what is there. `counted` is for one save of a series."""
        drafts, arrays = Drafts(store, store.split(path)[0]), self.body.arrays
        head.save_id, head.data_size = drafts.save_id, sum(self.sizes)
        with drafts.held():
            if self.format == "safetensors":
                tensors = {name: (arrays[i], self._payloads[i]) for name, i in self._named.items()}
                safetensors.write(drafts, path, tensors | self._numbers, self._notes, progress)
            elif self.format == "torch":
                from keepstep.formats.torch_save import writer

                writer.write(drafts, path, self._tree, arrays, self._payloads, progress)
            else:
                from keepstep.formats.tensorflow import writer as bundles

                bundles.write(drafts, path, head, self.body, self._payloads, counted, progress)

    def _check_dtypes(self) -> None:
        known: Any = safetensors.CODES
        if self.format == "torch":
            from keepstep.formats.torch_save.writer import DTYPES as known
        elif self.format == "tensorflow":
            from keepstep.formats.tensorflow.tensors import CODES as known
        for info in self.body.arrays:
            if info.dtype not in known:
                raise UnsupportedError(
                    f"{info.key!r} has the dtype {info.dtype}, which the {self.format} format "
                    "lacks. Convert it, or leave it out."
                )

    def _children(self, node: Node) -> Iterator[tuple[Any, str, Entry]]:
        """Each child with its key, its path segment and its entry."""
        keys = range(len(node.values)) if node.keys is None else map(_plain, node.keys)
        return zip(keys, paths.segments_of(node), node.values, strict=True)

    def _flatten(self) -> None:
        """Name each array as a state dict would. One that is tied gets its first name."""
        seen: set[Entry] = set()
        stack: list[tuple[str, str, Entry]] = [("", "", self.body.root)]
        while stack:
            name, path, entry = stack.pop()
            taken = name in self._named or name in self._numbers or name == safetensors.NOTES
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
                    f"{path!r} cannot be called {name!r} in safetensors. Rename it."
                )
            elif type(entry) is ArrayRef:
                self._named[name] = entry.index
            elif (number := np.asarray(_plain(entry))).dtype.kind in "bif" and not number.ndim:
                info = ArrayInfo(name, number.dtype.name, (), "numpy")
                self._numbers[name] = info, dtypes.bytes_of(number)
            else:
                self.left_out.append(path)
        for key, value in (self._value(self.body.metadata, "metadata", set()) or {}).items():
            try:
                self._notes[str(key)] = value if isinstance(value, str) else json.dumps(value)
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
    value = items.plain(entry)
    with contextlib.suppress(AttributeError):
        value = value.item()
    simple = value is None or isinstance(value, int | float | complex | str | bytes | tuple)
    return value if simple else tuple(value) if isinstance(value, frozenset) else str(value)
