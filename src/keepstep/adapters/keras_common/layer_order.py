"""The order in which data reaches the layers of a functional model, in either Keras."""

from typing import Any

from keepstep.graph.adapter import Info
from keepstep.manifest import paths


def describe(outputs: list[Any], layers: list[Any]) -> Info:
    """The positions of the layers, each after its inputs. See `match.stacks` for their use.

    Unlike the order in which Keras lists them, it stays when a layer is put between two others.
    """
    positions = {id(layer): position for position, layer in enumerate(layers)}
    order: dict[int, None] = {}
    seen: set[tuple[int, int]] = set()
    stack = [(tensor, False) for tensor in reversed(outputs)]
    while stack:
        tensor, inputs_done = stack.pop()
        layer, call, inputs = _source(tensor)
        if inputs_done and id(layer) in positions:
            order.setdefault(positions[id(layer)])
        elif not inputs_done and (id(layer), call) not in seen and layer is not None:
            seen.add((id(layer), call))
            stack += [(tensor, True), *((part, False) for part in reversed(inputs))]
    return {paths.FLOW: " ".join(map(str, order))}


def _source(tensor: Any) -> tuple[Any, int, list[Any]]:
    """The layer that made a symbolic tensor, which of its calls did, and that call's inputs."""
    # Private to both. `tests/keras/test_stacks.py` fails if they change.
    if (history := getattr(tensor, "_keras_history", None)) is None:
        return None, 0, []
    layer, call, _ = history
    node = layer._inbound_nodes[call]
    is_keras_2 = hasattr(node, "keras_inputs")
    return layer, call, list(node.keras_inputs if is_keras_2 else node.input_tensors)
