"""Finding the layers that have weights, in a checkpoint and in a PyTorch model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from keepstep.manifest import paths
from keepstep.manifest.saved import SavedGraph
from keepstep.manifest.schema import ArrayRef, Entry, Node, NodeRef, Shape

if TYPE_CHECKING:
    from torch import Tensor, nn

DENSE, CONVOLUTION, EMBEDDING = "dense", "convolution", "embedding"
NORM, BATCH_NORM, UNKNOWN = "normalisation", "batch normalisation", "unknown"
LSTM, GRU, ATTENTION = "LSTM", "GRU", "attention"
# The dense layers inside Keras's `MultiHeadAttention`, each called `<name>_dense`.
PROJECTIONS = ("query", "key", "value", "output")

# PyTorch's name for each weight of Keras's and Sonnet's layers.
_KERNELS = {"kernel": "weight", "depthwise_kernel": "weight", "w": "weight"}
_BIASES = {"bias": "bias", "b": "bias"}
_NORMS = {"gamma": "weight", "scale": "weight", "beta": "bias", "offset": "bias"}
_MOVING = {"moving_mean": "running_mean", "moving_variance": "running_var"}
# The variables of metrics and of RNGs, which are not weights.
_NOT_WEIGHTS = frozenset({"total", "count", "state", "state_var"})
_RECURRENT = frozenset({"kernel", "recurrent_kernel", "bias"})
_DIRECTIONS = {"forward_layer": 0, "backward_layer": 1}
_POSITION = re.compile(r"(?:layer-|layer_with_weights-)?([0-9]+)")
# TensorFlow 1 numbers the names that it generates, in the order in which layers are created.
_COUNTED = re.compile(
    r"(dense|conv[123]d(?:_transpose)?|embedding|(?:batch|layer)_normalization)(?:_([0-9]+))?"
)


class Level(NamedTuple):
    """One segment of the path to a layer. Within a sequence of layers, it also has a position."""

    name: str
    position: int | None = None


class SavedArray(NamedTuple):
    """An array in the checkpoint. `array` is its index among the checkpoint's arrays."""

    path: str
    array: int
    shape: Shape


@dataclass(eq=False)
class Layer:
    """A live or a saved layer. `weights` maps names to tensors or to `SavedArray`s.

    `steps` is the path to the layer. A saved weight that corresponds to exactly one PyTorch weight
    is listed under PyTorch's name. A recurrent PyTorch module becomes one `Layer` for each of its
    stacked layers and directions.
    """

    name: str
    steps: tuple[Level, ...]
    kind: str
    weights: dict[str, Any] = field(default_factory=dict)
    module: Any = None

    def __str__(self) -> str:
        what = self.kind if self.module is None else type(self.module).__name__
        shapes = ", ".join(f"{name} {list(w.shape)}" for name, w in self.weights.items())
        return f"{self.name or '(the model)'} ({what}: {shapes})"


def live_layers(model: "nn.Module") -> list[Layer]:
    """Return a `Layer` for each module that has weights of its own.

    A module is skipped if all its weights are tied to those of earlier modules.
    """
    from torch import nn

    kinds = {
        DENSE: (nn.Linear,),
        CONVOLUTION: (
            *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
            *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
        ),
        EMBEDDING: (nn.Embedding, nn.EmbeddingBag),
        BATCH_NORM: (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
        NORM: (
            *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm),
            *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
        ),
    }
    layers, seen = [], set[int]()
    for steps, module in modules(model):
        if composite := _composite_layers(steps, module):
            if not seen.issuperset(map(id, module.parameters())):
                seen.update(map(id, module.parameters()))
                layers += composite
            continue
        kind = next(
            (kind for kind, classes in kinds.items() if isinstance(module, classes)), UNKNOWN
        )
        weights: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
        if kind != UNKNOWN:
            buffers = dict(module.named_buffers(recurse=False))
            weights |= {name: buffers[name] for name in _MOVING.values() if name in buffers}
        name = ".".join(step.name for step in steps)
        if any(map(nn.parameter.is_lazy, weights.values())):
            raise ValueError(f"{name!r} is lazy, and has no shape to pair by. Call the model once.")
        if not seen.issuperset(map(id, weights.values())):
            seen.update(map(id, weights.values()))
            plain = weights.keys() <= {"weight", "bias", *_MOVING.values()}
            layers.append(Layer(name, steps, kind if plain else UNKNOWN, weights, module))
    return layers


def _composite_layers(steps: tuple[Level, ...], module: "nn.Module") -> list[Layer]:
    """Return the layers of a recurrent or an attention module, if Keras has an equivalent."""
    from torch import nn

    name = ".".join(step.name for step in steps)
    if isinstance(module, nn.MultiheadAttention):
        weights = dict(module.named_parameters())
        is_plain = all(key.endswith(("weight", "bias")) for key in weights)
        is_plain = is_plain and not module.add_zero_attn
        return [Layer(name, steps, ATTENTION, weights, module)] if is_plain else []
    if not isinstance(module, nn.LSTM | nn.GRU) or module.proj_size:
        return []
    weights, layers = dict(module.named_parameters()), []
    directions = ("", "_reverse") if module.bidirectional else ("",)
    places = [f"l{level}{way}" for level in range(module.num_layers) for way in directions]
    for position, place in enumerate(places):
        own = {k.removesuffix(f"_{place}"): w for k, w in weights.items() if k.endswith(place)}
        # The weights are reparametrised, as by weight norm.
        if not own.keys() >= {"weight_ih", "weight_hh"}:
            return []
        label = name if len(places) == 1 else f"{name}.{place}".lstrip(".")
        kind = LSTM if isinstance(module, nn.LSTM) else GRU
        layers.append(Layer(label, (*steps, Level(place, position)), kind, own, module))
    return layers


def modules(
    model: "nn.Module", steps: tuple[Level, ...] = ()
) -> Iterator[tuple[tuple[Level, ...], "nn.Module"]]:
    """Yield each module with its path, skipping wrappers such as `torch.compile`'s."""
    from torch import nn

    from keepstep.adapters.torch.wrappers import unwrap

    model = unwrap(model).module
    yield steps, model
    ordered = isinstance(model, nn.Sequential | nn.ModuleList)
    for position, (name, child) in enumerate(model.named_children()):
        yield from modules(child, (*steps, Level(name, position if ordered else None)))


def holders(
    graph: SavedGraph, root: Entry, path: str
) -> Iterator[tuple[str, tuple[Level, ...], Node]]:
    """Yield each saved object below `root` once, as its path, that path's segments and its node.

    State that is not weights, such as metrics, is skipped. So are the contents of an optimizer,
    except for an optimizer that it wraps.
    """
    seen: set[int] = set()
    stack = [(path, tuple[Level, ...](), root)]
    while stack:
        path, steps, entry = stack.pop()
        if type(entry) is not NodeRef or entry.index in seen:
            continue
        seen.add(entry.index)
        node = graph.nodes[entry.index]
        yield path, steps, node
        unseen = str((node.info or {}).get("unseen", "")).split()
        for segment, child in reversed(named(node).items()):
            if segment not in unseen and (not is_optimizer(node) or segment == "inner_optimizer"):
                found = _POSITION.fullmatch(segment)
                position = int(found[1]) if found else _DIRECTIONS.get(segment)
                step = Level(segment.lstrip("_"), position)
                stack.append((paths.join(path, segment), (*steps, step), child))


def named(node: Node | None) -> dict[str, Entry]:
    """Return a saved node's children by name, or `{}` if there is no node."""
    return {} if node is None else dict(zip(paths.segments_of(node), node.values, strict=True))


def arrays_in(graph: SavedGraph, node: Node | None, path: str) -> dict[str, SavedArray]:
    """Return the arrays directly in a saved node, by name, with leading underscores removed."""
    return {
        name.lstrip("_"): SavedArray(
            paths.join(path, name), ref.index, graph.arrays[ref.index].shape
        )
        for name, ref in named(node).items()
        if type(ref) is ArrayRef
    }


def is_optimizer(node: Node) -> bool:
    """Whether a saved object is an optimizer. One without slots is recognised by its variables."""
    keys = set(node.keys or ())
    return node.owners is not None or "inner_optimizer" in keys or {"iter", "decay"} <= keys


def saved_layers(graph: SavedGraph, root: Entry, path: str) -> list[Layer]:
    """Return the layers of a checkpoint that has an object graph."""
    objects = [
        (at, steps, node)
        for at, steps, node in holders(graph, root, path)
        if not is_optimizer(node) and node.kind not in ("object", "data")
    ]
    attentions = {at: _attention(graph, at, steps, node) for at, steps, node in objects}
    projections = {
        w.array for layer in attentions.values() if layer for w in layer.weights.values()
    }
    found = []
    for at, steps, node in objects:
        own = arrays_in(graph, node, at)
        is_projection = projections.issuperset(weight.array for weight in own.values())
        if attention := attentions[at]:
            found.append(attention)
        elif not (own.keys() <= _NOT_WEIGHTS or is_projection):
            found.append(_layer(at, steps, own))
    known = {w.array for layer in found if layer.kind != UNKNOWN for w in layer.weights.values()}

    def matters(layer: Layer) -> bool:
        # Ignore a SavedModel's second list of its weights, and the counters at the root.
        new = [weight for weight in layer.weights.values() if weight.array not in known]
        return any(weight.shape or layer.steps for weight in new)

    return [layer for layer in found if layer.kind != UNKNOWN or matters(layer)]


def _attention(graph: SavedGraph, path: str, steps: tuple[Level, ...], node: Node) -> Layer | None:
    """Return the layer for a saved `MultiHeadAttention`, or `None` if the node is not one."""
    children = {name.lstrip("_"): (name, entry) for name, entry in named(node).items()}
    weights: dict[str, SavedArray] = {}
    for projection in PROJECTIONS:
        name, entry = children.get(f"{projection}_dense", ("", None))
        own = arrays_in(graph, graph.node(entry), paths.join(path, name))
        if "kernel" not in own or len(own["kernel"].shape) != 3:
            return None
        weights |= {f"{projection}_{key}": array for key, array in own.items()}
    return Layer(path, steps, ATTENTION, weights)


def _recurrent(name: str, steps: tuple[Level, ...], own: dict[str, SavedArray]) -> Layer:
    """Return the layer for a saved recurrent cell. Its number of gates determines its kind."""
    shape = own["recurrent_kernel"].shape
    gates = shape[1] / shape[0] if len(shape) == 2 and shape[0] else 0
    kind = {4.0: LSTM, 3.0: GRU}.get(gates, UNKNOWN) if own.keys() <= _RECURRENT else UNKNOWN
    # The cell's own name carries no information, and PyTorch has no such level.
    outer = tuple(step for step in steps if step.name not in ("cell", "cells"))
    return Layer(name.removesuffix("/cell"), outer, kind, own)


def named_layers(arrays: dict[str, SavedArray]) -> list[Layer]:
    """Return the layers of a TensorFlow 1 checkpoint: one for each scope that has weights."""
    scopes: dict[str, dict[str, SavedArray]] = {}
    for name, array in arrays.items():
        scope, _, last = name.rpartition("/")
        if scope not in arrays and (scope or array.shape):  # Not a slot, and not a counter.
            scopes.setdefault(scope, {})[last] = array
    layers = []
    for scope, own in scopes.items():
        steps = [
            Level(name, int(found[2] or 0) if (found := _COUNTED.fullmatch(name)) else None)
            for name in scope.split("/")
        ]
        layers.append(_layer(scope, tuple(steps), own))
    return layers


def _layer(name: str, steps: tuple[Level, ...], own: dict[str, SavedArray]) -> Layer:
    """Infer a saved layer's kind from the names and shapes of its `own` weights."""
    if "recurrent_kernel" in own:
        return _recurrent(name, steps, own)
    kernel = next((own[key] for key in _KERNELS if key in own), None)
    if kernel is not None:
        names = _KERNELS | _BIASES
        kind = {2: DENSE, 3: CONVOLUTION, 4: CONVOLUTION, 5: CONVOLUTION}.get(len(kernel.shape))
    elif "embeddings" in own:
        names, kind = {"embeddings": "weight"}, EMBEDDING
    else:
        names, kind = _NORMS | _MOVING, BATCH_NORM if own.keys() >= _MOVING.keys() else NORM
    weights = {names.get(key, ""): array for key, array in own.items()}
    if kind is None or "" in weights or len(weights) < len(own):
        return Layer(name, steps, UNKNOWN, own)
    return Layer(name, steps, kind, weights)
