"""Every use of FSDP1's private API. `tests/ranks/test_fsdp1.py` fails if one changes."""

from typing import Any, NamedTuple

import torch
from torch import nn

from keepstep.graph.adapter import RefusedError

# FSDP1 sets the first attribute on the parameters that it has flattened, and the second on the
# flat parameter, which the wrapped module holds under the third name.
FLATTENED, IS_FLAT, FLAT_PARAMETER = "_fsdp_flattened", "_is_flat_param", "_flat_param"


class Original(NamedTuple):
    """One of the parameters in a flat parameter.

    Attributes:
        places: Each module that has it, with its name there.
        start: Where this rank's `count` elements lie in its shard of the flat parameter.
        offset: The position of the first of them in the flattened original.
        param: The parameter object, which exists only with `use_orig_params=True`.
    """

    places: list[tuple[nn.Module, str]]
    shape: tuple[int, ...]
    start: int
    count: int  # type: ignore[assignment]
    offset: int
    param: nn.Parameter | None


def flat_parameter(wrapper: Any) -> torch.Tensor | None:
    """Return a wrapper's own flat parameter, if it has one."""
    from torch.distributed.fsdp._runtime_utils import _lazy_init

    if wrapper.mixed_precision.buffer_dtype is not None:
        _lazy_init(wrapper, wrapper)  # The first forward pass would do it, and cast the buffers.
    return None if wrapper._handle is None else wrapper._handle.flat_param


def originals(flat: Any) -> list[Original]:
    """List the parameters in a flat parameter."""
    found: dict[tuple[int, str], Original] = {}
    for at, (name, module, _) in enumerate(flat._param_infos):
        if flat._param_extensions[at] is not None:
            raise RefusedError("FSDP1 wraps tensor-parallel weights in it. Use FSDP2 for those")
        if not flat._contiguities[at]:
            raise RefusedError("FSDP1 has flattened a weight that is not contiguous. Use FSDP2")
        own = flat._shard_param_infos[at]
        place = own.offset_in_shard or 0, own.numel_in_shard or 0, own.intra_param_start_idx or 0
        param = None if flat._params is None else flat._params[at]
        found[id(module), name] = Original([(module, name)], tuple(flat._shapes[at]), *place, param)
    for tied in flat._shared_param_infos:
        found[id(tied.prim_module), tied.prim_param_name].places.append((tied[1], tied[0]))
    return list(found.values())


def keeps_shapes(wrapper: Any) -> bool:
    """Whether a wrapper leaves the original parameters in their shapes, since it shards nothing."""
    return not wrapper._handle.uses_sharded_strategy


def local_shard(flat: Any) -> torch.Tensor:
    """Return this rank's shard of a flat parameter, also while that is gathered."""
    shard: torch.Tensor = getattr(flat, "_local_shard", flat).detach()
    return shard


def drop_gathered(wrapper: Any) -> None:
    """Free the gathered parameters that a forward pass may have left, since they are stale."""
    from torch.distributed.fsdp._runtime_utils import _reshard

    handle = wrapper._handle
    if not hasattr(handle.flat_param, "_local_shard"):  # There has been no forward pass.
        return
    if handle.uses_sharded_strategy and not handle.needs_unshard():
        _reshard(wrapper, handle, True)
    # With CPU offloading, the shard is a pinned copy, which the first forward pass would ignore.
    if handle.flat_param.data_ptr() != local_shard(handle.flat_param).data_ptr():
        handle._use_sharded_flat_param()


def holds_back_gradients(wrapper: Any) -> bool:
    """Whether a wrapper has accumulated gradients without reducing them, as under `no_sync`."""
    handle = wrapper._handle
    if (gradient := handle.flat_param.grad) is None or not handle.uses_sharded_strategy:
        return False
    return bool(gradient.numel() != local_shard(handle.flat_param).numel())
