"""Converting weights from Keras's layout to PyTorch's. Slots are converted like their weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from keepstep import MismatchError
from keepstep.manifest.dtypes import Array
from keepstep.manifest.schema import Shape
from keepstep.migrate.layer_discovery import (
    ATTENTION,
    BATCH_NORM,
    CONVOLUTION,
    DENSE,
    GRU,
    LSTM,
    NORM,
    PROJECTIONS,
    UNKNOWN,
    Layer,
    modules,
)

if TYPE_CHECKING:
    from torch import Tensor, nn

Convert = Callable[[Array], Array]


class WeightConversion(NamedTuple):
    """How to compute a live weight, or some of its rows, from a saved weight.

    Attributes:
        weight: The live weight's name.
        source: The saved weight's name.
        shapes: The shapes that the saved weight may have.
    """

    weight: str
    source: str
    shapes: Sequence[Shape]
    convert: Convert
    rows: slice | None = None


def fits(live: Layer, saved: Layer) -> bool:
    """Whether a saved layer has the kind, the weights and the shapes of a live one."""
    if live.kind == UNKNOWN or live.kind != saved.kind:
        return False
    wanted = conversions(live)
    return {conversion.source for conversion in wanted} == saved.weights.keys() and all(
        saved.weights[conversion.source].shape in conversion.shapes for conversion in wanted
    )


def conversions(live: Layer, channels: int | None = None) -> list[WeightConversion]:
    """Return how to compute each of a live layer's weights from Keras's weights.

    For a dense layer that takes a flattened feature map, `channels` is that map's channel count.
    """
    if live.kind == LSTM:
        return _recurrent(live, lambda array: array.T)
    if live.kind == GRU:
        return _recurrent(live, lambda array: _swap_first_gates(array.T))
    if live.kind == ATTENTION:
        return _attention(live)
    return [
        WeightConversion(name, name, _in_keras(live, name), _converter(live, name, channels))
        for name in live.weights
    ]


def extra_bias(live: Layer) -> "Tensor | None":
    """Return the second bias of PyTorch's LSTM, which Keras's lacks, or `None` for other layers."""
    return live.weights.get("bias_hh") if live.kind == LSTM else None


def _recurrent(live: Layer, convert: Convert) -> list[WeightConversion]:
    found = [
        WeightConversion(name, source, [tuple(live.weights[name].shape)[::-1]], convert)
        for name, source in (("weight_ih", "kernel"), ("weight_hh", "recurrent_kernel"))
    ]
    if "bias_ih" not in live.weights:
        return found
    size = len(live.weights["bias_ih"])
    if live.kind == LSTM:
        return [*found, WeightConversion("bias_ih", "bias", [(size,)], convert)]
    # With `reset_after=False`, Keras's GRU has only one row of biases, and PyTorch has no
    # equivalent.
    return [
        *found,
        WeightConversion("bias_ih", "bias", [(2, size)], lambda array: convert(array[0])),
        WeightConversion("bias_hh", "bias", [(2, size)], lambda array: convert(array[1])),
    ]


def _swap_first_gates(array: Array) -> Array:
    """Reorder a GRU's gates from Keras's (update, reset, new) to PyTorch's (reset, update, new)."""
    update, reset, new = np.split(array, 3)
    return np.concatenate([reset, update, new])


def _attention(live: Layer) -> list[WeightConversion]:
    module = live.module
    size, heads = module.embed_dim, (module.num_heads, module.head_dim)

    def as_matrix(kernel: Array) -> Array:
        return kernel.reshape(-1, size).T

    found = [
        WeightConversion("out_proj.weight", "output_kernel", [(*heads, size)], as_matrix),
        WeightConversion("out_proj.bias", "output_bias", [(size,)], np.ravel),
    ]
    widths = size, module.kdim, module.vdim
    for index, (name, width) in enumerate(zip(PROJECTIONS[:3], widths, strict=True)):
        rows = slice(index * size, (index + 1) * size)
        kernel, shapes = f"{name}_kernel", [(width, *heads)]
        # PyTorch packs the three projections into one tensor if their inputs have equal widths.
        found += [
            WeightConversion("in_proj_weight", kernel, shapes, as_matrix, rows),
            WeightConversion(f"{name[0]}_proj_weight", kernel, shapes, as_matrix),
            WeightConversion("in_proj_bias", f"{name}_bias", [heads], np.ravel, rows),
        ]
    return [conversion for conversion in found if conversion.weight in live.weights]


def _in_keras(live: Layer, name: str) -> list[Shape]:
    """Return the shapes that a live layer's weight may have in Keras."""
    shape = tuple(live.weights[name].shape)
    if name != "weight" or live.kind not in (DENSE, CONVOLUTION):
        return [shape]
    shapes = [(*shape[2:], shape[1], shape[0])]
    if live.kind == CONVOLUTION and _is_depthwise(live.module):
        channels = live.module.in_channels
        shapes.append((*shape[2:], channels, shape[0] // channels))
    return shapes


def _is_depthwise(module: "nn.Module") -> bool:
    return bool(module.groups == module.in_channels and not module.transposed)


def _converter(live: Layer, name: str, channels: int | None) -> Convert:
    """Return the function that converts a weight from Keras's layout to PyTorch's."""
    shape = tuple(live.weights[name].shape)
    if name != "weight" or live.kind not in (DENSE, CONVOLUTION):
        return lambda array: array
    if channels:  # Keras flattens with the channels last, and PyTorch with them first.
        return lambda array: array.reshape(-1, channels, shape[0]).T.reshape(shape)
    # The reshape changes only a depthwise kernel, whose last two axes together are the outputs.
    keras_shape = (*shape[2:], shape[1], shape[0])
    return lambda array: np.moveaxis(array.reshape(keras_shape), (-1, -2), (0, 1))


def flattened(
    model: "nn.Module", layers: list[Layer], paired: list[Layer], given: Mapping[str, int | None]
) -> dict[str, int]:
    """Map each dense layer that takes a flattened feature map to that map's channel count.

    Keras flattens with the channels last and PyTorch with them first, so the inputs of such a layer
    have to be reordered. `given` is the user's `flatten=`, which takes precedence.

    Raises:
        MismatchError: A layer may take a flattened map, but that depends on the model's code.
    """
    found, convolution = dict[str, int](), None
    for layer in layers:
        if layer.kind == DENSE and layer in paired:
            inputs, channels = layer.module.in_features, given.get(layer.name)
            if layer.name not in given and convolution is not None:
                channels = _channels_into(model, convolution, layer)
            if channels and inputs % channels:
                raise MismatchError(
                    f"flatten= gives {layer.name!r} {channels} channels, for its {inputs} inputs."
                )
            found |= {layer.name: channels} if channels else {}
        if layer.kind not in (NORM, BATCH_NORM):
            convolution = layer if layer.kind == CONVOLUTION else None
    return found


def _channels_into(model: "nn.Module", convolution: Layer, dense: Layer) -> int | None:
    """Return a convolution's output channels if `dense` takes its flattened output.

    Return `None` if the sizes show that no reordering is needed. Raise `MismatchError` if the
    module tree does not show how the output is flattened.
    """
    from torch import nn

    channels, inputs = convolution.module.out_channels, dense.module.in_features
    if channels in (1, inputs) or inputs % channels:
        return None
    walk = list(modules(model))
    order = [module for _, module in walk]
    between = walk[order.index(convolution.module) : order.index(dense.module) + 1]
    stock = all(type(module).__module__.startswith("torch.nn.") for _, module in between)
    shared = sum(a == b for a, b in zip(convolution.steps, dense.steps, strict=False))
    holder = dict(walk)[dense.steps[:shared]]
    in_line = isinstance(holder, nn.Sequential) and all(
        step.position is not None for steps, _ in between for step in steps[shared:]
    )
    flattens = [m for _, m in between if isinstance(m, nn.Flatten) and m.start_dim == 1]
    normalised_after = flattens and any(
        list(module.parameters(recurse=False))
        for _, module in between[[m for _, m in between].index(flattens[0]) : -1]
    )
    if stock and in_line and len(flattens) == 1 and not normalised_after:
        return int(channels)
    raise MismatchError(
        f"{dense.name!r} seems to take the flattened output of {convolution.name!r}. Keras "
        "flattens with the channels last, and PyTorch with them first. If the model flattens as "
        f"PyTorch does, pass flatten={{{dense.name!r}: {channels}}}. If it moves the channels "
        f"to the end before, or flattens nothing, pass flatten={{{dense.name!r}: None}}."
    )
