"""Finds each parameter's master copy and optimizer state in a checkpoint without ZeRO.

Here DeepSpeed saves the optimizer's tensors by position, and does not record their names. In mixed
precision, a master copy is recognized by its values, since the weight is that copy rounded. In
float32 a parameter gets a name only if no other has its shape, and otherwise a restore pairs it by
position, as DeepSpeed does.
"""

from collections import defaultdict
from math import prod
from typing import Any, NamedTuple

from keepstep.formats.foreign.deepspeed import partitions
from keepstep.formats.foreign.deepspeed.partitions import Span
from keepstep.formats.foreign.deepspeed.state_files import StateFile, items
from keepstep.formats.foreign.deepspeed.training import (
    STEP,
    Parameter,
    TorchState,
    Training,
    loss_scaler,
)
from keepstep.formats.foreign.torch_save.tensor_records import Tensor
from keepstep.manifest.schema import Shape

_SAMPLE = 256
_UNNAMED = "without ZeRO it records no names, and the values do not show which weight is which"


class _Weight(NamedTuple):
    position: int
    name: str
    shape: Shape


def read(model: StateFile) -> Training | None:
    """Read the optimizer's state from the model file. Returns `None` if the file has none."""
    if not (saved := items(model.fields.get("optimizer"))):
        return None
    training = Training(model, loss_scaler(saved))
    if "param_groups" in saved:
        inner = TorchState.parse(model.fields["optimizer"])
        training.groups, training.parameters = inner.groups, _by_shape(model, inner)
    elif "fp32_groups" in saved or "fp32_groups_flat" in saved:
        inner = TorchState.parse(saved["optimizer_state_dict"])
        is_flat = "fp32_groups" not in saved
        masters = saved["fp32_groups_flat" if is_flat else "fp32_groups"]
        masters = masters if is_flat else [record for group in masters for record in group]
        parameters = _by_value(model, inner, masters, is_flat=is_flat)
        training.groups, training.parameters = inner.groups, parameters or []
        training.unreadable = _UNNAMED if parameters is None else ""
    else:
        training.unreadable = "its layout is not one that keepstep knows"
    return training


def _weights(model: StateFile) -> dict[Tensor, _Weight]:
    """Return the model's parameters in order. A tied parameter has its first name."""
    buffers, found = set(model.fields.get("buffer_names") or ()), dict[Tensor, _Weight]()
    for name, record in items(model.fields["module"]).items():
        if name not in buffers and (tensor := model.tensor(record)) and prod(tensor.shape):
            found.setdefault(tensor, _Weight(len(found), name, tensor.shape))
    return found


def _by_shape(model: StateFile, inner: TorchState) -> list[Parameter]:
    """Return the parameters of an optimizer that updates the model's own tensors."""
    names, shapes = defaultdict(list), []
    for weight in _weights(model).values():
        names[weight.shape].append(weight.name)
    for _, state in inner.tensors:
        # A factored state, such as Adafactor's, does not have its parameter's shape.
        tensors = (model.tensor(state.get(key)) for key in ("exp_avg", "momentum_buffer"))
        shapes.append(next((tensor.shape for tensor in tensors if tensor), None))
    parameters = []
    for (group, state), shape in zip(inner.tensors, shapes, strict=True):
        is_unique = shape is not None and len(names[shape]) == shapes.count(shape) == 1
        name = names[shape][0] if shape is not None and is_unique else None
        parameters.append(Parameter(name, shape, group, None, state))
    return parameters


def _by_value(
    model: StateFile, inner: TorchState, masters: list[Any], *, is_flat: bool
) -> list[Parameter] | None:
    """Return the parameters of an optimizer that updates master copies, or `None` if unsure.

    With `is_flat`, each of `masters` joins the parameters of a whole group. Weights that are equal
    are taken in the model's order, provided that all of them are trained and that their groups
    follow that order.
    """
    samples, left = _Samples(model), set[_Weight]()
    parameters, order, tied_groups = [], defaultdict[int, list[_Weight]](list), set[int]()
    for record, (group, state) in zip(masters, inner.tensors, strict=True):
        master, tensor, start = model.span(record), model.tensor(record), 0
        while tensor and start < master.length:
            equal = samples.equal_to(master.part(start, master.length))
            equal = [weight for weight in equal if is_flat or weight.shape == tensor.shape]
            if len(equal) > 1:
                left.update(equal)
                tied_groups.add(group)
                equal = [weight for weight in equal if order[group][-1:] < [weight]]
            if not equal:
                return None
            weight, size = equal[0], prod(equal[0].shape)
            samples.taken.add(weight)
            order[group].append(weight)
            own = _cut(model, state, master.length, start, size) if is_flat else state
            pieces = partitions.from_joined([master], start, size)
            parameters.append(Parameter(weight.name, weight.shape, group, pieces, own))
            start += size
    is_in_order = all(order[group] == sorted(order[group]) for group in tied_groups)
    return parameters if is_in_order and left <= samples.taken else None


def _cut(
    model: StateFile, state: dict[Any, Any], length: int, start: int, size: int
) -> dict[Any, Any]:
    """Return one parameter's part of the state of a flat tensor with `length` elements."""
    own = dict(state)
    for key, record in state.items():
        if key != STEP and (tensor := model.tensor(record)) and tensor.shape == (length,):
            own[key] = partitions.from_joined([model.span(record)], start, size)
    return own


class _Samples:
    """The first values of each of the model's parameters.

    Attributes:
        taken: The parameters that have been paired with a master copy.
    """

    def __init__(self, model: StateFile) -> None:
        self.taken: set[_Weight] = set()
        self._by_size: dict[tuple[str, int], dict[bytes | None, list[_Weight]]] = defaultdict(dict)
        module = items(model.fields["module"])
        for tensor, weight in _weights(model).items():
            if tensor.is_contiguous:
                span = model.span(module[weight.name]).part(0, _SAMPLE)
                self._by_size[span.dtype, span.length].setdefault(span.peek(), []).append(weight)

    def equal_to(self, master: Span) -> list[_Weight]:
        """Return the parameters that are not taken, and that `master` starts with once rounded."""
        found = []
        for (dtype, length), weights in self._by_size.items():
            sample = partitions.rounded(master.part(0, length).peek(), master.dtype, dtype)
            found += weights.get(sample, [])
        return sorted(w for w in found if w not in self.taken and prod(w.shape) <= master.length)
