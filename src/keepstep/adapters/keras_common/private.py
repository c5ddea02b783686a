"""Every use of a private API that is the same in Keras 3 and Keras 2.

`tests/keras/test_stacks.py` fails if one changes.
"""

from keepstep.adapters.keras_common import Layer, SymbolicTensor


def producer_of(tensor: SymbolicTensor) -> tuple["Layer | None", int, list[SymbolicTensor]]:
    """Return the layer that output a symbolic tensor, the index of that call, and its inputs."""
    if (history := getattr(tensor, "_keras_history", None)) is None:
        return None, 0, []
    layer, call, _ = history
    node = layer._inbound_nodes[call]
    is_keras_2 = hasattr(node, "keras_inputs")
    return layer, call, list(node.keras_inputs if is_keras_2 else node.input_tensors)
