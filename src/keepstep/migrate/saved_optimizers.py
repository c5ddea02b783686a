"""Reading a saved optimizer from any version of Keras or TensorFlow into one common form."""

import contextlib
import json
import math
from dataclasses import dataclass, field
from typing import Any

from keepstep import MismatchError
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.manifest import paths
from keepstep.manifest.saved import SavedGraph
from keepstep.manifest.schema import Node
from keepstep.migrate.layer_discovery import SavedArray, arrays_in, holders, is_optimizer, named
from keepstep.runtime.errors import listed

_STEPS = ("iter", "iterations", "global_step")
_SETTINGS = ("learning_rate", "decay", "beta_1", "beta_2", "momentum", "rho")
_FROM_CONFIG = ("beta_1", "beta_2", "momentum", "rho", "epsilon", "amsgrad", "nesterov", "centered")
# Keras's options that a migration does not carry over, and only reports.
_UNMATCHED = ("weight_decay", "clipnorm", "global_clipnorm", "clipvalue", "use_ema")
_ALGORITHMS = (
    *("adam", "adamw", "sgd", "rmsprop", "nadam", "adamax", "adagrad", "adadelta", "adafactor"),
    *("ftrl", "lamb", "lion", "muon"),
)
# TensorFlow 1 names each slot after its optimizer, and numbers the second and later slots.
_TF1_SLOTS = {
    "Adam": "m",
    "Adam_1": "v",
    "Momentum": "momentum",
    "RMSProp": "rms",
    "RMSProp_1": "momentum",
}
_TF1_CENTERED = _TF1_SLOTS | {"RMSProp_1": "mg", "RMSProp_2": "momentum"}


@dataclass
class SavedOptimizer:
    """The state and the hyperparameters of a checkpoint's optimizer.

    Attributes:
        algorithm: The algorithm's name in lower case, or empty if the checkpoint does not say.
        variant: Whose update rule it followed: `"legacy"` for Keras before 2.11, `"current"` for
            later Keras, or `"tf1"`.
        slots: Maps the index of a weight's array to that weight's slots, by their stored names.
        unlinked: Whether some slots cannot be linked to a weight except by their position.
        keras_2: Whether it is one of the optimizers that Keras 2.11 introduced.
        extras: The options that it applied in addition to its update rule, such as clipping.
        read: The indices of the arrays that the step count and the settings were read from.
    """

    path: str
    algorithm: str = ""
    variant: str = "tf1"
    slots: dict[int, dict[str, SavedArray]] = field(default_factory=dict)
    unlinked: bool = False
    keras_2: bool = False
    step: int | None = None
    beta_2_power: float | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    extras: dict[str, float] = field(default_factory=dict)
    read: set[int] = field(default_factory=set)

    def steps(self, beta_2: float) -> int | None:
        """Return the step count. For TensorFlow 1's Adam, it is derived from `beta2_power`."""
        power = self.beta_2_power
        if self.step is None and power is not None and 1e-30 < power < 1 and 0 < beta_2 < 1:
            return round(math.log(power) / math.log(beta_2)) - 1
        return self.step

    def take_scalars(self, stored: OpenCheckpoint, own: dict[str, SavedArray]) -> None:
        """Read the step count and the hyperparameters from those variables that hold them."""
        for name, array in own.items():
            if array.shape == () and name in (*_STEPS, *_SETTINGS, "beta1_power", "beta2_power"):
                self.read.add(array.array)
                value = stored.read_array(array.array)[()]
                if name in _STEPS:
                    self.step = int(value)
                elif name in _SETTINGS:
                    # Going through `str` recovers the number as it was typed, such as 0.01, from
                    # its float32.
                    self.settings[name] = float(str(value))
                elif name == "beta2_power":
                    self.beta_2_power = float(value)


def of_objects(stored: OpenCheckpoint, weights: set[int], path: str | None) -> SavedOptimizer:
    """Read the optimizer from an object-based checkpoint.

    If there are several, choose the one that has state for `weights`, which are indices of saved
    arrays. With a `path`, only the optimizers under it are considered.
    """
    graph = stored.graph
    everything = {at: node for at, _, node in holders(graph, stored.body.root, "")}
    at = _choose_optimizer(stored.path, everything, weights, path)
    node = everything[at]
    own, info = arrays_in(graph, node, at), node.info or {}
    # `keepstep.optim.tensorflow` records a variant in its signature, as in `SGD (tf1)`.
    signature = str(info.get("signature") or info.get("name", ""))
    name, _, variant = signature.removesuffix(")").partition(" (")
    saved = SavedOptimizer(at, _algorithm(name))
    saved.variant = "legacy" if "iter" in own else "current" if "iterations" in own else "tf1"
    if variant in ("current", "tf1"):
        saved.variant = variant
    saved.keras_2 = "_iterations" in named(node)
    _take_slots(saved, graph, node)
    _take_config(saved, everything, at)
    saved.take_scalars(stored, own)
    if saved.step is None:
        root = arrays_in(graph, graph.node(stored.body.root), "")
        saved.take_scalars(stored, {k: v for k, v in root.items() if k == "global_step"})
    return saved


def _choose_optimizer(
    source: str, everything: dict[str, Node], weights: set[int], path: str | None
) -> str:
    """Return the path of the one optimizer to migrate, among those under `path` if it is given.

    Optimizers that have state for `weights` are preferred. Raise unless exactly one remains.
    """
    found = {
        at: node
        for at, node in everything.items()
        if is_optimizer(node) and "inner_optimizer" not in (node.keys or ())
        if path is None or paths.is_under(at, path.strip("/"))
    }
    owning = [
        at for at, node in found.items() if any(o.array in weights for o in node.owners or ())
    ]
    if len(chosen := owning or list(found)) != 1:
        has = f"the optimizers {listed(chosen)}. Choose one with saved_optimizer="
        raise MismatchError(
            f"{source} has {has if chosen else 'no such optimizer. Leave the live one out'}."
        )
    return chosen[0]


def _take_slots(saved: SavedOptimizer, graph: SavedGraph, node: Node) -> None:
    """Copy the optimizer state in `node` to `saved.slots`, by the weight that it belongs to."""
    state = named(graph.node(named(node).get("state"))) if node.owners else {}
    for owner in node.owners or ():
        if owner.slots is not None and owner.array is None:
            saved.unlinked = True
        elif owner.slots is not None and owner.array is not None:
            below = f"{paths.join(saved.path, 'state')}/{owner.slots}"
            saved.slots[owner.array] = arrays_in(graph, graph.node(state[owner.slots]), below)


def _algorithm(name: str) -> str:
    """Convert a name such as `AdamOptimizer` or `Adam_1` to `"adam"`, or to `""` if unknown."""
    plain = name.lower().removesuffix("optimizer").rstrip("0123456789_")
    plain = "sgd" if plain in ("momentum", "gradientdescent") else plain
    return plain if plain in _ALGORITHMS else ""


def _take_config(saved: SavedOptimizer, everything: dict[str, Node], at: str) -> None:
    """Read the optimizer's config, which a keepstep checkpoint of a compiled model has."""
    model, _, name = at.removesuffix("/inner_optimizer").rpartition("/")
    text = (everything[model].info or {}).get("config") if model in everything else None
    if name != "optimizer" or not isinstance(text, str):
        return
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        config = json.loads(text)["compile_config"]["optimizer"]["config"]
        config = config.get("inner_optimizer", {}).get("config", config)
        numbers = {key: value for key, value in config.items() if isinstance(value, int | float)}
        saved.settings |= {key: numbers[key] for key in _FROM_CONFIG if key in numbers}
        saved.extras = {key: numbers[key] for key in _UNMATCHED if numbers.get(key)}


def of_names(stored: OpenCheckpoint, arrays: dict[str, SavedArray]) -> SavedOptimizer:
    """Read the optimizer from a TensorFlow 1 checkpoint, which has flat names."""
    saved, kinds = SavedOptimizer(""), set()
    for name, array in arrays.items():
        weight, _, slot = name.rpartition("/")
        if weight in arrays:
            names = _TF1_CENTERED if f"{weight}/RMSProp_2" in arrays else _TF1_SLOTS
            saved.slots.setdefault(arrays[weight].array, {})[names.get(slot, slot)] = array
            kinds.add(_algorithm(slot))
    saved.algorithm = kinds.pop() if len(kinds := kinds - {""}) == 1 else ""
    saved.take_scalars(stored, {name.rpartition("/")[2]: array for name, array in arrays.items()})
    return saved
