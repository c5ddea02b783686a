"""FSDP2 on the CPU, for the trainers' tests."""

import accelerate


def turn_on_fsdp(accelerator):
    """accelerate chooses FSDP only on accelerators, though its code for FSDP2 runs on the CPU."""
    for state in (accelerator.state, accelerate.PartialState()):
        state.distributed_type = accelerate.DistributedType.FSDP
    accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="size_based_wrap", min_num_params=10
    )
    return accelerator


def whole_weights(module):
    weights = module.state_dict().items()
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in weights}
