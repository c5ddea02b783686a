"""Pairing saved layers with live layers. An ambiguous pairing is an error."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from os.path import commonprefix
from typing import NamedTuple

from keepstep import MismatchError
from keepstep.migrate.layer_discovery import GRU, UNKNOWN, Layer
from keepstep.migrate.weight_layouts import fits
from keepstep.runtime.errors import listed

_MOST_LINES = 10


class Match(NamedTuple):
    """A live layer, its saved layer, and the criterion by which they were paired."""

    live: Layer
    saved: Layer
    by: str


def pair(
    live: list[Layer],
    saved: list[Layer],
    given: Mapping[str, str | None],
    find: Callable[[str], Layer | None],
    *,
    partial: bool,
) -> list[Match]:
    """Pair live layers with saved ones: first as the user says, then by name, then by shape.

    If several layers have the same name or shape, their order in a sequence decides.

    Args:
        live: The model's layers.
        saved: The checkpoint's layers.
        given: The user's own pairs, from a module's name to a saved path or `None`.
        find: Returns the saved layer at a path, which may be any path that leads to it.
        partial: Whether layers of either side may be left over.
    """
    live_names, saved_names = _names(live), _names(saved)
    matches = list(_as_given(live, given, find))
    live = [layer for layer in live if layer.name not in given]

    def same_name(one: Layer, other: Layer) -> bool:
        return bool(live_names[one]) and live_names[one] == saved_names[other] and fits(one, other)

    undecided: list[tuple[list[Layer], list[Layer]]] = []
    for related, by in ((same_name, "name"), (fits, "shape")):
        done = {layer for match in matches for layer in match[:2]}
        live, saved, undecided = _without(live, done), _without(saved, done), []
        for ours, theirs in _groups(live, saved, related):
            if found := _match_in_order(ours, theirs, by):
                matches += found
            else:
                undecided.append((ours, theirs))
    done = {layer for match in matches for layer in match[:2]}
    done |= {layer for group in undecided for side in group for layer in side}
    left = ([], []) if partial else (_without(live, done), _without(saved, done))
    if undecided or any(left):
        raise _mismatch(undecided, *left)
    return matches


def _match_in_order(live: list[Layer], saved: list[Layer], by: str) -> list[Match]:
    """Pair live and saved layers by their order. `by` is the criterion that grouped them.

    The result is empty if either side has no defined order, or if the layers do not fit one to one.
    """
    first, second = _in_order(live), _in_order(saved)
    if not (first and second and len(first) == len(second) and all(map(fits, first, second))):
        return []
    how = "order" if len(first) > 1 and by == "shape" else by
    return [Match(a, b, how) for a, b in zip(first, second, strict=True)]


def _as_given(
    live: list[Layer], given: Mapping[str, str | None], find: Callable[[str], Layer | None]
) -> Iterator[Match]:
    """Yield the pairs that the user passed as `layers=`, and raise if one does not fit."""
    by_name = {layer.name: layer for layer in live}
    for name, path in given.items():
        if name not in by_name:
            raise MismatchError(
                f"layers= names {name!r}, which is no module with weights of its own. The model "
                f"has {listed(list(by_name), 20)}."
            )
        if path is None:
            continue
        if (saved := find(path)) is None:
            raise MismatchError(f"layers= names {path!r}, which is no saved layer with weights.")
        if not fits(by_name[name], saved):
            raise MismatchError(f"layers= pairs {by_name[name]} with {saved}, which does not fit.")
        yield Match(by_name[name], saved, "request")


def _without(layers: list[Layer], done: set[Layer]) -> list[Layer]:
    return [layer for layer in layers if layer not in done]


def _names(layers: list[Layer]) -> dict[Layer, tuple[str, ...]]:
    """Return the attribute names in each layer's path, without the prefix that all layers share."""
    names = [
        tuple(step.name for step in layer.steps if step.position is None and step.name != "layers")
        for layer in layers
    ]
    shared = len(commonprefix(names))  # noqa: RUF071
    return {layer: own[shared:] for layer, own in zip(layers, names, strict=True)}


def _groups(
    live: list[Layer], saved: list[Layer], related: Callable[[Layer, Layer], bool]
) -> list[tuple[list[Layer], list[Layer]]]:
    """Split the layers into groups of live and saved layers that could be paired together.

    Two live layers are in the same group if both are `related` to the same saved layer.
    """
    groups: list[tuple[list[Layer], list[Layer]]] = []
    for layer in live:
        if theirs := dict.fromkeys(other for other in saved if related(layer, other)):
            rivals = [group for group in groups if not theirs.keys().isdisjoint(group[1])]
            groups = [group for group in groups if group not in rivals]
            ours = [rival for group in rivals for rival in group[0]]
            wanted = dict.fromkeys(other for group in rivals for other in group[1]) | theirs
            groups.append(([*ours, layer], list(wanted)))
    return groups


def _compare(one: Layer, other: Layer) -> int:
    """Compare two layers by their position in a sequence. Returns 0 if they have no order."""
    for a, b in zip(one.steps, other.steps, strict=False):
        if a != b:
            return 0 if a.position is None or b.position is None else a.position - b.position
    return 0


def _in_order(layers: list[Layer]) -> list[Layer] | None:
    """Sort layers by their position in a sequence. Return `None` if any two have no order."""
    if not all(_compare(*two) for two in itertools.combinations(layers, 2)):
        return None
    return sorted(layers, key=functools.cmp_to_key(_compare))


def _mismatch(
    undecided: list[tuple[list[Layer], list[Layer]]], live: list[Layer], saved: list[Layer]
) -> MismatchError:
    """Return the error that lists the ambiguous groups, and the layers that have no partner."""
    lines = ["The layers cannot all be paired. Nothing has changed."]
    for ours, theirs in undecided:
        lines.append(
            f"Ambiguous: {listed([layer.name for layer in ours])} could take any of "
            f"{listed([layer.name for layer in theirs])}."
        )
    for side, layers in (("Live", live), ("Saved", saved)):
        for layer in layers[:_MOST_LINES]:
            why = "of a kind that cannot be moved" if layer.kind == UNKNOWN else "with no partner"
            lines.append(f"{side}, {why}: {layer}")
        lines += [f"and {len(layers) - _MOST_LINES:,} more"] * (len(layers) > _MOST_LINES)
    if undecided:
        ours, theirs = undecided[0]
        lines.append(f"Say which is which, as in layers={{{ours[0].name!r}: {theirs[0].name!r}}}.")
    if any(
        layer.kind == GRU and "bias" in layer.weights and len(layer.weights["bias"].shape) == 1
        for layer in saved
    ):
        lines.append("PyTorch has no GRU like one that Keras created with reset_after=False.")
    if live or saved:
        lines.append(
            "Pass select= if the checkpoint has several models, or partial=True to move the rest. "
            "Checkpoint.restore with rename= and transform= can move any other layer."
        )
    return MismatchError("\n".join(lines))
