"""Keeps attributes such as `in_features` consistent with the shapes of restored weights.

A restore can build a lazy layer without a forward pass, or give a layer another shape.
"""

from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from keepstep.adapters.torch import private
from keepstep.manifest.schema import Shape

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def check(module: nn.Module, shapes: dict[str, Shape]) -> str | None:
    """Return why a lazy layer cannot be built from the saved `shapes`, or `None` if it can."""
    held = private.parameters(module) | private.buffers(module)
    if unbuilt := [name for name, tensor in held.items() if is_lazy(tensor) and name not in shapes]:
        return f"a lazy layer is built whole, and {', '.join(unbuilt)} was not saved"
    for name, expected in _known_sizes(module).items():
        shape = shapes.get(name)
        if shape is not None and (
            len(shape) != len(expected)
            or any(size not in (None, saved) for size, saved in zip(expected, shape, strict=True))
        ):
            sizes = ", ".join("?" if size is None else str(size) for size in expected)
            return f"live {name} [{sizes}], saved {list(shape)}"
    return None


def _known_sizes(module: nn.Module) -> dict[str, tuple[int | None, ...]]:
    """Return the shapes that a lazy layer's tensors must have, with `None` for unknown sizes."""
    if isinstance(module, nn.Linear):
        return {"weight": (module.out_features, None), "bias": (module.out_features,)}
    if isinstance(module, _CONVOLUTIONS):
        out = module.out_channels
        channels = (None, out // module.groups) if module.transposed else (out, None)
        return {"weight": (*channels, *module.kernel_size), "bias": (out,)}
    if isinstance(module, private.NORMS):
        return dict.fromkeys(("weight", "bias", "running_mean", "running_var"), (None,))
    return {}


def set_input_size(module: nn.Module) -> None:
    """Set the input size of a layer, which its first forward pass would have inferred."""
    if isinstance(module, nn.Linear):
        module.in_features = module.weight.shape[1]
    elif isinstance(module, _CONVOLUTIONS):
        shape = module.weight.shape
        module.in_channels = shape[0] if module.transposed else shape[1] * module.groups
    elif isinstance(module, private.NORMS):
        sized: Any = module.running_mean if module.weight is None else module.weight
        module.num_features = len(sized)


def set_sizes(module: nn.Module) -> None:
    """Set all attributes of a built-in layer that repeat the shape of its weight."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        module.num_embeddings, module.embedding_dim = module.weight.shape
    elif isinstance(module, nn.Linear):
        module.out_features = module.weight.shape[0]
    elif isinstance(module, _CONVOLUTIONS):
        shape = module.weight.shape
        module.out_channels = shape[1] * module.groups if module.transposed else shape[0]
    elif isinstance(module, nn.LayerNorm | nn.RMSNorm) and module.weight is not None:
        module.normalized_shape = tuple(module.weight.shape)
    set_input_size(module)
