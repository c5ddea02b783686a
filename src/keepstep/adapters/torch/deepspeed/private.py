"""Every use of DeepSpeed's private API. `tests/ranks/test_deepspeed.py` fails if one changes."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from keepstep.adapters.torch import flat_buffers
from keepstep.adapters.torch.flat_buffers import Span
from keepstep.adapters.torch.marks import Mark
from keepstep.graph.adapter import RefusedError

# At stage 3, each parameter has its shard in this attribute, and is itself empty.
SHARD = "ds_tensor"
COUNTERS = ("global_steps", "global_samples", "skipped_steps")
SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_STAGE_3, _UNFUSED = "DeepSpeedZeroOptimizer_Stage3", "FP16_UnfusedOptimizer"
# For each wrapper that cuts a group's joined parameters into equal partitions: the attributes with
# the parameters, with the joined array, and with this rank's master of it, each by group.
_JOINED = {
    "DeepSpeedZeroOptimizer": (
        "bit16_groups",
        "bit16_groups_flat",
        "single_partition_of_fp32_groups",
    ),
    "BF16_Optimizer": ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
    "FP16_Optimizer": ("fp16_groups", "fp16_groups_flat", "fp32_groups_flat"),
}
_REMEDY = "Turn that off, or use DeepSpeed's own checkpoints"


def refuse_unsupported(engine: Any) -> None:
    """Raise `RefusedError` if an engine uses a feature whose state is not described here."""
    features = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "mixture-of-experts layers": engine.has_moe_layers,
        "tensor parallelism": engine.mp_world_size > 1,
        "ZenFlow": getattr(engine, "zenflow", False),
    }
    _refuse(features)


def _refuse(features: dict[str, object]) -> None:
    for name, is_used in features.items():
        if is_used:
            raise RefusedError(f"keepstep does not support DeepSpeed with {name}. {_REMEDY}")


def inner_optimizer(wrapper: Any) -> torch.optim.Optimizer | None:
    """Return the optimizer that one of DeepSpeed's wrappers steps, if it has one."""
    inner = vars(wrapper).get("optimizer")
    is_real = isinstance(inner, torch.optim.Optimizer) and type(inner).__name__ != "DummyOptim"
    return inner if is_real else None


def spans(wrapper: Any) -> list[list[Span]]:
    """Return where each parameter lies in this rank's masters, by parameter group."""
    kind, groups = type(wrapper).__name__, wrapper.optimizer.param_groups
    _refuse(
        {
            kind: kind not in (*_JOINED, _STAGE_3, _UNFUSED),
            "optimizer state on NVMe": getattr(wrapper, "swap_optimizer", False),
            "an offload ratio below 1": getattr(wrapper, "partial_offload", 1) != 1,
            "Muon": any(group.get("use_muon") for group in groups),
        }
    )
    if kind == _UNFUSED:
        pairs = map(zip, wrapper.fp16_groups, wrapper.fp32_groups)
        return [[Span(p, master, 0, p.numel(), None) for p, master in some] for some in pairs]
    if kind == _STAGE_3:
        found: list[list[Span]] = [[] for _ in groups]
        for index, params in enumerate(wrapper.fp16_groups):
            master = wrapper.fp32_partitioned_groups_flat[index]
            found[wrapper.sub_group_to_group_id[index]] += _stage_3_spans(params, master)
        return found
    parts = zip(*(getattr(wrapper, name) for name in _JOINED[kind]), strict=True)
    ranks = map(dist.get_rank, getattr(wrapper, "real_dp_process_group", ()))
    return [list(_joined_spans(*group, rank=next(ranks, None))) for group in parts]


def _joined_spans(
    params: list[torch.Tensor], joined: torch.Tensor, master: torch.Tensor, *, rank: int | None
) -> Iterator[Span]:
    for param in params:
        start, size = (param.data_ptr() - joined.data_ptr()) // joined.itemsize, param.numel()
        if size and not 0 <= start <= joined.numel() - size:
            raise RefusedError("a parameter has moved out of DeepSpeed's buffer. Reload its state")
        if rank is None:
            yield Span(param, master, start, size, None)
        else:
            count = master.numel()
            yield Span(param, master, *flat_buffers.overlap(start, size, rank * count, count))


def _stage_3_spans(params: list[Any], master: torch.Tensor) -> Iterator[Span]:
    start = 0
    for param in params:
        mark = mark_of(param)
        assert mark is not None
        assert isinstance(mark.offset, int)
        yield Span(param, master, start, mark.local.numel(), mark.offset)
        start += param.partition_numel()


def mark_of(param: Any) -> Mark | None:
    """Describe this rank's shard of a parameter at stage 3."""
    if (shard := param.ds_tensor) is None:
        return None
    _refuse(
        {
            "parameters on NVMe": getattr(shard, "final_location", None) == "nvme",
            "quantized frozen weights": hasattr(shard, "ds_quant_scale"),
        }
    )
    size = param.partition_numel()
    _, count, offset = flat_buffers.overlap(
        0, param.ds_numel, dist.get_rank(param.ds_process_group) * size, size
    )
    return Mark(shard.detach()[:count], tuple(param.ds_shape), offset)


def drop_gathered(wrapper: Any) -> None:
    """At stage 3, free the gathered parameters, which DeepSpeed then fetches again as needed."""
    if type(wrapper).__name__ == _STAGE_3:
        wrapper.parameter_offload.partition_all_parameters()
        wrapper.invalidate_secondary_tensor()


def release(param: Any) -> None:
    """Free a gathered parameter that belongs to no optimizer, as in an engine for inference."""
    if param.ds_status.name == "AVAILABLE" and not param.ds_active_sub_modules:
        param.partition(has_been_updated=False)


def loss_scaler(engine: Any) -> Any:
    """Return the object that has the attributes `SCALER`, if the loss scale is dynamic."""
    wrapper = engine.optimizer
    if (config := getattr(wrapper, "loss_scale_config", None)) is not None:
        return config if config.dynamic_loss_scale else None
    return wrapper.loss_scaler if getattr(wrapper, "dynamic_loss_scale", False) else None


def autocast_scaler(engine: Any) -> object:
    """Return the `GradScaler` that DeepSpeed's `torch_autocast` uses for float16, if any."""
    own = getattr(engine, "torch_autocast_z0_gradscaler", None)
    return own or getattr(engine.optimizer, "torch_autocast_gradscaler", None)


def is_accumulating(engine: Any) -> bool:
    """Whether the engine has added up gradients that its optimizer has not used yet."""
    if (is_boundary := engine._is_gradient_accumulation_boundary) is not None:
        return not is_boundary  # A trainer decides when to step.
    return bool(engine.micro_steps % engine.gradient_accumulation_steps())


def start_accumulation(engine: Any) -> None:
    """Make the next batch the first of a step, however many batches a step has now."""
    engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()


def parameters(wrapper: Any) -> list[torch.Tensor]:
    """Return the parameters that a wrapper of any kind trains."""
    names = ("bit16_groups", "bf16_groups", "fp16_groups")
    return [param for name in names for group in vars(wrapper).get(name, ()) for param in group]
