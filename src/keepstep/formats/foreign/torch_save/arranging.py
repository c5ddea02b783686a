"""Converts a saved graph to the tree that `torch.save` would get, with objects as state dicts."""

from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import Any

from keepstep.formats.foreign.pickles.parsing import SET, Global, Instance
from keepstep.formats.foreign.state_dicts import COMPOUND, exported_children, simplified
from keepstep.manifest import module_metadata, paths
from keepstep.manifest.saved import RECORDS, SavedGraph
from keepstep.manifest.schema import CODE, UNBUILT, ArrayRef, Atom, Body, Entry, Node

_STORAGES = {"qint8": "QInt8Storage", "quint8": "QUInt8Storage", "qint32": "QInt32Storage"}
# The kinds of atom that `torch.load` returns as the same number or string.
_SIMPLE = ("int", "float", "complex", "str", "bytes", "tuple", "numpy")
# The container types that `torch.load(weights_only=True)` cannot return.
_NOT_LOADED = (*RECORDS, "deque", "defaultdict", "bytearray")


@dataclass
class Quantized:
    """A quantized tensor: its integer values, its storage class and its quantization parameters."""

    values: ArrayRef
    storage: str
    scaling: tuple[object, ...]


class StateDict(OrderedDict[str, Any]):
    """A module's state dict, with the `_metadata` attribute in which PyTorch keeps versions."""

    def __init__(self, metadata: module_metadata.MetadataByPrefix) -> None:
        super().__init__()
        vars(self)[module_metadata.ATTRIBUTE] = metadata


class Arrangement:
    """Converts a graph to values that `torch.load(weights_only=True)` can return.

    An unsupported value is converted to a simpler type, such as a deque to a list. Inside an
    object's state that could change how the object behaves, so there the value is left out instead.

    Attributes:
        tree: The containers, calls and plain values, with an `ArrayRef` for each tensor.
        left_out: The paths of the values that are not in the tree.
    """

    def __init__(self, body: Body) -> None:
        self._graph = SavedGraph(body)
        self.left_out: list[str] = []
        self.tree = self._value(body.root, "", frozenset(), exact=False)
        if any(self._graph.leaves(body.metadata, "")):
            self.left_out.append("metadata")

    def _value(self, entry: Entry, path: str, above: frozenset[Entry], *, exact: bool) -> Any:
        """Convert an entry and everything under it.

        `above` has the entry's ancestors, to detect cycles. With `exact`, a value whose type cannot
        be written is left out instead of converted.
        """
        node = self._graph.node(entry)
        if entry in above:
            return self._leave_out(path, "which refers to its own parent")
        if exact and (kind := self._lost_type(entry)):
            return self._leave_out(path, f"a {kind}, which would come back as something else")
        if node is None:
            return entry if type(entry) is ArrayRef else _atom(entry)
        info = node.info or {}
        if node.kind in ("object", "module", "optimizer"):
            # Only keepstep can load the state of its own classes, or of objects with a stored type.
            is_ours = "type" in info or str(info.get("class")).startswith("keepstep.")
            exact = not is_ours and node.kind != "module"
        children = {
            key: self._value(
                child,
                paths.join(path, segment),
                above | {entry},
                exact=exact and node.kind != "data",
            )
            for key, segment, child in exported_children(node)
            if child != CODE or node.keys is None  # The live object keeps its own function.
        }
        return self._assemble(node, children, path)

    def _assemble(self, node: Node, children: dict[Any, Any], path: str) -> object:
        """Build the value for a node from its converted children."""
        info = node.info or {}
        if node.owners is not None:
            return _optimizer_state(node, children)
        if node.kind == "module":
            return _state_dict(node, children)
        if info.get("type") in COMPOUND:
            if (tensor := _tensor(node, children)) is None:
                self._leave_out(path, "a tensor of a special class")
            return tensor
        if info.get("helper"):
            self._leave_out(path, "an object, which would come back as a dict")
            return None
        if info.get("type") == "set":
            return Instance(SET, (children["items"],))
        if info.get("wrapped") and children:
            return next(iter(children.values()))
        return _container(node, children)

    def _lost_type(self, entry: Entry) -> str:
        """Return the name of a value's type if that type cannot be written, and otherwise ""."""
        if type(entry) is ArrayRef:
            return "NumPy array" if self._graph.arrays[entry.index].origin == "numpy" else ""
        if type(entry) is Atom:
            package = entry.kind.partition(".")[0]
            return "" if package in (*_SIMPLE, "torch") else entry.kind
        if (node := self._graph.node(entry)) is None:
            return ""
        info = node.info or {}
        names = (node.kind, info.get("container"), info.get("type"))
        return next((str(name) for name in names if name in _NOT_LOADED), "")

    def _leave_out(self, path: str, why: str) -> None:
        self.left_out.append(f"{path} ({why})")


def _atom(entry: Entry) -> object:
    if type(entry) is not Atom:
        return simplified(entry)
    if entry.kind == "torch.device":
        return Instance(entry.kind, (entry.text,))
    if entry.kind in ("torch.dtype", "torch.qscheme") and entry.text.isidentifier():
        return Global(f"torch.{entry.text}")
    return simplified(entry)


def _container(node: Node, children: dict[Any, Any]) -> object:
    if node.keys is None:
        return tuple(children.values()) if node.kind == "tuple" else list(children.values())
    name = (node.info or {}).get("container")
    if metadata := module_metadata.of_dict(node.info or {}, _atom):
        state = StateDict(metadata)
        state.update(children)
        return state
    return {"Counter": Counter, "OrderedDict": OrderedDict}.get(str(name), dict)(children)


def _tensor(node: Node, parts: dict[str, Any]) -> Quantized | Instance | None:
    """Describe a sparse or quantized tensor for the pickle. Return `None` for other kinds."""
    info = node.info or {}
    if info["type"] == "torch.sparse":
        layout = Instance("torch.serialization._get_layout", (parts["layout"],))
        data = parts["indices"], parts["values"], Instance("torch.Size", (parts["shape"],))
        is_coo = "coalesced" in parts
        whole = (*data, parts["coalesced"]) if is_coo else (parts["compressed"], *data)
        return Instance("torch._utils._rebuild_sparse_tensor", (layout, whole))
    storage = _STORAGES.get(str(info.get("signature")).partition("[")[0])
    if info["type"] != "torch.quantized" or storage is None:
        return None
    scaling = (Global("torch.per_tensor_affine"), parts["scale"], parts["zero_point"])
    if parts["axis"] is not None:
        by_channel = Global("torch.per_channel_affine"), *scaling[1:], parts["axis"]
        return Quantized(parts["values"], storage, by_channel)
    return Quantized(parts["values"], storage, scaling)


def _state_dict(node: Node, children: dict[Any, Any]) -> StateDict:
    state = StateDict(metadata := {"": module_metadata.of_module(node.info or {}, _atom)})
    saved = dict(zip(map(simplified, node.keys or ()), node.values, strict=False))
    for key, child in children.items():
        if isinstance(child, StateDict):
            state.update((f"{key}.{name}", value) for name, value in child.items())
            below = vars(child)[module_metadata.ATTRIBUTE]
            metadata |= {f"{key}.{prefix}".rstrip("."): note for prefix, note in below.items()}
        elif saved.get(key) != UNBUILT:  # An unbuilt lazy layer then reports a missing weight.
            state[str(key)] = child
    return state


def _optimizer_state(node: Node, children: dict[Any, Any]) -> dict[str, Any]:
    groups: list[dict[str, Any]] = [
        dict(settings, params=[]) for settings in children.pop("param_groups")
    ]
    slots, extras, state = children.pop("state"), children.pop("extras", None) or {}, {}
    for number, owner in enumerate(node.owners or ()):
        groups[owner.group]["params"].append(number)
        if owner.name is not None:
            groups[owner.group].setdefault("param_names", []).append(owner.name)
        if owner.slots is not None:
            state[number] = slots[owner.slots]
    return children | extras | {"state": extras.get("state", {}) | state, "param_groups": groups}
