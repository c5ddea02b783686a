"""Finds each parameter's master copy and optimizer state in the partitions of ZeRO's stages.

The optimizer sees one flat tensor for each *flat group* of parameters, and each rank saves its
partition of that tensor. The model file lists the names and shapes in each flat group.

- Stages 1 and 2 join a group's flattened parameters, pad the result, and cut it into partitions.
- Stage 3 pads and cuts each flattened parameter, and a partition joins one rank's shares.
"""

import contextlib
from math import prod
from typing import Any

from keepstep.formats import diagnose
from keepstep.formats.foreign.deepspeed import names, partitions
from keepstep.formats.foreign.deepspeed.partitions import Pieces, Span
from keepstep.formats.foreign.deepspeed.state_files import StateFile, items
from keepstep.formats.foreign.deepspeed.training import (
    STEP,
    Parameter,
    TorchState,
    Training,
    loss_scaler,
)
from keepstep.formats.foreign.pickles import plain
from keepstep.formats.foreign.torch_save.tensor_records import numbers
from keepstep.manifest.schema import Shape
from keepstep.runtime.errors import CorruptError

_SAVED = "optimizer_state_dict"
_STAGE_3_MASTERS = "fp32_flat_groups"
# Stages 1 and 2 pad a flat group to a multiple of this many elements for each rank.
_ALIGNMENT = 2
_SAMPLE = 1024


class _Rank:
    """The contents of one rank's optimizer file.

    Attributes:
        masters: The rank's partition of each flat group.
        inner: The wrapped optimizer's state, or `None` in an elastic checkpoint.
        steps: The number of steps that the optimizer has taken, for each flat group that has one.
        facts: Values that are the same on all ranks of one save, by their description.
    """

    def __init__(self, file: StateFile) -> None:
        self.file = file
        with file.reading():
            self.saved = saved = items(file.fields[_SAVED])
            self.is_stage_3 = is_stage_3(file)
            key = _STAGE_3_MASTERS if self.is_stage_3 else "single_partition_of_fp32_groups"
            self.masters = list(map(file.span, saved[key]))
            inner = saved[_SAVED if self.is_stage_3 else "base_optimizer_state"]
            self.inner = None if type(inner) is list else TorchState.parse(inner)
            states = [state for _, state in self.inner.tensors] if self.inner else []
            self.steps = [file.number(state[STEP]) for state in states if STEP in state]
            stage = saved.get("zero_stage")  # It may be a member of an enum.
            self.facts: dict[str, object] = {
                "world size": world_size(file),
                "ZeRO stage": plain.value(getattr(stage, "arguments", stage)),
                "dtypes": [master.dtype for master in self.masters],
                "step count": self.steps,
                "optimizer state": [list(state) for state in states],
                "optimizer settings": list(map(_plain, self.inner.groups if self.inner else ())),
                "loss scaler": loss_scaler(saved),
            }


def is_stage_3(file: StateFile) -> bool:
    """Return whether a rank's optimizer file is from stage 3."""
    return _STAGE_3_MASTERS in items(file.fields[_SAVED])


def world_size(file: StateFile) -> int:
    """Return the number of partitions, as one rank's optimizer file records it."""
    with file.reading():
        saved = items(file.fields[_SAVED])
        counts = saved["partition_count"]
        counts = set(numbers(counts if type(counts) is list else [counts]))
        if len(counts) > 1 or "ds_zero_partition_groups" in saved:
            raise names.unsupported(file.path, names.MOE)
        [count] = counts - {0}
        return int(count)


def read(model: StateFile, files: list[StateFile]) -> Training:
    """Read the optimizer's state, given the first model file and each rank's optimizer file."""
    ranks = list(map(_Rank, files))
    first = ranks[0]
    for rank in ranks[1:]:
        require_same(first.file, first.facts, rank.file, rank.facts)
    with model.reading():
        shapes = [shapes_of(group) for group in model.fields["param_shapes"]]
    if len(shapes) != len(first.masters):
        raise mixed(first.file, model, "parameter groups")
    with first.file.reading():
        training = Training(first.file, loss_scaler(first.saved))
        if first.inner is None:
            training.unreadable = "elastic_checkpoint has left out the optimizer's settings"
        else:
            training.groups = first.inner.groups
        for index, group in enumerate(shapes):
            _add_flat_group(training, model, ranks, index, group)
    if not first.is_stage_3:
        _require_same_step(model, first, training)
    return training


def frozen(models: list[StateFile]) -> dict[str, tuple[Shape, Pieces]]:
    """Return the frozen parameters of stage 3, of which each rank's model file has a share."""
    with models[0].reading():
        shapes = shapes_of(models[0].fields.get("frozen_param_shapes"))
    shares: dict[str, list[Span]] = {name: [] for name in shapes}
    for model in models:
        with model.reading():
            held = items(model.fields.get("frozen_param_fragments"))
            for name, shape in shapes.items():
                span = model.span(held[name]) if name in held else None
                if span is None or span.length != partitions.share(prod(shape), len(models)):
                    raise mixed(model, models[0], f"size of {name!r}")
                if shares[name] and span.dtype != shares[name][0].dtype:
                    raise mixed(model, models[0], f"dtype of {name!r}")
                shares[name].append(span)
    return {n: (s, partitions.from_each(shares[n], 0, prod(s))) for n, s in shapes.items()}


def shapes_of(record: object) -> dict[str, Shape]:
    """Parse a dict of parameters' names and shapes."""
    return {str(name): numbers(shape) for name, shape in items(record).items()}


def require_same(
    first: StateFile, expected: dict[str, object], other: StateFile, actual: dict[str, object]
) -> None:
    """Raise `CorruptError` if two files disagree on a value that one save gives to both."""
    for what, value in expected.items():
        if repr(actual[what]) != repr(value):  # A setting may be NaN.
            raise mixed(other, first, what)


def mixed(file: StateFile, other: StateFile, what: str) -> CorruptError:
    """Return the error for two files that are from different saves."""
    cause = f"it is not from the same save as {other.name}, since they disagree on the {what}"
    return diagnose.damaged(file.path, cause)


def _add_flat_group(
    training: Training, model: StateFile, ranks: list[_Rank], index: int, shapes: dict[str, Shape]
) -> None:
    """Add the parameters of the flat group at `index` to `training`."""
    first = ranks[0]
    sizes = [prod(shape) for shape in shapes.values()]
    if first.is_stage_3:
        cut, strides = partitions.from_each, [partitions.share(n, len(ranks)) for n in sizes]
    else:
        gaps = first.saved.get("param_alignment_paddings")
        gaps = numbers(gaps[index]) if gaps else (0,) * len(sizes)
        cut, strides = partitions.from_joined, [n + gap for n, gap in zip(sizes, gaps, strict=True)]

    def fits(spans: list[Span]) -> bool:
        if first.is_stage_3:
            return all(span.length == sum(strides) for span in spans)
        return 0 <= sum(span.length for span in spans) - sum(strides) < _ALIGNMENT * len(ranks)

    masters = [rank.masters[index] for rank in ranks]
    if not fits(masters):
        raise mixed(first.file, model, "number of weights")
    group, state = first.inner.tensors[index] if first.inner else (index, {})
    slots: dict[Any, list[Span]] = {}
    for key, record in state.items():
        if key != STEP and (tensor := first.file.tensor(record)) and tensor.shape:
            spans = [_slot(rank, index, key) for rank in ranks]
            if fits(spans) and all(span.dtype == tensor.dtype for span in spans):
                slots[key] = spans
            else:
                training.unreadable = f"its state {key!r} does not have one value for each weight"
    start = 0
    for (name, shape), size, stride in zip(shapes.items(), sizes, strides, strict=True):
        own = state | {key: cut(spans, start, size) for key, spans in slots.items()}
        training.parameters.append(Parameter(name, shape, group, cut(masters, start, size), own))
        start += stride


def _slot(rank: _Rank, index: int, key: object) -> Span:
    assert rank.inner is not None
    with rank.file.reading():
        return rank.file.span(rank.inner.tensors[index][1][key])


def _require_same_step(model: StateFile, first: _Rank, training: Training) -> None:
    """Detect a model file from another step, as a crash leaves when a tag is saved again.

    The step counts also differ after a run has reset its optimizer. But then the model's weights
    are still the rounded master copies.
    """
    with model.reading():
        taken = model.fields["global_steps"] - model.fields["skipped_steps"]
        if not first.steps or taken in first.steps:
            return
        module = items(model.fields["module"])
        for parameter in training.parameters:
            tensor = model.tensor(module.get(parameter.name))
            if parameter.master is None or tensor is None or not tensor.is_contiguous:
                continue
            for span in parameter.master.spans()[:1]:
                master = span.part(0, _SAMPLE)
                weight = model.span(module[parameter.name]).part(0, master.length)
                expected = partitions.rounded(master.peek(), master.dtype, weight.dtype)
                if expected not in (None, weight.peek()):
                    raise mixed(model, first.file, "step count and the weights")


def _plain(records: dict[Any, Any]) -> dict[Any, Any]:
    """Return those of the records that are plain values."""
    found = {}
    for key, record in records.items():
        with contextlib.suppress(plain.UnknownError):
            found[key] = plain.value(record)
    return found
