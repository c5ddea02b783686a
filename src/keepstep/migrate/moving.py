"""`to_torch`, which pairs saved layers with live ones and restores their converted weights."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial as bind
from typing import TYPE_CHECKING

from keepstep import CheckpointOptions, MismatchError
from keepstep.convert import items
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.manifest import paths
from keepstep.manifest.dtypes import Array
from keepstep.manifest.schema import ArrayRef
from keepstep.match.rules import Rules
from keepstep.migrate import layer_discovery as found
from keepstep.migrate import live_optimizers, pairing, saved_optimizers, weight_layouts
from keepstep.migrate.layer_discovery import BATCH_NORM, NORM, Layer, SavedArray
from keepstep.migrate.migration_report import Pair, Report
from keepstep.migrate.weight_layouts import Convert
from keepstep.restoring.opening import fetch_for, open_stored
from keepstep.restoring.pipeline import restore_once
from keepstep.storage.locate import Location

if TYPE_CHECKING:
    import torch


def to_torch(
    path: Location,
    model: "torch.nn.Module",
    optimizer: "torch.optim.Optimizer | None" = None,
    *,
    layers: Mapping[str, str | None] | None = None,
    flatten: Mapping[str, int | None] | None = None,
    select: str | None = None,
    saved_optimizer: str | None = None,
    partial: bool = False,
    cast: bool = False,
    options: CheckpointOptions | None = None,
) -> Report:
    """Restore a Keras or TensorFlow checkpoint into the matching PyTorch model and optimizer.

    Dense, convolution, embedding, normalisation, LSTM, GRU and attention layers are paired by their
    attribute names, or else by their shapes, or else by their order in a sequence. Everything is
    checked before anything changes. An LSTM's second bias, which Keras's LSTM lacks, is set to zero
    and frozen.

    Args:
        path: A TensorFlow checkpoint, a keepstep checkpoint of a Keras model, or a run folder.
        model: The `torch.nn.Module`.
        optimizer: The model's `Adam`, `SGD` or `RMSprop`, from `keepstep.optim` or `torch.optim`.
            It gets the optimizer state, the step count and the stored hyperparameters.
        layers: Explicit pairs. Maps a module's name to a saved path, or to `None` to leave that
            module unchanged.
        flatten: For a dense layer that takes a flattened feature map, the channels of that map,
            or `None` to leave its inputs in Keras's order. Not needed in an `nn.Sequential`.
        select: The path of the saved model, if the checkpoint has several.
        saved_optimizer: The path of the saved optimizer, if several have the model's weights.
        partial: Allow layers on either side that have no partner. The report lists them.
        cast: Convert floating-point values to the live dtype.
        options: Rarely needed settings.

    Raises:
        MismatchError: A layer is unknown, ambiguous or without a partner, or the optimizers
            differ. Nothing has changed.

    Examples:
        >>> import keras
        >>> old = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        >>> path = keepstep.Checkpoint(model=old).write("runs/keras")
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2))
        >>> report = keepstep.migrate.to_torch(path, model)
        >>> np.array_equal(model[0].weight.detach().T, old.get_weights()[0])
        True
    """
    if not hasattr(model, "named_children"):
        raise TypeError(f"to_torch needs a torch.nn.Module, not a {type(model).__name__}.")
    live, flatten = found.live_layers(model), flatten or {}
    if unknown := flatten.keys() - {layer.name for layer in live if layer.kind == found.DENSE}:
        raise MismatchError(f"flatten= names {min(unknown)!r}, which is no Linear of the model.")
    with closing(open_stored(path, options)) as stored:
        move, flat = _Move(stored), _flat_arrays(stored)
        saved = _saved_layers(stored, flat, (select or "").strip("/"))
        matches = pairing.pair(
            live, saved, layers or {}, bind(_find, stored, saved), partial=partial
        )
        matches.sort(key=lambda match: live.index(match.live))
        channels = weight_layouts.flattened(model, live, [match.live for match in matches], flatten)
        target = None
        if optimizer is not None:
            weights = {weight.array for match in matches for weight in match.saved.weights.values()}
            past = (
                saved_optimizers.of_objects(stored, weights, saved_optimizer)
                if flat is None
                else saved_optimizers.of_names(stored, flat)
            )
            target, move.used = live_optimizers.target_for(optimizer, past), set(past.read)
        for match in matches:
            move.add(match, channels.get(match.live.name), target)
        report = move.report
        for layer in live:
            _report_unrestored(report, layer, any(match.live is layer for match in matches))
        move.run(cast, options)
    for match in matches:
        if (bias := weight_layouts.extra_bias(match.live)) is not None:
            # If it trained too, the sum of the two biases would move twice as fast as Keras's
            # single bias.
            bias.requires_grad_(False).zero_()
            bias.grad, move.slots[bias] = None, {}
            report.frozen.append(f"{match.live.name}.bias_hh".lstrip("."))
    if target is not None:
        target.describe(report)
        target.install(move.slots)
    return report


def _flat_arrays(stored: OpenCheckpoint) -> dict[str, SavedArray] | None:
    """Return the arrays by name if the checkpoint has flat names, as TF1's do, or else `None`."""
    root = stored.graph.node(stored.body.root)
    if root is None or root.kind != paths.FLAT:
        return None
    return {array.path: array for array in found.arrays_in(stored.graph, root, "").values()}


def _saved_layers(
    stored: OpenCheckpoint, flat: dict[str, SavedArray] | None, select: str
) -> list[Layer]:
    if flat is None:
        return found.saved_layers(stored.graph, stored.graph.at(stored.find(select)), select)
    return [layer for layer in found.named_layers(flat) if paths.is_under(layer.name, select)]


def _find(stored: OpenCheckpoint, saved: list[Layer], path: str) -> Layer | None:
    """Return the saved layer at a path, or `None`. A shared layer is found by any of its paths."""
    graph, path = stored.graph, path.strip("/")
    route = graph.route(path)
    own = found.arrays_in(graph, graph.node(graph.at(route[-1])), "") if route else {}
    arrays = {array.array for array in own.values()}
    for layer in saved:
        if layer.name == path or arrays == {weight.array for weight in layer.weights.values()}:
            return layer
    # The weights of a recurrent or an attention layer are in its descendants.
    reached = graph.reach(graph.at(route[-1])) if route else ()
    below = {entry.index for entry in reached if type(entry) is ArrayRef}
    inside = [one for one in saved if below.issuperset(w.array for w in one.weights.values())]
    return inside[0] if len(inside) == 1 else None


def _report_unrestored(report: Report, layer: Layer, paired: bool) -> None:
    """Add to the report what a live layer did not get from the checkpoint.

    That is the whole layer if it is unpaired. For a normalisation layer it is `eps` and `momentum`,
    if they differ from Keras's defaults.
    """
    module = layer.module
    if not paired:
        report.not_held[layer.name] = "no saved layer went into it"
    elif layer.kind in (NORM, BATCH_NORM):
        default = 1e-6 if type(module).__name__ == "RMSNorm" else 1e-3
        if module.eps != default:
            note = f"it is {module.eps!r}, where Keras's default is {default!r}"
            report.not_held[f"{layer.name}.eps"] = note
        if layer.kind == BATCH_NORM and module.momentum != 0.01:
            note = f"it is {module.momentum!r}, where Keras's default of 0.99 means 0.01"
            report.not_held[f"{layer.name}.momentum"] = note


def _rows(tensor: "torch.Tensor", rows: slice | None) -> "torch.Tensor":
    if rows is not None and tensor.is_meta:
        raise ValueError("Attention on the meta device cannot be filled. Call to_empty() first.")
    return tensor if rows is None else tensor.detach()[rows]


class _Move:
    """Collects the tensors to fill, each with its saved path and conversion, and restores them."""

    def __init__(self, stored: OpenCheckpoint) -> None:
        self.stored, self.report, self.used = stored, Report(stored.path), set[int]()
        self.slots: live_optimizers.StateByParameter = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self._sources: dict[str, tuple[str, Convert, float]] = {}

    def add(
        self, match: pairing.Match, channels: int | None, target: live_optimizers.Target | None
    ) -> None:
        """Plan to restore a layer's weights, and their optimizer state if there is a `target`.

        `channels` is given for a dense layer whose input is a flattened feature map.
        """
        live, saved, by = match
        kind = f"{live.kind} of {channels} flattened channels" if channels else live.kind
        self.report.pairs.append(Pair(live.name, saved.name, kind, by))
        for conversion in weight_layouts.conversions(live, channels):
            tensor, source = live.weights[conversion.weight], saved.weights[conversion.source]
            label = f"{live.name}.{conversion.weight}".lstrip(".")
            if conversion.rows is not None:
                label += f"[{conversion.source}]"
            self._want(label, _rows(tensor, conversion.rows), source, conversion.convert)
            if target is None or conversion.weight.startswith("running_"):
                continue
            slots = self.slots.setdefault(tensor, {})
            for slot, array in target.slots_for(source).items():
                if slot not in slots:
                    # Allocate new tensors, so that the optimizer is unchanged until everything has
                    # been read.
                    slots[slot] = tensor.detach().clone().zero_()
                    self.report.slots += 1
                rows = _rows(slots[slot], conversion.rows)
                self._want(f"{label}:{slot}", rows, array, conversion.convert, target.scale(slot))

    def run(self, cast: bool, options: CheckpointOptions | None) -> None:
        """Restore all planned tensors, and list the unused saved arrays in the report."""
        stored = self.stored
        unused = {
            item.array: item.path
            for item in reversed(list(items.items(stored.graph, stored.body.root)))
            if item.array is not None and item.array not in self.used
        }
        self.report.unused += sorted(unused.values())
        rename = {path: source[0] for path, source in self._sources.items()}
        rules = Rules(rename=rename, transform=self._transform, cast=cast)
        restore_once(self._tensors, fetch_for(stored, rules, options), rules)

    def _want(
        self,
        label: str,
        tensor: "torch.Tensor",
        source: SavedArray,
        convert: Convert,
        scale: float = 1,
    ) -> None:
        """Plan to fill `tensor` from the saved array `source`, scaled and then converted."""
        self._tensors[label] = tensor
        self._sources[paths.spell(label)] = source.path, convert, scale
        self.used.add(source.array)

    def _transform(self, path: str, array: Array, slot: str | None) -> Array:
        _, convert, scale = self._sources[path]
        return convert(array if scale == 1 else (array.astype(float) * scale).astype(array.dtype))
