"""Converts Keras objects between their forms in TensorFlow's graph and in keepstep's graph.

| Object | In TensorFlow's graph | In keepstep's graph |
|---|---|---|
| An optimizer since Keras 2.11 | One list for each kind of slot | Slots grouped by weight |
| A Keras 3 model | `_operations`, perhaps under `_functional` | `layers` |
| A Keras 3 attribute | Its real name | Its name without a leading underscore |
| Seeds, and Keras 3's metrics | Absent | Children that are listed as `unseen` |
| A Keras 2 `LossScaleOptimizer` | The wrapped optimizer | A wrapper around that optimizer |
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping

from msgspec import structs

from keepstep.formats.foreign.tensorflow import graph_nodes
from keepstep.formats.foreign.tensorflow.graph_nodes import Children, Slots, children, node_of
from keepstep.manifest.saved import SavedGraph
from keepstep.manifest.schema import ArrayRef, Body, Entry, Node, NodeRef

# The lists in which an optimizer keeps the model's weights and all of its own variables. Their
# items can usually be reached by other paths, which should determine the variables' keys.
WEIGHTS, EVERYTHING = REPEATS = "_trainable_variables", "_variables"

_SCALE = {"loss_scale": "current_loss_scale", "good_steps": "good_steps"}


def from_tensorflow(body: Body, stored: Mapping[int, list[str]], hints: Mapping[int, str]) -> None:
    """Rewrite a graph that was read from TensorFlow into keepstep's form, in place.

    Args:
        body: The graph.
        stored: For each node, the names of all its saved children, including those without values.
        hints: For each array, the name of the variable that it was saved from.
    """
    for index in stored:
        if "_operations" in stored[index]:
            _read_layers(body, body.nodes[index], stored)
    for index in stored:
        node = body.nodes[index]
        if "_functional" in stored[index]:
            _read_sequential(body, node)
        if "_iterations" in stored[index] and EVERYTHING in stored[index] and not node.owners:
            _read_optimizer(body, node, WEIGHTS in stored[index], hints)
        if _SCALE["loss_scale"] in children(node_of(body, children(node).get("loss_scale"))):
            _read_loss_scale(body, node)
    _drop_repeats(body)


def _read_layers(body: Body, model: Node, stored: Mapping[int, list[str]]) -> None:
    """Replace a Keras 3 model's `_operations` by a list named `layers`."""
    named = children(model)
    if type(operations := named.pop("_operations", None)) is NodeRef and "layers" not in named:
        # An operation that is not a layer leaves a gap in the numbering.
        places, held = stored[operations.index], children(node_of(body, operations))
        layers = graph_nodes.add(body, "list", [held.get(place) for place in places])
        graph_nodes.put(model, "module", {"layers": layers} | named)
        model.info = {"operations": " ".join(places)}


def _read_sequential(body: Body, model: Node) -> None:
    """Move a `Sequential` model's layers up from `_functional`, without the input layer."""
    named = children(model)
    inner = node_of(body, named.pop("_functional", None))
    if (layers := node_of(body, children(inner).get("layers"))) and "layers" not in named:
        graph_nodes.put(
            model, "module", {"layers": graph_nodes.add(body, "list", layers.values[1:])} | named
        )
        model.info = {"operations": "sequential"}


def _per_weight_lists(
    body: Body, named: Children, keras_3: bool
) -> tuple[dict[str, Children], int]:
    """Find an optimizer's lists that have one variable per weight, and the number of weights."""
    lists = {
        name: items
        for name, entry in named.items()
        if name != EVERYTHING
        and (items := children(node_of(body, entry)))
        and all(k.isdecimal() and (v is None or type(v) is ArrayRef) for k, v in items.items())
    }
    count = len(lists.get(WEIGHTS, ())) if keras_3 else max(map(len, lists.values()), default=0)
    places = set(map(str, range(count)))
    return {name: items for name, items in lists.items() if items.keys() <= places}, count


def _read_optimizer(body: Body, node: Node, keras_3: bool, hints: Mapping[int, str]) -> None:
    """Regroup an optimizer's state from one list per kind of slot to one dict per weight."""
    named = children(node)
    lists, count = _per_weight_lists(body, named, keras_3)
    places, known = list(map(str, range(count))), lists.pop(WEIGHTS, {})

    def plain(name: str) -> str:
        return name.lstrip("_") if keras_3 else name

    slots = [
        {plain(name): items[at] for name, items in lists.items() if items.get(at) is not None}
        for at in places
    ]
    weights = [known.get(at) for at in places] if keras_3 else _by_name(body, slots, hints)
    own = {k if k in REPEATS else plain(k): v for k, v in named.items() if k not in lists}
    pairs = zip(weights, slots, strict=True)
    graph_nodes.make_optimizer(
        body, node, own, [Slots(w if type(w) is ArrayRef else None, held) for w, held in pairs]
    )


def _by_name(body: Body, slots: list[Children], hints: Mapping[int, str]) -> list[Entry]:
    """Find each slot's weight by variable name, which is the only link that Keras 2 stores.

    Where the names are ambiguous the weight is `None`, and the slots are matched by position.
    """
    named: dict[str, list[int]] = defaultdict(list)
    for index, hint in hints.items():
        named[hint].append(index)
    weights: list[Entry] = []
    for held in slots:
        slot = next((entry.index for entry in held.values() if type(entry) is ArrayRef), -1)
        parts = hints.get(slot, "").split("/")[:100]
        endings = ("/".join(parts[start:]) for start in range(1, len(parts)))
        candidates = next((named[ending] for ending in endings if ending in named), [])
        fitting = [i for i in candidates if body.arrays[i].shape == body.arrays[slot].shape]
        weights.append(ArrayRef(fitting[0]) if len(fitting) == 1 else None)
    distinct = len(set(weights) - {None}) == len(weights) - weights.count(None)
    return weights if distinct else [None] * len(weights)


def _read_loss_scale(body: Body, node: Node) -> None:
    """Split a Keras 2 `LossScaleOptimizer` into a wrapper and its `inner_optimizer`."""
    own, inner = children(node), Node("optimizer", [])
    scale = children(node_of(body, own.pop("loss_scale")))
    graph_nodes.make_optimizer(body, inner, own, graph_nodes.slots_of(body, node))
    body.nodes.append(inner)
    counters = {ours: scale[theirs] for ours, theirs in _SCALE.items() if theirs in scale}
    graph_nodes.put(node, "module", {"inner_optimizer": NodeRef(len(body.nodes) - 1), **counters})


def _drop_repeats(body: Body) -> None:
    """Remove each optimizer's `_variables` and `_trainable_variables` lists.

    A list stays if it is the only path to one of its items.
    """
    lists = []
    for node, name in itertools.product(body.nodes, REPEATS):
        if node.owners is not None and node.keys and name in node.keys:
            position = node.keys.index(name)
            lists.append((node, name, node.values.pop(position)))
            del node.keys[position]
    graph = SavedGraph(body)
    reached = set(graph.reach(body.root))
    for node, name, entry in lists:
        if not reached.issuperset(children(node_of(body, entry)).values()):
            node.keys, node.values = [*(node.keys or ()), name], [*node.values, entry]


def for_tensorflow(saved: Body) -> Body:
    """Return a copy of a graph, rewritten into the form that TensorFlow expects."""
    body = structs.replace(saved, nodes=[structs.replace(node) for node in saved.nodes])
    nodes, keras_3 = list(body.nodes), _keras_3_nodes(body)
    for index, node in enumerate(nodes):
        named = children(node)
        if node.owners is not None and named.keys() & {"iterations", "_iterations"}:
            _write_optimizer(body, node, "iterations" in named)
            if "iterations" in named:
                keras_3.add(index)
        elif node.kind == "module" and node.keys is not None:
            unseen = str((node.info or {}).get("unseen", "")).split()
            named = {name: entry for name, entry in named.items() if name not in unseen}
            graph_nodes.put(node, "module", _write_layers(body, node, named))
    for index, node in enumerate(nodes):
        if node.kind == "module" and node.keys is not None:
            named = children(node)
            # Write both spellings, since TensorFlow skips any name that an object lacks.
            if index in keras_3:
                named |= {f"_{k}": v for k, v in named.items() if k[:1] != "_"} | named
                graph_nodes.put(node, "module", named)
            elif "inner_optimizer" in named and named.keys() <= {"inner_optimizer", *_SCALE}:
                _write_loss_scale(body, node, named)
    return body


def int32_step_counters(body: Body) -> set[int]:
    """Return the array indices of the int32 scalars of Keras 3 optimizers.

    These are step counters, which must be written as int64 for TensorFlow.
    """
    return {
        entry.index
        for node in body.nodes
        if node.owners is not None
        for entry in node.values
        if type(entry) is ArrayRef and (info := body.arrays[entry.index]).origin == "keras"
        if (info.dtype, info.shape) == ("int32", ())
    }


def _keras_3_nodes(body: Body) -> set[int]:
    """Return the nodes from which a Keras 3 variable can be reached."""
    parents: dict[Entry, list[int]] = defaultdict(list)
    for index, node in enumerate(body.nodes):
        for entry in node.values:
            parents[entry].append(index)
    stack: list[Entry] = [ArrayRef(i) for i, a in enumerate(body.arrays) if a.origin == "keras"]
    found: set[int] = set()
    while stack:
        new = set(parents[stack.pop()]) - found
        found |= new
        stack += map(NodeRef, new)
    return found


def _write_optimizer(body: Body, node: Node, keras_3: bool) -> None:
    """Regroup an optimizer's state from one dict per weight to one list per kind of slot."""
    lists: dict[str, Children] = defaultdict(dict)
    for position, (weight, slots) in enumerate(graph_nodes.slots_of(body, node)):
        for name, slot in (slots | ({WEIGHTS: weight} if keras_3 and weight else {})).items():
            lists[name][str(position)] = slot
    held = {name: graph_nodes.add(body, "dict", items) for name, items in lists.items()}
    graph_nodes.put(node, "module", children(node) | held)


def _write_layers(body: Body, model: Node, named: Children) -> Children:
    """Return a model's children, with `layers` renamed to what TensorFlow expects."""
    places, layers = (model.info or {}).get("operations"), node_of(body, named.get("layers"))
    if not isinstance(places, str) or layers is None:
        return named
    rest = {name: entry for name, entry in named.items() if name != "layers"}
    if places != "sequential":
        operations = dict(zip(places.split(), layers.values, strict=False))
        return {"_operations": graph_nodes.add(body, "dict", operations)} | rest
    inner = {"_operations": graph_nodes.add(body, "list", [None, *layers.values])}
    return {"_functional": graph_nodes.add(body, "dict", inner)} | rest


def _write_loss_scale(body: Body, node: Node, named: Children) -> None:
    """Merge a Keras 2 `LossScaleOptimizer` and its `inner_optimizer` into one node."""
    if (inner := node_of(body, named.pop("inner_optimizer"))) is not None:
        scale = graph_nodes.add(
            body, "dict", {_SCALE[name]: entry for name, entry in named.items()}
        )
        node.kind, node.owners = inner.kind, inner.owners
        node.keys, node.values = [*(inner.keys or ()), "loss_scale"], [*inner.values, scale]
