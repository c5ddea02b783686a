"""Lets the user's own `load_state_dict` load a state dict that only rank 0 has.

With `rank0_only=True`, FSDP1 gives the other ranks an empty state dict, so a tracked object that
passes it on saves nothing there. But FSDP1 loads each rank's shard from that rank's own dict.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from keepstep.graph import heap


@contextmanager
def share_while_restoring(filled: Sequence[object], has_user_loads: bool) -> Iterator[None]:
    """During a restore, send rank 0's weights to the ranks on which FSDP1 is given none."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    with ExitStack() as stack:
        if has_user_loads and fsdp is not None and dist.is_initialized():
            for unit in heap.instances(fsdp.FullyShardedDataParallel):
                if hasattr(unit, "process_group"):  # Otherwise its constructor has failed.
                    stack.enter_context(unit.register_load_state_dict_pre_hook(_share))
        yield


def _share(unit: Any, state: dict[str, object], prefix: str, *_: object) -> None:
    group = unit.process_group
    keys = [key for key in state if key.startswith(prefix)]
    counts = [0] * dist.get_world_size(group)
    dist.all_gather_object(counts, len(keys), group)
    if all(counts) or not counts[0]:
        return
    # One entry at a time, since the collective makes a copy of it on the device.
    for position in range(counts[0]):
        sent: list[Any] = [None, None]
        if dist.get_rank(group) == 0:
            value = state[keys[position]]
            sent = [keys[position], value.cpu() if isinstance(value, torch.Tensor) else value]
        dist.broadcast_object_list(sent, dist.get_global_rank(group, 0), group)
        state.setdefault(*sent)
