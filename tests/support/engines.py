"""DeepSpeed on CPUs, in a job that `on_ranks` has started."""

import logging
import os
import sys
import warnings

import torch.distributed as dist

from tests.support import ranks

os.environ.setdefault("DS_ACCELERATOR", "cpu")
# DeepSpeed builds its optimizer for the CPU with ninja, which pip has put beside Python.
os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)
# Each engine imports the second module, which takes more than a second.
MODULES = ("deepspeed", "deepspeed.runtime.zero.muon.muon_optimizer")
PRELOAD = (*ranks.PRELOAD, *MODULES)


def start():
    """Let DeepSpeed use the job's process group, and return its module."""
    import deepspeed

    warnings.filterwarnings("default", module="deepspeed|torch")
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    local = rank if os.environ["DS_ACCELERATOR"] == "cpu" else "0"
    os.environ.update(RANK=rank, LOCAL_RANK=local, WORLD_SIZE=size, MASTER_ADDR="127.0.0.1")
    os.environ["LOCAL_WORLD_SIZE"] = size
    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It is only slow on some CPUs.
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)
    return deepspeed


def config(stage, precision="bf16", zero=(), **more):
    """The buckets are small, and so is the size below which stage 3 keeps a parameter whole."""
    sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "sub_group_size": 30}
    sizes |= {"stage3_prefetch_bucket_size": 100, "stage3_param_persistence_threshold": 8}
    types = {
        "fp32": {},
        "bf16": {"bf16": {"enabled": True}},
        "fp16": {"fp16": {"enabled": True, "initial_scale_power": 17, "loss_scale_window": 2}},
    }
    usual = {"train_micro_batch_size_per_gpu": 2, "zero_force_ds_cpu_optimizer": False}
    usual["zero_optimization"] = {"stage": stage} | sizes | dict(zero)
    return usual | types[precision] | more
