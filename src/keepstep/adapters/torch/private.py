"""Every use of a private API of PyTorch and torchmetrics, and all that differs between versions.

`tests/pytorch/test_private_api.py` fails if one of PyTorch's changes, and
`tests/state/test_libraries.py` if one of torchmetrics' does.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import nn
from torch.nn.modules import batchnorm, instancenorm, lazy
from torch.utils.hooks import RemovableHandle

from keepstep.manifest import module_metadata
from keepstep.runtime import patching

if TYPE_CHECKING:
    import torchmetrics
    from torch._C import _distributed_c10d
    from torch.distributed.tensor import DTensor

# `torch.distributed` exports this class only in builds that have distributed support.
Store: TypeAlias = "_distributed_c10d.Store"

EXTRA_STATE = "_extra_state"

# Module wrappers by class name, so that they need not be imported. Each has the attribute that
# holds the inner module, and the prefix that the wrapper adds to state dict keys.
WRAPPERS = {
    "torch._dynamo.eval_frame.OptimizedModule": ("_orig_mod", "_orig_mod."),
    "torch.nn.parallel.data_parallel.DataParallel": ("module", "module."),
    "torch.nn.parallel.distributed.DistributedDataParallel": ("module", "module."),
    "deepspeed.runtime.engine.DeepSpeedEngine": ("module", "module."),
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel": (
        FSDP1_MODULE := "_fsdp_wrapped_module",
        "",
    ),
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": (
        "_checkpoint_wrapped_module",
        "",
    ),
}
NORMS = (batchnorm._NormBase,)
# The buffer of normalization layers that checkpoints from before PyTorch 0.4.1 lack.
NORM_COUNTER = "num_batches_tracked"

# The key of a scheduler's state that holds nested schedulers, and the keys that hold a list with
# one item for each parameter group.
NESTED_SCHEDULERS = "_schedulers"
PER_GROUP = (
    *("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs"),
    *("base_momentums", "max_momentums"),
)

# The C++ classes in the state dicts of dynamically quantized recurrent layers and cells.
PACKED_CLASSES = ("rnn.CellParamsBase", "quantized.LinearPackedParamsBase")
_CUSTOM_CLASSES = "__torch__.torch.classes."

# torchao wraps each shard of a weight in this class, to gather it in float8.
_FLOAT8_WEIGHT = "WeightWithDynamicFloat8CastTensor"
_FSDP = "torch.distributed.fsdp._fully_shard"
_METHODS = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict")
# These classes override one of `_METHODS` only to read checkpoints that are older than keepstep, or
# for lazy parameters, which keepstep builds itself.
_IGNORED_OVERRIDES = (
    nn.Module,
    batchnorm._NormBase,
    instancenorm._InstanceNorm,
    lazy.LazyModuleMixin,
)

_BREAKS_TAKE_REASONS = torch.__version__ >= "2.7"
# The warning that `torch.compile` issues when it finds a global forward hook.
COMPILE_WARNING = r"Using `torch\.compile\(module\)` when there are global hooks"


def parameters(module: nn.Module) -> dict[str, Any]:
    """Return a module's direct parameters by name, including tied ones and `None`s."""
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    """Return the dict of a module's direct buffers. Setting an item in it runs no hooks."""
    return module._buffers


def submodules(module: nn.Module) -> dict[str, Any]:
    """Return a module's direct submodules by name, including repeated ones and `None`s."""
    return module._modules


def non_persistent(module: nn.Module) -> set[str]:
    """Return the names of the buffers that are not part of a module's state dict."""
    return module._non_persistent_buffers_set


def version(module: nn.Module) -> int:
    """Return the version that a module writes into its state dict's metadata."""
    return module._version


def metadata(state_dict: object) -> dict[str, dict[str, Any]]:
    """Return the metadata that each module has recorded in a state dict, by the module's prefix."""
    return getattr(state_dict, module_metadata.ATTRIBUTE, None) or {}


def set_metadata(state_dict: object, entries: dict[str, dict[str, Any]]) -> None:
    """Attach each module's metadata to a state dict, by the module's prefix."""
    setattr(state_dict, module_metadata.ATTRIBUTE, entries)


@functools.lru_cache(maxsize=4096)
def _overrides(cls: type) -> bool:
    """Whether a module class is scripted, or overrides how its state dict is created or loaded."""
    own = (base for base in cls.__mro__ if base not in _IGNORED_OVERRIDES)
    scripted = issubclass(cls, torch.jit.ScriptModule)
    return scripted or any(name in vars(base) for base in own for name in _METHODS)


def _count(hooks: Mapping[int, object]) -> int:
    # FSDP2's hooks do not count. They only put the sharded parameters in place, as `reshard` does.
    return len(hooks) and sum(
        not str(getattr(hook, "hook", hook).__module__).startswith(_FSDP) for hook in hooks.values()
    )


def reshard(module: Any) -> None:
    """Put back an FSDP2 module's sharded parameters, which a forward pass can leave gathered."""
    if (
        hasattr(type(module), "_get_fsdp_state")
        and module._get_fsdp_state()._training_state.name == "IDLE"
    ):
        module.reshard()


def holds_back_gradients(module: Any) -> bool:
    """Whether an FSDP2 module has gradients that it has not yet passed to its parameters."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return False
    state = module._get_fsdp_state()
    # PyTorch 2.6 has at most one group.
    has_many = hasattr(state, "_fsdp_param_groups")
    groups = state._fsdp_param_groups if has_many else filter(None, [state._fsdp_param_group])
    return any(
        param.unsharded_accumulated_grad is not None
        or getattr(getattr(param, "_unsharded_param", None), "grad", None) is not None
        for group in groups
        for param in group.fsdp_params
    )


def local_tensor(dtensor: "DTensor") -> torch.Tensor:
    """Return this rank's part of a `DTensor`. Unlike `to_local`, it is always the same object."""
    local: torch.Tensor = dtensor._local_tensor
    return getattr(local, "_tensor") if type(local).__name__ == _FLOAT8_WEIGHT else local  # noqa: B009


def drop_derived_values(dtensor: "DTensor") -> None:
    """Drop the scale that torchao has computed in advance from a float8 weight's old values."""
    if type(local := dtensor._local_tensor).__name__ == _FLOAT8_WEIGHT:
        setattr(local, "_precomputed_scale", None)  # noqa: B010


def has_wrapped_shards(dtensor: "DTensor") -> bool:
    """Whether `local_tensor` has to look inside a wrapper."""
    return local_tensor(dtensor) is not dtensor._local_tensor


def split_indices(placement: Any, indices: torch.Tensor, count: int) -> list[torch.Tensor]:
    """Split the indices along a sharded axis among `count` ranks, as `placement` does."""
    factor = getattr(placement, "split_factor", None)
    along_first = type(placement)(0) if factor is None else type(placement)(0, split_factor=factor)
    return list(along_first._split_tensor(indices, count, with_padding=False, contiguous=False)[0])


def customises_state(module: nn.Module) -> bool:
    """Whether a module has overrides or hooks that may change its state dict or how that loads."""
    own = module.__dict__
    cls: type = type(module)
    return bool(
        _overrides(cls)
        or own["_state_dict_hooks"]
        or _count(own["_state_dict_pre_hooks"])
        or _count(own["_load_state_dict_post_hooks"])
        or _count(own["_load_state_dict_pre_hooks"]) > ("_load_hook" in own)
        or "state_dict" in own
        or "load_state_dict" in own
    )


def customises_saving(module: nn.Module) -> bool:
    """Whether a module's own code may change its state dict, and not only how one is loaded."""
    bases = (base for base in type(module).__mro__ if base not in _IGNORED_OVERRIDES)
    return bool(
        any(name in vars(base) for base in bases for name in ("state_dict", "_save_to_state_dict"))
        or module.__dict__["_state_dict_hooks"]
        or "state_dict" in module.__dict__
    )


def optimizer_has_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether any hook runs when the optimizer's state dict is created or loaded."""
    return any(
        vars(optimizer).get(f"_optimizer_{action}_{when}_hooks")
        for action in ("state_dict", "load_state_dict")
        for when in ("pre", "post")
    )


def implied_settings(optimizer: torch.optim.Optimizer) -> dict[str, object]:
    """Return the settings that later versions store, and PyTorch 2.6 implies by the class."""
    is_adam = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)
    if not is_adam or issubclass(torch.optim.AdamW, torch.optim.Adam):
        return {}
    return {"decoupled_weight_decay": isinstance(optimizer, torch.optim.AdamW)}


def takes_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `Optimizer.__init__` has run, which step hooks need. Some wrappers skip it."""
    return "_optimizer_step_post_hooks" in vars(optimizer)


def may_have_skipped_a_step(scaler: torch.amp.GradScaler) -> bool:
    """Whether a scaler's last `update` has changed its scale, as it does after a skipped step."""
    if not scaler.is_enabled() or scaler._get_growth_tracker():
        return False
    return bool(scaler.get_scale() != scaler._init_scale)


def tensor_version(tensor: torch.Tensor) -> int:
    """Return how often a tensor has been modified in place. It is 0 for an inference tensor."""
    with torch._C.DisableTorchFunctionSubclass():  # A lazy parameter would raise an error.
        return 0 if tensor.is_inference() else tensor._version


def is_dispatch_subclass(cls: type[torch.Tensor]) -> bool:
    """Whether a tensor class defines `__torch_dispatch__`, and so may keep its values elsewhere."""
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def viewed(tensor: torch.Tensor) -> torch.Tensor:
    """Return the base of a view, or the tensor itself if it is not a view."""
    return tensor if tensor._base is None else tensor._base


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the indices and values of a sparse COO tensor, whether or not it is coalesced."""
    return tensor._indices(), tensor._values()


def quantized(values: torch.Tensor, scale: Any, zero_point: Any, axis: int | None) -> torch.Tensor:
    """Return a quantized tensor with exactly these integer values."""
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(values, scale, zero_point)
    return torch._make_per_channel_quantized_tensor(values, scale, zero_point, axis)


def packed_state(packed: Any) -> tuple[str, object]:
    """Return the C++ class name of packed weights, and their state if that class is supported."""
    name = str(packed._type().qualified_name()).removeprefix(_CUSTOM_CLASSES)
    return name, packed.__getstate__()[0] if name in PACKED_CLASSES else None


def new_packed(name: str, state: object) -> torch.ScriptObject:
    """Create the packed weights of a quantized layer from their C++ class name and state."""
    packed: torch.ScriptObject = torch.ScriptObject.__new__(torch.ScriptObject)
    untyped: Any = packed  # The type stubs lack `__setstate__`.
    untyped.__setstate__((state, _CUSTOM_CLASSES + PACKED_CLASSES[PACKED_CLASSES.index(name)]))
    return packed


def set_packed(packed: Any, state: object) -> None:
    """Replace the state of packed weights. Python's `__setstate__` works only on its first call."""
    packed._get_method("__setstate__")(state)


def swap(first: torch.Tensor, second: torch.Tensor) -> None:
    """Exchange two tensors' contents and classes.

    `torch.utils.swap_tensors` raises an error while an autograd graph refers to one of them, as the
    graph of `weight_norm` does. A graph on the meta device computes nothing, so it can safely keep
    the old contents.
    """
    first.__class__, second.__class__ = second.__class__, first.__class__
    torch._C._swap_tensor_impl(first, second)


def watching_copies(
    source: Callable[[nn.Module], None], result: Callable[[nn.Module], None]
) -> contextlib.ExitStack:
    """Return a context that reports copies of modules, for which PyTorch has no hook.

    It calls `source` with each module that is copied, and `result` with each copy.
    """
    return patching.patched(
        patching.Patch(nn.Module, "__getstate__", patching.before(source)),
        patching.Patch(nn.Module, "__setstate__", patching.after(result)),
    )


def runs_last(handle: RemovableHandle) -> bool:
    """Whether no hook follows this one, so that it can remove itself while it runs."""
    hooks = handle.hooks_dict_ref()
    return not hooks or next(reversed(hooks)) == handle.id


def break_graph(reason: str) -> None:
    """Cause a graph break in `torch.compile`. With `fullgraph=True`, the error shows `reason`."""
    if _BREAKS_TAKE_REASONS:
        torch._dynamo.graph_break(msg=reason)
    else:
        torch._dynamo.graph_break()


def is_recording() -> bool:
    """Whether `torch.jit.trace` or `torch.export` is recording a function."""
    # PyTorch 2.6 lacks `is_exporting`. This function is never compiled, so here `is_compiling` is
    # true only during an export.
    is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)
    return bool(torch.jit.is_tracing() or is_exporting())  # type: ignore[attr-defined,no-untyped-call]


_IS_BEFORE_2_7 = torch.__version__ < "2.7"  # Comparing versions is too slow for each probe.


def built_for() -> torch.device | None:
    """Return the type of accelerator that this build supports, even if the machine has none."""
    if _IS_BEFORE_2_7 and not torch.accelerator.is_available():
        return None  # `current_accelerator` would raise an error.
    return torch.accelerator.current_accelerator()


def empty_pinned_memory_cache() -> None:
    """Free the pinned host memory that PyTorch keeps for reuse, in the builds that can."""
    public = getattr(torch.accelerator, "empty_host_cache", None)
    if (empty := public or getattr(torch._C, "_host_emptyCache", None)) is not None:
        empty()


def store_of(group: "torch.distributed.ProcessGroup") -> Store:
    """Return the key-value store of a process group."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def drop_workers(loader: Any) -> None:
    """Make a `DataLoader` start new workers for its next epoch, even if they are persistent."""
    loader._iterator = None
    # torchdata's loader may have started an iterator early, for its state dict.
    if hasattr(loader, "_initial_iter_for_state_dict"):
        loader._initial_iter_for_state_dict = False


def inside_fabric(loader: Any) -> Any:
    """Return the loader that `Fabric.setup_dataloaders` wrapped, or `None` for any other object."""
    return loader._dataloader if type(loader).__name__ == "_FabricDataLoader" else None


def metric_defaults(metric: "torchmetrics.Metric") -> dict[str, object]:
    """Return the initial value of each state of a torchmetrics metric, by name."""
    return dict(metric._defaults)


def metric_count(metric: "torchmetrics.Metric") -> int:
    """Return how often a torchmetrics metric was updated. A `Running` one has its own count."""
    return int(getattr(metric, "_num_vals_seen", metric.update_count))


def refresh_metric(metric: "torchmetrics.Metric") -> None:
    """After a load, update what a torchmetrics metric derives from its states and its count."""
    if hasattr(metric, "_num_vals_seen"):
        metric._num_vals_seen = metric.update_count
    metric._computed = None
