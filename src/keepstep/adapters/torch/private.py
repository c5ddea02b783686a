"""Every use of a private part of PyTorch, and all that differs between its versions.

`tests/pytorch/test_private_api.py` pins each one.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules import batchnorm, instancenorm, lazy
from torch.utils.hooks import RemovableHandle

from keepstep.manifest import notes
from keepstep.runtime import patching

if TYPE_CHECKING:
    import torchmetrics

EXTRA_STATE = "_extra_state"

# Wrappers by the name of their class, which spares importing them: the attribute that holds
# the module, and what the wrapper adds to the keys of a state dict.
WRAPPERS = {
    "torch._dynamo.eval_frame.OptimizedModule": ("_orig_mod", "_orig_mod."),
    "torch.nn.parallel.data_parallel.DataParallel": ("module", "module."),
    "torch.nn.parallel.distributed.DistributedDataParallel": ("module", "module."),
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": (
        "_checkpoint_wrapped_module",
        "",
    ),
}
NORMS = (batchnorm._NormBase,)
# Their buffer that files from before PyTorch 0.4.1 lack.
NORM_COUNTER = "num_batches_tracked"

# The entries of a scheduler's state that hold other schedulers, and an item for each group.
NESTED_SCHEDULERS = "_schedulers"
PER_GROUP = (
    *("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs"),
    *("base_momentums", "max_momentums"),
)

# The C++ classes in the state dicts of dynamically quantized recurrent layers and cells.
PACKED_CLASSES = ("rnn.CellParamsBase", "quantized.LinearPackedParamsBase")
_CUSTOM_CLASSES = "__torch__.torch.classes."

_FSDP = "torch.distributed.fsdp._fully_shard"
_METHODS = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict")
# These override one of the methods only to read checkpoints older than keepstep, or for
# lazy parameters, which keepstep builds itself.
_HARMLESS = (nn.Module, batchnorm._NormBase, instancenorm._InstanceNorm, lazy.LazyModuleMixin)

_BREAKS_TAKE_REASONS = torch.__version__ >= "2.7"
# What `torch.compile` says when it finds a global forward hook.
COMPILE_WARNING = r"Using `torch\.compile\(module\)` when there are global hooks"


def parameters(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters by name, with ties and `None`s."""
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    """A module's own buffers by name. Setting one here runs no hooks."""
    return module._buffers


def submodules(module: nn.Module) -> dict[str, Any]:
    """A module's children by name, with repeats and `None`s."""
    return module._modules


def non_persistent(module: nn.Module) -> set[str]:
    """The names of the buffers that are no part of a module's state."""
    return module._non_persistent_buffers_set


def version(module: nn.Module) -> int:
    """The version that a module writes into its state dict's metadata."""
    return module._version


def metadata(state_dict: Any) -> dict[str, dict[str, Any]]:
    """What each module noted about itself in a state dict, by its prefix."""
    return getattr(state_dict, notes.ATTRIBUTE, None) or {}


def set_metadata(state_dict: Any, entries: dict[str, dict[str, Any]]) -> None:
    """Attach what `metadata` gave."""
    setattr(state_dict, notes.ATTRIBUTE, entries)


@functools.lru_cache(maxsize=4096)
def _overrides(cls: type) -> bool:
    own = (base for base in cls.__mro__ if base not in _HARMLESS)
    scripted = issubclass(cls, torch.jit.ScriptModule)
    return scripted or any(name in vars(base) for base in own for name in _METHODS)


def _count(hooks: dict[int, Any]) -> int:
    # Those of FSDP2 only put the sharded parameters in place, as `reshard` does.
    return len(hooks) and sum(
        not str(getattr(hook, "hook", hook).__module__).startswith(_FSDP) for hook in hooks.values()
    )


def reshard(module: Any) -> None:
    """Give a module of FSDP2 its sharded parameters, which a forward pass leaves gathered."""
    if (
        hasattr(type(module), "_get_fsdp_state")
        and module._get_fsdp_state()._training_state.name == "IDLE"
    ):
        module.reshard()


def holds_back_gradients(module: Any) -> bool:
    """Whether a module of FSDP2 has gradients that it has not yet given to its parameters."""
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


def local_tensor(dtensor: Any) -> torch.Tensor:
    """The part of a `DTensor` that this rank holds, and the same object each time."""
    local: torch.Tensor = dtensor._local_tensor
    return local


def split_indices(placement: Any, indices: torch.Tensor, count: int) -> list[torch.Tensor]:
    """How a placement shares the indices along its axis out over so many ranks."""
    factor = getattr(placement, "split_factor", None)
    along_first = type(placement)(0) if factor is None else type(placement)(0, split_factor=factor)
    return list(along_first._split_tensor(indices, count, with_padding=False, contiguous=False)[0])


def customises_state(module: nn.Module) -> bool:
    """Whether a module's state dict is anything but its parameters, buffers and extra state."""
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


def optimizer_has_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether any hook runs when the optimizer's state dict is made or loaded."""
    return any(
        vars(optimizer).get(f"_optimizer_{action}_{when}_hooks")
        for action in ("state_dict", "load_state_dict")
        for when in ("pre", "post")
    )


def implied_settings(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """What later versions have among an optimizer's settings, and PyTorch 2.6 only in its class."""
    is_adam = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)
    if not is_adam or issubclass(torch.optim.AdamW, torch.optim.Adam):
        return {}
    return {"decoupled_weight_decay": isinstance(optimizer, torch.optim.AdamW)}


def takes_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `Optimizer.__init__` has run for it, as it has not for some wrappers."""
    return "_optimizer_step_post_hooks" in vars(optimizer)


def tensor_version(tensor: torch.Tensor) -> int:
    """How often a tensor has been written to. One that was made for inference does not count."""
    with torch._C.DisableTorchFunctionSubclass():  # A lazy parameter would refuse to say.
        return 0 if tensor.is_inference() else tensor._version


def is_dispatch_subclass(cls: type[torch.Tensor]) -> bool:
    """Whether tensors of a class only stand for values that are kept elsewhere."""
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def viewed(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which this one is a view, or else this one."""
    return tensor if tensor._base is None else tensor._base


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a sparse COO tensor, coalesced or not."""
    return tensor._indices(), tensor._values()


def quantized(values: torch.Tensor, scale: Any, zero_point: Any, axis: int | None) -> torch.Tensor:
    """A quantized tensor with exactly these integers."""
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(values, scale, zero_point)
    return torch._make_per_channel_quantized_tensor(values, scale, zero_point, axis)


def packed_state(packed: Any) -> tuple[str, Any]:
    """The C++ class of a quantized layer's packed weights, and what they are made of."""
    name = str(packed._type().qualified_name()).removeprefix(_CUSTOM_CLASSES)
    return name, packed.__getstate__()[0] if name in PACKED_CLASSES else None


def new_packed(name: str, state: Any) -> Any:
    """Packed weights, from what `packed_state` gave."""
    packed: Any = torch.ScriptObject.__new__(torch.ScriptObject)
    packed.__setstate__((state, _CUSTOM_CLASSES + PACKED_CLASSES[PACKED_CLASSES.index(name)]))
    return packed


def set_packed(packed: Any, state: Any) -> None:
    """Give packed weights another state. Python's `__setstate__` ignores all but its first call."""
    packed._get_method("__setstate__")(state)


def swap(first: torch.Tensor, second: torch.Tensor) -> None:
    """Exchange two tensors' contents and classes.

    `torch.utils.swap_tensors` refuses while a graph refers to one, as that of `weight_norm`
    does. A graph on the meta device computes nothing, so it can be left with the old contents.
    """
    first.__class__, second.__class__ = second.__class__, first.__class__
    torch._C._swap_tensor_impl(first, second)


def watching_copies(
    source: Callable[[nn.Module], None], result: Callable[[nn.Module], None]
) -> contextlib.ExitStack:
    """Report each module that is copied inside the block, and each copy. No hook sees these."""
    return patching.patched(
        patching.Patch(nn.Module, "__getstate__", patching.before(source)),
        patching.Patch(nn.Module, "__setstate__", patching.after(result)),
    )


def runs_last(handle: RemovableHandle) -> bool:
    """Whether no hook follows this one, so that it can remove itself while it runs."""
    hooks = handle.hooks_dict_ref()
    return not hooks or next(reversed(hooks)) == handle.id


def break_graph(reason: str) -> None:
    """End the graph that `torch.compile` is tracing. With `fullgraph`, its error has the reason."""
    if _BREAKS_TAKE_REASONS:
        torch._dynamo.graph_break(msg=reason)
    else:
        torch._dynamo.graph_break()


def is_recording() -> bool:
    """Whether `torch.jit.trace` or `torch.export` is recording a function."""
    # PyTorch 2.6 lacks the first. This runs uncompiled, where the second is true only in an export.
    is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)
    return bool(torch.jit.is_tracing() or is_exporting())  # type: ignore[attr-defined,no-untyped-call]


def built_for() -> torch.device | None:
    """The kind of accelerator that this build drives, whether or not there is one."""
    if torch.__version__ < "2.7" and not torch.accelerator.is_available():
        return None  # It would raise.
    return torch.accelerator.current_accelerator()


def store_of(group: Any) -> Any:
    """The key-value store of a process group."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def drop_workers(loader: Any) -> None:
    """Have a `DataLoader` start new workers for its next pass, even if they are persistent."""
    loader._iterator = None
    if hasattr(loader, "_initial_iter_for_state_dict"):  # torchdata's may have begun one early.
        loader._initial_iter_for_state_dict = False


def inside_fabric(loader: Any) -> Any:
    """The loader that `Fabric.setup_dataloaders` has wrapped, or `None` for any other object."""
    return loader._dataloader if type(loader).__name__ == "_FabricDataLoader" else None


def metric_defaults(metric: "torchmetrics.Metric") -> dict[str, object]:
    """Return the initial value of each state of a torchmetrics metric, by name."""
    return dict(metric._defaults)


def clear_metric_cache(metric: "torchmetrics.Metric") -> None:
    """Make a torchmetrics metric forget the cached result of its `compute` method."""
    metric._computed = None
